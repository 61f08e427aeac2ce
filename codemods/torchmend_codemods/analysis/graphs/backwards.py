"""Backward passes: what they differentiate, and whether its making is in sight."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import Operation, operation
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.graphs.history import History, Step
from torchmend_codemods.analysis.graphs.triage import Triage
from torchmend_codemods.analysis.tensors.callers import argument_for
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role

_LEAVES = (Role.PARAMETER, Role.CREATED, Role.BUFFER)


class Backward(NamedTuple):
    """A call that runs a backward pass, itself or further down."""

    call: ast.Call
    roots: list[ast.expr]  # What it differentiates, as the calling function spells it.
    foreign: list[Step]  # What other functions made for it. Without a value: made out of sight.
    frees: bool


class Backwards:
    def __init__(self, inference: Inference, history: History, triage: Triage) -> None:
        self._inference, self._history, self._triage = inference, history, triage
        self._known: dict[Scope, list[Backward]] = {}

    def of(self, scope: Scope) -> list[Backward]:
        if scope not in self._known:
            self._known[scope] = []  # Ends recursion.
            self._known[scope] = list(filter(None, map(self._backward, scope.index.calls)))
        return self._known[scope]

    def _backward(self, call: ast.Call) -> Backward | None:
        if function := self._triage.backward_function(call):
            return self._through(call, function)
        if not (roots := _roots(operation(call))):
            return None
        keeps = (k for k in call.keywords if k.arg in ("retain_graph", "create_graph", None))
        frees = all(syntax.literal(keyword.value) is False for keyword in keeps)
        return Backward(call, roots, list(self._foreign(roots, call)), frees)

    def _through(self, call: ast.Call, function: Scope) -> Backward | None:
        inner = self.of(function)
        steps = (s for each in inner for s, _ in self._history.unfold(each.roots, function))
        given = (
            argument_for(s.node, call)
            for s in steps
            if isinstance(s.node, ast.arg) and scope_of(s.node) is function
        )
        roots = list(dict.fromkeys(filter(None, given)))
        foreign = [s for each in inner for s in each.foreign if not isinstance(s.node, ast.arg)]
        foreign += self._foreign(roots, call, is_whole=False)
        return Backward(call, roots, foreign, all(each.frees for each in inner)) if inner else None

    def _foreign(
        self, roots: list[ast.expr], call: ast.Call, is_whole: bool = True
    ) -> Iterator[Step]:
        scope = scope_of(call)
        steps = dict.fromkeys(step for step, _ in self._history.unfold(roots, scope, afar=True))
        results = [s for s in steps if scope_of(s.node) is not scope and self._history.is_result(s)]
        yield from results
        if not is_whole or results:
            return
        operands = self._history.tracked_operands(roots, scope)
        if not any(o.kind in (Kind.NETWORK, Kind.FUNCTION) or o.role in _LEAVES for o in operands):
            # With no network and no weight in sight, the graph was made somewhere else.
            passed = (
                s for s in steps if isinstance(s.node, ast.arg) and s.node.arg != scope.self_name
            )
            tensors = [
                s for s in passed if self._inference.local(roots[-1]).innermost().may_be_tensor
            ]
            is_state = any(
                isinstance(n.node, ast.Attribute) for n in self._history.inputs(roots, scope)
            )
            yield from tensors[:1] if tensors and not is_state else [Step(call, None, 0)]


def _roots(op: Operation) -> list[ast.expr]:
    if op.name == "backward" and op.is_method and op.subject:
        return [op.subject, *op.rest[:1]]
    is_autograd = op.imported in ("torch.autograd.grad", "torch.autograd.backward")
    return syntax.arguments(op.call)[:1] if is_autograd else []
