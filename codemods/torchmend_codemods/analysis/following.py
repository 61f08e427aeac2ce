"""Follows a function, a class or an instance as a value, until something uses it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.calls import (
    Call,
    Context,
    is_spread,
)
from torchmend_codemods.analysis.ir import Function, Kind, Op, identity, is_sliced, uses
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.values import Method

if TYPE_CHECKING:
    from torchmend_codemods.analysis.callgraph import CallGraph

_TRANSFORMS = {
    **dict.fromkeys(("trace", "trace_module", "export"), Context.TRACED),
    **dict.fromkeys(("script", "script_method", "script_if_tracing"), Context.SCRIPTED),
    **dict.fromkeys(("compile", "optimize"), Context.COMPILED),
    **dict.fromkeys(("symbolic_trace", "make_fx"), Context.SYMBOLIC),
    **dict.fromkeys(("jvp", "jacfwd", "jacobian", "hessian", "linearize"), Context.FORWARD_MODE),
    **dict.fromkeys(("grad", "grad_and_value", "vjp", "jacrev"), Context.FUNCTIONAL),
}
_HOOKING = re.compile(
    r"register_\w*(?:forward|backward|grad)\w*_hook|register_hook|saved_tensors_hooks"
)
_MOVING = frozenset((Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK, Kind.ENTER))
_PASSING_ON = library.COLLECTING | library.PASSING | library.JOINING | {"next", "staticmethod"}
_PASSING_ON |= torch_ops.words("types.MethodType functools.wraps")
_INSPECTING = torch_ops.words("isinstance issubclass hasattr callable print type len super id")
_KEEPING_LAYERS = torch_ops.words("ModuleList ModuleDict") | torch_ops.LAYER_WRAPPERS

# The indices by which a tuple gives the value, and then those of each container around that tuple.
# Empty where the value is in no tuple, or the search has lost count.
_Slots = tuple[frozenset[str], ...]
_MOST_SLOTS = 3


class Follower:
    """Follows one function, class or instance to the operations that use it."""

    def __init__(self, graph: CallGraph, function: Function, is_followed: bool) -> None:
        self.function, self.is_followed = function, is_followed
        self.calls: list[Call] = []
        self.contexts: set[Context] = set()
        self.is_lost = False
        self._graph, self._symbols, self._types = graph, graph.symbols, graph.types
        self._seen: set[tuple[Op, Kind, _Slots]] = set()

    def follow(self, start: Op, this: Op | None, takes_this: bool) -> None:
        """`start` is the function, bound to `this` if it is a method."""
        for user, used in self._flow(start, Kind.CALL):
            self._note_call(user, used, this, takes_this)

    def follow_instance(self, start: Op, kind: Kind) -> None:
        for user, used in self._flow(start, kind):
            self._note_instance(user, used, kind)

    def uses(self, instance: Op) -> Iterator[tuple[Op, Op]]:
        return self._flow(instance, Kind.CALL)

    def used_as(self, op: Op, kind: Kind) -> None:
        for user, used in uses(op):
            if user.kind is kind and user.args[0] is used:
                self._note_instance(user, used, kind)

    def _note_instance(self, user: Op, used: Op, kind: Kind) -> None:
        if kind is Kind.CALL:
            self._note_call(user, used, used, True)
        elif kind is Kind.OPERATOR:
            for name, this, given in specials(user):
                if name == self.function.name and this is used:
                    self.calls.append(Call(user, self.function, used, given, True))
        elif (user.kind is kind and user.args[0] is used) or self._advances(user, kind):
            self.calls.append(Call(user, self.function, used, None, True))

    def _advances(self, user: Op, wanted: Kind) -> bool:
        return wanted is Kind.ELEMENT and self._symbols.callee(user) == "next"

    def follow_name(self, name: Op) -> None:
        """`name` is the method's name as a string, which may reach a `getattr`."""
        for user, used in self._flow(name, Kind.ATTRIBUTE):
            if user.kind is Kind.ATTRIBUTE and user.args[0] is not used:
                self.follow(user, user.args[0], True)

    def decorate(self, decorator: Op) -> None:
        """A decorator may transform the function, or keep it in a registry."""
        callee = decorator.args[0] if decorator.kind is Kind.CALL else decorator
        self._note_transform(self._symbols.dotted(callee))
        if callee.kind is Kind.ATTRIBUTE and callee.name == "register":
            for generic in self._symbols.functions(callee.args[0]):
                if generic.has_decorator("singledispatch") and generic.definition:
                    self.follow(generic.definition, None, False)
        made = self._types.value(decorator) if self.is_followed else ()
        for atom in made:
            function = atom.function if isinstance(atom, Method) else atom
            if isinstance(function, Function) and not function.is_class:
                for parameter in function.body.parameters.values():
                    for user, used in uses(parameter):
                        if user.kind is Kind.STORE_ITEM and user.args[1] is used:
                            for reader in self._graph.readers(user):
                                self.follow(reader, None, False)

    def _note_transform(self, dotted: str) -> None:
        name = dotted.rpartition(".")[2]
        if dotted.startswith(("torch.", "functorch.")) and name in _TRANSFORMS:
            self.contexts.add(_TRANSFORMS[name])
            if dotted.startswith(("torch.func.", "functorch.")):  # Any of them may be nested.
                self.contexts.add(Context.FUNCTIONAL)

    def _note_call(self, user: Op, used: Op, this: Op | None, takes_this: bool) -> None:
        function = self.function
        if user.kind is Kind.STORE_ATTRIBUTE and user.name == "forward":
            self.contexts |= {Context.PASS, Context.FORWARD}
        if user.kind is not Kind.CALL:
            return
        if user.args[0] is used:
            call = Call(user, function, this, user.args[1:], takes_this)
            if self._fits(call):
                self.calls.append(call)
                self._note_resumptions(call)
            return
        dotted = self._symbols.callee(user)
        self._note_transform(dotted)
        self.is_lost |= dotted == "torch.nn.Sequential"
        if dotted == "functools.partial":
            self._note_partial(user, this, takes_this)
            return
        if _HOOKING.fullmatch(user.args[0].name):
            self.contexts.add(Context.PASS)
        elif user.method == "callback":
            for leaving in _exits_of(user.receiver):
                self.calls.append(Call(leaving, function, this, user.args[2:], takes_this, user))
            self.calls.append(Call(user, function, this, None, takes_this))
        elif user.method == "apply" and len(user.inputs) == 2:
            self.calls.append(Call(user, function, this, (user.receiver,), takes_this))
        elif dotted not in _INSPECTING and not dotted.startswith("torch.nn."):
            self.calls.append(Call(user, function, this, None, takes_this))

    def _note_partial(self, partial: Op, this: Op | None, takes_this: bool) -> None:
        for user, used in self._flow(partial, Kind.CALL):
            if user.kind is Kind.CALL and user.args[0] is used:
                given = (*partial.args[2:], *user.args[1:])
                self.calls.append(Call(user, self.function, this, given, takes_this, partial))
            else:
                self._note_call(user, used, this, takes_this)

    def _fits(self, call: Call) -> bool:
        """Whether the function can take the call's arguments."""
        if self.function.is_class or call.given is None or self.function.decorators:
            return True
        names = self.function.node.args
        if not names.vararg and not any(map(is_spread, call.given)):
            if len(call.given) + call.takes_this > len(names.posonlyargs) + len(names.args):
                return False
        known = {each.arg for each in (*names.args, *names.kwonlyargs)} | {"**"}
        if not names.kwarg and not known.issuperset(call.op.keywords):
            return False
        if "**" in call.op.keywords or any(map(is_spread, call.given)):
            return True
        needed = len(names.posonlyargs) + len(names.args) - len(names.defaults)
        return len(call.given) + call.takes_this + len(call.op.keywords) >= needed

    def _note_resumptions(self, call: Call) -> None:
        """A generator runs where it is entered, left or iterated."""
        for user, _ in uses(call.op):
            resumes = user.kind in (Kind.ENTER, Kind.EXIT, Kind.ELEMENT)
            if (resumes or self._advances(user, Kind.ELEMENT)) and self.function.is_generator:
                self.calls.append(call._replace(op=user))
            elif user.method == "enter_context":
                self.calls += [call._replace(op=each) for each in _exits_of(user.receiver)]

    def _flow(self, start: Op, wanted: Kind) -> Iterator[tuple[Op, Op]]:
        """Each use of the value that does not just pass it on, with the input that holds it."""
        stack: list[tuple[Op, _Slots]] = [(start, ())]
        while stack:
            op, slots = stack.pop()
            if (op, wanted, slots) in self._seen or (op, wanted, ()) in self._seen:
                continue
            self._seen.add((op, wanted, slots))
            stack += ((each, slots) for each in self._symbols.loads(op))
            for user, used in uses(op):
                if (inside := _slots_after(user, used, slots)) is None:
                    continue
                onward = self._onward(user, used, wanted)
                is_wanted = user.kind is wanted is not Kind.CALL or self._advances(user, wanted)
                if onward is None or is_wanted or user.name == "forward":
                    yield user, used
                stack += ((each, inside) for each in onward or ())

    def _onward(self, user: Op, used: Op, wanted: Kind) -> list[Op] | None:
        """The operations that `user` hands the value to."""
        kind, graph = user.kind, self._graph
        is_followed = self.is_followed and wanted is not Kind.ATTRIBUTE
        if kind in _MOVING or (kind is Kind.ITEM and user.args[0] is used):
            return [user]
        if kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_ITEM, Kind.STORE_FREE):
            if user.stored is not used:
                return None
            cls = graph.classes.class_of_self(user.args[0])
            nearby = graph.classes.fields(cls, user.name) if cls else []
            readers = graph.readers(user) if is_followed else nearby
            return [user] * (kind is Kind.STORE_ITEM) + readers
        if kind is Kind.RETURN or kind is Kind.YIELD:
            return graph.results(user.function) if is_followed else None
        if kind is Kind.ATTRIBUTE and user.args[0] is used:
            is_same = (
                user.name in library.CONTAINER_METHODS or user.name in torch_ops.GIVES_SAME_MODULE
            )
            return list(user.calls()) if is_same and wanted is not Kind.ATTRIBUTE else None
        if kind is Kind.OPERATOR and user.name.startswith(("add", "bitwise_or")):
            is_joined = any(identity(each).kind is Kind.COLLECT for each in user.args)
            # As the handler in `signal += handler`.
            calls = (call for call in graph.special_calls(user) if call.this is not used)
            return [user] * is_joined + [each for call in calls for each in call.parameters(used)]
        if kind is not Kind.CALL or user.args[0] is used:
            return None
        dotted = self._symbols.callee(user)
        if dotted in _PASSING_ON or dotted.rpartition(".")[2] in _KEEPING_LAYERS:
            return None if used is library.callback(dotted, user) else [user]
        if user.method in ("append", "extend", "insert"):
            self.is_lost = True
            return []
        callees = graph.callees(user, self._types.value(user.args[0]))
        if callees and not self.is_followed:
            return None
        return [each for call in callees for each in call.parameters(used)] if callees else None


def _slots_after(user: Op, used: Op, slots: _Slots) -> _Slots | None:
    """Where the value is in what `user` hands on. None if that takes another item of its tuple."""
    kind = user.kind
    if kind is Kind.COLLECT and user.name == "tuple" and not slots:
        found = [at for at, each in enumerate(user.args) if each is used]
        return (frozenset(str(n) for at in found for n in (at, at - len(user.args))),)
    if not slots or kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_FREE, Kind.RETURN):
        return slots
    is_stored = kind is Kind.STORE_ITEM and identity(user.args[0]).kind is not Kind.ITEM
    if kind is Kind.COLLECT or (is_stored and user.stored is used):
        return (*slots, frozenset()) if len(slots) < _MOST_SLOTS else ()
    if kind in (Kind.ITEM, Kind.UNPACK, Kind.ELEMENT) and not is_sliced(user):
        is_negated = user.args[-1].name == "neg" and kind is Kind.ITEM
        index = f"-{user.args[-1].args[0].literal}" if is_negated else user.name
        is_other = not slots[1:] and index.lstrip("-").isdigit() and index not in slots[0]
        return None if is_other else slots[:-1]
    return ()


def _exits_of(stack: Op) -> list[Op]:
    """Where an `ExitStack` is left, and runs what it was given."""
    entered = identity(stack)
    users = entered.args[0].users if entered.kind is Kind.ENTER else ()
    return [user for user in users if user.kind is Kind.EXIT]
