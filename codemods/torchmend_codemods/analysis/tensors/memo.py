"""Remembers inferred values, ends cycles, and bounds how far one question travels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torchmend_codemods.analysis.tensors import values
from torchmend_codemods.analysis.tensors.values import Kind, Value

REACH = 4  # Steps into another function: to a caller, a callee or an attribute's definition.
_MAX_DEPTH, _MAX_CYCLES = 60, 20_000


class Memo:
    def __init__(self) -> None:
        self.reach = REACH
        self.final: dict[Hashable, Value] = {}
        # Values for which the reach ran out, each with the reach that it had.
        self._partial: dict[Hashable, tuple[Value, int]] = {}
        self._active: set[Hashable] = set()
        self._cycles = self._cuts = 0

    def get(self, key: Hashable, compute: Callable[[Any], Value], steps: int = 0) -> Value:
        """`compute(key)`, which lies `steps` functions away."""
        if known := self.final.get(key):
            return known
        reach = self.reach - steps
        if (partial := self._partial.get(key)) and partial[1] >= reach:
            self._cuts += 1
            return partial[0]
        if key in self._active:
            self._cycles += 1
            return values.NOTHING
        if reach < 0 or len(self._active) > _MAX_DEPTH:
            self._cuts += 1
            return values.UNKNOWN
        cycles, cuts = self._cycles, self._cuts
        self._active.add(key)
        self.reach = reach
        try:
            value = compute(key)
        finally:
            self.reach += steps
            self._active.discard(key)
        # Inside a cycle, "nothing" only means "nothing yet".
        is_open = value.kind is Kind.NOTHING and cycles != self._cycles and self._active
        if is_open and self._cycles < _MAX_CYCLES:
            return value
        if cuts == self._cuts:
            self.final[key] = value
        else:
            self._partial[key] = value, reach
        return value

    def has_reach(self, needed: int) -> bool:
        """If not, what is being computed counts as partial."""
        self._cuts += self.reach < needed
        return self.reach >= needed

    def is_outermost(self) -> bool:
        return len(self._active) == 1

    def nearby(self, key: Hashable, compute: Callable[[Any], Value], reach: int) -> Value:
        """Like `get`, for a question that is not worth more than `reach` steps."""
        return self.get(key, compute, max(self.reach - reach, 0))
