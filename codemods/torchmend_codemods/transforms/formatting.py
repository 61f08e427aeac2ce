"""Keeps changed statements within the project's formatter and line limit.

A region is a run of logical lines that changed. One that the formatter would have left alone is
formatted again. In any other, only the lines that have become too long are wrapped.
"""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from torchmend_codemods.edits import Change, splice
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import LINE_END, parse
from torchmend_codemods.style import Formatter, Style, width, wrapped_comment
from torchmend_codemods.transforms.code import Code
from torchmend_codemods.transforms.formatters import format_lines
from torchmend_codemods.transforms.tokens import comments, logical_lines

_SWITCH = re.compile(r"# ?(?:fmt|yapf): ?(off|on|disable|enable)\b")
_LONE_STRING = re.compile(r"""(\s+)([a-zA-Z]{0,2})(["'])(.*)\3(,?)""")
_PRAGMA = re.compile(r"# ?(noqa|nosec|(type|fmt|yapf|pragma|pylint|pyright|ty|torchmend):)", re.I)


class _Region(NamedTuple):
    change: Change
    old: list[str]
    new: list[str]
    overflows: bool


def formatted(code: Code, changes: list[Change], style: Style) -> list[Change]:
    if not style.limit or not changes:
        return changes
    step = code.indent_step(code.place_at(changes[0].start))
    regions = [_region(code, change, style) for change in _whole_lines(code, changes)]
    lines = [line for region in regions for line in (*region.old, *region.new)]
    tidy = format_lines(lines, step, style.formatter) if style.formatter else {}
    stable = [bool(r.old and tidy) and all(tidy[line] == line for line in r.old) for r in regions]
    long = [
        line
        for region, is_stable in zip(regions, stable, strict=True)
        for line in region.new
        if region.overflows and not is_stable and _overflows(line, style.limit)
    ]
    wrapped = format_lines(long, step, Formatter(style.limit))
    wrapped = {old: _with_split_strings(new, style.limit) for old, new in wrapped.items()}
    # A line that wrapping does not shorten keeps its style.
    wrapped = {
        old: new
        for old, new in wrapped.items()
        if _overflows(new, style.limit) < _overflows(old, style.limit)
    }
    result = []
    for (change, old, new, overflows), is_stable in zip(regions, stable, strict=True):
        if is_stable:
            new = _without_extra_blank_lines([tidy[line] for line in new])
            if _overflows("\n".join(new), style.limit) and not _overflows(
                "\n".join(old), style.limit
            ):
                new = [_with_split_strings(line, style.limit) for line in new]
        elif overflows:
            new = [wrapped.get(line, line) for line in new]
        if is_stable or overflows:
            text = "\n".join(new).replace("\n", code.newline(change.start))
            change = change._replace(text=text)
        result.append(change)
    return result


def _whole_lines(code: Code, changes: list[Change]) -> list[Change]:
    """The same changes, widened to logical lines and merged where they then meet."""
    groups: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        start = code.line_start(code.line_at(code.logical_line(change.start).start))
        end, own = max(code.logical_line(change.end).end, change.end), [change]
        if groups and start <= groups[-1][1]:
            start, _, own = groups.pop()
            own.append(change)
        groups.append((start, end, own))
    return [Change(start, end, splice(code.text, own, start, end)) for start, end, own in groups]


def _region(code: Code, change: Change, style: Style) -> _Region:
    old = LINE_END.sub("\n", code.text[change.start : change.end])
    new = LINE_END.sub("\n", change.text)
    overflows = _overflows(new, style.limit) > _overflows(old, style.limit)
    switches = _SWITCH.findall(code.text, 0, change.end)
    is_formatted = style.formatter and switches[-1:] not in (["off"], ["disable"])
    if not (overflows or is_formatted):
        return _Region(change, [], [], False)
    lines = list(logical_lines(new))
    if overflows:
        lines = [part for line in lines for part in _with_fitting_comments(line, style.limit)]
    return _Region(change, list(logical_lines(old)) if is_formatted else [], lines, overflows)


def _overflows(text: str, limit: int) -> int:
    """By how many columns the lines are too long, without those that a linter is told to skip."""
    lines = (line for line in text.split("\n") if "# noqa" not in line)
    return sum(max(width(line) - limit, 0) for line in lines)


def _with_fitting_comments(line: str, limit: int) -> list[str]:
    """Wrap a comment that is too long, and move it above its statement if it has one."""
    last = line.rpartition("\n")[2]
    if not _overflows(last, limit):
        return [line]
    comment = "".join(comments(line)[-1:])
    if not comment or not last.endswith(comment) or _PRAGMA.search(comment):
        return [line]
    indent, statement = line.removesuffix(line.lstrip()), line.removesuffix(comment).rstrip()
    return [*wrapped_comment(comment, indent, limit), *filter(None, [statement])]


def _with_split_strings(line: str, limit: int) -> str:
    """Split a string that has a line to itself and is still too long, which no formatter does."""
    first, *rows = line.split("\n")
    if any(mark in line for mark in ('"""', "'''", "\\\n")):
        return line
    return "\n".join([first, *(_split_string(row, limit) for row in rows)])


def _split_string(row: str, limit: int) -> str:
    if not (_overflows(row, limit) and (match := _LONE_STRING.fullmatch(row))):
        return row
    indent, prefix, quote, content, comma = match.groups()
    for space in reversed(list(re.finditer(" ", content.rstrip()))):
        head = f"{indent}{prefix}{quote}{content[: space.end()]}{quote}"
        tail = f"{indent}{prefix}{quote}{content[space.end() :]}{quote}{comma}"
        if width(head) <= limit and _same_value(row, f"{head}\n{tail}"):
            return f"{head}\n{_split_string(tail, limit)}"
    return row


def _same_value(first: str, second: str) -> bool:
    try:
        return ast.dump(parse(f"({first})")) == ast.dump(parse(f"({second})"))
    except SourceError:
        return False


def _without_extra_blank_lines(lines: list[str]) -> list[str]:
    """Two blank lines may part statements of a module, but not those that moved into a block."""
    kept: list[str] = []
    for line in lines:
        if line[:1].isspace() and kept[-2:] == ["", ""]:
            kept.pop()
        kept.append(line)
    return kept
