"""The lower layers of the analysis, put together: what things are, and what a call runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis import names
from torchmend_codemods.analysis.callgraph import CallGraph
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Call, results_of
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.features import Feature, Features
from torchmend_codemods.analysis.ir import Function, Kind, Op, identity, key
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.operations import Operations
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.records import Records
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.symbols import Symbols
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.types import Types
from torchmend_codemods.analysis.values import (
    TENSORS,
    Atom,
    Instance,
    Is,
    Layer,
    Method,
    Value,
    classes_in,
    is_only,
    is_open,
    kinds,
)

_KEEPING = ("functools.", "types.", "collections.", "itertools.", "torch.distributions.")


class Program:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.features = Features(project)
        self.symbols = Symbols(project)
        self.classes = Classes(project, self.symbols)
        self.records = Records(project, self.classes)
        self.operations = Operations(project, self.symbols, self.features)
        parts = self.symbols, self.classes, self.records, self.features, self.operations
        self._local = local = Types(*parts)
        self._in_inference = Search(self._step_to_inference)
        self.graph = CallGraph(project, self.symbols, self.classes, local)
        # What an operation holds by the code around it, and by that and its callers.
        self.local_value = local.value
        self.value = Types(*parts, (local, self.graph.arguments)).value

    @cached_property
    def mixes_floats(self) -> bool:
        """Whether a module may have another floating dtype than the default one."""
        if self.features.has(Feature.OTHER_FLOATS, Feature.AUTOCAST):
            return True
        # Arrays bring double precision unnamed, and `model.to(batch)` takes it over.
        files = self.project.mentioning("to") if self.project.mentioning("numpy") else ()
        calls = (call for file in files for member in file.named("to") for call in member.calls())
        return any(map(self._converts_module, calls))

    def _converts_module(self, call: Op) -> bool:
        given = (each for each in call.inputs[1:] if each.kind is not Kind.CONSTANT)
        if not call.method or all(names.suggests_device(names.name_of(each)) for each in given):
            return False
        return any(isinstance(atom, (Instance, Layer)) for atom in self.known(call.receiver))

    def known(self, op: Op) -> Value:
        """What it is, asking callers only where the code around it leaves that open."""
        value = self.local_value(op)
        return self.value(op) if is_open(value) else value

    def may_be_inference_tensor(self, op: Op) -> bool:
        """By its definition, or as a field that is set, or whose object is built, in that mode."""
        owner = key(op)[0]
        cls = self.classes.class_of_self(owner) if isinstance(owner, Op) else None
        if Is.INFERENCE in self.value(op) or (cls and self._is_built_in_inference(cls)):
            return True
        if not cls or not self.project.mentioning("inference_mode"):
            return False
        stores = (each for name in key(op)[1:2] for each in self.classes.stores(cls, str(name)))
        later = [each for each in stores if each.function.name not in CONSTRUCTORS]
        return bool(self._in_inference.nearest(*later))

    def _step_to_inference(self, op: Op) -> tuple[bool | None, list[Op]]:
        if self._local.may_be_in_inference(op):
            return True, []
        is_followed = op.function.name == "forward" and self.features.has(Feature.PASSED_MODES)
        return None, [call.op for call in self.graph.callers(op.function, is_followed).calls]

    @memo
    def _is_built_in_inference(self, cls: Function) -> bool:
        files = (f for f in self.project.mentioning("inference_mode") if f.has(f"{cls.name}("))
        built = self.classes.built_by_name(cls) if any(files) else ()
        return any(self.operations.grad_mode(op) == "inference_mode" for op in built)

    @cached_property
    def switching_calls(self) -> set[Op]:
        """The calls that may leave another grad mode behind, also by way of a callback."""
        word = "set_grad_enabled"
        files = self.project.mentioning(word) if self.features.has(Feature.MODE_SWITCHES) else ()
        named = (each for file in files for each in file.functions_at(file.offsets(word)))
        pending, found = list(filter(self.operations.switches, named)), set[Op]()
        for function in pending:
            calls = {call.op for call in self.graph.callers(function).calls} - found
            found |= calls
            pending += {op.function for op in calls}
        return found

    def builds_object(self, op: Op) -> bool:
        """Whether it calls a class, or something of a library's that may keep its arguments."""
        if op.kind is not Kind.CALL or not op.inputs[1:]:
            return False
        if dotted := self.symbols.callee(op):
            return dotted.startswith(_KEEPING) and dotted != "functools.reduce"
        value = self.local_value(op.args[0])
        return any(a is Is.RECORD or (isinstance(a, Function) and a.is_class) for a in value)

    def is_module(self, atom: Atom) -> bool:
        if isinstance(atom, Instance):
            return self.classes.is_module(atom.cls)
        return atom is Is.MODULE or isinstance(atom, Layer)

    def may_be_tensor(self, op: Op) -> bool:
        value = self.local_value(op)
        return not value.isdisjoint(TENSORS) or Is.UNKNOWN in value or not kinds(value)

    @memo
    def operation(self, op: Op) -> Operation | None:
        """The torch operation that this is, or is if its subject is a tensor."""
        if op.kind is not Kind.CALL:
            found = self.operations.of_syntax(op)
            is_possible = found and any(
                map(self.may_be_tensor, op.args[: 1 + (op.kind is Kind.OPERATOR)])
            )
            return found if is_possible else None
        if self.symbols.callee(op):
            return self.operations.of_function(op)
        found = self.operations.as_method(op)
        return found if found and self.may_be_tensor(op.receiver) else None

    def may_run_project(self, op: Op) -> bool:
        """Whether it calls anything but a library's function or a tensor's method."""
        return op.kind is Kind.CALL and not (self.operation(op) or self.symbols.callee(op))

    def may_be_own_method(self, call: Op) -> bool:
        """Whether what looks like a tensor's method may be one of the project's."""
        if not call.method or self.symbols.callee(call) or not self.operation(call):
            return False
        is_tensor = is_only(self.local_value(call.receiver), TENSORS)
        return not is_tensor and bool(self.classes.methods_named(call.method))

    def callbacks(self, registrations: Iterable[Op]) -> Iterator[Function]:
        """The project's functions that calls such as `register_hook(f)` are given."""
        given = (each for call in registrations for each in call.inputs[1:2])
        for atom in (atom for each in given for atom in self.local_value(each)):
            function = atom.function if isinstance(atom, Method) else atom
            if isinstance(function, Function) and not function.is_class:
                yield function
            elif isinstance(atom, Instance):
                yield from self.classes.methods(atom.cls, "__call__")

    @memo
    def hooks(self, registration: str) -> list[Function]:
        """The functions that any call of a method of that name is given."""
        return list(self.callbacks(self.method_calls(registration)))

    def method_calls(self, name: str) -> Iterator[Op]:
        members = (op for file in self.project.mentioning(name) for op in file.named(name))
        return (call for op in members for call in op.calls() if call.method)

    def earlier_names(self, op: Op) -> Iterable[Op]:
        """The same object in a caller, in a callee, or where it was stored."""
        if op.kind is Kind.PARAMETER:
            return filter(None, self.graph.arguments(op))
        if op.kind is Kind.FREE:
            return self.symbols.bindings(op)
        if op.kind is Kind.ATTRIBUTE:
            owners = classes_in(self.known(op.args[0]))
            return (store.stored for cls in owners for store in self.classes.stores(cls, op.name))
        return results_of(self.known_callees(op))

    def known_callees(self, op: Op) -> list[Call]:
        """Like `callees`, asking callers where the code around the call does not say."""
        if op.kind is not Kind.CALL or self.symbols.callee(op) or self.operation(op):
            return []
        value = self.known(op.args[0])
        return [] if is_open(value) else self.graph.callees(op, value)

    def near_callees(self, op: Op) -> list[Call]:
        """With `callees`, the method of an object that was handed in, as in `env.step()`."""
        is_given = op.method and identity(op.receiver).kind is Kind.PARAMETER
        return self.callees(op) or (self.known_callees(op) if is_given else [])

    def all_callees(self, call: Op, callee: Value | None = None) -> list[Call]:
        """What a call runs, for a proof: nothing unless it cannot run anything else."""
        if call.kind is not Kind.CALL or self.symbols.callee(call) or self.operation(call):
            return []
        value = self.local_value(call.args[0]) if callee is None else callee
        found, named = self.graph.callees(call, value), identity(call.args[0])
        if not found or not all(map(self._has_one_meaning, kinds(value))):
            return []
        is_member = named.kind is Kind.ATTRIBUTE or named.kind is Kind.FREE
        if is_member and self.classes.is_replaced(named.name):
            return []
        return [] if self.may_be_exchanged(named) else found

    def may_be_exchanged(self, op: Op) -> bool:
        """Whether it is, or belongs to, a field that other code than its class's may set."""
        op = identity(op)
        if op.kind in (Kind.ITEM, Kind.ELEMENT):
            return self.may_be_exchanged(op.args[0])
        if op.kind is not Kind.ATTRIBUTE or self.symbols.resolve(op) != {op}:
            return False
        return self.may_be_exchanged(op.args[0]) or any(
            not self.classes.is_settled(cls, op.name) or self._is_made_by_override(cls, op.name)
            for cls in classes_in(self.local_value(op.args[0]))
        )

    @memo
    def _is_made_by_override(self, cls: Function, field: str) -> bool:
        """Whether a method or a class attribute that a subclass redefines gives its value."""
        classes = self.classes
        parts = dict.fromkeys(store.stored for store in classes.fillings(cls, field))
        for op in (pending := list(parts)):
            is_own = op.kind is Kind.ATTRIBUTE and classes.class_of_self(op.args[0])
            if is_own and classes.member(cls, op.name) and classes.overrides(cls, op.name):
                return True
            sources = dict.fromkeys((*op.inputs, *results_of(self.callees(op))))
            pending += [each for each in sources if each not in parts]
            parts |= sources
        return False

    def _has_one_meaning(self, callee: Atom) -> bool:
        """Whether no override can run in its place, and no hook beside it."""
        overrides = self.classes.overrides
        if isinstance(callee, Method):
            return not overrides(callee.cls, callee.function.name)
        if isinstance(callee, Instance):
            is_hooked = self.features.hooks_layers
            entries = self._local.entries(callee.cls)
            return bool(entries) and not is_hooked and not overrides(callee.cls, entries[0].name)
        # A package may have a submodule of a function's name, which nobody can call.
        return isinstance(callee, (Function, Module))

    @memo
    def callees(self, op: Op) -> list[Call]:
        """The functions of the project that it runs: as a call, or as the like of `x += v`."""
        if op.kind is not Kind.CALL or self.symbols.callee(op):
            return self.graph.special_calls(op)
        if self.operation(op):
            return []
        return self.graph.callees(op, self.local_value(op.args[0]))
