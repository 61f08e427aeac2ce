"""Who refers to a function, in its file and in the files that import it."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.imports import spelled_import
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module, Scope, scope_of
from torchmend_codemods.analysis.code.words import find_use
from torchmend_codemods.analysis.tensors.classes import Classes
from torchmend_codemods.analysis.tensors.values import Kind, Value

# Of the users of a very common class, only so many are searched for its inner workings.
_MAX_SEARCHED = 60
_MAX_DISPATCHERS = 6
_DISPATCH = (r"getattr\([\w.]+, *(?:\w+[,)]|[^()\n]*\)\()",)
_RENAMED = re.compile(r"\s+as\s+(\w+)")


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
        self._dispatching: dict[Scope, list[str]] = {}
        self._files: dict[Scope, list[str]] = {}
        self._references: dict[tuple[Scope, str], list[Reference]] = {}

    def references(self, target: Scope, max_files: int) -> Iterator[Reference]:
        """The expressions that name `target`, a function or class, those in its own file first."""
        target = _as_named(target)
        yield from self._in_module(target, target.module)
        for path in islice(self.other_files(target), max_files):
            if module := self._project.module(path):
                yield from self._in_module(target, module)

    def by_string(self, method: Scope) -> Iterator[ast.Call]:
        """The calls that are given a method's name, near code that calls `getattr`."""
        if method.owner is None or "_" not in method.name.strip("_"):
            return
        for path in self._dispatchers(method.owner):
            if method.name in self._project.quoted_names(path) and (
                module := self._project.module(path)
            ):
                calls = (c for scope in module.scopes_with(method.name) for c in scope.index.calls)
                named = (call for call in calls if method.name in map(syntax.literal, call.args))
                yield from (call for call in named if syntax.last_name(call.func) != "hasattr")

    def _dispatchers(self, cls: Scope) -> list[str]:
        if cls not in self._dispatching:
            project, own = self._project, cls.module.path
            users = project.users(own, cls.name)[:_MAX_DISPATCHERS]
            nearby = (path for user in users for path in project.imports(user)[:_MAX_DISPATCHERS])
            paths = dict.fromkeys([own, *users, *nearby])
            self._dispatching[cls] = [path for path in paths if project.matches(path, _DISPATCH)]
        return self._dispatching[cls]

    def subclasses(self, cls: Scope, mentioning: str) -> Iterator[Scope]:
        """The classes that derive from `cls` directly, in the files that have a word."""
        users = islice(self.other_files(cls), _MAX_SEARCHED)
        paths = (path for path in users if mentioning in self._project.text(path))
        for module in filter(None, chain([cls.module], map(self._project.module, paths))):
            for child in module.scope.children:
                bases = getattr(child.node, "bases", ())
                if any(syntax.last_name(base) == cls.name for base in bases):
                    yield child

    def other_files(self, target: Scope) -> Iterator[str]:
        """The other files that may refer to `target`."""
        target = _as_named(target)
        project, own, cls = self._project, target.module.path, target.owner
        is_exported = (cls or target).outer is target.module.scope
        paths = project.users(own, (cls or target).name) if is_exported else []
        if cls is None:
            yield from paths
            return
        if cls not in self._files:
            # An instance reaches files that never name its class.
            bases = [base.module.path for base in self._classes.lineage(cls).classes]
            importers = project.importers(own) if is_exported else ()
            self._files[cls] = [p for p in dict.fromkeys([*bases, *paths, *importers]) if p != own]
        is_private = target.name.startswith("_") and len(self._files[cls]) > _MAX_SEARCHED
        for path in self._files[cls][:_MAX_SEARCHED] if is_private else self._files[cls]:
            if project.mentions(path, f".{target.name}"):
                yield path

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
        unresolved = receiver.kind in (Kind.UNKNOWN, Kind.DOUBTFUL, Kind.NOTHING, Kind.OBJECT)
        return Reference(node, False) if unresolved or _is_any_network(receiver) else None


def _as_named(target: Scope) -> Scope:
    """A constructor is called by the name of its class."""
    return target.owner if target.name == "__init__" and target.owner else target


def _is_any_network(value: Value) -> bool:
    return value.kind is Kind.NETWORK and value.name in ("", "Module")


def _mentions(module: Module, target: Scope) -> Iterator[ast.expr]:
    text, names = module.source.text, [target.name]
    if module is not target.module and not target.owner:
        renamed = (_RENAMED.match(text, end) for end in find_use(text, target.name))
        names += [match[1] for match in renamed if match]
    for name in names:
        ends = find_use(text, "." * bool(target.owner) + name)
        for scope in module.scopes_at(end - 1 for end in ends):
            yield from () if target.owner else scope.loads(name)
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
    assert isinstance(function.node, syntax.FUNCTIONS)
    for parameter in (*function.parameters, *function.node.args.kwonlyargs):
        if argument_for(parameter, call) is given:
            return parameter
    return None
