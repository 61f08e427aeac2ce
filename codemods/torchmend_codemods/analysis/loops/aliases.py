"""Whether a tensor may be written while a list holds it. Whatever is out of sight may write."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.calls import Call, results_of
from torchmend_codemods.analysis.effects import Effects
from torchmend_codemods.analysis.ir import Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.loops import layers
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.sizes import Sizes
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import (
    NUMBER,
    TENSORS,
    Instance,
    Is,
    classes_in,
    is_only,
    is_open,
)

_HOLDING = frozenset((Kind.PHI, Kind.NARROW, Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK))
_SPLITTING = (Kind.ITEM, Kind.ELEMENT, Kind.UNPACK)
_SPECIAL = {Kind.ITEM: "__getitem__", Kind.STORE_ITEM: "__setitem__"}
_PROPERTY = ("property", "setter")
_LOOKING = library.NUMBER_FUNCTIONS | torch_ops.words("print str repr torch.is_tensor")
_HANDING_ON = torch_ops.words(
    "enumerate zip reversed list tuple min max sum abs random.choice random.choices random.sample"
)
_DRAWING = ("random.rand", "random.uniform", "random.gauss", "random.normal", "numpy.random.rand")
_ALSO_WRITING = torch_ops.words("backward batch_norm instance_norm numpy register_hook")


class Does(Enum):
    """What an operation does with a tensor that it is given."""

    READ = auto()
    ALIAS = auto()  # Its result may share the storage.
    RETURN = auto()
    WRITE = auto()  # Or anything else, such as storing it somewhere.


def _adopted(operation: torch_ops.Operation) -> tuple[Op, ...]:
    """What a legacy constructor may share its storage with. It copies a list."""
    given = operation.adopted
    return (given,) if given and given.kind not in (Kind.COLLECT, Kind.CONSTANT) else ()


class Aliases:
    def __init__(self, program: Program, sizes: Sizes, effects: Effects) -> None:
        self._program, self._sizes, self._effects = program, sizes, effects
        self._entered: set[Op] = set()

    @memo
    def _does(self, op: Op) -> Does | list[Call]:
        """The most that a call or operator does with an operand, or the functions it runs."""
        program = self._program
        operation, dotted = program.operation(op), program.symbols.callee(op)
        if op.kind is Kind.OPERATOR:
            is_in_place = op.name.endswith("_") and not is_only(
                program.local_value(op.args[0]), NUMBER
            )
            atoms = [atom for each in op.args for atom in program.local_value(each)]
            if is_in_place or any(isinstance(atom, Instance) for atom in atoms):
                return Does.WRITE
            # `+x` is x, and `older + [x]` holds it.
            holds = op.name == "positive" or Is.CONTAINER in atoms or self._may_join(op)
            return Does.ALIAS if holds else Does.READ
        if operation:
            is_unusual = operation.letters in (torch_ops.UNKNOWN_FUNCTION, torch_ops.COLLECTIVE)
            is_unusual = is_unusual or operation.name in _ALSO_WRITING or "**" in op.keywords
            if operation.written or operation.name.endswith("_") or is_unusual:
                return Does.WRITE
            return Does.ALIAS if operation.aliases or _adopted(operation) else Does.READ
        if dotted in _LOOKING or dotted.startswith(("math.", *_DRAWING)):
            return Does.READ
        is_appended = op.method == "append" and not program.callees(op)
        if is_appended or (dotted in _HANDING_ON and "key" not in op.keywords):
            return Does.ALIAS
        if dotted:
            return Does.WRITE
        if program.features.hooks_layers:
            if not layers.is_code(program.local_value(op.args[0])):
                return Does.WRITE
        if chains := layers.chains(program, self._sizes, op):
            run_by = frozenset(each for run in chains for each in run)
            if self._effects.targets(op) or self._effects.works_in_place(op.args[0], run_by):
                return Does.WRITE
            computes = all(any(each.name in layers.COMPUTING for each in run) for run in chains)
            return Does.READ if computes else Does.ALIAS
        return layers.functions(program, self._sizes, op) or Does.WRITE

    def _may_join(self, op: Op) -> bool:
        """Whether `a + b` may join lists: callers give one, or unknown values are taken apart."""
        if op.name != "add":
            return False
        values = [passed(self._program, each) for each in op.args]
        is_split = any(user.kind in _SPLITTING for user, _ in uses(op))
        return all(Is.CONTAINER in each or (is_split and is_open(each)) for each in values)

    def _implied(self, op: Op) -> list[Function]:
        """The property, or the special method, that an attribute or a subscript runs."""
        if op.kind not in (Kind.ATTRIBUTE, Kind.STORE_ATTRIBUTE, *_SPECIAL):
            return []
        classes, name = self._program.classes, _SPECIAL.get(op.kind, op.name)
        owners = classes_in(passed(self._program, op.args[0]))
        found = (each for cls in owners for each in classes.methods(cls, name))
        return [each for each in found if op.kind in _SPECIAL or each.has_decorator(*_PROPERTY)]

    def follow(self, start: Op) -> list[tuple[Op, Does]]:
        """Each use of a tensor, or of an alias of it, in its function."""
        found, aliases = [], {start: None}
        pending = [start]
        for alias in pending:
            if any(self._program.symbols.loads(alias)):
                found.append((alias, Does.WRITE))
            for user, does in self._uses(alias):
                found.append((user, does))
                if does is Does.ALIAS and user not in aliases:
                    aliases[user] = None
                    pending.append(user)
        return found

    def _uses(self, op: Op) -> Iterator[tuple[Op, Does]]:
        for user in op.users:
            kind = user.kind
            if kind is Kind.ATTRIBUTE and user.name in torch_ops.METADATA:
                continue
            if kind is Kind.ATTRIBUTE and any(user.calls()):
                yield from ((call, self._given(call, op)) for call in user.calls())
            elif kind in _HOLDING or kind is Kind.ATTRIBUTE or kind is Kind.ITEM:
                yield user, Does.WRITE if self._implied(user) else Does.ALIAS
            elif kind is Kind.CALL or kind is Kind.OPERATOR:
                yield user, self._given(user, op)
            elif kind is Kind.RETURN:
                yield user, Does.RETURN
            else:
                yield user, Does.READ if kind in (Kind.OPAQUE, Kind.ASSERT) else Does.WRITE

    def _given(self, call: Op, argument: Op) -> Does:
        does, operation = self._does(call), self._program.operation(call)
        if call.kind is Kind.OPERATOR and classes_in(passed(self._program, call.args[0])):
            return Does.WRITE
        if isinstance(does, Does):
            if operation and "d" in operation.letters and operation.aliased:
                return does if argument in (*operation.aliased, *operation.written) else Does.READ
            return does
        parameters = [each for callee in does for each in callee.parameters(argument)]
        if not parameters or not self._entered.isdisjoint(parameters):
            return Does.WRITE
        self._entered.update(parameters)
        inside = {does for each in parameters for _, does in self.follow(each)}
        self._entered.difference_update(parameters)
        if Does.WRITE in inside:
            return Does.WRITE
        return Does.ALIAS if Does.RETURN in inside else Does.READ

    def is_private(self, value: Op, region: range, stores: Collection[Op]) -> bool:
        """Whether the loop makes the value anew, and hands it to nothing that writes or keeps."""
        pending, seen = [value], {value}
        for op in pending:
            is_local = op.function is value.function
            sources = self._sources(op)
            if sources is None or (is_local and op.index not in region):
                return False
            for user, does in self.follow(op):
                is_later = is_local and user.index >= region.stop
                if does is Does.WRITE and user not in stores and not is_later:
                    return False
            pending += [each for each in sources if each not in seen]
            seen.update(sources)
        return True

    def _sources(self, op: Op) -> list[Op] | None:
        """What the value may be an alias of; None if that is anything."""
        if op.kind in _HOLDING or op.kind is Kind.ITEM:
            return list(op.inputs if op.kind in (Kind.PHI, Kind.COLLECT) else op.args[:1])
        if op.kind is not Kind.CALL and op.kind is not Kind.OPERATOR:
            return [] if op.kind is Kind.CONSTANT else None
        does, operation = self._does(op), self._program.operation(op)
        if isinstance(does, list):
            return results_of(does)
        if does is Does.ALIAS:
            if op.kind is Kind.OPERATOR:
                return list(op.args)
            return list(operation.aliased or _adopted(operation) if operation else op.inputs[1:])
        return [] if does is Does.READ else None

    def is_quiet(self, ops: Iterable[Op]) -> bool:
        """Whether nothing that the operations run changes any tensor."""
        pending, seen = list(ops), set[Function]()
        for op in pending:
            does = self._does(op) if op.kind in (Kind.CALL, Kind.OPERATOR) else None
            if does is Does.WRITE or self._may_write(op):
                return False
            called = [each.function for each in does] if isinstance(does, list) else []
            for function in (*called, *self._implied(op)):
                pending += [] if function in seen else function.body.ops
                seen.add(function)
        return True

    def _may_write(self, op: Op) -> bool:
        program = self._program
        if op.kind is Kind.STORE_ITEM and op.args[2:]:
            value = program.local_value(op.args[0])
            return is_open(value) or not {Is.ARRAY, *TENSORS}.isdisjoint(value)
        if op.kind is Kind.STORE_ATTRIBUTE:
            return op.name in ("data", "real", "imag", "requires_grad")
        if op.kind is Kind.CALL and not program.operation(op):
            chains = layers.chains(program, self._sizes, op) or []
            return any(layers.writes_itself(program, each) for run in chains for each in run)
        if op.kind is Kind.ELEMENT:  # A generator may refill what it gave before.
            source = identity(op.args[0])
            is_listed = source.kind is Kind.COLLECT or program.symbols.callee(source) == "range"
            is_listed = is_listed or layers.name_of(program, self._sizes.resolve(source).op) != ""
            return not is_listed and not is_only(program.local_value(source), TENSORS)
        is_statistic = op.kind is Kind.ATTRIBUTE and op.name in torch_ops.BUFFER_NAMES
        return is_statistic or op.kind is Kind.YIELD or op.name == "await"

    def runs_other_code(self, ops: Iterable[Op]) -> bool:
        """Whether a function of the project may run."""
        program = self._program
        calls = (op for op in ops if op.kind is Kind.CALL and not program.operation(op))
        return any(
            not isinstance(does := self._does(op), Does) or does is Does.WRITE for op in calls
        )
