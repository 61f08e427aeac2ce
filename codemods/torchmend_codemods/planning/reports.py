"""Building findings."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Site
from torchmend_codemods.causes import Obstacle
from torchmend_codemods.edits import Edit
from torchmend_codemods.findings import Finding, Fix, Form, Safety
from torchmend_codemods.planning import observed, places

APPLY = "`torchmend fix` applies this."


def fix(
    edits: Iterable[Edit],
    obstacle: Obstacle | None,
    form: Form = "only",
    safety: Safety = Safety.SAFE,
) -> list[Fix]:
    """The fix that `edits` make: unsafe past an obstacle, and none past a fatal one."""
    if obstacle is None:
        return [Fix(safety, tuple(edits), form)]
    assumption = obstacle.cause.assumption
    usable = assumption and not obstacle.fatal
    return [Fix(Safety.UNSAFE, tuple(edits), form, assumption)] if usable else []


def finding(
    node: ast.expr,
    message: str,
    obstacle: Obstacle | None,
    fixes: Iterable[Fix] = (),
    note: str = "",
) -> Finding:
    source = places.source_of(node)
    return Finding(
        "",
        *source.position(source.start(node)),
        *source.position(source.end(node)),
        message=(f"{message}: {obstacle.detail}" if obstacle else message) + note,
        advice=obstacle.cause.advice if obstacle else APPLY,
        cause=obstacle.cause.title if obstacle else "",
        fixes=tuple(fixes),
        statement_lines=syntax.statement_lines(node),
    )


def site_findings(
    facts: Facts, site: Site, message: str, obstacle: Obstacle | None, fixes: Iterable[Fix] = ()
) -> Iterator[Finding]:
    """One finding for the site, and one like it for each of its operands."""
    fixes = tuple(fixes)
    for each in (site, *site.operands):
        yield finding(each.node, message, obstacle, fixes, observed.note(facts, each.node))
