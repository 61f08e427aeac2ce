"""One walk over a scope, which links its nodes to their parents and sorts them by kind."""

from __future__ import annotations

import ast
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.syntax import begin
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import MAX_NESTING, TOO_DEEP

if TYPE_CHECKING:
    from torchmend_codemods.analysis.code.scopes import Scope

_NO_CHILDREN = {"ctx", "op", "ops", "type_comment", "kind", "attr", "id", "arg", "conversion"}
_CHILD_FIELDS: dict[type, tuple[str, ...]] = {ast.Constant: (), ast.MatchSingleton: ()}


class Index:
    """The nodes of one scope by what they are. Lambdas and comprehensions belong to it."""

    def __init__(self, scope: Scope) -> None:
        self.names: dict[str, list[ast.AST]] = defaultdict(list)
        self.attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
        self.imports: list[ast.alias] = []
        self.calls: list[ast.Call] = []
        self.item_stores: list[ast.Subscript] = []
        self.item_loads: list[ast.Subscript] = []
        self.augmented: list[ast.AugAssign] = []
        self.results: list[ast.Return | ast.Yield | ast.YieldFrom] = []
        self.declared_outside: set[str] = set()
        self.definitions: list[ast.stmt] = []
        self._walk(scope)
        self.definitions.sort(key=begin)

    def _walk(self, scope: Scope) -> None:
        # The hottest loop of the product, hence untyped nodes and one level of the tree at a time.
        top: Any = scope.node
        level: list[Any] = [*top.body, *([top.args] if scope.is_function else [])]
        for node in level:
            node.parent = top
        names, attributes, known_fields = self.names, self.attributes, _CHILD_FIELDS
        for _ in range(MAX_NESTING):
            below: list[Any] = []
            for node in level:
                node.scope = scope
                kind = type(node)
                if kind is ast.Name:
                    names[node.id].append(node)
                    continue
                if kind is ast.Attribute:
                    attributes[node.attr].append(node)
                    node.value.parent = node
                    below.append(node.value)
                    continue
                if kind is ast.Call:
                    self.calls.append(node)
                elif kind in _NOTED:
                    self._note(node)
                fields = known_fields.get(kind)
                for field in _child_fields(kind) if fields is None else fields:
                    child = getattr(node, field)
                    for item in child if type(child) is list else (child,):
                        if isinstance(item, ast.AST):
                            item.parent = node  # type: ignore[attr-defined]
                            below.append(item)
            if not below:
                return
            level = below
        raise SourceError(TOO_DEEP)

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Subscript):
            (self.item_loads if syntax.is_load(node) else self.item_stores).append(node)
        elif isinstance(node, ast.arg):
            self.names[node.arg].append(node)
        elif isinstance(node, ast.alias):
            self.imports.append(node)
            self.names[node.asname or node.name.partition(".")[0]].append(node)
        elif isinstance(node, syntax.DEFINITIONS):
            self.names[node.name].append(node)
            self.definitions.append(node)
        elif isinstance(node, ast.AugAssign):
            self.augmented.append(node)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            self.declared_outside.update(node.names)
        elif isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)):
            self.results.append(node)
        elif name := getattr(node, "name", None):
            self.names[name].append(node)


_NOTED = {
    *(ast.Subscript, ast.arg, ast.alias, ast.AugAssign, ast.Global, ast.Nonlocal, ast.Return),
    *(ast.Yield, ast.YieldFrom, ast.ExceptHandler, ast.MatchAs, ast.MatchStar),
    *syntax.DEFINITIONS,
}


def _child_fields(kind: type[ast.AST]) -> tuple[str, ...]:
    skipped = _NO_CHILDREN
    if kind in syntax.DEFINITIONS:
        skipped = skipped | {"body", "args"}
    _CHILD_FIELDS[kind] = tuple(field for field in kind._fields if field not in skipped)
    return _CHILD_FIELDS[kind]
