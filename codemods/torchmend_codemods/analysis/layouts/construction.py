"""Tensors and layers that a function has only just built."""

from __future__ import annotations

import ast
from bisect import bisect_left
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.operations import alias_chain, operation
from torchmend_codemods.analysis.code.scopes import definitions, scope_of
from torchmend_codemods.analysis.code.syntax import begin, dotted
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind

_MAX_USES = 200


class Construction(NamedTuple):
    call: ast.expr  # What builds the tensor, or the layer that it belongs to.
    path: str  # From there to the tensor, such as ".weight".


def just_built(node: ast.expr, inference: Inference) -> Construction | None:
    """How the tensor `node` was made, if nothing else can have seen it since."""
    owner, path = node, ""
    while not (found := definitions(owner)) and isinstance(owner, ast.Attribute):
        path, owner = f".{owner.attr}{path}", owner.value
    if len(found) != 1 or scope_of(found[0].node) is not scope_of(node):
        return None
    binding, built = found[0], found[0].plain_value
    if built is None or not binding.dominates(node) or not _stays_private(binding, node):
        return None
    value = inference.value(built)
    wraps_others = any(not syntax.contains(built, origin) for origin in value.origins)
    if value.origins.isdisjoint(alias_chain(built)) or (
        value.kind is Kind.NETWORK and wraps_others
    ):
        return None
    return Construction(built, path) if value.kind in (Kind.TENSOR, Kind.NETWORK) else None


def _stays_private(binding: Binding, node: ast.expr) -> bool:
    loops = [loop for loop in syntax.loops_around(node) if begin(loop) > binding.when]
    until = syntax.finish(loops[-1]) if loops else begin(syntax.statement_of(node))
    scope, key = scope_of(node), dotted(binding.node)
    if binding.is_chained:
        return False
    earlier: list[ast.expr] = []
    for uses in (scope.readers(binding), scope.loads(key.partition(".")[0]) if "." in key else []):
        first, last = (bisect_left(uses, at, key=begin) for at in (binding.when, until))
        earlier += uses[first : min(last, first + _MAX_USES + 1)]
    return len(earlier) <= _MAX_USES and all(map(_keeps_private, earlier))


def _keeps_private(use: ast.expr) -> bool:
    """Whether a use only fills in or measures a tensor."""
    top: ast.expr = use
    while isinstance(outer := syntax.parent(top), (ast.Attribute, ast.Subscript)):
        if getattr(outer, "attr", "") == "data" or outer.value is not top:
            return True
        top = outer
    name = syntax.last_name(top)
    if syntax.call_of(top):
        known = name in vocab.METADATA or name in vocab.VALUE_WRITES or name == "detach"
        return known or name in ("register_buffer", "set_")
    if call := syntax.call_taking(top):
        op = operation(call)
        # Another attribute of the same object, such as a size, gives nothing away.
        sibling = isinstance(use, ast.Name) and use.id == scope_of(use).self_name and top is not use
        return op.is_initialiser or op.measures(top) or sibling or name in vocab.METADATA
    if isinstance(syntax.parent(top), ast.Compare) or not syntax.is_load(top):
        return True
    return name in vocab.METADATA or (top is not use and dotted(use) == scope_of(use).self_name)
