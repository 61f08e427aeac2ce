"""`x.data = y`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import Context
from torchmend_codemods.analysis.construction import Slot
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import key
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.values import Is, classes_in
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, GradMode, KeepValue, Read, Replace, ToCall
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import assignments, blocks, obstacles, reads, reports
from torchmend_codemods.planning.fresh_tensors import is_fresh
from torchmend_codemods.planning.reads import Plan
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule

_COPYING = "the value has the tensor's shape, dtype, device and strides, and neither is shared"
_NO_PARAMETERS = {Is.SUBCLASS, Is.SHARDED, Is.SPARSE, Is.QUANTIZED, Is.LAZY, Is.INFERENCE}


def find(facts: Facts) -> Iterator[Finding]:
    for head in facts.sites(Form.ASSIGNMENT):
        message = f"{quote(facts.source, head.node)} is rebound"
        if obstacle := _impossible(facts, head):
            yield from reports.site_findings(facts, head, message, obstacle)
            continue
        plan = _in_place(facts, head) or _copy(facts, head) or _set(facts, head)
        if plan.obstacle and plan.obstacle.cause in (Cause.DTYPE, Cause.DEVICE, Cause.CAST):
            plan = _replacement(facts, head) or plan
        fixes = reports.fix(plan.edits, plan.obstacle, "set" if plan.obstacle else "only")
        if fixes and plan.obstacle and not _is_view(facts, head):
            copy = _call(facts, head, "copy_", "no_grad")
            fixes += [fixes[0]._replace(edits=tuple(copy.edits), form="copy", assumption=_COPYING)]
        yield from reports.site_findings(facts, head, message, plan.obstacle, fixes)


def _targets(head: Site) -> list[Site]:
    return [site for site in (head, *head.operands) if site.form is Form.ASSIGNMENT]


def _is_simple(head: Site) -> bool:
    return getattr(head.statement, "targets", [head.node]) == [head.node]


def _value(head: Site) -> ast.expr:
    value: ast.expr = vars(head.statement)["value"]
    return value


def _impossible(facts: Facts, head: Site) -> Obstacle | None:
    if not isinstance(head.statement, (ast.Assign, ast.AnnAssign)):
        return Obstacle(Cause.NO_EQUIVALENT, "this kind of statement has no in-place form")
    for site in _targets(head):
        receiver = site.node.value
        if assignments.is_temporary(facts, site):
            detail = f"{quote(facts.source, receiver)} is a temporary view, so this changes nothing"
            return Obstacle(Cause.NO_EQUIVALENT, detail)
        if any(other.node in ast.walk(receiver) for other in head.operands):
            return Obstacle(Cause.NO_EQUIVALENT, "the target is too involved to rewrite")
    return None


def _is_view(facts: Facts, head: Site) -> bool:
    """Whether the value is a part of another tensor, so that sharing is the point."""
    operation = facts.program.operation(head.op.args[1])
    is_copy = operation and operation.name in ("data", "detach", "to", "contiguous", "index")
    return bool(operation and operation.aliases and not is_copy) or "[:" in facts.source.code(
        _value(head)
    )


def _in_place(facts: Facts, head: Site) -> Plan | None:
    """`x.data = x.data.zero_()` needs no assignment."""
    same = (site for site in head.operands if site.form is Form.WRITE)
    written = next(
        (s for s in same if s.top is head.op.args[1] and key(s.receiver) == key(head.receiver)),
        None,
    )
    operations = [facts.program.operation(step) for step in written.steps] if written else []
    if not written or not _is_simple(head) or Is.SPARSE in facts.program.value(head.receiver):
        return None
    if not all(e and e.surely_writes and e.name not in torch_ops.RESHAPES for e in operations):
        return None
    is_initialiser = all(each and each.letters == torch_ops.INITIALISER for each in operations)
    is_direct = assignments.can_write_directly(facts, written)
    plan = reads.operands(
        facts, head, is_direct and (not is_initialiser or len(head.operands) == 1)
    )
    guard = blocks.guard(facts, head.op) if is_direct and not is_initialiser else []
    return plan._replace(edits=[KeepValue(facts.span(head.statement)), *plan.edits, *guard])


def _copy(facts: Facts, head: Site) -> Plan | None:
    if not _is_simple(head) or not facts.analysis.holders.may_copy(head.op):
        return None
    seen = facts.observed(head)
    if any(assignments.against_set(facts, head, is_copy=True)) or (seen and seen.conflict):
        return None
    return _call(facts, head, "copy_", "no_grad")


def _set(facts: Facts, head: Site) -> Plan:
    targets = _targets(head)
    found = (obstacles.weigh(facts, site, assignments.against_set(facts, site)) for site in targets)
    obstacle = max(filter(None, found), key=lambda each: each.fatal, default=None)
    # Neighbours take the stricter mode together, and so share one block.
    modes = {assignments.mode_of_set(facts, site) for site in (*targets, *_neighbours(facts, head))}
    plan = _call(facts, head, "set_", "no_grad" if modes == {"no_grad"} else "inference_mode")
    return plan._replace(obstacle=obstacle or plan.obstacle) if plan.edits else plan


def _neighbours(facts: Facts, head: Site) -> list[Site]:
    statement = head.statement
    lines = (statement.lineno - 1, (statement.end_lineno or 0) + 1)
    found = (site for line in lines for site in facts.once(_by_line).get(line, ()))
    return [site for site in found if site.statement.col_offset == statement.col_offset]


def _by_line(facts: Facts) -> dict[int | None, list[Site]]:
    """The file's simple assignments, by their first and their last line."""
    found: dict[int | None, list[Site]] = {}
    for site in filter(_is_simple, facts.sites(Form.ASSIGNMENT)):
        for line in {site.statement.lineno, site.statement.end_lineno}:
            found.setdefault(line, []).append(site)
    return found


def _call(facts: Facts, head: Site, method: str, mode: GradMode) -> Plan:
    purity, function, statement = facts.analysis.purity, head.op.function, head.statement
    guard = blocks.guard(facts, head.op, mode)
    is_allowed = purity.allows_no_grad if mode == "no_grad" else purity.allows_inference_mode
    is_inline = not guard or is_allowed(_value(head), function)
    if mode == "inference_mode" and any(
        isinstance(n, (ast.Call, ast.BinOp)) for n in ast.walk(_value(head))
    ):
        is_inline = is_inline and not obstacles.runs_under(facts, head, Context.COMPILED)
    # A call evaluates its receiver first, and an assignment its value.
    has_effects = not purity.allows_no_grad(_value(head), function) or ".pop" in facts.source.code(
        statement
    )
    is_ordered = not has_effects or isinstance(head.node.value, ast.Name)
    is_inline = (
        is_inline
        and _is_simple(head)
        and (is_ordered or (not guard and "pop" not in facts.source.code(statement)))
    )
    plan = reads.operands(facts, head, is_inline and purity.allows_no_grad(_value(head), function))
    call = ToCall(facts.span(statement), method, value_first=not is_inline)
    if guard and not purity.allows_no_grad(head.node.value, function):
        detail = "the target runs code that may need autograd; give it a name first"
        return Plan([], Obstacle(Cause.NO_EQUIVALENT, detail))
    return plan._replace(edits=[*plan.edits, call, *guard])


def _replacement(facts: Facts, head: Site) -> Plan | None:
    """A module that was just built takes a new parameter or buffer."""
    construction = facts.analysis.construction
    slot = construction.slot(head.receiver) if isinstance(head.node.value, ast.Attribute) else None
    if not slot or not _is_simple(head) or not construction.is_unshared(head.receiver, head.op):
        return None
    value = facts.program.value(head.op.stored)
    # A parameter keeps the class of the tensor that it is made of.
    bases = (base for cls in classes_in(value) for base in facts.program.classes.outside_bases(cls))
    is_subclass = any(base.endswith(".Tensor") for base in bases)
    if is_subclass or not value.isdisjoint(_NO_PARAMETERS):
        return None
    plan = reads.operands(facts, head, False)
    edits = [Read(facts.span(head.node), False), *_wrapped(facts, head, slot, plan.edits)]
    facts.settled_by_trace.discard(head.op)
    return plan._replace(edits=edits)


def _wrapped(facts: Facts, head: Site, slot: Slot, inner: list[Edit]) -> list[Edit]:
    value = facts.span(_value(head))
    is_new = _value(head) is head.op.args[1].node and is_fresh(facts, head.op.args[1], head.op)
    if slot.is_buffer:
        return inner if is_new else [*inner, Replace(value, "{0}.detach()", (value,))]
    flag = "" if slot.requires_grad else ", requires_grad=False"
    made = head.op.args[1]
    operation = facts.program.operation(made) if made.node is _value(head) else None
    if operation and operation.name == "Parameter" and len(made.node.args) == 1:
        given = made.keywords.get("requires_grad")
        if (given.literal if given else not made.keywords) is slot.requires_grad:
            return inner
        parts = (facts.span(made.node.args[0]),)
        return [*inner, Replace(value, f"torch.nn.Parameter({{0}}{flag})", parts)]
    may_be_given = not operation or operation.aliases
    if may_be_given and facts.program.features.has(Feature.PARAMETER_SUBCLASSES):
        # `nn.Parameter` refuses one of those.
        return [*inner, Replace(value, f"torch.nn.Parameter({{0}}.detach(){flag})", (value,))]
    # A parameter detaches what it is given.
    inner = [Read(value, False) if edit == Read(value, True) else edit for edit in inner]
    return [*inner, Replace(value, f"torch.nn.Parameter({{0}}{flag})", (value,))]


RULE = Rule(
    name="data-assignment",
    summary="Replace `x.data = y` with `copy_`, `set_` or a new parameter",
    why="""The assignment swaps a tensor's storage behind autograd's back, so no check notices a
    graph that needed the old values. `copy_` overwrites the values, which is the same only where
    the project proves that nothing else holds the storage. Otherwise `set_` takes over the value's
    storage, as the assignment did, or raises. It runs under `inference_mode` where a parameter may
    be wrapped, because under `no_grad` it would end DistributedDataParallel's gradient sync. A
    module that was just built takes a new parameter, which may have any dtype.""",
    before="""
    import torch
    from torch import nn

    def clip(critic):
        for p in critic.parameters():
            p.data = p.data.clamp(-0.1, 0.1)

    def prune(layer, rows):
        layer.weight.data = layer.weight.data[:rows].clone()

    def fused(kernel: torch.Tensor):
        layer = nn.Linear(4, 6, bias=False)
        layer.weight.data = kernel.clone()
        return layer
    """,
    after="""
    import torch
    from torch import nn

    def clip(critic):
        for p in critic.parameters():
            with torch.no_grad():
                p.copy_(p.clamp(-0.1, 0.1))

    def prune(layer, rows):
        with torch.inference_mode():
            layer.weight.set_(layer.weight[:rows].clone())

    def fused(kernel: torch.Tensor):
        layer = nn.Linear(4, 6, bias=False)
        layer.weight = nn.Parameter(kernel.clone())
        return layer
    """,
    held_back="""`unsafe` where the value's dtype or device may differ, as from a checkpoint, or a
    graph may be live. `manual` where the statement casts or moves the tensor, frees or gathers it
    during a pass, or meets one of the cases in which `set_` differs in silence: a view that
    requires grad, a conjugate view, a freed storage, a sharded tensor.""",
    find=find,
)
