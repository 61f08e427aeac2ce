"""Turns changes to a notebook's code into changes of whole lines that its cells can take."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchmend_codemods.documents.magics import Kind, Line
from torchmend_codemods.edits import Change
from torchmend_codemods.errors import MagicError
from torchmend_codemods.lines import changed_lines
from torchmend_codemods.source import LINE

_IMPORT = re.compile(r"(?:from \S+ )?import ")
_COMMENT = re.compile(r"\s+(#.*)", re.DOTALL)


class Swap(NamedTuple):
    """`new` takes the place of the lines `old`, which lie in one cell."""

    old: range
    new: list[str]


def swaps(lines: list[Line], code: str, changes: Sequence[Change]) -> list[Swap]:
    """Raises `MagicError` if the changes need a line that only IPython understands."""
    found = (
        swap
        for old, _, new in changed_lines(code, changes, LINE)
        for swap in (_replacement(lines, old, new) if old else _insertion(lines, old.start, new))
    )
    return sorted(found, key=lambda swap: (swap.old.start, swap.old.stop))


def with_margins(lines: list[Line], swap: Swap) -> list[str]:
    """The new lines, each with the indentation or the prompt that its cell needs."""
    at = swap.old.start
    margin = lines[at].margin if swap.old or not at else lines[at].margin or lines[at - 1].margin
    later = margin
    if margin.strip():
        is_classic = ":" not in margin
        later = margin.replace(">>>", "...") if is_classic else "...: ".rjust(len(margin))
        margin = margin.replace("...", ">>>") if is_classic else margin
    return [(later if text[0].isspace() else margin) + text for text in swap.new]


def _insertion(lines: list[Line], at: int, new: list[str]) -> Iterator[Swap]:
    free = next((n for n in range(at, len(lines)) if lines[n].kind is not Kind.FILLER), None)
    if free is None or (
        lines[free].is_local and (lines[free].kind is Kind.TIMED or any(map(_IMPORT.match, new)))
    ):
        raise _clash(min(at, len(lines) - 1))
    yield Swap(range(free, free), new)


def _replacement(lines: list[Line], old: range, new: list[str]) -> Iterator[Swap]:
    first = lines[old.start]
    if first.kind is Kind.TIMED and len(old) == len(new) == 1:
        # A comment at the end, such as an ignore comment, reaches the magic as part of its code.
        code = first.code.rstrip()
        if new[0].startswith(code) and (comment := _COMMENT.fullmatch(new[0], len(code))):
            yield Swap(old, [f"{first.shown.rstrip()}  {comment[1]}"])
            return
    for at in old:
        if lines[at].kind is not Kind.PYTHON or lines[at].code != lines[at].shown:
            raise _clash(at)
    if first.is_local and any(map(_IMPORT.match, new)):
        raise _clash(old.start)
    yield Swap(old, new)


def _clash(at: int) -> MagicError:
    return MagicError("the change would touch a magic, or the end of a cell", at + 1)
