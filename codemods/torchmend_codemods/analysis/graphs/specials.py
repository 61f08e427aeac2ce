"""Tensors and contexts in which `.data` is not what it usually is."""

from __future__ import annotations

import ast
import re

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.imports import spelled_import
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.wording import cite, quote
from torchmend_codemods.analysis.graphs.passes import Passes, Transform
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Role, Value
from torchmend_codemods.analysis.vocabulary import is_torch
from torchmend_codemods.causes import Cause, Obstacle

_MAY_BE_LAZY = re.compile("Lazy|Uninitialized")
_INTERCEPTS = ("__torch_function__", "__torch_dispatch__", "detach", "data")


class Specials:
    def __init__(self, inference: Inference, features: Features, passes: Passes) -> None:
        self._inference, self._features, self._passes = inference, features, passes

    def obstacle(self, tensor: ast.expr) -> Obstacle | None:
        """Why not even `detach()` may stand in for `tensor.data`."""
        value, scope = self._value(tensor), scope_of(tensor)
        is_plain = value.role in (Role.CREATED, Role.GRADIENT) or value.scope
        may_intercept = not is_plain and self._features.in_file(
            scope, Feature.INTERCEPTING_SUBCLASS
        )
        if may_intercept or any(self.overrides(tensor, name) for name in _INTERCEPTS):
            detail = f"the class of {quote(tensor)} may tell `.data` from `detach()`"
            return Obstacle(Cause.SPECIAL_TENSOR, detail)
        if value.role in (Role.PARAMETER, Role.BUFFER, Role.ANY) and self._may_be_lazy(tensor):
            detail = f"{quote(tensor)} may be an uninitialized parameter, which allows only `.data`"
            return Obstacle(Cause.SPECIAL_TENSOR, detail)
        if _documents_itself(tensor):
            return Obstacle(Cause.NO_EQUIVALENT, "the f-string prints its own source", fatal=True)
        for transform in (Transform.TRACE, Transform.NESTED_GRAD):
            if use := self._passes.transformed_at(scope, transform):
                return Obstacle(Cause.TRANSFORMED, f"{cite(use)} treats `.data` specially")
        return None

    def overrides(self, tensor: ast.expr, name: str) -> bool:
        """Whether `tensor` is of a project's subclass that defines the member `name`."""
        cls = self._value(tensor).scope
        return cls is not None and self._inference.classes.lineage(cls).defines(name)

    def may_be_sparse(self, tensor: ast.expr) -> bool:
        value, scope = self._value(tensor), scope_of(tensor)
        if value.member or _is_dense(value):
            return False
        if value.role is Role.GRADIENT:
            return self._features.nearby(scope, Feature.SPARSE_GRADIENTS)
        return self._features.in_file(scope, Feature.SPARSE)

    def may_be_inference(self, tensor: ast.expr) -> bool:
        scope = scope_of(tensor)
        if self._value(tensor).role in (Role.PARAMETER, Role.GRADIENT):
            return self._features.in_file(scope, Feature.INFERENCE)
        return self._features.nearby(scope, Feature.INFERENCE)

    def needs_detach(self, tensor: ast.expr) -> bool:
        """Whether a write under no_grad may differ from one through `.data`."""
        is_forward_mode = self._features.in_file(scope_of(tensor), Feature.FORWARD_MODE)
        return (
            self.may_be_sparse(tensor)
            or self.may_be_inference(tensor)
            or is_forward_mode
            or self.compiled_at(tensor) is not None
        )

    def compiled_at(self, node: ast.expr) -> ast.expr | None:
        return self._passes.transformed_at(scope_of(node), Transform.COMPILE)

    def _may_be_lazy(self, tensor: ast.expr) -> bool:
        value, scope = self._value(tensor), scope_of(tensor)
        if value.role is Role.ANY:
            return self._features.in_file(scope, Feature.LAZY)
        built = [spelled_import(getattr(origin, "func", origin)) for origin in value.origins]
        if built and all(map(is_torch, built)) and not _MAY_BE_LAZY.search(" ".join(built)):
            return False
        return self._features.nearby(scope, Feature.LAZY)

    def _value(self, tensor: ast.expr) -> Value:
        return self._inference.value(tensor).innermost()


def _documents_itself(node: ast.expr) -> bool:
    source = scope_of(node).module.source
    fields = (o.value for o in syntax.ancestors(node) if isinstance(o, ast.FormattedValue))
    return any(
        source.text[(end := source.end(field)) : end + 9].lstrip(" )")[:1] == "="
        for field in fields
    )


def _is_dense(value: Value) -> bool:
    made_here = value.role is Role.CREATED and value.origins
    return bool(made_here) and not any("_like" in ast.unparse(o) for o in value.origins)
