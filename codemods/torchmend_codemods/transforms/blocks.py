"""Merges guarded statements into as few `with` blocks as possible, and writes them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.edits import Change, Guard, Place
from torchmend_codemods.source import Source
from torchmend_codemods.transforms.lexemes import LEXEME


class Block(NamedTuple):
    start: int
    end: int
    indent: str
    step: str
    header: str  # Empty where the statements join the block before them.


def blocks(source: Source, guards: list[Guard]) -> Iterator[Block | Change]:
    by_header: dict[str, list[Guard]] = defaultdict(list)
    for guard in guards:
        by_header[guard.header].append(guard)
    for own in by_header.values():
        for run in _Tree(own).runs(None):
            first, last = run[0], run[-1]
            header = "" if first.before else first.header
            yield Block(first.place.start, last.place.end, first.place.indent, first.step, header)
            if last.after:
                line = source.line_at(last.after.start)
                yield Change(source.line_start(line), source.line_start(line + 1), "")


class _Tree:
    """Guarded statements under the `if`s and `for`s that may move into a block with them."""

    def __init__(self, guards: list[Guard]) -> None:
        self._children: dict[Place | None, dict[Place, Guard]] = defaultdict(dict)
        for guard in guards:
            chain = (guard.place, *guard.parents)
            for place, outer in zip(chain, (*guard.parents, None), strict=True):
                own = guard if place is guard.place else Guard(place, guard.header, guard.step)
                self._children[outer][place] = own

    def runs(self, outer: Place | None) -> list[list[Guard]]:
        """The groups of neighbours inside `outer` that each share a block."""
        groups: list[list[Guard]] = []
        found: list[list[Guard]] = []
        for place, guard in sorted(self._children[outer].items()):
            if not self._is_whole(place) or place.is_elif:
                found += self.runs(place)
            elif groups and groups[-1][-1].place.start == place.previous:
                groups[-1].append(guard)
            else:
                groups.append([guard])
        for group in groups:
            inside = self.runs(group[0].place) if len(group) == 1 else []
            found += inside if len(inside) == 1 else [group]
        return found

    def _is_whole(self, place: Place) -> bool:
        inside = self._children[place] if place.size else {}
        return len(inside) == place.size and all(map(self._is_whole, inside))


def wrap(statements: str, block: Block, newline: str) -> str:
    def deepen(lexeme: re.Match[str]) -> str:
        indent = lexeme["indent"]
        if indent is None or statements[lexeme.end() : lexeme.end() + 1] in ("\r", "\n"):
            return lexeme[0]
        kept = block.indent if indent.startswith(block.indent) else ""
        return lexeme[0].removesuffix(indent) + kept + block.step + indent[len(kept) :]

    header = block.header and block.header + newline + block.indent
    return header + block.step + LEXEME.sub(deepen, statements)
