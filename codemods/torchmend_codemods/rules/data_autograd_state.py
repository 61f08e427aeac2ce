"""`x.data.requires_grad` and other state that `.data` does not share with x."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Kind
from torchmend_codemods.analysis.sites import Form
from torchmend_codemods.analysis.torch_ops import FLAG_SETTERS
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.AUTOGRAD_STATE):
        member, source = site.top.users[0], facts.source
        if member.name in FLAG_SETTERS or member.kind is Kind.STORE_ATTRIBUTE:
            detail = "setting it does nothing"
        else:
            detail = "it is always " + ("False" if member.name == "requires_grad" else "the same")
        message = (
            f"{quote(source, member.node)} is not the state of {quote(source, site.node.value)}"
        )
        yield from reports.site_findings(
            facts, site, message, Obstacle(Cause.AUTOGRAD_STATE, detail)
        )


RULE = Rule(
    name="data-autograd-state",
    summary="Report autograd state that is read or set through `.data`",
    why="""`.data` is a new tensor with no history: its `requires_grad` is always False, and
    setting it changes nothing. Code that does either is probably a bug.""",
    before="""
    import torch

    def freeze(layer):
        layer.weight.data.requires_grad = False
    """,
    after="",
    held_back="Always: dropping `.data` changes what the program does.",
    find=find,
)
