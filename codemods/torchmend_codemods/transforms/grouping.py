"""Merges guarded statements of one mode into as few runs of neighbours as possible."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Container

from torchmend_codemods.edits import Guard
from torchmend_codemods.transforms.code import Code, Place, blocks_of


class Groups:
    """Guarded statements under the `if`s and `for`s that may move into a block with them.

    A statement in `split` has a first half that stays outside, so it can only begin a run.
    """

    def __init__(self, code: Code, guards: list[Guard], split: Container[Place]) -> None:
        self._code, self._split = code, split
        self._guarded = {code.statement(guard.statement): guard for guard in guards}
        self._children: dict[Place, set[Place]] = defaultdict(set)
        self._tops: set[Place] = set()
        refused: set[Place] = set()
        for place, guard in self._guarded.items():
            allowed = set(map(code.here, guard.parents))
            refused.update(p for p in place.outward() if p is not place and p.span not in allowed)
        for place in self._guarded:
            if place.parent and any(outer in self._guarded for outer in place.parent.outward()):
                continue
            while place.parent and place.parent not in refused:
                self._children[place.parent].add(place)
                place = place.parent
            self._tops.add(place)

    def runs(self) -> list[list[Place]]:
        return self._runs(self._tops)

    def _runs(self, places: set[Place]) -> list[list[Place]]:
        groups: list[list[Place]] = []
        found: list[list[Place]] = []
        for place in sorted(places, key=lambda place: place.span):
            if place not in self._guarded and (not self._is_whole(place) or self._is_elif(place)):
                found += self._runs(self._children[place])
            elif groups and self._continues(groups[-1], place):
                groups[-1].append(place)
            else:
                groups.append([place])
        for group in groups:
            inside = self._runs(self._children[group[0]]) if len(group) == 1 else []
            found += inside if len(inside) == 1 else [group]
        return found

    def _continues(self, group: list[Place], place: Place) -> bool:
        return place not in self._split and self._code.neighbour(place, -1) is group[-1]

    def _is_whole(self, place: Place) -> bool:
        if place in self._guarded:
            return place not in self._split
        inside = self._children[place]
        return len(inside) == sum(map(len, blocks_of(place.node))) and all(
            map(self._is_whole, inside)
        )

    def _is_elif(self, place: Place) -> bool:
        return isinstance(place.node, ast.If) and self._code.text.startswith("el", place.span.start)
