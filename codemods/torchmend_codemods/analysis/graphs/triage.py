"""Which calls may run a forward or a backward pass, judged mostly by their spelling."""

from __future__ import annotations

import ast
import re

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import operation
from torchmend_codemods.analysis.code.scopes import (
    Module,
    Scope,
    definitions,
    scope_inside,
    scope_of,
)
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.analysis.vocabulary import METADATA, PARAMETER_MEMBERS

_BACKWARD = re.compile(r"\.backward\(")
_MAX_CALL_DEPTH = 2


class Triage:
    def __init__(self, inference: Inference, features: Features) -> None:
        self._inference, self._features = inference, features
        self._may_hold: dict[tuple[Scope, str], bool] = {}
        self._runs_networks: dict[Scope, bool] = {}
        self._backward_names: dict[Module, set[str]] = {}

    def may_hold_graph(self, scope: Scope, spelling: str) -> bool:
        """False only where the function has no way to compute with the tensor spelled so."""
        name, _, rest = spelling.partition(".")
        if name == scope.self_name:
            name = f"{name}.{rest.partition('.')[0]}"
        if (scope, name) not in self._may_hold:
            found = self._has_pass(scope) or any(map(_feeds_result, scope.loads(name)))
            self._may_hold[scope, name] = found
        return self._may_hold[scope, name]

    def backward_function(self, call: ast.Call) -> Scope | None:
        """The project's function that `call` runs, if that may run a backward pass."""
        module = scope_of(call).module
        if module not in self._backward_names:
            modules = self._features.imported_with(module, _BACKWARD)
            names = {scope.name for each in modules for scope in each.scopes_matching(_BACKWARD)}
            wrappers = (s for name in names - {""} for s in module.scopes_with(name))
            self._backward_names[module] = names | {scope.name for scope in wrappers}
        is_named = syntax.last_name(call.func) in self._backward_names[module]
        return self._inference.function(call) if is_named else None

    def may_run_forward(self, call: ast.Call, depth: int = 0) -> bool:
        op = operation(call)
        if op.is_torch or op.builtin or self._inference.glance(call.func).kind is Kind.CLASS:
            return False
        function = self._inference.function(call)
        if function is None or function.name == "forward":
            return function is not None or _calls_variable(call)
        inner = function.index.calls if depth < _MAX_CALL_DEPTH else ()
        return _computes_with_weights(function) or any(
            self.may_run_forward(each, depth + 1) for each in inner
        )

    def _has_pass(self, scope: Scope) -> bool:
        if scope not in self._runs_networks:
            self._runs_networks[scope] = False  # Ends recursion among methods.
            self._runs_networks[scope] = _computes_with_weights(scope) or any(
                self._may_be_pass(call, scope) for call in scope.index.calls
            )
        return self._runs_networks[scope]

    def _may_be_pass(self, call: ast.Call, scope: Scope) -> bool:
        name = syntax.last_name(call.func)
        if name in ("forward", "grad", "backward", "parameters") or self.backward_function(call):
            return True
        if syntax.is_discarded(call):
            return False
        if isinstance(call.func, ast.Name):
            found = definitions(call.func)
        else:
            found = scope.owner.bindings(name) if scope.owner and _is_on_self(call) else []
        if found and isinstance(function := found[0].node, syntax.FUNCTIONS):
            return self._has_pass(scope_inside(function))
        return _calls_variable(call)


def _is_on_self(call: ast.Call) -> bool:
    return syntax.dotted(getattr(call.func, "value", call)) == scope_of(call).self_name != ""


def _calls_variable(call: ast.Call) -> bool:
    """Whether the callee is something that the code holds, such as a network, and gets input."""
    if isinstance(call.func, ast.Attribute):
        is_held = _is_on_self(call) or call.func.attr in ("model", "module", "net")
    else:
        found = definitions(call.func)
        is_held = not (found and found[0].is_static) and not operation(call).imported
    return is_held and bool(syntax.arguments(call))


def _computes_with_weights(scope: Scope) -> bool:
    attributes = scope.index.attributes
    return any(_feeds_result(use) for name in PARAMETER_MEMBERS for use in attributes.get(name, ()))


def _feeds_result(use: ast.expr) -> bool:
    """Whether the variable, or a part of it, is an operand of something whose value is kept."""
    while isinstance(outer := syntax.parent(use), (ast.Attribute, ast.Subscript)):
        if syntax.last_name(outer) in ("data", "detach") or syntax.last_name(outer) in METADATA:
            return False
        use = outer
    call = syntax.call_taking(use) or syntax.call_of(use)
    return not syntax.is_discarded(call) if call else not isinstance(outer, ast.Compare)
