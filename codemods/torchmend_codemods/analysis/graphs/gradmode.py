"""Where autograd is off, and what can run without it."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.imports import spelled_import
from torchmend_codemods.analysis.code.operations import Operation, alias_chain, detaches, operation
from torchmend_codemods.analysis.code.scopes import Scope, scope_inside, scope_of
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind, Role
from torchmend_codemods.analysis.vocabulary import is_torch, words

_SUSPENDS = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
_NEEDS_AUTOGRAD = words("backward grad enable_grad set_grad_enabled is_grad_enabled checkpoint")
_AUTOGRAD_PACKAGES = ("torch.autograd.functional", "torch.func.", "torch.compile", "torch.jit.")
_PLAIN_PACKAGES = ("numpy.", "math.", "copy.", "random.", "warnings.", "logging.", "collections.")
_PLAIN_METHODS = words("get items keys values append setdefault format index count copy join")
_MAX_CALLS = 3


def switch(node: ast.expr) -> bool | None:
    """The grad mode that a decorator or context manager sets."""
    imported = spelled_import(node.func if isinstance(node, ast.Call) else node)
    name = imported.rpartition(".")[2] if is_torch(imported) else ""
    given = syntax.arguments(node) if isinstance(node, ast.Call) else []
    flag = syntax.literal(given[0]) if given else True
    if name == "set_grad_enabled":
        return flag is not False
    if name == "inference_mode":
        return flag is not True
    return {"no_grad": False, "enable_grad": True}.get(name)


def grad_is_off(node: ast.AST) -> bool:
    """Whether the code around `node` turns autograd off."""
    index = scope_of(node).index
    switches = (
        *index.attributes.get("set_grad_enabled", ()),
        *index.names.get("set_grad_enabled", ()),
    )
    if any((call := syntax.call_of(each)) and syntax.is_discarded(call) for each in switches):
        return False
    for outer in syntax.ancestors(node):
        if isinstance(outer, (ast.Lambda, ast.GeneratorExp, ast.arguments)):
            return False  # Runs at another time.
        if isinstance(outer, ast.With) and syntax.in_block(outer.body, node):
            for item in reversed(outer.items):
                if (mode := switch(item.context_expr)) is not None:
                    return not mode
    function = scope_of(node).node
    decorators = function.decorator_list if isinstance(function, ast.FunctionDef) else ()
    return any(switch(decorator) is False for decorator in decorators)


class GradMode:
    def __init__(self, inference: Inference, features: Features) -> None:
        self._inference, self._features = inference, features
        self._functions: dict[Scope, bool] = {}
        self._depth = 0

    def can_turn_off(self, node: ast.AST) -> bool:
        """Whether evaluating `node` under no_grad loses nothing but the graph of its result."""
        pending = [node]
        while pending:
            part = pending.pop()
            if isinstance(part, _SUSPENDS):
                return False
            if isinstance(part, ast.Call):
                op = operation(part)
                if not self.call_is_plain(op) or (op.writes_subject and self._is_tracked(op)):
                    return False
            elif isinstance(part, ast.Attribute) and not self._attribute_is_plain(part):
                return False
            if not isinstance(part, (ast.Name, ast.Constant)):
                pending += ast.iter_child_nodes(part)
        return True

    def call_is_plain(self, op: Operation) -> bool:
        """Whether the call itself, apart from its arguments, works without autograd."""
        if op.name in _NEEDS_AUTOGRAD or op.imported.startswith(_AUTOGRAD_PACKAGES):
            return False
        if op.tensor_name in vocab.PRODUCTS:
            # Autocast caches a weight's cast, and one made under no_grad has no graph.
            return not self._features.nearby(scope_of(op.call), Feature.AUTOCAST)
        if op.is_torch or op.imported.startswith(_PLAIN_PACKAGES):
            return True
        if op.builtin:
            return op.name not in ("next", "exec", "eval", "map", "filter", "setattr")
        if function := self._inference.function(op.call):
            return self._function_is_plain(function)
        if not op.is_method or self._inference.glance(op.call.func).kind is Kind.NETWORK:
            return False
        listing = op.name.removeprefix("named_") in ("parameters", "buffers", "modules")
        return op.name in vocab.TENSOR_METHODS or op.name in _PLAIN_METHODS or listing

    def _is_tracked(self, write: Operation) -> bool:
        """Whether autograd may be meant to record an in-place call."""
        if write.subject is None:
            return True
        chain = alias_chain(write.subject)
        is_temporary = isinstance(chain[-1], (ast.Call, ast.BinOp))
        if is_temporary or any(map(detaches, chain)):
            return False
        return self._inference.glance(chain[-1]).role is not Role.GRADIENT

    def _attribute_is_plain(self, node: ast.Attribute) -> bool:
        if node.attr in vocab.PARAMETER_MEMBERS:
            cached = self._features.nearby(scope_of(node), Feature.CACHED_PARAMETRIZATION)
            if cached:
                return False
        if node.attr == "data" or node.attr in vocab.TENSOR_METHODS:
            return True
        cls = self._inference.glance(node.value).scope
        fields = self._inference.classes.fields(cls, node.attr) if cls and cls.is_class else []
        if not fields or not isinstance(fields[0].node, syntax.FUNCTIONS) or syntax.call_of(node):
            return True
        getter = scope_inside(fields[0].node)
        return "cached_property" not in getter.decorators and self._function_is_plain(getter)

    def _function_is_plain(self, function: Scope) -> bool:
        if function not in self._functions:
            self._functions[function] = False
            index = function.index
            stores = any(not syntax.is_load(n) for ns in index.attributes.values() for n in ns)
            stores = stores or bool(
                index.item_stores or index.declared_outside or index.definitions
            )
            stores = stores or "append" in index.attributes or "backward" in index.attributes
            wrapped = set(function.decorators) - {"staticmethod", "classmethod", "property"}
            if not stores and wrapped <= {"no_grad"} and self._depth < _MAX_CALLS:
                self._depth += 1
                calls = map(operation, index.calls)
                self._functions[function] = all(map(self.call_is_plain, calls))
                self._depth -= 1
        return self._functions[function]
