"""`# torchmend: ignore` comments: honouring them, and adding them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from torchmend_codemods.edits import Change
from torchmend_codemods.findings import Finding
from torchmend_codemods.source import LINE_END, Source

_IGNORE = re.compile(r"#\s*torchmend:\s*ignore(-file)?(?![\w-])(?:\[([^\]]*)\])?")
# `tokenize` would take longer over a marked file than all the rest of `check`.
_COMMENT_OR_STRING = re.compile(
    r"""
    (?P<comment>\#[^\r\n]*)
    | \"\"\"(?:[^\\]|\\.)*?\"\"\" | '''(?:[^\\]|\\.)*?'''
    | "(?:[^"\\\r\n]|\\\r\n|\\.)*" | '(?:[^'\\\r\n]|\\\r\n|\\.)*'
    | \\[\r\n]
    """,
    re.VERBOSE | re.DOTALL,
)
_BLANK_OR_COMMENTS = re.compile(r"(?:\s|#[^\r\n]*)*")
_WHOLE_FILE = 0


def unsuppressed(source: Source, findings: list[Finding]) -> list[Finding]:
    """A comment on any line of a statement, or on its own line above, covers the statement."""
    if "torchmend:" not in source.text:
        return findings
    ignored: dict[int, set[str]] = defaultdict(set)
    for match in _COMMENT_OR_STRING.finditer(source.text):
        for comment in _IGNORE.finditer(match["comment"] or ""):
            line = _WHOLE_FILE if comment[1] else _covered_line(source, match.start())
            ignored[line].update((comment[2] or "*").replace(",", " ").split())

    def is_ignored(finding: Finding) -> bool:
        first, last = finding.statement_lines
        lines = (_WHOLE_FILE, *range(first, last + 1))
        return any(ignored[line] & {"*", finding.rule} for line in lines)

    return [finding for finding in findings if not is_ignored(finding)]


def _covered_line(source: Source, comment: int) -> int:
    line = source.line_at(comment)
    gap = _BLANK_OR_COMMENTS.match(source.text, source.line_start(line))
    return source.line_at(gap.end()) if gap else line


def ignore_comments(
    source: Source, findings: Iterable[Finding], path: str | None = None
) -> list[Change]:
    """The changes that mark each finding's statement, with its cause, within the line limit."""
    from torchmend_codemods.style import DEFAULT_WIDTH, style_of, width, wrapped_comment

    style = style_of(path) if path else None
    limit = (style and style.narrowest) or DEFAULT_WIDTH
    continued: set[int] = set()  # Lines that start inside a string or after a backslash.
    for match in _COMMENT_OR_STRING.finditer(source.text):
        last = source.line_at(match.end()) + source.text.startswith("\r\n", match.end() - 1)
        continued.update(range(source.line_at(match.start()) + 1, last + 1))
    marks: dict[int, list[Finding]] = defaultdict(list)
    for finding in findings:
        marks[finding.statement_lines[0]].append(finding)
    changes = []
    for line, own in marks.items():
        rules = sorted({finding.rule for finding in own})
        causes = "; ".join(sorted({finding.cause for finding in own} - {""}))
        mark = f"# torchmend: ignore[{', '.join(rules)}]"
        comment, indent = f"{mark} {causes}".rstrip(), source.indent(line)
        is_short = line + 1 not in continued and all(f.statement_lines[1] == line for f in own)
        if line in continued or (is_short and width(f"{source.line(line)}  {comment}") <= limit):
            while line + 1 in continued:
                line += 1
            changes.append(Change(source.line_end(line), source.line_end(line), f"  {comment}"))
            continue
        lines = [indent + comment]
        if width(lines[0]) > limit:
            lines = [indent + mark]
            if width(lines[0]) > limit:
                lines = [f"{indent}# torchmend: ignore[{rule}]" for rule in rules]
            lines += wrapped_comment(causes, indent, limit) if causes else []
        start = source.line_start(line)
        changes.append(Change(start, start, "".join(t + source.newline(start) for t in lines)))
    return sorted(changes)


def after_comments(source: Source, finding: Finding, comments: list[Change]) -> Finding:
    """`finding` on the lines that it has once the comments are added."""

    def moved(line: int) -> int:
        above = (text for start, _, text in comments if start <= source.line_start(line))
        return line + sum(len(LINE_END.findall(text)) for text in above)

    first, last = map(moved, finding.statement_lines)
    return finding._replace(
        line=moved(finding.line), end_line=moved(finding.end_line), statement_lines=(first, last)
    )
