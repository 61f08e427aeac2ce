"""What an assignment to `.data` is for."""

from __future__ import annotations

import ast
from enum import Enum

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import (
    alias_chain,
    aliased_by,
    detaches,
    operation,
    step_name,
    undetached,
)
from torchmend_codemods.analysis.code.scopes import definitions, only_value, scope_of
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.layouts import Layouts
from torchmend_codemods.analysis.tensors.containers import additions
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import OWNED_BY_NETWORK, Kind, Role
from torchmend_codemods.analysis.vocabulary import words

_MAX_HOPS = 8
_KEEPS_SHAPE = (
    vocab.UNARY | vocab.BROADCASTING | vocab.SHAPE_KEEPING | vocab.CONVERSIONS | vocab.DETACHING
) | words("clone deepcopy contiguous where Parameter from_numpy")
_CHANGES_SHAPE = words("cat stack pad index_select repeat repeat_interleave tile mean sum")
_VIEWS = vocab.VIEWS | vocab.SPLITS | words("reshape reshape_as flatten _unflatten_dense_tensors")


class Intent(Enum):
    UPDATE = "value update"
    SHARE = "share or re-point"
    RESIZE = "resize"
    FREE = "free"
    RESTORE = "swap or restore"
    CAST = "cast or move"


class Intents:
    def __init__(self, inference: Inference, layouts: Layouts) -> None:
        self._inference, self._layouts = inference, layouts

    def of(self, tensor: ast.expr, value: ast.expr) -> Intent:
        old, new = self._layouts.of(tensor), self._layouts.of(value)
        if self._converts(tensor, value) or old.has_other_dtype(new):
            return Intent.CAST
        if "0" in new.shape or self._is_stub(value, old):
            return Intent.FREE
        is_new = not isinstance(alias_chain(value)[-1], ast.Name) or not any(
            map(self._is_view, alias_chain(value))
        )
        if not old.unproven(new, ("shape",)) and new.fresh and is_new:
            return Intent.UPDATE
        return Intent.RESIZE if old.has_other_shape(new) else self._by_source(tensor, value, 0)

    def _converts(self, tensor: ast.expr, value: ast.expr) -> bool:
        """Whether `value` is `tensor` itself, cast or moved."""
        old, new = self._layouts.of(tensor), self._layouts.of(value)
        is_converted = False
        for _ in range(2 * _MAX_HOPS):
            if _same(value, tensor):
                return is_converted and bool(old.unproven(new, ("dtype", "device", "strides")))
            below = aliased_by(value) or only_value(value)
            if isinstance(value, ast.Call):
                op = operation(value)
                is_converted |= op.name in vocab.CONVERSIONS
                below = op.subject if op.name == "clone" else below
            if below is None:
                break
            value = below
        return False

    def _is_stub(self, value: ast.expr, old: shapes.Layout) -> bool:
        bottom = alias_chain(value)[-1]
        shape = self._layouts.of(bottom).shape
        return (
            step_name(bottom) in ("empty", "new_empty")
            and shape in ((), ("1",))
            and shape != old.shape
        )

    def _by_source(self, tensor: ast.expr, value: ast.expr, hops: int) -> Intent:
        if isinstance(value, ast.IfExp):
            found = [self._by_source(tensor, arm, hops) for arm in (value.body, value.orelse)]
            return next((intent for intent in found if intent is not Intent.UPDATE), found[0])
        if self._is_view(value):
            chain = alias_chain(value)
            is_new = self._layouts.of(chain[-1]).fresh and not isinstance(chain[-1], ast.Name)
            is_own = any(_same(node, tensor) for node in chain)
            return Intent.RESIZE if is_new or is_own else Intent.SHARE
        if detaches(value) and (source := aliased_by(value)):
            found_below = self._by_source(tensor, source, hops)
            is_variable = isinstance(source, (ast.Name, ast.Attribute, ast.Subscript))
            return Intent.SHARE if is_variable and found_below is Intent.UPDATE else found_below
        if isinstance(value, ast.Call):
            return self._by_call(tensor, value, hops)
        if isinstance(value, (ast.BinOp, ast.UnaryOp)):
            return Intent.UPDATE
        return self._by_variable(tensor, value, hops)

    def _by_call(self, tensor: ast.expr, call: ast.Call, hops: int) -> Intent:
        op = operation(call)
        if op.name in _CHANGES_SHAPE or (op.name in vocab.NEW_METHODS and op.rest):
            return Intent.RESIZE
        if op.name in _KEEPS_SHAPE and op.subject:
            inner = self._by_source(tensor, op.subject, hops)
            if op.name in vocab.ALIASING and op.name not in ("contiguous", "from_numpy"):
                return inner
            viewed = any(map(self._is_view, alias_chain(self._layouts.sizes.resolve(op.subject))))
            return Intent.RESIZE if inner is Intent.RESIZE or viewed else Intent.UPDATE
        if op.is_torch or op.tensor_name in vocab.TENSOR_METHODS:
            return Intent.UPDATE
        # Unseen code may return anything, and only `set_` takes anything.
        return Intent.SHARE

    def _by_variable(self, tensor: ast.expr, value: ast.expr, hops: int) -> Intent:
        variable = value
        while isinstance(variable, ast.Subscript):
            variable = variable.value
        sources = list(self._sources(variable)) if hops < _MAX_HOPS else []
        if any(detaches(source) and self._is_owned_by_module(source) for source in sources):
            return Intent.RESTORE
        held = self._inference.value(value).innermost()
        if held.is_view or held.role in (Role.PARAMETER, Role.GRADIENT):
            return Intent.SHARE
        if variable is value and sources:
            found = (self._by_source(tensor, source, hops + 1) for source in sources)
            return next((intent for intent in found if intent is not Intent.UPDATE), Intent.UPDATE)
        if any(self._is_view(undetached(source)) for source in sources):
            return Intent.SHARE
        is_lookup = isinstance(value, ast.Subscript) and self._is_keyed_by_name(value)
        is_made = held.kind is Kind.TENSOR and held.origins and isinstance(value, ast.Name)
        return Intent.UPDATE if is_lookup or is_made else Intent.SHARE

    def _is_keyed_by_name(self, item: ast.Subscript) -> bool:
        """Whether `item` looks a tensor up as in a checkpoint."""
        key = self._inference.value(item.slice).kind is Kind.OTHER
        named = syntax.last_name(item.slice) in ("name", "key", "k", "n")
        return (key or named) and not isinstance(item.value, ast.Attribute)

    def _sources(self, variable: ast.expr) -> list[ast.expr]:
        """What the variable, or its items, are set from."""
        found = definitions(variable)
        if not found and isinstance(variable, ast.Attribute):
            owner = self._inference.value(variable.value).scope
            if owner and owner.is_class:
                found = self._inference.classes.fields(owner, variable.attr)
        sources = []
        for binding in found:
            if value := binding.plain_value:
                is_mapping = isinstance(value, ast.DictComp)
                sources.append(getattr(value, "value" if is_mapping else "elt", value))
            is_container = self._inference.bound(binding).kind is Kind.CONTAINER
            sources += [added.value for added in additions(binding)] if is_container else []
        return [source for source in sources if syntax.literal(source) is not None]

    def _is_owned_by_module(self, node: ast.expr) -> bool:
        value = self._inference.value(node)
        return value.role in OWNED_BY_NETWORK and not value.is_view

    def _is_view(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Subscript):
            sliced = any(isinstance(part, ast.Slice) for part in syntax.indices(node))
            return sliced or self._inference.value(node.value).kind is Kind.TENSOR
        return step_name(node) in _VIEWS and not isinstance(node, ast.Name)


def _same(a: ast.expr, b: ast.expr) -> bool:
    if type(a) is not type(b) or scope_of(a) is not scope_of(b):
        return False
    return syntax.dotted(a) == syntax.dotted(b) and (
        bool(syntax.dotted(a)) or ast.dump(a) == ast.dump(b)
    )
