"""The formats of `check`. Each module has one `render(report) -> str`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torchmend.discovery import shown_path
from torchmend.processing import Result
from torchmend.terminal import TRACED
from torchmend_codemods import Finding, Safety
from torchmend_codemods.documents.script import Region
from torchmend_codemods.listing import is_within
from torchmend_codemods.repository import find_checkout


class Entry(NamedTuple):
    """A finding whose lines count as the user sees them: in a notebook, within the cell."""

    path: str
    cell: int | None
    finding: Finding
    region: Region  # In the file itself, which for a notebook is JSON.
    sites: int = 1

    @property
    def mark(self) -> str:
        return TRACED * self.finding.traced

    @property
    def reason(self) -> str:
        return self.finding.message + f" ({self.sites} sites)" * (self.sites > 1)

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
        return f"{cell}{self.reason}.{assumes} {self.finding.advice}"


class Report(NamedTuple):
    entries: list[Entry]
    errors: list[tuple[str, str]]  # The path and the cause.
    unlisted: int  # Unknown receivers that are only counted.

    def statements(self) -> list[Entry]:
        """One entry for each statement, in which the site that is furthest from a fix leads."""
        sites = defaultdict(list)
        for entry in self.entries:
            sites[entry.path, entry.finding.statement_lines].append(entry)
        return list(map(_merged, sites.values()))

    def groups(self) -> list[tuple[str, list[Entry]]]:
        """The statements under a title for each cause: default fixes, then the largest first."""
        groups = defaultdict(list)
        for entry in self.statements():
            groups[entry.finding.cause].append(entry)
        causes = sorted(groups, key=lambda cause: (bool(cause), -len(groups[cause]), cause))
        return [(c[:1].upper() + c[1:] or "Fixed by default", groups[c]) for c in causes]


def entries(results: Iterable[Result]) -> list[Entry]:
    found = []
    for result in results:
        for finding in result.findings if (document := result.document) else ():
            assert document
            start, end = (finding.line, finding.column), (finding.end_line, finding.end_column)
            region = document.region(*start, *end)
            cell, line = document.locate(finding.line)
            if cell:
                finding = finding._replace(
                    line=line,
                    column=document.column(*start),
                    end_line=finding.end_line - finding.line + line,
                    end_column=document.column(*end),
                )
            found.append(Entry(result.task.shown, cell, finding, region))
    return found


def repository_path(shown: str) -> str:
    """The path from the top of the repository, which is how a code host finds the file."""
    path, top = os.path.abspath(shown), find_checkout(os.getcwd())
    if not (top and is_within(path, top)):
        top = find_checkout(os.path.dirname(path))
    return shown_path(path, top)


def _merged(sites: list[Entry]) -> Entry:
    lead = max(sites, key=_urgency)
    reasons = {lead.finding.cause: lead.finding.message}
    for entry in sites:
        if entry.finding.cause:
            reasons.setdefault(entry.finding.cause, entry.finding.message)
    finding = lead.finding._replace(
        message="; also ".join(reasons.values()), traced=any(e.finding.traced for e in sites)
    )
    return lead._replace(finding=finding, sites=len(sites))


def _urgency(entry: Entry) -> tuple[bool, int, bool]:
    finding = entry.finding
    return not finding.advisory, list(Safety).index(finding.safety), finding.rule != "data-read"
