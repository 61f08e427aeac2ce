"""The project's classes: their ancestry and what they define."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.scopes import Scope, binding_at, scope_of
from torchmend_codemods.analysis.tensors.values import Kind, Value

_REGISTERS = re.compile("register_(?:buffer|parameter|module)")


class Lineage(NamedTuple):
    classes: tuple[Scope, ...]  # The class, then its bases in the project.
    external: tuple[str, ...]  # The dotted names of its other bases.

    def derives_from(self, *names: str) -> bool:
        return any(base.rpartition(".")[2] in names for base in self.external)

    @property
    def kind(self) -> Kind:
        if self.derives_from("Tensor", "Parameter", "UninitializedParameter"):
            return Kind.TENSOR
        is_network = any(base.startswith("torch.nn.") for base in self.external)
        foreign_network = self.external and self.defines("forward")
        if is_network or (foreign_network and not self.derives_from("Function", "object", "ABC")):
            return Kind.NETWORK
        return Kind.OBJECT

    def defines(self, name: str) -> bool:
        return any(cls.bindings(name) for cls in self.classes)


class Classes:
    def __init__(self, evaluate: Callable[[ast.expr], Value]) -> None:
        self._evaluate = evaluate
        self._lineages: dict[Scope, Lineage] = {}
        self._fields: dict[tuple[Scope, str], list[Binding]] = {}

    def lineage(self, cls: Scope) -> Lineage:
        if cls not in self._lineages:
            self._lineages[cls] = Lineage((cls,), ())  # Ends circular inheritance.
            classes = [cls]
            external: list[str] = []
            for node in getattr(cls.node, "bases", ()):
                base = self._evaluate(node.value if isinstance(node, ast.Subscript) else node)
                if base.kind is Kind.CLASS and base.scope:
                    inherited = self.lineage(base.scope)
                    classes += inherited.classes
                    external += inherited.external
                else:
                    external.append(base.name or syntax.dotted(node))
            self._lineages[cls] = Lineage(tuple(dict.fromkeys(classes)), tuple(external))
        return self._lineages[cls]

    def fields(self, cls: Scope, name: str) -> list[Binding]:
        """Where the nearest class that has the member `name` defines or assigns it."""
        if (cls, name) not in self._fields:
            found = _own_fields(cls, name)
            bases = () if found else self.lineage(cls).classes[1:]
            inherited = (_own_fields(base, name) for base in bases)
            self._fields[cls, name] = found or next(filter(None, inherited), [])
        return self._fields[cls, name]

    def registration(self, cls: Scope, name: str) -> ast.Call | None:
        """The call that registers `name` as a buffer, parameter or submodule."""
        for owner in self.lineage(cls).classes:
            module = owner.module
            for method in module.scopes_matching(_REGISTERS):
                for call in method.index.calls if method.owner is owner else ():
                    registers = _REGISTERS.fullmatch(syntax.last_name(call.func))
                    if registers and call.args[1:] and syntax.literal(call.args[0]) == name:
                        return call
        return None


def _own_fields(cls: Scope, name: str) -> list[Binding]:
    if declared := cls.bindings(name):
        if isinstance(declared[0].node, syntax.FUNCTIONS):
            return declared[:1]
    stores = (node for node in cls.module.stores(name) if class_of_self(node.value) is cls)
    return [*declared, *map(binding_at, stores)]


def class_of_self(node: ast.expr) -> Scope | None:
    """The class where `node` is a method's first parameter."""
    if isinstance(node, ast.Name):
        for scope in scope_of(node).chain():
            if scope.self_name == node.id:
                return scope.owner
    return None
