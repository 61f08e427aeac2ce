"""In-place writes through `x.data`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import operation, step_name
from torchmend_codemods.analysis.code.scopes import definitions, scope_of
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.tensors.features import Feature
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, ToCall
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import accesses, guards, observed, reports
from torchmend_codemods.rules import Rule

_METHODS: dict[type[ast.operator], str] = {
    ast.Add: "add_",
    ast.Sub: "sub_",
    ast.Mult: "mul_",
    ast.Div: "div_",
    ast.FloorDiv: "floor_divide_",
    ast.Mod: "remainder_",
    ast.Pow: "pow_",
    ast.BitAnd: "bitwise_and_",
    ast.BitOr: "bitwise_or_",
    ast.BitXor: "bitwise_xor_",
    ast.LShift: "bitwise_left_shift_",
    ast.RShift: "bitwise_right_shift_",
}
_SAME_UNDER_NO_GRAD = vocab.VIEWS | vocab.VALUE_WRITES | {""}


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.WRITE):
        initialises = _initialises(site) and not _needs_detach(facts, site)
        is_guarded = not initialises and _can_guard(facts, site)
        plan = accesses.operands(facts, site, is_guarded)
        obstacle = accesses.obstacle(facts, site) or plan.obstacle
        edits = [*plan.edits, *_rewrite(facts, site, direct=initialises or is_guarded)]
        if is_guarded and not _needs_no_guard(facts, site):
            edits += guards.no_grad(facts, site.statement)
        if isinstance(site.statement, ast.AugAssign) and site.statement.target is site.node:
            obstacle = _not_in_place(facts, site, site.statement.value) or obstacle
        message = f"{quote(site.node)} hides a write from autograd"
        yield from reports.site_findings(
            facts, site, message, obstacle, reports.fix(edits, obstacle)
        )


def _rewrite(facts: Facts, site: Site, direct: bool) -> list[Edit]:
    statement, source = site.statement, facts.source
    if not isinstance(statement, ast.AugAssign) or statement.target is not site.node:
        return [accesses.dropped(site.node) if direct else accesses.detached(site.node)]
    # `x += v` stores x back, which is harmless only for a local variable.
    found, scope = definitions(site.receiver), scope_of(statement)
    is_local = found and all(scope_of(binding.node) is scope for binding in found)
    if direct and isinstance(site.receiver, ast.Name) and is_local:
        return [accesses.dropped(site.node)]
    operator = source.end(site.receiver), source.start(statement.value)
    method = _METHODS[type(statement.op)]
    return [ToCall(source.start(statement), source.end(statement), method, operator, not direct)]


def _initialises(site: Site) -> bool:
    """Whether this is `nn.init.f_(x.data)`, which turns autograd off by itself."""
    call = syntax.call_taking(site.top)
    is_view = all(step_name(step) in vocab.VIEWS | {""} for step in site.steps)
    return bool(call and site.is_point_of_statement and is_view and operation(call).is_initialiser)


def _needs_detach(facts: Facts, site: Site) -> bool:
    return facts.specials.needs_detach(site.receiver) or observed.is_exotic(facts, site)


def _can_guard(facts: Facts, site: Site) -> bool:
    """Whether the write can go to the tensor itself, with its statement under no_grad."""
    names = [step_name(step) for step in site.steps]
    if not site.is_point_of_statement or not _SAME_UNDER_NO_GRAD.issuperset(names):
        return False
    if call := syntax.call_taking(site.top):
        # `out=` may reshape its target, and collectives may run after the block.
        op, layouts = operation(call), facts.layouts
        result = layouts.without_out(op)
        if op.keyword("out") is not site.top or result.unproven(layouts.of(site.top), ("shape",)):
            return False
    if _needs_detach(facts, site):
        return False
    if any(facts.specials.overrides(site.receiver, name) for name in names[:1] if name):
        return False
    if facts.liveness.of_write(site.node, site.receiver).in_forward:
        return False
    return guards.can_guard(facts, site.statement)


def _needs_no_guard(facts: Facts, site: Site) -> bool:
    """Whether constants are written to a tensor that does not require grad."""
    given = [
        part for step in site.steps if isinstance(step, ast.Call) for part in syntax.arguments(step)
    ]
    is_call = isinstance(site.statement, ast.Expr) and site.statement.value is site.top
    constants = all(facts.inference.value(part).kind is Kind.SCALAR for part in given)
    return is_call and constants and not site.operands and facts.layouts.of(site.receiver).constant


def _not_in_place(facts: Facts, site: Site, operand: ast.expr) -> Obstacle | None:
    """Why `x.data += operand` may rebind the storage after all."""
    kind = facts.inference.value(operand).kind
    has_arrays = kind is Kind.UNKNOWN and facts.features.nearby(scope_of(operand), Feature.NUMPY)
    if kind in (Kind.ARRAY, Kind.DOUBTFUL) or has_arrays:
        detail = f"the operator is not in place if {quote(operand)} is an array"
        return Obstacle(Cause.NO_EQUIVALENT, detail, fatal=kind is Kind.ARRAY)
    if facts.specials.may_be_sparse(site.receiver) or observed.is_exotic(facts, site):
        detail = f"on a sparse or inference tensor, storing {quote(site.node)} back matters"
        return Obstacle(Cause.SPECIAL_TENSOR, detail)
    return None


RULE = Rule(
    name="data-write",
    summary="Write to the tensor itself under `torch.no_grad()`",
    why="""A write through `.data` leaves the version counter alone, so a backward pass that needs
    the old values uses the new ones without a word. Under `no_grad` it raises instead. Where the
    statement cannot move under `no_grad`, the write goes through `detach()`.""",
    before="""
    import torch

    def descend(model, lr):
        for p in model.parameters():
            p.data.add_(p.grad.data, alpha=-lr)
    """,
    after="""
    import torch

    def descend(model, lr):
        for p in model.parameters():
            with torch.no_grad():
                p.add_(p.grad, alpha=-lr)
    """,
    held_back="""In a forward pass, hook or `autograd.Function` that computes with the tensor;
    between a forward pass and its backward pass, also in a helper that is called from there; and
    in code that frees and gathers parameters.""",
    find=find,
)
