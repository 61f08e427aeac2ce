"""A placeholder that a loop fills through `.data`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import loops, reports
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    cause = Cause.GRADIENT_CUT
    for fill in facts.analysis.loops.cut_fills(facts.module):
        plan, detail, fixes = loops.plan(facts, fill), "no gradient reaches the stored value", []
        if isinstance(plan, Obstacle):
            detail += f", and {plan.detail}"
        else:
            fixes = loops.fixes(facts, [plan], Safety.UNSAFE, cause.assumption)
        message = f"filling `{fill.name}` through `.data` is likely a bug"
        for write in fill.writes:
            if node := write.slot.data:
                obstacle = Obstacle(cause, detail)
                yield reports.finding(facts, node, write.statement, message, obstacle, fixes)


RULE = Rule(
    name="placeholder-gradient-cut",
    summary="Let the gradient reach values that a loop stores through `.data`",
    why="""`out.data[t] = v` stores v's values and drops its graph, so whatever computed v is
    not trained through `out`. Hiding the write under `no_grad` would keep the bug.""",
    before="""
    import torch

    def decode(x):
        project = torch.nn.Linear(3, 8)
        scores = torch.zeros(4, 8)
        for t in range(4):
            scores.data[t] = project(x[t].view(3))
        return scores
    """,
    after="""
    import torch

    def decode(x):
        project = torch.nn.Linear(3, 8)
        scores = []
        for t in range(4):
            scores.append(project(x[t].view(3)))
        scores = torch.stack(scores)
        return scores
    """,
    held_back="Always unsafe, since the fix changes the gradients.",
    find=find,
    offsets=fill_offsets,
)
