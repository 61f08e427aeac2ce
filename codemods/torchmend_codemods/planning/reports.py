"""Building findings."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Site
from torchmend_codemods.causes import Obstacle
from torchmend_codemods.edits import Edit
from torchmend_codemods.findings import Finding, Fix, Form, Safety
from torchmend_codemods.source import Located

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
    facts: Facts,
    node: Located,
    statement: ast.stmt,
    message: str,
    obstacle: Obstacle | None,
    fixes: Iterable[Fix] = (),
) -> Finding:
    source = facts.source
    return Finding(
        "",
        *source.position(source.start(node)),
        *source.position(source.end(node)),
        message=f"{message}: {obstacle.detail}" if obstacle else message,
        advice=obstacle.cause.advice if obstacle else APPLY,
        cause=obstacle.cause.title if obstacle else "",
        fixes=tuple(fixes),
        statement_lines=_lines(statement, node),
    )


def _lines(statement: ast.stmt, node: Located) -> tuple[int, int]:
    """The lines of a simple statement, or of a compound one's header."""
    inner = getattr(statement, "cases", None) or getattr(statement, "body", None)
    last = node.end_lineno or node.lineno
    if not isinstance(inner, list):
        return statement.lineno, statement.end_lineno or last
    first = inner[0].pattern if isinstance(inner[0], ast.match_case) else inner[0]
    below = first.lineno
    parts = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr)]
    ends = [last, *(each.end_lineno or 0 for each in parts if each.lineno <= below)]
    return (
        (min(statement.lineno, node.lineno), max(ends))
        if node.lineno <= below
        else (node.lineno, last)
    )


def site_findings(
    facts: Facts, site: Site, message: str, obstacle: Obstacle | None, fixes: Iterable[Fix] = ()
) -> Iterator[Finding]:
    """One finding for the site, and one like it for each of its operands."""
    fixes, own = tuple(fixes), (site, *site.operands)
    is_traced = any(each.op in facts.settled_by_trace for each in own)
    seen = facts.observed(site)
    note = ""
    if seen and is_traced:
        note = f" (observed in {seen.calls} call{'s' * (seen.calls != 1)})"
    elif seen and not seen.calls and obstacle:
        note = " (never ran in the trace)"
    for each in own:
        found = finding(facts, each.node, site.statement, message, obstacle, fixes)
        yield found._replace(message=found.message + note, traced=is_traced)
