"""Whether a rewrite that drops `.data` could meet something that takes the next step differently.

A *record* is an object with a `data` of its own. It refuses `detach()`, but it may well have a
`shape`, an index or an operator. So may a subclass of a tensor, which `.data` goes round.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, definitions, identity
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.values import Is, classes_in, is_open, leaves

_USED = re.compile(r"""(?<=self\.)data|(?<=def )data\(""")
_REGISTERED = ('_buffer("', '_parameter("', "_buffer('", "_parameter('")
_DECLARED = re.compile(r"(?<=[ \t])data *[:=]")
_BY_NAME = re.compile(r"__getattr__ *=|self\.register_\w+\(\w+,|setattr\(self, \w+,")
_INLINE = re.compile(r"(?:namedtuple|NamedTuple|Namespace|make_dataclass)\((?:[^()]|\([^()]*\))*")
_MAKERS = ("namedtuple", "NamedTuple", "SimpleNamespace", "Namespace", "make_dataclass")
# With one of these, the keys of a dictionary may become attributes.
_KEYED = ("__getattr__", "EasyDict", "Munch", "Box", "addict")
_DATA_KEY, _KEY = re.compile(r"""data["'] *:"""), re.compile(r"""["'](\w+)["'] *:""")
_MIXED_IN = "Parameter), {"  # As in `type(name, (Mixin, nn.Parameter), {})`.
_TESTS = ("isinstance", "is_tensor", "bool")
_OF_COLLECTIONS = ("__getitem__", "__iter__")
# Masked, sparse and labelled arrays answer these otherwise than their `data` does.
_OF_ARRAYS = (*_OF_COLLECTIONS, "tolist", "item", "shape", "ndim")
_OF_TUPLES = (*_OF_COLLECTIONS, "__add__", "__mul__", "__rmul__")


class Records:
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
        if (
            not self._detaching
            or Is.PARAMETER in program.known(receiver)
            or receiver.name == "grad"
        ):
            return False
        if not any(classes.member(cls, "__torch_function__") for cls in self._detaching):
            return self._is_presumed(identity(receiver), False)
        # Then torch's own functions give such records back.
        parts = definitions(receiver)
        for op in parts:
            operation = program.operation(op)
            inputs = operation.inputs if operation else op.inputs * (op.kind is Kind.COLLECT)
            value = leaves(program.known(op))
            if not inputs and (
                Is.UNKNOWN in value or any(map(classes.has_data, classes_in(value)))
            ):
                return True
            parts += [each for given in inputs for each in definitions(given) if each not in parts]
        return False

    @cached_property
    def _detaching(self) -> list[Function]:
        return [*self._definers("detach"), *self._program.classes.proxies]

    def _may_have(self, receiver: Op, member: str) -> bool:
        """Whether a record that this may be has the member."""
        features, is_weight = self._program.features, receiver.name in torch_ops.PARAMETER_NAMES
        if member == "__len__" or member in self._inline_members or self._program.classes.proxies:
            return True
        if is_weight:
            # Neither a dataset nor something that can be called is a weight.
            classes = self._definers(member) if member not in _OF_COLLECTIONS else ()
            return not all(self._program.classes.member(cls, "__call__") for cls in classes)
        return (
            member == ANY
            or (member in _OF_ARRAYS and features.has(Feature.INDEXED_RECORDS))
            or (member in _OF_TUPLES and features.has(Feature.PACKING))
            or bool(self._definers(member))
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
    def _definers(self, member: str) -> list[Function]:
        # `Receivers.may_be_indexed_record` judges the items of the library's containers.
        containers = () if member.startswith("__") else self._derived_from("UserDict", "UserList")
        defines = self._program.classes.defines
        return [cls for cls in (*self._classes, *containers) if defines(cls, member)]

    @cached_property
    def _classes(self) -> list[Function]:
        classes, files = self._program.classes, self._program.project.mentioning("data")
        around = (each for file in files for each in file.functions_at(_field_offsets(file)))
        found = [each for each in around if each.is_class and classes.has_data(each)]
        found += self._with_inline_base()
        return [each for cls in found for each in (cls, *classes.subclasses(cls))]

    def _derived_from(self, *bases: str) -> list[Function]:
        program = self._program
        named = (each for base in sorted(bases) for each in program.project.subclass_files(base))
        return [cls for name, file in named for cls in program.classes.defined(name, file)]

    def _with_inline_base(self) -> Iterator[Function]:
        """Classes that may extend a `namedtuple` with a `data`, which is made in their file."""
        for file in self._program.project.mentioning("namedtuple"):
            if any(_fields(file.text)):
                own = (each for each in file.top.body.defined.values() if each.is_class)
                yield from (cls for cls in own if "" in self._program.classes.outside_bases(cls))

    @cached_property
    def _inline_members(self) -> set[str]:
        """Those of the named tuples and namespaces that have a `data`."""
        files = {file for word in _MAKERS for file in self._program.project.mentioning(word)}
        found = {word for file in files for word in _fields(file.text)}
        if any(map(self._program.project.mentioning, _KEYED)):
            texts = (file.text for file in self._program.project.mentioning("data"))
            found.update(*(_KEY.findall(each) for text in texts for each in _entries(text)))
        is_tuple = "namedtuple" in found or any(map(self._is_tuple, self._classes))
        return found.union(_OF_TUPLES if is_tuple else ())

    def _is_tuple(self, cls: Function) -> bool:
        return "typing.NamedTuple" in self._program.classes.outside_bases(cls)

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
        found = self._derived_from(*torch_ops.TENSOR_CLASSES)
        mixing = (f for f in program.project.mentioning("Parameter") if _MIXED_IN in f.text)
        mixins = (each for file in mixing for each in file.top.body.defined.values())
        plain = (cls for cls in mixins if cls.is_class and not program.classes.is_module(cls))
        masked = self._derived_from("MaskedArray")
        return [*filter(program.classes.is_tensor, found), *plain, *masked]


def _field_offsets(file: Module) -> Iterator[int]:
    """Where the text may give a class a `data`."""
    text = file.text
    for at in file.offsets("data"):
        if _USED.match(text, at) or text.endswith(_REGISTERED, 0, at):
            yield at
        elif _DECLARED.match(text, at) and not text[text.rfind("\n", 0, at) : at].strip():
            yield from [at] * (text.rfind("def ", 0, at) < text.rfind("class ", 0, at))
    if file.has("(data=") or file.has(", data="):
        yield from (match.start() for match in _BY_NAME.finditer(text))


def _fields(text: str) -> Iterator[str]:
    """The words in each call that makes a record, or a class of them, with a `data`."""
    for match in _INLINE.finditer(text):
        words = re.findall(r"\w+", match[0])
        yield from words if "data" in words else ()


def _entries(text: str) -> Iterator[str]:
    """The text of each display of a dictionary that has the key "data"."""
    for at in (match.start() for match in _DATA_KEY.finditer(text)):
        if text[at - 1] in "\"'":
            yield text[text.rfind("{", 0, at) : text.find("}", at)]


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
