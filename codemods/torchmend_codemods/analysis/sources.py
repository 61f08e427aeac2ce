"""Where a tensor's dtype, or its device, comes from.

Both are relative facts. Views, copies, arithmetic and the project's helpers hand them on, so a
value's *sources* are the tensors that it took them from, and the fixed ones that it was given.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import Literal, NamedTuple

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.calls import Call, results_of
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import (
    Key,
    Kind,
    Op,
    definitions,
    identity,
    is_sliced,
    key,
    uses,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import NUMBER, TENSORS, Is, Outside, is_only

_COMBINING = (Kind.OPERATOR, Kind.COLLECT, Kind.PHI, Kind.NARROW, Kind.STORE_ITEM)
Axis = Literal["dtype", "device"]
DEFAULT = "default"
_JOINING = torch_ops.words("cat stack concat concatenate hstack vstack clone pad roll flip repeat")
_FLATTENING = ("_flatten_dense_tensors", "parameters_to_vector")
_EXACT_ON_INTEGERS = torch_ops.words("neg positive clone")


class Role(IntEnum):
    IS = auto()  # The value has this dtype or device, on some path.
    MEETS = auto()  # An operand of arithmetic, among others.
    WAS = auto()  # The value is this tensor, converted.
    WAS_PART = auto()  # Something computed from it was converted.
    ARITHMETIC = auto()  # Python numbers were mixed in, which only a floating dtype survives.


class Source(NamedTuple):
    role: Role
    tensor: Op | None = None
    steps: tuple[str, ...] = ()  # Attributes of `tensor`, for what a helper read from its argument.
    fixed: str = ""

    @property
    def key(self) -> Key:
        return (*key(self.tensor), *self.steps) if self.tensor else ()


_ARITHMETIC = Source(Role.ARITHMETIC)
_IN_ARITHMETIC = {Role.IS: Role.MEETS, Role.WAS: Role.WAS_PART}
_CONVERTED = {Role.IS: Role.WAS, Role.MEETS: Role.WAS_PART, Role.WAS: Role.WAS_PART}


class Sources:
    def __init__(self, program: Program, axis: Axis) -> None:
        self._program, self.axis = program, axis
        self._solver: Solver[Op, Source] = Solver(self._find)
        self.of = self._solver.ask

    @property
    def is_uniform(self) -> bool:
        """Whether the project has but one floating dtype, or but one device."""
        features = self._program.features
        return not (
            self._program.mixes_floats if self.axis == "dtype" else features.has(Feature.DEVICES)
        )

    def _find(self, op: Op) -> Iterable[Source]:
        kind = op.kind
        if kind is Kind.PHI or kind is Kind.COLLECT:
            return frozenset().union(
                *(self.of(each) for each in op.inputs if each.literal is not None)
            )
        if kind is Kind.NARROW:
            return self.of(op.args[0])
        if kind is Kind.STORE_ITEM:
            is_container = Is.CONTAINER in self._program.local_value(op.args[0])
            return self.of(op.args[0]) | (self.of(op.args[1]) if is_container else frozenset())
        if kind in (Kind.ITEM, Kind.ELEMENT, Kind.UNPACK):
            return self._item(op)
        operation = self._program.operation(op)
        if operation:
            return [Source(Role.IS, op)] if self._assignments(op) else self._computed(op, operation)
        if kind is Kind.ATTRIBUTE and op.name in ("weight", "bias"):
            layer = identity(op.args[0])
            is_plain = (
                self._program.symbols.callee(layer).rpartition(".")[2] in torch_ops.PLAIN_LAYERS
            )
            moves = (user.name in torch_ops.GIVES_SAME_MODULE for user, _ in uses(layer))
            if is_plain and self.axis in layer.keywords and not any(moves):
                return self._named(layer.keywords[self.axis])
        return self._called(op) if kind is Kind.CALL else [Source(Role.IS, op)]

    def _assignments(self, op: Op) -> int:
        """How many `x.data = y` may give a new tensor another dtype, or device."""
        is_new = op.kind is Kind.CALL and op in op.function.body.variables
        if not is_new or self.is_uniform:
            return 0
        stores = (user for user, used in uses(op) if user.args[0] is used)
        return sum(user.kind is Kind.STORE_ATTRIBUTE and user.name == "data" for user in stores)

    def at_first(self, target: Op) -> Iterable[Source]:
        """The sources that the x of `x.data = y` has before that statement."""
        made = identity(target)
        operation = self._program.operation(made) if self._assignments(made) == 1 else None
        return set(self._computed(made, operation)) if operation else self.of(target)

    def _item(self, op: Op) -> Iterable[Source]:
        whole, program = identity(op.args[0]), self._program
        if whole.kind is Kind.COLLECT and whole.name == "tuple" and op.name.isdigit():
            return self.of(whole.args[int(op.name)]) if whole.args[int(op.name) :] else ()
        is_built = whole.kind in (Kind.COLLECT, Kind.PHI) or (
            whole.kind is Kind.CALL
            and (program.operation(whole) or self._unflattened(whole) or program.callees(whole))
        )
        is_built = is_built and not any(
            each.kind is Kind.PARAMETER for each in (whole.args if whole.kind is Kind.PHI else ())
        )
        is_tensor = is_sliced(op) or is_only(program.local_value(whole), TENSORS)
        return self.of(op.args[0]) if is_built or is_tensor else [Source(Role.IS, op)]

    def _unflattened(self, call: Op) -> Op | None:
        """The tensors that a call cuts a flat buffer into, which was made from them."""
        value = self._program.local_value(call.args[0])
        is_meant = any(
            isinstance(a, Outside) and a.name.endswith("_unflatten_dense_tensors") for a in value
        )
        return call.argument(1, "tensors") if is_meant else None

    def _called(self, call: Op) -> Iterator[Source]:
        program = self._program
        dotted, callees = (
            program.symbols.callee(call),
            program.callees(call) or program.known_callees(call),
        )
        is_one = len(call.args) == 2 and not call.keywords
        if is_one and (
            dotted in library.COLLECTING | library.PASSING or dotted.endswith(_FLATTENING)
        ):
            yield from self.of(call.args[1])
        elif dotted == "torch.autograd.grad" and (inputs := call.argument(1, "inputs")):
            yield from self.of(inputs)
        elif group := self._unflattened(call):
            yield from self.of(group)
        elif callees and not any(each.this is call for each in callees):
            for callee in callees:
                for result in callee.function.results:
                    for source in self.of(result):
                        yield from self.at_caller(source, callee)
        else:
            yield Source(Role.IS, call)

    def at_caller(self, source: Source, call: Call) -> Iterable[Source]:
        root, *steps = source.key or (None,)
        if not isinstance(root, Op) or root.kind is not Kind.PARAMETER:
            return [source]
        argument = call.argument(root) if root.function is call.function else None
        if argument is None or not all(isinstance(step, str) for step in steps):
            return [source]
        if steps:
            path = tuple(dict.fromkeys(map(str, steps)))  # No repeats, so that recursion ends.
            return [source._replace(tensor=argument, steps=path)]
        if source.role is Role.IS:
            return self.of(argument)
        if source.role is Role.MEETS:
            return (
                [_ARITHMETIC]
                if self.is_weak(argument)
                else _recast(self.of(argument), _IN_ARITHMETIC)
            )
        converted = _recast(self.of(argument), _CONVERTED)
        return converted if source.role is Role.WAS else _recast(converted, _IN_ARITHMETIC)

    def _computed(self, op: Op, operation: Operation) -> Iterable[Source]:
        name, subject = operation.name, operation.subject
        if (name in torch_ops.FACTORIES and name != "normal") or name.endswith("Tensor"):
            return self._made(op, operation)
        if subject is None or name in ("from_numpy", "numpy"):
            return [Source(Role.IS, op)]
        if target := self._target(op, operation):
            keeps = name in torch_ops.NEW or name in torch_ops.LIKE
            earlier = set() if keeps else _recast(self.of(subject), _CONVERTED) - {_ARITHMETIC}
            return {*target, *earlier}
        is_plain = operation.aliases or operation.writes or name in torch_ops.NEW | torch_ops.LIKE
        if (
            is_plain
            and name != "einsum"
            and (self.axis == "device" or "k" in operation.letters or name in _CONVERTING)
        ):
            return self.of(subject)
        if self.axis == "dtype":
            if name in torch_ops.COMPARISONS:
                return [Source(Role.IS, fixed="bool")]
            is_elementwise = "e" in operation.letters or name in _JOINING
            may_autocast = not is_elementwise and "s" in operation.letters
            if ("k" not in operation.letters and name != "where") or (
                may_autocast and self._program.features.has(Feature.AUTOCAST)
            ):
                return [Source(Role.IS, op)]
        return self._met(operation)

    def _met(self, operation: Operation) -> set[Source]:
        given = [
            *operation.operands,
            *(op for name, op in operation.keywords.items() if name in _OPERAND_KEYWORDS),
        ]
        is_elementwise = "e" in operation.letters
        if not is_elementwise:
            # The other arguments are sizes and dimensions, unless they are known to be tensors.
            value = self._program.local_value
            given = given[:1] + [op for op in given[1:] if not value(op).isdisjoint(TENSORS)]
        strong = [op for op in given if not self.is_weak(op)] or given[:1]
        found = set().union(*map(self.of, strong))
        if len(strong) > 1:
            found = _recast(found, _IN_ARITHMETIC)
        elif is_elementwise and operation.name != "clone":
            found = _recast(found, {Role.WAS: Role.WAS_PART})
        is_arithmetic = is_elementwise and operation.name not in _EXACT_ON_INTEGERS
        return found | {_ARITHMETIC} if is_arithmetic and self.axis == "dtype" else found

    def is_weak(self, op: Op) -> bool:
        """Whether an operand leaves the dtype and the device of a floating tensor as they are."""
        if self.is_number(op):
            return True
        if self.axis == "device":
            return False
        operation = self._program.operation(identity(op))
        is_reduced = (
            operation and operation.name in torch_ops.REDUCTIONS and len(operation.inputs) == 1
        )
        value = self._program.local_value(op)
        is_integer = (
            operation
            and Is.INTEGER in value
            and is_only(value, TENSORS)
            and operation.name != "index"
        )
        return bool(is_reduced or is_integer)

    @memo
    def is_number(self, op: Op) -> bool:
        op, program = identity(op), self._program
        if op.kind is Kind.OPERATOR or (op.kind is Kind.PHI and not op.block.loop):
            return all(map(self.is_number, op.args))
        if op.kind is Kind.CALL and program.symbols.callee(op) in ("min", "max", "abs"):
            return all(map(self.is_number, op.args[1:]))
        value = program.known(op)
        if Is.COMPLEX in value:
            return False
        if is_only(value, NUMBER | {Is.TEXT}):
            return True
        is_unknown = value.isdisjoint(TENSORS | {Is.ARRAY, Is.CONTAINER})
        return is_unknown and op.kind is not Kind.CALL and names.suggests_number(names.name_of(op))

    def _made(self, op: Op, operation: Operation) -> Iterable[Source]:
        if given := operation.keywords.get(self.axis):
            return self._named(given)
        name, value = operation.name, self._program.value(op)
        if "**" in operation.keywords or (
            self.axis == "dtype" and not value.isdisjoint(_OTHER_DTYPES)
        ):
            return [Source(Role.IS, op)]
        if name == "tensor" and operation.subject:
            if self.axis == "dtype" and self._is_given_integer(operation.subject):
                return [Source(Role.IS, fixed="long")]
            if self.axis == "dtype" and self._is_from_numpy(operation.subject):
                return [Source(Role.IS, fixed="double")]
            may_be_integer = self.axis == "dtype" and self.may_be_integer(op)
            if may_be_integer or not self._is_literal(operation.subject):
                return [Source(Role.IS, op)]
        if name.endswith("Tensor") and name not in ("Tensor", "FloatTensor"):
            return [Source(Role.IS, fixed=name)]
        is_cuda = ".cuda." in self._program.symbols.callee(op) and self.axis == "device"
        return [Source(Role.IS, fixed="cuda" if is_cuda else DEFAULT)]

    def _is_literal(self, data: Op) -> bool:
        return (
            all(map(self._is_literal, data.args))
            if data.kind is Kind.COLLECT
            else self.is_number(data)
        )

    def _is_from_numpy(self, data: Op) -> bool:
        """Whether a number may be one of numpy's, which have double precision."""
        program, parts = self._program, [data]
        for op in parts if program.project.mentioning("numpy") else ():
            if program.symbols.callee(op).startswith("numpy."):
                return True
            is_chosen = program.symbols.callee(op) in library.CHOOSING
            is_made = is_chosen or op.kind in _COMBINING
            inputs = op.args if is_made else self._earlier(op)
            parts += [each for each in dict.fromkeys(inputs) if each not in parts]
        return False

    def _earlier(self, op: Op) -> list[Op]:
        """What callers pass for it, or what the project's function returns."""
        if op.kind is Kind.PARAMETER:
            return list(filter(None, self._program.graph.arguments(op)))
        callees = self._program.callees(op)
        return results_of(callees)

    def may_be_integer(self, made: Op) -> bool:
        """Whether it is `torch.tensor(data)` or `torch.full`, and the data show no float."""
        operation = self._program.operation(made)
        if operation and operation.name in torch_ops.WRAPPERS and operation.subject:
            flag = made.argument(1, "requires_grad")
            is_frozen = operation.name != "Parameter" or (flag and flag.literal is not True)
            return bool(is_frozen) and self.may_be_integer(identity(operation.subject))
        if operation and operation.name in ("clone", "detach") and operation.subject:
            return self.may_be_integer(identity(operation.subject))
        count = {"tensor": 1, "as_tensor": 1, "full": 2}.get(operation.name) if operation else None
        return len(made.inputs[1:]) == count and not self._has_float(made.inputs[-1], frozenset())

    def _has_float(self, data: Op, seen: frozenset[Op]) -> bool:
        program = self._program
        if data in seen:
            return False
        if data.kind in (Kind.OPERATOR, Kind.COLLECT):
            return data.name == "div" or any(self._has_float(op, seen | {data}) for op in data.args)
        dotted = program.symbols.callee(data)
        if type(data.literal) is float or dotted == "float" or dotted.startswith("math."):
            return True
        found = [op for op in definitions(data) if op is not data] or self._earlier(data)
        found = found or (program.symbols.bindings(data) if data.kind is Kind.FREE else [])
        return bool(found) and all(self._has_float(op, seen | {data}) for op in found)

    def _is_given_integer(self, data: Op) -> bool:
        """Whether it is an argument, or a list of one, that some caller spells as an integer."""
        data = data.args[0] if data.kind is Kind.COLLECT and len(data.args) == 1 else data
        if self._program.symbols.callee(data) in ("min", "max"):  # A floor may be an integer.
            return not all(self._has_float(each, frozenset()) for each in data.args[1:])
        given = self._program.graph.arguments(data) if data.kind is Kind.PARAMETER else ()
        passed = (
            op.args[0].args if op.kind is Kind.ELEMENT else [op] for op in filter(None, given)
        )
        return any(type(op.literal) is int for ops in passed for op in ops)

    def _target(self, op: Op, operation: Operation) -> list[Source]:
        """What a conversion converts to, along this axis; nothing where this is none."""
        name, axis = operation.name, self.axis
        if given := operation.keywords.get(axis):
            return list(self._named(given))
        if name in (torch_ops.CASTS if axis == "dtype" else torch_ops.MOVES):
            return [Source(Role.IS, fixed=DEFAULT if name == "float" else name)]
        if name == "type_as" and operation.operands[1:]:
            return list(self.of(operation.operands[1]))
        if "**" in operation.keywords:
            return [Source(Role.IS, op)]
        if (
            name == "view"
            and axis == "dtype"
            and self._program.symbols.dotted(operation.operands[-1])
        ):
            return [Source(Role.IS, op)]
        given_ones = operation.operands[1:] if name in ("to", "type") else ()
        meant = [each for each in given_ones if self.axis_of(each) in (axis, "")]
        return [source for each in meant for source in self._named(each)]

    def axis_of(self, given: Op) -> str:
        """Whether an argument of `to` is a dtype, a device, or may be both."""
        given = identity(given)
        name, dotted = names.name_of(given), self._program.symbols.dotted(given)
        if given.kind is Kind.CONSTANT:
            return "flag" if isinstance(given.literal, bool) else "device"
        if not self._program.local_value(given).isdisjoint(TENSORS):
            return ""
        name = " ".join((name, *given.function.body.variables.get(given, ())))
        if dotted.startswith("torch.") or names.suggests_dtype(name):
            return "dtype"
        return "device" if names.suggests_device(name) else ""

    def _named(self, given: Op) -> Iterable[Source]:
        """The sources of a dtype or device object, or of a tensor that stands for one."""
        given = identity(given)
        if given.kind is Kind.ATTRIBUTE and given.name == self.axis:
            return self.of(given.args[0])
        name = self._program.symbols.dotted(given) or (
            given.name if given.kind is Kind.CONSTANT else ""
        )
        if name:
            return [
                Source(Role.IS, fixed=DEFAULT if name in ("torch.float", "torch.float32") else name)
            ]
        return self.of(given) if given.kind is not Kind.PHI else [Source(Role.IS, given)]


_CONVERTING = torch_ops.words("to type as_tensor expand_as unflatten as_strided") | torch_ops.MOVES
_OPERAND_KEYWORDS = torch_ops.words("input other min max tensors weight end")
_OTHER_DTYPES = frozenset({Is.INTEGER, Is.COMPLEX, Is.FOREIGN})


def _recast(sources: Iterable[Source], roles: dict[Role, Role]) -> set[Source]:
    return {each._replace(role=roles.get(each.role, each.role)) for each in sources}
