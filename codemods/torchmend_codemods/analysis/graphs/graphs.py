"""Which tensors the graphs of one function hold, and when."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.code.syntax import dotted
from torchmend_codemods.analysis.graphs.backwards import Backwards
from torchmend_codemods.analysis.graphs.gradmode import grad_is_off
from torchmend_codemods.analysis.graphs.history import History, Input, Step
from torchmend_codemods.analysis.graphs.timeline import Span, Timeline
from torchmend_codemods.analysis.graphs.triage import Triage
from torchmend_codemods.analysis.tensors.callers import parameter_for
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role, Value, may_alias

_SAVES_OPERANDS = (ast.Mult, ast.MatMult, ast.Pow)


class Target(NamedTuple):
    """A tensor that is written."""

    value: Value
    key: str = ""  # Its spelling in the function that is being looked at.


class Saved(NamedTuple):
    span: Span
    by: ast.AST  # The operand, or the network, that puts the target in the graph.
    certain: bool


class Graphs:
    def __init__(self, inference: Inference, features: Features) -> None:
        self._inference = inference
        self._history = History(inference)
        self.triage = Triage(inference, features)
        self.tracked_operands = self._history.tracked_operands
        self._backwards = Backwards(inference, self._history, self.triage)
        self._timelines: dict[Scope, Timeline] = {}
        self._clear: dict[tuple[Target, bool], set[Step]] = defaultdict(set)
        self._computes: dict[tuple[Scope, Target, bool], ast.AST | None] = {}

    def timeline(self, scope: Scope) -> Timeline:
        if scope not in self._timelines:
            self._timelines[scope] = Timeline(
                scope, self._backwards.of(scope), self._history, self.triage
            )
        return self._timelines[scope]

    def target(self, node: ast.expr, infer: Callable[[ast.expr], Value] | None = None) -> Target:
        value = (infer or self._inference.value)(node)
        return Target(value.innermost(), dotted(alias_chain(node)[-1]))

    def holding(self, target: Target, node: ast.AST) -> Iterator[Saved]:
        """The graphs of `node`'s own function that are alive at it and may have saved `target`."""
        for span in self.timeline(scope_of(node)).pending_at(node):
            if span.backward is None and scope_of(node).name == "step":
                continue  # What an optimizer computes is not differentiated.
            if span.step.value is None:
                yield Saved(span, span.step.node, False)
            elif by := self._saved_in(span.step, target, span.backward is not None):
                yield Saved(span, by, span.backward is not None and _surely_saved(by, target))

    def computes_with(
        self, function: Scope, target: Target, differentiated: bool = True
    ) -> ast.AST | None:
        """The operand by which `target` may enter a graph that outlives `function`."""
        key = function, target, differentiated
        if key not in self._computes:
            self._computes[key] = None
            steps = (
                Step(value, value, 0) for value in function.returned() if not grad_is_off(value)
            )
            stored = self._history.outliving(function)
            found = (self._saved_in(s, target, differentiated) for s in chain(steps, stored))
            self._computes[key] = next(filter(None, found), None)
        return self._computes[key]

    def builds_on(self, span: Span, node: ast.expr) -> bool:
        """Whether the value of `node` is part of the span's graph."""
        step = span.step
        steps = (
            [s for s, _ in self._history.unfold([step.value], scope_of(node))] if step.value else []
        )
        return any(s.value and syntax.contains(s.value, node) for s in [step, *steps])

    def returns_result_of(self, node: ast.expr) -> bool:
        scope = scope_of(node)
        results = scope.returned()
        steps = (step.value for step, _ in self._history.unfold(results, scope))
        return any(value and syntax.contains(value, node) for value in (*results, *steps))

    def _saved_in(self, first: Step, target: Target, differentiated: bool) -> ast.AST | None:
        clear = self._clear[target, differentiated]
        pending, seen = [first], {first}
        for step in pending:  # Grows as the history unfolds.
            if step in clear or step.value is None:
                continue
            sources = self._history.sources(step)
            if by := self._saved_by(step, sources, target, differentiated):
                return by
            earlier = (
                s
                for n, cut, _ in sources
                if not cut
                for s in self._history.steps(n, differentiated)
            )
            for step in earlier:
                if step not in seen:
                    seen.add(step)
                    pending.append(step)
        clear |= seen
        return None

    def _saved_by(
        self, step: Step, sources: list[Input], target: Target, differentiated: bool
    ) -> ast.AST | None:
        computed = [source for source in sources if source.is_computed_with]
        if all(source.is_cut for source in computed):
            return None
        if not differentiated and (self._is_spent(step) or not self._history.is_result(step)):
            return None
        operands = [
            (s, self._history.operand(s)) for s in computed if not self._is_handed_on(s.node)
        ]
        tracked = [value for source, value in operands if not source.is_cut]
        if not any(_may_need_grad(value, differentiated) for value in tracked):
            return None
        # Many operations save their own result.
        own_result = step.value in target.value.origins or dotted(step.node) == target.key != ""
        if own_result and not step.accumulates:
            return step.node
        trains = differentiated or any(_is_trained(value) for value in tracked)
        for source, value in operands:
            if dotted(source.node) == target.key != "" and (trains or not source.is_cut):
                return source.node
            if value.kind is Kind.FUNCTION and value.scope:
                if self.computes_with(value.scope, Target(target.value), differentiated):
                    return source.node
            elif (
                trains and may_alias(target.value, value) and self._may_compute(source.node, target)
            ):
                return source.node
        return None

    def _is_spent(self, step: Step) -> bool:
        """Whether the value comes from a function that has run its backward pass itself."""
        function = (
            self._inference.function(step.value) if isinstance(step.value, ast.Call) else None
        )
        passes = (
            self._backwards.of(function)
            if function and "backward" in function.index.attributes
            else []
        )
        is_direct = (
            not any(isinstance(o, ast.Lambda) for o in syntax.ancestors(p.call)) for p in passes
        )
        return bool(passes) and all(each.frees for each in passes) and all(is_direct)

    def _may_compute(self, node: ast.expr, target: Target) -> bool:
        """False for a network's method whose body is known to leave the tensor alone."""
        method = self._inference.glance(node)
        if method.kind is not Kind.FUNCTION or method.scope is None:
            return True
        return (
            self.computes_with(method.scope, Target(target.value._replace(origins=frozenset())))
            is not None
        )

    def _is_handed_on(self, node: ast.expr) -> bool:
        """Whether `node` is the argument of a function that is judged by its own body."""
        call = syntax.call_taking(node)
        callee = self._inference.glance(call.func) if call else None
        if not (call and callee and callee.kind is Kind.FUNCTION and callee.scope):
            return False
        parameter = parameter_for(node, call, callee.scope)
        returned = {dotted(alias_chain(result)[-1]) for result in callee.scope.returned()}
        is_network = self._inference.glance(node).kind is Kind.NETWORK
        return parameter is not None and parameter.arg not in returned and not is_network


def _may_need_grad(value: Value, differentiated: bool) -> bool:
    value = value.innermost()
    if value.may_be_tensor:
        return differentiated or value.role is not Role.GRADIENT
    return value.kind in (Kind.NETWORK, Kind.FUNCTION, Kind.OBJECT)


def _is_trained(value: Value) -> bool:
    return value.kind is Kind.NETWORK or value.role in (Role.PARAMETER, Role.INPUT)


def _surely_saved(operand: ast.AST, target: Target) -> bool:
    outer = syntax.parent(operand)
    if not isinstance(outer, ast.BinOp) or not isinstance(outer.op, _SAVES_OPERANDS):
        return False
    squared = isinstance(outer.op, ast.Pow) or dotted(outer.left) == dotted(outer.right)
    return dotted(operand) == target.key and squared
