"""Runs the rules on one source, and applies the fixes that were chosen."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.edits import Change, splice
from torchmend_codemods.errors import SourceError
from torchmend_codemods.findings import Finding, Fix
from torchmend_codemods.rules import Rule, all_rules
from torchmend_codemods.settings import Settings
from torchmend_codemods.source import MAX_NESTING, Source, check_compiles, check_syntax
from torchmend_codemods.suppression import unsuppressed
from torchmend_codemods.trace.verdicts import Observations
from torchmend_codemods.transforms import carry_out


def applicable_rules(text: str, settings: Settings) -> list[Rule]:
    """The selected rules that may find something, judged without parsing."""
    rules = [
        rule
        for name, rule in all_rules().items()
        if name not in settings.ignore and (name in settings.select or not settings.select)
    ]
    searches = {rule.offsets for rule in rules}
    hits = {search for search in searches if next(search(text), None) is not None}
    return [rule for rule in rules if rule.offsets in hits]


def find(
    text: str,
    path: str,
    project: Project,
    settings: Settings,
    observations: Observations | None = None,
) -> list[Finding]:
    """The findings in `text`, the source of the file at the absolute `path`, in source order."""
    rules = applicable_rules(text, settings)
    if not rules:
        return []
    with deep_recursion():
        module = project.open(path, text)
        facts = Facts(module, project, settings, observations)
        found = [f._replace(rule=rule.name) for rule in rules for f in rule.find(facts)]
        if module.outline.has_doubts or (found and not module.outline.is_whole):
            check_syntax(text)
    found.sort(
        key=lambda finding: (finding.line, finding.column, finding.end_line, finding.end_column)
    )
    return unsuppressed(facts.source, found)


def apply(text: str, fixes: Iterable[Fix]) -> list[Change]:
    """The changes that the fixes make to `text`. The result is checked to compile."""
    with deep_recursion():
        changes = carry_out(Source(text), (edit for fix in fixes for edit in fix.edits))
        try:
            if changes:
                check_compiles(splice(text, changes))
        except SourceError as error:
            check_compiles(text)
            raise SourceError(f"left alone, as its rewrite would not compile ({error})") from None
    return changes


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Leave room for code that nests as deep as the stated limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 5 * MAX_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
