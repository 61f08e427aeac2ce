"""Who calls whom.

Callers are found by following a function wherever it goes as a value: through variables, imports,
attributes, containers, arguments and results, until something calls it. A method goes wherever
an attribute of its name is read, unless the object is known to be of another class.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.reflection import Reflection
from torchmend_codemods.analysis.solver import Search, Solver
from torchmend_codemods.analysis.symbols import Symbols, position
from torchmend_codemods.analysis.types import Types
from torchmend_codemods.analysis.values import Instance, Method, Outside, Value, is_open


class Context(IntEnum):
    """How torch itself may run a function."""

    PASS = auto()  # As a forward pass, or as a hook or `autograd.Function` in either pass.
    FORWARD = auto()  # With PASS: as a module's forward pass, which any transform of it runs too.
    TRACED = auto()
    SCRIPTED = auto()
    COMPILED = auto()
    SYMBOLIC = auto()
    FORWARD_MODE = auto()
    FUNCTIONAL = auto()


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
_RENAMING = re.compile(r" as (\w+)")
# What Lightning, fastai, Composer, MMEngine and torch's pruning call in the middle of a pass.
_BEFORE_BACKWARD = re.compile(
    r"(?:on_)?(?:before_(?:backward|loss)|(?:backward|loss)_begin|after_(?:loss|pred|forward))"
    r"|apply_mask"
)
_MOVING = frozenset((Kind.COLLECT, Kind.ELEMENT, Kind.UNPACK, Kind.ENTER))
_PASSING_ON = library.COLLECTING | library.PASSING | library.JOINING | {"next", "staticmethod"}
_PASSING_ON |= torch_ops.words("types.MethodType functools.wraps")
_INSPECTING = torch_ops.words("isinstance issubclass hasattr callable print type len super id")
# On an unknown object, these are taken to be a container's, a string's or a tensor's.
_EVERYONES = (
    library.CONTAINER_METHODS - {"copy"}
    | torch_ops.METADATA
    | torch_ops.words("append extend format join split")
)
COMMON_METHODS = _EVERYONES | {name for name, letters in torch_ops.TABLE.items() if "m" in letters}
COMMON_METHODS |= torch_ops.words(
    "forward state_dict load_state_dict update copy load save read write close compile generate "
    "encode decode from_pretrained from_config"
)
CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_ON_INSTANCES = {
    **dict.fromkeys(("forward", "__call__"), Kind.CALL),
    "__enter__": Kind.ENTER,
    "__exit__": Kind.EXIT,
    "__getitem__": Kind.ITEM,
    "__setitem__": Kind.STORE_ITEM,
    "__iter__": Kind.ELEMENT,
    "__next__": Kind.ELEMENT,
}


_InContext = tuple[Function, frozenset[Context]]


class Call(NamedTuple):
    """`op` runs `function`. It passes `this` as self, and `given` after it."""

    op: Op
    function: Function
    this: Op | None
    given: tuple[Op, ...] | None  # None where something else calls it, with arguments unseen.
    takes_this: bool
    partial: Op | None = None  # Where some of the arguments were given beforehand.

    def argument(self, parameter: Op) -> Op | None:
        if self.takes_this and parameter is self.function.this:
            return self.this
        if self.given is None:
            return None
        for call in (self.op, self.partial):
            if call and parameter.name in call.keywords:
                return call.keywords[parameter.name]
        at = self.function.positions.get(parameter.name, -1) - self.takes_this
        for index, op in enumerate(self.given):
            if index == at or _is_spread(op):
                return op
        return None

    def parameters(self, argument: Op) -> list[Op]:
        """The parameters that receive an operation's value."""
        own = self.function.body.parameters.values()
        found = [each for each in own if self.argument(each) is argument]
        is_extra = not found and argument in self.op.inputs[1:]
        return [each for each in own if each.name == ANY] if is_extra else found


class Callers(NamedTuple):
    calls: list[Call]
    contexts: frozenset[Context]
    unreadable: list[Module]  # Files that mention the function and cannot be parsed.
    is_lost: bool = False  # A list or a `Sequential` holds it, and may call it unseen.


class CallGraph:
    def __init__(self, project: Project, symbols: Symbols, classes: Classes, types: Types) -> None:
        self._project, self._symbols, self._classes, self._types = project, symbols, classes, types
        self._reflection = Reflection(project, symbols)
        self._reaching = Search(self._step_to_context)
        self._returned: Solver[Function, Op] = Solver(self._direct_calls)

    def callees(self, call: Op, callee: Value) -> list[Call]:
        """The project's functions that a call runs, given the value of what it calls."""
        found, given, method = [], call.args[1:], call.method
        this = call.receiver if method else None
        if this and self._symbols.callee(this) == "super":
            this = call.function.this
        for atom in callee:
            if isinstance(atom, Method):
                targets = self._implementations(atom)
                found += [Call(call, each, this, given, True) for each in targets]
            elif isinstance(atom, Instance):
                entries = self._types.entries(atom.cls)
                found += [Call(call, each, call.args[0], given, True) for each in entries]
            elif isinstance(atom, Function) and atom.is_class:
                constructors = self._classes.methods(atom, "__init__")
                found += [Call(call, each, call, given, True) for each in constructors]
            elif isinstance(atom, Function):
                found.append(Call(call, atom, None, given, False))
        return sorted(
            found, key=lambda each: (each.function.module.name, each.function.node.lineno)
        )

    def _implementations(self, method: Method) -> list[Function]:
        """The method, or what subclasses put in its place where it does nothing itself."""
        function, body = method.function, method.function.node.body
        if any(type(each).__name__ not in ("Pass", "Raise", "Expr") for each in body):
            return [function]
        if any(
            op.kind is Kind.CALL and not op.args[0].name.endswith("Error")
            for op in function.body.ops
        ):
            return [function]
        below = self._classes.subclasses(method.cls)
        found = (each for cls in below for each in self._classes.methods(cls, function.name))
        return list(dict.fromkeys(found)) or [function]

    def arguments(self, parameter: Op, is_followed: bool = False) -> list[Op | None]:
        """What the callers pass. None stands for something unseen."""
        function = parameter.function
        has_default = parameter.name in function.defaults
        calls = self.callers(function, is_followed).calls
        found = [(call, call.argument(parameter)) for call in calls]
        return [
            op
            for call, op in found
            if op or not has_default or call.given is None or "**" in call.op.keywords
        ] or ([function.defaults[parameter.name]] if calls and has_default else [])

    def runs_in(self, function: Function, wanted: frozenset[Context]) -> bool:
        """Whether torch may run the function, or one that leads to it, in one of the contexts."""
        return bool(self._reaching.nearest((function, wanted)))

    def _step_to_context(self, key: _InContext) -> tuple[bool | None, list[_InContext]]:
        function, wanted = key
        if function.name in CONSTRUCTORS or function.has_decorator("classmethod"):
            return None, []  # No pass builds a model.
        if not wanted.isdisjoint(self.own_contexts(function)):
            return True, []
        return None, [(call.op.function, wanted) for call in self.callers(function, False).calls]

    def own_contexts(self, function: Function) -> frozenset[Context]:
        cls, name = function.owner, function.name
        if cls and name in ("forward", "backward") and self._classes.is_autograd_function(cls):
            return frozenset({Context.PASS})
        if cls and name in ("forward", "__call__") and self._classes.is_module(cls):
            return frozenset({Context.PASS, Context.FORWARD})
        return self.callers(function).contexts

    @memo
    def callers(self, function: Function, is_followed: bool = True) -> Callers:
        """Unless `is_followed`, only the calls that name the function, its class or its object."""
        if function.definition is None or function.is_class:
            return Callers([], frozenset(), [])
        search = _Search(self, function, is_followed)
        cls, name = function.owner, function.name
        if cls and name in CONSTRUCTORS:
            self._constructions(cls, search)
        elif cls:
            if name in _ON_INSTANCES:
                self._on_instances(cls, _ON_INSTANCES[name], search)
            if not name.startswith("__") or not name.endswith("__"):
                self._by_name(cls, name, search)
        else:
            search.follow(function.definition, None, False)
        for decorator in function.decorators:
            search.decorate(decorator)
        if is_followed and not search.calls and not name.startswith("__"):
            self._by_reflection(function, search)
            if cls:
                self._by_library(cls, search)
        spelled = self._spellings(cls.name if cls and name in CONSTRUCTORS else name)
        candidates = dict.fromkeys(f for word in spelled for f in self._project.mentioning(word))
        unreadable = [file for file in candidates if not file.is_readable]
        if not cls:
            unreadable = [file for file in unreadable if f"\ndef {name}(" not in file.text]
        calls = sorted(dict.fromkeys(search.calls), key=lambda call: position(call.op))
        return Callers(calls, frozenset(search.contexts), unreadable, search.is_lost)

    @memo
    def _spellings(self, name: str) -> list[str]:
        """The name, and those that imports give it."""
        found = [name]
        for word in found:
            for file in self._project.mentioning(word):
                renamings = (
                    _RENAMING.match(file.text, at + len(word)) for at in file.offsets(word)
                )
                found += {each[1] for each in renamings if each}.difference(found)
        return found

    def _by_library(self, cls: Function, search: _Search) -> None:
        """A method that nothing calls may be a hook of the library that its class extends."""
        function, classes = search.function, self._classes
        if _BEFORE_BACKWARD.fullmatch(function.name):
            search.contexts.add(Context.PASS)
        if classes.outside_bases(cls) and not classes.is_module(cls):
            for member in self._members(cls):
                if not classes.member(cls, member.name) and not classes.stores(cls, member.name):
                    calls = member.calls()
                    search.calls += [Call(op, function, op.receiver, None, True) for op in calls]

    @memo
    def _members(self, cls: Function) -> list[Op]:
        """Each attribute that is read on an instance, where it was made or handed to."""
        # A base of models may have thousands of subclasses, whose files `accesses` covers.
        family = (cls, *(() if self._classes.is_module(cls) else self._classes.subclasses(cls)))
        found, reached = [], [op for each in family for op in self._classes.built_by_name(each)]
        search = _Search(self, cls, False)
        for instance in reached:
            for user, used in search.uses(instance):
                if user.kind is Kind.ATTRIBUTE and user.args[0] is used:
                    found.append(user)
                elif user.kind is Kind.CALL and user.args[0] is not used:
                    calls = self.callees(user, self._types.value(user.args[0]))
                    reached += [each for call in calls for each in call.parameters(used)]
                elif user.kind is Kind.RETURN and not user.function.owner:
                    reached += self.results(user.function)
        return found

    def _by_reflection(self, function: Function, search: _Search) -> None:
        """What nothing calls, and strings spell, is what any lookup by a string may find."""
        reflection, name = self._reflection, function.name
        parts = ((name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "_")
        if not any(all(map(reflection.is_named, each)) for each in ((name,), *parts)):
            return
        if function.owner:
            for call, receiver in reflection.method_calls:
                search.calls.append(Call(call, function, receiver, None, True))
            for lookup in reflection.called_attributes:
                if self._may_be_instance(lookup.args[0], function.owner, False):
                    search.follow(lookup, lookup.args[0], function.this is not None)
        elif function.outer and function.outer.outer is None:
            for lookup in reflection.lookups:
                search.follow(lookup, None, False)

    def _heirs(self, cls: Function, function: Function) -> list[Function]:
        """The classes whose instances run this method under its name."""
        family = (cls, *self._classes.subclasses(cls))
        return [each for each in family if function in self._classes.methods(each, function.name)]

    @memo
    def instances(self, cls: Function, is_followed: bool) -> list[Op]:
        """The calls that build an instance of just this class."""
        assert cls.definition
        search = _Search(self, cls, is_followed)
        search.follow(cls.definition, None, False)
        for decorator in cls.decorators:
            search.decorate(decorator)
        for method in cls.body.defined.values():
            if method.has_decorator("classmethod") and method.this:
                search.follow(method.this, None, False)
        if is_followed and not search.calls:
            self._by_reflection(cls, search)
        return [call.op for call in search.calls if call.given is not None]

    def _constructions(self, cls: Function, search: _Search) -> None:
        function = search.function
        for heir in self._heirs(cls, function):
            search.calls += [
                Call(op, function, op, op.args[1:], True)
                for op in self.instances(heir, search.is_followed)
            ]
        for below in self._classes.subclasses(cls):
            for own in below.body.defined.values():
                for load in own.body.named.get("__init__", ()) if own.name == "__init__" else ():
                    for call in load.calls():
                        found = self.callees(call, self._types.value(load))
                        search.calls += [each for each in found if each.function is function]

    def _on_instances(self, cls: Function, kind: Kind, search: _Search) -> None:
        function = search.function
        if self._classes.is_autograd_function(cls):
            assert cls.definition
            for member in (u for op in self._symbols.loads(cls.definition) for u in op.users):
                for op in member.calls() if member.name == "apply" else ():
                    search.calls.append(Call(op, function, None, (op, *op.args[1:]), False))
            return
        for heir in self._heirs(cls, function):
            own = [m.this for m in heir.body.defined.values() if m.this and m.name != "__init__"]
            for op in own:
                search.used_as(op, kind)
            for op in self.instances(heir, search.is_followed):
                search.follow_instance(op, kind)

    def _by_name(self, cls: Function, name: str, search: _Search) -> None:
        for prefix, op in self._reflection.computed_names:
            if name.startswith(prefix):
                search.follow(op, op.args[0], True)
        is_property = search.function.has_decorator("property", "cached_property", "setter")
        accesses = self.accesses(name, cls)
        if name in COMMON_METHODS and name != "forward" and search.is_followed:
            accesses = [*accesses, *(op for op in self._members(cls) if op.name == name)]
        for op in accesses:
            if op.kind is Kind.CONSTANT:
                search.follow_name(op)
            elif is_property:
                search.calls.append(Call(op, search.function, op.args[0], op.args[1:], True))
            elif op.kind is Kind.ATTRIBUTE and self._may_run(op.args[0], search.function):
                on_class = any(isinstance(a, Function) for a in self._types.value(op.args[0]))
                this = op.args[0]
                if self._symbols.callee(this) == "super":
                    this = op.function.this or this
                is_bound = not on_class or search.function.has_decorator("classmethod")
                search.follow(op, this, is_bound and search.function.this is not None)

    def _may_run(self, receiver: Op, method: Function) -> bool:
        """False for a `self` whose class and subclasses have another method of the name."""
        cls, owner, classes = self._classes.class_of_self(receiver), method.owner, self._classes
        if cls is None or owner is None or method in classes.methods(cls, method.name):
            return True
        if cls in classes.lineage(owner) or not classes.methods(cls, method.name):
            return True
        if owner in classes.lineage(cls):
            return False
        heirs = {name for name, _ in self._project.subclass_files(owner.name)}
        shared = [(n, file) for n, file in self._project.subclass_files(cls.name) if n in heirs]
        return any(
            cls in classes.lineage(each) and method in classes.methods(each, method.name)
            for name, file in shared
            for each in classes.defined(name, file)
        )

    @memo
    def accesses(self, name: str, cls: Function | None) -> list[Op]:
        """Reads and stores of an attribute on what may be an instance of `cls`, and its name."""
        found = []
        for file, offsets in self._classes.mentions(name, cls):
            if name in COMMON_METHODS and not self._is_concerned(file, cls, name):
                continue
            # A constructor that calls its own method has no graph yet, and may be one of thousands.
            if cls and file is not cls.module and self._classes.methods(cls, name):
                offsets = [
                    at
                    for at in offsets
                    if not (
                        file.text.endswith("self.", 0, at)
                        and file.text.startswith("()", at + len(name))
                        and file.is_constructing(at)
                    )
                ]
            for op in file.named(name, offsets):
                if op.kind is Kind.CONSTANT:
                    found.append(op)
                elif op.kind is Kind.ATTRIBUTE or op.kind is Kind.STORE_ATTRIBUTE:
                    if self._may_be_instance(op.args[0], cls, name in _EVERYONES):
                        found.append(op)
        return found

    def _is_concerned(self, file: Module, cls: Function | None, name: str) -> bool:
        """Whether a file's use of a name that torch or Python has too may be about this class."""
        is_training = name not in _EVERYONES and file.has(".backward(")
        if is_training or cls is None:
            return is_training
        return file in self._project.family_files(cls.name) or file.has(cls.name)

    def _may_be_instance(self, op: Op, cls: Function | None, is_everyones: bool) -> bool:
        if self._symbols.callee(op) == "super":
            inner = op.function.owner
            return not cls or not inner or cls in self._classes.lineage(inner)[1:]
        value = self._types.value(op)
        if is_open(value) and not is_everyones:
            return True
        for atom in value:
            other = atom.cls if isinstance(atom, Instance) else atom
            if isinstance(other, Function) and other.is_class:
                if cls is None or self._classes.are_related(cls, other):
                    return True
        return cls is None and not any(isinstance(atom, (Outside, Module)) for atom in value)

    def loads(self, store: Op) -> list[Op]:
        """Where an attribute that is stored here may be read."""
        cls = self._classes.class_of_self(store.args[0])
        found = (
            self.accesses(store.name, cls)
            if store.name != ANY and not store.name.startswith("__")
            else []
        )
        return [op for op in found if op.kind is Kind.ATTRIBUTE]

    def readers(self, store: Op) -> list[Op]:
        """Where what a store keeps may be read: by the attribute's or the variable's name."""
        if store.kind is Kind.STORE_ATTRIBUTE:
            return self.loads(store)
        if store.kind is Kind.STORE_FREE:
            return [op for op in store.function.module.named(store.name) if op.kind is Kind.FREE]
        container = outermost(store.args[0])
        if container.kind is Kind.ATTRIBUTE:
            return self.loads(container)
        if container.kind is Kind.FREE:
            return self._symbols.bindings(container)
        if container.kind is Kind.PARAMETER:
            return [op for op in self.arguments(container) if op]
        return []

    def _direct_calls(self, function: Function) -> Iterable[Op]:
        """Where a function's result arrives, if it is called by its name."""
        if function.definition is None:
            return ()
        if function.owner:
            named = [op for op in self.accesses(function.name, function.owner) if op.args]
            if function.has_decorator("property", "cached_property"):
                return named
        else:
            named = [function.definition]
            for op in named:
                named += [load for load in self._symbols.loads(op) if load not in named]
        return [call for op in named for call in op.calls()]

    def results(self, function: Function) -> list[Op]:
        return sorted(self._returned.ask(function), key=position)


class _Search:
    """Follows one function, class or instance to the operations that use it."""

    def __init__(self, graph: CallGraph, function: Function, is_followed: bool) -> None:
        self.function, self.is_followed = function, is_followed
        self.calls: list[Call] = []
        self.contexts: set[Context] = set()
        self.is_lost = False
        self._graph, self._symbols, self._types = graph, graph._symbols, graph._types
        self._seen: set[tuple[Op, Kind]] = set()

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
        elif user.kind is kind and user.args[0] is used:
            self.calls.append(Call(user, self.function, used, None, True))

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
        elif user.method == "apply":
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
        if not names.vararg and not any(map(_is_spread, call.given)):
            if len(call.given) + call.takes_this > len(names.posonlyargs) + len(names.args):
                return False
        known = {each.arg for each in (*names.args, *names.kwonlyargs)} | {"**"}
        if not names.kwarg and not known.issuperset(call.op.keywords):
            return False
        if "**" in call.op.keywords or any(map(_is_spread, call.given)):
            return True
        needed = len(names.posonlyargs) + len(names.args) - len(names.defaults)
        return len(call.given) + call.takes_this + len(call.op.keywords) >= needed

    def _note_resumptions(self, call: Call) -> None:
        """A generator runs where it is entered, left or iterated."""
        for user, _ in uses(call.op):
            if user.kind in (Kind.ENTER, Kind.EXIT, Kind.ELEMENT) and self.function.is_generator:
                self.calls.append(call._replace(op=user))
            elif user.method == "enter_context":
                self.calls += [call._replace(op=each) for each in _exits_of(user.receiver)]

    def _flow(self, start: Op, wanted: Kind) -> Iterator[tuple[Op, Op]]:
        """Each use of the value that does not just pass it on, with the input that holds it."""
        stack, seen = [start], self._seen
        while stack:
            op = stack.pop()
            if (op, wanted) in seen:
                continue
            seen.add((op, wanted))
            stack += self._symbols.loads(op)
            for user, used in uses(op):
                onward = self._onward(user, used, wanted)
                if onward is None or user.kind is wanted is not Kind.CALL or user.name == "forward":
                    yield user, used
                stack += onward or ()

    def _onward(self, user: Op, used: Op, wanted: Kind) -> list[Op] | None:
        """The operations that `user` hands the value to."""
        kind, graph = user.kind, self._graph
        is_followed = self.is_followed and wanted is not Kind.ATTRIBUTE
        if kind in _MOVING or (kind is Kind.ITEM and user.args[0] is used):
            return [user]
        if kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_ITEM, Kind.STORE_FREE):
            if user.stored is not used:
                return None
            cls = graph._classes.class_of_self(user.args[0])
            nearby = graph._classes.fields(cls, user.name) if cls else []
            readers = graph.readers(user) if is_followed else nearby
            return [user] * (kind is Kind.STORE_ITEM) + readers
        if kind is Kind.RETURN or kind is Kind.YIELD:
            return graph.results(user.function) if is_followed else None
        if kind is Kind.ATTRIBUTE and user.args[0] is used:
            is_same = (
                user.name in library.CONTAINER_METHODS or user.name in torch_ops.GIVES_SAME_MODULE
            )
            return list(user.calls()) if is_same and wanted is not Kind.ATTRIBUTE else None
        if kind is not Kind.CALL or user.args[0] is used:
            return None
        dotted = self._symbols.callee(user)
        if dotted in _PASSING_ON or dotted.rpartition(".")[2] in _KEEPING_LAYERS:
            return [user]
        if user.method in ("append", "extend", "insert"):
            self.is_lost = True
            return []
        callees = graph.callees(user, self._types.value(user.args[0]))
        if callees and not self.is_followed:
            return None
        return [each for call in callees for each in call.parameters(used)] if callees else None


_KEEPING_LAYERS = torch_ops.words("ModuleList ModuleDict") | torch_ops.LAYER_WRAPPERS


def outermost(container: Op) -> Op:
    """The container that an item, or an item of an item, belongs to."""
    container = identity(container)
    while container.kind is Kind.ITEM:
        container = identity(container.args[0])
    return container


def _exits_of(stack: Op) -> list[Op]:
    """Where an `ExitStack` is left, and runs what it was given."""
    entered = identity(stack)
    users = entered.args[0].users if entered.kind is Kind.ENTER else ()
    return [user for user in users if user.kind is Kind.EXIT]


def _is_spread(op: Op) -> bool:
    return op.kind is Kind.ELEMENT and op.name == "*"
