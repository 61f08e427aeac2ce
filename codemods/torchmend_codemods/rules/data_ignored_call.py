"""`x.data.set_(y)`, `x.data.resize_(n)` and their like, which leave x as it is."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.code.operations import step_name
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.layouts.construction import just_built
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.tensors.features import Feature
from torchmend_codemods.analysis.tensors.values import Role
from torchmend_codemods.analysis.vocabulary import RESHAPES
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Change, Edit
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import accesses, guards, reports, transfers
from torchmend_codemods.rules import Rule

_RESIZES = ("resize_", "resize_as_")


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.RESHAPE):
        name = next(name for name in map(step_name, site.steps) if name in RESHAPES)
        message = f"`{name}` on {quote(site.node)} leaves {quote(site.receiver)} as it is"
        plan = accesses.operands(facts, site, True)
        obstacle = _obstacle(facts, site) or accesses.obstacle(facts, site) or plan.obstacle
        edits = [*plan.edits, *_rewrite(facts, site), *guards.no_grad(facts, site.statement)]
        fixes = reports.fix(edits, obstacle, safety=Safety.REPAIR)
        yield from reports.site_findings(facts, site, message, obstacle, fixes)


def _resizes(facts: Facts, site: Site) -> list[ast.expr]:
    """The calls that raise if they are made on the tensor itself, as it may require grad."""
    is_constant = facts.layouts.of(site.receiver).constant
    return [] if is_constant else [step for step in site.steps if step_name(step) in _RESIZES]


def _rewrite(facts: Facts, site: Site) -> list[Edit]:
    resizes, source = _resizes(facts, site), facts.source
    if not resizes:
        return [accesses.dropped(site.node)]
    tensor, end = source.code(site.receiver), source.end(resizes[-1])
    detach = accesses.detached(site.node)
    return [detach._replace(text=f"set_({tensor}.detach()"), Change(end - 1, end, "))")]


def _obstacle(facts: Facts, site: Site) -> Obstacle | None:
    tensor, statement = site.receiver, site.statement
    repeats_call = _resizes(facts, site) and any(isinstance(n, ast.Call) for n in ast.walk(tensor))
    if repeats_call or not guards.can_guard(facts, statement):
        detail = "the statement calls code that may need autograd; give its result a name first"
        return Obstacle(Cause.NO_EQUIVALENT, detail, True)
    if compiled := transfers.breaks_compiled_graph(facts, tensor):
        return compiled
    value = facts.inference.value(tensor).innermost()
    if value.is_view:
        return Obstacle(Cause.RESIZING, f"{quote(tensor)} is a view")
    is_parallel = facts.features.nearby(scope_of(tensor), Feature.DATA_PARALLEL)
    may_be_wrapped = value.role is Role.PARAMETER or (value.role is Role.ANY and is_parallel)
    if may_be_wrapped and not just_built(tensor, facts.inference):
        detail = f"the fix ends gradient sync if DistributedDataParallel wraps {quote(tensor)}"
        return Obstacle(Cause.RESIZING, detail)
    return None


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
    held_back="""On a module's parameter that DistributedDataParallel may already wrap, on a view,
    in compiled code, and while a graph is live.""",
    find=find,
)
