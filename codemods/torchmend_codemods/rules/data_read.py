"""`x.data` that is only read."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import detaches, operation
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.edits import Change, Edit
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import accesses, reports
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.READ):
        obstacle = accesses.obstacle(facts, site)
        edits = _unwrapped(facts, site) or accesses.read(facts, site)
        is_dropped = edits[-1] == accesses.dropped(site.node)
        message = f"{quote(site.node)} " + (
            "needs no `.data`" if is_dropped else "is an unchecked alias"
        )
        yield from reports.site_findings(
            facts, site, message, obstacle, reports.fix(edits, obstacle)
        )


def _unwrapped(facts: Facts, site: Site) -> list[Edit]:
    """`Variable(x.data)` as `x.detach()`."""
    call, source = syntax.parent(site.node), facts.source
    if not isinstance(call, ast.Call) or call.args != [site.node]:
        return []
    op = operation(call)
    flags = {keyword.arg: syntax.literal(keyword.value) for keyword in call.keywords}
    is_plain = flags in ({}, {"requires_grad": False}, {"requires_grad": True})
    if not (op.is_torch and op.name == "Variable" and is_plain):
        return []
    opening = source.text[source.start(call) : source.start(site.node)]
    if call.lineno != call.end_lineno or opening.count("(") > 1:
        return []
    is_detached = detaches(site.receiver) or (
        syntax.member_of(call) == "detach" and not any(flags.values())
    )
    suffix = ".requires_grad_()" if flags.get("requires_grad") else ""
    return [
        Change(source.start(call), source.start(site.node), ""),
        accesses.dropped(site.node) if is_detached else accesses.detached(site.node),
        Change(source.end(site.node), source.end(call), suffix),
    ]


RULE = Rule(
    name="data-read",
    summary="Read a tensor with `detach()`, or directly where only its metadata matters",
    why="""`.data` returns an alias that autograd cannot check, so a later write through it gives
    wrong gradients in silence. `detach()` returns the same values and is checked.""",
    before="""
    import torch
    from torch.autograd import Variable

    def summarize(loss: torch.Tensor, hidden: torch.Tensor):
        return loss.data.cpu().numpy(), hidden.data.shape, Variable(hidden.data)
    """,
    after="""
    import torch
    from torch.autograd import Variable

    def summarize(loss: torch.Tensor, hidden: torch.Tensor):
        return loss.detach().cpu().numpy(), hidden.shape, hidden.detach()
    """,
    held_back="""Where the alias is written, or saved and then overwritten, while a graph is live;
    on lazy parameters and intercepting subclasses; and under `torch.jit.trace` or nested
    `torch.func.grad`.""",
    find=find,
)
