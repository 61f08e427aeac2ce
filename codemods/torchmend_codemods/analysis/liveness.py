"""Whether a graph has saved a tensor at the moment when it is written.

`.data` hides a write from the version counter, and a rewrite shows it. The search starts at the
write and goes up through all callers, until the tensor is one that a function has made itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.callgraph import CONSTRUCTORS, Context, outermost
from torchmend_codemods.analysis.effects import Effects, Window
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import EXITS, STORES, Gradients
from torchmend_codemods.analysis.ir import Function, Kind, Op, after, before, horizon, members
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Place, Places, overlap
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.symbols import position

_HOLDING = frozenset((Kind.PHI, Kind.NARROW, Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK, Kind.ITEM))


class Why(IntEnum):
    PENDING = auto()  # `saver` has saved it, and the backward pass comes after `writer`.
    REPEATED = auto()  # `writer`'s function saves it too, and may run twice for one backward pass.
    GIVEN = auto()  # A pass writes what it was given, which an earlier layer may have saved.
    UNREADABLE = auto()  # `file` may call the writer, and cannot be parsed.


class Conflict(NamedTuple):
    why: Why
    writer: Op
    saver: Op | None = None
    file: Module | None = None


class _Graphs:
    """The graphs that a function's operations make, found up to `reached` so far."""

    def __init__(self) -> None:
        self.reached = self.covered = 0
        self.found: list[tuple[Op, set[Place], Window]] = []


class Liveness:
    def __init__(
        self, program: Program, places: Places, gradients: Gradients, effects: Effects
    ) -> None:
        self._program, self._places = program, places
        self._gradients, self._effects = gradients, effects
        self._at_write: Solver[tuple[Op, Place, bool], Conflict] = Solver(self._search_callers)
        self._after_save: Solver[tuple[Op, Place, Op | None], Conflict] = Solver(
            self._search_writes
        )
        self._graphs: dict[Function, _Graphs] = {}

    def of_write(self, op: Op, target: Op) -> Conflict | None:
        """What speaks against `op` writing to `target` where autograd sees it."""
        return _first(self._conflicts(op, target))

    def _conflicts(self, op: Op, target: Op) -> Iterator[Conflict]:
        has_graphs = self._program.features.has(Feature.GRADIENT_GRAPHS)
        for place in self._places.named(target):
            if not place.is_gradient:
                yield from self._at_write.ask((op, place, False))
            elif has_graphs and (maker := self._gradient_graph(op)):
                yield Conflict(Why.PENDING, op, maker)

    def _gradient_graph(self, write: Op) -> Op | None:
        """An earlier backward pass of the function that gave the gradients a graph of their own."""
        ops, is_backward = write.function.body.ops, self._gradients.is_backward
        makers = [op for op in ops if "create_graph" in op.keywords and op.method == "backward"]
        is_needed = makers and any(map(is_backward, members(write.function, after(write))))
        return next((op for op in makers if is_needed and after(op) & write.bit), None)

    def _search_callers(self, key: tuple[Op, Place, bool]) -> Iterator[Conflict]:
        op, place, is_early = key
        function, graph = op.function, self._program.graph
        aliases = self._places.aliases(place)
        if all(alias.is_gradient for alias in aliases):
            return
        if saver := self._pending(op, place, is_early):
            yield Conflict(Why.PENDING, op, saver)
            return
        is_new = function.this if function.name in CONSTRUCTORS else None
        outer = [
            p
            for p in aliases
            if p.outlives(function) and p.root is not is_new and not p.is_gradient
        ]
        if not outer or function.outer is None or function.is_class:
            return
        is_pass = Context.PASS in graph.own_contexts(function)
        is_given = [p for p in outer if p.root is not function.this or not _is_layer(function)]
        if is_pass and is_given:
            yield Conflict(Why.GIVEN, op)
            return
        callers = None if is_pass else graph.callers(function)
        if not callers or not callers.calls:
            saved = (save.place for save in self._effects.saved_by(function) if save.place)
            if overlap(saved, outer):
                yield Conflict(Why.REPEATED, op)
        for file in callers.unreadable if callers else ():
            if "backward" in file.text:
                yield Conflict(Why.UNREADABLE, op, file=file)
        is_early = is_early or bool(self._before_backward(function) & op.bit)
        for call in callers.calls if callers else ():
            for each in {p for alias in outer for p in self._places.at_caller(alias, call)}:
                yield from self._at_write.ask((call.op, each, is_early))

    @memo
    def _before_backward(self, function: Function) -> int:
        """The operations that a backward pass on a graph from outside may follow."""
        gradients, body = self._gradients, function.body
        if "backward" not in function.module.text and "grad(" not in function.module.text:
            return 0
        loads = (op for op in body.ops if op.kind in (Kind.ATTRIBUTE, Kind.PARAMETER, Kind.FREE))
        if not any(map(gradients.is_backward, body.ops)):
            loads = (op for op in body.parameters.values() if op is not function.this)
        passes = {
            sink for op in loads for sink in gradients.sinks(op) if gradients.is_backward(sink)
        }
        return before(op for sink in passes for op in gradients.runs(function, sink))

    def _pending(self, op: Op, place: Place, is_early: bool) -> Op | None:
        """An operation of the same function whose graph holds the place when `op` runs."""
        graphs, places = self._graphs_before(op), self._places
        if not graphs.covered & op.bit:
            return None
        aliases, function = places.aliases(place), op.function
        for saver, saved, window in graphs.found:
            if not (window.during | window.closing) & op.bit:
                continue
            known = {alias for each in saved for alias in places.aliases(each)}
            shared = [each for each in aliases if overlap([each], known)]
            is_same = any(self._is_same_object(saver, op, each.root) for each in shared)
            both_outer = all(any(p.outlives(function) for p in side) for side in (known, aliases))
            if (is_same or (both_outer and not shared)) and self._effects.is_open(
                window, saver, op, is_early
            ):
                origins = (origin for each in saved for origin in places.origins(each))
                if is_same or overlap(origins, places.origins(place)):
                    return saver
        return None

    def _is_same_object(self, saver: Op, writer: Op, root: Op) -> bool:
        """Whether the write can follow with the root not made anew, as in a loop's next round."""
        renewed = root.bit if root.function is writer.function and root is not writer else 0
        return bool(after(saver, renewed) & writer.bit)

    def _graphs_before(self, op: Op) -> _Graphs:
        graphs = self._graphs.setdefault(op.function, _Graphs())
        for earlier in op.function.body.ops[graphs.reached : horizon(op)]:
            by_stash: dict[Op | None, set[Place]] = {}
            for place, stash in self._effects.saves(earlier):
                assert place
                by_stash.setdefault(stash, set()).add(place)
            for stash, saved in by_stash.items():
                for window in self._effects.windows(earlier, stash):
                    graphs.found.append((earlier, saved, window))
                    graphs.covered |= window.during | window.closing
        graphs.reached = max(graphs.reached, horizon(op))
        return graphs

    def of_read(self, read: Op) -> Conflict | None:
        """What speaks against an alias sharing the version counter of its source."""
        return _first(self._conflicts_of_alias(read))

    def _conflicts_of_alias(self, read: Op) -> Iterator[Conflict]:
        effects, places = self._effects, self._places
        for alias, user in self._alias_uses(read):
            own = places.named(alias)
            is_callee = bool(self._program.callees(user))
            written = effects.writes(user) if is_callee else ()
            if alias in effects.targets(user) or overlap(written, own):
                yield from self._conflicts(user, alias)
            for place, stash in effects.saves(user):
                if place and not place.is_gradient and overlap([place], own):
                    yield from self._after_save.ask((user, place, stash))
            owner = user.function.owner
            if user.kind is Kind.RETURN and owner and user.function.name == "forward":
                if self._program.classes.is_autograd_function(owner):
                    yield Conflict(Why.GIVEN, user)

    def _alias_uses(self, read: Op) -> Iterator[tuple[Op, Op]]:
        """Each use of the alias, and of its views, wherever they are returned or stored."""
        found, seen = [read], {read}
        for alias in found:
            onward = list(self._program.symbols.loads(alias))
            for use in alias.users:
                is_method = use.kind is Kind.ATTRIBUTE and any(use.calls())
                for user in use.calls() if is_method else (use,):
                    yield alias, user
                    onward += self._aliases_after(alias, user)
            found += [op for op in dict.fromkeys(onward) if op not in seen]
            seen.update(onward)

    def _aliases_after(self, alias: Op, user: Op) -> Iterable[Op]:
        program = self._program
        if user.kind in EXITS:
            return [call.op for call in program.graph.callers(user.function).calls]
        if user.kind in STORES:
            return self._after_store(alias, user)
        if user.kind in _HOLDING:
            return [user] if user.kind is not Kind.ITEM or user.args[0] is alias else []
        return [user] if self._gives_alias(user, alias) else []

    def _gives_alias(self, op: Op, alias: Op) -> bool:
        if op.name == "data" or (op.kind is Kind.CALL and op.args[0].name in ("numpy", "deepcopy")):
            return False
        if operation := self._program.operation(op):
            return alias in operation.aliased
        dotted = self._program.symbols.callee(op)
        if dotted in library.COLLECTING | library.JOINING or op.method in library.CONTAINER_METHODS:
            return True
        return bool(self._program.callees(op)) and overlap(
            self._places.of(op), self._places.named(alias)
        )

    def _after_store(self, alias: Op, store: Op) -> list[Op]:
        program = self._program
        if store.kind is Kind.STORE_ITEM:
            if store.args[0] is alias:
                return [store]
            if not self._places.named(alias) <= self._places.named(store):
                return []  # Copied into a tensor.
            if outermost(store.args[0]).kind is Kind.PARAMETER:
                return [store]
            return [store, *program.graph.readers(store)]
        if store.name == "data" or store.args[store.kind is Kind.STORE_ATTRIBUTE] is not alias:
            return []
        if store.name in torch_ops.PARAMETER_NAMES:
            # Every layer has these names, so only the class itself can be meant.
            cls = program.classes.class_of_self(store.args[0])
            own = program.classes.fields(cls, store.name) if cls else []
            return [
                op
                for op in (*own, *store.function.body.named[store.name])
                if op.kind is Kind.ATTRIBUTE
            ]
        return program.graph.readers(store)

    def _search_writes(self, key: tuple[Op, Place, Op | None]) -> Iterator[Conflict]:
        """The writes to a place that come while the graph of `saver` holds it."""
        saver, place, stash = key
        effects, places, function = self._effects, self._places, saver.function
        aliases = places.aliases(place)
        for window in effects.windows(saver, stash):
            for op in members(function, window.during):
                written = {alias for each in effects.writes(op) for alias in places.aliases(each)}
                shared = [each for each in aliases if overlap([each], written)]
                if any(self._is_same_object(saver, op, each.root) for each in shared):
                    if effects.is_open(window, saver, op, False):
                        yield Conflict(Why.PENDING, op, saver)
                        return
        outer = [each for each in aliases if each.outlives(function)]
        keepers = set(effects.leaves(saver, stash)) if outer else ()
        graph = self._program.graph
        if keepers and Context.PASS in graph.own_contexts(function):
            if overlap(effects.written_by(function), [p for p in outer if p.root is function.this]):
                yield Conflict(Why.REPEATED, saver)
        for call in graph.callers(function).calls if keepers else ():
            for each in {p for alias in outer for p in places.at_caller(alias, call)}:
                for keeper in keepers:
                    yield from self._after_save.ask((call.op, each, keeper))


def _is_layer(function: Function) -> bool:
    """Whether `self` is the module that a pass runs, and not a hook object or a context."""
    return function.name == "forward" and function.this is not None


def _first(conflicts: Iterable[Conflict]) -> Conflict | None:
    def order(each: Conflict) -> tuple[object, ...]:
        return each.why, position(each.writer), position(each.saver or each.writer), repr(each.file)

    return min(conflicts, key=order, default=None)
