"""Changes to a text as changed lines, without comparing the lines that no change touches."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from torchmend_codemods.edits import Change, splice

_CONTEXT = 3
_MAX_COMPARED = 400


class Run(NamedTuple):
    """Old lines that new lines replace, counted from 0."""

    old: range
    new: range


class Hunk(NamedTuple):
    old: range  # With the context around the runs.
    new: range
    runs: list[Run]

    def rows(self) -> Iterator[tuple[bool, Run]]:
        """All of the hunk in order, each part with whether it changes."""
        old, new = self.old.start, self.new.start
        for run in self.runs:
            yield False, Run(range(old, run.old.start), range(new, run.new.start))
            yield True, run
            old, new = run.old.stop, run.new.stop
        yield False, Run(range(old, self.old.stop), range(new, self.new.stop))


def hunks(text: str, changes: Sequence[Change], line: re.Pattern[str]) -> list[Hunk]:
    """`line` matches one line with its end."""
    lines = line.findall(text)
    groups: list[list[Run]] = []
    for run in _runs(text, lines, changes, line):
        if groups and run.old.start - groups[-1][-1].old.stop <= 2 * _CONTEXT:
            groups[-1].append(run)
        else:
            groups.append([run])
    found = []
    for runs in groups:
        first, last = runs[0], runs[-1]
        before, after = min(first.old.start, _CONTEXT), min(len(lines) - last.old.stop, _CONTEXT)
        old = range(first.old.start - before, last.old.stop + after)
        found.append(Hunk(old, range(first.new.start - before, last.new.stop + after), runs))
    return found


def _runs(
    text: str, lines: list[str], changes: Sequence[Change], line: re.Pattern[str]
) -> Iterator[Run]:
    starts = [0, *accumulate(map(len, lines))]
    regions: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        first, last = (min(bisect_right(starts, at), len(lines)) for at in change[:2])
        if regions and first - 1 <= regions[-1][1]:
            regions[-1][2].append(change)
            regions[-1] = (regions[-1][0], last, regions[-1][2])
        else:
            regions.append((first - 1, last, [change]))
    shift = 0
    for first, last, own in regions:
        old, new = lines[first:last], line.findall(splice(text, own, starts[first], starts[last]))
        for old_part, new_part in _differing(old, new):
            yield Run(_shifted(old_part, first), _shifted(new_part, first + shift))
        shift += len(new) - len(old)


def _differing(old: list[str], new: list[str]) -> list[Run]:
    if len(old) == len(new) == 1 or len(old) > _MAX_COMPARED:
        return [Run(range(len(old)), range(len(new)))]
    steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [Run(range(a, b), range(c, d)) for tag, a, b, c, d in steps if tag != "equal"]


def _shifted(lines: range, by: int) -> range:
    return range(lines.start + by, lines.stop + by)
