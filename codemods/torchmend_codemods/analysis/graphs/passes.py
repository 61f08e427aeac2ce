"""Code that PyTorch runs on its own: forward passes, hooks, and traced or compiled functions."""

from __future__ import annotations

import ast
import re
from enum import Enum

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.imports import spelled_import
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import (
    Module,
    Scope,
    only_value,
    scope_inside,
    scope_of,
)
from torchmend_codemods.analysis.tensors import conventions
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Value

_TAKES_HOOK = re.compile(r"register_\w*hook|saved_tensors_hooks|checkpoint$")
_MAX_REACH = 300


class Transform(Enum):
    """The text to search for, and the functions that apply the transform."""

    TRACE = (
        (r"jit(?:\.| import [^\n]*)trace", r"onnx\.export"),
        ("torch.jit.trace", "torch.jit.trace_module", "torch.onnx.export"),
    )
    COMPILE = ((r"torch\.compile\b",), ("torch.compile",))
    NESTED_GRAD = (
        (r"torch\.func\b", r"torch import [^\n]*func\b"),
        tuple(f"torch.func.{name}" for name in ("grad", "jacrev", "jacfwd", "hessian")),
    )

    def __init__(self, patterns: tuple[str, ...], functions: tuple[str, ...]) -> None:
        self.patterns, self.functions = patterns, functions


def registers_hook(node: ast.expr) -> bool:
    """Whether the function or lambda `node` is handed to PyTorch as a hook."""
    call = syntax.call_taking(node)
    if call and syntax.last_name(call.func) == "partial":
        call = syntax.call_taking(call)
    return call is not None and _TAKES_HOOK.match(syntax.last_name(call.func)) is not None


class Passes:
    def __init__(self, project: Project, features: Features, inference: Inference) -> None:
        self._project, self._features, self._inference = project, features, inference
        self._reached: dict[tuple[str, Transform], dict[Scope, ast.expr]] = {}

    def is_forward(self, scope: Scope) -> bool:
        if scope.owner is None or scope.name not in ("forward", "__call__"):
            return False
        return scope.name == "forward" or self._lineage_kind(scope.owner) is Kind.NETWORK

    def is_autograd_function(self, scope: Scope) -> bool:
        if scope.owner is None or scope.name not in ("forward", "backward", "setup_context"):
            return False
        lineage = self._inference.classes.lineage(scope.owner)
        return lineage.derives_from("Function", "InplaceFunction")

    def is_in_hook(self, node: ast.AST) -> bool:
        """Judged where the code stands; `liveness` also finds hooks that are registered afar."""
        lambdas = (outer for outer in syntax.ancestors(node) if isinstance(outer, ast.Lambda))
        return conventions.is_hook(scope_of(node).name) or any(map(registers_hook, lambdas))

    def is_optimizer_step(self, scope: Scope) -> bool:
        if scope.name != "step" or scope.owner is None:
            return False
        bases = self._inference.classes.lineage(scope.owner).external
        return any(base.startswith("torch.optim.") and "lr_scheduler" not in base for base in bases)

    def _lineage_kind(self, cls: Scope) -> Kind:
        return self._inference.classes.lineage(cls).kind

    def transformed_at(self, scope: Scope, transform: Transform) -> ast.expr | None:
        """The use of `transform` that runs `scope`."""
        for path in self._features.files_with(scope, transform.patterns):
            if (path, transform) not in self._reached:
                self._reached[path, transform] = {}
                if module := self._project.module(path):
                    self._collect(module, transform, self._reached[path, transform])
            for outer in scope.chain():
                if use := self._reached[path, transform].get(outer):
                    return use
        return None

    def _collect(self, module: Module, transform: Transform, found: dict[Scope, ast.expr]) -> None:
        functions = transform.functions
        for name in {function.rpartition(".")[2]: None for function in functions}:
            for scope in module.scopes_with(name):
                for node in (*scope.loads(name), *scope.index.attributes.get(name, ())):
                    if spelled_import(node) in functions:
                        self._reach(self._entries(node, transform), node, found)

    def _entries(self, use: ast.expr, transform: Transform) -> list[Scope]:
        call = syntax.call_of(use)
        decorated = syntax.parent(call or use)
        if isinstance(decorated, syntax.DEFINITIONS):
            return [scope_inside(decorated)]
        if call is None or not call.args:
            return []
        given = call.args[0]
        if transform is Transform.NESTED_GRAD and syntax.last_name(use) != "hessian":
            # One level treats `.data` and `detach()` alike.
            given = only_value(given) or given
            nested = (
                isinstance(given, ast.Call) and spelled_import(given.func) in transform.functions
            )
            if not nested or not isinstance(given, ast.Call) or not given.args:
                return []
            given = given.args[0]
        if isinstance(given, ast.Lambda):
            return [scope_of(given)]
        return self._bodies(self._inference.value(given))

    def _bodies(self, callee: Value) -> list[Scope]:
        inner = [body for item in callee.items for body in self._bodies(item)]
        if callee.scope is None or callee.kind not in (Kind.FUNCTION, Kind.NETWORK):
            return inner
        if callee.kind is Kind.FUNCTION:
            return [callee.scope]
        found = self._inference.classes.fields(callee.scope, "forward")
        nodes = (binding.node for binding in found if isinstance(binding.node, syntax.FUNCTIONS))
        return [scope_inside(node) for node in nodes]

    def _reach(self, pending: list[Scope], use: ast.expr, found: dict[Scope, ast.expr]) -> None:
        for scope in pending:  # Grows as calls are followed.
            if scope not in found and scope.outer and len(found) < _MAX_REACH:
                found[scope] = use
                for call in scope.index.calls:
                    pending += self._bodies(self._inference.glance(call.func))
