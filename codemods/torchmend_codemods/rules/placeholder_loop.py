"""A blank tensor that a loop fills slot by slot."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.loops.fills import Fill
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.causes import Obstacle
from torchmend_codemods.findings import Finding, Fix, Safety
from torchmend_codemods.planning import loops, reports
from torchmend_codemods.planning.stacks import Plan
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    analysis = facts.analysis.loops
    by_loop: dict[ast.stmt, list[tuple[Plan, str]]] = defaultdict(list)
    for fill in analysis.fills(facts.module):
        if any(write.slot.data for write in fill.writes):
            continue
        message = f"filling `{fill.name}` in a loop makes its backward pass quadratic"
        if analysis.evidence.carries_gradient(fill):
            plan = loops.plan(facts, fill)
            if isinstance(plan, Obstacle):
                yield _finding(facts, fill, message, plan, [])
            else:
                by_loop[fill.statements[-1]].append((plan, message))
        elif bare := _bare_plan(facts, fill):
            by_loop[fill.statements[-1]].append((bare, f"`{fill.name}` needs no placeholder"))
    for group in by_loop.values():
        broken = [plan for plan, _ in group if loops.is_repair(facts, plan.fill)]
        safety = Safety.REPAIR if broken else Safety.SAFE
        fixes = loops.fixes(facts, (plan for plan, _ in group), safety)
        for plan, message in group:
            if plan in broken:
                message = f"the loop overwrites `{plan.fill.name}` after a step has saved a slot"
            yield _finding(facts, plan.fill, message, None, fixes)


def _bare_plan(facts: Facts, fill: Fill) -> Plan | None:
    """With no gradient to speed up, only a rewrite without any guard is worth reading."""
    is_off = facts.program.operations.is_grad_off(fill.looped[0].op)
    if is_off or fill.reads or fill.function.name == "__init__":
        return None
    plan = loops.plan(facts, fill) if facts.analysis.loops.orders.of(fill) else None
    return plan if isinstance(plan, Plan) and plan.is_bare else None


def _finding(
    facts: Facts, fill: Fill, message: str, obstacle: Obstacle | None, fixes: list[Fix]
) -> Finding:
    write = fill.looped[0]
    return reports.finding(facts, write.slot.node, write.statement, message, obstacle, fixes)


RULE = Rule(
    name="placeholder-loop",
    summary="Collect a loop's results in a list and `torch.stack` them",
    why="""Backward through `out[t] = ...` copies the whole of `out` once per step, and raises
    where a step has saved an earlier slot; that rewrite is a repair. Assignment also casts, moves,
    broadcasts and copies, so the fix adds `.to`, `.expand`, `.clone` or a test for an empty list
    where the project leaves that open. Chunks that tile the tensor are joined with `torch.cat`.
    Where the placeholder's layout matters, or the loop may not reach its end, it stays, and one
    store after the loop fills it. Slots that are filled out of order, or read by index, go into
    `list(out.unbind())`.

    The list and the result exist side by side during the `stack`, so inference needs about twice
    the tensor's memory, and three times where the placeholder stays. Gradients may differ by
    rounding. Where no gradient can flow, only a loop that needs no guard is reported.""",
    before="""
    import torch
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self, width, hidden):
            super().__init__()
            self.hidden = hidden
            self.cell = nn.GRUCell(width, hidden)

        def forward(self, x):
            steps, batch, _ = x.shape
            out = torch.zeros(steps, batch, self.hidden)
            h = torch.zeros(batch, self.hidden)
            for t in range(steps):
                h = self.cell(x[t], h)
                out[t] = h
            return out
    """,
    after="""
    import torch
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self, width, hidden):
            super().__init__()
            self.hidden = hidden
            self.cell = nn.GRUCell(width, hidden)

        def forward(self, x):
            steps, batch, _ = x.shape
            out = []
            h = torch.zeros(batch, self.hidden)
            for t in range(steps):
                h = self.cell(x[t], h)
                out.append(h)
            out = torch.stack(out) if out else torch.zeros(steps, batch, self.hidden)
            return out
    """,
    held_back="""Where the placeholder is stored, passed on or used whole before it is full, where
    a slot that is read may be changed in place or kept, where chunks or cells may not cover the
    tensor in order, where a custom backward or a hook changes a value's gradient in place, where
    an unused value would lose its gradient of zeros, and under `torch.jit.trace`.""",
    find=find,
    offsets=fill_offsets,
)
