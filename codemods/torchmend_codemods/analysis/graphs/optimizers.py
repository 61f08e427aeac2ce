"""Optimizer steps that can run under `no_grad` as a whole."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain, detaches, operation
from torchmend_codemods.analysis.code.scopes import Scope, only_value
from torchmend_codemods.analysis.graphs.gradmode import GradMode, switch
from torchmend_codemods.analysis.graphs.graphs import Graphs
from torchmend_codemods.analysis.graphs.passes import Passes
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Role


class Optimizers:
    def __init__(
        self, inference: Inference, passes: Passes, graphs: Graphs, grad_mode: GradMode
    ) -> None:
        self._inference, self._passes = inference, passes
        self._graphs, self._grad_mode = graphs, grad_mode

    def closure_calls(self, scope: Scope) -> list[ast.stmt] | None:
        """The statements that call the closure, if the rest of this `step` needs no autograd."""
        if not self._passes.is_optimizer_step(scope) or not isinstance(scope.node, ast.FunctionDef):
            return None
        index = scope.index
        if (
            scope.decorators
            or index.definitions
            or any(type(r) is not ast.Return for r in index.results)
        ):
            return None
        closure = scope.parameters[1].arg if len(scope.parameters) > 1 else ""
        statements: list[ast.stmt] = []
        for use in scope.loads(closure) if closure else ():
            call, statement = syntax.call_of(use), syntax.statement_of(use)
            if call and isinstance(statement, (ast.Assign, ast.Expr)):
                statements.append(statement)
                if "data" in map(syntax.last_name, ast.walk(statement)):
                    return None
            elif not isinstance(syntax.parent(use), (ast.Compare, ast.If, ast.IfExp)):
                return None
        for op in map(operation, index.calls):
            if syntax.dotted(op.call.func) == closure:
                continue
            if not self._grad_mode.call_is_plain(op) or switch(op.call) is not None:
                return None
        return None if self._builds_graph(scope, statements) else statements

    def _builds_graph(self, scope: Scope, closure_calls: list[ast.stmt]) -> bool:
        """Whether something that the step keeps or returns is computed from a tracked tensor."""
        index = scope.index
        kept = scope.returned()
        stores = [*index.item_stores, *(n for ns in index.attributes.values() for n in ns)]
        for store in stores:
            value = getattr(syntax.statement_of(store), "value", None)
            if value and not syntax.is_load(store) and not any(map(detaches, alias_chain(store))):
                kept.append(value)
        for op in map(operation, index.calls):
            if op.subject and (op.writes_subject or op.name == "append"):
                if not any(map(detaches, alias_chain(only_value(op.subject) or op.subject))):
                    kept.append(op.call)
        tracked = (value.role for value in self._graphs.tracked_operands(kept, scope))
        losses = (target for call in closure_calls for target in getattr(call, "targets", ()))
        uses = (use for loss in losses for use in scope.loads(syntax.dotted(loss)))
        return Role.PARAMETER in tracked or any(
            not isinstance(syntax.parent(use), (ast.Return, ast.Compare)) for use in uses
        )
