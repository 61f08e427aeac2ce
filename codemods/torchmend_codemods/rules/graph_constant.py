"""`graph.create('prim::Constant[value=...]')`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Kind, Op
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Replace
from torchmend_codemods.findings import Finding, Safety
from torchmend_codemods.planning import reports
from torchmend_codemods.rules import Rule

_MENTION = re.compile(r"prim::Constant\[")
_VALUE = re.compile(r"""prim::Constant\[value *= *(?:(["'])([^"'\\]*)\1|(-?\d+)|(-?[\d.e+-]+))\]""")


def offsets(text: str) -> Iterator[int]:
    return (match.start() for match in _MENTION.finditer(text))


def find(facts: Facts) -> Iterator[Finding]:
    for member in facts.module.named("create"):
        for call in member.calls():
            if call.args[1:] and _MENTION.search(facts.source.code(call.node.args[0])):
                yield _finding(facts, call)


def _finding(facts: Facts, call: Op) -> Finding:
    message = "a node's kind cannot hold its attribute, so the graph fails when it runs"
    value = _VALUE.fullmatch(call.args[1].name) if call.args[1].kind is Kind.CONSTANT else None
    if value is None or not _is_number(value[4] or "0") or "{" in value[0]:
        detail = "the value is not a plain string or number; set it with `s_`, `i_` or `f_`"
        obstacle = Obstacle(Cause.NO_EQUIVALENT, detail)
        return reports.finding(facts, call.node, call.statement, message, obstacle)
    setter = f's_("value", "{value[2]}")' if value[1] else f'f_("value", {value[4]})'
    setter = f'i_("value", {int(value[3])})' if value[3] else setter
    whole, kind = facts.span(call.node), facts.span(call.node.args[0])
    edits = [Replace(kind, '"prim::Constant"'), Replace(whole, f"{{0}}.{setter}", (whole,))]
    fixes = reports.fix(edits, None, safety=Safety.REPAIR)
    return reports.finding(facts, call.node, call.statement, message, None, fixes)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?", text) is not None


RULE = Rule(
    name="graph-constant",
    summary="Set a TorchScript constant's value with a typed setter",
    why="""`create` takes a node's kind, not its printed form. With the value inside the kind, the
    node has no value and the graph fails when it runs.""",
    before="""
    def device_constant(graph):
        return graph.create('prim::Constant[value="cuda:0"]')
    """,
    after="""
    def device_constant(graph):
        return graph.create("prim::Constant").s_("value", "cuda:0")
    """,
    held_back="Where the value is not a literal string, integer or float.",
    find=find,
    offsets=offsets,
)
