"""How a value was computed, and so which tensors its graph may have saved."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding, How
from torchmend_codemods.analysis.code.operations import Operation, next_step, operation, step_name
from torchmend_codemods.analysis.code.scopes import Scope, binding_at, definitions, scope_of
from torchmend_codemods.analysis.graphs.gradmode import grad_is_off
from torchmend_codemods.analysis.tensors import values
from torchmend_codemods.analysis.tensors.classes import class_of_self
from torchmend_codemods.analysis.tensors.containers import addition_at, uses_of
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role, Value
from torchmend_codemods.analysis.vocabulary import words

_NO_GRAPH = vocab.METADATA | vocab.NEW_METHODS | vocab.LIKE_FACTORIES | vocab.FACTORIES
_ARITHMETIC_BUILTINS = words("sum max min abs pow")
_OPAQUE_TO_GRAPHS = (ast.Constant, ast.Compare, ast.JoinedStr, ast.Lambda, ast.comprehension)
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
    is_gradient = op.imported == "torch.autograd.grad" and not op.keyword("create_graph")
    if name in _NO_GRAPH or is_gradient or op.is_numeric_library:
        return [], False
    if op.builtin:
        computes = op.name in _ARITHMETIC_BUILTINS
        return given if computes or op.name in vocab.SEQUENCE_BUILTINS else [], computes
    if name in vocab.ALIASING or name in _LISTING or op.name == "deepcopy":
        # The outputs of a split notice any write to their base.
        return subject, name in vocab.SPLITS
    if op.name[:1].isupper() and not syntax.dotted(op.call.func).startswith("self."):
        if not definitions(op.call.func) or definitions(op.call.func)[0].is_static:
            return given, False
    if op.is_torch:
        return given, True
    return [*(subject if name in vocab.TENSOR_METHODS else [op.call.func]), *given], True


def _added_at(use: ast.expr) -> ast.expr | None:
    """What a statement puts into the list or tensor `use`, where autograd can see it."""
    if addition := addition_at(use):
        return addition.value
    while (step := next_step(use)) and (
        isinstance(step, ast.Subscript) or step_name(step) in vocab.VIEWS
    ):
        use = step
    writes = isinstance(step, ast.Call) and step_name(step) in vocab.VALUE_WRITES
    if isinstance(step, ast.Call) and writes and step.args:
        return step.args[0] if step_name(step) == "copy_" else step
    return None


class History:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._steps: dict[Binding, list[Step]] = {}
        self._sources: dict[Step, list[Input]] = {}

    def steps(self, use: ast.expr, afar: bool = True) -> list[Step]:
        """With `afar`, also the steps in other functions."""
        found = definitions(use)
        if isinstance(use, ast.Attribute):
            if cls := class_of_self(use.value):
                found = found or (self._inference.classes.fields(cls, use.attr) if afar else [])
            elif isinstance(base := syntax.root(use), ast.Name):
                found = found + [b for b in definitions(base) if b.how is not How.PARAMETER]
                owner = self._inference.local(use.value).scope if afar else None
                if owner and owner.is_class and not syntax.call_of(use):
                    found = found + self._inference.classes.fields(owner, use.attr)
        found = found if afar else [b for b in found if scope_of(b.node) is scope_of(use)]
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
            if binding.how in (How.ASSIGNED, How.AUGMENTED, How.PARAMETER):
                for added in filter(None, map(_added_at, uses_of(binding))):
                    if not grad_is_off(added):
                        steps.append(Step(added, added, syntax.finish(added), binding.node))
            self._steps[binding] = steps
        return self._steps[binding]

    def outliving(self, scope: Scope) -> Iterator[Step]:
        """What the function stores on an object, or yields, where it outlives the statement."""
        for name, nodes in scope.index.attributes.items():
            for node in nodes if name not in ("data", "grad") else ():
                if isinstance(node.ctx, ast.Store) and (value := binding_at(node).value):
                    if not grad_is_off(node):
                        yield Step(node, value, binding_at(node).when)
                elif (addition := addition_at(node)) and not grad_is_off(node):
                    value = addition.value
                    yield Step(value, value, syntax.finish(value), scope.node)
        for result in scope.index.results:
            if isinstance(result, ast.Yield) and result.value and not grad_is_off(result):
                yield Step(result, result.value, syntax.finish(result), scope.node)

    def inputs(self, roots: list[ast.expr], scope: Scope) -> list[Input]:
        """All that `roots` read, as far back as `scope` reaches."""
        found = [source for root in roots for source in graph_inputs(root)]
        steps = dict.fromkeys(step for step, _ in self.unfold(roots, scope))
        return found + [
            i for step in steps if scope_of(step.node) is scope for i in self.sources(step)
        ]

    def tracked_operands(self, roots: list[ast.expr], scope: Scope) -> Iterator[Value]:
        """What `roots` compute with, outside `.data` and `detach()`."""
        sources = self.inputs(roots, scope)
        return (self.operand(s) for s in sources if s.is_computed_with and not s.is_cut)

    def operand(self, source: Input) -> Value:
        node = source.node
        value = self._inference.glance(node)
        if not syntax.call_of(node) or value.kind is Kind.NETWORK:
            return value
        if isinstance(node, ast.Attribute):
            owner = self._inference.glance(node.value)
            on_self = (
                value.kind is Kind.FUNCTION
                and syntax.dotted(node.value) == scope_of(node).self_name
            )
            if owner.kind is Kind.NETWORK and not on_self:
                return owner
            if syntax.dotted(getattr(node.value, "func", node)) == "super":
                return values.NETWORK
        if value.kind is Kind.FUNCTION:
            return value
        # An unknown callable may be a network; an unknown object's method, only if it takes input.
        if isinstance(node, ast.Attribute) and not class_of_self(node.value):
            call = syntax.call_of(node)
            return values.NETWORK if call and call.args and value.may_be_tensor else values.OTHER
        is_criterion = "criterion" in syntax.last_name(node) or "loss" in syntax.last_name(node)
        return values.NETWORK if value.may_be_tensor and not is_criterion else values.OTHER

    def unfold(
        self, roots: list[ast.expr], scope: Scope, afar: bool = False
    ) -> Iterator[tuple[Step, ast.expr]]:
        """Each step that `roots` depend on, with its use, as far back as `scope` reaches."""
        seen: set[Step] = set()
        pending = [source for root in roots for source in graph_inputs(root)]
        for source in pending:  # Grows as the history unfolds.
            for step in () if source.is_cut else self.steps(source.node, afar):
                yield step, source.node
                if step not in seen and scope_of(step.node) is scope:
                    seen.add(step)
                    pending += self.sources(step)

    def is_result(self, step: Step) -> bool:
        """Whether the step is known to give a computed tensor."""
        if step.value is None:
            return False
        value = self._inference.glance(step.value)
        if value.is_unknown and isinstance(step.value, ast.Call):
            # A function of the project is judged by its body.
            return self._inference.glance(step.value.func).kind is Kind.FUNCTION
        parts = value.items if value.kind is Kind.CONTAINER else (value,)
        return any(part.innermost().role is Role.COMPUTED for part in parts)
