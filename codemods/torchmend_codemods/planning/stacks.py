"""Spells the list, the guards and the `stack` that take a placeholder's place.

Where the loop fills every slot in order, the allocation gives way to a list that is *appended* to.
Otherwise it stays, and a list of its *rows* is assigned to.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, identity, key
from torchmend_codemods.analysis.loops.allocations import Allocation, Target, converted
from torchmend_codemods.analysis.loops.fills import Fill, Write, own_part, preparation
from torchmend_codemods.edits import Collection, Replace, Store
from torchmend_codemods.planning.guards import Fit, Guards

_PURE_CALLS = torch_ops.words("len int float min max size dim numel device is_available")


class Unspellable(Exception):
    """The code has no name, at the place of use, for something that a guard needs."""


class Plan:
    def __init__(self, facts: Facts, fill: Fill) -> None:
        self.fill, self._facts, self._loops = fill, facts, facts.analysis.loops
        self._guards, self._made = Guards(facts, fill), fill.allocation
        self._slot, self._order = fill.looped[0].slot, self._loops.orders.of(fill)
        self._is_chunked = isinstance(self._slot.indices[0], ast.Slice)
        self._saved: dict[str, str] = {}
        self._only_moves = all(map(self._is_move, fill.preparations))
        self.appends = self._may_append()
        try:
            self._guarded = self._collect(True)
            self.replacements()
        except Unspellable:
            self.appends = False
            vars(self).pop("items", None)
            self._guarded = self._collect(True)
        self.is_possible = self.appends or not (self._is_chunked or self._slot.indices[1:])

    def collection(self, is_guarded: bool) -> Collection:
        return self._guarded if is_guarded else self._collect(False)

    @property
    def is_bare(self) -> bool:
        return self.appends and self._guarded == self._collect(False)

    @property
    def casts_each(self) -> bool:
        """Whether values are read back, or meet others in the list."""
        is_seeded = self._order is None or self._order.skips_first
        return bool(not self.appends or is_seeded or self.fill.reads or self.fill.writes[1:])

    def _may_append(self) -> bool:
        fill, made = self.fill, self._made
        if not self._order or not made.is_plain or not self._only_moves:
            return False
        self.appends = True
        if (fill.preparations and self.casts_each) or self._guards.clones_tracked_tensor:
            return False
        if self._order.skips_first and (made.sizes is None or made.inherits_strides):
            return False
        if not torch_ops.RESHAPES.isdisjoint(op.name for op in fill.ops):
            return False
        calls = filter(None, (preparation(fill, each) for each in fill.preparations))
        given = [part for each in calls for part in (*each.args, *each.keywords)]
        given += [test for each in fill.preparations for test in _conditions(each)]
        is_pure = all(map(_is_pure, (*self._arguments(fill.made), *given)))
        return is_pure and all(self._is_stable(each) for each in given)

    def _is_move(self, statement: ast.stmt) -> bool:
        program, call = self._facts.program, preparation(self.fill, statement)
        operation = program.operation(self.fill.function.body.at[call]) if call else None
        if operation is None or operation.name not in ("to", "cuda", "cpu"):
            return False
        made = converted(program, Allocation(self.fill.made), operation)
        return made.is_plain and made.dtype == Target()

    def _arguments(self, op: Op) -> Iterator[ast.expr]:
        """All that the allocation evaluates, other than its own calls."""
        inner = self._inner(op)
        yield from (each for each in op.node.args if inner is None or each is not inner.node)
        yield from (each.value for each in op.node.keywords)
        if inner:
            yield from self._arguments(inner)
        elif isinstance(op.node.func, ast.Attribute):
            yield op.node.func.value

    def _inner(self, op: Op) -> Op | None:
        operation = self._facts.program.operation(op)
        return operation.subject if operation and op is not self._made.root else None

    def _is_stable(self, node: ast.AST, in_loop: bool = True) -> bool:
        """Whether an expression means the same up to the loop, and all through it."""
        body, sizes = self.fill.function.body, self._loops.sizes
        statements = self.fill.statements if in_loop else self.fill.statements[:-1]
        names = (n for each in statements for n in ast.walk(each) if isinstance(n, ast.Name))
        rebound = {each.id for each in names if not isinstance(each.ctx, ast.Load)}
        for part in ast.walk(node):
            op = body.at.get(part)
            if getattr(part, "id", None) in rebound:
                return False
            if op and op.kind in (Kind.ATTRIBUTE, Kind.FREE) and op.node is part:
                if sizes.varies(op) and (in_loop or len(statements) > 1):
                    return False
            if op and any(each.index in self.fill.region for each in sizes.resizes(op)):
                return False
        return True

    def _hole(self, node: ast.expr) -> str:
        start, end = self._facts.span(node)
        return f"{{{start}:{end}}}"

    def _lasting(self, nodes: list[ast.expr], template: str, role: str) -> str:
        """`template`, or a variable that keeps its value where the loop may change that."""
        if all(map(self._is_stable, nodes)):
            return template
        name = self._free_name(f"{self.fill.name}_{role}")
        self._saved[name] = template
        return name

    def _free_name(self, wanted: str) -> str:
        function = self.fill.function
        while function.outer and function.outer.outer:
            function = function.outer
        text = self._facts.source.code(function.node) if function.outer else function.module.text
        names = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
        return next(name for name in names if not re.search(rf"\b{name}\b", text))

    @cached_property
    def items(self) -> str:
        """The list's name. TorchScript and type checkers want one type for each variable."""
        fill, node = self.fill, self.fill.function.node
        is_typed = isinstance(fill.statements[0], ast.AnnAssign) or getattr(node, "returns", None)
        is_typed = is_typed or any(
            p.node.annotation for p in fill.function.body.parameters.values()
        )
        if not self.appends:
            return self._free_name(f"{fill.name}_rows")
        if is_typed or self._facts.program.features.has(Feature.SCRIPTING):
            return self._free_name(f"{fill.name}_{'chunks' if self._is_chunked else 'steps'}")
        return fill.name

    def _node(self, op: Op) -> ast.expr:
        """The expression in the allocation that has this value."""
        at = self.fill.function.body.at
        parts = (part for part in ast.walk(self.fill.made.node) if isinstance(part, ast.expr))
        node = next((part for part in parts if at.get(part) is op), None)
        if node is None:
            raise Unspellable
        return node

    def _collect(self, is_guarded: bool) -> Collection:
        fill, span, order = self.fill, self._facts.span, self._order
        self._saved = {}
        conversion = self._conversion() if is_guarded else ""
        stores = []
        for write in fill.writes:
            guards = self._value_guards(write, conversion) if is_guarded else ""
            index = "" if self.appends else self._hole(write.slot.indices[0])
            stores.append(Store(span(write.statement), span(write.slot.node), index, guards))
        start, test, empty = "[]", "", ""
        if not self.appends:
            start = f"list({fill.name}.unbind({self._slot.dim or ''}))"
        elif order and order.skips_first:
            start = f"[{self._allocation(fill.made, self._slot_sizes())}]"
        axes = range(self._slot.dim, self._slot.dim + len(self._slot.indices))
        if is_guarded and not all(self._loops.orders.has_slots(fill, axis) for axis in axes):
            test, empty = self.items, ""
            if self.appends:
                empty = self._allocation(fill.made)
                may_have_run = len(axes) > 1  # The outer one of two loops.
                if not all(self._is_stable(n, may_have_run) for n in self._arguments(fill.made)):
                    raise Unspellable
            if self.appends and order and order.skips_first and self._made.sizes:
                size = self._node(self._made.sizes[self._slot.dim])
                test = self._lasting([size], self._hole(size), "length")
        result = self._result(is_guarded, "" if self.casts_each else conversion)
        moves = tuple(span(own_part(fill, each)) for each in fill.preparations if self.appends)
        before = (
            fill.statements[0] if self.appends else (fill.statements[:1] + fill.preparations)[-1]
        )
        return Collection(
            name=fill.name,
            items=self.items,
            statement=span(before),
            allocation=span(fill.made.node) if self.appends else None,
            saved=tuple(self._saved.items()),
            start=start,
            stores=tuple(stores),
            result=result,
            test=test,
            empty=empty,
            moves=moves,
        )

    def _result(self, is_guarded: bool, conversion: str) -> str:
        guards, made, dim = self._guards, self._made, self._slot.dim
        is_reversed = self.appends and self._order and self._order.is_reversed
        dim += len(self._slot.indices) - 1 if dim < 0 else 0
        joined = "torch.cat" if self._is_chunked else "torch.stack"
        joined += f"({self.items}{'[::-1]' * bool(is_reversed)}{f', dim={dim}' * bool(dim)})"
        has_layout = is_guarded and guards.keeps_placeholder_layout
        if is_guarded and guards.may_stack_channels_last and not has_layout:
            joined += ".contiguous()"
        if self.appends and self._slot.indices[1:]:
            nodes = [self._node(each) for each in made.sizes or ()]
            if not nodes or "detach_" in self.fill.function.body.named:  # A view refuses that.
                raise Unspellable
            joined += f".view({self._shape(nodes, [self._hole(each) for each in nodes], 'size')})"
        if not self.appends and is_guarded and (has_layout or guards.clones_tracked_tensor):
            if not self.fill.reads:
                return f"{self.fill.name}.copy_({joined})"
            # The backward pass may need rows of the placeholder as they were.
            return f"torch.empty_like({self.fill.name}).copy_({joined})" if has_layout else joined
        if has_layout:
            if not all(map(self._is_stable, self._arguments(self.fill.made))):
                raise Unspellable
            return f"{self._allocation(self.fill.made)}.copy_({joined})"
        return joined + conversion

    def _allocation(self, op: Op, sizes: list[str] | None = None) -> str:
        """The allocation without its `Variable`, perhaps with other sizes."""
        node, inner, hole = op.node, self._inner(op), self._hole
        if inner and not op.method.islower():
            return self._allocation(inner, sizes)
        given = [hole(each) for each in node.args]
        keywords = {each.arg: hole(each.value) for each in node.keywords}
        if sizes is not None and not inner:
            is_full = op.args[0].name.endswith("full")
            is_listed = is_full or not sizes or "size" in keywords
            keywords.pop("size", None)
            listed = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
            given = [*([listed] if is_listed else sizes), *given[1:] * is_full]
            if not sizes and op.args[0].name.endswith(("new", "Tensor")):
                raise Unspellable
        callee = f"{self._allocation(inner, sizes)}.{op.method}" if inner else hole(node.func)
        return f"{callee}({', '.join([*given, *(f'{k}={v}' for k, v in keywords.items())])})"

    def _slot_nodes(self) -> list[ast.expr]:
        sizes, axes = self._made.sizes, self._guards.slot_axes
        if sizes is None or axes is None:
            raise Unspellable
        return [self._node(sizes[axis]) for axis in axes]

    def _slot_sizes(self) -> list[str]:
        return [self._hole(each) for each in self._slot_nodes()]

    def _shape(self, nodes: list[ast.expr], sizes: list[str], role: str) -> str:
        listed = f"({', '.join(sizes)},)" if len(sizes) == 1 else f"({', '.join(sizes)})"
        found = self._lasting(nodes, listed, role)
        return ", ".join(sizes) if found == listed else found

    def _value_guards(self, write: Write, conversion: str) -> str:
        fit, extra = self._guards.fit(write)
        found = ""
        if fit is not Fit.EXACT:
            method = "reshape" if fit is Fit.LEADING_ONES else "expand"
            found = ".squeeze(0)" * extra + self._shaping(write, method)
        if self.fill.reads and self._guards.permutes and len(self._guards.slot_axes or "..") > 1:
            found += ".contiguous()"  # A view of it, or a random mask for it, depends on strides.
        found += conversion * self.casts_each
        return found + ".clone()" * self._guards.may_change(write)

    def _shaping(self, write: Write, method: str) -> str:
        made, piece, hole = self._made, write.slot.indices[0], self._hole
        if self._guards.slot_axes == []:
            return ".reshape([])" if self.items != self.fill.name else ".reshape(())"
        is_seeded = not self.appends or (self._order and self._order.skips_first)
        try:
            nodes, sizes = self._slot_nodes(), self._slot_sizes()
            if not is_seeded or all(_is_pure(each) and self._is_stable(each) for each in nodes):
                if isinstance(piece, ast.Slice):
                    if not all(map(self._is_stable, nodes)):
                        raise Unspellable
                    sizes[write.slot.dim] = self._chunk_size(piece, sizes[write.slot.dim])
                return f".{method}({self._shape(nodes, sizes, 'shape')})"
        except Unspellable:
            pass
        if is_seeded:
            return f".{method}_as({self.items}[0])"
        like = self._node(made.shaped_like) if made.shaped_like else None
        if like is None or not self._is_stable(like):
            raise Unspellable
        indices = [
            f"{hole(each.lower)}:{hole(each.upper)}"
            if isinstance(each, ast.Slice) and each.lower and each.upper
            else hole(each)
            for each in write.slot.indices
        ]
        dim, taken = write.slot.dim, len(indices)
        pieces = [*":" * dim, *indices] if dim >= 0 else ["...", *indices, *":" * (-dim - taken)]
        return f".{method}_as({hole(like)}[{', '.join(pieces)}])"

    def _chunk_size(self, piece: ast.Slice, extent: str) -> str:
        assert piece.lower and piece.upper and self._order
        at, sizes = self.fill.function.body.at, self._loops.sizes
        lower, upper = self._hole(piece.lower), self._hole(piece.upper)
        width = sizes.of(at[piece.upper]) - sizes.of(at[piece.lower])
        parts = (n for n in ast.walk(piece.upper) if isinstance(n, ast.expr) and n in at)
        step = next((self._hole(n) for n in parts if sizes.of(at[n]) == width), None)
        is_clipped = self._facts.program.symbols.callee(identity(at[piece.upper])) == "min"
        if is_clipped or not self._order.has_ragged_end:
            return step or f"{upper} - {lower}"
        return f"min({step}, {extent} - {lower})" if step else f"min({upper}, {extent}) - {lower}"

    def _conversion(self) -> str:
        guards, dtype, device = self._guards, self._made.dtype, self._made.device
        casts, moves = guards.casts(self._only_moves), guards.moves()
        if not self.appends:
            return f".to({self.fill.name})" * (casts or moves)
        if self._order and self._order.skips_first:
            return f".to({self.items}[0])" * (casts or moves)
        if guards.keeps_placeholder_layout and not self.casts_each:
            return ""
        moves = moves and not (self.fill.preparations and device == Target())
        if casts and dtype.like and device.like and key(dtype.like) == key(device.like):
            if self._is_stable(like := self._node(dtype.like)):
                return f".to({self._hole(like)})"
        calls = [self._call(device, "device")] if moves else []
        calls += [self._call(dtype, "dtype")] if casts else []
        if [method for method, _ in calls] == ["to", "to"]:
            calls = [("to", f"{calls[0][1]}, {calls[1][1]}")]
        return "".join(f".{method}({given})" for method, given in calls)

    def _call(self, target: Target, axis: str) -> tuple[str, str]:
        """The method, and its argument, that gives a tensor this dtype or device."""
        if source := target.like or target.given:
            node = self._node(source)
            template = self._hole(node) + f".{axis}" * bool(target.like)
            return target.method or "to", self._lasting([node], template, axis)
        if not target.method and self._facts.program.features.has(Feature.OTHER_DEFAULTS):
            raise Unspellable
        return target.method or ("float" if axis == "dtype" else "cpu"), ""

    def replacements(self) -> list[Replace]:
        """The reads of slots, and of the sizes and dtype of a placeholder that is gone."""
        span = self._facts.span
        found = [
            Replace(span(slot.node), f"{self.items}[{{0}}]", (span(slot.indices[0]),))
            for slot in self.fill.reads
        ]
        return found + [self._described(node) for node in self.fill.metadata if self.appends]

    def _described(self, node: ast.expr) -> Replace:
        made, op = self._made, self.fill.function.body.at[node]
        if self.fill.preparations:
            raise Unspellable
        source, suffix = None, ""
        if op.name in ("dtype", "device"):
            target = made.dtype if op.name == "dtype" else made.device
            is_same = target.given and (op.name == "dtype" or target.given.name == "device")
            source = target.like or (target.given if is_same else None)
            suffix = f".{op.name}" * bool(target.like)
        elif op.kind is Kind.ATTRIBUTE and made.shaped_like:
            source, suffix = made.shaped_like, f".{op.name}"
        elif made.sizes:
            op = op.users[0] if op.kind is Kind.ATTRIBUTE and len(op.users) == 1 else op
            size = self._loops.sizes.of
            source = next((each for each in made.sizes if size(each) == size(op)), None)
        spelled = self._node(source) if source else None
        is_plain = isinstance(spelled, (ast.Name, ast.Attribute, ast.Constant, ast.Call))
        if not spelled or not is_plain or not self._is_stable(spelled):
            raise Unspellable
        if not isinstance(op.node, ast.expr) or ".data" in (code := ast.unparse(spelled)):
            raise Unspellable
        return Replace(self._facts.span(op.node), code + suffix)


def _conditions(node: ast.AST) -> list[ast.expr]:
    return [each.test for each in ast.walk(node) if isinstance(each, (ast.If, ast.IfExp))]


def _is_pure(node: ast.AST) -> bool:
    """Whether evaluating it again, or not at all, makes no difference."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            if getattr(part.func, "attr", getattr(part.func, "id", "")) not in _PURE_CALLS:
                return False
        elif isinstance(part, (ast.NamedExpr, ast.Yield, ast.Await)):
            return False
    return True
