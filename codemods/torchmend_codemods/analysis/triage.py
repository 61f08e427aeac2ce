"""A look at a function's spelling that spares most callers the full search for live graphs."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis import syntax
from torchmend_codemods.analysis.operations import operation
from torchmend_codemods.analysis.scopes import How, Scope, definitions
from torchmend_codemods.analysis.vocabulary import METADATA, PARAMETER_MEMBERS

_STATIC = (How.IMPORTED, How.DEFINED)


class Triage:
    def __init__(self) -> None:
        self._known: dict[Scope, bool] = {}

    def may_hold_graph(self, scope: Scope, spelling: str) -> bool:
        """False only where the function has no way to compute with the tensor spelled so."""
        name, _, rest = spelling.partition(".")
        if name == scope.self_name:
            name = f"{name}.{rest.partition('.')[0]}"
        return self._runs_networks(scope) or any(map(_feeds_result, scope.loads(name)))

    def _runs_networks(self, scope: Scope) -> bool:
        if scope not in self._known:
            self._known[scope] = False  # Ends recursion among methods.
            attributes = scope.index.attributes
            weights = (use for name in PARAMETER_MEMBERS for use in attributes.get(name, ()))
            self._known[scope] = (
                "backward" in attributes
                or any(map(_feeds_result, weights))
                or any(self._may_be_pass(call, scope) for call in scope.index.calls)
            )
        return self._known[scope]

    def _may_be_pass(self, call: ast.Call, scope: Scope) -> bool:
        callee, name = call.func, syntax.last_name(call.func)
        if name in ("forward", "grad") or "backward" in name:
            return True
        if isinstance(callee, ast.Attribute):
            if not scope.owner or syntax.dotted(callee.value) != scope.self_name:
                return name in ("parameters", "named_parameters", "model", "module", "net")
            found = scope.owner.bindings(name)
        else:
            found = definitions(callee)
        if found and isinstance(function := found[0].node, syntax.FUNCTIONS):
            inner = scope.module.scopes_at([scope.module.source.start(function)])[0]
            has_backward = "backward" in inner.index.attributes
            return has_backward or (not syntax.is_discarded(call) and self._runs_networks(inner))
        is_static = (found and found[0].how in _STATIC) or operation(call).imported
        return not is_static and not syntax.is_discarded(call) and bool(call.args)


def _feeds_result(use: ast.expr) -> bool:
    """Whether the variable, or a part of it, is an operand of something whose value is kept."""
    while isinstance(outer := syntax.parent(use), (ast.Attribute, ast.Subscript)):
        if syntax.last_name(outer) in ("data", "detach") or syntax.last_name(outer) in METADATA:
            return False
        use = outer
    call = syntax.call_taking(use) or syntax.call_of(use)
    return not syntax.is_discarded(call) if call else not isinstance(outer, ast.Compare)
