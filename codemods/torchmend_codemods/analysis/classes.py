"""The project's classes: their ancestors, their members, and where their attributes are used."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import ASSIGNED, SETTING, line_around, wrapped
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.symbols import Symbols

_ACCESSES = (Kind.ATTRIBUTE, Kind.STORE_ATTRIBUTE)
_ON_SELF = ("self.", "super().", "cls.", ", self).")
_ON_LIBRARY = re.compile(
    r"(?<![\w.])(?:torch|np|nn|F|os|sys|json|math|pickle|logging|re|time)(?:\.\w+)*\.$"
)
_ON_CLASS = re.compile(r"\b([A-Z][a-z]\w+)\.$")
_ON_VARIABLE = re.compile(r"[ \t]class (\w+)\((?:[\w.]+, *)*\*?[a-z]\w*[,)(]")
# Any decorator may make a property of a method that takes only `self`.
_ONLY_SELF = re.compile(r"\(\s*\w+(?:\s*:[^,()]*)?,?\s*\)")
# And in the body of a class, any call may make one.
_MADE = re.compile(r" = [\w.]+\(")
_SET_BY_STRING = wrapped(rf"(?:{SETTING}.*, *|__setattr__\(|(?:__dict__|vars\(\w+\))\[)\Z")
_UPDATED = re.compile(r"\.update\([^()]*\Z")
_DECORATED = re.compile(r"@[^\n]*\s*\Z")


class Classes:
    def __init__(self, project: Project, symbols: Symbols) -> None:
        self._project, self._symbols = project, symbols

    def _bases(self, cls: Function) -> Iterator[Op]:
        assert cls.definition
        for base in cls.definition.args:
            yield base.args[0] if base.kind is Kind.ITEM else base

    @memo
    def _parents(self, cls: Function) -> tuple[list[Function], list[str]]:
        """Its own bases: those of the project, and the dotted names of the others."""
        functions, bases = self._symbols.functions, list(self._bases(cls))
        inside = [each for op in bases for each in functions(op) if each.is_class]
        return inside, [self._symbols.dotted(op) for op in bases if not functions(op)]

    @memo
    def lineage(self, cls: Function) -> list[Function]:
        """The class and its ancestors in the project, nearest first."""
        found, seen = [cls], {cls}
        for each in found:
            for base in self._parents(each)[0]:
                if base not in seen:
                    seen.add(base)
                    found.append(base)
        return found

    @memo
    def outside_bases(self, cls: Function) -> frozenset[str]:
        """The dotted names of its other ancestors; "" for one that is computed."""
        return frozenset(name for each in self.lineage(cls) for name in self._parents(each)[1])

    @memo
    def is_tensor(self, cls: Function) -> bool:
        return any(name.endswith(torch_ops.TENSOR_CLASSES) for name in self._torch(cls))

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
        named = self._project.subclass_files(cls.name)
        found = (each for name, file in named for each in self.defined(name, file))
        return [each for each in found if each is not cls and cls in self.lineage(each)]

    def derived_from(self, *bases: str) -> list[Function]:
        """Those that may extend a class from outside, judged by its name."""
        named = (each for base in sorted(bases) for each in self._project.subclass_files(base))
        return [cls for name, file in named for cls in self.defined(name, file)]

    @cached_property
    def with_computed_base(self) -> list[Function]:
        """Those that a function derives from a class it is given, which may be any."""
        found = (
            each
            for file in self._project.mentioning("class")
            for name in _ON_VARIABLE.findall(file.text)
            for each in self.defined(name, file)
        )
        return [each for each in found if "" in self.outside_bases(each)]

    @memo
    def overrides(self, cls: Function, name: str) -> list[Op]:
        """What subclasses bind the name to, where that is not what the class itself has."""
        own = self.member(cls, name)
        if not self._is_bound_twice(name):
            return []  # This spares looking at what may be thousands of subclasses.
        below = (*self.subclasses(cls), *self.with_computed_base)
        return [op for each in below for op in self.member(each, name) if op not in own]

    @memo
    def _is_bound_twice(self, name: str) -> bool:
        binding = re.compile(rf"def {name}\(|\n[ \t]+{name} *=")
        found = (m for file in self._project.mentioning(name) for m in binding.finditer(file.text))
        return any(islice(found, 1, None))

    @memo
    def defined(self, name: str, file: Module) -> list[Function]:
        """The file's classes of that name."""
        offsets = [
            at
            for at in file.offsets(name)
            if file.text[max(at - 40, 0) : at].rstrip().endswith("class")
        ]
        found = (op.function.body.defined.get(op) for op in file.named(name, offsets))
        return [each for each in found if each and each.is_class]

    def built_by_name(self, cls: Function) -> Iterator[Op]:
        """The calls that spell the class's name."""
        name = cls.name
        for file in self._project.mentioning(name):
            called = (at for at in file.offsets(name) if file.text.startswith("(", at + len(name)))
            for op in file.named(name, [at for at in called if file.text[at - 6 : at] != "class "]):
                yield from op.calls() if cls in self._symbols.functions(op) else ()

    def are_related(self, first: Function, second: Function) -> bool:
        """Whether one object can be an instance of both."""
        if first in self.lineage(second) or second in self.lineage(first):
            return True
        below = {name for name, _ in self._project.subclass_files(first.name)}
        return any(name in below for name, _ in self._project.subclass_files(second.name))

    @memo
    def fields(self, cls: Function, name: str) -> list[Op]:
        """Where the methods of the class and of its ancestors read or store `self.name`."""
        return [op for each in self.lineage(cls) for op in self._accesses(each, name, False)]

    @memo
    def fillings(self, cls: Function, name: str) -> list[Op]:
        """Where those store `self.name`, or store an item into it."""
        found = []
        for access in (op for each in self.lineage(cls) for op in self._accesses(each, name, True)):
            found += [access] * (access.kind is Kind.STORE_ATTRIBUTE)
            items = (user for user, used in uses(access) if user.args[:1] == (used,))
            found += [user for user in items if user.kind is Kind.STORE_ITEM]
        return found

    @memo
    def _accesses(self, cls: Function, name: str, is_stored: bool) -> list[Op]:
        module = cls.module
        offsets = (
            module.stores(name, *cls.extent) if is_stored else module.offsets(name, *cls.extent)
        )
        named = (op for op in module.named(name, offsets) if op.kind in _ACCESSES)
        return [op for op in named if self.class_of_self(op.args[0]) is cls]

    @memo
    def stores(self, cls: Function, name: str) -> list[Op]:
        return [op for op in self.fillings(cls, name) if op.kind is Kind.STORE_ATTRIBUTE]

    @memo
    def by_name(self, cls: Function) -> list[Op]:
        """Each `setattr(self, name, value)`, or the like, in the class and its ancestors."""
        found = (
            op
            for each in self.lineage(cls)
            for word in ("setattr", "register_buffer", "register_parameter")
            for op in each.module.named(ANY, each.module.offsets(word, *each.extent))
        )
        stores = dict.fromkeys(op for op in found if op.kind is Kind.STORE_ATTRIBUTE)
        return [op for op in stores if self.class_of_self(op.args[0]) in self.lineage(cls)]

    @memo
    def is_replaced(self, name: str) -> bool:
        """Whether any file sets an attribute of that name, or a part of it, from outside."""
        if name == ANY:
            return True
        stored = re.compile(
            rf"(?<=\.){name}(?:(?<!self\.{name})|\.\w[\w.]*|\[\w+\])(?:\s*[-+*/]=|{ASSIGNED})"
        )
        for file in self._project.mentioning(name):
            for at in file.offsets(name):
                is_open = file.has("__dict__") or file.has("vars(")
                is_key = is_open and file.text.startswith(("=", '":', "':"), at + len(name))
                if is_key and _UPDATED.search(file.text, max(at - 160, 0), at):
                    return True
                if file.text[at - 1] in "\"'":
                    if _SET_BY_STRING.search(file.text, max(at - 160, 0), at - 1):
                        return True
                elif (match := stored.match(file.text, at)) and not _is_argument(match):
                    return True
        return False

    @memo
    def is_settled(self, cls: Function, name: str) -> bool:
        """Whether only the class and its ancestors set the field."""
        own = set(self.lineage(cls))
        files = self._project.family_files(cls.name).intersection(self._project.mentioning(name))
        setting = (each for file in files for each in file.functions_at(file.stores(name)))
        heirs = (each for each in setting if each.is_class and each not in own)
        is_inherited = any(
            self._accesses(each, name, True) and self.are_related(cls, each) for each in heirs
        )
        return not is_inherited and not self.is_replaced(name)

    def defines(self, cls: Function, name: str) -> bool:
        return bool(self.stores(cls, name) or self.member(cls, name))

    def class_of_self(self, op: Op) -> Function | None:
        """The class whose method has `op` as its `self`."""
        op = identity(op)
        if op.kind is Kind.FREE and op.name == "self":
            op = next(iter(self._symbols.bindings(op)), op)
        return op.function.owner if op.kind is Kind.PARAMETER and op is op.function.this else None

    def mentions(self, name: str, cls: Function | None) -> Iterator[tuple[Module, list[int]]]:
        """Where the text has `.name` or "name", other than on what cannot be of the class."""
        for file, by_owner in self._mentions(name):
            meant = (found for owner, found in by_owner.items() if self._may_be(owner, file, cls))
            if offsets := sorted(at for found in meant for at in found):
                yield file, offsets

    def _may_be(self, owner: str, file: Module, cls: Function | None) -> bool:
        if not cls or not owner:
            return True
        if owner == "self":
            return file in self._project.family_files(cls.name)
        return self._project.may_inherit(owner, cls.name)

    @memo
    def _mentions(self, name: str) -> list[tuple[Module, dict[str, list[int]]]]:
        found = []
        for file in self._project.mentioning(name):
            by_owner: dict[str, list[int]] = {}
            for at in file.offsets(name):
                if (owner := _spelled_owner(file, at)) is not None:
                    by_owner.setdefault(owner, []).append(at)
            found += [(file, by_owner)] * bool(by_owner)
        return found

    @memo
    def methods_named(self, name: str) -> list[Function]:
        """Those of any class."""
        files = (file for file in self._project.mentioning(name) if f"def {name}(" in file.text)
        defined = (op for file in files for op in file.named(name) if op.kind is Kind.DEFINE)
        return [op.function.body.defined[op] for op in defined if op.function.is_class]

    @memo
    def with_property(self, name: str) -> list[Function]:
        """The classes that have a property of that name."""
        found = []
        for file in self._project.mentioning(name):
            text = file.text
            defined = (at for at in file.offsets(name) if text.endswith("def ", 0, at))
            bare = (at for at in defined if _ONLY_SELF.match(text, at + len(name)))
            offsets = [at for at in bare if _DECORATED.search(text, max(at - 160, 0), at - 4)]
            found += [op.function for op in file.named(name, offsets) if op.kind is Kind.DEFINE]
            made = (at for at in file.offsets(name) if _MADE.match(text, at + len(name)))
            members = (at for at in made if _starts_member(text, at))
            found += [each for each in file.functions_at(members) if name in each.body.bindings]
        return [each for each in found if each.is_class]


def _is_argument(target: re.Match[str]) -> bool:
    """Whether it is the `x.a` of `f(x.a, b=1)` or `if x.a: b = 1`, and so no target after all."""
    before = target.string[target.string.rfind("\n", 0, target.start()) + 1 : target.start()]
    is_listed = "," in target[0] or ":" in target[0]
    return is_listed and not (
        target[0].endswith(" =") and re.fullmatch(r"\s*(?:[\w.]+, )*[\w.]+", before)
    )


def _starts_member(text: str, at: int) -> bool:
    """Whether a statement starts there, and the nearest line further left is that of a class."""
    is_first = text[text.rfind("\n", 0, at) + 1 : at].isspace()
    outer = line_around(text, at) if is_first else -1
    return outer >= 0 and text[outer:at].lstrip().startswith("class ")


def _spelled_owner(file: Module, at: int) -> str | None:
    """What a name is an attribute of: "self", a class, "" for anything, or None for no object."""
    text, start = file.text, max(at - 60, 0)
    if text[at - 1] in "\"'":
        return "" if any(map(file.has, ("getattr", "setattr", "register_"))) else None
    if text[at - 1] != ".":
        return None
    if text.endswith(_ON_SELF, 0, at):
        return "self"
    if _ON_LIBRARY.search(text, start, at):
        return None
    owner = _ON_CLASS.search(text, start, at)
    return owner[1] if owner else ""
