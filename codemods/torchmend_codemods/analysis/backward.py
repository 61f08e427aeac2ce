"""What the project's backward passes differentiate.

There are few of those, so the search starts from them, and goes against the flow of the graph. A
*stash* is a store that keeps a graph for one of them, as `self.loss = ...` does.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Call, Context, outermost
from torchmend_codemods.analysis.gradients import STORES, Gradients
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.values import (
    TENSORS,
    Inside,
    Is,
    Layer,
    classes_in,
    is_only,
    kinds,
)

_CALLED = ("backward", "manual_backward", "grad")
_RENAMED = re.compile(r"grad as (\w+)")
_SHARED = (Kind.ATTRIBUTE, Kind.FREE, Kind.PARAMETER)
_MAY_CARRY = TENSORS - {Is.PARAMETER, Is.BUFFER, Is.GRADIENT} | {Is.UNKNOWN, Is.CONTAINER}


class _Step(NamedTuple):
    op: Op
    is_loss: bool  # It is a term of the loss, and so a tensor, whatever its name and definition.
    is_retained: bool  # The graph outlives its backward pass, so a pass's own state may hold it.
    is_inside: bool = False  # In a callee, whose arguments have been followed at the call.


class Backward:
    def __init__(self, program: Program, gradients: Gradients) -> None:
        self._program, self._gradients = program, gradients
        self._ends: Solver[Op, Op] = Solver(self._find_ends)
        self._callers: Solver[Function, Op] = Solver(self._find_callers)
        # For a sink, the backward passes that it leads to, and the returns to callers unseen.
        self.ends = self._ends.ask
        # For a function, the calls that run it, however far down.
        self.leading_to = self._callers.ask

    def _passes(self) -> Iterator[Op]:
        project = self._program.project
        words = ("backward", "manual_backward", "autograd")
        for file in dict.fromkeys(file for word in words for file in project.mentioning(word)):
            text = file.text
            called = (*_CALLED, *_RENAMED.findall(text))
            named = ((at, at + len(word)) for word in called for at in file.offsets(word))
            offsets = [
                at
                for at, end in named
                if text[end : end + 1] == "(" and text[at - 4 : at] != "def "
            ]
            for function in file.functions_at(offsets):
                yield from filter(self._gradients.is_backward, function.body.ops)

    @cached_property
    def _slice(self) -> dict[Op, list[Op]]:
        """Each operation whose graph may reach a backward pass, with those that it reaches next."""
        found: dict[Op, list[Op]] = {op: [] for op in self._passes()}
        stack = [
            _Step(op, True, op.keywords.get("retain_graph", op).literal is True) for op in found
        ]
        seen = set(stack)
        while stack:
            step = stack.pop()
            for following in (*self._inputs(step), *self._elsewhere(step)):
                found.setdefault(following.op, []).append(step.op)
                if following not in seen:
                    seen.add(following)
                    stack.append(following)
        return found

    def _inputs(self, step: _Step) -> Iterator[_Step]:
        op = step.op
        is_opaque = op.kind is Kind.CALL and not self._program.operation(op)
        for used in op.inputs:
            is_callee = op.kind is Kind.CALL and used is op.args[0]
            is_owner = op.kind is Kind.STORE_ATTRIBUTE and used is op.args[0]
            if used.kind is Kind.CONSTANT or is_owner or (is_callee and not self._is_computed(op)):
                continue
            if is_opaque or any(self._gradients.step(op, used)):
                yield step._replace(op=used, is_loss=step.is_loss and self._is_term(op, used))
        if op in op.function.body.variables:
            writers = self._gradients.writers(op.function).get(op, ())
            yield from (step._replace(op=each) for each in writers if each is not op)

    def _is_term(self, op: Op, used: Op) -> bool:
        """Whether an input must be a tensor, or hold some, given that `op` is or does."""
        program, is_tensor = self._program, self._gradients.is_tensor
        if op.kind is Kind.OPERATOR:
            is_sum = op.name.startswith(("add", "sub")) or used is op.args[0] or is_tensor(used)
            return is_sum and not names.suggests_number(names.name_of(used))
        if op.kind is not Kind.CALL:
            return op.kind is not Kind.ATTRIBUTE or any(op.calls())
        if self._gradients.is_backward(op):
            # In `engine.backward(loss)`, the receiver is no loss.
            return used is not op.args[0] or not op.args[1:] or is_tensor(op.receiver)
        dotted = program.symbols.callee(op)
        is_plain = (
            program.operation(op) or dotted == "sum" or op.method in library.CONTAINER_METHODS
        )
        return bool(is_plain) and used in (op.args[1:2] if dotted else op.args[:1])

    def _elsewhere(self, step: _Step) -> Iterable[_Step]:
        """The operations of other functions that give this one its value."""
        op, program = step.op, self._program
        if (
            op.kind is Kind.PARAMETER
            and step.is_loss
            and not step.is_inside
            and op is not op.function.this
        ):
            return [step._replace(op=given) for given in program.graph.arguments(op) if given]
        if op.kind is Kind.COLLECT and op in op.function.body.variables:
            return [_Step(each, step.is_loss, False, True) for each in self._filled_by_callees(op)]
        if op.kind is Kind.FREE:
            bound = filter(self._may_carry, program.symbols.bindings(op))
            filled = self._fillings(op.function.module, op.name) if step.is_loss else ()
            return [step._replace(op=each) for each in (*bound, *filled)]
        if (
            op.kind is Kind.ATTRIBUTE
            and op.name != ANY
            and not any(op.calls())
            and self._may_carry(op)
        ):
            is_object = names.suggests_model(op.name) or names.suggests_options(op.name)
            if is_object and not names.suggests_tensor(op.name):
                return ()
            classes = classes_in(program.local_value(op.args[0]))
            is_result = op.args[0].kind is Kind.CALL and len(op.args[0].inputs) > 1
            is_anyones = not classes and step.is_loss and not step.is_inside and not is_result
            owners: list[Function | None] = [None] if is_anyones else [*classes]
            stores = (
                each for cls in owners for each in self._stores_named(op.name, cls, step.is_loss)
            )
            kept = (
                each for each in stores if step.is_loss or self._gradients.is_graph(each.args[1])
            )
            return [_Step(each, step.is_loss, False, True) for each in kept]
        if op.kind is Kind.CALL:
            is_stateful = step.is_retained and (step.is_loss or step.is_inside)
            is_asked = is_stateful and not step.is_inside
            callee = (program.known if is_asked else program.local_value)(op.args[0])
            functions = (call.function for call in program.graph.callees(op, callee))
            skipped = CONSTRUCTORS if is_stateful else ("forward", *CONSTRUCTORS)
            exits = (
                leaving
                for each in functions
                if each.name not in skipped
                for leaving in each.body.exits
            )
            return [_Step(leaving, step.is_loss, is_stateful, True) for leaving in exits]
        return ()

    @memo
    def _fillings(self, module: Module, name: str) -> list[Op]:
        """Where functions set an outer variable, or put something into its container."""
        named = list(module.named(name))
        loads = (op for op in named if op.kind is Kind.FREE)
        stores = (user for op in loads for user in op.users if user.kind is Kind.STORE_ITEM)
        filled = [store for store in stores if store.args[0].name == name]
        return filled + [op for op in named if op.kind is Kind.STORE_FREE]

    def _filled_by_callees(self, container: Op) -> Iterator[Op]:
        """Where the functions that are handed a container put something into it."""
        holders = [container]
        for holder in holders:
            for user, used in uses(holder):
                is_filled = user.kind is Kind.STORE_ITEM and user.args[0] is used
                yield from [user] * (is_filled and holder is not container)
                given = (p for call in self._program.callees(user) for p in call.parameters(used))
                holders += [each for each in given if each not in holders]

    def _is_computed(self, call: Op) -> bool:
        """Whether the receiver of a call may have a graph, as a tensor or a distribution does."""
        is_local = call.method and identity(call.receiver).kind is Kind.CALL
        is_local = is_local or call.method in library.CONTAINER_METHODS
        is_method = call.method and not self._program.symbols.callee(call)
        return bool(
            is_method and (is_local or self._program.operation(call) or call.method == "backward")
        )

    def _may_carry(self, op: Op) -> bool:
        value = kinds(self._program.local_value(op))
        is_plain = op.name in torch_ops.METADATA or op.name in torch_ops.VIEW_ATTRIBUTES
        return not is_plain and any(
            atom in _MAY_CARRY or isinstance(atom, Inside) for atom in value
        )

    @memo
    def _stores_named(self, name: str, cls: Function | None, is_loss: bool) -> list[Op]:
        """What puts something into an attribute, other than a constructor.

        For what may be no tensor at all, only the class, its users and training code are asked.
        """
        found, classes = [], self._program.classes
        own = {each.module for each in classes.lineage(cls)} if cls else set()
        for file, offsets in classes.mentions(name, cls):
            is_near = is_loss or file in own or bool(cls and file.has(cls.name))
            if not is_near and not file.has(".backward("):
                continue
            stores = [at for at in offsets if file.is_stored(at + len(name))]
            for op in file.named(name, [at for at in stores if not file.is_constructing(at)]):
                found += [op] * (op.kind is Kind.STORE_ATTRIBUTE)
                inner = (user for user, _ in uses(op) if user.kind is Kind.STORE_ITEM)
                found += [user for user in inner if outermost(user.args[0]) is op]
        return [op for op in found if op.function.name not in CONSTRUCTORS]

    def is_differentiated(self, op: Op) -> bool:
        return op in self._slice

    def may_matter(self, store: Op) -> bool:
        container = outermost(store.args[0]) if store.kind is Kind.STORE_ITEM else store
        return store in self._slice or container.kind in (Kind.FREE, Kind.STORE_FREE)

    @memo
    def matters(self, sink: Op) -> bool:
        """False for a store that no backward pass reads."""
        if sink.kind not in STORES or sink in self._slice:
            return True
        return self.may_matter(sink) and any(
            op in self._slice for op in self._program.graph.readers(sink)
        )

    @cached_property
    def stashers(self) -> dict[Function, None]:
        """The functions that stash a graph, or hand one to a function that does."""
        found: dict[Function, None] = {}
        for op in self._slice:
            if op.kind in STORES and self._is_shared(op) and self._keeps_graph(op):
                found[op.function] = None
                if self._given_parts(op.stored):
                    calls = self._program.graph.callers(op.function, False).calls
                    found.update(dict.fromkeys(call.op.function for call in calls))
        return found

    @cached_property
    def stashing(self) -> dict[Op, list[Call]]:
        """The calls that lead to a stash."""
        found: dict[Op, list[Call]] = {}
        functions = list(self.stashers)
        seen = set(functions)
        for function in functions:
            named = self._program.graph.callers(function, False).calls
            for call in dict.fromkeys((*named, *self._differentiated_calls(function))):
                found.setdefault(call.op, []).append(call)
                if call.op.function not in seen and call.op.function.name not in CONSTRUCTORS:
                    seen.add(call.op.function)
                    functions.append(call.op.function)
        return found

    def _differentiated_calls(self, function: Function) -> Iterator[Call]:
        """The calls through which the search came into the function, as on a model passed in."""
        program = self._program
        for op in (
            each for leaving in function.body.exits for each in self._slice.get(leaving, ())
        ):
            calls = (
                program.graph.callees(op, program.known(op.args[0])) if op.kind is Kind.CALL else ()
            )
            yield from (call for call in calls if call.function is function)

    def _is_shared(self, store: Op) -> bool:
        is_item = store.kind is Kind.STORE_ITEM
        return not is_item or outermost(store.args[0]).kind in _SHARED

    def _keeps_graph(self, store: Op) -> bool:
        value = store.stored
        if is_only(self._program.local_value(value), frozenset({Is.PARAMETER})):
            return False  # A leaf.
        held_in = self._program.local_value(store.args[0]) if store.kind is Kind.STORE_ITEM else ()
        if any(isinstance(atom, Layer) for atom in held_in):
            return False  # A `ModuleDict` and its like take only layers and leaves.
        arguments = self._program.graph.arguments
        given = (each for parameter in self._given_parts(value) for each in arguments(parameter))
        return any(self._gradients.is_graph(op) for op in (value, *given) if op)

    def _given_parts(self, value: Op) -> list[Op]:
        """The parameters that it is, or holds as a tuple or a record."""
        value = identity(value)
        is_record = value.kind is Kind.COLLECT or self._program.builds_object(value)
        parts = map(identity, value.inputs) if is_record else (value,)
        return [op for op in parts if op.kind is Kind.PARAMETER and op is not op.function.this]

    def _find_ends(self, sink: Op) -> Iterator[Op]:
        graph, function = self._program.graph, sink.function
        if sink.kind is Kind.CALL:
            yield sink
        elif sink.kind in STORES:
            yield from self._passes_after(sink)
        elif Context.PASS in graph.own_contexts(function):
            yield sink
        else:
            calls = [
                call.op for call in graph.callers(function, False).calls if call.given is not None
            ]
            yield from () if calls else (sink,)
            for further in (each for call in calls for each in self._gradients.sinks(call)):
                yield from self.ends(further)

    def _passes_after(self, store: Op) -> list[Op]:
        starts = (
            [store]
            if store in self._slice
            else self._program.graph.readers(store)
            if self.matters(store)
            else []
        )
        found, seen = [op for op in starts if op in self._slice], set(starts)
        for op in found:
            found += [later for later in self._slice[op] if later not in seen]
            seen.update(self._slice[op])
        return [op for op in found if self._gradients.is_backward(op)]

    @memo
    def runs(self, function: Function, sink: Op) -> list[Op]:
        """The operations of a function that are the sink, or call their way to it."""
        if sink.function is function:
            return [sink]
        return [op for op in self._callers.ask(sink.function) if op.function is function]

    def _find_callers(self, function: Function) -> Iterator[Op]:
        for call in self._program.graph.callers(function, False).calls:
            yield call.op
            yield from self._callers.ask(call.op.function)
