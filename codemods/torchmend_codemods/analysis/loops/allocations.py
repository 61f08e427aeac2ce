"""What an expression that makes a new tensor says of its shape, dtype and device."""

from __future__ import annotations

from typing import NamedTuple

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.calls import is_spread
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity, key, uses
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import Operation, words
from torchmend_codemods.analysis.values import NUMBER, TENSORS, Is, classes_in, is_only, is_open

_BLANK = words("zeros ones empty full new new_zeros new_ones new_empty new_full")
_BLANK_LIKE = words("zeros_like ones_like empty_like full_like clone")
_RANDOM = words("rand randn rand_like randn_like")
_CLASSES = {"Tensor": "", "FloatTensor": "float", "DoubleTensor": "double", "HalfTensor": "half"}
CONVERSIONS = words("to type type_as cpu cuda float double half bfloat16")
FILLS = words("zero_ fill_")


class Target(NamedTuple):
    """A dtype or device: that of a tensor, or what `method(given)` makes. Else the default."""

    like: Op | None = None
    method: str = ""
    given: Op | None = None


class Allocation(NamedTuple):
    root: Op  # The call that makes the tensor, inside any conversions.
    sizes: tuple[Op, ...] | None = None  # None where the source does not list them.
    shaped_like: Op | None = None
    inherits_strides: bool = False
    dtype: Target = Target()
    device: Target = Target()
    is_plain: bool = True  # These fields say all, and making the tensor has no other effect.

    @property
    def is_clone(self) -> bool:
        return self.root.args[0].name.endswith("clone")


def allocation(program: Program, op: Op) -> Allocation | None:
    operation = program.operation(op) if op.kind is Kind.CALL else None
    flag = op.keywords.get("requires_grad")
    if operation is None or "out" in op.keywords or (flag and flag.literal is not False):
        return None
    name, subject = operation.name, operation.subject
    if name in CONVERSIONS | FILLS or name == "Variable":
        is_own = subject and subject not in op.function.body.variables
        inner = allocation(program, subject) if subject and is_own else None
        if inner and name == "Variable":
            return inner._replace(is_plain=inner.is_plain and len(op.inputs) == 2)
        return converted(program, inner, operation) if inner else None
    if name in _BLANK_LIKE or (name.endswith("_like") and name in _RANDOM):
        like = Target(subject)
        made = Allocation(op, None, subject, True, like, like)
    elif name in _BLANK | _RANDOM or name in _CLASSES:
        made = _sized(program, op, operation)
        if name in ("new", *_CLASSES) and made.sizes is None and made.shaped_like is None:
            return None  # It is given data.
    else:
        return None
    return _with_keywords(
        program, made._replace(is_plain=made.is_plain and name not in _RANDOM), operation
    )


def _sized(program: Program, op: Op, operation: Operation) -> Allocation:
    name, given = operation.name, op.args[1:]
    like = Target(op.receiver) if name.startswith("new") else Target()
    dtype, device, is_plain = like, like, True
    if _CLASSES.get(name):
        dtype = Target(method=_CLASSES[name])
        device = Target(method="cuda" if ".cuda." in program.symbols.callee(op) else "cpu")
    if name.endswith("full"):
        given, fill = given[:1], op.argument(1, "fill_value")
        while fill and fill.kind is Kind.OPERATOR and fill.name == "neg":
            fill = fill.args[0]
        is_float = fill and (type(fill.literal) is float or fill.name == "inf")
        is_float = is_float or (fill and program.symbols.callee(fill) == "float")
        is_plain = bool(is_float or like.like or "dtype" in op.keywords)
    given = (op.keywords["size"],) if "size" in op.keywords else given
    sizes, shaped_like = listed_sizes(program, given), None
    if len(given) == 1:
        shaped_like = shape_owner(given[0])
        if name in ("new", *_CLASSES) and sizes != given:
            sizes = None
    return Allocation(op, sizes, shaped_like, False, dtype, device, is_plain)


def listed_sizes(program: Program, given: tuple[Op, ...]) -> tuple[Op, ...] | None:
    """The sizes in the arguments `(2, 3)` or `((2, 3))`."""
    if len(given) == 1 and given[0].kind is Kind.COLLECT:
        is_changeable = given[0].name != "tuple" and given[0] in given[0].function.body.variables
        if is_changeable:
            return None
        given = given[0].args
    elif len(given) == 1 and not is_integer(program, given[0]):
        return None
    return None if any(map(is_spread, given)) else given


def factory_sizes(program: Program, op: Op) -> tuple[Op, ...] | None:
    """The sizes that the source lists for a new tensor, be it a placeholder or not."""
    made, operation = allocation(program, op), program.operation(op)
    if made or not operation or not program.symbols.callee(op):
        return made.sizes if made else None
    given = (op.keywords["size"],) if "size" in op.keywords else operation.operands
    if operation.name in ("zeros", "ones", "empty", "rand", "randn"):
        return listed_sizes(program, given) or None
    if operation.name == "eye" and len(given) == 1 and "m" not in op.keywords:
        return given * 2
    return listed_sizes(program, given[-1:]) or None if operation.name == "randint" else None


def written_numbers(program: Program, op: Op) -> list[Op] | None:
    """The numbers of `torch.tensor(1.0)` or `torch.tensor([1.0, 2.0])`."""
    if program.symbols.callee(op) != "torch.tensor" or len(op.args) != 2:
        return None
    given = op.args[1]
    found = given.args if given.kind is Kind.COLLECT and len(given.users) == 1 else [given]
    found = [op.args[0] if op.kind is Kind.OPERATOR and op.name == "neg" else op for op in found]
    return found if all(type(each.literal) in (int, float) for each in found) else None


def shape_owner(op: Op) -> Op | None:
    """The x of `x.shape` or `x.size()`."""
    op = identity(op)
    if op.kind is Kind.ATTRIBUTE and op.name == "shape":
        return op.args[0]
    return op.receiver if op.method == "size" and len(op.inputs) == 1 else None


def is_integer(program: Program, op: Op) -> bool:
    """Whether it is one Python integer, and no slice, mask or sequence."""
    op, callee = identity(op), program.symbols.callee
    if op.kind is Kind.CONSTANT:
        return type(op.literal) is int
    if op.name == "count" or callee(op) in ("len", "int") or (op.method == "size" and op.args[1:]):
        return True
    if any(callee(user) == "range" for user, _ in uses(op)):
        return True
    if op.kind is Kind.OPERATOR:
        is_arithmetic = op.name not in torch_ops.COMPARISONS
        return is_arithmetic and all(is_integer(program, each) for each in op.args)
    if op.kind is Kind.OPAQUE or shape_owner(op) or (op.args[1:2] and op.args[1].name == "slice"):
        return False
    if op.kind in (Kind.ITEM, Kind.UNPACK) and shape_owner(op.args[0]):
        return True
    return op.method != "tolist" and is_only(passed(program, op), NUMBER)


def converted(program: Program, made: Allocation, operation: Operation) -> Allocation:
    """The allocation after one more method call."""
    name, given = operation.name, operation.operands[1:]
    if name in torch_ops.CASTS:
        made = made._replace(dtype=Target(method=name))
    elif name in torch_ops.MOVES:
        made = made._replace(device=Target(None, name, *given[:1]))
    elif any(TENSORS.intersection(passed(program, each)) for each in given if name == "fill_"):
        made = made._replace(is_plain=False)  # That tensor gets a gradient.
    for each in given if name in ("to", "type", "type_as") else ():
        spelled = names.name_of(each)
        is_dotted = program.symbols.dotted(each).startswith("torch.")
        if name == "type_as" or is_only(program.local_value(each), TENSORS):
            made = made._replace(dtype=Target(each), device=Target(each))
        elif name == "to" and (is_dotted or spelled.endswith("dtype")):
            made = _with_target(program, made, "dtype", each)
        elif name == "to" and (type(each.literal) is str or names.suggests_device(spelled)):
            made = _with_target(program, made, "device", each)
        else:
            made = made._replace(is_plain=False)
    return _with_keywords(program, made, operation)


def _with_keywords(program: Program, made: Allocation, operation: Operation) -> Allocation:
    for keyword, given in operation.keywords.items():
        if keyword in ("dtype", "device"):
            made = _with_target(program, made, keyword, given)
        elif keyword not in ("size", "fill_value", "requires_grad"):
            # Such as `memory_format`, or `**options`.
            made = made._replace(is_plain=False, inherits_strides=True)
    return made


def _may_be_none(program: Program, axis: str, given: Op) -> bool:
    """A dtype must be shown to be one. A device of None would raise where it made a difference."""
    value = passed(program, given)
    if Is.NONE in value or axis == "device":
        return Is.NONE in value
    owners = (op.args[0] for op in definitions(given) if op.kind is Kind.ATTRIBUTE)
    is_read = all(op.kind is Kind.ATTRIBUTE and op.name == axis for op in definitions(given))
    return is_open(value) and not (is_read and all(_may_own_dtype(program, op) for op in owners))


def _may_own_dtype(program: Program, op: Op) -> bool:
    """Whether nothing but a tensor is likely to be there."""
    is_options = any(names.suggests_options(str(each)) for each in (names.name_of(op), *key(op)))
    return not is_options and not classes_in(passed(program, op))


def _with_target(program: Program, made: Allocation, axis: str, given: Op) -> Allocation:
    is_borrowed = given.kind is Kind.ATTRIBUTE and given.name == axis
    is_borrowed = is_borrowed and given not in given.function.body.variables
    if is_borrowed and is_only(passed(program, given.args[0]), TENSORS):
        target = Target(given.args[0])
    else:
        target = Target(None, "to", given)
    # None means the default to a factory, but "as it is" to `to`.
    made = made._replace(is_plain=made.is_plain and not _may_be_none(program, axis, given))
    return made._replace(dtype=target) if axis == "dtype" else made._replace(device=target)
