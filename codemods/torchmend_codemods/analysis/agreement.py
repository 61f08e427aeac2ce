"""Whether the value of `x.data = y` has the dtype, or the device, of x."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from enum import IntEnum, auto

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Key,
    Kind,
    Op,
    definitions,
    dominates,
    identity,
    is_sliced,
    key,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.sources import DEFAULT, Axis, Role, Source, Sources
from torchmend_codemods.analysis.values import TENSORS, Is, Value, classes_in, is_only, is_open

_ODD = frozenset({Is.FOREIGN, Is.INTEGER, Is.COMPLEX, Is.ARRAY})
_INTEGER = Source(Role.IS, fixed="long")
_OF_MODULES = frozenset({Is.PARAMETER, Is.GRADIENT})


class Verdict(IntEnum):
    SAME = auto()
    UNKNOWN = auto()
    CHANGED = auto()  # On purpose.


class Agreement:
    def __init__(self, program: Program, places: Places, axis: Axis) -> None:
        self._program, self._places, self.axis = program, places, axis
        self.sources = Sources(program, axis)

    @memo
    def judge(self, target: Op, value: Op, at: Op) -> Verdict:
        found = self.sources.of(value)
        converted = [each for each in found if each.role in (Role.WAS, Role.WAS_PART)]
        own = {each.role for each in converted if self._is_own(each, target)}
        if Role.WAS in own:
            return Verdict.CHANGED
        if self._agree(found, target, at, {value}):
            return Verdict.SAME
        return Verdict.CHANGED if own else Verdict.UNKNOWN

    def _agree(self, found: frozenset[Source], target: Op, at: Op, seen: set[Op]) -> bool:
        """`seen` has the values that are being judged already, which a cycle may lead back to."""
        if Source(Role.ARITHMETIC) in found and not self._is_floating(target):
            return False
        exact = [each for each in found if each.role is Role.IS]
        met = [each for each in found if each.role is Role.MEETS]
        if not all(self._matches(each, target, at, seen) for each in exact):
            return False
        others = [each for each in met if not self._matches(each, target, at, seen)]
        if met and len(others) == len(met):
            return False
        # Tensors that meet share a device. Where there is one floating dtype, they share that too.
        is_harmless = self.axis == "device" or (
            self._has_default(target) and all(map(self._is_plain, others))
        )
        return bool(exact or met) and (not others or is_harmless)

    def _is_floating(self, target: Op) -> bool:
        program, field = self._program, identity(target)
        owners = program.known(field.args[0]) if field.kind is Kind.ATTRIBUTE else ()
        classes = classes_in(owners)
        stores = (store for cls in classes for store in program.classes.stores(cls, field.name))
        made = [store.stored for store in stores if store.function.name == "__init__"]
        made += definitions(target) if field.kind is not Kind.ATTRIBUTE else ()
        if any(program.value(op) & {Is.INTEGER, Is.COMPLEX} for op in made):
            return False
        if any(self.sources.may_be_integer(op) or _INTEGER in self.sources.of(op) for op in made):
            return False
        return program.value(target).isdisjoint({Is.INTEGER, Is.COMPLEX})

    def _has_default(self, target: Op) -> bool:
        return self.sources.is_uniform and (
            self.axis == "device" or all(each.isdisjoint(_ODD) for each in self._values(target))
        )

    def _values(self, target: Op) -> Iterator[Value]:
        """What it is; on an unknown layer, also what any layer keeps under that name."""
        program = self._program
        yield program.value(target)
        is_field = target.kind is Kind.ATTRIBUTE and target.name not in (ANY, *_CONVENTIONAL)
        if is_field and is_open(program.value(target.args[0])):
            stores = program.graph.accesses(target.name, None)
            yield from (
                program.local_value(op.stored) for op in stores if op.kind is Kind.STORE_ATTRIBUTE
            )

    def _is_plain(self, source: Source) -> bool:
        if source.tensor is None:
            return source.fixed in (DEFAULT, "bool", "long", "int")
        tensor, program = source.tensor, self._program
        is_argument = tensor.kind is Kind.PARAMETER and not source.steps
        if is_argument and not program.graph.arguments(tensor):
            return names.suggests_tensor(tensor.name)  # As a gradient or a weight of the project.
        return program.value(tensor).isdisjoint(_ODD - {Is.INTEGER})

    def _matches(self, source: Source, target: Op, at: Op, seen: set[Op]) -> bool:
        if self._is_own(source, target) or self._is_sibling(source, target):
            return True
        tensor = source.tensor
        if tensor is None:
            return source.fixed in (DEFAULT, "cpu") and self._has_default(target)
        if self._is_asserted(source.key, target, at) or self._is_filled_from(source, target, at):
            return True
        if source.steps:
            return self._has_default(target) and source.steps[-1] in _CONVENTIONAL
        earlier = self._earlier_values(tensor)
        if earlier:
            new = [each for each in earlier if each not in seen]
            seen.update(new)
            if all(self._agree(self.sources.of(each), target, at, seen) for each in new):
                return True
            seen.difference_update(new)
        value = self._program.value(tensor)
        is_made = is_only(value, _OF_MODULES) or (
            tensor.kind is Kind.CALL and is_only(value, TENSORS)
        )
        is_made = is_made or tensor.name in ("running_mean", "running_var")
        is_odd = not value.isdisjoint(_ODD) or self.sources.may_be_integer(tensor)
        is_usual = self.axis == "device" or not is_odd
        return is_made and is_usual and self._has_default(target)

    def _earlier_values(self, op: Op) -> list[Op]:
        """All that a parameter, an outer variable or a field, or an item of one, was given."""
        program, op = self._program, identity(op)
        while op.kind in (Kind.ITEM, Kind.ELEMENT):
            op = identity(op.args[0])
        if op.kind is Kind.FREE:
            return program.symbols.bindings(op)
        if op.kind is Kind.PARAMETER:
            given = program.graph.arguments(op)
            return list(filter(None, given)) if all(given) else []
        cls = program.classes.class_of_self(op.args[0]) if op.kind is Kind.ATTRIBUTE else None
        found = [
            store.args[1]
            for store in (program.classes.fillings(cls, op.name) if cls else ())
            if store.kind is Kind.STORE_ATTRIBUTE
            or Is.CONTAINER in program.local_value(store.args[0])
        ]
        return [op for op in found if op.literal is not None and not _stays_empty(op)]

    def _plain_key(self, spelled: Key) -> Key:
        """A gradient has the dtype and device of its tensor."""
        has_own = self.axis == "dtype" and self._program.features.has(Feature.GRADIENT_DTYPES)
        return spelled[:-1] if spelled[-1:] == ("grad",) and not has_own else spelled

    def _is_own(self, source: Source, target: Op) -> bool:
        if source.tensor and self._plain_key(source.key) == self._plain_key(key(target)):
            return True
        own = [each for each in self.sources.at_first(target) if each.role in (Role.IS, Role.MEETS)]
        return len(own) == 1 and (own[0].key, own[0].fixed) == (source.key, source.fixed)

    def _is_sibling(self, source: Source, target: Op) -> bool:
        """Whether both are items of one collection of parameters, or of their gradients."""
        tensor = source.tensor
        if tensor is None or source.steps:
            return False
        mine, theirs = self._collections(target), self._collections(tensor)
        return not mine.isdisjoint(theirs) and self._program.value(target).isdisjoint(_ODD)

    def _collections(self, op: Op) -> set[object]:
        root = self._plain_key(key(op))
        op = root[0] if len(root) == 1 and isinstance(root[0], Op) else identity(op)
        found: set[object] = {key(op.args[0]) if op.kind is Kind.ELEMENT else key(op)}
        for place in self._places.named(op):
            if ANY in place.path and Is.PARAMETER in self._program.local_value(op):
                found.add(
                    (self._program.classes.class_of_self(place.root) or place.root, place.path)
                )
        return found

    def _is_asserted(self, other: Key, target: Op, at: Op) -> bool:
        wanted = {self._plain_key(other), self._plain_key(key(target))}
        return any(
            sides == wanted and dominates(op, at) for op, sides in self._assertions(at.function)
        )

    @memo
    def _assertions(self, function: Function) -> list[tuple[Op, set[Key]]]:
        tests = ((op, op.args[0]) for op in function.body.ops if op.kind is Kind.ASSERT)
        return [
            (op, {self._plain_key(key(side.args[0])) for side in test.args})
            for op, whole in tests
            for test in (
                whole.args if isinstance(getattr(whole.node, "op", 0), ast.And) else [whole]
            )
            if test.name == "eq" and all(side.name == self.axis and side.args for side in test.args)
        ]

    def _is_filled_from(self, source: Source, target: Op, at: Op) -> bool:
        """Whether it is a flat buffer, and the function has just copied x into a part of it."""
        assert source.tensor
        if source.tensor.kind is Kind.CALL or names.suggests_elsewhere(
            names.name_of(source.tensor)
        ):
            return False
        for buffer, filled, op in self._fillings(at.function):
            if source.key == buffer and filled == key(target) and dominates(op, at):
                return True
        return False

    @memo
    def _fillings(self, function: Function) -> list[tuple[Key, Key, Op]]:
        found = []
        for op in function.body.ops:
            if op.kind is Kind.STORE_ITEM and op.args[2:] and op.args[2].name == "slice":
                found += [(buffer, key(op.args[1]), op) for buffer in self._keys(op.args[0])]
            elif op.method == "copy_" and op.args[1:] and self._is_part(op.receiver):
                sides = list(self._keys(op.receiver)), list(self._keys(op.args[1]))
                found += [(buffer, filled, op) for buffer in sides[0] for filled in sides[1]]
        return found

    def _keys(self, op: Op) -> Iterator[Key]:
        return (each.key for each in self.sources.of(op) if each.role is Role.IS and each.tensor)

    def _is_part(self, op: Op) -> bool:
        while operation := self._program.operation(op := identity(op)):
            if is_sliced(op) or operation.name == "narrow":
                return True
            if not operation.aliased:
                break
            op = operation.aliased[0]
        return False


def _stays_empty(op: Op) -> bool:
    """Whether it is an empty display that only its own statement uses."""
    is_empty = op.kind is Kind.COLLECT and not op.inputs
    return is_empty and sum(user.name != "tuple" for user in op.users) < 2


_CONVENTIONAL = torch_ops.PARAMETER_NAMES | {"grad"}
