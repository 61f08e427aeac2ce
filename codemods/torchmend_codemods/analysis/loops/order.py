"""Proves that a loop writes slots one after the other, and whether those are all the slots."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from torchmend_codemods.analysis.calls import is_spread
from torchmend_codemods.analysis.ir import Kind, Op, identity
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.fills import LOOPS, Fill, Slot, Write
from torchmend_codemods.analysis.loops.sizes import Size, Sizes, number, unknown
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import METADATA
from torchmend_codemods.analysis.values import TENSORS, Instance, Is, is_only, is_open, kinds

_ZERO, _ONE = number(0), number(1)


class Count(NamedTuple):
    """A loop's variable takes the values of `range(start, stop, step)`, perhaps backwards."""

    variable: Size
    start: Size
    stop: Size
    step: Size = _ONE
    is_reversed: bool = False


class Order(NamedTuple):
    is_reversed: bool = False
    skips_first: bool = False  # Slot 0 keeps what it was allocated with.
    has_ragged_end: bool = False  # The last chunk may be shorter.


class Run(NamedTuple):
    """Slots that are written in rising order, of which there may be fewer than the tensor has."""

    start: int
    length: Size | None  # None where a `break` or a branch decides it.


class Orders:
    def __init__(self, program: Program, sizes: Sizes) -> None:
        self._program, self._sizes = program, sizes

    @memo
    def run(self, fill: Fill) -> Run | None:
        at, last = fill.function.body.at, fill.statements[-1]
        statements = [write.statement for write in fill.looped]
        loops: list[ast.stmt] = []
        starts, length = set[int | None](), None
        for write in fill.looped:
            (loop, *inner), index = fill.loops_around(write.statement), write.slot.indices[0]
            count = self._count(fill, loop)
            if not count or count.is_reversed or count.step != _ONE or inner:
                return None
            is_skipping = any(isinstance(each, ast.Continue) for each in jumps(loop.body))
            if write.slot.is_chunk or is_skipping or _times(loop.body, statements) != {1}:
                return None
            starts.add((count.start + self._sizes.of(at[index]) - count.variable).constant)
            loops += [loop] * (loop not in loops)
            if loop is last and not any(jumps(loop.body)):
                length = count.stop - count.start
        inside = set(ast.walk(last))
        # Several loops must be alternatives, and any other write must come before them.
        if {write for write in fill.writes if write.statement in inside} != set(fill.looped):
            return None
        start = starts.pop()
        if starts or start is None or start < 0 or 2 in _times([last], loops):
            return None
        return Run(start, length)

    @memo
    def of(self, fill: Fill) -> Order | None:
        at, size = fill.function.body.at, self._sizes.of
        first, *others = fill.looped
        slot, loops = first.slot, fill.loops_around(first.statement)
        statements = [write.statement for write in fill.looped]
        if len(loops) != len(slot.indices) or _times([fill.statements[-1]], statements) != {1}:
            return None
        if any(fill.loops_around(write.statement) != loops for write in others):
            return None
        if any(ast.dump(write.slot.node) != ast.dump(slot.node) for write in others):
            return None
        counts = [count for loop in loops if (count := self._count(fill, loop))]
        if any(any(jumps(loop.body)) for loop in loops):
            return None
        if len(counts) != len(loops) or loops[0] is not fill.statements[-1]:
            return None
        if self._may_reread(fill.made, *(at[vars(loop)["iter"]] for loop in loops)):
            return None
        early = [write for write in fill.writes if write not in fill.looped]
        extents = [self._sizes.extent(fill.made, slot.dim + n) for n in range(len(loops))]
        if isinstance(slot.indices[0], ast.Slice):
            is_alone = len(loops) == 1 and not (others or early or fill.reads)
            return self._tiling(fill, slot.indices[0], counts[0], extents[0]) if is_alone else None
        starts: list[int | None] = []
        for index, count, extent in zip(slot.indices, counts, extents, strict=True):
            shift = size(at[index]) - count.variable
            if shift.constant is None or count.step != _ONE or count.stop + shift != extent:
                return None
            if any(size(at[each.slot.indices[len(starts)]]) != size(at[index]) for each in others):
                return None
            starts.append((count.start + shift).constant)
        is_reversed = any(count.is_reversed for count in counts)
        if len(loops) > 1 or is_reversed:
            is_simple = set(starts) == {0} and not (early or fill.reads)
            return Order(is_reversed) if is_simple and not (is_reversed and loops[1:]) else None
        for position, write in enumerate(early):
            is_next = size(at[write.slot.indices[0]]) == number(position)
            if not is_next or write.statement not in fill.statements[:-1]:
                return None
        skips_first = starts[0] == 1 and not early
        if starts[0] != len(early) + skips_first:
            return None
        is_behind = all(self._is_written(fill, read, starts[0] or 0) for read in fill.reads)
        return Order(skips_first=skips_first) if is_behind else None

    def _may_reread(self, *sized: Op) -> bool:
        """Whether they read one attribute twice, with code in between that may set it."""
        program, parts, by_name = self._program, list(sized), dict[str, list[int]]()
        for op in parts:
            is_known = program.operation(op) or program.symbols.callee(op)
            is_onward = is_known or op.kind not in (Kind.CALL, Kind.PHI)
            parts += [each for each in op.inputs if is_onward and each not in parts]
            if op.kind is Kind.ATTRIBUTE and op.name not in METADATA and not any(op.calls()):
                by_name.setdefault(op.name, []).append(op.index)
        ops = sized[0].function.body.ops
        return any(
            any(map(program.may_run_project, ops[min(reads) : max(reads)]))
            and self._sizes.surgery.may_set(name)
            for name, reads in by_name.items()
        )

    def has_distinct_slots(self, fill: Fill) -> bool:
        """Whether no slot is written twice."""
        at, size = fill.function.body.at, self._sizes.of
        by_index: dict[Size, list[Write]] = {}
        for write in fill.writes:
            by_index.setdefault(size(at[write.slot.indices[0]]), []).append(write)
        ranges = [self._range(fill, index, writes) for index, writes in by_index.items()]
        known = [each for each in ranges if each]
        return len(known) == len(ranges) and all(
            any((gap.constant or 0) > 0 for gap in (one[0] - other[1], other[0] - one[1]))
            for one, other in combinations(known, 2)
        )

    def _range(self, fill: Fill, index: Size, writes: list[Write]) -> tuple[Size, Size] | None:
        """The first and the last slot of writes with one index, if they reach none twice."""
        loops = fill.loops_around(writes[0].statement)
        if loops[1:] or any(fill.loops_around(each.statement) != loops for each in writes):
            return None
        if 2 in _times(fill.statements, [each.statement for each in writes]):
            return None
        if not loops:
            extent = self._sizes.extent(fill.made, writes[0].slot.dim)
            return (index + extent,) * 2 if (index.constant or 0) < 0 else (index, index)
        count = self._count(fill, loops[0])
        if not count or not self._is_fixed(fill, writes[0].slot.indices[0]):
            return None
        first, last = count.start, count.stop - _ONE
        if not (shift := index - count.variable).has(count.variable):
            return shift + first, shift + last
        shift = index + count.variable
        return None if shift.has(count.variable) else (shift - last, shift - first)

    def _is_fixed(self, fill: Fill, index: ast.expr) -> bool:
        """Whether the index is a sum of the loop's variable, and of what the loop leaves alone."""
        parts = [fill.function.body.at[index]]
        for op in parts:
            if op.kind is Kind.OPERATOR and op.name in ("add", "sub", "neg"):
                parts += map(identity, op.args)
            elif op.block.loop and op.index in fill.region and op.kind is not Kind.CONSTANT:
                if op.kind is not Kind.ELEMENT and op.name != "count":
                    return False
        return True

    def _is_written(self, fill: Fill, read: Slot, start: int) -> bool:
        """Whether the list holds the slot by the time of the read."""
        at, size, write = fill.function.body.at, self._sizes.of, fill.looped[-1]
        op, index = at[read.node], size(at[read.indices[0]])
        if fill.statements[-1] not in fill.loops_around(op.statement):
            done = [each for each in fill.writes if each.op.index < op.index]
            return index.constant is not None and 0 <= index.constant < len(done)
        lag = (size(at[write.slot.indices[0]]) - index).constant
        if lag is None:
            return index.constant is not None and 0 <= index.constant < start
        return 0 < lag <= start or (lag == 0 and op.index > write.op.index)

    def _tiling(self, fill: Fill, piece: ast.Slice, count: Count, extent: Size) -> Order | None:
        at, size = fill.function.body.at, self._sizes.of
        if not piece.lower or not piece.upper or piece.step or count.is_reversed:
            return None
        lower, upper = size(at[piece.lower]), identity(at[piece.upper])
        ends = {size(upper)}
        if self._program.symbols.callee(upper) == "min":
            ends = {size(each) for each in upper.inputs[1:]} - {extent}
        if len(ends) != 1 or count.start != _ZERO:
            return None
        width = ends.pop() - lower
        if lower == count.variable and width == count.step and count.stop == extent:
            return Order(has_ragged_end=width != _ONE)
        is_even = lower == count.variable * width and count.stop * width == extent
        return Order() if is_even and count.step == _ONE else None

    def _count(self, fill: Fill, loop: ast.stmt) -> Count | None:
        if not isinstance(loop, ast.For) or loop.orelse:
            return None
        body, size = fill.function.body, self._sizes.of
        source, is_reversed = self._unwrapped(body.at[loop.iter]), False
        if self._program.symbols.callee(source) == "reversed" and source.statement is loop:
            source, is_reversed = identity(source.args[-1]), True
        name = self._program.symbols.callee(source)
        target = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
        bound = body.bindings.get(getattr(target, "id", ""), ())
        variable = next((size(op) for op in bound if op.node is target), None)
        given = source.args[1:]
        if variable is None or not given or any(map(is_spread, given)):
            return None
        if name == "enumerate" and source.statement is loop and target is not loop.target:
            first = source.argument(1, "start")
            start, items = size(first) if first else _ZERO, self._unwrapped(given[0])
            is_counted = self._yields_its_length(items)
            length = self._sizes.length(items, source.index) if is_counted else unknown(source)
            return Count(variable, start, start + length)
        if name != "range":
            return None
        bounds = [size(each) for each in given]
        start, stop, step = (*[_ZERO] * (len(bounds) == 1), *bounds, _ONE)[:3]
        if step == number(-1):
            return Count(variable, stop + _ONE, start + _ONE, _ONE, not is_reversed)
        return Count(variable, start, stop, step, is_reversed)

    def _yields_its_length(self, items: Op) -> bool:
        """Whether iterating gives `len` items. A loader or a project's class may skip some."""
        program = self._program
        value = kinds(passed(program, items))
        if any(isinstance(atom, Instance) for atom in value):
            return False
        if is_open(value) or program.may_be_exchanged(items):
            if program.classes.methods_named("__iter__"):
                return False
        is_own = is_only(value, TENSORS) or not program.project.mentioning("__len__")
        is_layers = bool(value) and not {Is.UNKNOWN, Is.CONTAINER} & value
        files = program.project.mentioning("__len__")
        has_samplers = any(file.has("def __iter__") for file in files)
        return is_own or is_layers or not (Is.UNKNOWN in value or has_samplers)

    def _unwrapped(self, op: Op) -> Op:
        op = identity(op)
        is_bar = self._program.symbols.callee(op).endswith(".tqdm") and op.args[1:]
        return identity(op.args[1]) if is_bar else op


def _times(block: Sequence[ast.stmt], writes: list[ast.stmt]) -> set[int]:
    """How many of the writes one round of the loops may run."""
    totals = {0}
    for statement in block:
        own = {0}
        if statement in writes:
            own = {writes.count(statement)}
        elif isinstance(statement, ast.If):
            own = _times(statement.body, writes) | _times(statement.orelse, writes)
        elif isinstance(statement, (ast.With, ast.For)):
            own = _times(statement.body, writes)
        elif hasattr(statement, "body") or isinstance(statement, ast.Match):
            own = {2 * any(node in writes for node in ast.walk(statement))}
        totals = {min(a + b, 2) for a in totals for b in own}
    return totals


def jumps(block: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    """The `break` and `continue` statements that leave a block."""
    for node in block:
        if isinstance(node, (ast.Break, ast.Continue)):
            yield node
        elif isinstance(node, LOOPS):
            yield from jumps(node.orelse)
        elif not isinstance(node, ast.expr):
            yield from jumps(list(ast.iter_child_nodes(node)))
