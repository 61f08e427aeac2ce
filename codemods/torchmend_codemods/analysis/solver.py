"""Answers questions that depend on each other, as their least fixed point.

A *question* is a function from a key to a set. While it runs it may ask its own solver about other
keys, and gets what is known so far: it is run again whenever one of those answers grows. Answers
only grow, so they do not depend on the order of asking. A question may test an answer for the
absence of something only if that answer comes from another solver, whose answers are final.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Fact = TypeVar("Fact", bound=Hashable)

# Deeper questions wait on the worklist, so that no chain of calls overflows the stack.
_NESTED = 60
_NOTHING: frozenset[Any] = frozenset()


class _Cell:
    """A key whose answer may still grow."""

    __slots__ = ("answer", "is_queued", "key", "readers", "waits")

    def __init__(self, key: Any) -> None:
        self.key, self.answer = key, _NOTHING
        self.readers: dict[_Cell, None] = {}
        self.waits = False  # It has read an answer that may still grow.
        self.is_queued = False


class Solver(Generic[Key, Fact]):
    def __init__(self, question: Callable[[Key], Iterable[Fact]]) -> None:
        self._question = question
        self._final: dict[Key, frozenset[Fact]] = {}
        self._open: dict[Key, _Cell] = {}
        self._running: list[_Cell] = []
        self._worklist: deque[_Cell] = deque()

    def ask(self, key: Key) -> frozenset[Fact]:
        answer = self._final.get(key)
        if answer is not None:
            return answer
        if not self._running:
            return self._solve(key)
        cell = self._open.get(key)
        if cell is None:
            cell = self._open[key] = _Cell(key)
            if len(self._running) >= _NESTED:
                self._enqueue(cell)
            elif self._run(cell):
                return cell.answer
        reader = self._running[-1]
        cell.readers[reader] = None
        reader.waits = True
        return cell.answer

    def _solve(self, key: Key) -> frozenset[Fact]:
        first = self._open[key] = _Cell(key)
        try:
            if self._run(first) and not self._open:
                return first.answer
            while self._worklist:
                cell = self._worklist.popleft()
                cell.is_queued = False
                self._run(cell)
            for cell in self._open.values():
                self._final[cell.key] = cell.answer
        finally:
            self._open.clear()
            self._running.clear()
            self._worklist.clear()
        return first.answer

    def _run(self, cell: _Cell) -> bool:
        """Put the question once. True if that settles it."""
        self._running.append(cell)
        found = frozenset(self._question(cell.key))
        self._running.pop()
        if not found <= cell.answer:
            cell.answer = cell.answer | found if cell.answer else found
            for reader in cell.readers:
                self._enqueue(reader)
        if cell.waits:
            return False
        self._final[cell.key] = cell.answer
        del self._open[cell.key]
        return True

    def _enqueue(self, cell: _Cell) -> None:
        if not cell.is_queued:
            cell.is_queued = True
            self._worklist.append(cell)


Found = TypeVar("Found")


class Search(Generic[Key, Found]):
    """Finds the nearest key at which `step` finds something; elsewhere it gives the next keys.

    It ends only with a find, or when no key is left. Each step is taken once for all searches.
    """

    def __init__(self, step: Callable[[Key], tuple[Found | None, Sequence[Key]]]) -> None:
        self._step = cache(step)
        self._leads_nowhere: set[Key] = set()

    def nearest(self, *starts: Key) -> Found | None:
        queue = [key for key in dict.fromkeys(starts) if key not in self._leads_nowhere]
        seen = set(queue)
        for key in queue:
            found, following = self._step(key)
            if found is not None:
                return found
            for each in following:
                if each not in seen and each not in self._leads_nowhere:
                    seen.add(each)
                    queue.append(each)
        self._leads_nowhere |= seen
        return None
