"""`x.data.set_(y)`, `x.data.resize_(n)` and their like, which leave x as it is."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Op, key
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.torch_ops import RESHAPES
from torchmend_codemods.analysis.values import Is
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, GradMode, Read, Replace
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import assignments, blocks, obstacles, reads, reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule

_RESIZES = ("resize_", "resize_as_")


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.RESHAPE):
        call, source = next(step for step in site.steps if step.method in RESHAPES), facts.source
        alias, tensor = quote(source, site.node), quote(source, site.node.value)
        message = f"`{call.method}` on {alias} leaves {tensor} as it is"
        edits, mode = _rewrite(facts, site, call)
        plan = reads.operands(facts, site, True)
        found = [_obstacle(facts, site, call, mode), *assignments.against_repointing(facts, site)]
        obstacle = obstacles.weigh(facts, site, found) or plan.obstacle
        edits += [*plan.edits, *blocks.guard(facts, site.op, mode)]
        fixes = reports.fix(edits, obstacle, safety=Safety.REPAIR)
        yield from reports.site_findings(facts, site, message, obstacle, fixes)


def _rewrite(facts: Facts, site: Site, call: Op) -> tuple[list[Edit], GradMode]:
    dropped, tensor = Read(facts.span(site.node), False), facts.span(site.node.value)
    is_value = call.method == "set_" and len(call.inputs) == 2 and call is site.top
    if is_value and facts.analysis.layouts.is_update(site.receiver, call.inputs[1]):
        method = Replace(facts.span(call.args[0].node), "{0}.copy_", (tensor,))
        return [method], "no_grad"
    is_plain = not facts.analysis.gradients.is_tracked(site.receiver, by_callers=True)
    mode = "no_grad" if is_plain else assignments.mode_of_set(facts, site)
    if call.method not in _RESIZES or is_plain:
        return [dropped], mode
    # A tensor that requires grad refuses `resize_`.
    given = tuple(facts.span(each) for each in (*call.node.args, *call.node.keywords))
    holes = ", ".join(f"{{{number}}}" for number in range(1, len(given) + 1))
    template = f"{{0}}.set_({{0}}.detach().{call.method}({holes}))"
    return [Replace(facts.span(call.node), template, (tensor, *given))], mode


def _obstacle(facts: Facts, site: Site, call: Op, mode: GradMode) -> Obstacle | None:
    purity, function = facts.analysis.purity, site.op.function
    repeats_call = call.method in _RESIZES and any(
        isinstance(n, ast.Call) for n in ast.walk(site.node)
    )
    is_odd = (
        call is not site.steps[0]
        or any(isinstance(n, ast.Starred) for n in call.node.args)
        or call.keywords
    )
    if repeats_call or not purity.allows_no_grad(site.statement, function):
        detail = "the statement calls code that may need autograd; give its result a name first"
        return Obstacle(Cause.NO_EQUIVALENT, detail)
    if (
        call.method in _RESIZES
        and is_odd
        and facts.analysis.gradients.is_tracked(site.receiver, True)
    ):
        return Obstacle(Cause.NO_EQUIVALENT, "a tensor that requires grad refuses this call")
    if call.method not in ("set_", *_RESIZES) or len(call.inputs) == 1:
        return Obstacle(Cause.IGNORED_CALL, "working code may have grown around that")
    if call.method in _RESIZES and call is not site.top and _may_keep_size(facts, site, call):
        return Obstacle(Cause.IGNORED_CALL, "with as many elements, the write works as it is")
    return None


def _may_keep_size(facts: Facts, site: Site, call: Op) -> bool:
    """Whether a resize may be meant as a view: of a layer's tensor, or by the tensor's own size."""
    parts = list(call.inputs[1:])
    for op in parts:
        if key(op) == key(site.receiver):
            return True
        parts += [each for each in op.inputs if each not in parts]
    return not facts.program.value(site.receiver).isdisjoint({Is.PARAMETER, Is.BUFFER})


RULE = Rule(
    name="data-ignored-call",
    summary="Make `.data.set_()`, `.data.resize_()` and their like take effect",
    why="""Each `.data` is a new tensor object, so a call that changes its shape or storage is lost
    with it. A tensor that requires grad refuses `resize_`, and takes the resized alias with
    `set_` instead.""",
    before="""
    import torch

    filters = torch.randn(6, 3, requires_grad=True)
    filters.data.resize_(4, 3)
    """,
    after="""
    import torch

    filters = torch.randn(6, 3, requires_grad=True)
    with torch.no_grad():
        filters.set_(filters.detach().resize_(4, 3))
    """,
    held_back="""While a graph is live, on a view, and in compiled code. `t_`, `squeeze_` and their
    like are always `unsafe`, since working code may have grown around the ignored call. So is a
    resize before a write, of a parameter or to the same size, which may be meant as a view.""",
    find=find,
)
