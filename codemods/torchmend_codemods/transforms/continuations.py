"""Mends a rewritten statement of several lines: its alignment, and its displaced comments."""

from __future__ import annotations

import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torchmend_codemods.source import LINE_END
from torchmend_codemods.transforms.code import Code
from torchmend_codemods.transforms.steps import Level, Step, rewriting
from torchmend_codemods.transforms.tokens import comments, line_tokens, logical_lines


class _Bracket(NamedTuple):
    row: int
    column: int
    is_hanging: bool  # Nothing follows it on its line.


def plan(code: Code, steps: Iterable[Step]) -> Iterator[Step]:
    inner = [step.span for step in steps if step.level > Level.LINE]
    lines = {line for span in inner if (line := code.logical_line(span.start)).end >= span.end}
    for line in lines:
        old = LINE_END.sub("\n", code.text[line.start : line.end])
        if "\n" in old:
            yield rewriting(line, Level.LINE, partial(_mend, code.indent_at(line.start), old))


def _mend(indent: str, old: str, new: str) -> str:
    lost = Counter(comments(old))
    if lost:
        lost -= Counter(comment for line in logical_lines(new) for comment in comments(line))
    above = "".join(f"{comment}\n{indent}" for comment in lost.elements())
    return above + _realigned(indent + old, indent + new)[len(indent) :]


def _realigned(old: str, new: str) -> str:
    """`new`, with the lines that `old` has under an opening bracket under it again."""
    old_lines, lines = old.split("\n"), new.split("\n")
    if all(line.endswith(("(", "[", "{")) for line in old_lines[:-1] if line not in lines):
        return new
    was, now = _open_brackets(old), _open_brackets(new)
    if was.keys() - now.keys():
        return new
    shifts: Counter[int] = Counter()
    for row, bracket in was.items():
        shift = shifts[now[row].row]
        depth = len(old_lines[row]) - len(old_lines[row].lstrip())
        if not bracket.is_hanging and depth >= bracket.column:
            shift += now[row].column - bracket.column
        code = lines[row].lstrip()
        space = lines[row].removesuffix(code)
        if space.endswith(" " * -shift):
            lines[row] = (space + " " * shift)[: len(space) + shift] + code
            shifts[row] = shift
    return "\n".join(lines)


def _open_brackets(line: str) -> dict[int, _Bracket]:
    """For each row that starts inside brackets, and not inside a string, the innermost one."""
    found, row = {}, 0
    brackets: list[_Bracket] = []
    for token in line_tokens(line):
        if token.start[0] - 1 > row and brackets and token.type != tokenize.NL:
            found[token.start[0] - 1] = brackets[-1]
        row = token.end[0] - 1
        if token.type == tokenize.OP and token.string in "([{":
            rest = token.line.splitlines()[-1][token.end[1] :].strip()
            brackets.append(_Bracket(row, token.start[1], rest[:1] in ("", "#")))
        elif token.type == tokenize.OP and token.string in ")]}":
            brackets.pop()
    return found
