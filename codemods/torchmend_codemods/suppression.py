"""`# torchmend: ignore` comments: honouring them, and adding them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from torchmend_codemods.edits import Change
from torchmend_codemods.findings import Finding
from torchmend_codemods.source import Source
from torchmend_codemods.transforms.lexemes import LEXEME

_IGNORE = re.compile(r"#\s*torchmend:\s*ignore(-file)?(?![\w-])(?:\[([^\]]*)\])?")
_WHOLE_FILE = 0


def unsuppressed(source: Source, findings: list[Finding]) -> list[Finding]:
    """A comment on any line of a statement covers the statement."""
    if "torchmend:" not in source.text:
        return findings
    ignored: dict[int, set[str]] = defaultdict(set)
    for lexeme in LEXEME.finditer(source.text):
        for comment in _IGNORE.finditer(lexeme[0]) if lexeme[0].startswith("#") else ():
            line = _WHOLE_FILE if comment[1] else source.line_at(lexeme.start())
            ignored[line].update((comment[2] or "*").replace(",", " ").split())

    def is_ignored(finding: Finding) -> bool:
        first, last = finding.statement_lines
        lines = (_WHOLE_FILE, *range(first, last + 1))
        return any(ignored[line] & {"*", finding.rule} for line in lines)

    return [finding for finding in findings if not is_ignored(finding)]


def ignore_comments(source: Source, findings: Iterable[Finding]) -> list[Change]:
    """The changes that mark each finding's statement, with its cause."""
    ends = {
        lexeme.start() for lexeme in LEXEME.finditer(source.text) if lexeme["indent"] is not None
    }
    ends.add(len(source.text))
    marks: dict[int, list[Finding]] = defaultdict(list)
    for finding in findings:
        # A comment cannot stand inside a string or after a backslash.
        offsets = map(source.line_end, range(finding.line, finding.statement_lines[1] + 1))
        usable = (at for at in offsets if at in ends and source.text[at - 1] != "\\")
        if (offset := next(usable, None)) is not None:
            marks[offset].append(finding)
    changes = []
    for offset, own in sorted(marks.items()):
        rules = ", ".join(sorted({finding.rule for finding in own}))
        causes = "; ".join(sorted({finding.cause for finding in own} - {""}))
        changes.append(Change(offset, offset, f"  # torchmend: ignore[{rules}] {causes}".rstrip()))
    return changes
