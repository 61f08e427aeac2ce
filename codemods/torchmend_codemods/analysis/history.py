"""How a value was computed, and so which tensors its graph may have saved."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import syntax
from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.classes import class_of_self
from torchmend_codemods.analysis.containers import additions
from torchmend_codemods.analysis.gradmode import grad_is_off
from torchmend_codemods.analysis.inference import Inference
from torchmend_codemods.analysis.operations import Operation, operation
from torchmend_codemods.analysis.scopes import (
    Binding,
    How,
    Module,
    Scope,
    binding_at,
    definitions,
    scope_of,
)
from torchmend_codemods.analysis.values import Kind, Role
from torchmend_codemods.analysis.vocabulary import words

_NO_GRAPH = vocab.METADATA | vocab.NEW_METHODS | vocab.LIKE_FACTORIES | vocab.FACTORIES
_ARITHMETIC_BUILTINS = words("sum max min abs pow")
_OPAQUE_TO_GRAPHS = (ast.Constant, ast.Compare, ast.JoinedStr, ast.Lambda, ast.comprehension)
_BACKWARD = re.compile(r"\.backward\(")
_STATIC = (How.IMPORTED, How.DEFINED)
_LISTING = words("""
    items values get pop copy parameters named_parameters buffers named_buffers modules
    named_modules children named_children state_dict train eval apply
""")


class Input(NamedTuple):
    """A variable, or a callable, that an expression reads."""

    node: ast.expr
    is_cut: bool  # Read through `.data` or `detach()`: it may be saved, but its history is not.
    is_computed_with: bool  # Otherwise it is only passed on, as an alias or in a container.


class Step(NamedTuple):
    """One way in which a variable gets its value, or a part of it."""

    node: ast.AST
    value: ast.expr | None  # None for a function's parameter.
    when: int
    container: ast.AST | None = None  # Where the step adds to a list or a tensor: its target.

    @property
    def accumulates(self) -> bool:
        return self.container is not None


def graph_inputs(expression: ast.expr) -> list[Input]:
    found: list[Input] = []
    pending: list[tuple[ast.AST, bool, bool]] = [(expression, False, False)]
    while pending:
        node, cut, computed = pending.pop()
        if isinstance(node, ast.Name):
            found.append(Input(node, cut, computed))
        elif isinstance(node, ast.Attribute):
            if node.attr == "data" or node.attr in vocab.VIEWS:
                pending.append((node.value, cut or node.attr == "data", computed))
            elif node.attr not in vocab.METADATA:
                found.append(Input(node, cut, computed))
                if not syntax.dotted(node):
                    pending.append((node.value, cut, False))
        elif isinstance(node, ast.Call):
            op = operation(node)
            cuts = cut or op.tensor_name == "detach"
            parts, computes = _call_parts(op)
            pending += [(part, cuts, computed or computes) for part in parts]
        elif not isinstance(node, _OPAQUE_TO_GRAPHS):
            computed |= isinstance(node, (ast.BinOp, ast.UnaryOp))
            children = ast.iter_child_nodes(node)
            pending += [(c, cut, computed) for c in children if not isinstance(c, ast.expr_context)]
    return [source for source in found if syntax.is_load(source.node)]


def _call_parts(op: Operation) -> tuple[list[ast.expr], bool]:
    """What a call's result depends on, and whether the call computes with it."""
    name, given = op.tensor_name, syntax.arguments(op.call)
    subject = [op.subject] if op.subject else []
    if name in _NO_GRAPH or op.is_numeric_library:
        return [], False
    if op.builtin:
        computes = op.name in _ARITHMETIC_BUILTINS
        return given if computes or op.name in vocab.SEQUENCE_BUILTINS else [], computes
    if name in vocab.ALIASING or name in _LISTING or op.name == "deepcopy":
        # The outputs of a split notice any write to their base.
        return subject, name in vocab.SPLITS
    if op.name[:1].isupper() and not syntax.dotted(op.call.func).startswith("self."):
        if not definitions(op.call.func) or definitions(op.call.func)[0].how in _STATIC:
            return given, False
    if op.is_torch:
        return given, True
    return [*(subject if name in vocab.TENSOR_METHODS else [op.call.func]), *given], True


class History:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._steps: dict[Binding, list[Step]] = {}
        self._run_backward: dict[Module, set[str]] = {}
        self._sources: dict[Step, list[Input]] = {}
        self._differentiated: dict[Scope, list[Step]] = {}

    def steps(self, use: ast.expr) -> list[Step]:
        found = definitions(use)
        if isinstance(use, ast.Attribute):
            if cls := class_of_self(use.value):
                found = found or self._inference.classes.fields(cls, use.attr)
            elif isinstance(base := syntax.root(use), ast.Name):
                found = found + [b for b in definitions(base) if b.how is not How.PARAMETER]
        return [step for binding in found for step in self._steps_of(binding)]

    def sources(self, step: Step) -> list[Input]:
        """What a step's value comes from. For `x += y`, that includes x."""
        if step not in self._sources:
            found = graph_inputs(step.value) if step.value else []
            statement = syntax.parent(step.node)
            if isinstance(statement, ast.AugAssign) and statement.target is step.node:
                found = [Input(n, cut, True) for n, cut, _ in found]
                found.append(Input(statement.target, False, True))
            self._sources[step] = found
        return self._sources[step]

    def _steps_of(self, binding: Binding) -> list[Step]:
        if binding not in self._steps:
            steps = []
            if binding.how is How.PARAMETER:
                steps.append(Step(binding.node, None, 0))
            elif binding.value and not grad_is_off(binding.node):
                steps.append(Step(binding.node, binding.value, binding.when))
            if binding.how in (How.ASSIGNED, How.PARAMETER):
                for added, _, _ in additions(binding):
                    if not grad_is_off(added):
                        steps.append(Step(added, added, syntax.finish(added), binding.node))
            self._steps[binding] = steps
        return self._steps[binding]

    def stored_on_objects(self, scope: Scope) -> Iterator[Step]:
        for name, nodes in scope.index.attributes.items():
            for node in nodes:
                if name not in ("data", "grad") and isinstance(node.ctx, ast.Store):
                    binding = binding_at(node)
                    if binding.value and not grad_is_off(node):
                        yield Step(node, binding.value, binding.when)

    def differentiated_by(self, call: ast.Call) -> list[Step]:
        """The stored results that a call to a function of the same file runs backward on."""
        module = scope_of(call).module
        name = syntax.last_name(call.func)
        if module not in self._run_backward:
            scopes = module.scopes_matching(_BACKWARD)
            self._run_backward[module] = {scope.name for scope in scopes}
        if name not in self._run_backward[module]:
            return []
        function = self._inference.function(call)
        if function and function not in self._differentiated:
            self._differentiated[function] = list(self._foreign_steps(function))
        return self._differentiated[function] if function else []

    def _foreign_steps(self, function: Scope) -> Iterator[Step]:
        roots = [node.value for node in function.index.attributes.get("backward", ())]
        for step, _ in self.unfold(roots, function):
            if scope_of(step.node) is not function and self.is_result(step):
                yield step

    def unfold(self, roots: list[ast.expr], scope: Scope) -> Iterator[tuple[Step, ast.expr]]:
        """Each step that `roots` depend on, with its use, as far back as `scope` reaches."""
        seen: set[Step] = set()
        pending = [source for root in roots for source in graph_inputs(root)]
        for source in pending:  # Grows as the history unfolds.
            for step in () if source.is_cut else self.steps(source.node):
                yield step, source.node
                if step not in seen and scope_of(step.node) is scope:
                    seen.add(step)
                    pending += self.sources(step)

    def is_result(self, step: Step) -> bool:
        """Whether the step is known to give a computed tensor."""
        if step.value is None:
            return False
        value = self._inference.glance(step.value)
        parts = value.items if value.kind is Kind.CONTAINER else (value,)
        return any(part.innermost().role is Role.COMPUTED for part in parts)
