"""`loss.data[0]`."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Kind
from torchmend_codemods.analysis.scalars import Rank
from torchmend_codemods.analysis.sites import Form, first_item, only_user
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Replace
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.FIRST_ITEM):
        item, source, obstacle = first_item(site), facts.source, None
        assert item
        if facts.analysis.scalars.ranks(site.receiver) != {Rank.SCALAR}:
            if (seen := facts.observed(site)) and seen.is_scalar:
                facts.settled_by_trace.add(site.op)
            else:
                detail = f"the code does not show whether {quote(source, site.node.value)} is one"
                obstacle = Obstacle(Cause.MAYBE_SCALAR, detail)
        # `loss.data[0].item()` and the like expect a tensor.
        user = only_user(item)
        has_member = user and (
            user.kind is Kind.ATTRIBUTE or (user.method and user.receiver is item)
        )
        template = "{0}.detach()" if has_member else "{0}.item()"
        edit = Replace(facts.span(item.node), template, (facts.span(site.node.value),))
        message = f"{quote(source, item.node)} raises on a scalar"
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
    held_back="Where the code does not show whether the tensor has dimensions.",
    find=find,
)
