"""The stretches of one function over which an autograd graph waits for its backward pass."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import How
from torchmend_codemods.analysis.code.operations import operation
from torchmend_codemods.analysis.code.scopes import Scope, definitions, scope_of
from torchmend_codemods.analysis.code.syntax import begin, contains, finish, loops_around
from torchmend_codemods.analysis.graphs.backwards import Backward
from torchmend_codemods.analysis.graphs.history import History, Step
from torchmend_codemods.analysis.graphs.triage import Triage
from torchmend_codemods.analysis.vocabulary import TENSOR_METHODS

_BUCKET = 28  # Positions shifted by this fall into groups of 16 lines.


class Span(NamedTuple):
    """From the step that makes a value to a use on its way to a backward pass, or out of sight."""

    step: Step
    start: int
    use: ast.expr | None  # None where the value is stored and outlives the function.
    backward: ast.Call | None  # None where the value only leaves the function.
    is_foreign: bool = False  # Another function makes the value.


class Timeline:
    def __init__(
        self, scope: Scope, backwards: list[Backward], history: History, triage: Triage
    ) -> None:
        self._scope, self._history, self._triage = scope, history, triage
        self._buckets: dict[int, list[Span]] = defaultdict(list)
        self._freed_by: dict[ast.stmt, list[ast.Call]] = defaultdict(list)
        for backward in backwards:
            for step in self._trace(backward.roots, backward.call):
                self._freed_by[syntax.statement_of(step.node)] += [backward.call] * backward.frees
            for step in backward.foreign:
                start = self._made_at(step, backward.call)
                self._add(Span(step, start, backward.call, backward.call, is_foreign=True))
        exits = scope.returned()
        for op in map(operation, scope.index.calls):
            if not (op.is_torch or op.builtin or op.tensor_name in TENSOR_METHODS):
                exits += syntax.arguments(op.call)
                exits += [op.call.func] if not op.call.args and not op.is_method else []
        for step in history.outliving(scope):
            self._add(Span(step, step.when, None, None))
            exits += [step.value] if step.value else []
        self._trace(exits, None)

    def pending_at(self, node: ast.AST) -> Iterator[Span]:
        """The spans whose graph may be alive while `node` runs."""
        spans = self._buckets.get(begin(node) >> _BUCKET, [])
        loops = loops_around(node) if spans else []
        for span in spans:
            if _covers(span, node, loops) and not self._is_freed(span, node, loops):
                yield span

    def _trace(self, roots: list[ast.expr], backward: ast.Call | None) -> list[Step]:
        steps = []
        for step, use in self._history.unfold(roots, self._scope):
            if step.value and scope_of(step.node) is self._scope:
                self._add(Span(step, step.when, use, backward))
                steps.append(step)
        return steps

    def _made_at(self, step: Step, backward: ast.Call) -> int:
        """When a graph that another function makes comes into being, seen from this one."""
        if isinstance(step.node, ast.arg):
            return 0
        calls = sorted((c for c in self._scope.index.calls if c is not backward), key=begin)
        maker = scope_of(step.node).name if step.value else None
        makers = [call for call in calls if syntax.last_name(call.func) == maker]
        earlier = [call for call in makers if begin(call) < begin(backward)]
        if earlier and not step.accumulates:
            return finish(earlier[-1])
        first = next(iter(makers), None) or next(filter(self._triage.may_run_forward, calls), None)
        if first is None or (begin(first) > begin(backward) and not loops_around(backward)):
            return 0
        rounds = [loop for loop in loops_around(first) if not contains(loop, backward)]
        return begin(rounds[-1]) if rounds else finish(first)

    def _add(self, span: Span) -> None:
        body = syntax.body_of(self._scope.node)
        first, last = max(span.start, begin(body[0])), finish(span.use or body[-1])
        is_direct = span.use and span.start < begin(span.use) and not span.step.accumulates
        for node in filter(None, (span.use, None if span.is_foreign else span.step.node)):
            loops = loops_around(node)
            if loops and not (is_direct and begin(loops[0]) < span.start < finish(loops[0])):
                first, last = min(first, begin(loops[-1])), max(last, finish(loops[-1]))
        for bucket in range(first >> _BUCKET, (last >> _BUCKET) + 1):
            self._buckets[bucket].append(span)

    def _is_freed(self, span: Span, node: ast.AST, loops: list[ast.AST]) -> bool:
        """Whether a backward pass has already used up the graph."""
        made = span.step.node
        for backward in (
            () if span.is_foreign else self._freed_by.get(syntax.statement_of(made), ())
        ):
            if begin(backward) < span.start or span.start <= begin(node) < begin(backward):
                continue
            # In a loop with only one of the two, the site also runs while a graph is pending.
            if any(contains(loop, made) != contains(loop, backward) for loop in loops):
                continue
            block = syntax.straight_block(backward)
            always = syntax.in_block(block, made) or syntax.in_block(block, node)
            if span.backward is None or (span.backward is backward and always):
                return True
        return False


def _covers(span: Span, node: ast.AST, loops: list[ast.AST]) -> bool:
    step, start, use, _, is_foreign = span
    now, end = begin(node), begin(use) if use else syntax.FOREVER
    if start <= now < end:
        reached = is_foreign or syntax.can_follow(step.node, node)
        if reached and (use is None or syntax.can_follow(node, use)):
            return True
    for loop in loops:
        made_in_loop = begin(loop) < start <= finish(loop)
        used_in_loop = use is not None and contains(loop, use)
        if made_in_loop and used_in_loop and end < start and not end <= now < start:
            return True  # Carried into the next round.
        if is_foreign:
            continue
        if use and used_in_loop and not made_in_loop and not _is_replaced(use, loop):
            return True  # Made outside the loop, and used again in its next round.
        if made_in_loop and step.container and not _is_inside(step.container, loop):
            return True
    return False


def _is_replaced(use: ast.expr, loop: ast.AST) -> bool:
    """Whether every round of the loop gives the variable a new value."""
    body = getattr(loop, "body", None)
    return any(
        b.how is How.ASSIGNED and syntax.straight_block(b.node) is body for b in definitions(use)
    )


def _is_inside(node: ast.AST, loop: ast.AST) -> bool:
    return not isinstance(node, ast.Module) and contains(loop, node)
