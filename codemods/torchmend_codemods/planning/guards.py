"""What assignment to a slot does and `append` does not, as far as the source leaves it open."""

from __future__ import annotations

import ast
from enum import Enum, auto
from functools import cached_property

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Key, Kind, Op, identity, key
from torchmend_codemods.analysis.loops.allocations import Allocation, Target, allocation, converted
from torchmend_codemods.analysis.loops.fills import Fill, Write, preparation
from torchmend_codemods.analysis.loops.layers import WIDTHS
from torchmend_codemods.analysis.loops.shapes import STEADY, Shapes, indexed_ranks
from torchmend_codemods.analysis.loops.sizes import Size, number
from torchmend_codemods.analysis.values import Is, Layer

_MOST_DIMENSIONS = 64


class Fit(Enum):
    """How a value's shape may differ from its slot's."""

    EXACT = auto()
    LEADING_ONES = auto()
    BROADCASTS = auto()
    BOTH = auto()


class Guards:
    def __init__(self, facts: Facts, fill: Fill) -> None:
        self._facts, self._fill, self._loops = facts, fill, facts.analysis.loops
        self._has = facts.program.features.has
        self._shapes = self._shapes_given()
        self._slot = fill.looped[0].slot
        whole = self._shapes.of(fill.made)
        self.rank = len(whole.dims) if whole.is_whole else None

    def _shapes_given(self, ranks: dict[Op, int] | None = None) -> Shapes:
        fill, line = self._fill, self._fill.statements[-1].lineno
        return Shapes(
            self._facts.program, self._loops.sizes, fill.made, line, fill.region.stop, ranks
        )

    @cached_property
    def slot_axes(self) -> list[int] | None:
        """The placeholder's dimensions that a slot has."""
        return self._axes(self.rank) if self.rank else None

    def _axes(self, rank: int) -> list[int]:
        first = self._slot.dim % rank
        taken = 0 if self._slot.is_chunk else len(self._slot.indices)
        return [axis for axis in range(rank) if not first <= axis < first + taken]

    def _size(self, axis: int) -> Size:
        sizes, piece = self._loops.sizes, self._slot.indices[0]
        if isinstance(piece, ast.Slice) and self.rank and axis == self._slot.dim % self.rank:
            return sizes.span(piece, self._fill.made, axis)
        return sizes.extent(self._fill.made, axis)

    def fit(self, write: Write, shapes: Shapes | None = None) -> tuple[Fit, int]:
        """With the number of leading dimensions to drop."""
        shape, axes = (shapes or self._shapes).of(write.value), self.slot_axes
        if axes is not None:
            pairs = zip(map(self._size, axes[::-1]), shape.dims[::-1], strict=False)
            extra = len(shape.dims) - len(axes)
            if extra >= 0 and all(size in dim or size == number(1) for size, dim in pairs):
                return Fit.EXACT if shape.is_whole and not extra else Fit.LEADING_ONES, 0
            if shape.is_whole or extra > 0:
                return (Fit.BOTH, extra) if extra > 0 else (Fit.BROADCASTS, 0)
        may_lead = write.op.kind is Kind.STORE_ITEM
        may_lead = may_lead and self._loops.evidence.may_lead_with_one(write.value)
        return (Fit.BOTH, 1) if may_lead else (Fit.BROADCASTS, 0)

    def is_likely_exact(self, write: Write) -> bool:
        """Whether the value has its slot's shape, if the arguments have about as many dimensions
        as the function indexes. That is no proof, and serves only where a mismatch raises."""
        least = indexed_ranks(self._loops.sizes, self._fill.function)
        guesses = ({op: rank + extra for op, rank in least.items()} for extra in (0, 1))
        return any(self.fit(write, self._shapes_given(each))[0] is Fit.EXACT for each in guesses)

    @cached_property
    def broadcasts_stacked(self) -> bool:
        """Whether one store of the stacked values broadcasts them as the single ones did."""
        slot, (write, *others), like = (
            self._slot,
            self._fill.looped,
            self._fill.allocation.shaped_like,
        )
        if others or slot.is_chunk or slot.indices[1:]:
            return False
        if self.rank:
            is_longer = len(self._shapes.of(write.value).dims) >= self.rank
            fits = not is_longer and self._has_slot_rank(self._shapes, self.rank)
        else:
            # Further dimensions in the middle all fare alike, up to the most that torch allows.
            least = max(slot.dim + 1, -slot.dim)
            ranks = (*range(least, least + 6), _MOST_DIMENSIONS)
            fits = like is not None and all(
                self._has_slot_rank(self._shapes_given({like: rank}), rank) for rank in ranks
            )
        is_whole = self._shapes.of(write.value).is_whole
        fits = fits or (not is_whole and self._stacks_from_the_end(write))
        return fits and (is_whole or not self._loops.evidence.may_lead_with_one(write.value))

    def _stacks_from_the_end(self, write: Write) -> bool:
        """Counted from the end, a stack broadcasts as its values did, or raises. It raises where
        they lack a dimension after the loop's, or change their shape; nothing suggests either."""
        if not self.rank or not self._loops.evidence.follows_sequence(self._fill):
            return False
        value = identity(write.value)
        called = self._facts.program.local_value(value.args[0]) if value.kind is Kind.CALL else ()
        has_width = any(isinstance(each, Layer) and each.name in WIDTHS for each in called)
        trailing = self.rank - 1 - self._slot.dim % self.rank
        return trailing <= max(len(self._shapes.of(value).dims), has_width)

    def _has_slot_rank(self, shapes: Shapes, rank: int) -> bool:
        """Whether the value has each dimension of the slot, with the same size in every round."""
        dims, axes = shapes.of(self._fill.looped[0].value).dims, self._axes(rank)
        pairs = zip(map(self._size, axes[::-1]), dims[::-1], strict=False)
        return len(dims) >= len(axes) and all(
            size in dim or size == number(1) or STEADY in dim for size, dim in pairs
        )

    @property
    def stacks_to_rank(self) -> bool:
        """Whether the values, with the guards that a single store needs, have no leading 1."""
        value = self._fill.looped[0].value
        return not self.broadcasts_stacked or bool(self.rank and self._shapes.of(value).is_whole)

    def may_change(self, write: Write) -> bool:
        """Whether the value may be written before the `stack`."""
        aliases, fill = self._loops.aliases, self._fill
        # A placeholder that nothing reads has no alias, so filling it changes no value.
        others = self._loops.fills(self._facts.module)
        closed = [each for each in others if each is fill or not (each.reads or each.whole_uses)]
        stores = {each.op for other in closed for each in other.writes}
        if aliases.is_private(write.value, fill.region, stores):
            return False
        return not aliases.is_quiet(op for op in fill.ops if op not in stores)

    @cached_property
    def only_moves(self) -> bool:
        """Whether all that happens to the placeholder before the loop is a change of device."""
        fill, program = self._fill, self._facts.program
        for statement in fill.preparations:
            call = preparation(fill, statement)
            operation = program.operation(fill.function.body.at[call]) if call else None
            if operation is None or operation.name not in ("to", "cuda", "cpu"):
                return False
            made = converted(program, Allocation(fill.made), operation)
            if not made.is_plain or made.dtype != Target():
                return False
        return True

    @cached_property
    def casts(self) -> bool:
        fill, default = self._fill, self._loops.evidence.has_default_dtype
        if not fill.allocation.is_plain or not self.only_moves:
            return True
        like, given = fill.allocation.dtype.like, fill.allocation.dtype.given
        if given and given.kind is Kind.ATTRIBUTE and given.name == "dtype":
            like = given.args[0]
        is_single = given and self._facts.program.symbols.dotted(given) == "torch.float32"
        is_default = is_single or fill.allocation.dtype.method in ("", "float")
        if default(like) if like else is_default:
            if all(default(write.value) for write in fill.writes):
                return False
        owners = {key(each) for each in (like, fill.made) if each}
        return not all(self._cast_like(write.value) in owners for write in fill.writes)

    @cached_property
    def may_round_integers(self) -> bool:
        """`stack` gives integers the dtype of floats beside them, which may hold fewer digits."""
        fill, program = self._fill, self._facts.program
        is_wider = program.mixes_floats or fill.allocation.dtype != Target()
        return is_wider and self.casts and self._loops.evidence.may_vary_in_dtype(fill)

    def _cast_like(self, value: Op) -> Key | None:
        """The x of `value.to(x.dtype)`."""
        value = identity(value)
        if value.method not in ("to", "type") or len(value.inputs) != 2:
            return None
        given = identity(value.inputs[1])
        return (
            key(given.args[0]) if given.kind is Kind.ATTRIBUTE and given.name == "dtype" else None
        )

    @cached_property
    def moves(self) -> bool:
        fill, is_on = self._fill, self._loops.evidence.is_on
        if not self._has(Feature.DEVICES, Feature.OTHER_DEFAULTS):
            return False
        if fill.preparations or not fill.allocation.is_plain:
            return True
        return not all(is_on(write.value, fill.allocation.device) for write in fill.writes)

    @cached_property
    def keeps_placeholder_layout(self) -> bool:
        """Whether the placeholder may have other strides, or another class, than `stack` gives."""
        made, program = self._fill.allocation, self._facts.program
        if self._has(Feature.TENSOR_SUBCLASSES):
            return True
        if not made.inherits_strides or self.rank == 1:
            return False
        if not made.shaped_like or not made.is_plain:
            return True
        source = self._loops.sizes.resolve(made.shaped_like).op
        earlier = allocation(program, source)
        is_dense = source.method == "contiguous" and len(source.inputs) == 1
        is_dense = is_dense or bool(earlier and not earlier.inherits_strides)
        if self._has(Feature.MEMORY_FORMATS):
            return True
        is_plain = not self._has(Feature.PERMUTING) and self._loops.evidence.is_row_major(source)
        return not (is_dense or is_plain)

    @property
    def permutes(self) -> bool:
        return self._has(Feature.PERMUTING, Feature.MEMORY_FORMATS)

    @property
    def shows_strides(self) -> bool:
        """Whether a value that is read back may act unlike its slot. `expand` and cuts matter."""
        helpers = self._loops.sizes.helpers(self._fill.ops)
        ops = (*self._fill.ops, *(op for each in helpers for op in each.body.ops))
        return self.permutes or any(op.method in ("view", "view_as") for op in ops)

    @property
    def may_stack_channels_last(self) -> bool:
        """`stack` and `cat` keep that layout, which only four or five dimensions can have."""
        if self.slot_axes is None or self.rank is None:
            return self.permutes
        is_last = self._slot.dim % self.rank >= len(self.slot_axes)
        return len(self.slot_axes) + is_last in (4, 5) and self.permutes

    @cached_property
    def clones_tracked_tensor(self) -> bool:
        """Then that tensor gets a gradient of zeros, even where every slot is overwritten."""
        made, program = self._fill.allocation, self._facts.program
        if not made.is_clone or not made.shaped_like:
            return False
        run = self._loops.orders.run(self._fill)
        if self._fill.reads and self._fill.writes == self._fill.looped and run and run.start:
            return False  # Its first row stays in the list.
        source = self._loops.sizes.resolve(made.shaped_like).op
        is_parameter = Is.PARAMETER in program.local_value(source)
        return is_parameter or self._facts.analysis.gradients.is_tracked(source)
