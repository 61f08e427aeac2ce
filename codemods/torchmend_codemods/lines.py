"""Changes to a text as changed lines, without comparing the lines that no change touches."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from torchmend_codemods.edits import Change, splice

_MAX_COMPARED = 400


def changed_lines(
    text: str, changes: Sequence[Change], line: re.Pattern[str]
) -> Iterator[tuple[range, range, list[str]]]:
    """Old lines, the new lines that replace them, counted from 0, and the new lines' text.

    `line` matches one line with its end.
    """
    lines = line.findall(text)
    starts = [0, *accumulate(map(len, lines))]
    regions: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        first, last = (min(bisect_right(starts, at), len(lines)) for at in change[:2])
        if regions and first - 1 < regions[-1][1]:
            regions[-1][2].append(change)
            regions[-1] = (regions[-1][0], last, regions[-1][2])
        else:
            regions.append((first - 1, last, [change]))
    shift = 0
    for first, last, own in regions:
        old, new = lines[first:last], line.findall(splice(text, own, starts[first], starts[last]))
        for a, b, c, d in _differing(old, new):
            at = first + shift
            yield range(first + a, first + b), range(at + c, at + d), new[c:d]
        shift += len(new) - len(old)


def _differing(old: list[str], new: list[str]) -> list[tuple[int, int, int, int]]:
    from difflib import SequenceMatcher

    if len(old) > _MAX_COMPARED:
        return [(0, len(old), 0, len(new))]
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(a, b, c, d) for tag, a, b, c, d in steps if tag != "equal"]
