"""Whether a graph has saved a tensor at the moment when it is written.

`.data` hides a write from the version counter, and a rewrite shows it. The search starts at the
write and goes up through all callers, until the tensor is one that a function has made itself.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.backward import Backward
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Context, outermost
from torchmend_codemods.analysis.effects import Effects, Window
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import EXITS, STORES, Gradients
from torchmend_codemods.analysis.ir import (
    Function,
    Kind,
    Op,
    after,
    before,
    horizon,
    members,
    takers,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.places import Place, Places, in_order, overlap
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.symbols import position
from torchmend_codemods.analysis.values import TENSORS, Is

_HOLDING = frozenset((Kind.PHI, Kind.NARROW, Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK, Kind.ITEM))
_VERSION = wrapped(
    r"""(?<!self)\._version\b(?! import)|(?:getattr|attrgetter)\((?:.*, *)?["']_version"""
)
_GIVEN = frozenset((Kind.ATTRIBUTE, Kind.PARAMETER, Kind.FREE))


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


# A write to a place by an operation, or by any call of a function. The flag says that a backward
# pass may follow the write before that call is over.
_Write = tuple[Op | Function, Place, bool]
# An operation that saves a place, for the graph of its result or for one that a store keeps.
_Saved = tuple[Op, Place, Op | None]


class _Graphs:
    """The graphs that a function's operations make, from the first `reached` candidates."""

    def __init__(self) -> None:
        self.reached = self.covered = 0
        self.found: list[tuple[Op, set[Place], Window]] = []


class Liveness:
    def __init__(
        self,
        program: Program,
        places: Places,
        gradients: Gradients,
        backward: Backward,
        effects: Effects,
    ) -> None:
        self._program, self._places = program, places
        self._gradients, self._backward, self._effects = gradients, backward, effects
        self._from_write = Search(self._step_from_write)
        self._from_alias = Search(self._step_from_alias)
        self._to_write = Search(self._step_to_write)
        self._from_save = Search(self._step_from_save)
        self._graphs: dict[Function, _Graphs] = {}

    def of_write(self, op: Op, target: Op) -> Conflict | None:
        """What speaks against `op` writing to `target` where autograd sees it."""
        named = in_order(self._places.named(target))
        has_graphs = self._program.features.has(Feature.GRADIENT_GRAPHS)
        if has_graphs and any(place.is_gradient for place in named):
            if maker := self._gradient_graph(op):
                return Conflict(Why.PENDING, op, maker)
        return self._from_write.nearest(
            *((op, each, False) for each in named if not each.is_gradient)
        )

    def version_reader(self, target: Op) -> Op | None:
        """Where code that is used along with the write reads the version of such a tensor."""
        value = self._program.known
        for reader in self._version_readers:
            if reader.kind is Kind.CONSTANT:  # A getter, which may be used anywhere.
                if Is.PARAMETER in value(target):
                    return reader
                continue
            read = reader.args[0]
            is_listed = read.kind is not Kind.ATTRIBUTE or target.kind is not Kind.ATTRIBUTE
            if self._are_used_together(reader.function, target.function) and (
                names.name_of(read) == names.name_of(target)
                or (is_listed and Is.PARAMETER in value(read) & value(target))
            ):
                return reader
        return None

    @memo
    def _are_used_together(self, reader: Function, writer: Function) -> bool:
        """Whether the writer's file has or names the reader, or a user of that runs the writer."""
        file, cls = writer.module, reader.owner
        if reader.module is file or (cls and file.has(cls.name)):
            return True
        # A closure is used where it is made, and a method where its object is.
        graph = self._program.graph
        makers = [op.function for op in graph.instances(cls, False)] if cls else [reader.outer]
        users = [each for each in (reader, *makers) if each]
        for user in users:
            is_near = user.module is reader.module or self._gives(user, cls)
            calls = graph.callers(user, False).calls * is_near
            users += dict.fromkeys(c.op.function for c in calls if c.op.function not in users)
        return any(op.function in users for op in self._backward.leading_to(writer))

    def _gives(self, function: Function, cls: Function | None) -> bool:
        """Whether it is a factory of a model, or its constructor, and so may hand out the class."""
        if not cls:
            return False
        results = (atom for op in function.results for atom in self._program.local_value(op))
        return function.name in CONSTRUCTORS or any(map(self._program.is_module, results))

    @cached_property
    def _version_readers(self) -> list[Op]:
        return [
            op
            for file in self._program.project.mentioning("_version")
            for op in file.named("_version", (m.start() for m in _VERSION.finditer(file.text)))
            if self._reads_version(op)
        ]

    def _reads_version(self, op: Op) -> bool:
        program = self._program
        if op.kind is not Kind.ATTRIBUTE:
            return any(program.symbols.callee(user) == "operator.attrgetter" for user in op.users)
        is_tensor = self._gradients.is_tensor(op.args[0])
        return is_tensor or not program.known(op.args[0]).isdisjoint(TENSORS)

    def _gradient_graph(self, write: Op) -> Op | None:
        """An earlier backward pass of the function that gave the gradients a graph of their own."""
        ops, is_backward = write.function.body.ops, self._gradients.is_backward
        makers = [op for op in ops if "create_graph" in op.keywords and op.method == "backward"]
        is_needed = makers and any(map(is_backward, members(write.function, after(write))))
        return next((op for op in makers if is_needed and after(op) & write.bit), None)

    def _step_from_write(self, write: _Write) -> tuple[Conflict | None, list[_Write]]:
        at, place, is_early = write
        graph, places = self._program.graph, self._places
        if isinstance(at, Function):
            calls = graph.callers(at).calls
            pairs = (
                (call.op, each)
                for call in calls
                for each in in_order(places.at_caller(place, call))
            )
            return None, [(op, each, is_early) for op, each in pairs if not each.is_gradient]
        if saver := self._pending(at, place, is_early):
            return Conflict(Why.PENDING, at, saver), []
        function, outer = at.function, places.outside(place, at.function)
        if not (outer and function.decorators) and (given := self._yielded(at, place)):
            return Conflict(Why.PENDING, at, given), []
        if not outer or function.outer is None or function.is_class:
            return None, []
        if Context.PASS in graph.own_contexts(function):
            if any(each.root is not function.this or not _is_layer(function) for each in outer):
                return Conflict(Why.GIVEN, at), []
        else:
            callers = graph.callers(function)
            if file := next((each for each in callers.unreadable if "backward" in each.text), None):
                return Conflict(Why.UNREADABLE, at, file=file), []
            # A library that is handed the function may call it several times in a row.
            is_handed = any(
                call.given is None and call.op.kind is Kind.CALL for call in callers.calls
            )
            is_handed = is_handed and (
                at.kind is not Kind.CALL or bool(self._program.operation(at))
            )
            if callers.calls and not (is_handed and self._saves_any(function, outer)):
                is_early = is_early or bool(self._before_backward(function) & at.bit)
                return None, [
                    (function, each, is_early) for each in in_order({p.coarse for p in outer})
                ]
        return Conflict(Why.REPEATED, at) if self._saves_any(function, outer) else None, []

    def _yielded(self, write: Op, place: Place) -> Op | None:
        """Where a generator has handed out the tensor, to code that may have saved it."""
        yields = (op for op in write.function.body.exits if op.kind is Kind.YIELD)
        for op in yields:
            if overlap(self._places.of(op.args[0]), [place]):
                if self._is_same_object(op, write, place.root):
                    return op
        return None

    def _saves_any(self, function: Function, places: list[Place]) -> bool:
        return overlap(
            (save.place for save in self._effects.saved_by(function) if save.place), places
        )

    @memo
    def _before_backward(self, function: Function) -> int:
        """The operations that a backward pass on a graph from outside may follow."""
        gradients, backward = self._gradients, self._backward
        given = (op for op in function.body.ops if op.kind in _GIVEN and op is not function.this)
        sinks = (
            sink for op in given if backward.is_differentiated(op) for sink in gradients.sinks(op)
        )
        passes = set(filter(gradients.is_backward, sinks))
        return before(op for sink in passes for op in backward.runs(function, sink))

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
            is_outer = place.root.function is not function or any(
                p.outlives(function) for p in aliases
            )
            both_outer = is_outer and any(p.outlives(function) for p in known)
            if both_outer and not shared:
                is_same = any(places.may_meet(each, place) for each in saved)
            if is_same and self._effects.is_open(window, saver, op, is_early):
                return saver
        return None

    def _is_same_object(self, saver: Op, writer: Op, root: Op) -> bool:
        """Whether the write can follow with the root not made anew, as in a loop's next round."""
        renewed = root.bit if root.function is writer.function and root is not writer else 0
        return bool(after(saver, renewed) & writer.bit)

    def _graphs_before(self, op: Op) -> _Graphs:
        graphs = self._graphs.setdefault(op.function, _Graphs())
        candidates = self._effects.candidates(op.function)
        end = bisect_left(candidates, horizon(op), key=lambda each: each.index)
        for earlier in candidates[graphs.reached : end]:
            by_stash: dict[Op | None, set[Place]] = {}
            for place, stash in self._effects.saves(earlier):
                assert place
                by_stash.setdefault(stash, set()).add(place)
            for stash, saved in by_stash.items():
                for window in self._effects.windows(earlier, stash):
                    graphs.found.append((earlier, saved, window))
                    graphs.covered |= window.during | window.closing
        graphs.reached = max(graphs.reached, end)
        return graphs

    def of_read(self, read: Op) -> Conflict | None:
        """What speaks against an alias sharing the version counter of its source."""
        return self._from_alias.nearest(read)

    def write_through(self, read: Op) -> Op | None:
        """Where something writes to the alias, and so to its source."""
        return self._to_write.nearest(read)

    def is_written_by(self, user: Op, tensor: Op) -> bool:
        """Whether one use of the tensor writes it, or hands it to code that does."""
        onward = self._aliases_after(tensor, user)
        return self._writes(user, tensor) or bool(self._to_write.nearest(*onward))

    def _step_from_alias(self, alias: Op) -> tuple[Conflict | None, list[Op]]:
        conflicts = (self._of_use(alias, user) for user in takers(alias))
        conflict = next(filter(None, conflicts), None)
        return conflict, [] if conflict else self._onward(alias)

    def _step_to_write(self, alias: Op) -> tuple[Op | None, list[Op]]:
        writes = (user for user in takers(alias) if self._writes(user, alias))
        return next(writes, None), self._onward(alias)

    @memo
    def _onward(self, alias: Op) -> list[Op]:
        """Its views, and where it is returned or stored."""
        later = (each for user in takers(alias) for each in self._aliases_after(alias, user))
        return [*self._program.symbols.loads(alias), *later]

    @memo
    def _writes(self, user: Op, alias: Op) -> bool:
        written = self._effects.writes_by_callees(user, alias)
        is_below = bool(written) and overlap(written, self._places.named(alias))
        return is_below or alias in self._effects.targets(user)

    def _of_use(self, alias: Op, user: Op) -> Conflict | None:
        effects, function = self._effects, user.function
        if user.kind is Kind.RETURN and function.owner and function.name == "forward":
            is_wrapped = self._program.classes.is_autograd_function(function.owner)
            return Conflict(Why.GIVEN, user) if is_wrapped else None
        if self._writes(user, alias) and (conflict := self.of_write(user, alias)):
            return conflict
        saves = [
            (place, stash)
            for place, stash in effects.saves(user)
            if place and not place.is_gradient
        ]
        own = [
            (place, stash) for place, stash in saves if overlap([place], self._places.named(alias))
        ]
        own.sort(key=lambda save: (position(save[0].root), save[0].path, position(save[1] or user)))
        return self._from_save.nearest(*((user, place, stash) for place, stash in own))

    def _aliases_after(self, alias: Op, user: Op) -> Iterable[Op]:
        program = self._program
        if user.kind in EXITS:
            # No call names a special method, so its object must be followed.
            is_special = user.function.name in ("__getitem__", "__iter__", "__next__")
            return [call.op for call in program.graph.callers(user.function, is_special).calls]
        if user.kind in STORES:
            return self._after_store(alias, user)
        if user.kind in _HOLDING:
            return [user] if user.kind is not Kind.ITEM or user.args[0] is alias else []
        calls = program.callees(user) if self._gradients.is_tensor(alias) else ()
        given = (each for call in calls for each in call.parameters(alias))
        kept = [op for op in given if any(use.kind is Kind.STORE_ATTRIBUTE for use in op.users)]
        return [user] * self._gives_alias(user, alias) + kept

    def _gives_alias(self, op: Op, alias: Op) -> bool:
        if op.name == "data" or (op.kind is Kind.CALL and op.args[0].name in ("numpy", "deepcopy")):
            return False
        if operation := self._program.operation(op):
            return alias in operation.aliased
        dotted = self._program.symbols.callee(op)
        if dotted in library.COLLECTING | library.JOINING or op.method in library.CONTAINER_METHODS:
            return True
        return bool(dotted == "functools.partial" or self._program.callees(op)) and overlap(
            self._places.of(op), self._places.named(alias)
        )

    def _after_store(self, alias: Op, store: Op) -> list[Op]:
        program = self._program
        if store.kind is Kind.STORE_ITEM:
            if store.args[0] is alias:
                return [store]
            if store.args[0].name == "data" or not program.local_value(store.args[0]).isdisjoint(
                TENSORS
            ):
                return []  # Copied into a tensor.
            if outermost(store.args[0]).kind is Kind.PARAMETER:
                return [store]
            return [store, *program.graph.readers(store)]
        if store.name == "data" or store.args[store.kind is Kind.STORE_ATTRIBUTE] is not alias:
            return []
        if store.name in torch_ops.PARAMETER_NAMES:
            # Every layer has these names, so only the class and the callers can be meant.
            cls = program.classes.class_of_self(store.args[0])
            own = program.classes.fields(cls, store.name) if cls else []
            nearby = (*own, *store.function.body.named[store.name], *self._in_callers(store))
            return [op for op in nearby if op.kind is Kind.ATTRIBUTE]
        return program.graph.readers(store)

    def _in_callers(self, store: Op) -> Iterator[Op]:
        """Where the callers of a function name the attribute that it stores."""
        places = self._places
        pending = [(store.function, each) for each in in_order(places.named(store.args[0]))]
        for function, owner in pending:
            for op in function.body.named.get(store.name, ()):
                if op.args and overlap([owner], places.named(op.args[0])):
                    yield op
            is_shared = owner.outlives(function)
            for call in self._program.graph.callers(function, False).calls if is_shared else ():
                outer = [(call.op.function, p) for p in in_order(places.at_caller(owner, call))]
                pending += [each for each in outer if each not in pending]

    def _step_from_save(self, saved: _Saved) -> tuple[Conflict | None, list[_Saved]]:
        """Look for a write to the place while the graph holds it, and then follow the graph out."""
        saver, place, stash = saved
        effects, places, function = self._effects, self._places, saver.function
        aliases, graph = places.aliases(place), self._program.graph
        for window in effects.windows(saver, stash):
            for op in members(function, window.during):
                written = {
                    alias for each in effects.writes(op, True) for alias in places.aliases(each)
                }
                shared = [each for each in aliases if overlap([each], written)] if written else []
                if any(self._is_same_object(saver, op, each.root) for each in shared):
                    if effects.is_open(window, saver, op, False):
                        return Conflict(Why.PENDING, op, saver), []
        outer = in_order({each.coarse for each in places.outside(place, function)})
        keepers = sorted(effects.leaves(saver, stash), key=lambda op: position(op or saver))
        if not outer or not keepers:
            return None, []
        own = [each for each in outer if each.root is function.this]
        if Context.PASS in graph.own_contexts(function) and overlap(
            effects.written_by(function), own
        ):
            return Conflict(Why.REPEATED, saver), []
        return None, [
            (call.op, each, keeper)
            for call in graph.callers(function, bool(own) or _is_handed_on(function)).calls
            for keeper in keepers
            if keeper or effects.goes_on(call.op)
            for alias in outer
            for each in in_order(places.at_caller(alias, call))
        ]


def _is_handed_on(function: Function) -> bool:
    """Whether it is a closure or a layer, which few callers name."""
    is_closure = function.outer and function.outer.outer and not function.owner
    return bool(is_closure) or _is_layer(function)


def _is_layer(function: Function) -> bool:
    """Whether `self` is the module that a pass runs, and not a hook object or a context."""
    return function.name == "forward" and function.this is not None
