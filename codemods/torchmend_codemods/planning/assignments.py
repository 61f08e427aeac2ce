"""When a tensor itself can take a write or a `set_`, and in which grad mode."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.agreement import Verdict
from torchmend_codemods.analysis.calls import Context
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.handlers import is_caught
from torchmend_codemods.analysis.ir import ANY, Kind, Op, definitions, identity, is_sliced, key
from torchmend_codemods.analysis.places import in_order
from torchmend_codemods.analysis.sites import Form, Site
from torchmend_codemods.analysis.sources import Role
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import TENSORS, Is, is_only, is_open
from torchmend_codemods.causes import Cause, Obstacle
from torchmend_codemods.edits import GradMode
from torchmend_codemods.planning import obstacles
from torchmend_codemods.planning.wording import place, quote

_WITHOUT_ACCUMULATOR = frozenset({Is.BUFFER, Is.GRADIENT})
_OF_MODULES = _WITHOUT_ACCUMULATOR | {Is.PARAMETER}
_RESOLVING = torch_ops.FACTORIES | torch_ops.LIKE | torch_ops.NEW | {"clone", "complex", "polar"}
# They give the tensor itself where they have nothing to do, and a copy otherwise.
_MAYBE_COPIES = (
    torch_ops.MOVES | frozenset(torch_ops.CASTS) | torch_ops.words("to type type_as detach")
)
_ONLY_ON_ALIASES = (
    torch_ops.RESHAPES | torch_ops.FOR_DETACHED | torch_ops.FLAG_SETTERS | _MAYBE_COPIES
)


def can_write_directly(facts: Facts, site: Site) -> bool:
    """Whether a write under `no_grad` does what one through `detach()` does."""
    program, seen = facts.program, facts.observed(site)
    value = program.value(site.receiver)
    if not value.isdisjoint({Is.SPARSE, Is.SHARDED}) or (seen and seen.sparse_or_inference):
        return False
    if program.may_be_inference_tensor(site.receiver) or _may_copy_scale(facts, site):
        return False
    # A record would refuse a tensor's method, but may take an index as its `data` did not.
    is_indexed = site.steps[0].kind in (Kind.ITEM, Kind.STORE_ITEM)
    if is_indexed and site.top.kind is not Kind.CALL:
        if facts.analysis.lookalikes.may_take_index(site.receiver, site.steps[0].args[-1]):
            return False
    if any(map(facts.analysis.patches.may_intercept, site.steps)):
        return False
    if facts.analysis.lookalikes.tell_apart(site.op) or facts.analysis.handlers.catch_none(site.op):
        return False
    operations = [each for step in site.steps if (each := program.operation(step))]
    if may_resize_out(facts, site) or any(each.name in _ONLY_ON_ALIASES for each in operations):
        return False
    # A write to a sparse tensor's alias leaves the tensor as it was.
    if _may_be_sparse(facts, site.receiver) and not isinstance(site.statement, ast.AugAssign):
        return False
    if program.features.has(Feature.FORWARD_MODE) and not is_only(value, _OF_MODULES):
        return False
    if all(each.letters == torch_ops.INITIALISER or not each.writes for each in operations) and any(
        each.writes for each in operations
    ):
        return True
    if obstacles.runs_under(facts, site, *Context) and not _is_eager_merge(facts, site):
        return False
    if program.operations.is_surely_off(site.op):
        return True
    # A later `import torch.x` makes the name local, so a block would need an import of its own.
    imports = site.op.function.body.bindings.get("torch", ()) if site.op.function.outer else ()
    if imports and all(op.kind is Kind.IMPORT and op.index > site.op.index for op in imports):
        return False
    return facts.analysis.purity.allows_no_grad(site.statement, site.op.function)


def _may_be_sparse(facts: Facts, tensor: Op) -> bool:
    features, value = facts.program.features, facts.program.value(tensor)
    if Is.GRADIENT in value or _is_any_buffer(facts, tensor):
        return features.has(Feature.SPARSE)
    return Is.PARAMETER in value and features.has(Feature.SPARSE_PARAMETERS)


def _is_any_buffer(facts: Facts, tensor: Op) -> bool:
    """Whether it may be whichever buffer a module lists, so that no definition tells its kind."""
    is_named = all(op.kind is Kind.ATTRIBUTE and op.name != ANY for op in definitions(tensor))
    return not is_named and Is.BUFFER in facts.program.value(tensor)


def _may_copy_scale(facts: Facts, site: Site) -> bool:
    """A quantized `copy_` gives its subject the source's scale, which an alias keeps to itself."""
    program, copies = facts.program, [step for step in site.steps if step.method == "copy_"]
    if not copies or not program.features.has(Feature.QUANTIZING):
        return False
    values = [program.value(op) for op in (site.receiver, *copies[0].inputs[1:2])]
    is_plain = Is.PARAMETER in values[0] or not any(map(is_open, values))
    is_plain = is_plain and not _is_any_buffer(facts, site.receiver)
    return not is_plain or any(Is.QUANTIZED in each for each in values)


def may_resize_out(facts: Facts, site: Site) -> bool:
    operations = filter(None, map(facts.program.operation, site.steps))
    return any(_may_resize(facts, each) for each in operations)


def _may_resize(facts: Facts, operation: Operation) -> bool:
    """`out=x` takes the result's shape, which is its own if all tensor operands are x too."""
    out = operation.keywords.get("out")
    if out is None:
        return operation.name in torch_ops.GROWING
    is_number = facts.analysis.dtypes.sources.is_number
    tensors = {key(op) for op in operation.inputs if op is not out and not is_number(op)}
    return "e" not in operation.letters or tensors != {key(out)}


def _is_eager_merge(facts: Facts, site: Site) -> bool:
    """Whether it is `weight.data += delta`, in a helper that a pass calls.

    Compiled, a block around in-place arithmetic can give wrong gradients. But this form on a
    parameter fails to compile, so a program that works runs it eagerly.
    """
    program, statement, function = facts.program, site.statement, site.op.function
    match statement:
        case ast.AugAssign(target, ast.Add() | ast.Sub()) if target is site.node:
            others = set(Context) - {Context.PASS, Context.FORWARD, Context.COMPILED}
            return (
                Is.PARAMETER in program.value(site.receiver)
                and not program.graph.own_contexts(function)
                and not obstacles.runs_under(facts, site, *others)
                and not program.project.mentioning("suppress_errors")
            )
    return False


def mode_of_set(facts: Facts, site: Site) -> GradMode:
    """`no_grad` replaces the gradient accumulator, so it needs proof that nobody holds that."""
    value = facts.program.value(site.receiver)
    if facts.program.may_be_inference_tensor(site.receiver):
        return "inference_mode"
    is_free = (
        is_only(value, _WITHOUT_ACCUMULATOR) and site.receiver.name not in torch_ops.BUFFER_NAMES
    )
    is_free = is_free or facts.analysis.construction.is_unshared(site.receiver, site.op)
    return "no_grad" if is_free else "inference_mode"


def is_temporary(facts: Facts, site: Site) -> bool:
    """Whether the x of `x.data = y` is a view that nothing keeps."""
    receiver = site.receiver
    if receiver.node is not site.node.value:
        return False
    if receiver.kind is Kind.ITEM:
        return is_sliced(receiver) or is_only(facts.program.local_value(receiver.args[0]), TENSORS)
    operation = facts.program.operation(receiver)
    return bool(
        operation and operation.name not in _MAYBE_COPIES and not operation.name.endswith("_")
    )


def against_set(facts: Facts, site: Site, is_copy: bool = False) -> Iterator[Obstacle | None]:
    """What speaks against `x.set_(y)`, most telling first. With `is_copy`, against `copy_`."""
    layout = _against_layout(facts, site)
    yield layout if layout and layout.cause is Cause.CAST else None
    if is_copy:
        yield from (obstacles.of_receiver(facts, site), obstacles.of_write(facts, site))
    else:
        yield _against_value(facts, site)
        yield from against_repointing(facts, site)
    yield layout


def against_repointing(facts: Facts, site: Site) -> Iterator[Obstacle | None]:
    """What speaks against giving the tensor another storage where autograd sees it."""
    program, views, name = facts.program, facts.analysis.views, quote(facts.source, site.node.value)
    value = program.value(site.receiver)
    for trait, kind in (
        (Is.SHARDED, "a DTensor"),
        (Is.SPARSE, "sparse"),
        (Is.QUANTIZED, "quantized"),
        (Is.SUBCLASS, "a subclass"),
    ):
        if trait in value:
            yield Obstacle(
                Cause.SPECIAL_TENSOR, f"{name} may be {kind}, on which set_ differs", True
            )
    yield obstacles.of_receiver(facts, site)
    if made := views.computed_as_view(site.receiver):
        detail = f"{place(made)} may give a view, whose gradient set_ would misroute"
        yield Obstacle(Cause.VIEW, detail, True)
    if any(views.chain(site.receiver)) or any(views.behind(site.receiver)):
        yield Obstacle(Cause.VIEW, f"{name} is a view, whose gradient set_ would misroute", True)
    nearby = (*views.used_across(site.op, site.receiver), *views.kept(site.receiver))
    if earlier := next(iter(nearby), None) or views.in_callers(site.receiver, True):
        detail = f"set_ would misroute the gradient of the view from {place(earlier)}"
        yield Obstacle(Cause.VIEW, detail, True)
    written = obstacles.of_write(facts, site)
    if site.form is Form.ASSIGNMENT and _gathers(facts, site, written):
        detail = written.detail if written else f"{name} is emptied, and a graph may have saved it"
        yield Obstacle(Cause.GATHERING, detail, written is not None)
    yield written
    if program.features.has(Feature.FULL_GRAPHS) and obstacles.runs_under(
        facts, site, Context.COMPILED
    ):
        yield Obstacle(Cause.TRANSFORMED, "torch.compile(fullgraph=True) rejects set_")
    if site.receiver.name == "grad":
        return
    if obstacles.runs_under(facts, site, Context.FORWARD_MODE, Context.SYMBOLIC, Context.TRACED):
        yield Obstacle(Cause.TRANSFORMED, "a trace or forward-mode differentiation would see set_")
    elif program.features.has(Feature.FORWARD_MODE) and not is_only(value, _OF_MODULES):
        if "dual" in facts.module.text:
            yield Obstacle(Cause.TRANSFORMED, f"{name} may carry a tangent, which set_ refuses")


def _gathers(facts: Facts, site: Site, written: Obstacle | None) -> bool:
    """Whether the tensor is emptied, or put together from parts in the middle of a pass."""
    value = site.op.args[1]
    if _is_empty(facts, value):
        return not facts.analysis.construction.is_unshared(site.receiver, site.op)
    is_in_pass = written is not None and written.cause is Cause.IN_PASS
    is_updated = facts.analysis.layouts.is_update(site.receiver, value)
    return is_in_pass and not is_updated and bool(facts.once(_empties))


def _empties(facts: Facts) -> bool:
    """Whether the file empties a tensor, by assignment or by the `set_` that a fix made of one."""
    stores = [
        site.op for site in facts.sites(Form.ASSIGNMENT) if site.op.kind is Kind.STORE_ATTRIBUTE
    ]
    calls = [
        call for member in facts.module.named("set_") for call in member.calls() if call.args[1:]
    ]
    return any(_is_empty(facts, op.args[1]) for op in (*stores, *calls))


def _is_empty(facts: Facts, value: Op) -> bool:
    value = identity(value.args[0] if value.name == "data" and value.args else value)
    operation = facts.program.operation(value)
    if not operation or operation.name not in ("empty", "new_empty", "zeros", "Tensor", "new"):
        return False
    sizes = operation.operands[operation.name.startswith("new") :]
    sizes = sizes[0].args if sizes and sizes[0].kind is Kind.COLLECT else sizes
    return all(size.literal == 0 for size in sizes)


def _against_value(facts: Facts, site: Site) -> Obstacle | None:
    program, value = facts.program, site.op.args[1]
    held, operation = program.value(value), program.operation(identity(value))
    if Is.SPARSE in held or Is.SHARDED in held:
        return Obstacle(Cause.SPECIAL_TENSOR, "set_ does not take a sparse or sharded value", True)
    if Is.QUANTIZED in held:
        return Obstacle(Cause.SPECIAL_TENSOR, "set_ would drop the value's scale", True)
    # Solvers and transforms may give such a view too, so only arithmetic is known to resolve it.
    is_resolved = (
        operation
        and not operation.aliases
        and ("e" in operation.letters or operation.name in _RESOLVING)
    )
    while operation and operation.aliased:  # The `imag` of a conjugate is negated lazily.
        held |= program.value(operation.aliased[0]) & {Is.COMPLEX}
        operation = program.operation(identity(operation.aliased[0]))
    if Is.COMPLEX in held | program.value(site.receiver) and not is_resolved:
        return Obstacle(Cause.SPECIAL_TENSOR, "set_ would drop a lazy conjugation", True)
    if program.features.has(Feature.FREED_STORAGE):
        leaves = (each.tensor for each in facts.analysis.devices.sources.of(value) if each.tensor)
        if any(names.name_of(each) in facts.analysis.views.freed for each in leaves):
            return Obstacle(Cause.GATHERING, "set_ would regrow the value's freed storage", True)
    return None


def _against_layout(facts: Facts, site: Site) -> Obstacle | None:
    analysis, name = facts.analysis, quote(facts.source, site.node.value)
    target, value = site.op.args
    verdicts = [
        (axis, axis.judge(target, value, site.op)) for axis in (analysis.dtypes, analysis.devices)
    ]
    for axis, verdict in verdicts:
        if verdict is Verdict.CHANGED:
            return Obstacle(Cause.CAST, f"this changes the {axis.axis} of {name}")
    is_own = all(
        each.key == key(target)
        for axis, _ in verdicts
        for each in axis.sources.of(value)
        if each.role is Role.IS or each.role is Role.MEETS
    )
    conversion = _conversion_nearby(facts, site)
    if conversion and not (is_own and _is_read_here(value, site)):
        return Obstacle(Cause.CAST, f"this may undo the conversion at {place(conversion)}")
    for axis, verdict in verdicts:
        if verdict is Verdict.UNKNOWN:
            leaves = [each.tensor for each in axis.sources.of(value) if each.tensor]
            spelled = (
                site.op.function.name,
                *(n.id for n in ast.walk(value.node) if isinstance(n, ast.Name)),
            )
            is_mixed = not all(each.sources.is_uniform for each, _ in verdicts)
            if is_mixed and any(
                map(names.suggests_elsewhere, (*spelled, *map(names.name_of, leaves)))
            ):
                return Obstacle(Cause.CAST, f"{name} is pointed at a copy that is kept elsewhere")
            cause = Cause.DTYPE if axis.axis == "dtype" else Cause.DEVICE
            detail = f"the code does not show that the value has the {axis.axis} of {name}"
            if is_caught(site.op, "RuntimeError", "Exception"):
                return Obstacle(cause, f"{detail}, and would catch what set_ raises", True)
            return Obstacle(cause, detail)
    return None


def _is_read_here(value: Op, site: Site) -> bool:
    """Whether the value is computed in the statement from no variable but its receiver."""
    stack = [value]
    for op in stack:
        if key(op) != key(site.receiver) or op.name == "data":
            if op.statement is not site.statement and op.kind not in (
                Kind.CONSTANT,
                Kind.PARAMETER,
            ):
                return False
            stack += op.inputs if key(op) != key(site.receiver) else ()
    return True


def _conversions(facts: Facts) -> dict[object, Op]:
    """The file's assignments that convert a tensor, by each name that they have for it."""
    analysis, found = facts.analysis, {}
    for site in facts.sites(Form.ASSIGNMENT):
        op, axes = site.op, (analysis.dtypes, analysis.devices)
        if op.kind is Kind.STORE_ATTRIBUTE:
            if any(axis.judge(op.args[0], op.args[1], op) is Verdict.CHANGED for axis in axes):
                found.update(dict.fromkeys(_names(facts, site), op))
    return found


def _names(facts: Facts, site: Site) -> list[object]:
    """How the function, or any method of its class, knows the receiver."""
    function, places = site.op.function, in_order(facts.analysis.places.named(site.receiver))
    own = [(function.owner, each.path) for each in places if each.root is function.this]
    return [(function, key(site.receiver)), *((function, each) for each in places), *own]


def _conversion_nearby(facts: Facts, site: Site) -> Op | None:
    conversions = facts.once(_conversions)
    return next((conversions[name] for name in _names(facts, site) if name in conversions), None)
