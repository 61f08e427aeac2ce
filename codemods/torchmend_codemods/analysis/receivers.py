"""Whether the x of `x.data` is a tensor. Evidence against is always the stronger."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntEnum, auto
from functools import cached_property

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.callgraph import COMMON_METHODS
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Key,
    Kind,
    Op,
    definitions,
    identity,
    key,
    uses,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import ASSIGNED, wrapped
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.values import (
    TENSORS,
    Is,
    Layer,
    Value,
    classes_in,
    is_open,
    item,
)

_WITH_OWN_DATA = frozenset({Is.ARRAY, Is.PACKED, Is.RECORD})
_BUILT = re.compile(r" = (?:torch\.)?nn\.([A-Z]\w+)\(")
_MADE = wrapped(rf"""(?:{ASSIGNED}[\s(]*|["'], *)([\w.]+)(\()?""")
_FRAMEWORKS = torch_ops.words("chainer paddle mindspore mxnet jittor megengine oneflow tinygrad")
_TAKING_BYTES = ("hashlib.", "hmac.", "zlib.", "base64.", "binascii.", "bytes", "memoryview")
_MEMBERS = torch_ops.words(
    "grad requires_grad requires_grad_ is_cuda grad_fn is_leaf is_sparse numel nelement backward "
    "detach contiguous data_ptr element_size register_hook new_zeros new_empty type_as view_as "
    "unsqueeze masked_fill clone is_floating_point is_contiguous untyped_storage narrow expand_as"
)

_ATTRIBUTES = torch_ops.METADATA | torch_ops.AUTOGRAD_STATE | frozenset(torch_ops.VIEW_ATTRIBUTES)


class Receiver(IntEnum):
    TENSOR = auto()
    OTHER = auto()
    UNKNOWN = auto()
    MIXED = auto()  # The code shows both.


class Receivers:
    def __init__(self, program: Program) -> None:
        self._program = program

    def classify(self, op: Op) -> Receiver:
        program = self._program
        root, *path = key(op)
        op = root if isinstance(root, Op) and root.kind is Kind.ELEMENT and not path else op
        cls = program.classes.class_of_self(op)
        if cls:
            return Receiver.TENSOR if program.classes.is_tensor(cls) else Receiver.OTHER
        steps = [names.name_of(op), *(step for step in key(op) if isinstance(step, str))]
        is_option = any(map(names.suggests_options, steps)) and not names.suggests_tensor(steps[0])
        if program.symbols.dotted(op) or is_option:
            return Receiver.OTHER
        root_name = names.name_of(root) if isinstance(root, Op) else ""
        if any(self._is_no_tensor(each) for each in op.users if each.name == "data"):
            return Receiver.OTHER
        value = program.value(op)
        if is_open(value):
            value |= self._by_attribute_name(op)
        member = identity(op)
        if member.kind is Kind.ATTRIBUTE and member.name in torch_ops.PARAMETER_NAMES:
            if is_open(program.value(member.args[0])):
                if any(map(names.suggests_configuration, (*steps, root_name))):
                    return Receiver.UNKNOWN
                value |= self._records_stored_as(member.name)
            value |= self._records_put_for_parameters
        is_batch = is_open(value) and names.suggests_batch(steps[0])
        is_batch = is_batch and program.features.has(Feature.PACKED_BATCHES)
        if is_batch or self._may_be_packed_in_hook(op):
            value |= {Is.PACKED}
        has_tensors = not value.isdisjoint(TENSORS)
        if self._has_own_data(value) or self._is_used_as_record(op):
            return Receiver.MIXED if has_tensors else Receiver.OTHER
        if self._is_for_other_framework(op.function.module):
            return Receiver.UNKNOWN if has_tensors or is_open(value) else Receiver.OTHER
        if has_tensors:
            return Receiver.TENSOR
        if not is_open(value):
            return Receiver.OTHER
        is_item = identity(op).kind in (Kind.ITEM, Kind.ELEMENT)
        is_named = is_item and names.suggests_tensors(names.name_of(identity(op).args[0]))
        is_named = is_named or names.suggests_tensor(names.name_of(op))
        is_named = is_named and bool(program.project.mentioning("torch")) and not self._is_alien(op)
        return Receiver.TENSOR if is_named or self._is_used_as_tensor(op) else Receiver.UNKNOWN

    def _is_no_tensor(self, data: Op) -> bool:
        """Whether `x.data` is used as no tensor can be: with a string for an index, or as bytes."""
        callee = self._program.symbols.callee
        for user in data.users:
            if user.kind in (Kind.ITEM, Kind.STORE_ITEM):
                if user.args[0] is data and type(user.args[-1].literal) is str:
                    return True
            elif user.kind is Kind.CALL:
                made = definitions(user.receiver) if user.method == "update" else [user]
                if any(callee(each).startswith(_TAKING_BYTES) for each in made):
                    return True
        return False

    def _is_used_as_record(self, op: Op) -> bool:
        """Whether its function reads a member of it that a record has, and that no tensor gets."""
        program = self._program
        if op.kind is Kind.NARROW and op.args[1:]:  # A test has told the two apart.
            return False
        for member in self._own_members(op.function).get(key(op), ()):
            is_masked = member == "mask" and program.features.has(Feature.INDEXED_RECORDS)
            if (is_masked or program.records.have(member)) and not self._is_stored(member, False):
                return True
        return False

    @memo
    def _own_members(self, function: Function) -> dict[Key, set[str]]:
        """By object, the members that are read and that are not torch's."""
        found: dict[Key, set[str]] = {}
        for name, ops in function.body.named.items():
            for op in ops if name and not _is_torchs(name) else ():
                if op.kind is Kind.ATTRIBUTE and op.args[0].name != "data":
                    found.setdefault(key(op.args[0]), set()).add(name)
        return found

    @memo
    def _is_for_other_framework(self, file: Module) -> bool:
        """Whether it imports one whose tensors have the same members, and not torch."""
        imported = (op.name for op in file.top.body.ops if op.kind is Kind.IMPORT)
        packages = {name.partition(".")[0] for name in imported}
        return "torch" not in packages and not packages.isdisjoint(_FRAMEWORKS)

    def _is_alien(self, op: Op) -> bool:
        """Whether it seems to be another library's record, whatever its name.

        It is part of an object that the library built, or has a member that no tensor has.
        """
        program, whole = self._program, identity(op)
        while whole.kind in (Kind.ATTRIBUTE, Kind.ITEM, Kind.ELEMENT):
            whole = identity(whole.args[0])
        package, _, name = program.symbols.callee(whole).partition(".")
        is_built = name.rpartition(".")[2][:1].isupper() and "torch" not in package
        if is_built and whole is not identity(op):
            return True
        members = (user for user, _ in uses(op) if user.kind is Kind.ATTRIBUTE)
        return not all(_is_torchs(m.name) or self._is_stored(m.name, True) for m in members)

    @memo
    def _is_stored(self, member: str, counts_self: bool) -> bool:
        """Whether the project may put such an attribute on a tensor."""
        owner = "" if counts_self else rf"(?<!self\.{member})"
        store = re.compile(rf"""\.{member}{owner}\s*=(?!=)|attr\([^,]+,\s*["']{member}["']""")
        return any(store.search(file.text) for file in self._program.project.mentioning(member))

    def _has_own_data(self, value: Value) -> bool:
        classes = self._program.classes
        instances = classes_in(value)
        is_record = any(
            not classes.is_tensor(cls) and self._may_have_data(cls) for cls in instances
        )
        return is_record or not value.isdisjoint(_WITH_OWN_DATA)

    def _may_have_data(self, cls: Function) -> bool:
        classes = self._program.classes
        is_open_ended = classes.member(cls, "__getattr__") or not classes.is_module(cls)
        return self._program.records.has_data(cls) or bool(is_open_ended)

    def _by_attribute_name(self, op: Op) -> Value:
        """What the project keeps under an attribute's or a method's name, on an unknown object."""
        op, depth = identity(op), 0
        while op.kind in (Kind.ITEM, Kind.ELEMENT):
            op, depth = identity(op.args[0]), depth + 1
        if op.method and not self._program.callees(op) and op.method not in COMMON_METHODS:
            value = self._results(self._program.classes.methods_named(op.method))
        elif op.kind is Kind.ATTRIBUTE and op.name not in (ANY, *torch_ops.PARAMETER_NAMES):
            classes = self._program.classes
            value = self._stored_as(op.name, own := classes.class_of_self(op.args[0]))
            for cls in () if own else classes.with_property(op.name):
                value |= self._results(classes.methods(cls, op.name))
        else:
            return frozenset()
        for _ in range(depth):
            value = frozenset(item(value))
        return value

    def _results(self, functions: Iterable[Function]) -> Value:
        exits = (op for each in functions for op in each.body.exits if op.kind is Kind.RETURN)
        return frozenset().union(*(self._program.local_value(op.args[0]) for op in exits))

    @memo
    def _stored_as(self, name: str, cls: Function | None) -> Value:
        program = self._program
        found: list[Value] = []
        for file, offsets in program.classes.mentions(name, cls):
            text = file.text
            stores = [at for at in offsets if file.is_stored(at + len(name))]
            # The text says enough of what torch.nn builds, and thousands of layers may do that.
            plain = {at: m[1] for at in stores if (m := _BUILT.match(text, at + len(name)))}
            found += [
                frozenset({Is.PARAMETER if built == "Parameter" else Layer(built)})
                for built in plain.values()
                if built.startswith("Parameter")
            ]
            for op in file.named(name, set(stores).difference(plain)):
                if op.kind is Kind.STORE_ATTRIBUTE:
                    found.append(program.local_value(op.args[1]))
        return frozenset().union(*found)

    @memo
    def _records_stored_as(self, name: str) -> Value:
        """What the project keeps under a parameter's name that has a `data` of its own."""
        program, found = self._program, []
        for file, offsets in program.classes.mentions(name, None):
            made = ((at, _MADE.match(file.text, at + len(name))) for at in offsets)
            likely = [at for at, match in made if match and self._may_be_record(file, match)]
            found += [op for op in file.named(name, likely) if op.kind is Kind.STORE_ATTRIBUTE]
        values = (program.local_value(store.args[1]) for store in found)
        return frozenset().union(*filter(self._has_own_data, values))

    @cached_property
    def _records_put_for_parameters(self) -> Value:
        """What has a `data` of its own, and is set on a layer where a parameter was deleted."""
        program, found = self._program, list[Value]()
        for file in program.project.mentioning("delattr"):
            if file.has("setattr(") and (file.has('"weight"') or file.has("'weight'")):
                for function in file.functions_at(file.offsets("delattr")):
                    ops = (
                        function.body.named.get(ANY, ()) if "delattr" in function.body.named else ()
                    )
                    stores = (op for op in ops if op.kind is Kind.STORE_ATTRIBUTE)
                    found += [program.local_value(op.stored) for op in stores]
        return frozenset().union(*filter(self._has_own_data, found))

    def _may_be_packed_in_hook(self, op: Op) -> bool:
        """Whether it is an input or an output of a hooked layer, in a project that packs."""
        program, found = self._program, definitions(op)
        if not program.features.has(Feature.PACKING):
            return False
        parts: list[Op] = []
        for each in found:
            is_part = each.kind in (Kind.ITEM, Kind.UNPACK, Kind.ELEMENT) and each.name in ("0", "")
            parts += definitions(each.args[0]) if is_part else ()
            if each.method in torch_ops.SAME_OR_COPY:
                found += [e for e in definitions(each.receiver) if e not in found]
        words = ("register_forward_hook", "register_forward_pre_hook")
        is_given = any(each.kind is Kind.PARAMETER for each in parts)
        return is_given and any(op.function in program.hooks(each) for each in words)

    def _may_be_record(self, file: Module, stored: re.Match[str]) -> bool:
        """Whether the text builds one in the store, or for the variable that is stored."""
        built = re.compile(rf"{re.escape(stored[1])}{ASSIGNED}[\s(]*([\w.]+)\(")
        start = max(file.text.rfind("def ", 0, stored.start()), 0)
        callees = [stored[1]] if stored[2] else built.findall(file.text, start, stored.start())
        return any(map(self._program.records.may_be_made_by, callees))

    def _is_used_as_tensor(self, op: Op) -> bool:
        records = self._program.records.defining
        shown = self._evidence(op.function).get(key(op), ())
        return bool(shown) and not any(records(member) for member in shown if member)

    @memo
    def _evidence(self, function: Function) -> dict[Key, set[str]]:
        """By object: its members that only tensors have, and "" if a torch function takes it."""
        found: dict[Key, set[str]] = {}
        for op in function.body.ops:
            given: tuple[Op, ...] = ()
            if op.kind is Kind.ATTRIBUTE and op.name in _MEMBERS:
                given = op.args[:1]
            elif op.kind is Kind.CALL and (operation := self._program.operations.of_function(op)):
                is_data = operation.name in torch_ops.FACTORIES or operation.name.endswith(
                    _FROM_DATA
                )
                given = (
                    ()
                    if is_data
                    else operation.operands[: 2 if operation.name.endswith(_LOSSES) else 1]
                )
            for each in given:
                if each.name != "data":
                    found.setdefault(key(each), set()).add(op.name)
        return found


def _is_torchs(member: str) -> bool:
    return member in _ATTRIBUTES or member in torch_ops.TABLE or member[0] in "_*"


_FROM_DATA = ("Tensor", "as_tensor", "from_numpy", "cat", "stack")
_LOSSES = ("_loss", "cross_entropy")
