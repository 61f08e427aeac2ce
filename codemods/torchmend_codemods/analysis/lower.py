"""Lowers the statements of one function to operations. Nested functions wait until asked for."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torchmend_codemods.analysis.builder import State
from torchmend_codemods.analysis.expressions import Expressions, holder
from torchmend_codemods.analysis.ir import Block, Body, Function, Kind, Op

_RESULT = "<result>"  # Holds a returned value while `finally` and `with` blocks are left.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def lower(function: Function) -> Body:
    return _Statements(function).run()


class _Statements(Expressions):
    _handlers: ClassVar[dict[type, Any]] = {}

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._breaks: list[State] = []
        self._continues: list[State] = []
        self._returns: list[State] = []
        self._raises: list[State] = []
        self._cleanups = 0
        self._outer: ast.stmt | None = None

    def run(self) -> Body:
        node = self.statement = self.function.node
        self.emit(Kind.OPAQUE, node)  # The entry, which `dominates` looks for.
        if isinstance(node, (ast.Module, ast.ClassDef)):
            self.suite(node.body)
        else:
            self._parameters(node.args)
            if isinstance(node, ast.Lambda):
                self._leave(self.value(node.body), node)
            else:
                self.suite(node.body)
        self.merge([self.leave(), *self._returns], with_variables=False)
        self.statement = node
        self.body.last = self.emit(Kind.OPAQUE, node).index
        self.leave()
        return self.body

    def _parameters(self, given: ast.arguments) -> None:
        spread = (given.vararg, given.kwarg)
        for each in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg):
            if each:
                op = self.emit(Kind.PARAMETER, each, "*" if each in spread else each.arg)
                self.body.parameters[each.arg] = op
                self.bind(each.arg, op)

    def suite(self, statements: Sequence[ast.stmt]) -> None:
        outer = self._outer
        for statement in statements:
            if outer:
                self.body.outer[statement] = outer
            self._outer = self.statement = statement
            if handler := self._handlers.get(type(statement)):
                handler(self, statement)
        self._outer = outer
        self.statement = outer or self.function.node

    def _Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value or (self.function.is_class and isinstance(node.target, ast.Name)):
            value = self.value(node.value) if node.value else self.emit(Kind.OPAQUE, node)
            if value.statement is node:  # An older value may be something else on another path.
                self.body.annotations[value] = node.annotation
            self.assign(node.target, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        old = self.value(node.target)
        new = self.operator(node, node.op, (old, self.value(node.value)), in_place=True)
        if isinstance(node.target, ast.Attribute):
            self.emit(Kind.STORE_ATTRIBUTE, node, old.name, (old.args[0], new))
        elif isinstance(node.target, ast.Subscript):
            self.store_item(node, node.target.value, (old.args[0], new, old.args[1]), old.name)
        else:
            self.assign(node.target, new)

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                self.value(target)
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
                self.empty(target.value)

    def _Return(self, node: ast.Return) -> None:
        self._leave(self.value(node.value) if node.value else None, node)

    def _leave(self, value: Op | None, node: ast.AST) -> None:
        if value and self._cleanups:
            self.variables[_RESULT] = value
        elif value:
            self.body.exits.append(self.emit(Kind.RETURN, node, "", (value,)))
        self._jump(self._returns)

    def _jump(self, target: list[State]) -> None:
        target.append(self.leave())
        self.enter([], self.variables.copy())

    def _Raise(self, node: ast.Raise) -> None:
        if node.exc:
            self.value(node.exc)
        self._jump(self._raises)

    def _Break(self, node: ast.Break) -> None:
        self._jump(self._breaks)

    def _Continue(self, node: ast.Continue) -> None:
        self._jump(self._continues)

    def _Assert(self, node: ast.Assert) -> None:
        self.emit(Kind.ASSERT, node, "", (self.value(node.test),))
        self.narrow(node.test, True)
        if node.msg:
            self.value(node.msg)

    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        if self.function.outer:
            self.declared_free.update(node.names)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.bind(alias.asname or name, self.emit(Kind.IMPORT, alias, name))

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        package = "." * node.level + (f"{node.module}." if node.module else "")
        for alias in node.names:
            op = self.emit(Kind.IMPORT, alias, package + alias.name)
            self.bind(alias.asname or alias.name, op)

    def _FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> None:
        self.bind(node.name, self.define(node))

    def _If(self, node: ast.If) -> None:
        self.value(node.test)
        start, ends = self.leave(), []
        for holds, suite in ((True, node.body), (False, node.orelse)):
            self.branch(start)
            self.narrow(node.test, holds)
            self.suite(suite)
            ends.append(self.leave())
        self.merge(ends)

    def _Match(self, node: ast.Match) -> None:
        subject = self.value(node.subject)
        ends = [start := self.leave()]
        for case in node.cases:
            self.branch(start)
            for pattern in ast.walk(case.pattern):
                if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
                    self.bind(name, self.emit(Kind.NARROW, pattern, "", (subject,)))
            if case.guard:
                self.value(case.guard)
            self.suite(case.body)
            ends.append(self.leave())
        self.merge(ends)

    def _For(self, node: ast.For | ast.While) -> None:
        iterable = None if isinstance(node, ast.While) else self.value(node.iter)
        outer = self._breaks, self._continues
        breaks: list[State] = []
        continues: list[State] = []
        self._breaks, self._continues = breaks, continues
        head: Block = self.open_loop()
        changed = sorted(self.variables.keys() & set(_assigned([node])))
        phis = {name: self.emit(Kind.PHI, node, "", (self.variables[name],)) for name in changed}
        self.variables.update(phis)
        if isinstance(node, ast.While):
            self.value(node.test)
        self.branch(tested := self.leave())
        if iterable and not isinstance(node, ast.While):
            self.iterate(node.target, iterable)
        self.suite(node.body)
        repeats = [state for state in (self.leave(), *continues) if state.is_reachable]
        self.close_loop(head, repeats)
        for name, phi in phis.items():
            self.add_inputs(phi, [state.variables[name] for state in repeats])
        self._breaks, self._continues = outer
        # What the loop alone defines is defined after it too.
        later = {name: op for state in repeats for name, op in state.variables.items()}
        self.branch(tested._replace(variables=later | tested.variables))
        self.suite(node.orelse)
        is_endless = isinstance(node, ast.While) and getattr(node.test, "value", 0) is True
        self.merge([self.leave(), *breaks][bool(is_endless and breaks) :])

    def _Try(self, node: ast.Try) -> None:
        returns = self._open_cleanup() if node.finalbody else None
        self.branch(start := self.leave())
        bindings, raised = self.body.bindings, len(self._raises)
        earlier = {name: len(bindings.get(name, ())) for name in _assigned(node.body)}
        self.suite(node.body)
        self.branch(tried := self.leave())
        raises = self._raises[raised:]
        passed = {name: bindings.get(name, [])[count:-1] for name, count in earlier.items()}
        self.suite(node.orelse)
        ends = [self.leave()]
        for handler in node.handlers:
            self.merge([start, tried, *raises])
            for name, values in passed.items():
                if values and name in self.variables:
                    inputs = (self.variables[name], *values)
                    self.variables[name] = self.emit(Kind.PHI, handler, "", inputs)
            if handler.name:
                self.bind(handler.name, self.emit(Kind.OPAQUE, handler, "exception"))
            self.suite(handler.body)
            ends.append(self.leave())
        self.merge(ends)
        if returns is not None:
            self._close_cleanup(returns, node, node.finalbody, [])

    def _With(self, node: ast.With) -> None:
        outer, managers, returns = self.contexts, [], self._open_cleanup()
        for item in node.items:
            managers.append(manager := self.value(item.context_expr))
            entered = self.emit(Kind.ENTER, item.context_expr, "", (manager,))
            self.contexts += (manager,)
            if item.optional_vars:
                self.assign(item.optional_vars, entered)
        self.suite(node.body)
        self.contexts = outer
        self._close_cleanup(returns, node, [], managers)

    def _open_cleanup(self) -> list[State]:
        outer, self._returns = self._returns, []
        self._cleanups += 1
        return outer

    def _close_cleanup(
        self, outer: list[State], node: ast.stmt, suite: list[ast.stmt], managers: list[Op]
    ) -> None:
        """Run what ends a block, on the way on and on the way of each `return` inside."""
        returns, self._returns = self._returns, outer
        self._cleanups -= 1
        goes_on = self.is_reachable
        if returns:
            self.merge([self.leave(), *returns])
        result = self.variables.pop(_RESULT, None)
        self.suite(suite)
        for manager in reversed(managers):
            self.emit(Kind.EXIT, node, "", (manager,))
        if returns:
            self.branch(cleaned := self.leave())
            self._leave(result, node)
            if goes_on:
                self.branch(cleaned)


_SAME_AS = {
    "AsyncFunctionDef": "FunctionDef",
    "ClassDef": "FunctionDef",
    "Nonlocal": "Global",
    "AsyncFor": "For",
    "While": "For",
    "AsyncWith": "With",
    "TryStar": "Try",
}
for _kind in ast.stmt.__subclasses__():
    _name = "_" + _SAME_AS.get(_kind.__name__, _kind.__name__)
    _Statements._handlers[_kind] = getattr(_Statements, _name, None)


def _assigned(statements: Sequence[Any]) -> Iterator[str]:
    """The variables that the statements may rebind or fill."""
    for node in statements:
        if isinstance(node, _DEFINITIONS):
            yield node.name
            continue
        targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
        targets += [item.optional_vars for item in getattr(node, "items", ())]
        for own in (getattr(node, "value", None), getattr(node, "test", None)):
            targets.append(own.target if isinstance(own, ast.NamedExpr) else None)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = node.value.func
            if isinstance(method, ast.Attribute) and method.attr in Expressions.FILLING:
                targets.append(holder(method.value))
        while targets:
            target = targets.pop()
            if isinstance(target, ast.Name):
                yield target.id
            elif isinstance(target, (ast.Subscript, ast.Starred)):
                targets.append(target.value)
            elif isinstance(target, ast.IfExp):
                targets += (target.body, target.orelse)
            else:
                targets += getattr(target, "elts", ())
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            yield from _assigned(getattr(node, field, ()))
