"""Who calls whom.

Callers are found by following a function wherever it goes as a value: through variables, imports,
attributes, containers, arguments and results, until something calls it. A method goes wherever
an attribute of its name is read, unless the object is known to be of another class.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.calls import (
    CONSTRUCTORS,
    Call,
    Callers,
    Context,
    outermost,
)
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.following import Follower
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.reflection import Reflection
from torchmend_codemods.analysis.solver import Search, Solver
from torchmend_codemods.analysis.specials import OPERATOR_METHODS, specials
from torchmend_codemods.analysis.symbols import Symbols, position
from torchmend_codemods.analysis.types import Types
from torchmend_codemods.analysis.values import Instance, Method, Outside, Value, classes_in, is_open

_RENAMING = re.compile(r" as (\w+)")
# What Lightning, fastai, Composer, MMEngine and torch's pruning call in the middle of a pass.
_BEFORE_BACKWARD = re.compile(
    r"(?:on_)?(?:before_(?:backward|loss)|(?:backward|loss)_begin|after_(?:loss|pred|forward))"
    r"|apply_mask"
)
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
_ON_INSTANCES = {
    **dict.fromkeys(("forward", "__call__"), Kind.CALL),
    "__enter__": Kind.ENTER,
    "__exit__": Kind.EXIT,
    "__getitem__": Kind.ITEM,
    "__setitem__": Kind.STORE_ITEM,
    "__iter__": Kind.ELEMENT,
    "__next__": Kind.ELEMENT,
}
_ACCESSORS = {Kind.ATTRIBUTE: ("property", "cached_property"), Kind.STORE_ATTRIBUTE: ("setter",)}


_InContext = tuple[Function, frozenset[Context]]


class CallGraph:
    def __init__(self, project: Project, symbols: Symbols, classes: Classes, types: Types) -> None:
        self._project, self.symbols, self.classes, self.types = project, symbols, classes, types
        self.reflection = Reflection(project, symbols)
        self._reaching = Search(self._step_to_context)
        self._returned: Solver[Function, Op] = Solver(self._direct_calls)

    def callees(self, call: Op, callee: Value) -> list[Call]:
        """The project's functions that a call runs, given the value of what it calls."""
        found, given, method = [], call.args[1:], call.method
        this = call.receiver if method else None
        if this and self.symbols.callee(this) == "super":
            this = call.function.this
        for atom in callee:
            if isinstance(atom, Method):
                targets = self._implementations(atom)
                found += [Call(call, each, this, given, True) for each in targets]
            elif isinstance(atom, Instance):
                entries = self.types.entries(atom.cls)
                found += [Call(call, each, call.args[0], given, True) for each in entries]
            elif isinstance(atom, Function) and atom.is_class:
                constructors = self.classes.methods(atom, "__init__")
                found += [Call(call, each, call, given, True) for each in constructors]
            elif isinstance(atom, Function):
                found.append(Call(call, atom, None, given, False))
        return sorted(
            found, key=lambda each: (each.function.module.name, each.function.node.lineno)
        )

    def special_calls(self, op: Op) -> list[Call]:
        """The special methods and properties that run where no method is called by its name."""
        found = [
            Call(op, method, this, given, True)
            for name, this, given in specials(op)
            for method in self._methods(this, name)
        ]
        if op.kind in _ACCESSORS and op.name != ANY:
            for method in self._methods(op.args[0], op.name):
                if method.has_decorator(*_ACCESSORS[op.kind]):
                    found.append(Call(op, method, op.args[0], op.args[1:], True))
        return found

    def _methods(self, this: Op, name: str) -> list[Function]:
        classes = classes_in(self.types.value(this))
        found = [each for cls in classes for each in self.classes.methods(cls, name)]
        return sorted(found, key=lambda each: (each.module.name, each.node.lineno))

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
        below = self.classes.subclasses(method.cls)
        found = (each for cls in below for each in self.classes.methods(cls, function.name))
        return list(dict.fromkeys(found)) or [function]

    def arguments(self, parameter: Op, is_followed: bool = False) -> list[Op | None]:
        """What the callers pass. None stands for something unseen."""
        function = parameter.function
        default = function.defaults.get(parameter.name)
        calls = self.callers(function, is_followed).calls
        found = [(call, call.argument(parameter)) for call in calls]
        given = [
            op
            for call, op in found
            if op or not default or call.given is None or "**" in call.op.keywords
        ]
        # Beside real arguments, a default of None says nothing.
        is_used = default and len(given) < len(calls) and not (given and default.literal is None)
        return [*given, default] if is_used else given

    def runs_in(self, function: Function, wanted: frozenset[Context]) -> bool:
        """Whether torch may run the function, or one that leads to it, in one of the contexts."""
        return bool(self._reaching.nearest((function, wanted)))

    def _step_to_context(self, key: _InContext) -> tuple[bool | None, list[_InContext]]:
        function, wanted = key
        if function.name in CONSTRUCTORS or function.has_decorator("classmethod"):
            return None, []  # No pass builds a model.
        if not wanted.isdisjoint(self.own_contexts(function)):
            return True, []
        calls = self.callers(function, False).calls
        # A trace also reaches a callable that a module was handed.
        is_handed = Context.TRACED in wanted and Context.PASS not in wanted
        if is_handed and (function.name == "__call__" or not function.owner):
            calls = self.callers(function).calls
        return None, [(call.op.function, wanted) for call in calls]

    def own_contexts(self, function: Function) -> frozenset[Context]:
        cls, name = function.owner, function.name
        if cls and name in ("forward", "backward") and self.classes.is_autograd_function(cls):
            return frozenset({Context.PASS})
        if cls and name in ("forward", "__call__") and self.classes.is_module(cls):
            return frozenset({Context.PASS, Context.FORWARD})
        return self.callers(function).contexts

    @memo
    def callers(self, function: Function, is_followed: bool = True) -> Callers:
        """Unless `is_followed`, only the calls that name the function, its class or its object."""
        if function.definition is None or function.is_class:
            return Callers([], frozenset(), [])
        search = Follower(self, function, is_followed)
        cls, name = function.owner, function.name
        if cls and name in CONSTRUCTORS:
            self._constructions(cls, search)
        elif cls:
            if name in _ON_INSTANCES:
                self._on_instances(cls, _ON_INSTANCES[name], search)
                if name == "__getitem__" and not self.classes.member(cls, "__iter__"):
                    self._on_instances(cls, Kind.ELEMENT, search)  # Iteration falls back on it.
            elif name in OPERATOR_METHODS:
                self._on_instances(cls, Kind.OPERATOR, search)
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

    def _by_library(self, cls: Function, search: Follower) -> None:
        """A method that nothing calls may be a hook of the library that its class extends."""
        function, classes = search.function, self.classes
        if _BEFORE_BACKWARD.fullmatch(function.name):
            search.contexts.add(Context.PASS)
        if classes.outside_bases(cls) and not classes.is_module(cls):
            for member in self._members(cls):
                if not classes.defines(cls, member.name):
                    calls = member.calls()
                    search.calls += [Call(op, function, op.receiver, None, True) for op in calls]

    @memo
    def _members(self, cls: Function) -> list[Op]:
        """Each attribute that is read on an instance, where it was made or handed to."""
        # A base of models may have thousands of subclasses, whose files `accesses` covers.
        family = (cls, *(() if self.classes.is_module(cls) else self.classes.subclasses(cls)))
        found, reached = [], [op for each in family for op in self.classes.built_by_name(each)]
        search = Follower(self, cls, False)
        for instance in reached:
            for user, used in search.uses(instance):
                if user.kind is Kind.ATTRIBUTE and user.args[0] is used:
                    found.append(user)
                elif user.kind is Kind.CALL and user.args[0] is not used:
                    calls = self.callees(user, self.types.value(user.args[0]))
                    reached += [each for call in calls for each in call.parameters(used)]
                elif user.kind is Kind.RETURN and not user.function.owner:
                    reached += self.results(user.function)
        return found

    def _by_reflection(self, function: Function, search: Follower) -> None:
        """What nothing calls, and strings spell, is what any lookup by a string may find."""
        reflection, name = self.reflection, function.name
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
        family = (cls, *self.classes.subclasses(cls))
        return [each for each in family if function in self.classes.methods(each, function.name)]

    @memo
    def instances(self, cls: Function, is_followed: bool) -> list[Op]:
        """The calls that build an instance of just this class."""
        assert cls.definition
        search = Follower(self, cls, is_followed)
        search.follow(cls.definition, None, False)
        for decorator in cls.decorators:
            search.decorate(decorator)
        for method in cls.body.defined.values():
            if method.has_decorator("classmethod") and method.this:
                search.follow(method.this, None, False)
        if is_followed and not search.calls:
            self._by_reflection(cls, search)
        return [call.op for call in search.calls if call.given is not None]

    def _constructions(self, cls: Function, search: Follower) -> None:
        function = search.function
        for heir in self._heirs(cls, function):
            search.calls += [
                Call(op, function, op, op.args[1:], True)
                for op in self.instances(heir, search.is_followed)
            ]
        for below in self.classes.subclasses(cls):
            for own in below.body.defined.values():
                for load in own.body.named.get("__init__", ()) if own.name == "__init__" else ():
                    for call in load.calls():
                        found = self.callees(call, self.types.value(load))
                        search.calls += [each for each in found if each.function is function]

    def _on_instances(self, cls: Function, kind: Kind, search: Follower) -> None:
        function = search.function
        if self.classes.is_autograd_function(cls):
            assert cls.definition
            for member in (u for op in self.symbols.loads(cls.definition) for u in op.users):
                for op in member.calls() if member.name == "apply" else ():
                    search.calls.append(Call(op, function, None, (op, *op.args[1:]), False))
            return
        for heir in self._heirs(cls, function):
            own = [m.this for m in heir.body.defined.values() if m.this and m.name != "__init__"]
            for op in own:
                search.used_as(op, kind)
            for op in self.instances(heir, search.is_followed):
                search.follow_instance(op, kind)

    def _by_name(self, cls: Function, name: str, search: Follower) -> None:
        for prefix, op in self.reflection.computed_names:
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
                on_class = any(isinstance(a, Function) for a in self.types.value(op.args[0]))
                this = op.args[0]
                if self.symbols.callee(this) == "super":
                    this = op.function.this or this
                is_bound = not on_class or search.function.has_decorator("classmethod")
                search.follow(op, this, is_bound and search.function.this is not None)

    def _may_run(self, receiver: Op, method: Function) -> bool:
        """False for a `self` whose class and subclasses have another method of the name."""
        cls, owner, classes = self.classes.class_of_self(receiver), method.owner, self.classes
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
        for file, offsets in self.classes.mentions(name, cls):
            if name in COMMON_METHODS and not self._is_concerned(file, cls, name):
                continue
            # A constructor that calls its own method has no graph yet, and may be one of thousands.
            if cls and file is not cls.module and self.classes.methods(cls, name):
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
        if self.symbols.callee(op) == "super":
            inner = op.function.owner
            return not cls or not inner or cls in self.classes.lineage(inner)[1:]
        value = self.types.value(op)
        if is_open(value) and not is_everyones:
            return True
        for atom in value:
            other = atom.cls if isinstance(atom, Instance) else atom
            if isinstance(other, Function) and other.is_class:
                if cls is None or self.classes.are_related(cls, other):
                    return True
        return cls is None and not any(isinstance(atom, (Outside, Module)) for atom in value)

    def loads(self, store: Op) -> list[Op]:
        """Where an attribute that is stored here may be read."""
        cls = self.classes.class_of_self(store.args[0])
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
            return self.symbols.bindings(container)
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
                named += [load for load in self.symbols.loads(op) if load not in named]
        return [call for op in named for call in op.calls()]

    def results(self, function: Function) -> list[Op]:
        return sorted(self._returned.ask(function), key=position)
