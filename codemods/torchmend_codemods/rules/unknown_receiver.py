"""`.data` on something that may or may not be a tensor."""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import Form
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.UNKNOWN_RECEIVER):
        is_mixed = (seen := facts.observed(site)) and seen.sometimes_other
        detail = "in the trace it was not always one" if is_mixed else "the code does not show it"
        message = f"{quote(facts.source, site.node.value)} may be a tensor"
        obstacle = Obstacle(Cause.UNKNOWN_RECEIVER, detail)
        for finding in reports.site_findings(facts, site, message, obstacle):
            yield finding._replace(advisory=True)


RULE = Rule(
    name="unknown-receiver",
    summary="Count `.data` on objects that are not known to be tensors",
    why="""Datasets, packed sequences, arrays and option namespaces have a `data` of their own, and
    rewriting it would break them. These findings do not affect the exit status.""",
    before="""
    import torch

    def first(batch):
        return batch.data[0]
    """,
    after="",
    held_back="""Always. An annotation, the `tensors` and `not-tensors` settings, or a trace
    settles the site.""",
    find=find,
)
