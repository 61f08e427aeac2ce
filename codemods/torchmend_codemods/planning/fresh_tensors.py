"""The proof that `x.detach()` would give nothing that `x` is not already.

A tensor is *fresh* if its own function has just made it, without a graph, and nothing else gets
hold of it. A parameter, an attribute or an item may be anything, whatever the code in sight puts
there.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Kind, Op, after, definitions, is_literal, uses
from torchmend_codemods.analysis.receivers import Receiver
from torchmend_codemods.analysis.torch_ops import Operation, words

_DETACHING = words("data detach from_numpy Variable")
_INTEGER_CASTS = words("long int short char byte bool")
# Their arguments are numbers and shapes, which bring no graph.
_FILLS = words("normal_ uniform_ random_ resize_ resize_as_")
# Not all of numpy: `np.squeeze` and its like call a tensor's own method.
_DATA_MAKER = re.compile(
    r"len|int|float|math\.(?!prod)\w+|numpy\.(random\.\w+|(as)?array|(zeros|ones)(_like)?"
    r"|full|empty|arange|linspace|eye|[hv]?stack|concatenate|float32|load)"
)
_LOADER_OPTIONS = words("num_workers pin_memory shuffle drop_last")


class _Part(NamedTuple):
    """A value that goes into the tensor."""

    op: Op
    is_alias: bool  # The tensor may be this one, or a view of it.
    is_cast: bool = False  # An integer cast on the way ends any graph.


def is_fresh(facts: Facts, tensor: Op, taker: Op, as_leaf: bool = False) -> bool:
    """`taker` is the one operation that may get it. A leaf must be no view."""
    parts, seen = [_Part(tensor, True)], set()
    for given in parts:
        for op in definitions(given.op):
            part = given._replace(op=op)
            if part in seen or (not part.is_alias and _is_plain_data(facts, op)):
                continue
            seen.add(part)
            sources = _sources(facts, part, as_leaf) if op.index < taker.index else None
            if sources is None:
                return False
            is_origin = part.is_alias and not any(each.is_alias for each in sources)
            if is_origin and taker.block.loop and after(taker, op.bit) & taker.bit:
                return False  # Each round of the loop would get the same object.
            parts += sources
    own = {taker, *(part.op for part in seen)}
    return all(_is_private(facts, part.op, taker, own) for part in seen)


def _sources(facts: Facts, part: _Part, as_leaf: bool) -> list[_Part] | None:
    """What must be fresh for this part to be; None if it cannot be shown."""
    op, program = part.op, facts.program
    if op.kind in (Kind.UNPACK, Kind.ELEMENT):
        return [] if _is_batch(facts, op, part.is_cast) else None
    if op.kind is Kind.COLLECT:
        return None if part.is_alias else [_Part(each, False) for each in op.inputs]
    operation = program.operation(op)
    if operation is None:
        is_arithmetic = op.kind is Kind.OPERATOR and not part.is_alias
        return [_Part(each, False) for each in op.args] if is_arithmetic else None
    name, flag = operation.name, op.keywords.get("requires_grad")
    if (
        (program.may_be_own_method(op) and name not in _DETACHING)
        or "t" not in operation.letters
        or operation.letters == torch_ops.UNKNOWN_FUNCTION
        or name in ("Parameter", "Buffer", "requires_grad_")
        or (flag and flag.literal is not False)
        or op.keywords.keys() & {"out", "**"}
    ):
        return None
    if name == "data":
        return [] if facts.analysis.receivers.classify(op.args[0]) is Receiver.TENSOR else None
    if name in _DETACHING:
        return [] if len(operation.operands) == 1 else None
    if operation.adopted and not name.endswith(("LongTensor", "IntTensor", "ByteTensor")):
        return [] if _is_data(facts, operation.adopted) else None
    if name in ("as_tensor", "asarray") and operation.subject:
        if _is_data(facts, operation.subject):
            return []
    is_same = name in torch_ops.SAME_OR_COPY or operation.writes
    if operation.aliased and part.is_alias and not is_same:
        # Autograd has rules of its own for such views, which `detach()` lifts.
        if as_leaf or "q" in operation.letters or program.operations.is_grad_off(op):
            return None
    is_cast = part.is_cast or name in _INTEGER_CASTS
    aliases = [_Part(each, True, is_cast) for each in operation.aliased if part.is_alias]
    carriers = () if is_cast else _carriers(operation)
    return aliases + [_Part(each, False) for each in carriers]


def _carriers(operation: Operation) -> tuple[Op, ...]:
    """The inputs whose graph the result would take over."""
    is_method = "m" in operation.letters or operation.name == "index"
    is_view = is_method and operation.aliases and not operation.writes
    if is_view or operation.name in _FILLS or "d" not in operation.letters:
        return operation.aliased
    return operation.inputs


def _is_private(facts: Facts, op: Op, taker: Op, own: set[Op]) -> bool:
    """Whether every use but those in `own` only reads it, and does so before `taker`."""
    program, function = facts.program, op.function
    if any(program.symbols.loads(op)) or (function.is_class and op in function.body.variables):
        return False
    for use, used in uses(op):
        user = next(use.calls(), use) if use.kind is Kind.ATTRIBUTE else use
        if user.kind is Kind.COLLECT and not user.users and user not in function.body.variables:
            continue  # The right side of `x, y = a, b`.
        if used.index < op.index or user.index > taker.index:
            return False  # In the next round of a loop, or further down.
        if user in own or (user.kind is Kind.ATTRIBUTE and user.name in torch_ops.METADATA):
            continue
        operation = facts.analysis.temporaries.operation(user, used)
        if operation is None:
            if program.symbols.callee(user) not in ("len", "print"):
                return False
        elif used in (*operation.aliased, *operation.written, operation.adopted) or (
            "t" not in operation.letters and operation.name not in torch_ops.METADATA
        ):
            return False
    return True


def _values(facts: Facts, op: Op) -> list[Op]:
    """All that a local or an outer variable is bound to."""
    bindings = facts.program.symbols.bindings
    return [
        value
        for each in definitions(op)
        for value in (each.kind is Kind.FREE and bindings(each)) or [each]
    ]


def _is_plain_data(facts: Facts, op: Op) -> bool:
    """Whether it is a number, a shape or an array by the way that it is made."""
    for each in _values(facts, op):
        made = each.args[0] if each.kind is Kind.ITEM else each
        callee, name = facts.program.symbols.callee(made), made.method or made.name
        is_metadata = name in torch_ops.METADATA or name == "numpy"
        if not (
            each.kind is Kind.CONSTANT
            or (is_metadata and (made.kind is Kind.CALL or name == "shape"))
            or _DATA_MAKER.fullmatch(callee)
        ):
            return False
    return True


def _is_data(facts: Facts, op: Op) -> bool:
    """Whether it is no tensor, so that a constructor copies numbers from it."""
    return _is_plain_data(facts, op) or all(each.kind is Kind.COLLECT for each in definitions(op))


def _is_batch(facts: Facts, op: Op, may_have_graph: bool) -> bool:
    """Whether a `DataLoader` has just stacked it, from samples without a graph."""
    batch = op.args[0] if op.kind is Kind.UNPACK else op
    if batch.kind is not Kind.ELEMENT:
        return False
    if batch is not op:
        others = [use for use, _ in uses(batch) if use is not op]
        is_shared = any(use.kind is not Kind.UNPACK or use.name == op.name for use in others)
        if is_shared or op.block is not batch.block:
            return False
    for loader in _values(facts, batch.args[0]):
        if not _stacks(facts, loader):
            return False
        dataset = loader.argument(0, "dataset")
        if not may_have_graph and not (dataset and _is_plain_dataset(facts, dataset)):
            return False
    return True


def _stacks(facts: Facts, loader: Op) -> bool:
    """Whether it is a `DataLoader` that collates in the default way."""
    callee = facts.program.symbols.callee(loader)
    if not callee.startswith("torch.") or not callee.endswith(".DataLoader"):
        return False
    size, spread = loader.argument(1, "batch_size"), loader.keywords.get("**")
    for options in _values(facts, spread) if spread else ():
        if not is_literal(options) or not options.keywords.keys() <= _LOADER_OPTIONS:
            return False
    is_unbatched = size is not None and size.literal is None
    return len(loader.args) <= 4 and "collate_fn" not in loader.keywords and not is_unbatched


def _is_plain_dataset(facts: Facts, dataset: Op) -> bool:
    for op in _values(facts, dataset):
        callee = facts.program.symbols.callee(op)
        if any(use.kind is Kind.STORE_ATTRIBUTE for use, _ in uses(op)):
            return False
        if callee.startswith("torchvision.datasets."):
            hooks = [
                each
                for name, each in op.keywords.items()
                if "transform" in name or name in ("loader", "**")
            ]
            is_plain = all(_is_stock_transform(facts, each) for each in (*op.args[2:], *hooks))
        else:
            is_plain = callee == "torch.utils.data.TensorDataset" and all(
                each.kind is Kind.CALL and is_fresh(facts, each, op) for each in op.args[1:]
            )
        if not is_plain:
            return False
    return True


def _is_stock_transform(facts: Facts, transform: Op) -> bool:
    """Whether it is put together from torchvision's own transforms and from numbers."""
    found = _values(facts, transform)
    for op in found:
        if facts.program.symbols.callee(op).startswith("torchvision.transforms."):
            inputs = op.inputs[1:]
        elif is_literal(op):
            inputs = op.inputs
        elif _is_plain_data(facts, op):
            continue
        else:
            return False
        found += [value for each in inputs for value in _values(facts, each) if value not in found]
    return True
