"""How a trace changes the verdict on a site."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.causes import Cause, Obstacle

_ABOUT_GRAPHS = (
    Cause.LIVE_GRAPH,
    Cause.IN_PASS,
    Cause.GATHERING,
    Cause.MANY_CALLERS,
    Cause.SAVED_READ,
)


def weigh(facts: Facts, site: Site, static: Obstacle | None) -> Obstacle | None:
    """The obstacle that remains, or arises, with the trace's evidence."""
    seen = facts.observed(site.node)
    if seen is None or not seen.calls:
        return static
    if conflict := seen.conflict:
        cause = Cause.CAST if conflict.kind == "cast" else Cause.SEEN_CONFLICT
        return Obstacle(cause, f"in the trace, {conflict.text}")
    if static is None or (static.cause is Cause.SPECIAL_TENSOR and seen.is_plain):
        return None
    # A repair changes what ran.
    settles = seen.graph_free and site.form is not Form.RESHAPE
    return None if settles and static.cause in _ABOUT_GRAPHS else static


def is_exotic(facts: Facts, site: Site) -> bool:
    """Whether the trace saw a tensor that behaves differently under no_grad."""
    return bool((seen := facts.observed(site.node)) and seen.sparse_or_inference)


def note(facts: Facts, node: ast.expr) -> str:
    seen = facts.observed(node)
    if seen is None:
        return ""
    if not seen.calls:
        return " (never ran in the trace)"
    return f" (observed in {seen.calls} call{'s' * (seen.calls != 1)})"
