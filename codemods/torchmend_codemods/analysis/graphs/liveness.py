"""Whether autograd would object to a write, judged from the site up through its callers."""

from __future__ import annotations

import ast
import re
from itertools import islice
from typing import NamedTuple

from torchmend_codemods.analysis.aliases.uses import Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import How
from torchmend_codemods.analysis.code.operations import alias_chain, operation
from torchmend_codemods.analysis.code.scopes import Module, Scope, definitions, scope_of
from torchmend_codemods.analysis.code.wording import cite, where
from torchmend_codemods.analysis.graphs.graphs import Graphs, Saved, Target
from torchmend_codemods.analysis.graphs.invocations import Invocations
from torchmend_codemods.analysis.graphs.passes import Passes
from torchmend_codemods.analysis.tensors.callers import Reference
from torchmend_codemods.analysis.tensors.classes import class_of_self
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role
from torchmend_codemods.causes import Cause, Obstacle

_MAX_CALL_DEPTH, _MAX_CALLER_FILES, _MAX_ANCHOR_STEPS = 6, 40, 20
_FILES_AFAR = 6
_REACHED = "this code is reached from"
_FREES = re.compile(
    r"\.(?:data *= *torch\.(?:empty|zeros|Tensor)\((?:0[,)]|\))"
    r"|resize_\(0\)(?<=storage\(\)\.resize_\(0\)))"
)


class Verdict(NamedTuple):
    obstacle: Obstacle | None = None
    in_forward: bool = False  # Compiled, `no_grad` around a write gives a wrong gradient there.


class Liveness:
    def __init__(
        self, inference: Inference, features: Features, graphs: Graphs, passes: Passes, uses: Uses
    ) -> None:
        self._inference, self._features = inference, features
        self._graphs, self._passes = graphs, passes
        self._by_callers: dict[tuple[Scope, Target, ast.AST | None, int], Verdict] = {}
        self._invocations = Invocations(inference, uses)
        self._freeing: dict[Module, dict[Scope, Scope]] = {}

    def of_write(self, node: ast.expr, tensor: ast.expr) -> Verdict:
        """Judge a write at `node` to `tensor`, which may stand in another function."""
        scope, target = scope_of(node), self._graphs.target(tensor)
        if target.value.role is Role.GRADIENT:
            if not self._features.nearby(scope, Feature.HIGHER_ORDER):
                return Verdict(in_forward=self._passes.is_forward(scope))
        if scope_of(tensor) is not scope:
            target, tensor = self._carried(target, node), node
        verdict = self._at(node, target, self._anchor(tensor), 0)
        if verdict.obstacle is None and target.value.role is Role.PARAMETER:
            return verdict._replace(obstacle=self._gathering(scope))
        return verdict

    def _carried(self, target: Target, alias: ast.expr) -> Target:
        return Target(target.value, self._graphs.target(alias).key)

    def _at(self, node: ast.AST, target: Target, anchor: ast.AST | None, depth: int) -> Verdict:
        scope = scope_of(node)
        in_forward = self._passes.is_forward(scope)
        spelling = target.key or getattr(anchor, "arg", "")
        is_plain = depth or (target.key and target.value.role is not Role.COMPUTED)
        if not is_plain or self._graphs.triage.may_hold_graph(scope, spelling):
            if saved := next(self._graphs.holding(target, node), None):
                return Verdict(_pending(saved), in_forward)
        is_self = isinstance(anchor, ast.arg) and anchor.arg == scope.self_name
        if isinstance(anchor, ast.expr) or (is_self and scope.name == "__init__"):
            return Verdict(None, in_forward)
        if target.value.role is not Role.GRADIENT:
            if self._passes.is_in_hook(node) or self._passes.is_autograd_function(scope):
                place = f"`{scope.name}` at {where(node)}" if scope.name else where(node)
                return Verdict(
                    Obstacle(Cause.IN_PASS, f"autograd runs {place} during a pass"), True
                )
            if in_forward:
                return Verdict(self._in_forward(scope, target), True)
        # A constructor that merely passes on what it was given runs before training does.
        is_setup = scope.name == "__init__" and depth > 0
        if not scope.is_function or is_setup or depth >= _MAX_CALL_DEPTH:
            return Verdict()
        key = scope, Target(target.value), anchor, depth
        if key not in self._by_callers:
            self._by_callers[key] = Verdict()
            self._by_callers[key] = self._through_callers(scope, target, anchor, depth)
        return self._by_callers[key]

    def _through_callers(
        self, function: Scope, target: Target, anchor: ast.AST | None, depth: int
    ) -> Verdict:
        in_forward = False
        for call in self._invocations.of(function, _FILES_AFAR if depth else _MAX_CALLER_FILES):
            if call.is_hook and target.value.role is not Role.GRADIENT:
                detail = f"`{function.name}` is registered as a hook at {where(call.at)}"
                return Verdict(Obstacle(Cause.IN_PASS, detail), True)
            given = call.given(anchor) if isinstance(anchor, ast.arg) else None
            verdict = self._at(
                call.at,
                self._as_argument(target, anchor, given),
                self._anchor(given) if given else None,
                # A caller that only may be one counts for more.
                depth + (1 if call.certain else 3),
            )
            if verdict.obstacle:
                detail = verdict.obstacle.detail
                if not detail.startswith(_REACHED):
                    detail = f"{_REACHED} {where(call.at)}, where {detail}"
                return verdict._replace(obstacle=Obstacle(verdict.obstacle.cause, detail))
            in_forward |= verdict.in_forward
        files = self._inference.callers.other_files(function)
        if not depth and any(islice(files, _MAX_CALLER_FILES, None)):
            detail = f"`{function.name}` may be called from more than {_MAX_CALLER_FILES} files"
            return Verdict(Obstacle(Cause.MANY_CALLERS, detail))
        return Verdict(None, in_forward)

    def _as_argument(
        self, target: Target, anchor: ast.AST | None, given: ast.expr | None
    ) -> Target:
        """The target as the caller knows it."""
        if given is None or not isinstance(anchor, ast.arg):
            return Target(target.value)
        passed = self._graphs.target(given, self._inference.local)
        if target.key == anchor.arg and passed.value.kind is Kind.TENSOR:
            return passed
        if passed.value.kind is Kind.NETWORK and passed.value.origins and not passed.value.scope:
            return Target(target.value._replace(origins=passed.value.origins))
        name, dot, rest = target.key.partition(".")
        spelled = passed.key + dot + rest if name == anchor.arg and passed.key else ""
        return Target(target.value, spelled)

    def _anchor(self, node: ast.expr) -> ast.AST | None:
        """What a tensor belongs to: a parameter of the function, or something that it builds."""
        scope = scope_of(node)
        for _ in range(_MAX_ANCHOR_STEPS):
            node = alias_chain(node)[-1]
            if self._is_built_here(node):
                return node
            if isinstance(node, ast.Attribute):
                node = node.value
            elif isinstance(node, ast.Call):
                op = operation(node)
                sole = op.builtin and (op.name != "zip" or not op.rest)
                if op.subject is None or not (op.is_method or sole):
                    return None
                node = op.subject
            else:
                found = definitions(node)
                if len(found) != 1 or scope_of(found[0].node) is not scope:
                    return None
                if found[0].how is How.PARAMETER or found[0].value is None:
                    return found[0].node if found[0].how is How.PARAMETER else None
                node = found[0].value
        return None

    def _is_built_here(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute) and not definitions(node):
            return False
        if not all(b.how is How.ASSIGNED and b.dominates(node) for b in definitions(node)[:1]):
            return False
        origins, scope = self._inference.glance(node).innermost().origins, scope_of(node)
        return bool(origins) and all(scope_of(origin) is scope for origin in origins)

    def _in_forward(self, forward: Scope, target: Target) -> Obstacle | None:
        if target.value.role in (Role.INPUT, Role.ANY, Role.COMPUTED):
            detail = (
                f"`forward` at {where(forward.node)} writes to what earlier layers may have saved"
            )
            return Obstacle(Cause.IN_PASS, detail)
        if by := self._graphs.computes_with(forward, target) or self._handed_out(forward, target):
            return Obstacle(Cause.IN_PASS, f"the forward pass computes with it ({cite(by)})")
        return None

    def _handed_out(self, forward: Scope, target: Target) -> ast.AST | None:
        """A computation with the tensor outside the forward pass that writes it."""
        assert forward.owner
        member = target.key.rpartition(".")[2]
        for use in forward.module.attributes(member) if member else ():
            scope = scope_of(use)
            if scope is not forward and scope.is_function and scope.name != "__init__":
                spelled = Target(target.value, syntax.dotted(use))
                if self._graphs.computes_with(scope, spelled) is use:
                    return use
        if any(self._graphs.target(value).key == target.key for value in forward.returned()):
            for built in self._inference.callers.references(forward.owner, _MAX_CALLER_FILES):
                if use_of_result := self._called_again(built):
                    return use_of_result
        return None

    def _called_again(self, built: Reference) -> ast.AST | None:
        """A call of the instance while the result of an earlier call waits for backward."""
        if built.call is None:
            return None
        instance, scope = self._inference.value(built.call), scope_of(built.call)
        targets = getattr(syntax.statement_of(built.call), "targets", ())
        if any(isinstance(t, ast.Attribute) and class_of_self(t.value) for t in targets):
            return built.call
        part = Target(instance._replace(kind=Kind.TENSOR, role=Role.PARAMETER, scope=None))
        calls = (c for c in scope.index.calls if self._inference.value(c.func) == instance)
        return next((call for call in calls if any(self._graphs.holding(part, call))), None)

    def _gathering(self, scope: Scope) -> Obstacle | None:
        module = scope.module
        if module not in self._freeing:
            freeing = module.scopes_matching(_FREES)
            self._freeing[module] = {each.owner or each: each for each in freeing}
        freer = self._freeing[module].get(scope.owner or scope)
        if freer is None or scope.name in ("__init__", "step"):
            return None
        return Obstacle(Cause.GATHERING, f"`{freer.name}` at {where(freer.node)} frees tensors")


def _pending(saved: Saved) -> Obstacle:
    backward = saved.span.backward
    if saved.span.step.value is None and backward:
        detail = f"{cite(backward)} differentiates what was computed earlier"
    elif backward:
        detail = f"{cite(saved.by)} enters a graph that {cite(backward)} still needs"
    else:
        detail = f"{cite(saved.by)} enters a graph that outlives the write"
    return Obstacle(Cause.LIVE_GRAPH, detail, saved.certain)
