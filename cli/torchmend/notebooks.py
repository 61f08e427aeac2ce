"""Holds back the fixes that IPython could not run where they would go."""

from __future__ import annotations

from collections.abc import Callable, Collection

from torchmend_codemods import Finding
from torchmend_codemods.documents import Document
from torchmend_codemods.errors import MagicError
from torchmend_codemods.findings import Fix

_CAUSE = "behind a magic"
_ADVICE = "Move the code out of the magic, or into a `%%time` cell, and run torchmend again."


def outside_magics(document: Document, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Make the findings in code that a magic runs manual, with all that share their fixes."""
    behind = (f for f in findings if document.is_behind_magic(*f.statement_lines))
    return _without(findings, {fix for finding in behind for fix in finding.fixes})


def writable(
    findings: tuple[Finding, ...], attempt: Callable[[Fix], object]
) -> tuple[Finding, ...]:
    """Make a finding manual if `attempt` shows that its fix reaches a magic on another line."""
    failed = set()
    for fix in {fix for finding in findings for fix in finding.fixes}:
        try:
            attempt(fix)
        except MagicError:
            failed.add(fix)
    return _without(findings, failed)


def _without(findings: tuple[Finding, ...], fixes: Collection[Fix]) -> tuple[Finding, ...]:
    return tuple(
        finding._replace(
            fixes=(),
            cause=_CAUSE,
            advice=_ADVICE,
            message=f"{finding.message}; the fix would change code that a magic runs",
        )
        if fixes and any(fix in fixes for fix in finding.fixes)
        else finding
        for finding in findings
    )
