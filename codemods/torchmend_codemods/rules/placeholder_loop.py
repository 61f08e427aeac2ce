"""A blank tensor that a loop fills slot by slot."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.layouts.shapes import has_rank
from torchmend_codemods.analysis.loops.appends import Append
from torchmend_codemods.analysis.loops.placeholders import Placeholder, slot_access
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.analysis.tensors.features import Feature
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.analysis.vocabulary import DTYPES
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding, Fix, Safety
from torchmend_codemods.planning import reports
from torchmend_codemods.planning.stacks import Stack
from torchmend_codemods.rules import Rule

APPEND_ASSUMES = "each value has its slot's shape, dtype and device, and is not changed later"


def find(facts: Facts) -> Iterator[Finding]:
    for placeholder in facts.placeholders:
        if any(write.data for write in placeholder.writes):
            continue
        target, obstacle = placeholder.writes[0].target, placeholder.obstacle
        message = f"filling `{placeholder.name}` in a loop makes its backward pass quadratic"
        if obstacle:
            yield reports.finding(target, message, obstacle)
            continue
        obstacle, append = (
            _half_under_autocast(facts, placeholder),
            facts.appends.judge(placeholder),
        )
        stack = Stack(facts, placeholder)
        if append is Append.EXACT:
            fixes = reports.fix(stack.appending(), obstacle, "append")
        else:
            safety = Safety.REPAIR if placeholder.reads_slots else Safety.SAFE
            fixes = reports.fix(stack.with_slots(), obstacle, "guarded", safety)
        if append is Append.PLAUSIBLE:
            fixes.append(Fix(Safety.UNSAFE, tuple(stack.appending()), "append", APPEND_ASSUMES))
        yield reports.finding(target, message, obstacle, fixes, _hint(facts, placeholder))


def _half_under_autocast(facts: Facts, placeholder: Placeholder) -> Obstacle | None:
    dtype, scope = facts.appends.layout(placeholder).dtype, scope_of(placeholder.counter.loop)
    if dtype in DTYPES - {"float16"} or not facts.features.nearby(scope, Feature.AUTOCAST):
        return None
    if dtype == "float16" or facts.features.in_file(scope, Feature.HALF):
        return Obstacle(Cause.HALF_STACK, "bfloat16 autocast cannot stack float16 tensors")
    return None


def _hint(facts: Facts, placeholder: Placeholder) -> str:
    """Point at a read that keeps the backward pass quadratic."""
    loop = placeholder.counter.loop
    items = (node for node in ast.walk(loop) if isinstance(node, ast.Subscript))
    for access in filter(None, map(slot_access, filter(syntax.is_load, items))):
        tensor = access.node.value
        value = facts.inference.value(tensor)
        if (
            syntax.dotted(tensor) in ("", placeholder.name)
            or syntax.integer(access.position) is not None
        ):
            continue
        layout = facts.layouts.of(tensor)
        is_tensor = value.kind is Kind.TENSOR or (value.may_be_tensor and has_rank(layout.shape))
        if is_tensor and not layout.constant:
            unbind = f"{syntax.dotted(tensor)}.unbind({access.dim or ''})"
            return f"; take {quote(access.node)} from `{unbind}` to remove the other quadratic cost"
    return ""


RULE = Rule(
    name="placeholder-loop",
    summary="Collect a loop's results in a list and `torch.stack` them",
    why="""Backward through `out[t] = ...` copies the whole of `out` once per step. Assignment also
    casts, moves, broadcasts and copies, and `append` does none of these. So a plain append is the
    default only where each value provably fits; elsewhere the list holds one slot per step, and
    the plain append is offered as unsafe. A recurrence that reads earlier slots raises in
    backward today, so its rewrite is a repair. Gradients may differ by rounding.""",
    before="""
    import torch

    def unroll(cell, x, h):
        steps, batch, width = x.shape
        out = x.new_zeros(steps, batch, width)
        for t in range(steps):
            h = cell(x[t], h)
            out[t] = h
        return out
    """,
    after="""
    import torch

    def unroll(cell, x, h):
        steps, batch, width = x.shape
        out_steps = [x.new_zeros(batch, width) for _ in range(steps)]
        for t in range(steps):
            h = cell(x[t], h)
            out_steps[t][...] = h
        out = torch.stack(out_steps) if out_steps else x.new_zeros(steps, batch, width)
        return out
    """,
    held_back="""Where the placeholder is aliased, stored on `self`, captured, used whole in the
    loop, filled inside `try`, or filled in chunks or parts of slots. Nothing is reported where
    nothing is gained: under `no_grad`, and for integers, booleans, Python scalars and padding.""",
    find=find,
    offsets=fill_offsets,
)
