"""Proves that a loop runs at least once, or that the program would raise if it did not."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import chain
from math import prod

from torchmend_codemods.analysis.ir import Kind, Op, dominates, outward
from torchmend_codemods.analysis.loops.callers import arguments
from torchmend_codemods.analysis.loops.fills import Fill, block_of
from torchmend_codemods.analysis.loops.order import Orders
from torchmend_codemods.analysis.loops.sizes import Ref, Size, Sizes, number
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import words

_LAZY = (ast.BoolOp, ast.IfExp, ast.comprehension, ast.Lambda)
_LEAVING = (ast.Return, ast.Raise, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)
_SCOPES = (ast.comprehension, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
_NEEDING_ITEMS = words("max min amax amin argmax argmin")
_ONE = number(1)


class Trips:
    def __init__(self, program: Program, sizes: Sizes, orders: Orders) -> None:
        self._program, self._sizes, self._orders = program, sizes, orders
        self._open: set[object] = set()

    def has_slots(self, fill: Fill) -> bool:
        """Whether the placeholder cannot be empty along the axes that the loop fills."""
        slot = fill.looped[0].slot
        extents = (self._sizes.extent(fill.made, slot.dim + n) for n in range(len(slot.indices)))
        if self._orders.of(fill) and (fill.writes != fill.looped or _needs_a_round(fill)):
            return True
        return all(self._is_positive(fill, each) for each in extents)

    def has_steps(self, fill: Fill) -> bool:
        """Whether the loop writes at least one slot."""
        run = self._orders.run(fill)
        if run is None:
            return self.has_slots(fill)
        return run.length is not None and (
            _needs_a_round(fill) or self._is_positive(fill, run.length)
        )

    def _is_positive(self, fill: Fill, size: Size) -> bool:
        spare = ((size - each).constant for each in chain(self._tested(fill), self._indexed(fill)))
        return any(n is not None and n >= 0 for n in spare) or (self._least(size) or 0) > 0

    def _least(self, size: Size) -> int | None:
        """A lower bound, from the constants that callers and constructors are given."""
        total = 0
        for unknowns, coefficient in size.terms:
            bounds = [self._least_of(each) for each in unknowns if coefficient > 0]
            factors = [each for each in bounds if each is not None and each >= 0]
            if len(factors) != len(unknowns):
                return None
            total += coefficient * prod(factors)
        return total

    def _least_of(self, name: object) -> int | None:
        match name:
            case Ref(op, frame):
                axis = None
            case (Ref(op, frame), int(axis)):
                pass
            case _:
                return None
        sources: list[Op | None] = []
        if op.kind is Kind.PARAMETER:
            sources, frame = arguments(self._program, op), None
        elif op.kind is Kind.PHI:
            sources = list(op.args)
        elif self._program.symbols.callee(op) == "max" and op.args[2:] and axis is None:
            return max(self._sizes.of(each, frame).constant or 0 for each in op.args[1:]) or None
        if not sources or name in self._open:
            return None
        self._open.add(name)
        sizes, bounds = self._sizes, []
        for each in filter(None, sources):
            size = (
                sizes.of(each, frame)
                if axis is None
                else sizes.length(each, each.function.body.last, frame)
                if axis == 0
                else sizes.extent(each, axis, frame)
            )
            if (bound := self._least(size)) is None:
                break
            bounds.append(bound)
        self._open.discard(name)
        return min(bounds) if len(bounds) == len(sources) else None

    def _tested(self, fill: Fill) -> Iterator[Size]:
        """The sizes that an assertion, or an early way out, has shown to be positive."""
        for statement in outward(fill.function, fill.statements[-1]):
            block = block_of(fill.function, statement)
            for earlier in block[: block.index(statement)]:
                if isinstance(earlier, ast.Assert):
                    yield from self._shown(fill, earlier.test, True)
                elif isinstance(earlier, ast.If) and isinstance(earlier.body[-1], _LEAVING):
                    yield from self._shown(fill, earlier.test, False)

    def _shown(self, fill: Fill, test: ast.expr, holds: bool) -> Iterator[Size]:
        at = fill.function.body.at
        match test:
            case ast.BoolOp(operator, values) if isinstance(operator, ast.And) == holds:
                for each in values:
                    yield from self._shown(fill, each, holds)
            case ast.Compare(left, [operator], [right]) if left in at and right in at:
                excess = self._sizes.of(at[left]) - self._sizes.of(at[right])
                lack = number(0) - excess
                positive = {
                    ast.Gt: (excess, lack + _ONE),
                    ast.GtE: (excess + _ONE, lack),
                    ast.Lt: (lack, excess + _ONE),
                    ast.LtE: (lack + _ONE, excess),
                }
                if type(operator) in positive:
                    yield positive[type(operator)][not holds]
                elif isinstance(operator, ast.NotEq if holds else ast.Eq):
                    # The placeholder's own extent cannot be negative.
                    extent = self._sizes.extent(fill.made, fill.looped[0].slot.dim)
                    yield from [extent] * (extent in (excess, lack))

    def _indexed(self, fill: Fill) -> Iterator[Size]:
        """The extents that an integer index or a maximum needs, before the loop or after it."""
        sizes, body, loop = self._sizes, fill.function.body, fill.statements[-1]
        head, later = body.at.get(getattr(loop, "iter", loop)), set(_following(fill))
        for op in body.ops:
            operation = self._program.operation(op) if op.kind is Kind.CALL else None
            is_item = op.kind in (Kind.ITEM, Kind.STORE_ITEM) and isinstance(op.node, ast.Subscript)
            if not is_item and not (operation and operation.name in _NEEDING_ITEMS):
                continue
            if op.statement not in later:
                is_lazy = any(isinstance(node, ast.BoolOp) for node in ast.walk(op.statement))
                if not head or is_lazy or not dominates(op, head):
                    continue
            if operation and operation.subject:
                given = operation.keywords.get("dim") or next(iter(operation.operands[1:]), None)
                axis = sizes.of(given).constant if given else 0
                yield from [sizes.extent(operation.subject, axis)] if axis is not None else []
                continue
            pieces = enumerate(getattr(op.node.slice, "elts", [op.node.slice]))
            axis, piece = next((p for p in pieces if not isinstance(p[1], ast.Slice)), (0, None))
            if piece in body.at and (index := sizes.of(body.at[piece]).constant) is not None:
                whole = op.args[0]
                extent = sizes.extent(whole, axis) if axis else sizes.length(whole, op.index)
                yield extent - number(max(index, -index - 1))


def _following(fill: Fill) -> Iterator[ast.stmt]:
    """The statements that run whole after the loop, where nothing catches what they raise."""
    loop = fill.statements[-1]
    if any(hasattr(s, "handlers") or hasattr(s, "items") for s in outward(fill.function, loop)):
        return
    block = block_of(fill.function, loop)
    for statement in block[block.index(loop) + 1 :]:
        nodes = list(ast.walk(statement))
        if isinstance(statement, _SIMPLE) and not any(isinstance(each, _LAZY) for each in nodes):
            yield statement
        names = {getattr(each, "attr", getattr(each, "id", "")) for each in nodes}
        if any(isinstance(each, _LEAVING) for each in nodes) or names & {"exit", "quit"}:
            return


def _needs_a_round(fill: Fill) -> bool:
    """Whether the code after the loop reads a variable that only the loop binds."""
    function = fill.function
    if fill.made.block.loop or function.outer is None:
        return False
    loop = fill.loops_around(fill.looped[0].statement)[-1]
    parts = (getattr(loop, "target", loop), *loop.body)
    inside = {node for each in parts for node in ast.walk(each)}
    inside -= {node for each in inside if isinstance(each, _SCOPES) for node in ast.walk(each)}
    bound: set[str] = set()
    others = {name for names in function.module.declared.values() for name in names}
    for node in ast.walk(function.node):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            (bound if node in inside else others).add(node.id)
        others.update(getattr(node, field, None) or "" for field in ("arg", "name", "asname"))
    later = (node for statement in _following(fill) for node in ast.walk(statement))
    return any(getattr(node, "id", None) in bound - others for node in later)
