"""Changed lines, grouped with the context around them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchmend_codemods.edits import Change
from torchmend_codemods.lines import changed_lines

_CONTEXT = 3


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
    for old, new, _ in changed_lines(text, changes, line):
        run = Run(old, new)
        if groups and old.start == (previous := groups[-1][-1]).old.stop:
            groups[-1][-1] = Run(
                range(previous.old.start, old.stop), range(previous.new.start, new.stop)
            )
        elif groups and old.start - groups[-1][-1].old.stop <= 2 * _CONTEXT:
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
