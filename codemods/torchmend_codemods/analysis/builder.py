"""Builds a function's blocks and operations, and keeps track of what each variable holds."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from torchmend_codemods.analysis.ir import Block, Body, Function, Kind, Op

_NO_KEYWORDS: dict[str, Op] = {}


class State(NamedTuple):
    """Where control is at the end of a block."""

    block: Block
    variables: dict[str, Op]
    is_reachable: bool


class Builder:
    def __init__(self, function: Function) -> None:
        self.function, self.body = function, Body()
        self.variables: dict[str, Op] = {}
        self.declared_free: set[str] = set()
        self.contexts: tuple[Op | None, ...] = ()
        self.statement: ast.AST = function.node
        self.is_reachable = True
        self._ops = self.body.ops
        self._block = Block(0, None)
        self._loop: Block | None = None

    def emit(self, kind: Kind, node: Any, name: str = "", args: tuple[Op, ...] = ()) -> Op:
        op = Op()
        op.kind, op.node, op.name, op.args = kind, node, name, args
        op.keywords, op.users, op.contexts = _NO_KEYWORDS, [], self.contexts
        op.function, op.statement, op.block = self.function, self.statement, self._block
        op.index = len(self._ops)
        self._ops.append(op)
        for used in args:
            used.users.append(op)
        return op

    def add_keywords(self, op: Op, keywords: dict[str, Op]) -> None:
        op.keywords = keywords
        for used in keywords.values():
            used.users.append(op)

    def add_inputs(self, phi: Op, inputs: list[Op]) -> None:
        for used in inputs:
            if used is not phi and used not in phi.args:
                phi.args += (used,)
                used.users.append(phi)

    def bind(self, name: str, op: Op) -> None:
        if name in self.declared_free:
            self.emit(Kind.STORE_FREE, op.node, name, (op,))
        else:
            self.body.bindings.setdefault(name, []).append(op)
        self.variables[name] = op

    def leave(self) -> State:
        self._block.end = len(self._ops)
        return State(self._block, self.variables, self.is_reachable)

    def enter(self, sources: list[State], variables: dict[str, Op]) -> Block:
        block = self._block = Block(len(self._ops), self._loop)
        self.variables, self.is_reachable = variables, False
        for source in sources:
            if source.is_reachable:
                self.is_reachable = True
                _connect(source.block, block)
        return block

    def branch(self, source: State) -> None:
        self.enter([source], source.variables.copy())

    def merge(self, sources: list[State], with_variables: bool = True) -> None:
        first, *others = [source for source in sources if source.is_reachable] or sources[:1]
        self.enter(sources, first.variables.copy())
        if not with_variables:
            return
        differing = {
            n for other in others for n, _ in other.variables.items() ^ first.variables.items()
        }
        for name in sorted(differing):
            found = (s.variables[name] for s in (first, *others) if name in s.variables)
            inputs = tuple(dict.fromkeys(found))
            plain = {_unrefined(op) for op in inputs} if len(inputs) > 1 else set(inputs)
            is_one = len(plain) == 1
            node = self.statement
            self.variables[name] = plain.pop() if is_one else self.emit(Kind.PHI, node, "", inputs)

    def open_loop(self) -> Block:
        head = self.enter([self.leave()], self.variables.copy())
        self._loop = head.loop = self._loop or head
        return head

    def close_loop(self, head: Block, repeats: list[State]) -> None:
        for state in repeats:
            _connect(state.block, head)
        if self._loop is head:
            self._loop, head.loop_end = None, len(self._ops)


def _connect(source: Block, target: Block) -> None:
    source.successors.append(target)
    target.predecessors.append(source)


def _unrefined(op: Op) -> Op:
    while op.kind is Kind.NARROW and len(op.args) > 1:
        op = op.args[0]
    return op
