"""A placeholder that a loop fills through `.data`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.loops.appends import Append
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import observed, reports
from torchmend_codemods.planning.stacks import Stack
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for placeholder in facts.placeholders:
        for write in placeholder.writes:
            if write.data is None:
                continue
            detail, fixes = f"no gradient reaches {quote(write.value)}", []
            if placeholder.obstacle:
                detail += f", and {placeholder.obstacle.detail}"
            obstacle = Obstacle(Cause.GRADIENT_CUT, detail, placeholder.obstacle is not None)
            if not obstacle.fatal:
                stack = Stack(facts, placeholder)
                exact = facts.appends.judge(placeholder) is Append.EXACT
                edits = stack.appending() if exact else stack.with_slots()
                fixes = reports.fix(edits, obstacle, "append" if exact else "guarded")
            message = f"filling `{placeholder.name}` through `.data` is likely a bug"
            yield reports.finding(
                write.data, message, obstacle, fixes, observed.note(facts, write.data)
            )


RULE = Rule(
    name="placeholder-gradient-cut",
    summary="Let the gradient reach values that a loop stores through `.data`",
    why="""`out.data[t] = v` stores v's values and drops its graph, so whatever computed v is
    not trained through `out`. Hiding the write under `no_grad` would keep the bug.""",
    before="""
    import torch

    def decode(project, x):
        scores = torch.zeros(4, 8)
        for t in range(4):
            scores.data[t] = project(x[t])
        return scores
    """,
    after="""
    import torch

    def decode(project, x):
        scores_steps = [torch.zeros(8) for _ in range(4)]
        for t in range(4):
            scores_steps[t][...] = project(x[t])
        scores = torch.stack(scores_steps)
        return scores
    """,
    held_back="Always unsafe, since the fix changes the gradients.",
    find=find,
)
