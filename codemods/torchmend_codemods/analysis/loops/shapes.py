"""Symbolic shapes, through torch's operations and layers and the project's functions.

A dimension is a set of sizes, each of which it equals unless that size is 1. That is what
broadcasting keeps, and it is enough: a value that fits into a slot cannot be larger than the slot.
A dimension that holds 1 itself is exactly 1.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import is_spread
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Function, Kind, Op, dominates, identity, is_sliced, uses
from torchmend_codemods.analysis.loops import allocations, layers
from torchmend_codemods.analysis.loops.callers import arguments
from torchmend_codemods.analysis.loops.sizes import Frame, Ref, Size, Sizes, number, unknown
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import Operation, words
from torchmend_codemods.analysis.values import NUMBER, is_only

Dim = frozenset[Size]
_ANY: Dim = frozenset()
_SINGLE: Dim = frozenset([number(1)])
STEADY = unknown("steady")  # Stands for some size of a tensor that was made before the loop.
_UNCHANGED = allocations.CONVERSIONS | words(
    "contiguous detach data softmax log_softmax dropout layer_norm normalize cumsum cumprod flip "
    "roll tril triu Variable Parameter requires_grad_ long clone"
)
_REDUCING = words("sum mean prod logsumexp amax amin argmax argmin")
_PICKING = words("max min median unbind")
_DEFAULT_AXES = {"cat": 0, "stack": 0, "chunk": 0, "split": 0, "unbind": 0, "topk": -1, "sort": -1}


class Shape(NamedTuple):
    """The last dimensions of a tensor. Unless it `is_whole`, there may be more before them."""

    dims: tuple[Dim, ...] = ()
    is_whole: bool = False
    limit: int | None = None  # The most dimensions that it has, where it is not whole.

    @property
    def most(self) -> int | None:
        return len(self.dims) if self.is_whole else self.limit

    def with_last(self, dim: Dim) -> Shape:
        return Shape((*self.dims[:-1], dim), self.is_whole)


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max((len(each.dims) for each in shapes), default=0)
    rows = ([_SINGLE if s.is_whole else _ANY] * (rank - len(s.dims)) + [*s.dims] for s in shapes)
    dims = (
        _ANY.union(*column) - (_ANY if all(each >= _SINGLE for each in column) else _SINGLE)
        for column in zip(*rows, strict=True)
    )
    return _bounded(tuple(dims), shapes)


def _bounded(dims: tuple[Dim, ...], shapes: Sequence[Shape]) -> Shape:
    """With no more dimensions than the largest of these shapes."""
    ranks = [each.most for each in shapes if each.most is not None]
    most = max(ranks, default=0) if len(ranks) == len(shapes) else None
    return Shape(dims, True) if most == len(dims) else Shape(dims, False, most)


def _either(a: Shape, b: Shape) -> Shape:
    pairs = zip(a.dims[::-1], b.dims[::-1], strict=False)
    dims = [(one & other) - {STEADY} for one, other in pairs]
    return _bounded(tuple(dims[::-1]), (a, b))


def _join(shapes: Iterable[Shape]) -> Shape:
    found = None
    for shape in shapes:
        found = shape if found is None else _either(found, shape)
        if found == Shape():
            break
    return found or Shape()


class Shapes:
    """The shapes in the loop at `line`, which follows the allocation `start` and ends at the index
    `end`. `ranks` are taken for granted."""

    def __init__(
        self,
        program: Program,
        sizes: Sizes,
        start: Op,
        line: int,
        end: int,
        ranks: dict[Op, int] | None,
    ) -> None:
        self._program, self._sizes, self._start, self._end = program, sizes, start, end
        self._line = line
        self._ranks = {sizes.resolve(op): rank for op, rank in (ranks or {}).items()}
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
        if not shape.is_whole and (rank := self._ranks.get(ref) or self._unpacked_rank(ref.op)):
            shape = Shape((*[_ANY] * rank, *shape.dims)[-rank:], True)
        rank, dims = len(shape.dims), []
        for at, dim in enumerate(shape.dims):
            axes = [at - rank, at] if shape.is_whole else [at - rank]
            dim |= {self._sizes.extent(ref.op, axis, ref.frame) for axis in axes}
            dims.append(dim if dim >= _SINGLE else dim | self._own_dim(ref))
        return shape._replace(dims=tuple(dims))

    def _own_dim(self, ref: Ref) -> Dim:
        """What holds for each dimension of the tensor."""
        op, frame = ref
        if op.kind is Kind.ATTRIBUTE and not self._sizes.varies(op):
            return self._own_dim(self._sizes.resolve(op.args[0], frame))
        if frame:
            is_steady = frame.this is not None and bool(self._own_dim(frame.this))
        else:
            is_steady = op.function is self._start.function and op.line < self._line
        return frozenset([STEADY] * is_steady)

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
        if part and operation and "q" in operation.letters and operation.subject:
            return _rows(
                self._along(ref, operation, self.of(operation.subject, frame)), len(part) - 1
            )
        if part:
            return _rows(self.of(op, frame), len(part))
        if op.kind is Kind.ELEMENT and identity(op.args[0]).method in ("chunk", "split", "unbind"):
            return self.of(op.args[0], frame, (0,))
        if op.kind is Kind.ELEMENT and self._is_tensor(op.args[0], frame):
            return _rows(self.of(op.args[0], frame), 1)
        if is_only(program.local_value(op), NUMBER):
            return Shape((), True)
        if op.kind is Kind.PARAMETER and not (frame and frame.call):
            if program.features.hooks_layers:
                return Shape()
            # Only constant sizes of the callers are this function's too.
            given = arguments(program, op)
            return _constant(_join(self.of(each) if each else Shape() for each in given))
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
            shape = _constant(shape)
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
            if not layers.is_code(self._program.local_value(call.args[0])):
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
            self.of(result, Frame(each.function, each, frame), part)
            for each in ([] if outer else callees)
            for result in each.function.results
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
            return self._recurrent(layer, given, width, part)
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

    def _recurrent(self, layer: Ref, given: Shape, width: Dim, part: tuple[int, ...]) -> Shape:
        """The output of an RNN, or its last state."""
        built, depth = layer.op, 1 + (layers.name_of(self._program, layer.op) == "LSTM")
        is_plain = not {"bidirectional", "proj_size", "**"} & built.keywords.keys()
        is_plain = is_plain and len(built.args) < 6
        if part[:1] == (0,):
            return _rows(given.with_last(width if is_plain else _ANY), len(part) - 1)
        order, count = built.keywords.get("batch_first"), built.argument(2, "num_layers")
        if len(part) < depth or not is_plain or not given.is_whole or len(given.dims) != 3:
            return Shape()
        batch = (
            _ANY if order and order.literal is ... else given.dims[not (order and order.literal)]
        )
        first = frozenset([self._sizes.of(count, layer.frame)]) if count else _SINGLE
        return _rows(Shape((first, batch, width), True), len(part) - depth)

    def _dim(self, size: Op, frame: Frame | None) -> Dim:
        """A size, with all that is known of the dimension that it was read from."""
        size, frame = self._sizes.resolve(size, frame)
        found = frozenset([self._sizes.of(size, frame)])
        if measured := self._sizes.measured(size, frame):
            shape = self.of(measured[0], frame)
            found |= shape.dims[measured[1]] if _has_axis(shape, measured[1]) else _ANY
        return found

    def _computed(self, ref: Ref, operation: Operation) -> Shape:
        (op, frame), name, program = ref, operation.plain_name, self._program
        made, operands = allocations.allocation(program, op), operation.operands
        listed = allocations.factory_sizes(program, op)
        if name in ("view", "reshape", "expand"):
            listed = allocations.listed_sizes(program, operands[1:]) or None
        if listed is not None:
            return Shape(tuple(self._dim(each, frame) for each in listed), True)
        if numbers := allocations.written_numbers(program, op):
            is_vector = operands[0].kind is Kind.COLLECT
            return Shape((frozenset([number(len(numbers))]),) * is_vector, True)
        if made and made.shaped_like:
            return self.of(made.shaped_like, frame)
        if not operands:
            return Shape()
        if name in ("expand_as", "view_as"):
            return self.of(operands[-1], frame)
        if operation.is_elementwise:
            return _broadcast([self.of(each, frame) for each in operation.inputs])
        is_averaged = name.endswith(("_loss", "cross_entropy")) and len(operation.inputs) == 2
        if (
            (name in torch_ops.REDUCTIONS and len(operation.inputs) == 1)
            or name == "dot"
            or is_averaged
        ):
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
        if name == "linear" and operands[1:]:
            weight = self.of(operands[1], frame).dims
            return first.with_last(weight[-2]) if weight[1:] else Shape()
        if name in ("t", "T") and first.is_whole:
            return Shape(first.dims[::-1], True)
        if name in ("transpose", "permute") and not operation.keywords:
            return self._reordered(ref, operation, first)
        return Shape() if "q" in operation.letters else self._along(ref, operation, first)

    def _reordered(self, ref: Ref, operation: Operation, shape: Shape) -> Shape:
        given = allocations.listed_sizes(self._program, operation.operands[1:]) or ()
        constants = [self._sizes.of(each, ref.frame).constant for each in given]
        axes, dims = [each for each in constants if each is not None], list(shape.dims)
        if not axes or len(axes) != len(given):
            return Shape()
        if operation.name == "permute":
            dims = [*[_ANY] * len(axes), *dims][-len(axes) :]
            is_valid = all(-len(dims) <= axis < len(dims) for axis in axes)
            return Shape(tuple(dims[axis] for axis in axes), True) if is_valid else Shape()
        if len(axes) != 2 or not all(_has_axis(shape, axis) for axis in axes):
            return Shape((_ANY,) * len(dims), shape.is_whole)
        dims[axes[0]], dims[axes[1]] = dims[axes[1]], dims[axes[0]]
        return Shape(tuple(dims), shape.is_whole)

    def _along(self, ref: Ref, operation: Operation, shape: Shape) -> Shape:
        """Operations that add, drop, cut or join along one dimension; for several results, each."""
        name, operands, keywords = operation.name, operation.operands, operation.keywords
        position = 2 if name in ("chunk", "split", "topk") else 1
        given = keywords.get("dim") or next(iter(operands[position:]), None)
        axis = self._sizes.of(given, ref.frame).constant if given else _DEFAULT_AXES.get(name)
        if name == "gather":
            index = keywords.get("index") or operands[-1]
            return self.of(index, ref.frame) if len(operation.inputs) == 3 else Shape()
        if axis is None or operands[position + 1 :] or keywords.keys() - {"dim", "keepdim"}:
            return Shape()
        if name in ("cat", "stack"):
            listed = operands[0].args if operands[0].kind is Kind.COLLECT else ()
            if len(operands[0].users) != 1 or not listed or any(map(is_spread, listed)):
                return Shape()
            parts = [self.of(each, ref.frame) for each in listed]
            # `cat` skips an empty vector, whatever the rank of the others.
            has_vector = any(each.is_whole and len(each.dims) == 1 for each in parts)
            shape = _join(parts) if has_vector else _alike(parts)
        is_added = name in ("unsqueeze", "stack")
        dims, keeps = (
            list(shape.dims),
            keywords["keepdim"].literal if "keepdim" in keywords else False,
        )
        if not _has_axis(shape._replace(dims=(*dims, *[_ANY] * is_added)), axis) or keeps is ...:
            return Shape()
        if is_added:
            count = 1 if name == "unsqueeze" else len(parts)
            dims.insert(axis % (len(dims) + 1), frozenset([number(count)]))
        elif name in ("cat", "chunk", "split", "topk", "sort"):
            dims[axis] = _ANY
        elif name in _REDUCING | _PICKING or (name == "squeeze" and dims[axis] >= _SINGLE):
            dims[axis : axis + 1 or None] = [_SINGLE] * bool(keeps)
        else:
            return Shape()
        return Shape(tuple(dims), shape.is_whole)

    def _indexed(self, ref: Ref, shape: Shape) -> Shape:
        op, frame = ref
        if not isinstance(op.node, ast.Subscript):
            return Shape()
        index, at = op.node.slice, op.function.body.at
        pieces = index.elts if isinstance(index, ast.Tuple) else [index]
        taken = sum(getattr(each, "value", 0) not in (None, ...) for each in pieces)
        dots = [at for at, each in enumerate(pieces) if getattr(each, "value", 0) is ...]
        own = self._own_dim(self._sizes.resolve(op.args[0], frame))
        if not shape.is_whole:
            shape = Shape((*[own] * (taken - len(shape.dims)), *shape.dims))
        rest, dims = list(shape.dims), []
        if taken > len(rest) or (any(dots) and not shape.is_whole):
            return Shape()
        for piece in pieces:
            if isinstance(piece, ast.Constant) and piece.value is None:
                dims.append(_SINGLE)
            elif isinstance(piece, ast.Constant) and piece.value is ...:
                dims += [rest.pop(0) for _ in shape.dims[taken:]]
            elif isinstance(piece, ast.Slice):
                axis = len(shape.dims) * shape.is_whole - len(rest)
                span = self._sizes.span(piece, op.args[0], axis, frame)
                dim = rest.pop(0)
                dims.append(dim if is_full(piece) else frozenset([span]))
            elif allocations.is_integer(self._program, identity(at[piece])):
                rest.pop(0)
            else:
                return Shape()
        if not shape.is_whole and not dots:
            # The indices count from the front, so only the number of their dimensions is known.
            is_uncut = len(dims) == sum(map(is_full, pieces))
            dims = [own if is_uncut else _ANY] * len(dims)
        return Shape((*dims, *rest), shape.is_whole)


def indexed_ranks(sizes: Sizes, function: Function) -> dict[Op, int]:
    """For its parameters, the least number of dimensions that the function's own uses need."""
    found: dict[Op, int] = {}
    for op in function.body.ops:
        tensor, axis = sizes.measured(op, None) or (None, 0)
        if is_sliced(op):
            tensor, axis = op.args[0], (len(op.args[1].args) - 1) * (op.args[1].name == "tuple")
        if tensor and identity(tensor).kind is Kind.PARAMETER:
            found[identity(tensor)] = max(found.get(identity(tensor), 0), axis + 1, -axis)
    return found


def is_full(piece: ast.expr) -> bool:
    return isinstance(piece, ast.Slice) and not (piece.lower or piece.upper or piece.step)


def _has_axis(shape: Shape, axis: int) -> bool:
    return -len(shape.dims) <= axis < len(shape.dims) * shape.is_whole


def _alike(shapes: Sequence[Shape]) -> Shape:
    """The one shape that all these tensors have."""
    return Shape(_broadcast(shapes).dims, any(each.is_whole for each in shapes))


def _constant(shape: Shape) -> Shape:
    dims = (frozenset(size for size in dim if size.constant is not None) for dim in shape.dims)
    return shape._replace(dims=tuple(dims))


def _rows(shape: Shape, depth: int) -> Shape:
    """The shape after `depth` integer indices."""
    return Shape(shape.dims[depth:], shape.is_whole and len(shape.dims) >= depth)
