"""The list, the guards and the `stack` that take the place of a loop's writes."""

from __future__ import annotations

import ast
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Op, identity, key, uses
from torchmend_codemods.analysis.loops.allocations import Target
from torchmend_codemods.analysis.loops.fills import Fill, Write, own_part, preparation
from torchmend_codemods.analysis.loops.order import Run
from torchmend_codemods.analysis.loops.sizes import number
from torchmend_codemods.analysis.values import TENSORS, UNKNOWN, kinds
from torchmend_codemods.edits import Collection, Replace, Store
from torchmend_codemods.planning.guards import Fit, Guards
from torchmend_codemods.planning.spelling import Spelling, Unspellable, is_pure

_SHORT = (ast.Name, ast.Constant, ast.Attribute)
_LONG = 79  # An allocation that fills a line reads better where it is than after an `else`.


class Form(Enum):
    """The first needs the least memory."""

    LIST = auto()  # The loop fills every slot in order, and a list replaces the placeholder.
    STORE = auto()  # The loop appends a run of slots, and one store puts them in the placeholder.
    ROWS = auto()  # The loop assigns to a list of the placeholder's rows.


class Rewrite(NamedTuple):
    form: Form
    collection: Collection
    replacements: list[Replace]


class Plan(NamedTuple):
    fill: Fill
    guarded: Rewrite
    bare: Rewrite

    @property
    def is_bare(self) -> bool:
        return self.guarded.form is Form.LIST and self.guarded == self.bare


def plan(facts: Facts, fill: Fill) -> Plan | None:
    guards = Guards(facts, fill)

    def first(is_guarded: bool, *forms: Form) -> Rewrite | None:
        for form in forms:
            with suppress(Unspellable):
                return _Writer(facts, fill, guards, form, is_guarded).rewrite()
        return None

    guarded, bare = first(True, *Form), first(False, *Form)
    if guarded and guarded.collection.empty:
        # A placeholder of scalars takes next to no memory, so its moves need not follow an `else`.
        is_small = guards.slot_axes == [] and fill.preparations
        is_long = guarded.collection.saved or len(ast.unparse(fill.made.node)) > _LONG
        if is_small or is_long or _is_crowded(facts, fill, guards):
            guarded = first(True, Form.STORE) or guarded
    return Plan(fill, guarded, bare) if guarded and bare else None


def _is_crowded(facts: Facts, fill: Fill, guards: Guards) -> bool:
    """Whether it is one of several in its loop, and a store would spare it one of two guards."""
    fills, write = facts.analysis.loops.fills(facts.module), fill.looped[0]
    if sum(each.statements[-1] is fill.statements[-1] for each in fills) < 2:
        return False
    is_doubly_guarded = guards.fit(write)[0] is not Fit.EXACT and guards.may_change(write)
    return is_doubly_guarded and guards.broadcasts_stacked


class _Writer:
    def __init__(
        self, facts: Facts, fill: Fill, guards: Guards, form: Form, is_guarded: bool
    ) -> None:
        self._facts, self._fill, self._guards = facts, fill, guards
        self._form, self._is_guarded, self._loops = form, is_guarded, facts.analysis.loops
        self._spell, self._made = Spelling(facts, fill), fill.allocation
        self._slot, self._order = fill.looped[0].slot, self._loops.orders.of(fill)
        self._is_list = form is Form.LIST
        self._is_seeded = bool(self._is_list and self._order and self._order.skips_first)
        # What is stored before the loop can stay in a placeholder that stays.
        self._writes = fill.looped if form is Form.STORE else fill.writes
        # Whether values are read back, or meet others in the list.
        self._casts_each = bool(
            form is Form.ROWS or self._is_seeded or fill.reads or self._writes[1:]
        ) or (is_guarded and guards.may_round_integers)

    def rewrite(self) -> Rewrite:
        fill, span, spell = self._fill, self._facts.span, self._spell
        if not self._is_possible():
            raise Unspellable
        conversion = self._conversion() if self._is_guarded else ""
        stores = tuple(self._store(write, conversion) for write in self._writes)
        start = "[]"
        if self._form is Form.ROWS:
            start = f"{spell.builtin('list')}({fill.name}.unbind({self._slot.dim or ''}))"
        elif self._is_seeded:
            start = f"[{spell.allocation(fill.made, list(map(spell.hole, self._slot_sizes())))}]"
        test, empty = self._emptiness()
        target, result = self._result("" if self._casts_each else conversion)
        preparations = [] if self._is_list else fill.preparations
        collection = Collection(
            name=fill.name,
            items=self._items,
            statement=span([fill.statements[0], *preparations][-1]),
            starts_at_loop=self._form is Form.STORE,
            allocation=span(fill.made.node) if self._is_list else None,
            saved=tuple(spell.saved.items()),
            start=start,
            stores=stores,
            target=target,
            result=result,
            test=test,
            empty=empty,
            moves=tuple(span(own_part(fill, each)) for each in fill.preparations if self._is_list),
        )
        reads = [
            Replace(span(slot.node), f"{self._items}[{{0}}]", (span(slot.indices[0]),))
            for slot in fill.reads
        ]
        described = [spell.described(node) for node in fill.metadata if self._is_list]
        return Rewrite(self._form, collection, reads + described)

    def _is_possible(self) -> bool:
        fill, made, guards, spell = self._fill, self._made, self._guards, self._spell
        if self._form is Form.ROWS:
            return not (self._slot.is_chunk or self._slot.indices[1:])
        if self._form is Form.STORE:
            is_cut = any(write.slot.data for write in fill.writes if write not in fill.looped)
            return bool(self._order or self._loops.orders.run(fill)) and not (fill.reads or is_cut)
        if not self._order or not made.is_plain or not guards.only_moves:
            return False
        if (fill.preparations and self._casts_each) or guards.clones_tracked_tensor:
            return False
        if self._is_guarded and guards.keeps_placeholder_layout:
            return False
        if not torch_ops.RESHAPES.isdisjoint(op.name for op in fill.ops):
            return False
        calls = filter(None, (preparation(fill, each) for each in fill.preparations))
        given = [part for each in calls for part in (*each.args, *each.keywords)]
        given += [test for each in fill.preparations for test in _conditions(each)]
        is_movable = all(map(is_pure, (*spell.arguments(fill.made), *given)))
        return is_movable and all(map(spell.is_stable, given))

    @cached_property
    def _items(self) -> str:
        """The list's name. TorchScript and type checkers want one type for each variable."""
        fill, function = self._fill, self._fill.function
        is_typed = (
            isinstance(fill.statements[0], ast.AnnAssign)
            or getattr(function.node, "returns", None)
            or any(each.node.annotation for each in function.body.parameters.values())
        )
        if self._is_list and not is_typed:
            if not self._facts.program.features.has(Feature.SCRIPTING):
                return fill.name
        role = "rows" if self._form is Form.ROWS else "chunks" if self._slot.is_chunk else "steps"
        fills = [each for each in self._loops.fills(function.module) if each.function is function]
        return self._spell.free_name(role, may_be_short=bool(function.outer and not fills[1:]))

    def _emptiness(self) -> tuple[str, str]:
        """The test for a list that can be stacked, and the allocation if it is needed otherwise."""
        fill, spell, trips = self._fill, self._spell, self._loops.trips
        has_items = trips.has_steps if self._form is Form.STORE else trips.has_slots
        if not self._is_guarded or has_items(fill):
            return "", ""
        if not self._is_list:
            return self._items, ""
        may_have_run = bool(self._slot.indices[1:])  # The outer one of two loops.
        if not all(spell.is_stable(each, may_have_run) for each in spell.arguments(fill.made)):
            raise Unspellable
        test = self._items
        if self._is_seeded and self._made.sizes:
            size = spell.node(self._made.sizes[self._slot.dim])
            test = spell.lasting([size], spell.hole(size), "length")
        return test, spell.allocation(fill.made)

    def _joined(self, dim: int) -> str:
        is_reversed = self._form is not Form.ROWS and self._order and self._order.is_reversed
        dim += len(self._slot.indices) - 1 if dim < 0 else 0
        join = "torch.cat" if self._slot.is_chunk else "torch.stack"
        return f"{join}({self._items}{'[::-1]' * bool(is_reversed)}{f', dim={dim}' * bool(dim)})"

    def _result(self, conversion: str) -> tuple[str, str]:
        """The target and the value of the statement after the loop. A `copy_` has no target."""
        if self._form is Form.STORE:
            return self._stored()
        guards, name, spell = self._guards, self._fill.name, self._spell
        joined = self._joined(self._slot.dim)
        has_layout = self._is_guarded and guards.keeps_placeholder_layout
        if self._is_guarded and guards.may_stack_channels_last and not has_layout:
            joined += ".contiguous()"
        if self._slot.indices[1:]:
            nodes = [spell.node(each) for each in self._made.sizes or ()]
            if not nodes or not self._may_be_view():
                raise Unspellable
            joined += f".view({spell.shape(nodes, list(map(spell.hole, nodes)), 'size')})"
        if has_layout or (self._is_guarded and guards.clones_tracked_tensor):
            if not self._fill.reads:
                return "", f"{name}.copy_({joined})"
            # The backward pass may need rows of the placeholder as they were.
            like = (
                f"{name}.clone()" if guards.clones_tracked_tensor else f"torch.empty_like({name})"
            )
            return name, f"{like}.copy_({joined})"
        return name, joined + conversion

    def _may_be_view(self) -> bool:
        """A view refuses `detach_`, and autograd has rules of its own for writes to one."""
        is_written, end = self._facts.analysis.liveness.is_written_by, self._fill.region.stop
        later = ((user, used) for user, used in uses(self._fill.made) if user.index >= end)
        return not self._facts.program.project.mentioning("detach_") and not any(
            user.name == "data" or any(is_written(each, used) for each in (user, *user.calls()))
            for user, used in later
        )

    def _stored(self) -> tuple[str, str]:
        name, slot, guards = self._fill.name, self._slot, self._guards
        run = self._loops.orders.run(self._fill)
        place, dim = name, slot.dim
        if run and (run.start or not self._order):
            stop = "" if self._order else self._stop(run)
            place = self._spell.subscript(name, slot, [f"{run.start or ''}:{stop}"])
        if self._is_guarded and not guards.stacks_to_rank:
            # Assignment drops leading ones, which shift no dimension that counts from the end.
            if dim < 0 or guards.rank:
                dim -= guards.rank if guards.rank and dim >= 0 else 0
                return f"{name}[:]" if place == name else place, self._joined(dim)
        elif place != name:
            return place, self._joined(dim)
        grid = f".view_as({name})" * bool(slot.indices[1:])
        return "", f"{place}.copy_({self._joined(dim)}{grid})"

    def _stop(self, run: Run) -> str:
        """Where the slots that were written end."""
        at, size = self._fill.function.body.at, self._loops.sizes.of
        for node in getattr(getattr(self._fill.statements[-1], "iter", None), "args", ()):
            if run.length and isinstance(node, (ast.Name, ast.Constant)):
                if size(at[node]) == run.length + number(run.start) and self._spell.is_stable(node):
                    return self._spell.hole(node)
        return f"{self._spell.builtin('len')}({self._items})" + f" + {run.start}" * bool(run.start)

    def _store(self, write: Write, conversion: str) -> Store:
        span, guards, found = self._facts.span, self._guards, ""
        if self._is_guarded:
            fit, extra = guards.fit(write)
            is_settled = self._form is Form.STORE and guards.broadcasts_stacked
            # Beside a first slot of the right shape, `stack` refuses any other.
            is_settled = is_settled or (self._is_seeded and guards.is_likely_exact(write))
            if fit is not Fit.EXACT and not is_settled:
                method = "reshape" if fit is Fit.LEADING_ONES else "expand"
                found = ".squeeze(0)" * extra + self._shaping(write, method)
            if self._fill.reads and guards.shows_strides and len(guards.slot_axes or "..") > 1:
                found += ".contiguous()"  # A view of it, or a random mask, depends on strides.
            found += conversion * self._casts_each + ".clone()" * guards.may_change(write)
        index = self._spell.hole(write.slot.indices[0]) if self._form is Form.ROWS else ""
        return Store(span(write.statement), span(write.slot.node), index, found)

    def _slot_sizes(self) -> list[ast.expr]:
        sizes, axes = self._made.sizes, self._guards.slot_axes
        if sizes is None or axes is None:
            raise Unspellable
        return [self._spell.node(sizes[axis]) for axis in axes]

    def _shaping(self, write: Write, method: str) -> str:
        spell, piece, name = self._spell, write.slot.indices[0], self._fill.name
        if self._guards.slot_axes == []:
            return (
                ".reshape([])"
                if self._facts.program.features.has(Feature.SCRIPTING)
                else ".reshape(())"
            )
        with suppress(Unspellable):
            nodes = self._slot_sizes()
            sizes = list(map(spell.hole, nodes))
            is_short = self._slot.is_chunk or all(isinstance(each, _SHORT) for each in nodes)
            if self._form is Form.STORE and not is_short:
                raise Unspellable  # The slot itself is shorter.
            if self._form is Form.STORE and self._slot.is_chunk:
                # The placeholder is there to be asked, and its slice is long.
                for axis, node in enumerate(nodes):
                    if not (is_pure(node) and spell.is_stable(node)):
                        sizes[axis] = f"{name}.size({axis})"
                nodes = []
            may_save = self._is_list and not (self._is_seeded or self._slot.is_chunk)
            if may_save or all(is_pure(each) and spell.is_stable(each) for each in nodes):
                if isinstance(piece, ast.Slice) and self._order:
                    extent, is_ragged = sizes[write.slot.dim], self._order.has_ragged_end
                    sizes[write.slot.dim] = spell.chunk_size(piece, extent, is_ragged)
                return f".{method}({spell.shape(nodes, sizes, 'shape')})"
        if self._is_seeded or self._form is Form.ROWS:
            return f".{method}_as({self._items}[0])"
        if self._is_list:
            source = self._made.shaped_like
            like = spell.node(source) if source and self._stays_tensor(source) else None
            if like is None or not spell.is_stable(like):
                raise Unspellable
            name = spell.hole(like)
        return f".{method}_as({spell.subscript(name, write.slot)})"

    def _stays_tensor(self, op: Op) -> bool:
        """Whether it is no other object with a shape, nor a placeholder that is now a list."""
        is_other = kinds(self._facts.program.known(op)) - TENSORS - UNKNOWN
        fills = self._loops.fills(self._facts.module)
        return not is_other and not any(identity(op) is each.made for each in fills)

    def _conversion(self) -> str:
        guards, spell, dtype, device = (
            self._guards,
            self._spell,
            self._made.dtype,
            self._made.device,
        )
        casts, moves = guards.casts, guards.moves
        if not self._is_list or self._is_seeded:
            like = f"{self._items}[0]" if self._is_seeded else self._fill.name
            return f".to({like})" * (casts or moves)
        moves = moves and not (self._fill.preparations and device == Target())
        if casts and dtype.like and device.like and key(dtype.like) == key(device.like):
            if spell.is_stable(node := spell.node(dtype.like)):
                return f".to({spell.hole(node)})"
        calls = [spell.conversion(device, "device")] if moves else []
        calls += [spell.conversion(dtype, "dtype")] if casts else []
        if [method for method, _ in calls] == ["to", "to"]:
            calls = [("to", f"{calls[0][1]}, {calls[1][1]}")]
        return "".join(f".{method}({given})" for method, given in calls)


def _conditions(node: ast.AST) -> list[ast.expr]:
    return [each.test for each in ast.walk(node) if isinstance(each, (ast.If, ast.IfExp))]
