"""`loss.data[0]`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.handlers import is_caught
from torchmend_codemods.analysis.ir import Kind, Op
from torchmend_codemods.analysis.scalars import Rank
from torchmend_codemods.analysis.sites import Form, Site, first_item, only_user
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, Replace
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import reads, reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.FIRST_ITEM):
        item = first_item(site)
        assert item
        obstacle = _doubt(facts, site, site.receiver, site.node.value)
        edits = [_as_number(facts, item, site.node.value)]
        yield from _findings(facts, site, item, edits, obstacle)
    for site in facts.sites(Form.READ):
        if items := reads.later_scalar_indexes(facts, site):
            edits, obstacle = reads.read(facts, site)
            for item in items:
                obstacle = obstacle or _doubt(facts, site, item.args[0], item.node.value)
                edits.append(_as_number(facts, item, item.node.value))
            yield from _findings(facts, site, items[0], edits, obstacle)


def _doubt(facts: Facts, site: Site, tensor: Op, node: ast.expr) -> Obstacle | None:
    if is_caught(site.op, "IndexError", "Exception"):
        return Obstacle(Cause.MAYBE_SCALAR, "the code catches that, and may work as it is")
    if facts.analysis.scalars.ranks(tensor) == {Rank.SCALAR}:
        return None
    if tensor is site.receiver and (seen := facts.observed(site)) and seen.is_scalar:
        facts.settled_by_trace.add(site.op)
        return None
    detail = f"the code does not show whether {quote(facts.source, node)} is one"
    return Obstacle(Cause.MAYBE_SCALAR, detail)


def _as_number(facts: Facts, item: Op, tensor: ast.expr) -> Edit:
    # `loss.data[0].item()` and the like expect a tensor.
    user = only_user(item)
    has_member = user and (user.kind is Kind.ATTRIBUTE or (user.method and user.receiver is item))
    template = "{0}.detach()" if has_member else "{0}.item()"
    return Replace(facts.span(item.node), template, (facts.span(tensor),))


def _findings(
    facts: Facts, site: Site, item: Op, edits: list[Edit], obstacle: Obstacle | None
) -> Iterator[Finding]:
    message = f"{quote(facts.source, item.node)} raises on a scalar"
    fixes = reports.fix(edits, obstacle, safety=Safety.REPAIR)
    return reports.site_findings(facts, site, message, obstacle, fixes)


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
