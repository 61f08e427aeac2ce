"""What an operation or a function saves for a backward pass, and what it writes.

A function's *summary* speaks of its parameters and of outer variables, and is put into the caller's
terms at each call. A callee that is not in sight saves the object that is called and its arguments.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.backward import Backward
from torchmend_codemods.analysis.calls import Call
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import EXITS, STORES, Gradients
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Kind,
    Op,
    after,
    before,
    bits,
    definitions,
    identity,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Place, Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import Inside, Instance, Is, Layer, Value, is_open, leaves

_PRODUCTS = torch_ops.words("mul matmul mm bmm mv dot")
_RUNNING_MODULES = torch_ops.words(
    "functional_call checkpoint checkpoint_sequential data_parallel starmap"
)
_NO_FORWARD = (
    torch_ops.MODULE_METHODS
    | library.CONTAINER_METHODS
    | torch_ops.words("append extend insert update step format join split __init__ backward")
)
_INERT = ("torch.nn.", "torch.optim.", "torch.utils.data", "torch.cuda.", "numpy.", "tqdm")
_RENORMING = Layer("Embedding", is_varied=True)
_WRITING_LAYERS = {_RENORMING, *(Layer(f"InstanceNorm{n}d") for n in "123")}
_RESETTING = torch_ops.words(
    "step load_state_dict reset_parameters reset_running_stats update_parameters"
)
_SQUEEZING = ("squeeze_", "unsqueeze_")
_ACTIVE = frozenset((Kind.CALL, Kind.OPERATOR, Kind.ITEM, Kind.STORE_ITEM))
_ACCESSES = frozenset((Kind.ATTRIBUTE, Kind.STORE_ATTRIBUTE))


class Save(NamedTuple):
    """A graph holds `place`. The graph is that of a result, or is kept by the store `stash`."""

    place: Place | None  # In a summary, None is the function's result.
    stash: Op | None = None


class Window(NamedTuple):
    """The operations during which a graph is alive, if `sink` leads to a backward pass."""

    during: int
    closing: int  # Calls that run that backward pass, so that only part of each is inside.
    sink: Op


class Effects:
    def __init__(
        self, program: Program, places: Places, gradients: Gradients, backward: Backward
    ) -> None:
        self._program, self._places = program, places
        self._gradients, self._backward = gradients, backward
        self._saves: Solver[Function, Save] = Solver(self._summarise_saves)
        self._stashes_below: Solver[Function, Op | Place] = Solver(self._find_stashes_below)
        self._writes: Solver[Function, Place] = Solver(self._summarise_writes)
        # What the graphs that outlive a call have saved.
        self.saved_by = self._saves.ask
        self.written_by = self._writes.ask

    def saves(self, op: Op) -> set[Save]:
        """What one operation saves, for a graph that may be needed."""
        found = set(map(Save, self._saved_for_result(op)))
        calls = self._backward.stashing.get(op, ())
        for call in () if self._program.operations.is_grad_off(op) else calls:
            for place, stash in self._own_stashes(call.function):
                found |= {Save(each, stash) for each in self._at_caller(place, call)}
            # A stash further down is taken to hold all that the call is given.
            below = self._stashes_below.ask(call.function)
            held = [*self._given(op), *(each for each in below if isinstance(each, Place))]
            found |= {Save(place, each) for each in below if isinstance(each, Op) for place in held}
        return found

    def _is_active(self, op: Op) -> bool:
        """Whether it may compute or write at all."""
        return op.kind in _ACTIVE or (op.kind in _ACCESSES and bool(self._program.callees(op)))

    def _saved_for_result(self, op: Op) -> set[Place]:
        program, places = self._program, self._places
        if not self._is_active(op) or program.operations.is_grad_off(op):
            return set()
        operation = program.operation(op)
        if op.kind is Kind.STORE_ITEM and self.targets(op):  # It saves its index as a read does.
            operation = Operation("index", torch_ops.INDEX, op.args[::2], {})
        if operation or (op.kind is not Kind.CALL and not program.callees(op)):
            letters = operation.letters if operation else ""
            is_saving = "d" in letters and ("s" in letters or "r" in letters) and self.goes_on(op)
            saved = self._saved_operands(op, operation) if operation and is_saving else ()
            return {place for each in saved for place in places.named(each)}
        goes_on, found = self.goes_on(op), set[Place]()
        # A forward pass is taken to save all of its module, which spares following it.
        is_pass = any(call.function.name == "forward" for call in program.callees(op))
        called = program.local_value(op.args[0]) if op.kind is Kind.CALL else ()
        is_layer = any(atom is Is.MODULE or isinstance(atom, Layer) for atom in called)
        is_unseen = is_pass or is_layer or not program.callees(op)
        for call in program.callees(op) if goes_on and not is_pass else ():
            for place, stash in self.saved_by(call.function):
                if not stash:
                    found |= self._at_caller(place, call)
        if is_unseen and (goes_on or self._is_caught(op)):
            found.update(self._saved_by_unseen(op))
        return found

    def _at_caller(self, place: Place | None, call: Call) -> set[Place]:
        """A place of a summary, or its result, in the caller's terms."""
        return self._places.at_caller(place, call) if place else {Place(call.op)}

    def _own_stashes(self, function: Function) -> list[Save]:
        is_possible = function in self._backward.stashers
        return [save for save in self.saved_by(function) if save.stash] if is_possible else []

    @memo
    def _given(self, call: Op) -> set[Place]:
        inputs = (call.receiver if call.method else call.inputs[0], *call.inputs[1:])
        named = {place for op in inputs for place in self._places.named(op)}
        return named | {place.plus(ANY) for place in named}

    def _find_stashes_below(self, function: Function) -> set[Op | Place]:
        """The stashes of its callees that outlive it, and the outer variables that they hold."""
        found: set[Op | Place] = set()
        for op, own in self._lasting_stashes(function):
            below = (self._stashes_below.ask(call.function) for call in self._backward.stashing[op])
            inner = own.union(*below)
            if self._freeing_loads(function):
                inner -= {
                    each for each in inner if isinstance(each, Op) and self._is_freed(op, each)
                }
            found |= inner
        return found

    @memo
    def _lasting_stashes(self, function: Function) -> list[tuple[Op, set[Op | Place]]]:
        """Its stashing calls whose graph is not freed, with what each callee stashes itself."""
        stashing, is_off, found = self._backward.stashing, self._program.operations.is_grad_off, []
        for op in function.body.ops:
            if (
                op in stashing
                and not is_off(op)
                and self._kept(op, op).during >> function.body.last
            ):
                saves = [each for call in stashing[op] for each in self._own_stashes(call.function)]
                held = (*(save.place for save in saves if save.place), *self._given(op))
                outer = {
                    each.whole
                    for each in held
                    if each.root.function is not function and each.outlives(function)
                }
                stashes = (save.stash for save in saves if save.stash)
                found.append((op, set[Op | Place](outer).union(stashes)))
        return found

    @memo
    def candidates(self, function: Function) -> list[Op]:
        """The operations whose graph can reach a sink at all, judged by use-def chains alone."""
        backward, ops = self._backward, function.body.ops
        found = [op for op in ops if backward.is_differentiated(op) or op in backward.stashing]
        dropped = [op for op in ops if op.kind is Kind.CALL and not op.users]
        found += [op for op in ops if op.kind is Kind.CALL and self._is_caught(op)]
        ends = [op for op in dropped if self._gradients.may_differentiate(op)]
        ends += [*function.body.exits, *(op for op in ops if op in backward.stashing)]
        ends += [op for op in ops if op.kind in STORES and backward.may_matter(op)]
        seen, writers = set(ends), self._gradients.writers(function)
        for op in ends:
            inputs = [each for each in (*op.inputs, *writers.get(op, ())) if each not in seen]
            seen.update(inputs)
            ends += inputs
        seen.update(found)
        return sorted(filter(self._is_active, seen), key=lambda op: op.index)

    @memo
    def goes_on(self, op: Op) -> bool:
        """Whether it makes a graph that may be needed."""
        gradients, result = self._gradients, self._result(op)
        if self._backward.is_differentiated(result):
            return gradients.is_tracked(op)
        is_used = result.users and gradients.is_graph(op)
        return bool(is_used) and any(map(self._backward.matters, gradients.sinks(result)))

    def _result(self, op: Op) -> Op:
        """What has the operation's graph: its value, or the tensor that it wrote."""
        operation = self._program.operation(op)
        is_statement = operation and operation.writes and not op.users
        subject = operation.subject if operation and is_statement else None
        return self._gradients.base(subject) if subject else op

    def _saved_operands(self, op: Op, operation: Operation) -> list[Op]:
        operands = list(operation.inputs) if "s" in operation.letters else []
        if operation.name == "index":
            operands = [
                each
                for index in operands[1:]
                for each in (index, *index.args * (index.name == "tuple"))
                if self._gradients.is_tensor(each)
            ]
        elif operation.plain_name in _PRODUCTS and len(operands) == 2:
            # Each factor is needed for the other's gradient.
            pairs = (operands, operands[::-1])
            operands = [one for one, other in pairs if self._gradients.is_tracked(other)]
        if operation.writes:
            operands = [each for each in operands if each is not operation.subject]
        return operands + [op] * ("r" in operation.letters)

    def _is_caught(self, call: Op) -> bool:
        """Whether a hook or a layer may keep the graph of a call whose result leads to no loss."""
        if call.method or not call.inputs[1:] or not self._catches_graphs:
            return False
        is_training = "backward" in call.function.body.named
        return not call.users or (is_training and not self._gradients.sinks(call))

    @cached_property
    def _catches_graphs(self) -> bool:
        is_hooked = self._program.features.has(Feature.FORWARD_HOOKS)
        layers = (each for each in self._backward.stashers if each.name == "forward")
        return is_hooked or any(self._program.graph.callers(each).is_lost for each in layers)

    def _saved_by_unseen(self, call: Op) -> Iterator[Place]:
        program, named = self._program, self._places.named
        dotted, callee = program.symbols.callee(call), call.args[0]
        name = callee.name.rpartition(".")[2] if not dotted else dotted.rpartition(".")[2]
        if not call.method and not call.inputs[1:]:
            return  # A closure that takes nothing is no model, and reveals none.
        if callee.name == "__class__" or program.symbols.callee(identity(callee)) == "type":
            return  # It builds another object of that class.
        value = program.local_value(callee)
        is_layer = any(isinstance(atom, (Layer, Instance)) for atom in value)
        is_builtin = dotted and "." not in dotted
        if (call.method in _NO_FORWARD and not is_layer) or is_builtin or value == {Is.RECORD}:
            return
        is_explicit = name == "forward"  # As in `nn.Linear.forward(self, x)`.
        is_inert = dotted.startswith(_INERT) or dotted.partition(".")[0] in sys.stdlib_module_names
        if is_inert and name not in _RUNNING_MODULES and not is_explicit:
            return
        is_method = call.method and (is_explicit or not (is_layer or self._is_child(callee)))
        modules = [] if dotted else [call.receiver if is_method else callee]
        is_running = name in _RUNNING_MODULES or is_explicit
        modules += [op for op in call.inputs[1:] if is_running or self._may_be_run(op, call)]
        yield from (place.plus(ANY) for module in modules for place in named(module))
        yield from () if dotted or call.method else named(callee)  # A `partial` holds arguments.
        yield from (place for given in call.inputs[1:] for place in named(given))
        if not all(isinstance(a, Layer) and a.name in torch_ops.PLAIN_LAYERS for a in value):
            yield Place(call)

    def _may_be_run(self, argument: Op, call: Op) -> bool:
        """Whether it is a model, by its name or by its type."""
        is_module = self._program.is_module
        return self._gradients.is_run(argument, call) or any(
            map(is_module, self._program.known(argument))
        )

    def _is_child(self, callee: Op) -> bool:
        """Whether `self.x` is a stored object, and not a method that may use all of self."""
        cls = self._program.classes.class_of_self(callee.args[0])
        return bool(cls and self._program.classes.stores(cls, callee.name))

    @memo
    def windows(self, op: Op, stash: Op | None) -> list[Window]:
        """When the graph that `op` makes is alive."""
        gradients, function = self._gradients, op.function
        if stash:
            return [self._kept(op, stash)]
        strong, weak, freeing = [], [], self._freeing(op)
        for carrier, user in gradients.carriers(self._result(op)):
            direct, _ = gradients.step(user, carrier)
            sinks = gradients.sinks_through(user, carrier)
            if backward := next(filter(gradients.is_backward, sinks), None):
                strong.append((carrier, user, backward, backward in direct))
            others = (sink for sink in sinks if not gradients.is_backward(sink))
            weak += [(carrier, user, sink) for sink in others if self._backward.matters(sink)]
        found = []
        for carrier, user, backward, closes in strong:
            during = before([user], carrier.bit)
            found.append(Window(during | user.bit * (not closes), user.bit, backward))
        if not weak and self._is_caught(op):
            passes = [each for each in function.body.ops if gradients.is_backward(each)]
            found += [Window(after(op, bits(passes)) & before([each]), 0, each) for each in passes]
        unfreed = after(op, bits(freeing)) if weak else 0
        for carrier, user, sink in weak:
            during = before([user], carrier.bit) | user.bit
            found.append(Window(during & unfreed & ~bits(freeing), 0, sink))
            is_kept = sink.kind in STORES or sink.kind is Kind.YIELD
            if is_kept and unfreed & user.bit and sink in gradients.step(user, carrier)[0]:
                found.append(self._kept(op, sink, user))
        return [window for window in found if window.during or window.closing]

    @memo
    def _freeing(self, op: Op) -> list[Op]:
        """The backward passes that let go of the operation's graph."""
        gradients = self._gradients
        return [
            user
            for carrier, user in gradients.carriers(self._result(op))
            if any(map(gradients.frees, gradients.step(user, carrier)[0]))
        ]

    def _kept(self, op: Op, store: Op, start: Op | None = None) -> Window:
        """From the operation, or from `start`, until its graph is freed."""
        stops = bits(self._freeing(op))
        during = after(start or op, stops)
        return Window(during & ~stops, during & stops, store)

    def is_open(self, window: Window, op: Op, at: Op, is_early: bool) -> bool:
        """Whether the graph that `op` made is still needed when `at` writes.

        `is_early` says that a backward pass inside `at` may come after the write.
        """
        if not (window.during | window.closing * is_early) & at.bit:
            return False
        gradients, sink = self._gradients, window.sink
        ends = self._backward.ends(sink)
        if sink.kind not in STORES:
            return bool(ends)
        stops = bits(
            each
            for end in ends
            if gradients.frees(end)
            for each in self._backward.runs(at.function, end)
            # A step of a schedule may be any of its functions.
            if each.kind is not Kind.CALL or each.method or len(self._program.callees(each)) < 2
        )
        is_reached = after(op, stops) & at.bit and (is_early or not stops & at.bit)
        return bool(ends and is_reached)

    @memo
    def leaves(self, op: Op, stash: Op | None) -> frozenset[Op | None]:
        """How the graph outlives its function: None by the result, or else by that store."""
        return frozenset(self._leave(op, stash))

    def _leave(self, op: Op, stash: Op | None) -> Iterator[Op | None]:
        gradients = self._gradients
        sinks = list(filter(self._backward.matters, gradients.sinks(self._result(op))))
        if stash is None and all(sink.kind in EXITS for sink in sinks):
            yield from [None] * bool(sinks)
            return
        last = 1 << op.function.body.last
        for window in self.windows(op, stash):
            sink = window.sink
            if sink.kind in EXITS and window.during & sink.bit:
                yield None
            elif sink.kind in STORES and window.during & last and not self._is_freed(op, sink):
                yield sink

    def _is_freed(self, op: Op, store: Op) -> bool:
        """Whether the function reads back what it stored, and runs backward on every path."""
        stops = self._freeing_loads(op.function).get(store.name, 0)
        return bool(stops) and not after(op, stops) >> op.function.body.last

    @memo
    def _freeing_loads(self, function: Function) -> dict[str, int]:
        """By an attribute's name, the function's backward passes that free the graph in it."""
        gradients, ops, found = self._gradients, function.body.ops, dict[str, int]()
        passes = set(filter(gradients.frees, ops))
        for load in ops if passes else ():
            if load.kind is Kind.ATTRIBUTE and (stops := bits(gradients.sinks(load) & passes)):
                found[load.name] = found.get(load.name, 0) | stops
        return found

    def _summarise_saves(self, function: Function) -> Iterator[Save]:
        places = self._places
        results = {place for op in function.results for place in places.named(op)}
        for op in self.candidates(function):
            for place in self._saved_for_result(op):
                aliases = {place} if place.outlives(function) else places.aliases(place)
                outer: list[Place | None] = [
                    each.coarse for each in aliases if each.outlives(function)
                ]
                outer += [None] * (not results.isdisjoint(aliases))
                for keeper in self.leaves(op, None) if outer else ():
                    yield from (Save(each, keeper) for each in outer)

    def writes(self, op: Op, asks_callers: bool = False) -> set[Place]:
        """What one operation writes, where the version counter sees it today."""
        program, named = self._program, self._places.named
        if not self._is_active(op):
            return set()
        targets = [each for each in self.targets(op) if not self.is_hidden(each)]
        found = {place for target in targets for place in named(target)}
        found |= self._written_by_calls(
            (program.near_callees if asks_callers else program.callees)(op)
        )
        if op.method in _RESETTING and not program.callees(op):
            found |= {place.plus(ANY) for place in named(op.receiver)}
        if asks_callers:
            found |= self._written_by_given_layer(op)
        called = leaves(program.local_value(op.args[0])) if op.kind is Kind.CALL else set()
        if not called.isdisjoint(_WRITING_LAYERS):
            found |= {place.plus(ANY) for place in named(op.args[0])}
        return found

    def writes_by_callees(self, op: Op, given: Op) -> set[Place]:
        """What a call that is given a tensor writes, asking callers what it runs."""
        program = self._program
        if program.callees(op):
            return self.writes(op)
        if op.kind is not Kind.CALL or given is op.args[0] or program.symbols.callee(op):
            return set()
        if callees := program.known_callees(op):
            return self._written_by_calls(callees)
        is_unseen = not op.method and is_open(program.known(op.args[0]))
        if is_unseen and self._reshapes_arguments:
            return set(self._places.named(given))
        return self._written_by_given_layer(op)

    def _written_by_given_layer(self, op: Op) -> set[Place]:
        """The input of a layer that works in place, where only callers may show that."""
        program = self._program
        if not program.may_run_project(op):
            return set()
        inputs = op.args[1:2] if _has_in_place_layer(program.known(op.args[0])) else ()
        return {place for each in inputs for place in self._places.named(each)}

    @cached_property
    def _reshapes_arguments(self) -> bool:
        """Whether any function squeezes its argument in place, as metrics do."""
        calls = (call for name in _SQUEEZING for call in self._program.method_calls(name))
        return any(op.kind is Kind.PARAMETER for call in calls for op in definitions(call.receiver))

    def _written_by_calls(self, calls: Iterable[Call]) -> set[Place]:
        written = ((place, call) for call in calls for place in self.written_by(call.function))
        return {each for place, call in written for each in self._places.at_caller(place, call)}

    def targets(self, op: Op) -> list[Op]:
        """The operands that it writes itself, with no function of the project in between."""
        program = self._program
        if op.kind is Kind.STORE_ITEM:
            is_indexed = op.args[2:] and not op.name.isidentifier()
            return [op.args[0]] if is_indexed and program.may_be_tensor(op.args[0]) else []
        if operation := program.operation(op):
            return operation.written
        is_in_place = op.kind is Kind.CALL and op.args[1:] and not program.symbols.callee(op)
        called = program.local_value(op.args[0]) if is_in_place else None
        return [op.args[1]] if called and self.works_in_place(op.args[0], called) else []

    def works_in_place(self, layer: Op, value: Value) -> bool:
        if _has_in_place_layer(value):
            return True
        is_activation = Is.UNKNOWN in value and layer.name not in torch_ops.TABLE
        is_activation = is_activation or any(
            isinstance(atom, Layer) and atom.name not in torch_ops.PLAIN_LAYERS for atom in value
        )
        return is_activation and self._program.features.has(Feature.SET_IN_PLACE)

    def is_hidden(self, target: Op) -> bool:
        """Whether a write goes through `.data` in the same expression, and so is a site itself."""
        base = self._gradients.base(target)
        variables = base.function.body.variables
        return base.name == "data" and base not in variables and target not in variables

    def _summarise_writes(self, function: Function) -> Iterable[Place]:
        written = {place for op in function.body.ops for place in self.writes(op)}
        aliases = (alias for place in written for alias in self._places.aliases(place))
        return [place.coarse for place in aliases if place.outlives(function)]


def _has_in_place_layer(called: Value) -> bool:
    atoms = (atom.atom if isinstance(atom, Inside) else atom for atom in called)
    varied = (atom for atom in atoms if isinstance(atom, Layer) and atom.is_varied)
    return any("Loss" not in atom.name and atom != _RENORMING for atom in varied)
