"""`loss.data[0]`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, first_item
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import accesses, reports
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.FIRST_ITEM):
        item, obstacle = first_item(site.node), None
        assert item
        if not facts.is_scalar(site.node):
            obstacle = Obstacle(Cause.MAYBE_SCALAR, f"{quote(site.receiver)} only looks like one")
        # `loss.data[0].item()` and the like expect a tensor.
        text = "detach()" if syntax.member_of(item) else "item()"
        edit = accesses.detached(site.node)._replace(end=facts.source.end(item), text=text)
        replaced = facts.source.text[edit.start : edit.end]
        if replaced.count(")") > replaced.count("(") or "#" in replaced:
            obstacle = Obstacle(
                Cause.NO_EQUIVALENT, "parentheses or a comment are in the way", True
            )
        message = f"{quote(item)} raises on a scalar"
        fixes = reports.fix([edit], obstacle, safety=Safety.REPAIR)
        yield from reports.site_findings(facts, site, message, obstacle, fixes)


RULE = Rule(
    name="data-scalar-index",
    summary="Read a scalar with `item()`",
    why="Losses were once vectors of one element. Today they have no dimension to index.",
    before="""
    import torch.nn.functional as F

    def error(output, target):
        loss = F.mse_loss(output, target)
        return loss.data[0]
    """,
    after="""
    import torch.nn.functional as F

    def error(output, target):
        loss = F.mse_loss(output, target)
        return loss.item()
    """,
    held_back="Where the tensor is named like a loss, but its shape is not proved.",
    find=find,
)
