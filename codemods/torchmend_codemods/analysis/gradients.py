"""Where autograd graphs come from, and where they go.

A value is *tracked* if it may require grad. It then *carries* a graph to what is computed from it.
A *sink* is where that ends: a backward pass, a return, a store, or a call that is not in sight.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.calls import outermost, results_of
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import (
    Function,
    Kind,
    Op,
    definitions,
    identity,
    is_sliced,
    uses,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search, Solver
from torchmend_codemods.analysis.values import TENSORS, Inside, Is, is_only

_UNTRACKED = frozenset({Is.NUMBER, Is.TEXT, Is.ARRAY, Is.BUFFER})
HOLDING = frozenset(
    (Kind.PHI, Kind.NARROW, Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK, Kind.ITEM, Kind.STORE_ITEM)
)
_NOT_CARRYING = library.NUMBER_FUNCTIONS | torch_ops.words("print str repr type id super format")
STORES = frozenset((Kind.STORE_ATTRIBUTE, Kind.STORE_FREE, Kind.STORE_ITEM))
EXITS = frozenset((Kind.RETURN, Kind.YIELD))
_REPORTING = ("log", "add", "info", "debug", "write", "set", "update")
_YES = (True,)


class Gradients:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._is_grad_off = program.operations.is_grad_off
        self._tracked: Solver[tuple[Op, bool], bool] = Solver(self._is_tracked)
        self._to_flag = Search(self._step_to_flag)
        self._sinks: Solver[Op, Op] = Solver(self._find_sinks)
        # The sinks that the value's graph reaches, in its function and in those that it calls.
        self.sinks = self._sinks.ask

    def is_tracked(self, op: Op, by_callers: bool = False) -> bool:
        """Unless `by_callers`, any parameter is."""
        return bool(self._tracked.ask((op, by_callers)))

    def _is_tracked(self, key: tuple[Op, bool]) -> Iterable[bool]:
        op, by_callers = key
        inputs = self._tracked_inputs(op, by_callers)
        if inputs is None or self._is_flagged(op):
            return _YES
        inputs = [*inputs, *self._written_into(op)]
        return _YES if any(self._tracked.ask((each, by_callers)) for each in inputs) else ()

    def _tracked_inputs(self, op: Op, by_callers: bool) -> Iterable[Op] | None:
        """What the value inherits `requires_grad` from; None if it may have that by itself."""
        program, kind = self._program, op.kind
        if kind is Kind.CONSTANT or kind is Kind.OPAQUE:
            return ()
        if kind is Kind.IMPORT:
            return [each for each in program.symbols.resolve(op) if isinstance(each, Op)]
        if kind in HOLDING:
            return held(op)
        if kind is Kind.FREE:
            return program.symbols.bindings(op)
        if operation := program.operation(op):
            flag = operation.grad_flag
            if flag or operation.name in ("Parameter", "requires_grad_"):
                flag = flag or next(iter(operation.operands[1:]), None)
                return () if flag and flag.literal is False else None
            if "d" not in operation.letters or (self._is_grad_off(op) and not operation.aliases):
                return operation.aliased if operation.writes else ()
            return operation.inputs
        if is_only(program.local_value(op), _UNTRACKED) or op.name in torch_ops.METADATA:
            return ()
        if kind is Kind.ATTRIBUTE and op.name == "grad":
            return None if program.features.has(Feature.GRADIENT_GRAPHS) else ()
        if kind is Kind.PARAMETER and by_callers:
            given = program.graph.arguments(op)
            return list(filter(None, given)) if given and all(given) else None
        dotted = program.symbols.callee(op)
        if dotted in library.COLLECTING | library.JOINING | library.CHOOSING:
            return op.inputs[1:]
        is_batch = dotted.endswith(".DataLoader") and "collate_fn" not in op.keywords
        if is_batch or (dotted == "torch.autograd.grad" and "create_graph" not in op.keywords):
            return ()
        return results_of(program.callees(op) if by_callers else ()) or None

    def _written_into(self, op: Op) -> list[Op]:
        """What in-place operations put into a new tensor, or into its views."""
        views, found = [op] * (op.kind is Kind.CALL and op in op.function.body.variables), []
        for view in views:
            for use, used in uses(view):
                user = next(use.calls(), use)
                operation = self._program.operation(user)
                if user.kind is Kind.STORE_ITEM and user.args[0] is used:
                    found.append(user.args[1])
                elif (
                    operation
                    and operation.subject is used
                    and operation.aliases
                    and not self.is_cut(user)
                ):
                    is_recorded = operation.writes and not self._is_grad_off(user)
                    found += operation.inputs[1:] if is_recorded else ()
                    views += [user] * (user not in views)
        return found

    @memo
    def writers(self, function: Function) -> dict[Op, list[Op]]:
        """By tensor, the statements such as `out[t].add_(h)` that add to its graph."""
        found: dict[Op, list[Op]] = {}
        for op in function.body.ops:
            if not op.users and op.method.endswith("_") and not self._is_grad_off(op):
                for tensor in definitions(self.base(op)):
                    found.setdefault(tensor, []).append(op)
        return found

    def _is_flagged(self, op: Op) -> bool:
        """Whether a statement, here or in a function that gets it, may tell it to require grad."""
        given = (user for user in op.users if user.kind is Kind.CALL and user.args[0] is not op)
        calls = (call for user in given if not user.users for call in self._program.callees(user))
        return any(map(_is_told, (op, *(each for call in calls for each in call.parameters(op)))))

    def is_backward(self, op: Op) -> bool:
        if op.kind is not Kind.CALL or (op.method and not op.method.endswith(("backward", "grad"))):
            return False
        dotted = self._program.symbols.callee(op)
        return dotted in ("torch.autograd.grad", "torch.autograd.backward") or (
            op.method in ("backward", "manual_backward") and not self._is_wrapper(op)
        )

    def _is_wrapper(self, op: Op) -> bool:
        """Whether `x.backward()` is a method of the project, and not of a tensor."""
        value = self._program.local_value(op.args[0])
        return bool(self._program.graph.callees(op, value))

    def frees(self, sink: Op) -> bool:
        """Whether this is a backward pass that lets go of the graph."""
        flags = [sink.keywords.get(name) for name in ("retain_graph", "create_graph")]
        flags.append(sink.argument(1, "retain_variables") if sink.method == "backward" else None)
        return self.is_backward(sink) and not any(flag and flag.literal for flag in flags)

    def _find_sinks(self, op: Op) -> Iterator[Op]:
        for user in op.users:
            yield from self.sinks_through(user, op)

    def sinks_through(self, user: Op, used: Op) -> set[Op]:
        found, onward = self.step(user, used)
        return found.union(*map(self.sinks, onward))

    def step(self, user: Op, used: Op) -> tuple[set[Op], list[Op]]:
        """The sinks that one use reaches at once, and the values that carry the graph on."""
        kind = user.kind
        if kind in EXITS or kind is Kind.STORE_FREE:
            return {user}, []
        if kind is Kind.STORE_ATTRIBUTE:
            return ({user} if user.args[1] is used and user.name != "data" else set()), []
        if kind is Kind.STORE_ITEM and user.args[0] is not used:
            return self._stored(user, user.args[0])
        if kind is Kind.CALL:
            return self._passed(user, used)
        if kind is Kind.ATTRIBUTE:
            is_cut = user.name in ("data", "grad") or user.name in torch_ops.METADATA
            return set(), [] if is_cut else [user]
        if kind is Kind.OPERATOR:
            is_cut = user.name in torch_ops.COMPARISONS or self._is_grad_off(user)
            return set(), [] if is_cut else [user]
        if kind is Kind.UNPACK and self._is_detached_part(user):
            return set(), []
        if kind is Kind.ITEM and user.args[0] is not used and not self.is_tensor(used):
            return set(), []
        return set(), [user] if kind in HOLDING or kind in (Kind.DEFINE, Kind.ENTER) else []

    def _is_detached_part(self, part: Op) -> bool:
        """Whether a function returns a tuple with no graph at this position."""
        results = results_of(self._program.callees(part.args[0]))
        at = int(part.name) if part.name.isdigit() else -1
        is_tuple = all(each.name == "tuple" and 0 <= at < len(each.args) for each in results)
        return (
            bool(results)
            and is_tuple
            and not any(self.is_tracked(each.args[at]) for each in results)
        )

    def is_tensor(self, op: Op) -> bool:
        """Whether its definition or its name speaks for a tensor."""
        is_known = op.name == "data" or not self._program.local_value(op).isdisjoint(TENSORS)
        return is_known or names.suggests_tensor(names.name_of(op))

    def is_graph(self, op: Op) -> bool:
        """Whether the code suggests that the value is a tracked tensor, or holds one."""
        return any(map(self._looks_computed, definitions(op))) and self.is_tracked(op)

    def _looks_computed(self, op: Op) -> bool:
        program = self._program
        value = program.local_value(op)
        if self.is_tensor(op) or any(isinstance(a, Inside) and a.atom in TENSORS for a in value):
            return True
        if op.kind in (Kind.ITEM, Kind.UNPACK, Kind.ELEMENT, Kind.COLLECT, Kind.OPERATOR):
            inputs = op.inputs if op.kind in (Kind.COLLECT, Kind.OPERATOR) else op.args[:1]
            return any(self._looks_computed(each) for each in inputs if each.kind is not Kind.PHI)
        if op.kind is Kind.CALL and any(
            isinstance(atom, Function) and atom.outer and atom.outer.outer and not atom.is_class
            for atom in value
        ):
            return True  # A closure, which may have captured one.
        if Is.RECORD in value and program.builds_object(op):
            return any(map(self._looks_computed, op.inputs[1:]))
        if op.kind is not Kind.CALL or Is.UNKNOWN not in value:
            return False
        callee, operation = op.args[0], program.operation(op)
        if operation:
            return "d" in operation.letters and not operation.aliases
        is_run = (
            op.inputs[1:]
            and callee.kind is not Kind.FREE
            and names.suggests_model(names.name_of(callee))
        )
        is_given = any(map(self.is_tensor, op.inputs[1:])) and not program.symbols.callee(op)
        return bool(is_run or is_given) or any(self.is_run(each, op) for each in op.inputs[1:])

    def is_run(self, argument: Op, call: Op) -> bool:
        """Whether a model may go to a function that was passed in, as to a loop or a decorator."""
        callee, name = identity(call.args[0]), names.name_of(argument)
        if callee.kind is Kind.FREE:
            bound = self._program.symbols.bindings(callee)
            is_wrapped = any(
                op.kind is Kind.PARAMETER and op is not op.function.this for op in bound
            )
            return is_wrapped and (argument.kind is Kind.PARAMETER or argument.name == "*")
        is_passed = callee.kind is Kind.PARAMETER and callee is not callee.function.this
        return is_passed and names.suggests_model(name) and not names.suggests_tensor(name)

    def _stored(self, store: Op, container: Op) -> tuple[set[Op], list[Op]]:
        whole = self.base(outermost(container))
        if self.is_cut(whole):
            return set(), []
        is_shared = whole.kind in (Kind.ATTRIBUTE, Kind.FREE, Kind.PARAMETER)
        is_variable = store.users or store in store.function.body.variables
        keeps = {store} if is_shared and store.kind is Kind.STORE_ITEM else set()
        return keeps, [store] if is_variable else [store, whole]

    def is_cut(self, op: Op) -> bool:
        return op.name == "data" or op.method == "detach"

    def base(self, op: Op) -> Op:
        """The tensor that this is a differentiable view of, or else itself."""
        while (operation := self._program.operation(op)) and not self.is_cut(op):
            if not operation.aliased or operation.name in torch_ops.WRAPPERS:
                break
            op = operation.aliased[0]
        return op

    def _passed(self, call: Op, used: Op) -> tuple[set[Op], list[Op]]:
        program = self._program
        if self.is_backward(call):
            is_root = used in call.args[:2] or used in (
                call.keywords.get("outputs"),
                call.keywords.get("tensors"),
            )
            return {call} if is_root else set(), []
        if operation := program.operation(call):
            if "d" not in operation.letters or (self._is_grad_off(call) and not operation.aliases):
                return set(), []
            is_subject = used is call.args[0] or used is operation.subject
            if not is_subject and (
                (operation.aliases and not operation.writes)
                or operation.name in torch_ops.REDUCTIONS - {"max", "min", "dot"}
            ):
                return set(), []
            if operation.writes and operation.subject and used is not call.args[0]:
                return self._stored(call, operation.subject)
            return set(), [call]
        dotted = program.symbols.callee(call)
        if dotted in _NOT_CARRYING or call.method in ("append", "extend", "insert"):
            return set(), []
        found: set[Op] = set()
        callees = program.callees(call) if used is not call.args[0] else []
        if any(
            callee.function.name == "forward"
            and callee.this
            and program.classes.is_module(callee.function.owner or callee.function)
            for callee in callees
        ):
            callees = []
        for parameter in (each for callee in callees for each in callee.parameters(used)):
            found |= self.sinks(parameter)
        carries = not callees or any(callee.this is call for callee in callees)
        returns = {sink for sink in found if sink.kind in EXITS}
        if not callees and not dotted and self.may_differentiate(call):
            found.add(call)
        is_carried = (carries or returns) and not (self._is_grad_off(call) and not dotted)
        return found - returns, [call] if is_carried else []

    def may_differentiate(self, call: Op) -> bool:
        """Whether a call takes a loss, or runs a closure, and nothing comes of that here."""
        if call.users or call.method.startswith(_REPORTING):
            return False
        if len(call.inputs) == 1:
            return not call.method and call.args[0].kind is not Kind.FREE
        return any(names.suggests_scalar(names.name_of(each)) for each in call.inputs[1:])

    def carriers(self, op: Op) -> Iterator[tuple[Op, Op]]:
        """Each value of the function that takes the graph towards a sink, with each such use."""
        found, seen = [op], {op}
        for carrier in found:
            for user in dict.fromkeys(carrier.users):
                direct, onward = self.step(user, carrier)
                onward = [each for each in onward if self.sinks(each)]
                if direct or onward:
                    yield carrier, user
                found += [each for each in onward if each not in seen]
                seen.update(onward)

    def is_leaf(self, op: Op) -> bool:
        """Whether it may be a parameter, or a tensor that is told to require grad."""
        return Is.PARAMETER in self._program.known(op) or bool(self._to_flag.nearest(op))

    def _step_to_flag(self, op: Op) -> tuple[bool | None, list[Op]]:
        flag = op.keywords.get("requires_grad")
        is_made = op.method == "requires_grad_" or bool(flag and flag.literal is not False)
        if is_made or self._is_flagged(op):
            return True, []
        if op.kind not in HOLDING:
            return None, list(self._program.earlier_names(op))
        return None, [] if is_sliced(op) else list(held(op))

    def is_hooked(self, op: Op) -> bool:
        return any(user.name in ("register_hook", "retain_grad") for user, _ in uses(op))


def held(op: Op) -> tuple[Op, ...]:
    """What an operation of `HOLDING` is made of, or is a part of."""
    return op.inputs if op.kind in (Kind.PHI, Kind.COLLECT, Kind.STORE_ITEM) else op.args[:1]


def _is_told(op: Op) -> bool:
    return any(
        user.stored.literal is not False
        if user.kind is Kind.STORE_ATTRIBUTE
        else user.name == "requires_grad_"
        for user in op.users
        if user.name.startswith("requires_grad") and user.args[0] is op
    )
