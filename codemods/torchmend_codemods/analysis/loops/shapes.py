"""Symbolic shapes, through torch's operations and layers and the project's functions.

A dimension is a set of sizes, each of which it equals unless that size is 1. That is what
broadcasting keeps, and it is enough: a value that fits into a slot cannot be larger than the slot.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, dominates, identity, uses
from torchmend_codemods.analysis.loops import allocations, layers
from torchmend_codemods.analysis.loops.sizes import Frame, Ref, Size, Sizes, number
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import Operation, words
from torchmend_codemods.analysis.values import NUMBER, is_only

Dim = frozenset[Size]
_ANY: Dim = frozenset()
_UNCHANGED = allocations.CONVERSIONS | words(
    "contiguous detach data softmax log_softmax dropout layer_norm normalize cumsum cumprod flip "
    "roll tril triu Variable Parameter requires_grad_ long clone"
)
_REDUCING = words("sum mean prod logsumexp amax amin argmax argmin")


class Shape(NamedTuple):
    """The last dimensions of a tensor. Unless it `is_whole`, there may be more before them."""

    dims: tuple[Dim, ...] = ()
    is_whole: bool = False

    def with_last(self, dim: Dim) -> Shape:
        return Shape((*self.dims[:-1], dim), self.is_whole)


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    columns = zip_longest(*(each.dims[::-1] for each in shapes), fillvalue=_ANY)
    dims = [_ANY.union(*column) for column in columns]
    return Shape(tuple(dims[::-1]), all(each.is_whole for each in shapes))


def _either(a: Shape, b: Shape) -> Shape:
    dims = [one & other for one, other in zip(a.dims[::-1], b.dims[::-1], strict=False)]
    return Shape(tuple(dims[::-1]), a.is_whole and b.is_whole and len(a.dims) == len(b.dims))


def _join(shapes: Iterable[Shape]) -> Shape:
    found = None
    for shape in shapes:
        found = shape if found is None else _either(found, shape)
        if found == Shape():
            break
    return found or Shape()


class Shapes:
    """The shapes in the loop that follows `start`, an allocation, and ends at the index `end`."""

    def __init__(self, program: Program, sizes: Sizes, start: Op, end: int) -> None:
        self._program, self._sizes, self._start, self._end = program, sizes, start, end
        self._known: dict[tuple[Ref, tuple[int, ...]], Shape] = {}
        self._open: set[tuple[Ref, tuple[int, ...]]] = set()

    def of(self, op: Op, frame: Frame | None = None, part: tuple[int, ...] = ()) -> Shape:
        """The shape of the value, or of what indexing it with each of `part` gives."""
        ref = self._sizes.resolve(op, frame)
        if (ref, part) not in self._known:
            if (ref, part) in self._open:
                return Shape()
            self._open.add((ref, part))
            is_reshaped = self._sizes.reshapes(ref.op.function)
            shape = Shape() if is_reshaped else self._find(ref, part)
            self._open.discard((ref, part))
            self._known[ref, part] = shape if part or is_reshaped else self._with_own(ref, shape)
        return self._known[ref, part]

    def _with_own(self, ref: Ref, shape: Shape) -> Shape:
        """Add the sizes that the code may have read from this very tensor."""
        if not shape.is_whole and (rank := self._unpacked_rank(ref.op)):
            shape = Shape((*[_ANY] * rank, *shape.dims)[-rank:], True)
        rank, dims = len(shape.dims), []
        for at, dim in enumerate(shape.dims):
            axes = [at - rank, at] if shape.is_whole else [at - rank]
            dims.append(dim | {self._sizes.extent(ref.op, axis, ref.frame) for axis in axes})
        return Shape(tuple(dims), shape.is_whole)

    def _unpacked_rank(self, op: Op) -> int:
        """The rank that `a, b, c = x.shape` has shown by the time of the loop."""
        for user, _ in uses(op) if op.function is self._start.function else ():
            for shape in (user, *user.calls()) if user.name in ("shape", "size") else ():
                parts = [each for each in shape.users if each.kind is Kind.UNPACK]
                if parts and parts[0].name == "0" and dominates(parts[0], self._start):
                    return sum(each.statement is parts[0].statement for each in parts)
        return 0

    def _find(self, ref: Ref, part: tuple[int, ...]) -> Shape:
        (op, frame), program = ref, self._program
        if op.kind is Kind.PHI:
            return self._merged(ref, part)
        if op.kind is Kind.COLLECT:
            is_there = op.name == "tuple" and part and part[0] < len(op.args)
            return self.of(op.args[part[0]], frame, part[1:]) if is_there else Shape()
        if op.kind in (Kind.UNPACK, Kind.ITEM) and op.name.isdigit() and len(part) < 4:
            if op.kind is Kind.UNPACK or type(op.args[1].literal) is int:
                return self.of(op.args[0], frame, (int(op.name), *part))
        operation = program.operation(op)
        if op.kind is Kind.CALL and not operation and not program.symbols.callee(op):
            return self._called(ref, part)
        if part:
            return _rows(self.of(op, frame), len(part))
        if op.kind is Kind.ELEMENT and self._is_tensor(op.args[0], frame):
            return _rows(self.of(op.args[0], frame), 1)
        if is_only(program.local_value(op), NUMBER):
            return Shape((), True)
        if op.kind is Kind.PARAMETER and frame is None:
            if program.features.has(Feature.FORWARD_HOOKS, Feature.INPUT_HOOKS):
                return Shape()
            # Callers show the rank. Their sizes are not this function's.
            given = program.graph.arguments(op)
            shape = _join(self.of(each) if each else Shape() for each in given)
            return Shape((_ANY,) * len(shape.dims), shape.is_whole)
        return self._computed(ref, operation) if operation and operation.subject else Shape()

    def _is_tensor(self, op: Op, frame: Frame | None) -> bool:
        return bool(self.of(op, frame).dims)

    def _merged(self, ref: Ref, part: tuple[int, ...]) -> Shape:
        phi, frame = ref
        if not isinstance(phi.node, (ast.For, ast.While)):
            return _join(self.of(each, frame, part) for each in phi.args)
        is_ours = frame is None and phi.function is self._start.function
        is_ours = is_ours and self._start.index < phi.index <= self._end
        shape, known = self.of(phi.args[0], frame, part), self._known
        if not is_ours:
            # A size may mean something else in each round of another loop.
            shape = Shape((_ANY,) * len(shape.dims), shape.is_whole)
        waiting = self._open
        while True:
            # Go round the loop with this guess, and widen it until it holds.
            self._known = {**known, (ref, part): shape}
            self._open = {each for each in waiting if each[0].op.kind is Kind.PARAMETER}
            wider = _join([shape, *(self.of(each, frame, part) for each in phi.args[1:])])
            self._known, self._open = known, waiting
            if wider == shape:
                return shape
            shape = wider

    def _called(self, ref: Ref, part: tuple[int, ...]) -> Shape:
        call, frame = ref
        if self._program.features.has(Feature.FORWARD_HOOKS):
            return Shape()
        built = self._sizes.resolve(call.args[0], frame)
        is_layer = layers.name_of(self._program, built.op) and call.args[1:]
        if is_layer and not self._sizes.surgery.swaps_layers:
            state = call.argument(1, "hx")
            return self._through(built, self.of(call.args[1], frame), state, frame, part)
        callees = layers.functions(self._program, self._sizes, call) or []
        outer = frame
        while outer and all(outer.function is not each.function for each in callees):
            outer = outer.outer
        return _join(
            self.of(leaving.args[0], Frame(each.function, each, frame), part)
            for each in ([] if outer else callees)
            for leaving in each.function.body.exits
        )

    def _through(
        self, layer: Ref, given: Shape, state: Op | None, frame: Frame | None, part: tuple[int, ...]
    ) -> Shape:
        """What a layer, by the call that built it, makes of an input."""
        name = layers.name_of(self._program, layer.op)
        argument = layers.WIDTHS.get(name)
        size = layer.op.argument(1, argument) if argument else None
        width = frozenset([self._sizes.of(size, layer.frame)]) if size else _ANY
        if name.endswith("Cell"):
            own = (0,) * (name == "LSTMCell")
            before = self.of(state, frame, own) if state else Shape()
            shape = _broadcast([given.with_last(width), before])
            shape = Shape(shape.dims, given.is_whole or before.is_whole)
            return _rows(shape, len(part) - len(own)) if len(part) >= len(own) else Shape()
        if name in torch_ops.RECURRENT_LAYERS:
            is_plain = not {"bidirectional", "proj_size", "**"} & layer.op.keywords.keys()
            shape = given.with_last(width if is_plain and len(layer.op.args) < 8 else _ANY)
            return _rows(shape, len(part) - 1) if part[:1] == (0,) else Shape()
        if layers.is_fixed_sequence(self._program, self._sizes, layer.op):
            for each in layer.op.args[1:]:
                given = self._through(self._sizes.resolve(each, layer.frame), given, None, None, ())
        elif name == "Linear":
            given = given.with_last(width)
        elif name == "Embedding":
            given = Shape((*given.dims, width), given.is_whole)
        elif name not in layers.SAME_SHAPE:
            return Shape()
        return _rows(given, len(part))

    def _computed(self, ref: Ref, operation: Operation) -> Shape:
        (op, frame), name, program = ref, operation.plain_name, self._program
        made, operands = allocations.allocation(program, op), operation.operands
        listed = made.sizes if made else None
        if name in ("view", "reshape", "expand"):
            listed = allocations.listed_sizes(program, operands[1:]) or None
        elif name in ("zeros", "ones", "rand", "randn"):
            listed = allocations.listed_sizes(program, operands)
        if listed is not None:
            return Shape(tuple(frozenset([self._sizes.of(each, frame)]) for each in listed), True)
        if made and made.shaped_like:
            return self.of(made.shaped_like, frame)
        if not operands:
            return Shape()
        if name in ("expand_as", "view_as"):
            return self.of(operands[-1], frame)
        if "e" in operation.letters and name not in ("max", "min", "equal", "frexp"):
            if name != "where" or len(operands) == 3:
                return _broadcast([self.of(each, frame) for each in operation.inputs])
        if (name in torch_ops.REDUCTIONS and len(operation.inputs) == 1) or name == "dot":
            return Shape((), True)
        first = self.of(operands[0], frame)
        if name in _UNCHANGED:
            return first
        if name == "index":
            return self._indexed(ref, first)
        if name in ("matmul", "mm", "bmm") and operands[1:]:
            second = self.of(operands[1], frame)
            if len(second.dims) == 2 and second.is_whole and first.dims:
                return first.with_last(second.dims[1])
            if len(first.dims) > 1 and len(second.dims) > 1:
                batch = _broadcast([Shape(s.dims[:-2], s.is_whole) for s in (first, second)])
                return Shape((*batch.dims, first.dims[-2], second.dims[-1]), batch.is_whole)
        if name in ("t", "T") and first.is_whole:
            return Shape(first.dims[::-1], True)
        return self._along(ref, operation, first)

    def _along(self, ref: Ref, operation: Operation, shape: Shape) -> Shape:
        """Operations that add, drop or join along one dimension."""
        name, operands, dims = operation.name, operation.operands, list(shape.dims)
        given = operation.keywords.get("dim") or next(iter(operands[1:]), None)
        axis = self._sizes.of(given, ref.frame).constant if given else None
        if name == "cat" and operands[0].kind is Kind.COLLECT and len(operands[0].users) == 1:
            shape = _join(self.of(each, ref.frame) for each in operands[0].args)
            dims = list(shape.dims)
        rank = len(dims) + (name == "unsqueeze")
        if axis is None or not -rank <= axis < rank * shape.is_whole or len(operation.inputs) != 2:
            return Shape()
        if name == "unsqueeze":
            dims.insert(axis % rank, frozenset([number(1)]))
        elif name == "cat":
            dims[axis] = _ANY
        elif name in _REDUCING:
            del dims[axis]
        else:
            return Shape()
        return Shape(tuple(dims), shape.is_whole)

    def _indexed(self, ref: Ref, shape: Shape) -> Shape:
        op, frame = ref
        if not isinstance(op.node, ast.Subscript) or not shape.is_whole:
            return Shape()
        index, at = op.node.slice, op.function.body.at
        pieces = index.elts if isinstance(index, ast.Tuple) else [index]
        taken = sum(getattr(each, "value", 0) not in (None, ...) for each in pieces)
        rest, dims = list(shape.dims), []
        if taken > len(rest):
            return Shape()
        for piece in pieces:
            if isinstance(piece, ast.Constant) and piece.value is None:
                dims.append(frozenset([number(1)]))
            elif isinstance(piece, ast.Constant) and piece.value is ...:
                dims += [rest.pop(0) for _ in shape.dims[taken:]]
            elif isinstance(piece, ast.Slice):
                span = self._sizes.span(piece, op.args[0], len(shape.dims) - len(rest), frame)
                dim = rest.pop(0)
                dims.append(dim if is_full(piece) else frozenset([span]))
            elif allocations.is_integer(self._program, identity(at[piece])):
                rest.pop(0)
            else:
                return Shape()
        return Shape((*dims, *rest), True)


def is_full(piece: ast.expr) -> bool:
    return isinstance(piece, ast.Slice) and not (piece.lower or piece.upper or piece.step)


def _rows(shape: Shape, depth: int) -> Shape:
    """The shape after `depth` integer indices."""
    return Shape(shape.dims[depth:], shape.is_whole and len(shape.dims) >= depth)
