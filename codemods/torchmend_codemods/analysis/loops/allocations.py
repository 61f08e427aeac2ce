"""Expressions that make a tensor only for a loop to fill."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import Operation, operation
from torchmend_codemods.analysis.layouts.kernels import size_arguments
from torchmend_codemods.analysis.layouts.sizes import Sizes
from torchmend_codemods.analysis.vocabulary import words

_BLANK = words("zeros empty ones full")
_SIZED = _BLANK | frozenset(f"new_{name}" for name in _BLANK)
_FACTORIES = _SIZED | frozenset(f"{name}_like" for name in _BLANK)
_LINKS = vocab.CONVERSIONS | words("Variable zero_ fill_ contiguous clone detach")


class Allocation(NamedTuple):
    factory: Operation
    is_bare: bool  # The factory call is the whole expression.
    is_stored: bool  # A clone of a placeholder that is kept elsewhere.

    @property
    def sizes(self) -> list[ast.expr] | None:
        """One expression for each dimension, where the call spells them out."""
        if self.factory.name not in _SIZED or not self.is_bare:
            return None
        given = size_arguments(self.factory)
        if len(given) == 1 and isinstance(given[0], (ast.Tuple, ast.List)):
            given = given[0].elts
        return None if any(isinstance(size, ast.Starred) for size in given) else given

    @property
    def is_leaf(self) -> bool:
        """Whether it is made to be trained, not filled."""
        flag = self.factory.keyword("requires_grad")
        return flag is not None and syntax.literal(flag) is not False


def allocation(value: ast.expr, sizes: Sizes) -> Allocation | None:
    node, is_stored, cloned = value, False, False
    while True:
        if cloned and not isinstance(node, ast.Call) and not is_stored:
            node, is_stored = sizes.resolve(node), True
        if not isinstance(node, ast.Call):
            return None
        op = operation(node)
        name = op.tensor_name
        is_sized = (name in vocab.TYPED_FACTORIES and op.is_torch) or name == "new"
        takes_sizes = len(node.args) > 1 or (node.args and syntax.integer(node.args[0]) is not None)
        if (name in _FACTORIES and op.is_method == name.startswith("new_")) or (
            is_sized and takes_sizes
        ):
            return None if op.keyword("out") else Allocation(op, node is value, is_stored)
        if name not in _LINKS or op.subject is None or op.keyword("requires_grad"):
            return None
        node, cloned = op.subject, cloned or name == "clone"
