"""`x.data = y`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchmend_codemods.analysis.aliases.intents import Intent
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.operations import operation
from torchmend_codemods.analysis.code.wording import quote
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.layouts.construction import just_built
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Change, Edit, ToCall
from torchmend_codemods.findings import Finding, Fix
from torchmend_codemods.planning import accesses, guards, places, reports, transfers
from torchmend_codemods.rules import Rule

Method = Literal["copy", "set"]


class Verdict(NamedTuple):
    intent: Intent
    methods: tuple[Method, ...]  # The best first; a safe one stands alone.
    doubt: Obstacle | None  # Why neither method is proved to do what the assignment does.


def find(facts: Facts) -> Iterator[Finding]:
    for head in facts.sites(Form.ASSIGNMENT):
        targets = [site for site in (head, *head.operands) if site.form is Form.ASSIGNMENT]
        if impossible := _impossible(facts, head, targets):
            message = f"{quote(head.node)} is rebound"
            yield from reports.site_findings(facts, head, message, impossible)
            continue
        if written := _assigned_to_itself(head):
            yield from _without_assignment(facts, head, written)
            continue
        verdicts = [_judge(facts, site, len(targets) > 1) for site in targets]
        worst = min(verdicts, key=lambda verdict: (bool(verdict.methods), not verdict.doubt))
        hazard = _hazard(facts, head, targets) if worst.methods else None
        obstacle = hazard or worst.doubt
        fixes: list[Fix] = []
        for method in worst.methods:
            chosen = [method if verdict.doubt else verdict.methods[0] for verdict in verdicts]
            edits = _rewrite(facts, head, list(zip(targets, chosen, strict=True)))
            assumed = [
                hazard and hazard.cause.assumption,
                worst.doubt and _assumption(worst.doubt, method),
            ]
            for fix in reports.fix(edits, obstacle, method):
                fixes.append(fix._replace(assumption="; and that ".join(filter(None, assumed))))
        message = f"{quote(head.node)} is rebound ({worst.intent.value})"
        yield from reports.site_findings(facts, head, message, obstacle, fixes)


def _assigned_to_itself(head: Site) -> Site | None:
    """The inner site of `x.data = x.data.zero_()`, or of `x.data = nn.init.zeros_(x.data)`."""
    statement = head.statement
    if not isinstance(statement, ast.Assign) or statement.targets != [head.node]:
        return None
    inner = statement.value
    while isinstance(inner, ast.Call) and (op := operation(inner)).writes_subject and op.subject:
        inner = op.subject
    is_same = syntax.dotted(inner) == syntax.dotted(head.node) != ""
    is_inline = statement.lineno == statement.value.lineno
    own = (site for site in head.operands if site.node is inner)
    return next(own, None) if inner is not statement.value and is_same and is_inline else None


def _without_assignment(facts: Facts, head: Site, written: Site) -> Iterator[Finding]:
    statement, source = head.statement, facts.source
    value = statement.value if isinstance(statement, ast.Assign) else head.node
    plan = accesses.operands(facts, head, False)
    obstacle = plan.obstacle
    if facts.specials.may_be_sparse(head.receiver):
        obstacle = Obstacle(Cause.SPECIAL_TENSOR, "on a sparse tensor, storing it back matters")
    gap = source.text[source.end(head.node) : source.start(value)]
    start = source.start(value) - len(gap.partition("=")[2].lstrip())
    edits: list[Edit] = [Change(source.start(statement), start, ""), *plan.edits]
    initialises = isinstance(value, ast.Call) and operation(value).is_initialiser
    if (
        initialises
        and syntax.parent(written.node) is value
        and not facts.specials.needs_detach(head.receiver)
    ):
        edits[edits.index(accesses.detached(written.node))] = accesses.dropped(written.node)
    message = f"{quote(head.node)} is written in place, and assigned to itself"
    return reports.site_findings(facts, head, message, obstacle, reports.fix(edits, obstacle))


def _assumption(doubt: Obstacle, method: Method) -> str:
    if doubt.cause in (Cause.SPECIAL_TENSOR, Cause.TRANSFORMED):
        return doubt.cause.assumption
    return (Cause.LAYOUT if method == "copy" else Cause.SHARING).assumption


def _hazard(facts: Facts, head: Site, targets: list[Site]) -> Obstacle | None:
    """What speaks against any write that autograd sees."""
    own = (accesses.obstacle(facts, site) for site in targets)
    return next(filter(None, own), None) or accesses.operands(facts, head, False).obstacle


def _impossible(facts: Facts, head: Site, targets: list[Site]) -> Obstacle | None:
    statement = head.statement
    if not isinstance(statement, (ast.Assign, ast.AnnAssign)) or statement.value is None:
        return Obstacle(Cause.NO_EQUIVALENT, "this kind of statement has no in-place form", True)
    for site in targets:
        if facts.holders.is_temporary_view(site.receiver):
            detail = f"{quote(site.receiver)} is a temporary view, so this changes nothing"
            return Obstacle(Cause.NO_EQUIVALENT, detail, True)
        nested = any(o is not site and syntax.contains(site.node, o.node) for o in head.operands)
        if nested or "#" in facts.source.code(site.node):
            return Obstacle(Cause.NO_EQUIVALENT, "the target is too involved to rewrite", True)
    return None


def _judge(facts: Facts, site: Site, is_one_of_several: bool) -> Verdict:
    binding, tensor = Binding(site.node), site.receiver
    value = binding.value
    assert value
    shares = len(getattr(site.statement, "targets", ())) > 1
    if binding.path:
        unpacked = Obstacle(Cause.SHARING, f"the items of {quote(value)} are unknown")
        return Verdict(Intent.SHARE, ("set", "copy"), unpacked)
    intent = facts.intents.of(tensor, value)
    if intent is Intent.CAST:
        detail = f"{quote(value)} can change the dtype or the device"
        return Verdict(intent, (), Obstacle(Cause.CAST, detail))
    if is_one_of_several and intent is Intent.SHARE and not shares:
        intent = Intent.RESTORE
    against_copy = transfers.against_copy(facts, site, value)
    if shares and not against_copy:
        against_copy = Obstacle(Cause.SHARING, "the other targets share the value")
    if against_copy is None:
        return Verdict(Intent.UPDATE, ("copy",), None)
    against_set = transfers.against_set(facts, site, value, intent)
    if against_set is None:
        return Verdict(intent, ("set",), None)
    if against_set.cause is Cause.CAST:
        return Verdict(Intent.CAST, (), against_set)
    if intent is not Intent.UPDATE:
        return Verdict(intent, ("set",), against_set)
    # A new tensor has no wrapper yet, and only `set_` leaves other holders their values.
    is_copy = against_copy.cause is Cause.LAYOUT and not shares
    if is_copy and not just_built(tensor, facts.inference) and not _is_held(facts, tensor):
        return Verdict(intent, ("copy", "set"), against_copy)
    return Verdict(intent, ("set", "copy"), against_copy)


def _is_held(facts: Facts, tensor: ast.expr) -> bool:
    """Whether the storage has a holder, other than by an update that may become a copy too."""
    holder = facts.holders.holder(tensor)
    if isinstance(holder, ast.Attribute) and not syntax.is_load(holder):
        value = Binding(holder).plain_value
        return value is None or facts.intents.of(holder.value, value) is not Intent.UPDATE
    return holder is not None


def _rewrite(facts: Facts, head: Site, chosen: list[tuple[Site, Method]]) -> list[Edit]:
    statement, source = head.statement, facts.source
    assert isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value
    is_simple = getattr(statement, "targets", [head.node]) == [head.node]
    calls_in_target = any(isinstance(node, ast.Call) for node in ast.walk(head.receiver))
    can_guard = guards.can_guard(facts, statement)
    if is_simple and can_guard and not (calls_in_target and "(" in source.code(statement.value)):
        operator = source.end(head.receiver), source.start(statement.value)
        call = ToCall(source.start(statement), source.end(statement), f"{chosen[0][1]}_", operator)
        return [
            *accesses.operands(facts, head, True).edits,
            call,
            *guards.no_grad(facts, statement),
        ]
    # The value is evaluated first, as it was, and with autograd on.
    edits, lines = accesses.operands(facts, head, False).edits, []
    names: list[str] = []
    for site, method in chosen:
        name = _temporary(site, names)
        names.append(name)
        edits.append(places.replace(site.node, name))
        lines.append(
            f"{source.code(site.node).removesuffix('data').rstrip('. ')}.{method}_({name})"
        )
    return [*edits, *guards.no_grad_after(facts, statement, lines)]


def _temporary(site: Site, taken: list[str]) -> str:
    base = f"new_{syntax.last_name(site.receiver).strip('_') or 'value'}"
    candidates = (base, f"{base}_data", *(f"{base}_{n}" for n in range(2, len(taken) + 3)))
    return places.unused_name(site.node, *(name for name in candidates if name not in taken))


RULE = Rule(
    name="data-assignment",
    summary="Replace `x.data = y` with `copy_` or `set_` under `torch.no_grad()`",
    why="""The assignment swaps a tensor's storage behind autograd's back, and `torch.compile`
    rejects it. `copy_` overwrites the values and `set_` takes over the storage. They differ, in
    silence, wherever a storage has another holder, so the choice follows the intent.""",
    before="""
    import torch
    from torch import nn

    def clip(critic):
        for p in critic.parameters():
            p.data = p.data.clamp(-0.1, 0.1)

    def pruned():
        layer = nn.Linear(4, 6, bias=False)
        layer.weight.data = layer.weight.data[:3].clone()
        return layer
    """,
    after="""
    import torch
    from torch import nn

    def clip(critic):
        for p in critic.parameters():
            with torch.no_grad():
                p.copy_(p.clamp(-0.1, 0.1))

    def pruned():
        layer = nn.Linear(4, 6, bias=False)
        with torch.no_grad():
            layer.weight.set_(layer.weight[:3].clone())
        return layer
    """,
    held_back="""`copy_` needs the same shape, dtype, device and strides, and no other holder of
    either storage. `set_` needs the same dtype and device, and a tensor that was just built or
    needs no gradient: on a parameter it silently ends DistributedDataParallel's gradient sync.
    Both need no live graph. A cast or move is always manual.""",
    find=find,
)
