"""One view of `x.f(y)` and `torch.f(x, y)`, and of the chains that they form."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.imports import spelled_import


class Operation(NamedTuple):
    name: str
    imported: str  # The full name of a function; empty for a method or a local callable.
    subject: ast.expr | None  # The receiver of a method, or a function's first argument.
    rest: list[ast.expr]  # The other positional arguments.
    call: ast.Call

    @property
    def is_method(self) -> bool:
        return not self.imported and isinstance(self.call.func, ast.Attribute)

    @property
    def is_torch(self) -> bool:
        return vocab.is_torch(self.imported)

    @property
    def builtin(self) -> str:
        return self.name if self.imported == f"builtins.{self.name}" else ""

    @property
    def tensor_name(self) -> str:
        """The name, where it can be looked up in the vocabulary."""
        return self.name if self.is_method or self.is_torch else ""

    @property
    def is_initialiser(self) -> bool:
        return self.imported.startswith("torch.nn.init.") and "calculate" not in self.name

    @property
    def is_collective(self) -> bool:
        # Projects wrap torch.distributed under the same names.
        wrapped = self.imported.rpartition(".")[0] not in ("", "torch", "builtins")
        return self.name in vocab.COLLECTIVES and wrapped

    @property
    def writes_subject(self) -> bool:
        if self.is_method:
            return self.name in vocab.VALUE_WRITES
        in_place = self.name.endswith("_") or syntax.literal(self.keyword("inplace")) is True
        return self.is_initialiser or (self.is_torch and in_place)

    @property
    def is_numeric_library(self) -> bool:
        return self.imported.startswith(("numpy.", "math."))

    def measures(self, given: ast.expr) -> bool:
        """Whether the call reads only the metadata of the argument `given`."""
        if self.is_method:
            return self.name in vocab.LIKE_METHODS
        like = self.is_torch and (self.name in vocab.LIKE_FACTORIES or self.name == "numel")
        return given is self.subject and (like or self.builtin == "len")

    def keyword(self, name: str, position: int | None = None) -> ast.expr | None:
        """The argument of that name, or at that position among `rest`."""
        shift = 0 if self.is_method else 1
        return syntax.argument(self.call, None if position is None else position + shift, name)


def operation(call: ast.Call) -> Operation:
    # Kept on the node, so that it lives exactly as long as the tree.
    known: Operation | None = vars(call).get("operation")
    return known or vars(call).setdefault("operation", _operation(call))


def _operation(call: ast.Call) -> Operation:
    imported = spelled_import(call.func)
    name = imported.rpartition(".")[2] or syntax.last_name(call.func)
    if not imported and isinstance(call.func, ast.Attribute):
        return Operation(name, "", call.func.value, call.args, call)
    named = (k.value for k in call.keywords if k.arg in ("data", "input", "tensor"))
    subject = call.args[0] if call.args else next(named, None)
    return Operation(name, imported, subject, call.args[1:], call)


def aliased_by(node: ast.expr) -> ast.expr | None:
    """The operand whose storage `node` may share."""
    if isinstance(node, ast.Subscript):
        return node.value
    if isinstance(node, ast.Attribute):
        return node.value if node.attr == "data" or node.attr in vocab.VIEWS else None
    if isinstance(node, ast.Call):
        op = operation(node)
        name = op.tensor_name
        if name in vocab.ALIASING or name in vocab.RESHAPES or op.writes_subject:
            return op.subject
    return None


def alias_chain(node: ast.expr) -> list[ast.expr]:
    """`node`, what it may alias, and so on down to the variable or computation at the bottom."""
    chain = [node]
    while source := aliased_by(chain[-1]):
        chain.append(source)
    return chain


def step_name(node: ast.expr) -> str:
    """The attribute, method or function that makes `node`."""
    return syntax.last_name(node.func if isinstance(node, ast.Call) else node)


def detaches(node: ast.expr) -> bool:
    return step_name(node) in vocab.DETACHING and not isinstance(node, ast.Name)


def undetached(node: ast.expr) -> ast.expr:
    while detaches(node) and (source := aliased_by(node)):
        node = source
    return node


def next_step(node: ast.expr) -> ast.expr | None:
    """The attribute, subscript or method call that is applied to `node`."""
    outer = syntax.parent(node)
    if isinstance(outer, ast.Attribute):
        return syntax.call_of(outer) or outer
    return outer if isinstance(outer, ast.Subscript) and outer.value is node else None
