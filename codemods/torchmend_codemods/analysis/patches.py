"""Where the project puts code of its own in the place of torch's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.values import Is, Method, is_open

_BY_STRING = re.compile(r"setattr\([\w.]*(?:init|Tensor|Parameter|functional|\bF|\btorch),")
_MIXED_IN = "Parameter), {"  # As in `type(name, (Mixin, nn.Parameter), {})`.
_WRAPPING = (
    _MIXED_IN,
    "self.data =",
    *(f"\n{indent}data: " for indent in ("    ", "  ", "\t")),
    "def data(",
)
_SETS_BY_NAME = re.compile(r"self\.register_\w+\(\w+,|setattr\(self, \w+,")
_TENSOR_CLASSES = ("Tensor", "Parameter", "Variable")
_TESTS = ("isinstance", "is_tensor", "bool")
_OF_COLLECTIONS = ("__getitem__", "__iter__")
_OF_TUPLES = (ANY, *_OF_COLLECTIONS, "__add__", "__mul__", "__rmul__", "__imul__")
_TUPLE = re.compile(r"namedtuple\([^)]*\bdata\b|NamedTuple\):(?:(?!\n\S)[\s\S])*?\sdata:")


class Patches:
    def __init__(self, program: Program) -> None:
        self._program = program

    def may_intercept(self, call: Op) -> bool:
        """Whether such code may get the operands of one of torch's operations."""
        program = self._program
        if not program.operation(call):
            return False
        if program.features.has(Feature.FUNCTION_MODES):
            return True
        namespace, _, name = program.symbols.callee(call).rpartition(".")
        if namespace:
            # An imported name can also be replaced in the module that imports it.
            own = (namespace, *[""] * (not call.method))
            is_replaced = not self._namespaces(name).isdisjoint(own)
            return is_replaced or program.symbols.may_be_own(call.args[0])
        homes = self._namespaces(call.method) if call.method else ()
        return any(not each or each.endswith(_TENSOR_CLASSES) for each in homes)

    def tells_apart(self, data: Op) -> bool:
        """Whether the x of `x.data` may be a record or a subclass that would take the next step
        too, and do something else."""
        return any(self._may_override(data.args[0], each) for each in _members(data))

    def _may_override(self, receiver: Op, member: str) -> bool:
        program, made = self._program, identity(receiver)
        if made.name == "grad" or program.symbols.callee(made).startswith("torch."):
            return False
        classes = [*self._wrappers(member), *program.classes.proxies] if member != ANY else []
        if not all(map(program.classes.has_data, classes)):
            return True
        if member == ANY:
            has_member = bool(self._wrapping_files)
        elif made.name in torch_ops.PARAMETER_NAMES and member in _OF_COLLECTIONS:
            has_member = False  # Datasets have these, and are nobody's weight.
        else:
            is_packed = member in _OF_TUPLES and program.features.has(Feature.PACKING)
            has_member = is_packed or bool(classes)
        if not has_member and not (member in _OF_TUPLES and self._has_tuples_with_data):
            return False
        is_field = made.kind is Kind.ATTRIBUTE and not program.classes.class_of_self(made.args[0])
        if is_field and not program.features.has(Feature.REMOVED_PARAMETERS):
            is_field = Is.UNKNOWN in program.known(made.args[0])
        return is_field or is_open(program.known(receiver))

    @cached_property
    def _has_tuples_with_data(self) -> bool:
        program = self._program
        files = (
            f for word in ("namedtuple", "NamedTuple") for f in program.project.mentioning(word)
        )
        return any(_TUPLE.search(f.text) for f in files)

    @memo
    def _wrappers(self, member: str) -> list[Function]:
        classes = self._program.classes
        defining = re.compile(rf"(?:def |self\.|\n[ \t]+){re.escape(member)}(?:\(|: | = )")
        around = (
            each
            for file in self._wrapping_files
            for each in file.functions_at(m.end() - 1 for m in defining.finditer(file.text))
        )
        found = (each for each in around if each.is_class and classes.defines(each, member))
        records = (
            each for each in found if classes.has_data(each) or _MIXED_IN in each.module.text
        )
        return [*records, *(each for each in self._subclasses if self._has_own(each, member))]

    @cached_property
    def _subclasses(self) -> list[Function]:
        """The project's classes of tensors and of parameters."""
        project, classes = self._program.project, self._program.classes
        named = (each for base in _TENSOR_CLASSES for each in project.subclass_files(base))
        found = (cls for name, file in named for cls in classes.defined(name, file))
        return list(filter(classes.is_tensor, found))

    def _has_own(self, cls: Function, member: str) -> bool:
        """By its own definition or a mixin's, which may be out of sight."""
        classes = self._program.classes
        bases = classes.outside_bases(cls)
        is_seen = all(name.startswith(("torch.", "abc.", "typing.", "object")) for name in bases)
        return classes.defines(cls, member) or not is_seen

    @cached_property
    def _wrapping_files(self) -> list[Module]:
        files = self._program.project.mentioning("class")
        return [
            file
            for file in files
            if any(clue in file.text for clue in _WRAPPING)
            or ("data=" in file.text and _SETS_BY_NAME.search(file.text))
        ]

    @memo
    def _namespaces(self, name: str) -> set[str]:
        """Those in which a function of that name is stored; "" stands for a single object."""
        program, spelled = self._program, f".{name} = "
        pattern = re.compile(rf"\.{name}(?<!self\.{name}) = (?:lambda|\w+\s|[\w.]+\()")
        files = (file for file in program.project.mentioning(name) if spelled in file.text)
        stores = [*(op for file in files for op in _stores(file, pattern)), *self._by_string]
        return {
            program.symbols.dotted(op.args[0])
            for op in stores
            if op.name in (name, ANY) and self._is_patch(op)
        }

    @cached_property
    def _by_string(self) -> list[Op]:
        program = self._program
        stores = (
            op for f in program.project.mentioning("setattr") for op in _stores(f, _BY_STRING)
        )
        return [op for op in stores if program.symbols.dotted(op.args[0])]

    def _is_patch(self, store: Op) -> bool:
        program, value = self._program, store.stored
        return (
            bool(program.symbols.dotted(store.args[0]))
            or program.symbols.callee(value) in ("types.MethodType", "functools.partial")
            or any(isinstance(atom, (Function, Method)) for atom in program.local_value(value))
        )


def _members(data: Op) -> Iterator[str]:
    """The members that its users look up. ANY stands for those that all objects have."""
    for user in data.users:
        called = user.args[0].name if user.kind is Kind.CALL else ""
        if user.kind is Kind.ATTRIBUTE:
            yield user.name
        elif user.kind in (Kind.ELEMENT, Kind.UNPACK) or called == "sum":
            yield from _OF_COLLECTIONS
        elif user.kind is Kind.OPAQUE or user.name in ("eq", "ne") or called.endswith(_TESTS):
            yield ANY
        yield from (each.name for each in specials(user) if each.this is data)


def _stores(file: Module, pattern: re.Pattern[str]) -> Iterator[Op]:
    for function in file.functions_at(match.start() for match in pattern.finditer(file.text)):
        yield from (op for op in function.body.ops if op.kind is Kind.STORE_ATTRIBUTE)
