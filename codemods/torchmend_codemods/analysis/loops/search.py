"""A look at the text for placeholder loops, so that most files need no parsing."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STORE = re.compile(r"\](?: *[-+*]?=(?!=)|(?:\.data)?\.copy_\(|, *[\w\[\]:, ]+=(?!=))")
_STORED = re.compile(r"(?<![\w.])([\w.]+?)(?:\.data)?\[")
_FOR = re.compile(r"for[ \t(]([\w, ()]+?) in\b\s*(.*(?:\(\s+.*)?)")
_COUNTS = re.compile(r"range|enumerate|\(\s*$")
_CHUNK = re.compile(r"[\w)\]] *: *[\w(]")
_NAMES = re.compile(r"\w+")
_ALLOCATED = re.compile(
    r"(?: *[,:][^=\n(]*)? *=\s*[^=\n]*?(?:zeros|empty|ones|full|Tensor|new|clone)(?:_like)?\("
)
_LOOKBACK = 20_000


def fill_offsets(text: str) -> Iterator[int]:
    """Where a loop may store into a blank tensor. Cheap enough to run on every file."""
    for store in _STORE.finditer(text):
        end = store.start()
        if text[end - 1] in "\"'":
            continue
        start = max(text.rfind("\n", 0, end), 0)
        # Brackets that opened on an earlier line.
        while (
            text.count("[", start, end) <= text.count("]", start, end)
            and end - start < 400
            and start
        ):
            start = max(text.rfind("\n", 0, start), 0)
        floor = max(start - _LOOKBACK, 0)
        for stored in _STORED.finditer(text, start, store.end()):
            allocated = _allocation_before(text, stored[1], floor, end)
            if allocated >= 0 and _is_counted(
                text, allocated, text[stored.end() : store.end()], end
            ):
                yield end
                break


def _is_counted(text: str, start: int, index: str, end: int) -> bool:
    """Whether a loop since `start` has a variable that occurs in `index`, or may move a slice."""
    loops = _FOR.findall(text, start, end)
    counters = {
        name for names, source in loops if _COUNTS.search(source) for name in _NAMES.findall(names)
    }
    return bool(loops and _CHUNK.search(index)) or not counters.isdisjoint(_NAMES.findall(index))


def _allocation_before(text: str, name: str, floor: int, before: int) -> int:
    while (before := text.rfind(name, floor, before)) >= 0:
        if _ALLOCATED.match(text, before + len(name)):
            break
    return before
