"""What happens to a tensor, and to its views, from one expression on."""

from __future__ import annotations

import ast
from enum import Enum, auto
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.operations import Operation, operation
from torchmend_codemods.analysis.code.scopes import binding_at, definitions, scope_of
from torchmend_codemods.analysis.code.syntax import parent
from torchmend_codemods.analysis.tensors.callers import parameter_for
from torchmend_codemods.analysis.tensors.containers import ADDING_METHODS, uses_of
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.library import is_torch_function
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.analysis.vocabulary import words

_MAX_STEPS, _MAX_CALLS, _CALLER_FILES = 400, 3, 2
_UNWRAPPING = words("get pop popleft")
_LISTING = words("items values copy")
_STORING = words("register_buffer register_parameter setattr save_for_backward")
_COPYING = words(
    "deepcopy save load_state_dict format info debug warning dump dumps is_tensor tensor"
)
_MAY_RETURN_INPUT = words("einsum meshgrid threshold channel_shuffle to_sparse")
_BY_IDENTITY = (ast.Is, ast.IsNot, ast.In, ast.NotIn)
_PASSES_THROUGH = (ast.IfExp, ast.BoolOp, ast.Await)


class Effect(Enum):
    MEASURED = auto()  # Only its metadata is read.
    READ = auto()  # By a tensor operation.
    EXTRACTED = auto()  # Its values or its address are taken as Python objects.
    INSPECTED = auto()  # By Python code, which can tell a parameter from a plain tensor.
    SAVED = auto()  # Read by an operation that may keep it for backward.
    WRITTEN = auto()
    ALTERED = auto()  # The tensor object's own shape or autograd state is set or asked for.
    KEPT = auto()
    PASSED = auto()  # To code that cannot be seen.


class Use(NamedTuple):
    effect: Effect
    node: ast.expr
    hidden: bool  # Past `.data` or numpy, where autograd does not see writes.


class _Flow(NamedTuple):
    node: ast.expr
    wrapped: int = 0  # How many containers are around the tensor.
    hidden: bool = False
    calls: tuple[ast.Call, ...] = ()  # The calls that were entered, innermost last.

    def to(self, node: ast.expr, wrap: int = 0) -> _Flow:
        return _Flow(node, max(self.wrapped + wrap, 0), self.hidden, self.calls)


class Uses:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._known: dict[ast.expr, list[Use]] = {}
        self._readers: dict[Binding, list[ast.expr]] = {}

    def of(self, node: ast.expr, wrapped: int = 0) -> list[Use]:
        if node not in self._known:
            self._known[node] = _Walk(self._inference, self._readers).run(_Flow(node, wrapped))
        return self._known[node]

    def effects(self, node: ast.expr) -> set[Effect]:
        return {use.effect for use in self.of(node)}


class _Walk:
    def __init__(self, inference: Inference, readers: dict[Binding, list[ast.expr]]) -> None:
        self._inference, self._readers = inference, readers
        self._found: list[Use] = []
        self._pending: list[_Flow] = []

    def run(self, start: _Flow) -> list[Use]:
        self._pending.append(start)
        seen: set[ast.expr] = set()
        for flow in self._pending:  # Grows as the tensor flows on.
            if len(seen) > _MAX_STEPS:
                self._note(Effect.PASSED, start)
                break
            if flow.node not in seen:
                seen.add(flow.node)
                self._step(flow)
        return self._found

    def _note(self, effect: Effect, flow: _Flow) -> None:
        self._found.append(Use(effect, flow.node, flow.hidden))

    def _step(self, flow: _Flow) -> None:
        node, outer = flow.node, parent(flow.node)
        if isinstance(outer, ast.Attribute):
            self._member(flow, outer)
        elif call := syntax.call_taking(node):
            self._argument(flow, operation(call))
        elif isinstance(outer, ast.Subscript) and outer.value is node:
            if syntax.is_load(outer) or isinstance(parent(outer), ast.AugAssign):
                sliced = isinstance(outer.slice, ast.Slice)
                self._pending.append(flow.to(outer, 0 if sliced else -1))
            elif not flow.wrapped:
                self._note(Effect.WRITTEN, flow)
        elif isinstance(outer, ast.AugAssign):
            self._augmented(flow, outer)
        elif isinstance(outer, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            for target in outer.targets if isinstance(outer, ast.Assign) else [outer.target]:
                self._bind(flow, target)
            if isinstance(outer, ast.NamedExpr):
                self._pending.append(flow.to(outer))
        elif isinstance(outer, (ast.For, ast.comprehension)) and outer.iter is node:
            self._bind(flow.to(node, -1), outer.target)
        elif isinstance(outer, (*syntax.DISPLAYS, ast.Dict, *syntax.COMPREHENSIONS)):
            self._pending.append(flow.to(outer, 1))
        elif isinstance(outer, ast.Starred):
            self._pending.append(flow.to(outer, -1))
        elif isinstance(outer, _PASSES_THROUGH) and getattr(outer, "test", None) is not node:
            self._pending.append(flow.to(outer))
        elif isinstance(outer, (ast.Return, ast.Yield, ast.YieldFrom)):
            self._returned(flow.to(node, isinstance(outer, ast.Yield)))
        elif isinstance(outer, ast.Lambda):
            self._note(Effect.KEPT, flow)
        elif isinstance(outer, ast.UnaryOp) and isinstance(outer.op, ast.UAdd):
            self._pending.append(flow.to(outer))
        elif isinstance(outer, ast.BinOp):
            if isinstance(outer.op, ast.Mod) and outer.right is node:
                self._note(Effect.INSPECTED, flow)  # It may be formatted.
            elif flow.wrapped:
                self._pending.append(flow.to(outer))
            else:
                others = [outer.left if outer.right is node else outer.right]
                self._computed(flow, [] if isinstance(outer.op, (ast.Add, ast.Sub)) else others)
        else:
            is_operand = isinstance(outer, (ast.UnaryOp, ast.Subscript, ast.Expr)) or (
                isinstance(outer, ast.Compare) and not isinstance(outer.ops[0], _BY_IDENTITY)
            )
            self._note(Effect.READ if is_operand else Effect.INSPECTED, flow)

    def _augmented(self, flow: _Flow, statement: ast.AugAssign) -> None:
        if statement.target is not flow.node:
            if flow.wrapped:
                self._store_in(flow.to(flow.node, -1), statement.target)
            else:
                self._computed(flow, [statement.target])
            return
        if not flow.wrapped:
            self._note(Effect.WRITTEN, flow)
        if syntax.dotted(flow.node):
            self._follow(flow, binding_at(flow.node))

    def _computed(self, flow: _Flow, others: list[ast.expr]) -> None:
        kinds = (self._inference.glance(other).innermost() for other in others)
        self._note(Effect.SAVED if any(k.may_be_tensor for k in kinds) else Effect.READ, flow)

    def _member(self, flow: _Flow, member: ast.Attribute) -> None:
        name, call = member.attr, syntax.call_of(member)
        if flow.wrapped and call:
            if name in _UNWRAPPING or name in _LISTING:
                self._pending.append(flow.to(call, -(name in _UNWRAPPING) + (name == "items")))
        elif not syntax.is_load(member):
            in_place = name == "data" and isinstance(parent(member), ast.AugAssign)
            self._note(Effect.WRITTEN if in_place else Effect.ALTERED, flow._replace(hidden=True))
        elif name in ("data", "numpy"):
            self._pending.append(flow.to(call or member)._replace(hidden=True))
        elif name in vocab.EXTRACTING:
            self._note(Effect.EXTRACTED, flow)
        elif name in vocab.METADATA or name in vocab.NEW_METHODS:
            self._note(Effect.MEASURED, flow)
        elif call is None:
            if name in vocab.VIEWS:
                self._pending.append(flow.to(member))
            else:
                self._note(Effect.ALTERED if name in vocab.AUTOGRAD_STATE else Effect.PASSED, flow)
        elif name in vocab.VALUE_WRITES or name in vocab.RESHAPES or name in vocab.FLAG_SETTERS:
            self._note(Effect.WRITTEN if name in vocab.VALUE_WRITES else Effect.ALTERED, flow)
            self._pending.append(flow.to(call))
        elif name in vocab.ALIASING:
            self._pending.append(flow.to(call))
        elif name in vocab.TENSOR_METHODS or name == "backward":
            self._computed(flow, call.args)
        else:
            self._note(Effect.INSPECTED if flow.hidden else Effect.PASSED, flow)

    def _argument(self, flow: _Flow, op: Operation) -> None:
        node, call = flow.node, op.call
        is_subject = op.subject is node
        if op.keyword("out") is node or (is_subject and op.writes_subject) or op.is_collective:
            unversioned = op.name in vocab.UNVERSIONED_COLLECTIVES and op.is_torch
            self._note(Effect.WRITTEN, flow._replace(hidden=flow.hidden or unversioned))
        elif is_subject and (
            op.tensor_name in vocab.ALIASING or op.name == "asarray" or op.imported == "copy.copy"
        ):
            self._pending.append(flow.to(call))
        elif op.builtin in vocab.SEQUENCE_BUILTINS:
            wrap = {"next": -1, "zip": 1, "enumerate": 1}.get(op.name, 0)
            self._pending.append(flow.to(call, wrap))
        elif op.name in _STORING or op.name in ("set_", "new"):
            self._note(Effect.KEPT, flow)
        elif op.is_method and op.subject and self._adds(op):
            self._store_in(flow.to(node, -(op.name in ("extend", "update"))), op.subject)
        elif op.measures(node):
            self._note(Effect.MEASURED, flow)
        elif op.name == "copy_":
            self._note(Effect.READ, flow)
        elif op.builtin in vocab.PURE_BUILTINS or op.name in _COPYING or op.is_numeric_library:
            self._note(Effect.INSPECTED, flow)
        elif is_torch_function(op.imported):
            if "dropout" in op.name or op.name in _MAY_RETURN_INPUT:
                self._pending.append(flow.to(call))
            self._computed(flow, [other for other in call.args if other is not node])
        elif op.is_method and op.subject and self._is_tensor_method(op):
            self._computed(flow, [op.subject, *(other for other in op.rest if other is not node)])
        else:
            self._enter(flow, call)

    def _adds(self, op: Operation) -> bool:
        if op.name not in ADDING_METHODS or op.subject is None:
            return False
        receiver = self._inference.glance(op.subject)
        return receiver.kind is Kind.CONTAINER or (op.name != "add" and receiver.scope is None)

    def _is_tensor_method(self, op: Operation) -> bool:
        if op.name not in vocab.TENSOR_METHODS or op.subject is None:
            return False
        receiver = self._inference.glance(op.subject).innermost()
        return receiver.may_be_tensor and receiver.scope is None

    def _enter(self, flow: _Flow, call: ast.Call) -> None:
        callee = self._inference.glance(call.func)
        function = self._inference.function(call) if len(flow.calls) < _MAX_CALLS else None
        parameter = parameter_for(flow.node, call, function) if function else None
        if callee.kind is Kind.NETWORK:
            self._note(Effect.SAVED, flow)
        if parameter:
            self._follow(flow._replace(calls=(*flow.calls, call)), binding_at(parameter))
        elif not _leaves_input_alone(callee.name, callee.origins):
            self._note(Effect.PASSED, flow)

    def _bind(self, flow: _Flow, target: ast.expr) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for item in target.elts:
                self._bind(flow.to(flow.node, -1), item)
        elif isinstance(target, ast.Starred):
            self._bind(flow.to(flow.node, 1), target.value)
        elif isinstance(target, ast.Subscript):
            kind = self._inference.value(target.value).kind
            if kind in (Kind.TENSOR, Kind.ARRAY) or syntax.last_name(target.value) == "data":
                self._note(Effect.INSPECTED if kind is Kind.ARRAY else Effect.READ, flow)
            else:
                self._store_in(flow, target.value)
        else:
            shared = getattr(target, "id", None) in scope_of(target).index.declared_outside
            if shared or isinstance(target, ast.Attribute):
                self._note(Effect.KEPT, flow)
            if syntax.last_name(target) != "data" or isinstance(target, ast.Name):
                self._follow(flow, binding_at(target))

    def _store_in(self, flow: _Flow, container: ast.expr) -> None:
        flow = flow.to(flow.node, 1)
        while isinstance(container, ast.Subscript):
            container, flow = container.value, flow.to(flow.node, 1)
        bindings = definitions(container)
        is_local = isinstance(container, ast.Name) and all(
            scope_of(binding.node) is scope_of(container)
            and isinstance(binding.plain_value, (ast.List, ast.Dict))
            for binding in bindings
        )
        if not (is_local and bindings):
            self._note(Effect.KEPT, flow)
        for binding in bindings:
            self._follow(flow, binding)
        if not bindings and isinstance(container, ast.Attribute):
            for store in scope_of(container).module.stores(container.attr)[:1]:
                self._follow(flow, binding_at(store))

    def _follow(self, flow: _Flow, binding: Binding) -> None:
        if binding not in self._readers:
            # Adding to a list does nothing to what is in it.
            uses = (use for use in uses_of(binding) if syntax.member_of(use) != "append")
            self._readers[binding] = list(uses)[: _MAX_STEPS + 2]
        self._pending += map(flow.to, self._readers[binding])

    def _returned(self, flow: _Flow) -> None:
        function = scope_of(flow.node)
        if flow.calls and self._inference.function(flow.calls[-1]) is function:
            self._pending.append(flow.to(flow.calls[-1])._replace(calls=flow.calls[:-1]))
            return
        self._note(Effect.KEPT, flow)
        if function.name != "forward":
            references = self._inference.callers.references(function, _CALLER_FILES)
            is_property = "property" in function.decorators
            results = (r.node if is_property else r.call for r in references if r.certain)
            self._pending += [flow.to(result) for result in results if result]


def _leaves_input_alone(layer: str, origins: frozenset[ast.expr]) -> bool:
    """Whether a library layer returns a new tensor and does not write to its input."""
    if layer in vocab.ACTIVATION_LAYERS:
        calls = [origin for origin in origins if isinstance(origin, ast.Call)]
        return bool(calls) and not any(map(syntax.arguments, calls))
    known = ("Linear", "Conv", "Embedding", "LayerNorm", "BatchNorm", "RNN", "LSTM", "GRU")
    return layer.startswith(known) or layer.endswith("Loss")
