"""Who refers to a function, in its file and in the files that import it."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import syntax
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.names import spelled_import
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.analysis.scopes import Module, Scope, find_word, scope_of
from torchmend_codemods.analysis.values import Kind, Value

_RENAMED = re.compile(r"\s+as\s+(\w+)")
_DEFINED = ("def ", "class ")


class Reference(NamedTuple):
    node: ast.expr
    certain: bool  # False where only the method's name matches.

    @property
    def call(self) -> ast.Call | None:
        return syntax.call_of(self.node)


class Callers:
    def __init__(
        self, project: Project, classes: Classes, evaluate: Callable[[ast.expr], Value]
    ) -> None:
        self._project, self._classes, self._evaluate = project, classes, evaluate
        self._files: dict[Scope, list[str]] = {}
        self._references: dict[tuple[Scope, str], list[Reference]] = {}

    def references(self, target: Scope, max_files: int | None = None) -> Iterator[Reference]:
        """The expressions that name `target`, a function or class, those in its own file first."""
        if target.name == "__init__" and target.owner:
            target = target.owner
        yield from self._in_module(target, target.module)
        for path in self.other_files(target)[:max_files]:
            if module := self._project.module(path):
                yield from self._in_module(target, module)

    def other_files(self, target: Scope) -> list[str]:
        """The other files that may refer to `target`."""
        if target not in self._files:
            paths: list[str] = []
            if target.outer and not target.outer.is_function:
                paths += self._project.importers(target.module.path)
            if target.owner:
                paths += [cls.module.path for cls in self._classes.lineage(target.owner).classes]
            word = f".{target.name}" if target.owner else target.name
            self._files[target] = [
                path
                for path in dict.fromkeys(paths)
                if path != target.module.path and word in (text := self._project.text(path))
                if any(not text.endswith(_DEFINED, 0, at) for at in find_word(text, target.name))
            ]
        return self._files[target]

    def _in_module(self, target: Scope, module: Module) -> list[Reference]:
        key = target, module.path
        if key not in self._references:
            self._references[key] = []  # A receiver may depend on these very references.
            found = (self._match(node, target) for node in _mentions(module, target))
            self._references[key] = [reference for reference in found if reference]
        return self._references[key]

    def _match(self, node: ast.expr, target: Scope) -> Reference | None:
        if target.owner is None:
            value = self._evaluate(node)
            return Reference(node, True) if value.scope is target else None
        if not isinstance(node, ast.Attribute) or spelled_import(node).startswith("torch."):
            return None
        receiver = self._evaluate(node.value)
        if receiver.scope and receiver.kind is not Kind.MODULE:
            related = self._classes.lineage(receiver.scope).classes
            inherits = receiver.scope in self._classes.lineage(target.owner).classes
            if inherits or self._evaluate(node).scope is target:
                return Reference(node, True)
            # A mixin's method, called by another base of the same class.
            undefined = not self._classes.fields(receiver.scope, target.name)
            return Reference(node, False) if undefined and target.owner not in related else None
        unresolved = receiver.kind in (Kind.UNKNOWN, Kind.DOUBTFUL, Kind.NOTHING)
        return Reference(node, False) if unresolved or _is_any_network(receiver) else None


def _is_any_network(value: Value) -> bool:
    return value.kind is Kind.NETWORK and value.name in ("", "Module")


def _mentions(module: Module, target: Scope) -> Iterator[ast.expr]:
    text, names = module.source.text, [target.name]
    for at in find_word(text, target.name) if module is not target.module else ():
        if renamed := _RENAMED.match(text, at + len(target.name)):
            names.append(renamed[1])
    for name in names:
        offsets = (at for at in find_word(text, name) if not text.endswith(_DEFINED, 0, at))
        for scope in module.scopes_at(offsets):
            yield from scope.loads(name)
            yield from filter(syntax.is_load, scope.index.attributes.get(name, ()))


def _bound_offset(function: Scope, call: ast.Call) -> int:
    """How many parameters the call fills without an argument."""
    if not function.self_name:
        return 0
    receiver = syntax.dotted(getattr(call.func, "value", call))
    return 0 if function.owner and receiver == function.owner.name else 1


def argument_for(parameter: ast.arg, call: ast.Call) -> ast.expr | None:
    function = scope_of(parameter)
    position = None
    if parameter in function.parameters:
        position = function.parameters.index(parameter) - _bound_offset(function, call)
    return syntax.argument(call, position, parameter.arg)


def parameter_for(given: ast.expr, call: ast.Call, function: Scope) -> ast.arg | None:
    signature: ast.arguments = getattr(function.node, "args")  # noqa: B009
    for parameter in (*function.parameters, *signature.kwonlyargs):
        if argument_for(parameter, call) is given:
            return parameter
    return None
