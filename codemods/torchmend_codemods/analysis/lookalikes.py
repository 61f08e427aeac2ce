"""Whether a rewrite that drops `.data` could meet something that takes the next step differently.

A record refuses `detach()`, but it may well have a `shape`, an index or an operator. So may a
subclass of a tensor, which `.data` goes round.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, definitions, identity
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.records import OF_COLLECTIONS, OF_TUPLES
from torchmend_codemods.analysis.specials import OPERATOR_METHODS, specials
from torchmend_codemods.analysis.values import Is, classes_in, is_open, leaves

_MIXED_IN = wrapped(r"Parameter\), *\{")  # As in `type(name, (Mixin, nn.Parameter), {})`.
_TESTS = ("isinstance", "is_tensor", "bool")
# Masked, sparse and labelled arrays answer these otherwise than their `data` does.
_OF_ARRAYS = {*OF_COLLECTIONS, "tolist", "item", "shape", "ndim", *torch_ops.REDUCTIONS}
_OF_ARRAYS |= OPERATOR_METHODS | {f"__{name}__" for name in torch_ops.COMPARISONS}


class Lookalikes:
    def __init__(self, program: Program) -> None:
        self._program = program

    def tell_apart(self, data: Op) -> bool:
        """Whether what uses this `x.data` may do something else with x, and not raise."""
        receiver, members = identity(data.args[0]), set(_members(data))
        if "__len__" in members and receiver.kind is Kind.ATTRIBUTE:
            return True  # Any container has a length, and may be under a tensor's name.
        if receiver.name == "grad" or self._program.symbols.callee(receiver).startswith("torch."):
            return False
        if any(map(self._is_overridden, members - {ANY})):
            return True
        possible = {member for member in members if self._may_have(receiver, member)}
        is_shown = any(member.isidentifier() and member[0] != "_" for member in possible)
        return bool(possible) and self._is_presumed(receiver, is_shown)

    def may_detach(self, receiver: Op) -> bool:
        """Whether it may be a record that takes `detach()`, and so hides the rewrite."""
        program, classes = self._program, self._program.classes
        detaching = program.records.defining("detach")
        if not detaching or Is.PARAMETER in program.known(receiver) or receiver.name == "grad":
            return False
        if not any(classes.member(cls, "__torch_function__") for cls in detaching):
            return self._is_presumed(identity(receiver), False)
        # Then torch's own functions give such records back.
        parts = definitions(receiver)
        for op in parts:
            operation = program.operation(op)
            inputs = operation.inputs if operation else op.inputs * (op.kind is Kind.COLLECT)
            value = leaves(program.known(op))
            if not inputs and (
                Is.UNKNOWN in value or any(map(program.records.has_data, classes_in(value)))
            ):
                return True
            parts += [each for given in inputs for each in definitions(given) if each not in parts]
        return False

    def may_take_index(self, op: Op, index: Op) -> bool:
        """Whether only a name speaks for a tensor, and something else could take `x[i] = v`."""
        program, member = self._program, identity(op)
        is_key = "slice" not in (index.name, *(each.name for each in index.args))
        has_records = program.features.has(
            Feature.INDEXED_RECORDS, *[Feature.KEYED_RECORDS] * is_key
        )
        if not has_records and not program.records.defining("__setitem__"):
            return False
        if op.function.module.offsets("ma") and member.name != "grad":  # Masked arrays are near.
            return not program.symbols.callee(member).startswith("torch.")
        is_field = member.kind is Kind.ATTRIBUTE and member.name != "grad"
        owner = program.known(member.args[0]) if is_field else frozenset()
        return is_open(program.value(op)) or (Is.UNKNOWN in owner and Is.MODULE not in owner)

    def _may_have(self, receiver: Op, member: str) -> bool:
        """Whether a record that this may be has the member."""
        features, is_weight = self._program.features, receiver.name in torch_ops.PARAMETER_NAMES
        records = self._program.records
        if member == "__len__" or member in records.inline_members or records.proxies:
            return True
        if is_weight:
            # Neither a dataset nor something that can be called is a weight.
            classes = records.defining(member) if member not in OF_COLLECTIONS else ()
            return not all(self._program.classes.member(cls, "__call__") for cls in classes)
        return (
            member == ANY
            or (member in _OF_ARRAYS and features.has(Feature.INDEXED_RECORDS))
            or (member in OF_TUPLES and features.has(Feature.PACKING))
            or bool(records.defining(member))
        )

    def _is_presumed(self, receiver: Op, is_shown: bool) -> bool:
        """Whether it may be no tensor after all. With a record shown, no annotation is believed."""
        program = self._program
        if is_shown and (receiver.kind is Kind.PARAMETER or program.may_be_exchanged(receiver)):
            return True
        if receiver.kind is Kind.ATTRIBUTE and not program.classes.class_of_self(receiver.args[0]):
            is_removable = program.features.has(Feature.REMOVED_PARAMETERS)
            if is_removable or Is.UNKNOWN in program.known(receiver.args[0]):
                return True
        return is_open(program.known(receiver))

    @memo
    def _is_overridden(self, member: str) -> bool:
        """Whether a subclass of a tensor has its own, or a mixin that is out of sight."""
        classes = self._program.classes
        for cls in self._subclasses:
            bases = classes.outside_bases(cls)
            is_seen = all(
                each.startswith(("torch.", "abc.", "typing.", "object")) for each in bases
            )
            if classes.defines(cls, member) or not is_seen:
                return True
        return False

    @cached_property
    def _subclasses(self) -> list[Function]:
        """The project's classes of tensors and masked arrays, and what it mixes into one."""
        program = self._program
        found = program.classes.derived_from(*torch_ops.TENSOR_CLASSES)
        mixing = (f for f in program.project.mentioning("Parameter") if _MIXED_IN.search(f.text))
        mixins = (each for file in mixing for each in file.top.body.defined.values())
        plain = (cls for cls in mixins if cls.is_class and not program.classes.is_module(cls))
        masked = program.classes.derived_from("MaskedArray")
        return [*filter(program.classes.is_tensor, found), *plain, *masked]


def _members(data: Op) -> Iterator[str]:
    """The members that its users look up. ANY stands for those that all objects have."""
    for user in data.users:
        called = user.args[0].name if user.kind is Kind.CALL else ""
        if user.kind is Kind.ATTRIBUTE:
            yield user.name
        elif user.kind in (Kind.ELEMENT, Kind.UNPACK) or called == "sum":
            yield from OF_COLLECTIONS
        elif user.kind is Kind.OPAQUE or user.name in ("eq", "ne") or called.endswith(_TESTS):
            yield ANY
        yield from (each.name for each in specials(user) if each.this is data)
