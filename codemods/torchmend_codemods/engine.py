"""Runs the rules on one source, and applies the fixes that were chosen."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchmend_codemods.analysis.facts import Analysis, Facts
from torchmend_codemods.edits import Change, KeepImport
from torchmend_codemods.findings import Finding, Fix, Safety
from torchmend_codemods.rules import Rule, all_rules
from torchmend_codemods.settings import Settings
from torchmend_codemods.source import MAX_NESTING
from torchmend_codemods.suppression import unsuppressed
from torchmend_codemods.trace.verdicts import Observations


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
    analysis: Analysis,
    settings: Settings,
    observations: Observations | None = None,
) -> list[Finding]:
    """The findings in `text`, the source of the file at the absolute `path`, in source order."""
    rules = applicable_rules(text, settings)
    if not rules:
        return []
    with deep_recursion():
        module = analysis.program.project.open(path, text)
        module.check()
        facts = Facts(analysis, module, settings, observations)
        found = [f._replace(rule=rule.name) for rule in rules for f in rule.find(facts)]
    found.sort(
        key=lambda finding: (finding.line, finding.column, finding.end_line, finding.end_column)
    )
    return _whole_statements(unsuppressed(facts.source, found))


def _whole_statements(findings: list[Finding]) -> list[Finding]:
    """A statement that is held back stays whole: its other sites wait with it."""
    waiting = [f for f in findings if not f.safety.is_default and not f.advisory]
    worst = {f.statement_lines: f for f in sorted(waiting, key=lambda f: not f.fixes)}

    def wait(finding: Finding) -> Finding:
        other = worst.get(finding.statement_lines)
        if other is None or not finding.fixes or (other.fixes and not finding.safety.is_default):
            return finding
        assumed = other.fixes[0].assumption if other.fixes else ""
        fixes = [fix._replace(safety=Safety.UNSAFE, assumption=assumed) for fix in finding.fixes]
        message = f"{finding.message}; it waits for the rest of its statement"
        held = finding._replace(message=message, cause=other.cause, advice=other.advice)
        return held._replace(fixes=tuple(fixes) if other.fixes else ())

    return [wait(finding) for finding in findings]


def apply(
    text: str,
    fixes: Iterable[Fix],
    path: str | None = None,
    tree: ast.Module | None = None,
) -> list[Change]:
    """The changes that the fixes make to `text`. The result is checked to compile.

    `path` finds the project's format style, and `tree` saves parsing `text` again.
    """
    edits = [edit for fix in fixes for edit in fix.edits]
    if not edits:
        return []
    # libcst takes longer to import than most checks take altogether.
    from torchmend_codemods.transforms import carry_out

    exported = {edit.name for edit in edits if isinstance(edit, KeepImport)}
    edits = [edit for edit in edits if not isinstance(edit, KeepImport)]
    with deep_recursion():
        return carry_out(text, edits, path, tree, exported)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Leave room for code that nests as deep as the stated limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10 * MAX_NESTING))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
