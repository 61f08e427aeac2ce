"""The stretches of one function over which an autograd graph waits for its backward pass."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import syntax
from torchmend_codemods.analysis.history import History, Step
from torchmend_codemods.analysis.operations import Operation, operation
from torchmend_codemods.analysis.scopes import Scope, scope_of
from torchmend_codemods.analysis.syntax import begin, contains, finish
from torchmend_codemods.analysis.vocabulary import TENSOR_METHODS

_END = 1 << 62
_BUCKET = 28  # Positions shifted by this fall into groups of 16 lines.


class Span(NamedTuple):
    """From the step that makes a value to a use on its way to a backward pass, or out of sight."""

    step: Step
    start: int
    use: ast.expr | None  # None where the value is stored and outlives the function.
    backward: ast.Call | None  # None where the value only leaves the function.


def backward_roots(op: Operation) -> list[ast.expr]:
    """What a call differentiates."""
    if op.name == "backward" and op.is_method and op.subject:
        return [op.subject, *op.rest[:1]]
    is_autograd = op.imported in ("torch.autograd.grad", "torch.autograd.backward")
    return syntax.arguments(op.call)[:1] if is_autograd else []


def _frees_graph(backward: ast.Call) -> bool:
    keeps = (k for k in backward.keywords if k.arg in ("retain_graph", "create_graph", None))
    return all(syntax.literal(keyword.value) is False for keyword in keeps)


class Timeline:
    def __init__(self, scope: Scope, history: History) -> None:
        self._scope, self._history = scope, history
        self._buckets: dict[int, list[Span]] = defaultdict(list)
        self._freed_by: dict[ast.stmt, list[ast.Call]] = defaultdict(list)
        exits: list[ast.expr] = [r.value for r in scope.index.results if r.value]
        for op in map(operation, scope.index.calls):
            if roots := backward_roots(op):
                self._trace(roots, op.call)
            elif not (op.is_torch or op.builtin or op.tensor_name in TENSOR_METHODS):
                exits += syntax.arguments(op.call)
                self._enter(op.call)
        stored = list(history.stored_on_objects(scope))
        for step in stored:
            self._add(Span(step, step.when, None, None))
        exits += [step.value for step in stored if step.value]
        self._trace(exits, None)

    def pending_at(self, node: ast.AST) -> Iterator[Span]:
        """The spans whose graph may be alive while `node` runs."""
        spans = self._buckets.get(begin(node) >> _BUCKET, [])
        loops = syntax.loops_around(node) if spans else []
        for span in spans:
            if self._covers(span, node, loops) and not self._is_freed(span, node):
                yield span

    def _trace(self, roots: list[ast.expr], backward: ast.Call | None) -> None:
        for step, use in self._history.unfold(roots, self._scope):
            is_local = scope_of(step.node) is self._scope
            if is_local or (backward and self._history.is_result(step)):
                self._add(Span(step, self._stored_at(step, use), use, backward))
            if is_local and backward and _frees_graph(backward):
                self._freed_by[syntax.statement_of(step.node)].append(backward)

    def _enter(self, call: ast.Call) -> None:
        """Take over the graphs that a called function differentiates without making them."""
        for step in self._history.differentiated_by(call):
            self._add(Span(step, self._stored_at(step, call), call, call))

    def _stored_at(self, step: Step, use: ast.expr) -> int:
        """When a value that another function stores comes into being, seen from this one."""
        maker = scope_of(step.node)
        if maker is self._scope:
            return step.when
        calls = [
            finish(call)
            for call in self._scope.index.calls
            if syntax.last_name(call.func) == maker.name and begin(call) < begin(use)
        ]
        return max(calls, default=0)

    def _add(self, span: Span) -> None:
        body = syntax.body_of(self._scope.node)
        first, last = max(span.start, begin(body[0])), finish(span.use or body[-1])
        for node in (span.use, span.step.node):
            loops = syntax.loops_around(node) if node and scope_of(node) is self._scope else []
            ordinary = span.use and span.start < begin(span.use) and not span.step.accumulates
            if loops and not (ordinary and begin(loops[0]) < span.start < finish(loops[0])):
                first, last = min(first, begin(loops[-1])), max(last, finish(loops[-1]))
        for bucket in range(first >> _BUCKET, (last >> _BUCKET) + 1):
            self._buckets[bucket].append(span)

    def _covers(self, span: Span, node: ast.AST, loops: list[ast.AST]) -> bool:
        step, start, use, _ = span
        now, end = begin(node), begin(use) if use else _END
        made_here = scope_of(step.node) is self._scope
        if start <= now < end:
            reached = not made_here or syntax.can_follow(step.node, node)
            if reached and (use is None or syntax.can_follow(node, use)):
                return True
        for loop in loops:
            made_in_loop = begin(loop) < start <= finish(loop)
            used_in_loop = use is not None and contains(loop, use)
            if used_in_loop and not made_in_loop and start <= now:
                return True  # Made before the loop, and used again in its next round.
            if made_in_loop and used_in_loop and end < start and not end <= now < start:
                return True  # Carried into the next round.
            if made_in_loop and step.accumulates and not contains(loop, step.container or loop):
                return True
        return False

    def _is_freed(self, span: Span, node: ast.AST) -> bool:
        """Whether a backward pass has already used up the graph."""
        if scope_of(span.step.node) is not self._scope:
            return False
        for backward in self._freed_by.get(syntax.statement_of(span.step.node), ()):
            if begin(backward) < span.start or span.start <= begin(node) < begin(backward):
                continue
            block = syntax.straight_block(backward)
            always = syntax.in_block(block, span.step.node) or syntax.in_block(block, node)
            if span.backward is None or (span.backward is backward and always):
                return True
        return False
