"""What is put into a list, a dictionary or a tensor after it is made."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.syntax import parent
from torchmend_codemods.analysis.tensors.classes import class_of_self

ADDING_METHODS = ("append", "appendleft", "add", "insert", "setdefault", "extend", "update")


class Addition(NamedTuple):
    value: ast.expr
    depth: int  # How many containers lie between the variable and the value's own.
    spread: bool  # The value is itself a container of what is added.


def additions(binding: Binding) -> Iterator[Addition]:
    for use in uses_of(binding):
        if addition := addition_at(use):
            yield addition


def uses_of(binding: Binding) -> list[ast.expr]:
    """Where a variable is read; for an attribute of `self`, in any method of the class."""
    target, scope = binding.node, scope_of(binding.node)
    if isinstance(target, ast.Attribute) and (cls := class_of_self(target.value)):
        uses = filter(syntax.is_load, scope.module.attributes(target.attr))
        return [use for use in uses if class_of_self(use.value) is cls]
    captured = scope.captures(target.id) if isinstance(target, ast.Name) else []
    return scope.readers(binding) + captured


def addition_at(use: ast.expr) -> Addition | None:
    depth = 0
    while isinstance(outer := parent(use), ast.Subscript) and outer.value is use:
        statement = parent(outer)
        stored = not syntax.is_load(outer)
        if stored and isinstance(statement, (ast.Assign, ast.AugAssign)):
            return Addition(statement.value, depth, isinstance(outer.slice, ast.Slice))
        use, depth = outer, depth + 1
    name = syntax.member_of(use)
    call = syntax.call_of(outer) if name in ADDING_METHODS else None
    if call and call.args and (name != "add" or syntax.is_discarded(call)):
        return Addition(call.args[-1], depth, name in ("extend", "update"))
    return None
