"""The symbols for sizes, dtypes and devices that the source spells out."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import How
from torchmend_codemods.analysis.code.imports import spelled_import
from torchmend_codemods.analysis.code.scopes import definitions, only_value, scope_of
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.shapes import Layout, Shape, symbol
from torchmend_codemods.analysis.tensors.classes import class_of_self
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind

_MAX_HOPS = 12


def variable_symbol(node: ast.expr) -> str:
    """A symbol that two expressions share where they are the same variable with the same value."""
    if isinstance(node, ast.Attribute):
        stored = [symbol(binding.node) for binding in definitions(node)]
        return f"{variable_symbol(node.value)}.{node.attr}{''.join(stored)}"
    if isinstance(node, ast.Subscript) and isinstance(node.slice, (ast.Name, ast.Constant)):
        # The item may be replaced at any time, so the symbol holds for one statement.
        statement = symbol(syntax.statement_of(node))
        return f"{variable_symbol(node.value)}[{ast.unparse(node.slice)}]{statement}"
    if not isinstance(node, ast.Name):
        return symbol(node)
    found = definitions(node)
    if len(found) > 1 or node.id in scope_of(node).index.declared_outside:
        return node.id + symbol(syntax.statement_of(node))
    return symbol(found[0].node) if found else node.id


class Sizes:
    def __init__(self, inference: Inference, layout: Callable[[ast.expr], Layout]) -> None:
        self._inference, self._layout = inference, layout

    def resolve(self, node: ast.expr) -> ast.expr:
        """Follow variables, and attributes that only the constructor sets, to their value."""
        for _ in range(_MAX_HOPS):
            value = only_value(node) or self.constructed_value(node)
            if value is None:
                break
            node = value
        return node

    def constructed_value(self, node: ast.expr) -> ast.expr | None:
        """For `self.name`, its value where the constructor sets it and nothing else does."""
        if not isinstance(node, ast.Attribute) or not (cls := class_of_self(node.value)):
            return None
        fields = self._inference.classes.fields(cls, node.attr)
        if not fields and (call := self._inference.classes.registration(cls, node.attr)):
            return call.args[1] if scope_of(call).name == "__init__" else None
        once = len(fields) == 1 and len(cls.module.stores(node.attr)) <= self._setters(node)
        return (
            fields[0].plain_value if once and scope_of(fields[0].node).name == "__init__" else None
        )

    def _setters(self, node: ast.Attribute) -> int:
        stores = scope_of(node).module.stores(node.attr)
        return sum(scope_of(s).name == "__init__" and bool(class_of_self(s.value)) for s in stores)

    def size(self, node: ast.expr, depth: int = 0) -> str:
        node = self.resolve(node)
        if (number := syntax.integer(node)) is not None and number >= 0:
            return str(number)
        if isinstance(node, ast.BinOp) and depth < _MAX_HOPS:
            left, right = self.size(node.left, depth + 4), self.size(node.right, depth + 4)
            return f"({left} {type(node.op).__name__} {right})"
        if measured := self._measured(node):
            return shapes.size_at(*measured)
        if isinstance(node, ast.Call) and spelled_import(node.func) == "builtins.len" and node.args:
            return self.length(node.args[0])
        return variable_symbol(node)

    def length(self, node: ast.expr) -> str:
        # The same symbol serves a tensor, a list and a container of layers.
        return shapes.size_at(self._layout(node).shape, 0)

    def _measured(self, node: ast.expr) -> tuple[Shape, int] | None:
        """The shape and dimension where `node` is `x.size(0)`, `x.shape[0]` or unpacked."""
        whole, dim = None, None
        if (method := syntax.method_call(node)) and method[1] == "size":
            assert isinstance(node, ast.Call)
            dim = syntax.integer(syntax.argument(node, 0, "dim"))
            return None if dim is None else (self._layout(method[0]).shape, dim)
        if isinstance(node, ast.Subscript):
            whole, dim = node.value, syntax.integer(node.slice)
        elif isinstance(node, ast.Name) and len(found := definitions(node)) == 1:
            if found[0].how is How.ASSIGNED and len(found[0].path) == 1:
                whole, dim = found[0].value, found[0].path[0]
        tensor = measured_tensor(self.resolve(whole)) if whole else None
        return None if tensor is None or dim is None else (self._layout(tensor).shape, dim)

    def shape(self, given: list[ast.expr]) -> Shape:
        """The shape that a factory's size arguments describe."""
        if len(given) == 1 and not isinstance(given[0], ast.Starred):
            if not self._is_number(given[0]):
                return self._sequence(given[0])
        return self._items(given)

    def _items(self, items: list[ast.expr]) -> Shape:
        parts = (
            self._sequence(item.value) if isinstance(item, ast.Starred) else (self.size(item),)
            for item in items
        )
        return sum(parts, ())

    def _sequence(self, node: ast.expr) -> Shape:
        # A list can change between its definition and its use.
        resolved = self.resolve(node)
        node = node if isinstance(resolved, ast.List) else resolved
        if isinstance(node, (ast.Tuple, ast.List)):
            return self._items(node.elts)
        if tensor := measured_tensor(node):
            return self._layout(tensor).shape
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            if isinstance(node.left, ast.Tuple):
                return self._sequence(node.left) + self._sequence(node.right)
        if isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "1:":
            return shapes.without(self._sequence(node.value), 0)
        return (f"*{symbol(node) if isinstance(resolved, ast.List) else variable_symbol(node)}",)

    def _is_number(self, node: ast.expr) -> bool:
        node = self.resolve(node)
        if measured_tensor(node) or isinstance(getattr(node, "slice", None), ast.Slice):
            return False
        return bool(self._measured(node)) or (
            not isinstance(node, (ast.BinOp, ast.Name))
            and self._inference.local(node).kind is Kind.SCALAR
        )

    def dtype(self, node: ast.expr) -> Layout:
        """A layout of which only the dtype counts."""
        node = self.resolve(node)
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            if self._inference.local(node.value).may_be_tensor:
                return self._layout(node.value)
        package, _, name = spelled_import(node).rpartition(".")
        name = vocab.CASTS.get(name) or vocab.TYPED_FACTORIES.get(name) or name
        known = package == "torch" and name in vocab.DTYPES
        return shapes.opaque("").with_dtype(name if known else variable_symbol(node))

    def is_dtype(self, node: ast.expr) -> bool:
        return self.dtype(node).dtype in vocab.DTYPES or "dtype" in syntax.last_name(node)

    def device(self, node: ast.expr) -> str:
        node = self.resolve(node)
        if isinstance(node, ast.Attribute) and node.attr == "device":
            if self._inference.local(node.value).may_be_tensor:
                return self._layout(node.value).device
        return repr(node.value) if isinstance(node, ast.Constant) else variable_symbol(node)

    def is_device(self, node: ast.expr) -> bool:
        named = node.func if isinstance(node, ast.Call) else node
        return isinstance(syntax.literal(node), str) or "device" in syntax.last_name(named).lower()


def measured_tensor(node: ast.expr) -> ast.expr | None:
    """`x` where `node` is `x.shape` or `x.size()`."""
    if isinstance(node, ast.Attribute) and node.attr == "shape":
        return node.value
    method = syntax.method_call(node)
    whole = method and isinstance(node, ast.Call) and not syntax.arguments(node)
    return method[0] if method and whole and method[1] == "size" else None
