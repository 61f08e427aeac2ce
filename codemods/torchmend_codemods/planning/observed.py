"""How a trace changes the verdict on a site."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.trace.signs import Sign

_CONFLICTS = {
    Sign.VERSION_CONFLICT: "a later backward pass would have failed its version check",
    Sign.LAZY: "it ran on an uninitialized parameter",
    Sign.SUBCLASS: "it ran on a tensor subclass or a conjugate view",
    Sign.TRANSFORMED: "it ran under torch.jit.trace or a torch.func transform",
}
_ABOUT_GRAPHS = (
    Cause.LIVE_GRAPH,
    Cause.IN_PASS,
    Cause.GATHERING,
    Cause.MANY_CALLERS,
    Cause.SAVED_READ,
)


def signs(facts: Facts, node: ast.expr) -> frozenset[Sign] | None:
    """What the trace saw, if the site ran."""
    seen = facts.observed(node)
    return seen.signs if seen and seen.calls else None


def weigh(facts: Facts, site: Site, static: Obstacle | None) -> Obstacle | None:
    """The obstacle that remains, or arises, with the trace's evidence."""
    seen = signs(facts, site.node)
    if seen is None:
        return static
    for sign, conflict in _CONFLICTS.items():
        if sign in seen:
            return Obstacle(Cause.SEEN_CONFLICT, f"in the trace, {conflict}")
    if static is None or static.cause is Cause.SPECIAL_TENSOR:
        return None
    # A run without a backward pass says nothing about graphs, and a repair changes what ran.
    settles = Sign.BACKWARD_RAN in seen and site.form is not Form.RESHAPE
    return None if settles and static.cause in _ABOUT_GRAPHS else static


def is_exotic(facts: Facts, site: Site) -> bool:
    """Whether the trace saw a tensor that behaves differently under no_grad."""
    return bool((signs(facts, site.node) or frozenset()) & {Sign.SPARSE, Sign.INFERENCE})


def note(facts: Facts, node: ast.expr) -> str:
    seen = facts.observed(node)
    if seen is None:
        return ""
    if not seen.calls:
        return " (never ran in the trace)"
    return f" (observed in {seen.calls} call{'s' * (seen.calls != 1)})"
