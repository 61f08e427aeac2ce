"""Tensors that are allocated blank and then filled, slot by slot, in a loop."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis.aliases.uses import Effect, Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.operations import step_name
from torchmend_codemods.analysis.code.scopes import Module, Scope, definitions, only_value, scope_of
from torchmend_codemods.analysis.code.syntax import begin, parent, statement_of
from torchmend_codemods.analysis.code.wording import cite, quote, where
from torchmend_codemods.analysis.graphs.gradmode import grad_is_off
from torchmend_codemods.analysis.graphs.passes import Passes
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.layouts import Layouts
from torchmend_codemods.analysis.loops.allocations import Allocation, allocation
from torchmend_codemods.analysis.loops.counting import Counter, counter, is_integer
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.analysis.tensors import conventions
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.causes import Cause, Obstacle

_FROM_PYTHON = ("tensor", "from_numpy", "FloatTensor")
_NO_GAIN = (Kind.SCALAR, Kind.ARRAY, Kind.OTHER)
_DIRECT = (
    Effect.MEASURED,
    Effect.EXTRACTED,
    Effect.READ,
    Effect.SAVED,
    Effect.INSPECTED,
    Effect.WRITTEN,
)


class Access(NamedTuple):
    """`out[:, t]`, selecting one slot."""

    node: ast.Subscript
    position: ast.expr
    dim: int


class Write(NamedTuple):
    target: ast.Subscript
    value: ast.expr
    copy: ast.Call | None  # For `out[t].copy_(value)`.
    data: ast.Attribute | None  # For a write through `.data`.

    @property
    def variable(self) -> ast.expr:
        inner = self.target.value
        return inner.value if inner is self.data and self.data else inner


class Placeholder(NamedTuple):
    binding: Binding
    allocation: Allocation
    counter: Counter
    writes: list[Write]
    accesses: list[Access]  # Every slot that the loop reads or writes, if nothing is in the way.
    obstacle: Obstacle | None

    @property
    def name(self) -> str:
        return syntax.dotted(self.binding.node)

    @property
    def reads_slots(self) -> bool:
        return len(self.accesses) > len(self.writes)


def slot_access(node: ast.Subscript) -> Access | None:
    parts = syntax.indices(node)
    picks = [at for at, part in enumerate(parts) if not syntax.is_full_slice(part)]
    dots = [at for at in picks if syntax.literal(parts[at]) is ...]
    picks = [at for at in picks if at not in dots]
    if len(picks) != 1 or len(dots) > 1 or not is_integer(parts[picks[0]]):
        return None
    from_end = dots and dots[0] < picks[0]
    return Access(node, parts[picks[0]], picks[0] - len(parts) if from_end else picks[0])


class Placeholders:
    def __init__(self, inference: Inference, layouts: Layouts, uses: Uses, passes: Passes) -> None:
        self._passes = passes
        self._inference, self._layouts, self._uses = inference, layouts, uses

    def find(self, module: Module) -> Iterator[Placeholder]:
        for scope in module.scopes_at(fill_offsets(module.source.text)):
            grouped: dict[tuple[Binding, ast.For], list[tuple[Write, Counter]]] = defaultdict(list)
            for write in () if scope.is_class else slot_writes(scope):
                found, counted = definitions(write.variable), _counter_of(write.target)
                if len(found) == 1 and counted and not grad_is_off(write.target):
                    if not syntax.contains(counted.loop, found[0].node):
                        grouped[found[0], counted.loop].append((write, counted))
            for (binding, _), own in grouped.items():
                writes = sorted((write for write, _ in own), key=lambda w: begin(w.target))
                if placeholder := self._judge(binding, own[0][1], writes):
                    yield placeholder

    def _judge(self, binding: Binding, counted: Counter, writes: list[Write]) -> Placeholder | None:
        value = binding.plain_value
        blank = allocation(value, self._layouts.sizes) if value else None
        if value is None or blank is None or blank.is_leaf:
            return None
        placeholder = Placeholder(binding, blank, counted, writes, [], None)
        partial = [write.target for write in writes if not slot_access(write.target)]
        if partial:
            obstacle = _not_whole(partial[0])
            cuts = any(write.data for write in writes)
            obstacle = obstacle or (Obstacle(Cause.PARTIAL_SLOTS, "it is padded") if cuts else None)
            gains = obstacle and self._gains(blank, value, writes)
            return placeholder._replace(obstacle=obstacle) if gains else None
        if not self._gains(blank, value, writes):
            return None
        accesses, obstacle = self._accesses(placeholder)
        return placeholder._replace(accesses=accesses, obstacle=obstacle)

    def _gains(self, blank: Allocation, value: ast.expr, writes: list[Write]) -> bool:
        """Whether a gradient could ever flow through the placeholder."""
        scope, model = scope_of(value), blank.factory.subject
        if self._passes.is_autograd_function(scope):
            return False
        if any(conventions.prepares_data(outer.name) for outer in scope.chain()):
            return False
        dtype = self._layouts.of(value).dtype
        if shapes.is_integral(dtype):
            return False
        if model and conventions.holds_integers(step_name(model)):
            if dtype == self._layouts.of(model).dtype:
                return False
        if any(write.data and self._layouts.of(write.value).constant for write in writes):
            return False
        return not all(self._is_plain_data(write.value) for write in writes)

    def _is_plain_data(self, value: ast.expr) -> bool:
        source = only_value(value) or value
        is_literal = isinstance(source, (ast.List, ast.Constant))
        converts = isinstance(source, ast.Call) and step_name(source) in _FROM_PYTHON
        return is_literal or converts or self._inference.glance(value).kind in _NO_GAIN

    def _accesses(self, placeholder: Placeholder) -> tuple[list[Access], Obstacle | None]:
        binding, loop, name = placeholder.binding, placeholder.counter.loop, placeholder.name
        scope, first = scope_of(loop), slot_access(placeholder.writes[0].target)
        assert first

        def shared(detail: str) -> tuple[list[Access], Obstacle]:
            return [], Obstacle(Cause.SHARED_PLACEHOLDER, detail)

        if (
            "." in name
            or scope_of(binding.node) is not scope
            or name in scope.index.declared_outside
        ):
            return shared(f"`{name}` is stored where other code can see it")
        if binding.is_chained:
            return shared(f"`{name}` is allocated under a second name at {where(binding.node)}")
        if captured := scope.captures(name):
            return shared(f"`{name}` is captured at {where(captured[0])}")
        if any(_catches(o) for write in placeholder.writes for o in syntax.ancestors(write.target)):
            return shared(f"`{name}` is filled inside `try`, where an error leaves it half full")
        uses = (use for use in scope.readers(binding) if syntax.contains(loop, use))
        if grad_is_off(loop) or grad_is_off(binding.node) or any(map(grad_is_off, uses)):
            return shared(f"`{name}` is made or used partly under no_grad")
        written = {write.variable: write for write in placeholder.writes}
        outer_loops = [o for o in syntax.loops_around(loop) if begin(o) > binding.when]
        end = syntax.finish(outer_loops[-1] if outer_loops else loop)
        accesses = []
        for use in scope.readers(binding):
            if syntax.is_deferred(use) and begin(use) < end:
                return shared(f"`{name}` is captured at {where(use)}")
            if not syntax.contains(loop, use):
                if begin(use) < end and not self._stays_direct(use):
                    return shared(f"{cite(statement_of(use))} keeps a reference to `{name}`")
                continue
            outer = written[use].target if use in written else parent(use)
            access = slot_access(outer) if isinstance(outer, ast.Subscript) else None
            in_body = syntax.in_block(loop.body, use)
            if access and access.dim == first.dim and in_body and access.position is not use:
                if use not in written and not self._stays_in_loop(access.node, loop):
                    return shared(f"{cite(access.node)} is a view that outlives the loop")
                accesses.append(access)
            elif self._uses.effects(use) != {Effect.MEASURED} or isinstance(outer, ast.Subscript):
                return shared(f"{cite(outer)} uses `{name}` whole before the loop is over")
        return accesses, None

    def _stays_direct(self, use: ast.expr) -> bool:
        statement = statement_of(use)
        uses = self._uses.of(use)
        return all(u.effect in _DIRECT and statement_of(u.node) is statement for u in uses)

    def _stays_in_loop(self, slot: ast.Subscript, loop: ast.For) -> bool:
        for use in self._uses.of(slot):
            is_here = scope_of(use.node) is scope_of(loop)
            if use.effect in (Effect.KEPT, Effect.ALTERED) or (
                use.hidden and use.effect is Effect.WRITTEN
            ):
                return False
            if is_here and not syntax.contains(loop, use.node):
                return False
        return True


def slot_writes(scope: Scope) -> Iterator[Write]:
    for target in scope.index.item_stores:
        statement = statement_of(target)
        if isinstance(statement, (ast.Assign, ast.AugAssign)):
            value = Binding(target).value or statement.value
            yield Write(target, value, None, _data_in(target.value))
    for member in scope.index.attributes.get("copy_", ()):
        call, data = syntax.call_of(member), _data_in(member.value)
        slot = data.value if data else member.value
        if call and call.args and syntax.is_discarded(call) and isinstance(slot, ast.Subscript):
            yield Write(slot, call.args[0], call, data or _data_in(slot.value))


def _catches(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(step_name(item.context_expr) in ("suppress", "raises") for item in node.items)
    return type(node).__name__.startswith("Try")


def _data_in(node: ast.expr) -> ast.Attribute | None:
    return node if isinstance(node, ast.Attribute) and node.attr == "data" else None


def _counter_of(target: ast.Subscript) -> Counter | None:
    """The innermost counting loop that the subscript depends on."""
    names = [node for node in ast.walk(target.slice) if isinstance(node, ast.Name)]
    found = list(filter(None, map(counter, names)))
    if not found and _is_chunk(target):
        loops = [loop for loop in syntax.loops_around(target) if isinstance(loop, ast.For)]
        moved = (b.node for name in names for b in definitions(name))
        if loops and any(syntax.contains(loops[0], node) for node in moved):
            return Counter(loops[0], None)
    return max(found, key=lambda counted: begin(counted.loop), default=None)


def _is_chunk(target: ast.Subscript) -> bool:
    picks = [
        p
        for p in syntax.indices(target)
        if not syntax.is_full_slice(p) and syntax.literal(p) is not ...
    ]
    return (
        len(picks) == 1
        and isinstance(picks[0], ast.Slice)
        and bool(picks[0].lower and picks[0].upper)
    )


def _not_whole(target: ast.Subscript) -> Obstacle | None:
    """Why a write that is no whole slot stays; None for padding and scattering."""
    if _is_chunk(target) and not isinstance(parent(target), ast.AugAssign):
        return Obstacle(Cause.CHUNKS, f"{quote(target)} writes a chunk, which `torch.cat` joins")
    if all(
        syntax.is_full_slice(p) or syntax.literal(p) is ... or is_integer(p)
        for p in syntax.indices(target)
    ):
        return Obstacle(Cause.PARTIAL_SLOTS, f"{quote(target)} indexes more than one dimension")
    return None
