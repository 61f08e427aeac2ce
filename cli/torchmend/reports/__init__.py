"""The formats of `check`. Each module has one `render(report) -> str`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torchmend.processing import Result
from torchmend_codemods import Finding


class Entry(NamedTuple):
    """A finding whose lines count as the user sees them: in a notebook, within the cell."""

    path: str
    cell: int | None
    finding: Finding

    @property
    def location(self) -> str:
        cell = f"cell {self.cell}:" if self.cell else ""
        return f"{self.path}:{cell}{self.finding.line}:{self.finding.column}"

    @property
    def assumption(self) -> str:
        return self.finding.fixes[0].assumption if self.finding.fixes else ""

    @property
    def explanation(self) -> str:
        """The reason and what to do, in full."""
        assumes = f" The unsafe fix assumes that {self.assumption}." * bool(self.assumption)
        cell = f"Cell {self.cell}, line {self.finding.line}: " if self.cell else ""
        return f"{cell}{self.finding.message}.{assumes} {self.finding.advice}"


class Report(NamedTuple):
    entries: list[Entry]
    errors: list[tuple[str, str]]  # The path and the cause.
    unlisted: int  # Unknown receivers that are only counted.

    def groups(self) -> list[tuple[str, list[Entry]]]:
        """The entries under a title for each cause: default fixes, then the largest first."""
        groups = defaultdict(list)
        for entry in self.entries:
            groups[entry.finding.cause].append(entry)
        causes = sorted(groups, key=lambda cause: (bool(cause), -len(groups[cause]), cause))
        return [(c[:1].upper() + c[1:] or "Fixed by default", groups[c]) for c in causes]


def entries(results: Iterable[Result]) -> list[Entry]:
    found = []
    for result in results:
        for finding in result.findings if result.document else ():
            assert result.document
            cell, line = result.document.locate(finding.line)
            if cell:
                finding = finding._replace(
                    line=line, end_line=finding.end_line - finding.line + line
                )
            found.append(Entry(result.task.shown, cell, finding))
    return found
