"""The values that type annotations and `isinstance` tests promise."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import Scope
from torchmend_codemods.analysis.tensors import library, values
from torchmend_codemods.analysis.tensors.values import Kind, Value, join, sequence
from torchmend_codemods.analysis.vocabulary import words

_SEQUENCES = words("list set sequence iterable iterator generator deque collection")
_MAPPINGS = words("dict mapping ordereddict defaultdict mutablemapping")


def instance_of(
    node: ast.expr, evaluate: Callable[[ast.expr], Value], instantiate: Callable[[Scope], Value]
) -> Value:
    def read(part: ast.expr) -> Value:
        return instance_of(part, evaluate, instantiate)

    if isinstance(node, ast.Constant):
        if node.value in ("torch.Tensor", "Tensor"):
            return values.TENSOR
        if not str(node.value).isidentifier() or node.value in (None, ...):
            return values.NOTHING if node.value in (None, ...) else values.UNKNOWN
    if isinstance(node, ast.BinOp):
        return _union([read(node.left), read(node.right)])
    if isinstance(node, ast.Tuple):
        return _union(list(map(read, node.elts)))
    if isinstance(node, ast.Subscript):
        generic, parts = syntax.last_name(node.value).lower(), syntax.indices(node)
        if not parts:
            return values.UNKNOWN
        if generic in ("optional", "union"):
            return read(node.slice)
        if generic == "tuple":
            uniform = syntax.literal(parts[-1]) is ...
            return sequence(read(parts[0])) if uniform else values.record(*map(read, parts))
        if generic in _MAPPINGS:
            return sequence(read(parts[-1]), "dict")
        return sequence(read(parts[0])) if generic in _SEQUENCES else read(node.value)
    named = evaluate(node)
    if named.kind is Kind.CLASS and named.scope:
        return instantiate(named.scope)
    return library.annotated_external(named.name) if named.kind is Kind.EXTERNAL else values.UNKNOWN


def _union(parts: list[Value]) -> Value:
    # A declared alternative is evidence against a tensor even where it is not understood.
    joined = join(parts)
    hedged = joined.kind is Kind.TENSOR and any(part.kind is Kind.UNKNOWN for part in parts)
    return values.UNKNOWN if hedged else joined
