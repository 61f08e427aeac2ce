"""Whether an alias that `.data` hands out can share the tensor's version counter."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis.aliases.uses import Effect, Use, Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain, operation, step_name
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.code.wording import cite, where
from torchmend_codemods.analysis.graphs.gradmode import grad_is_off
from torchmend_codemods.analysis.graphs.graphs import Graphs, Target
from torchmend_codemods.analysis.graphs.liveness import Liveness
from torchmend_codemods.analysis.graphs.passes import Passes
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role, Value, may_alias
from torchmend_codemods.causes import Cause, Obstacle

_MAX_CALL_DEPTH, _CALLER_FILES = 2, 8


class Readers:
    def __init__(
        self,
        inference: Inference,
        features: Features,
        uses: Uses,
        graphs: Graphs,
        passes: Passes,
        liveness: Liveness,
    ) -> None:
        self._inference, self._uses, self._graphs = inference, uses, graphs
        self._features, self._passes, self._liveness = features, passes, liveness
        self._writes: dict[Scope, list[tuple[ast.expr, ast.expr]]] = {}

    def obstacle(self, site: ast.Attribute) -> Obstacle | None:
        for use in self._uses.of(site):
            if use.hidden:
                continue
            if use.effect is Effect.WRITTEN or (
                use.effect is Effect.PASSED and self._may_write(use)
            ):
                if found := self._liveness.of_write(use.node, site.value).obstacle:
                    verb = "is" if use.effect is Effect.WRITTEN else "may be"
                    if syntax.statement_of(use.node) is syntax.statement_of(site) and verb == "is":
                        return found
                    detail = f"it {verb} written at {where(use.node)}; {found.detail}"
                    return Obstacle(found.cause, detail)
            elif use.effect is Effect.SAVED and not grad_is_off(use.node):
                if write := self._overwrite(use.node, site.value, 0):
                    detail = f"{cite(write)} overwrites it while a graph holds it"
                    return Obstacle(Cause.SAVED_READ, detail)
        return _cut_from_buffer(site)

    def _may_write(self, use: Use) -> bool:
        """Whether unseen code is called for its effect, or is a network that works in place."""
        call = syntax.call_taking(use.node)
        if call is None or syntax.is_discarded(call) or step_name(call).endswith("_"):
            return call is not None
        network = self._inference.glance(call.func)
        if network.kind is not Kind.NETWORK:
            return False
        while network.name == "Sequential" and network.items:
            network = network.items[0]
        in_place = self._features.nearby(scope_of(call), Feature.IN_PLACE_LAYERS)
        return in_place and network.name.startswith(("ReLU", "LeakyReLU", "ELU", "SiLU", "Dropout"))

    def _overwrite(self, node: ast.expr, tensor: ast.expr, depth: int) -> ast.expr | None:
        """A write that autograd sees, between the use at `node` and its backward pass."""
        scope = scope_of(node)
        is_forward = self._passes.is_forward(scope)
        for write in self._writes_to(tensor, scope, 0):
            alias = Target(self._inference.value(tensor).innermost(), self._graphs.target(node).key)
            pending = self._graphs.holding(alias, write)
            if any(self._graphs.builds_on(saved.span, node) for saved in pending):
                return write
            # The next call's write comes before this call's backward pass.
            lasts = self._inference.value(tensor).role in (Role.PARAMETER, Role.BUFFER)
            if is_forward and lasts and self._graphs.returns_result_of(node):
                return write
        if is_forward or depth >= _MAX_CALL_DEPTH or not scope.is_function:
            return None
        if not self._graphs.returns_result_of(node):
            return None
        references = self._inference.callers.references(scope, _CALLER_FILES)
        calls = (reference.call for reference in references if reference.certain)
        found = (self._overwrite(call, tensor, depth + 1) for call in calls if call)
        return next(filter(None, found), None)

    def _writes_to(self, tensor: ast.expr, scope: Scope, depth: int) -> Iterator[ast.expr]:
        target = self._graphs.target(tensor)
        for write, written in self._versioned_writes(scope):
            if written is not write:
                other = self._graphs.target(written)
                same = scope is scope_of(tensor) and other.key == target.key != ""
                if same or (
                    other.value.kind is Kind.TENSOR and _related(target.value, other.value)
                ):
                    yield write
            elif step_name(write) in ("step", "load_state_dict", "zero_grad"):
                is_gradient = target.value.role is Role.GRADIENT
                trained = target.value.role in (Role.PARAMETER, Role.ANY, Role.CREATED)
                if is_gradient if step_name(write) == "zero_grad" else trained:
                    yield write
            elif depth == 0 and isinstance(write, ast.Call):
                helper = self._inference.function(write)
                if helper and next(self._writes_to(tensor, helper, 1), None):
                    yield write

    def _versioned_writes(self, scope: Scope) -> list[tuple[ast.expr, ast.expr]]:
        """Each write with what it writes to; a call that may write stands for itself."""
        if scope not in self._writes:
            index = scope.index
            found: list[tuple[ast.expr, ast.expr]] = [(s, s.value) for s in index.item_stores]
            found += [(a.value, a.target) for a in index.augmented]
            for op in map(operation, index.calls):
                if op.writes_subject and op.subject:
                    found.append((op.call, op.subject))
                elif syntax.is_discarded(op.call) and not (op.is_torch or op.builtin):
                    found.append((op.call, op.call))
            self._writes[scope] = [
                (write, written)
                for write, written in found
                if write is written or "data" not in map(step_name, alias_chain(written)[:-1])
            ]
        return self._writes[scope]


def _related(tensor: Value, other: Value) -> bool:
    return may_alias(tensor, other) and other.role is not Role.ANY


def _cut_from_buffer(site: ast.Attribute) -> Obstacle | None:
    """Parameters made from parts of one tensor would share its version counter."""
    calls = (outer for outer in syntax.ancestors(site) if isinstance(outer, ast.Call))
    for op in map(operation, calls):
        chain = alias_chain(op.subject) if op.name == "Parameter" and op.subject else []
        parts = (isinstance(n, ast.Subscript) or step_name(n) == "narrow" for n in chain[:-1])
        sliced = [n for n, part in zip(chain, parts, strict=False) if part]
        is_slice = any(
            not isinstance(getattr(n, "slice", None), (ast.Constant, ast.Name)) for n in sliced
        )
        if site in chain and is_slice:
            detail = f"{cite(op.call)} would notice writes to the other parts of the tensor"
            return Obstacle(Cause.SAVED_READ, detail)
    return None
