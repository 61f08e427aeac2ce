"""The project's classes: their ancestors, their members, and where their attributes are used."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmend_codemods.analysis.ir import Function, Kind, Op, identity
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.symbols import Symbols

_ON_SELF = ("self.", "super().", "cls.", ", self).")
_ON_LIBRARY = re.compile(
    r"(?<![\w.])(?:torch|np|nn|F|os|sys|json|math|pickle|logging|re|time)(?:\.\w+)*\.$"
)
_ON_CLASS = re.compile(r"\b([A-Z][a-z]\w+)\.$")
_DATA_FIELD = re.compile(r"""self\.data\b|\n[ \t]+data[ \t]*(?::|=[ \t])|def data\(|["']data["']""")


class Classes:
    def __init__(self, project: Project, symbols: Symbols) -> None:
        self._project, self._symbols = project, symbols

    def _bases(self, cls: Function) -> Iterator[Op]:
        assert cls.definition
        for base in cls.definition.args:
            yield base.args[0] if base.kind is Kind.ITEM else base

    @memo
    def lineage(self, cls: Function) -> list[Function]:
        """The class and its ancestors in the project, nearest first."""
        found, seen = [cls], {cls}
        for each in found:
            for base in (f for op in self._bases(each) for f in self._symbols.functions(op)):
                if base.is_class and base not in seen:
                    seen.add(base)
                    found.append(base)
        return found

    @memo
    def outside_bases(self, cls: Function) -> frozenset[str]:
        """The dotted names of its other ancestors; "" for one that is computed."""
        bases = (base for each in self.lineage(cls) for base in self._bases(each))
        return frozenset(self._symbols.dotted(b) for b in bases if not self._symbols.functions(b))

    @memo
    def is_tensor(self, cls: Function) -> bool:
        return any(name.endswith(("Tensor", "Parameter", "Variable")) for name in self._torch(cls))

    @memo
    def is_module(self, cls: Function) -> bool:
        """Whether it is an `nn.Module`: by a base, or by a `forward` on a base out of sight."""
        bases = self.outside_bases(cls) - {"object", "abc.ABC", "typing.Generic"}
        is_layer = any(name.startswith(("torch.nn.", "torch.jit.")) for name in bases)
        is_foreign = any(not name.startswith("torch.") for name in bases)
        is_module = is_layer or (is_foreign and bool(self.methods(cls, "forward")))
        return is_module and not self.is_tensor(cls)

    def is_autograd_function(self, cls: Function) -> bool:
        return any(name.endswith("Function") for name in self._torch(cls))

    def _torch(self, cls: Function) -> list[str]:
        return [name for name in self.outside_bases(cls) if name.startswith("torch.")]

    @memo
    def member(self, cls: Function, name: str, skipped: int = 0) -> list[Op]:
        """What the nearest class body that has the name binds it to."""
        bound = (each.body.bindings.get(name) for each in self.lineage(cls)[skipped:])
        return next(filter(None, bound), [])

    def methods(self, cls: Function, name: str, skipped: int = 0) -> list[Function]:
        found = self.member(cls, name, skipped)
        return [op.function.body.defined[op] for op in found if op.kind is Kind.DEFINE]

    @memo
    def subclasses(self, cls: Function) -> list[Function]:
        found = (
            inner
            for name, file in self._project.subclass_files(cls.name)
            for op in file.named(name)
            if op.kind is Kind.DEFINE and (inner := op.function.body.defined[op]).is_class
        )
        return [each for each in found if each is not cls and cls in self.lineage(each)]

    def are_related(self, first: Function, second: Function) -> bool:
        """Whether one object can be an instance of both."""
        if first in self.lineage(second) or second in self.lineage(first):
            return True
        below = {name for name, _ in self._project.subclass_files(first.name)}
        return any(name in below for name, _ in self._project.subclass_files(second.name))

    @memo
    def fields(self, cls: Function, name: str) -> list[Op]:
        """Where the methods of the class and of its ancestors read or store `self.name`."""
        found = []
        for each in self.lineage(cls):
            for op in each.module.named(name, each.module.offsets(name, *each.extent)):
                is_access = op.kind is Kind.ATTRIBUTE or op.kind is Kind.STORE_ATTRIBUTE
                if is_access and self.class_of_self(op.args[0]) is each:
                    found.append(op)
        return found

    def stores(self, cls: Function, name: str) -> list[Op]:
        return [op for op in self.fields(cls, name) if op.kind is Kind.STORE_ATTRIBUTE]

    def class_of_self(self, op: Op) -> Function | None:
        """The class whose method has `op` as its `self`."""
        op = identity(op)
        if op.kind is Kind.FREE and op.name == "self":
            op = next(iter(self._symbols.bindings(op)), op)
        return op.function.owner if op.kind is Kind.PARAMETER and op is op.function.this else None

    def mentions(self, name: str, cls: Function | None) -> Iterator[tuple[Module, list[int]]]:
        """Where the text has `.name` or "name", other than on what cannot be of the class."""
        for file in self._project.mentioning(name):
            if offsets := [at for at in file.offsets(name) if self._may_mean(file, at, cls)]:
                yield file, offsets

    def _may_mean(self, file: Module, at: int, cls: Function | None) -> bool:
        text, start = file.text, max(at - 60, 0)
        if text[at - 1] in "\"'":
            return any(word in text for word in ("getattr", "setattr", "register_"))
        if text[at - 1] != ".":
            return False
        if text.endswith(_ON_SELF, 0, at):
            return not cls or file in self._project.family_files(cls.name)
        if _ON_LIBRARY.search(text, start, at):
            return False
        owner = _ON_CLASS.search(text, start, at)
        return not (cls and owner) or self._project.may_inherit(owner[1], cls.name)

    @memo
    def records_with(self, name: str) -> list[Function]:
        """The classes that have a `data` of their own, and also a member of that name."""
        found = []
        for file in self._project.mentioning(name):
            if f"def {name}(" in file.text and _DATA_FIELD.search(file.text):
                for op in file.named(name):
                    if op.kind is Kind.DEFINE and op.function.is_class:
                        found.append(op.function)
        return [cls for cls in found if self.has_data(cls)]

    @memo
    def with_property(self, name: str) -> list[Function]:
        """The classes that have a decorated method of that name."""
        pattern = re.compile(rf"property\s+def {re.escape(name)}\(")
        files = (file for file in self._project.mentioning(name) if pattern.search(file.text))
        found = (op for file in files for op in file.named(name) if op.kind is Kind.DEFINE)
        return [op.function for op in found if op.function.is_class]

    def has_data(self, cls: Function) -> bool:
        """Whether instances have a `data` that is not a tensor's."""
        is_own = self.member(cls, "data") or self.stores(cls, "data")
        return bool(is_own) and not self.is_tensor(cls)
