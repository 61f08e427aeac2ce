"""`x.data` that is only read."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import reads, reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.READ):
        if reads.later_scalar_indexes(facts, site):
            continue  # Fixed alone, the read would take the last sign of that crash with it.
        edits, obstacle = reads.read(facts, site)
        is_needless = reads.needs_no_alias(facts, site)
        problem = "needs no `.data`" if is_needless else "is an unchecked alias"
        message = f"{quote(facts.source, site.node)} {problem}"
        yield from reports.site_findings(
            facts, site, message, obstacle, reports.fix(edits, obstacle)
        )


RULE = Rule(
    name="data-read",
    summary="Read a tensor with `detach()`, or directly where only its metadata matters",
    why="""`.data` returns an alias that autograd cannot check, so a later write through it gives
    wrong gradients in silence. `detach()` returns the same values and is checked.""",
    before="""
    import torch

    def summarize(loss: torch.Tensor, hidden: torch.Tensor):
        return loss.data.cpu().numpy(), hidden.data.shape
    """,
    after="""
    import torch

    def summarize(loss: torch.Tensor, hidden: torch.Tensor):
        return loss.detach().cpu().numpy(), hidden.shape
    """,
    held_back="""Where the alias is written, or saved and then overwritten, while a graph is live;
    on lazy parameters and intercepting subclasses; and under `torch.jit.trace` or a transform of
    `torch.func`, which may be nested.""",
    find=find,
)
