"""Who else holds a tensor's storage, and would notice an overwrite in place of a rebinding."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.aliases.uses import Effect, Use, Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import How
from torchmend_codemods.analysis.code.operations import (
    alias_chain,
    aliased_by,
    operation,
    step_name,
)
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module, Scope, definitions, scope_of
from torchmend_codemods.analysis.code.syntax import begin, finish, statement_of
from torchmend_codemods.analysis.layouts.construction import just_built
from torchmend_codemods.analysis.layouts.layouts import Layouts
from torchmend_codemods.analysis.tensors.features import Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import (
    OWNED_BY_NETWORK,
    Kind,
    Role,
    Value,
    may_alias,
)

# Text without any of these cannot get at a module's tensors.
_SIGNS = (
    *(r"\.data\b", r"detach\(", r"state_dict\(", r"\.numpy\(", r"\.set_\(", r"parameters\("),
    *(r"Parameter\(", r"Variable\(", r"\.weight\b", r"\.bias\b", r"\.grad\b", r"buffers\("),
    r"requires_grad",
)
_CANDIDATES = re.compile("|".join(_SIGNS))
_MAKES_ALIAS = (
    vocab.VIEWS | vocab.SPLITS | {"data", "detach", "numpy", "reshape", "flatten", "Variable"}
)


class _Alias(NamedTuple):
    node: ast.expr
    tensor: Value
    last_use: int


class _Aliases:
    """Aliases in source order. Those of a tensor that is made in one known place are indexed."""

    def __init__(self, aliases: Iterable[tuple[ast.expr, Value, int]]) -> None:
        self.all = sorted(map(_Alias._make, aliases), key=lambda alias: begin(alias.node))
        self._general: list[_Alias] = []
        self._by_origin: dict[ast.expr, list[_Alias]] = defaultdict(list)
        for alias in self.all:
            is_pinned = alias.tensor.role in (Role.CREATED, Role.COMPUTED) and alias.tensor.origins
            for origin in alias.tensor.origins if is_pinned else ():
                self._by_origin[origin].append(alias)
            self._general += [] if is_pinned else [alias]

    def that_may_be(self, tensor: Value) -> Iterable[_Alias]:
        if not tensor.origins and tensor.role not in OWNED_BY_NETWORK:
            return self.all
        origins = sorted(tensor.origins, key=begin)
        return chain(*(self._by_origin.get(origin, ()) for origin in origins), self._general)


class Holders:
    def __init__(
        self,
        project: Project,
        features: Features,
        inference: Inference,
        uses: Uses,
        layouts: Layouts,
    ) -> None:
        self._project, self._features, self._inference = project, features, inference
        self._uses, self._layouts = uses, layouts
        self._kept: dict[Module, _Aliases] = {}
        self._lasting: dict[Scope, _Aliases] = {}

    def holder(self, tensor: ast.expr) -> ast.expr | None:
        """An expression that keeps the storage that `tensor` has when it is assigned."""
        scope, value = scope_of(tensor), self._inference.value(tensor).innermost()
        statement = statement_of(tensor)
        loops = syntax.loops_around(tensor)
        built = just_built(tensor, self._inference)
        is_new = built is not None and self._inference.value(built.call).scope is None
        # The next round or the next call finds what this one keeps.
        outlives = not is_new and scope.is_function and self._is_shared(tensor)
        for node, held, last_use in self._lasting_aliases(scope).that_may_be(value):
            is_earlier = begin(node) < begin(statement)
            comes_again = outlives or any(syntax.contains(loop, node) for loop in loops)
            if not is_earlier and not (comes_again and last_use == syntax.FOREVER):
                continue
            around = [loop for loop in loops if not syntax.contains(loop, node)]
            if last_use >= (begin(around[-1]) if around else finish(statement)):
                if statement_of(node) is not statement and may_alias(value, held):
                    return node
        if is_new:
            return None
        for path in self._features.files_with(scope, _SIGNS):
            module = self._project.module(path)
            for node, held, _ in self._kept_in(module).that_may_be(value) if module else ():
                if scope_of(node) is not scope and may_alias(value, held):
                    return node
        return None

    def _is_shared(self, tensor: ast.expr) -> bool:
        """Whether the tensor outlives the call, so that the next call finds this one's aliases."""
        origins = self._inference.value(tensor).innermost().origins
        return not origins or any(scope_of(origin) is not scope_of(tensor) for origin in origins)

    def may_be_view(self, tensor: ast.expr) -> bool:
        value = self._inference.value(tensor).innermost()
        if value.is_view:
            return True
        owns = value.role in OWNED_BY_NETWORK or value.origins
        return not owns and not self._layouts.of(tensor).fresh

    def is_temporary_view(self, tensor: ast.expr) -> bool:
        """Whether `tensor` is a view that is made on the spot, of a tensor that is proved one."""
        is_view = isinstance(tensor, ast.Subscript) or step_name(tensor) in vocab.VIEWS
        is_view = is_view and not isinstance(tensor, ast.Name)
        base = self._inference.value(alias_chain(tensor)[-1])
        return (
            is_view
            and base.kind is Kind.TENSOR
            and bool(base.member or base.origins)
            and base.role is not Role.COMPUTED
        )

    def is_owned(self, value: ast.expr) -> bool:
        """Whether `value` is a new tensor that nothing refers to once its statement has run."""
        if not self._layouts.of(value).fresh:
            return False
        bottom = alias_chain(value)[-1]
        if not isinstance(bottom, ast.Name):
            return not isinstance(bottom, (ast.Attribute, ast.IfExp))
        statement, scope = statement_of(value), scope_of(value)
        if not scope.is_function and scope.captures(bottom.id):
            return False
        for binding in definitions(bottom):
            source = binding.plain_value
            if binding.how is not How.ASSIGNED or source is None or not self.is_owned(source):
                return False
            if syntax.loops_around(binding.node) != syntax.loops_around(value):
                return False
            if binding.is_chained:
                return False
            for use in self._uses.of(source):
                later = scope_of(use.node) is scope and begin(use.node) >= finish(statement)
                escapes = use.effect in (Effect.KEPT, Effect.PASSED, Effect.SAVED)
                if (later and use.effect is not Effect.MEASURED) or (
                    escapes and not syntax.contains(statement, use.node)
                ):
                    return False
        return True

    def _kept_in(self, module: Module) -> _Aliases:
        """The module's aliases that are held while other code runs."""
        if module not in self._kept:
            scopes = module.scopes_matching(_CANDIDATES)
            found = (alias for scope in scopes for alias in self._lasting_aliases(scope).all)
            self._kept[module] = _Aliases(a for a in found if _spans_a_call(a.node, a.last_use))
        return self._kept[module]

    def _lasting_aliases(self, scope: Scope) -> _Aliases:
        """The scope's aliases that outlive their statement."""
        if scope not in self._lasting:
            self._lasting[scope] = _Aliases([*self._aliases(scope), *self._shared(scope)])
        return self._lasting[scope]

    def _aliases(self, scope: Scope) -> Iterator[tuple[ast.expr, Value, int]]:
        attributes = scope.index.attributes
        members = (node for name in sorted(_MAKES_ALIAS) for node in attributes.get(name, ()))
        steps: list[ast.expr] = [
            syntax.call_of(node) or node for node in members if syntax.is_load(node)
        ]
        steps += [
            op.call
            for op in map(operation, scope.index.calls)
            if op.is_torch and op.name != "Parameter"
        ]
        for alias in steps:
            source = aliased_by(alias)
            if source and isinstance(alias_chain(source)[-1], ast.Call):
                if self._layouts.of(source).fresh:
                    continue  # Nothing else has this tensor.
            if source and (not aliased_by(source) or step_name(source) in vocab.CONVERSIONS):
                value = self._inference.value(source).innermost()
                if (
                    value.may_be_tensor
                    and step_name(alias) in _MAKES_ALIAS
                    and (last := self._last_use(alias))
                ):
                    yield alias, value, last
        for alias, source, wrapped in _parts(scope):
            value = self._inference.value(source)
            if value.kind is Kind.TENSOR and (last := self._last_use(alias, wrapped)):
                yield alias, value, last
        for member in attributes.get("state_dict", ()):
            call = syntax.call_of(member)
            owner = self._inference.value(member.value)
            is_optimizer = "optim" in syntax.last_name(member.value).lower()
            if call and not is_optimizer and (last := self._last_use(call, 1)):
                yield call, Value(Kind.NETWORK, origins=owner.origins), last

    def _last_use(self, alias: ast.expr, wrapped: int = 0) -> int:
        statement = statement_of(alias)
        uses = [use for use in self._uses.of(alias, wrapped) if use.effect is not Effect.MEASURED]
        if any(self._keeps(use) for use in uses):
            return syntax.FOREVER
        own = (use.node for use in uses if scope_of(use.node) is scope_of(alias))
        return max((begin(node) for node in own if statement_of(node) is not statement), default=0)

    def _keeps(self, use: Use) -> bool:
        if use.effect is Effect.PASSED:
            return syntax.call_taking(use.node) is not None and not _is_consumed(use.node)
        statement = statement_of(use.node)
        if use.effect is not Effect.KEPT or not isinstance(statement, ast.Assign):
            return use.effect is Effect.KEPT
        # `x.data = y` with an owned y becomes a copy, after which nothing is shared.
        is_data = all(syntax.last_name(target) == "data" for target in statement.targets)
        return not (is_data and self.is_owned(statement.value))

    def _shared(self, scope: Scope) -> Iterator[tuple[ast.expr, Value, int]]:
        """Tensors that are given the storage of another."""
        for node in scope.index.attributes.get("data", ()):
            statement = statement_of(node)
            given = getattr(statement, "value", None)
            if isinstance(node.ctx, ast.Store) and not isinstance(statement, ast.AugAssign):
                if given and not self.is_owned(given):
                    yield from self._both(node, node.value, given)
        for op in map(operation, scope.index.calls):
            if op.name == "set_" and op.subject and op.rest and not self.is_owned(op.rest[0]):
                yield from self._both(op.call, op.subject, op.rest[0])
            elif op.is_torch and op.name in ("Parameter", "from_pretrained") and op.subject:
                if not self.is_owned(op.subject):
                    yield from self._both(op.call, op.call, op.subject)
            elif op.name == "vector_to_parameters" or op.keyword("assign"):
                yield op.call, Value(Kind.NETWORK), syntax.FOREVER

    def _both(
        self, node: ast.expr, taker: ast.expr, giver: ast.expr
    ) -> Iterator[tuple[ast.expr, Value, int]]:
        if (taken := self._inference.value(taker).innermost()).kind is not Kind.OBJECT:
            yield node, taken, syntax.FOREVER
        if (given := self._inference.value(giver).innermost()).kind is Kind.TENSOR:
            yield node, given, syntax.FOREVER


def _parts(scope: Scope) -> Iterator[tuple[ast.expr, ast.expr, int]]:
    """What takes a tensor's rows or storage without a method: alias, tensor and nesting."""
    for item in scope.index.item_loads:
        yield item, item.value, 0
    for op in map(operation, scope.index.calls):
        if op.subject and (op.builtin in vocab.SEQUENCE_BUILTINS or op.imported == "copy.copy"):
            yield op.call, op.subject, bool(op.builtin)
    for name in scope.index.names:
        for binding in scope.bindings(name):
            is_row = binding.how is How.ITERATED or binding.path
            if is_row and binding.value and not isinstance(binding.value, ast.Call):
                yield binding.value, binding.value, 1


def _is_consumed(given: ast.expr) -> bool:
    """Whether unseen code that takes `given` is a plain procedure, such as a kernel."""
    call = syntax.call_taking(given)
    return call is not None and syntax.is_discarded(call) and not operation(call).is_method


def _spans_a_call(alias: ast.expr, last_use: int) -> bool:
    """Whether other code can run while a function holds `alias`."""
    if last_use == syntax.FOREVER:
        return True
    loops = [finish(loop) for loop in syntax.loops_around(alias)]
    calls = (c for c in scope_of(alias).index.calls if finish(alias) <= begin(c))
    repeated = (c for c in calls if begin(c) < last_use or (syntax.loops_around(c) and not loops))
    return any(
        not (op.is_torch or op.builtin or op.tensor_name in vocab.TENSOR_METHODS)
        for op in map(operation, repeated)
    )
