"""Where a function comes to run: by name, as a value that is handed on, or through a protocol."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis.aliases.uses import Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import Scope, moment_after, scope_of
from torchmend_codemods.analysis.graphs.passes import registers_hook
from torchmend_codemods.analysis.tensors.callers import Reference, argument_for
from torchmend_codemods.analysis.tensors.inference import Inference

_PROTOCOLS = ("__call__", "__enter__", "__exit__")


class Invocation(NamedTuple):
    at: ast.AST  # The moment at which the function runs.
    callee: ast.expr
    call: ast.Call | None  # Where it is called with the arguments in sight.
    certain: bool

    @property
    def is_hook(self) -> bool:
        return registers_hook(self.callee)

    def given(self, parameter: ast.arg) -> ast.expr | None:
        """The caller's expression for a parameter."""
        if parameter.arg == scope_of(parameter).self_name:
            is_named = syntax.last_name(self.callee) == scope_of(parameter).name
            return getattr(self.callee, "value", None) if is_named else None
        if self.call:
            return argument_for(parameter, self.call)
        outer = syntax.call_taking(self.callee)
        method = syntax.method_call(outer) if outer else None
        return method[0] if method and method[1] == "apply" else None


class Invocations:
    def __init__(self, inference: Inference, uses: Uses) -> None:
        self._callers, self._uses = inference.callers, uses
        self._known: dict[tuple[Scope, int], list[Invocation]] = {}

    def of(self, function: Scope, max_files: int) -> list[Invocation]:
        if (function, max_files) not in self._known:
            self._known[function, max_files] = list(self._find(function, max_files))
        return self._known[function, max_files]

    def _find(self, function: Scope, max_files: int) -> Iterator[Invocation]:
        if function.name in _PROTOCOLS and function.owner:
            for built in self._callers.references(function.owner, max_files):
                yield from self._of_instance(built.call, function.name) if built.call else ()
            return
        is_generator = any(not isinstance(r, ast.Return) for r in function.index.results)
        for reference in self._callers.references(function, max_files):
            if reference.call is None:
                yield from self._of_value(reference)
            elif reference.certain or _fits(reference.call, function):
                yield Invocation(reference.call, reference.node, reference.call, reference.certain)
                # The rest of a generator runs while its caller goes on.
                for moment in _resumptions(reference.call) if is_generator else ():
                    yield Invocation(moment, reference.node, reference.call, reference.certain)
        for call in self._callers.by_string(function):
            yield Invocation(call, call.func, None, certain=False)

    def _of_value(self, reference: Reference) -> Iterator[Invocation]:
        if not reference.certain and not registers_hook(reference.node):
            return
        ends = [use.node for use in self._uses.of(reference.node)]
        for node in dict.fromkeys([reference.node, *ends]):
            call = syntax.call_of(node)
            yield Invocation(call or syntax.call_taking(node) or node, node, call, True)

    def _of_instance(self, built: ast.Call, protocol: str) -> Iterator[Invocation]:
        for node in (use.node for use in self._uses.of(built)):
            call, outer = syntax.call_of(node), syntax.parent(node)
            if protocol == "__call__" and (at := call or syntax.call_taking(node)):
                yield Invocation(at, node, call, True)
            elif protocol != "__call__" and isinstance(outer, ast.withitem):
                end = moment_after(syntax.statement_of(node))
                yield Invocation(node if protocol == "__enter__" else end, node, None, True)


def _fits(call: ast.Call, method: Scope) -> bool:
    """Whether a call that only shares the method's name could be a call to it."""
    takes_any = isinstance(method.node, syntax.FUNCTIONS) and method.node.args.vararg
    return bool(takes_any) or len(call.args) <= len(method.parameters) - bool(method.self_name)


def _resumptions(call: ast.Call) -> list[ast.AST]:
    statement = syntax.statement_of(call)
    if isinstance(statement, ast.For):
        return [statement.body[0], moment_after(statement)]
    return [moment_after(statement)]
