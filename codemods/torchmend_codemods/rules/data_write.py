"""In-place writes through `x.data`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.values import NUMBER, TENSORS, Is, classes_in, is_only
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import Edit, Read, ToCall
from torchmend_codemods.findings import Finding
from torchmend_codemods.planning import assignments, blocks, obstacles, reads, reports
from torchmend_codemods.planning.wording import quote
from torchmend_codemods.rules import Rule

# What gives tensors another storage: a module's conversions, and other calls of torch's.
_CONVERTING = torch_ops.SAME_OR_COPY | {"to_empty"}
_REBINDING = torch_ops.words("set_ vector_to_parameters swap_tensors flatten_parameters _apply")


def find(facts: Facts) -> Iterator[Finding]:
    for site in facts.sites(Form.WRITE):
        is_direct = site.is_point_of_statement and assignments.can_write_directly(facts, site)
        guard = blocks.guard(facts, site.op) if is_direct and _needs_block(facts, site) else []
        is_off = bool(guard) or facts.program.operations.is_surely_off(site.op)
        plan = reads.operands(facts, site, is_direct and is_off)
        found = [obstacles.of_receiver(facts, site), obstacles.of_write(facts, site)]
        found.append(obstacles.of_transforms(facts, site))
        if site.top.users and not site.is_point_of_statement:
            found.append(obstacles.of_alias(facts, site))
        found.append(_not_in_place(facts, site) if _is_augmented(site) else None)
        obstacle = obstacles.weigh(facts, site, found) or plan.obstacle
        edits = [*plan.edits, _rewrite(facts, site, is_direct), *guard]
        message = f"{quote(facts.source, site.node)} hides a write from autograd"
        yield from reports.site_findings(
            facts, site, message, obstacle, reports.fix(edits, obstacle)
        )


def _is_augmented(site: Site) -> bool:
    return isinstance(site.statement, ast.AugAssign) and site.statement.target is site.node


def _rewrite(facts: Facts, site: Site, is_direct: bool) -> Edit:
    if not _is_augmented(site):
        return Read(facts.span(site.node), not is_direct)
    # `x += v` stores x back, which is harmless only for a local variable, and rebinds it if v is
    # an array.
    is_local = isinstance(site.node.value, ast.Name) and site.receiver.kind is not Kind.FREE
    if is_direct and is_local and is_only(facts.program.known(site.top.args[1]), TENSORS | NUMBER):
        return Read(facts.span(site.node), False)
    return ToCall(facts.span(site.statement), site.top.name, not is_direct)


def _needs_block(facts: Facts, site: Site) -> bool:
    """Not for an initialiser, which turns autograd off itself, nor to clear a plain gradient.

    Any other write to a gradient gets one, as any code may have given the gradient a graph.
    """
    operations = [facts.program.operation(step) for step in site.steps]
    writes = [each for each in operations if each is None or each.written]
    if site.receiver.name == "grad" and all(each and each.name == "zero_" for each in writes):
        return facts.program.features.has(Feature.GRADIENT_GRAPHS)
    return not all(each and each.letters == torch_ops.INITIALISER for each in writes)


def _not_in_place(facts: Facts, site: Site) -> Obstacle | None:
    """Why `x.data += operand` may rebind the storage after all."""
    assert isinstance(site.statement, ast.AugAssign)
    operand = quote(facts.source, site.statement.value)
    program = facts.program
    given = program.value(site.top.args[1])
    is_loaded = {Is.UNKNOWN, Is.FOREIGN} <= given and program.project.mentioning("numpy")
    if Is.ARRAY in given or (is_loaded and program.project.mentioning("pickle")):
        return Obstacle(
            Cause.NO_EQUIVALENT, f"the operator is not in place if {operand} is an array"
        )
    if _may_rebind(facts, site):
        return Obstacle(Cause.NO_EQUIVALENT, f"the operator may undo an assignment in {operand}")
    if _may_reflect(facts, site.top):
        return Obstacle(Cause.NO_EQUIVALENT, f"the operator may run a method of {operand}")
    if Is.SPARSE in program.value(site.receiver) or program.may_be_inference_tensor(site.receiver):
        detail = "on a sparse or inference tensor, storing the result back matters"
        return Obstacle(Cause.SPECIAL_TENSOR, detail)
    return None


def _may_rebind(facts: Facts, site: Site) -> bool:
    """Whether the operand calls something that gives a tensor another storage."""
    operand = site.op.function.body.ops[site.op.index : site.top.index]
    helpers = facts.analysis.loops.sizes.helpers(operand)
    return any(_rebinds(facts, op) for op in chain(operand, *(f.body.ops for f in helpers)))


def _rebinds(facts: Facts, op: Op) -> bool:
    program = facts.program
    if op.kind is Kind.STORE_ATTRIBUTE:
        return op.name == "data" and op.node is not op.statement
    if op.method in _CONVERTING:
        return any(map(program.is_module, program.known(op.receiver))) or not op.users
    return (program.symbols.callee(op).rpartition(".")[2] or op.method) in _REBINDING


def _may_reflect(facts: Facts, operator: Op) -> bool:
    """Whether the operand is, or is computed from, an object with the like of `__radd__`."""
    program, parts = facts.program, [operator.args[1]]
    name = specials(operator)[-1].name
    for op in parts if program.project.mentioning(name) else ():
        classes = classes_in(program.known(op))
        if any(program.classes.member(cls, name) for cls in classes):
            return True
        parts += op.args if op.kind is Kind.OPERATOR else ()
    return False


RULE = Rule(
    name="data-write",
    summary="Write to the tensor itself under `torch.no_grad()`",
    why="""A write through `.data` leaves the version counter alone, so a backward pass that needs
    the old values uses the new ones without a word. Under `no_grad` it raises instead. Where the
    statement cannot move under `no_grad`, the write goes through `detach()`.""",
    before="""
    import torch

    def descend(model, lr):
        for p in model.parameters():
            p.data.add_(p.grad.data, alpha=-lr)
    """,
    after="""
    import torch

    def descend(model, lr):
        for p in model.parameters():
            with torch.no_grad():
                p.add_(p.grad, alpha=-lr)
    """,
    held_back="""Where a graph may have saved the tensor: between a forward pass and its backward
    pass, however many calls away, and in a forward pass or hook that computes with it. Also under
    `torch.jit.trace`, which would record the write.""",
    find=find,
)
