"""Loops that count: which variable is the index, and how far it runs."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import How
from torchmend_codemods.analysis.code.operations import operation
from torchmend_codemods.analysis.code.scopes import definitions
from torchmend_codemods.analysis.layouts.sizes import Sizes


class Counter(NamedTuple):
    loop: ast.For
    # The `range` or `enumerate` that gives the index, unless it is reversed or may be cut short.
    source: ast.Call | None

    def trips(self, sizes: Sizes) -> str | None:
        """How many rounds there are, where the index runs 0, 1, 2 and so on."""
        if self.source is None or self.source.keywords:
            return None
        given = self.source.args
        if operation(self.source).builtin == "enumerate":
            return sizes.length(given[0]) if len(given) == 1 else None
        from_zero = len(given) == 1 or (len(given) == 2 and syntax.integer(given[0]) == 0)
        return sizes.size(given[-1]) if from_zero else None


def counter(index: ast.expr) -> Counter | None:
    """The loop whose integer index the variable `index` is."""
    found = definitions(index) if isinstance(index, ast.Name) else []
    if len(found) != 1 or found[0].how is not How.ITERATED or found[0].region:
        return None
    loop, source, path = syntax.statement_of(found[0].node), found[0].value, found[0].path
    if not isinstance(loop, ast.For) or not syntax.in_block(loop.body, index):
        return None
    is_whole = True
    while isinstance(source, ast.Call) and source.args:
        op = operation(source)
        if (op.builtin == "range" and not path) or (op.builtin == "enumerate" and path == (0,)):
            return Counter(loop, source if is_whole else None)
        if op.builtin == "zip" and path and path[0] is not None and path[0] < len(source.args):
            source, path, is_whole = source.args[path[0]], path[1:], False
        elif op.builtin in ("reversed", "list") or op.name == "tqdm":
            source, is_whole = source.args[0], is_whole and op.builtin != "reversed"
        else:
            break
    return None


def is_integer(node: ast.expr) -> bool:
    """Whether `node` is built from loop indices and whole numbers."""
    if isinstance(node, ast.BinOp) and node.lineno == node.end_lineno:
        sums = isinstance(node.op, (ast.Add, ast.Sub))
        return sums and is_integer(node.left) and is_integer(node.right)
    return syntax.integer(node) is not None or counter(node) is not None
