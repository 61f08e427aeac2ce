"""Recognises torch's operations, and the grad mode that they run in."""

from __future__ import annotations

import ast
from itertools import takewhile

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.features import Feature, Features
from torchmend_codemods.analysis.ir import Function, Kind, Op, horizon
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.analysis.symbols import Symbols
from torchmend_codemods.analysis.torch_ops import TABLE, Operation

_NAMESPACES = torch_ops.words("torch torch.Tensor torch.nn.functional torch.functional")
_OTHER_NAMESPACES = torch_ops.words("torch.linalg torch.fft torch.special torch.sparse")
_ENABLING = ("enable_grad", "set_grad_enabled", "_set_grad_enabled")
_OFF = ("no_grad", "inference_mode")
_MODES = (*_OFF, *_ENABLING)
_NO_KEYWORDS: dict[str, Op] = {}


class Operations:
    def __init__(self, project: Project, symbols: Symbols, features: Features) -> None:
        self._project, self._symbols, self._features = project, symbols, features

    @memo
    def of_function(self, call: Op) -> Operation | None:
        """The operation that a call of one of torch's functions or tensor classes is."""
        namespace, _, name = self._symbols.callee(call).rpartition(".")
        letters = None
        if not namespace.startswith("torch"):
            return None
        if name in torch_ops.WRAPPERS:
            letters = torch_ops.WRAPPERS[name]
        elif namespace == "torch.nn.init":
            letters = None if name[0] == "_" or "calculate" in name else torch_ops.INITIALISER
        elif namespace == "torch.distributed":
            letters = torch_ops.COLLECTIVE if name in torch_ops.COLLECTIVES else None
        elif name.endswith("Tensor") and name != "DTensor":
            letters = "t"
        elif name.startswith("_foreach_") or namespace in _OTHER_NAMESPACES:
            letters = TABLE.get(name.removeprefix("_foreach_"), "m")
            # The table has only stubs for the names that have moved, as `solve` has to `linalg`.
            letters = torch_ops.UNKNOWN_FUNCTION if letters == "m" else letters
        elif namespace in _NAMESPACES:
            is_layer = namespace.endswith("functional")
            letters = TABLE.get(name, torch_ops.UNKNOWN_FUNCTION if is_layer else None)
        return Operation(name, letters, call.args[1:], call.keywords) if letters else None

    def as_method(self, call: Op) -> Operation | None:
        """The operation that a call is, if its receiver is a tensor."""
        letters = TABLE.get(call.method, "")
        if "m" not in letters:
            return None
        return Operation(call.method, letters, (call.receiver, *call.args[1:]), call.keywords)

    def of_syntax(self, op: Op) -> Operation | None:
        """The operation that an operator, index or attribute is, if it works on a tensor."""
        if op.kind is Kind.OPERATOR:
            return Operation(op.name, TABLE[op.name], op.args, _NO_KEYWORDS)
        if op.kind is Kind.ITEM:
            return Operation("index", torch_ops.INDEX, op.args, _NO_KEYWORDS)
        if op.kind is Kind.ATTRIBUTE and op.name in torch_ops.VIEW_ATTRIBUTES:
            return Operation(op.name, torch_ops.VIEW_ATTRIBUTES[op.name], op.args, _NO_KEYWORDS)
        return None

    def grad_mode(self, op: Op) -> str:
        """ "no_grad", "inference_mode" or "enable_grad"; empty where the caller decides."""
        for manager in reversed(op.contexts):
            if manager is None:
                return ""
            if mode := self._mode(manager):
                return "" if self.switches(op.function) else mode
        return self._decorated(op.function)

    def certain_mode(self, op: Op) -> str:
        """Like `grad_mode`, but empty where an unknown context manager further in may undo it."""
        inner = takewhile(lambda each: each and not self._mode(each), reversed(op.contexts))
        if any(map(self._may_enable, filter(None, inner))) or not (mode := self.grad_mode(op)):
            return ""
        managers = [each for each in op.contexts if each and self._mode(each)]
        if not managers and not self._is_decorated_directly(op.function):
            return ""
        return "" if self._may_be_switched(op, managers[-1].index if managers else 0) else mode

    @memo
    def _is_decorated_directly(self, function: Function) -> bool:
        """Whether the body runs while the decorator's mode is on. A coroutine's runs later."""
        inner = list(takewhile(lambda each: not self._mode(each), reversed(function.decorators)))
        is_deferred = isinstance(function.node, ast.AsyncFunctionDef)
        is_deferred = is_deferred or bool(inner and function.is_generator)
        own = (each for each in inner if each.name not in ("staticmethod", "classmethod"))
        return not is_deferred and not any(map(self._may_enable, own))

    def _may_be_switched(self, op: Op, start: int) -> bool:
        """Whether a call of the project's, since the mode was entered, may have set another."""
        if not self._features.has(Feature.MODE_SWITCHES):
            return False
        calls = (
            each for each in op.function.body.ops[start : horizon(op)] if each.kind is Kind.CALL
        )
        return any(self._may_switch(each) for each in calls)

    def _may_switch(self, call: Op) -> bool:
        is_listing = call.method in torch_ops.MODULE_METHODS | library.CONTAINER_METHODS
        return not (self._symbols.callee(call) or self.as_method(call) or is_listing)

    def is_surely_off(self, op: Op) -> bool:
        return self.certain_mode(op) in _OFF

    def is_grad_off(self, op: Op) -> bool:
        return self.grad_mode(op) in _OFF

    @memo
    def _may_enable(self, manager: Op) -> bool:
        """Whether a context manager that is not a library's may turn autograd on."""
        callee = manager.args[0] if manager.kind is Kind.CALL else manager
        if self._symbols.dotted(callee):
            return False
        files = {file for word in _ENABLING for file in self._project.mentioning(word)}
        homes = [each.module for each in self._symbols.functions(callee)]
        return not files.isdisjoint(homes) if homes else bool(files)

    def _mode(self, manager: Op) -> str:
        callee = manager.args[0] if manager.kind is Kind.CALL else manager
        if not callee.name.endswith(_MODES) and callee.kind is Kind.ATTRIBUTE:
            return ""
        namespace, _, name = self._symbols.dotted(callee).rpartition(".")
        if not namespace.startswith("torch") or name not in _MODES:
            return ""
        flags = [op.literal for op in manager.inputs[1:]]
        if name == "set_grad_enabled":
            return "no_grad" if flags == [False] else "enable_grad"
        return name if flags in ([], [True]) else "enable_grad"

    @memo
    def _decorated(self, function: Function) -> str:
        modes = [mode for op in function.decorators if (mode := self._mode(op))]
        return modes[-1] if modes and not self.switches(function) else ""

    @memo
    def switches(self, function: Function) -> bool:
        """Whether a statement, not a block, sets the mode."""
        named = function.body.named
        calls = (call for name in _ENABLING for op in named.get(name, ()) for call in op.calls())
        return any(
            any(user.method == "enter_context" for user in call.users)
            or (not call.users and bool(call.inputs[1:]))
            for call in calls
        )
