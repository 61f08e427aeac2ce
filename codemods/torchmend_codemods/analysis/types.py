"""What each operation may hold.

Parameters are unknown unless they are annotated. Once a call graph has been built on that, a second
`Types` also takes what callers pass.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.features import Feature, Features
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, definitions, identity, uses
from torchmend_codemods.analysis.operations import Operations
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.records import Records
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.symbols import Symbols
from torchmend_codemods.analysis.values import (
    NOTHING,
    NUMBER,
    TENSOR,
    TENSORS,
    TRAITS,
    UNKNOWN,
    Atom,
    Inside,
    Instance,
    Is,
    Layer,
    Method,
    Outside,
    Value,
    arithmetic,
    classes_in,
    holding,
    is_only,
    item,
    kinds,
    leaves,
)

# What callers pass for a parameter; None stands for a caller that passes something unseen.
Arguments = Callable[[Op], Iterable[Op | None]]

_CONSTANTS: dict[type, Atom] = {str: Is.TEXT, bytes: Is.TEXT, type(None): Is.NONE}
_OPAQUE: dict[str, Atom] = {
    "text": Is.TEXT,
    "test": Is.NUMBER,
    "count": Is.NUMBER,
    "slice": Is.NUMBER,
    "exception": Is.RECORD,
}
_COMPUTED = frozenset((Kind.CALL, Kind.OPERATOR))
_SETTLED = frozenset({Is.NUMBER, Is.TEXT})
_ON_ARRAYS = torch_ops.words("reshape astype copy flatten randn normal standard_normal uniform")
_SEQUENCES = torch_ops.words("List list Sequence Iterable Iterator Tuple tuple Set set Dict dict")


class Types:
    def __init__(
        self,
        symbols: Symbols,
        classes: Classes,
        records: Records,
        features: Features,
        operations: Operations,
        callers: tuple[Types, Arguments] | None = None,
    ) -> None:
        self._symbols, self._classes, self._features = symbols, classes, features
        self._records, self._operations = records, operations
        self._local = callers[0] if callers else self
        self._arguments = callers[1] if callers else None
        self._solver: Solver[Op | Function | tuple[Function, str], Atom] = Solver(self._answer)
        self.value: Callable[[Op], Value] = self._solver.ask

    def _answer(self, key: Op | Function | tuple[Function, str]) -> Iterable[Atom]:
        if isinstance(key, Op):
            annotation = key.function.body.annotations.get(key)
            declared = annotation and self._annotation(annotation, key.function)
            return declared | {*self._of_op(key)} - UNKNOWN if declared else self._of_op(key)
        if not isinstance(key, Function):
            return self._field(*key)
        # A result does not depend on what other callers pass, or every helper would mix them up.
        return self._result(key) if self._local is self else self._local._solver.ask(key)

    def _of_op(self, op: Op) -> Iterable[Atom]:
        kind, value = op.kind, self.value
        if kind is Kind.ATTRIBUTE:
            return self._attribute(op)
        if self._local is not self and kind in _COMPUTED and not self._depends_on_callers(op):
            return self._local.value(op)
        if kind is Kind.CALL:
            return {*self._call(op), *self._given_traits(op), *self._made_in(op)}
        if kind is Kind.PARAMETER:
            return {*self._parameter(op), *self._given_traits(op)}
        if kind is Kind.CONSTANT:
            is_complex = type(op.literal) is complex
            return (_CONSTANTS.get(type(op.literal), Is.NUMBER), *[Is.COMPLEX] * is_complex)
        if kind is Kind.FREE or kind is Kind.IMPORT:
            return self._named(op)
        if kind is Kind.PHI:
            return NOTHING.union(*map(value, op.args))
        if kind is Kind.ITEM:
            return self._item(op)
        if kind is Kind.ELEMENT or kind is Kind.UNPACK:
            return item(value(op.args[0]), op.name or ANY)
        if kind is Kind.OPERATOR:
            found = arithmetic(value(op.args[0]), value(op.args[-1]))
            # A class of the project may overload the operator.
            for name, this, _ in specials(op):
                own = (cls for cls in classes_in(value(this)) if self._classes.member(cls, name))
                found.update(map(Instance, own))
            is_mask = op.name in torch_ops.COMPARISONS and Is.TENSOR in found
            return found - {Is.FOREIGN} | {Is.INTEGER} if is_mask else found
        if kind is Kind.COLLECT:
            keys = [str(n) if op.name == "tuple" else ANY for n in range(len(op.args))]
            # The keys of a table, as opposed to those of a record, tell its items apart no further.
            keyed = [
                (key if len(op.keywords) < 12 else ANY, part) for key, part in op.keywords.items()
            ]
            pairs = (*zip(keys, op.args, strict=True), *keyed)
            found = holding(UNKNOWN if self._is_filled_elsewhere(op) else ())
            return found.union(*(holding(value(part), key) for key, part in pairs))
        if kind is Kind.STORE_ITEM:
            return value(op.args[0]) | self._stored_item(op, value(op.args[0]))
        if kind is Kind.DEFINE:
            return (op.function.body.defined[op],)
        if kind is Kind.NARROW:
            return self._narrowed(op)
        return (_OPAQUE.get(op.name, Is.UNKNOWN) if kind is Kind.OPAQUE else Is.UNKNOWN,)

    def _depends_on_callers(self, op: Op) -> bool:
        """False for a number or a text, and for a new tensor: only its traits could change."""
        value = self._local.value(op)
        return not is_only(value, _SETTLED)

    def _is_filled_elsewhere(self, display: Op) -> bool:
        """Whether another function or file may add to a list or dict, as to a registry."""
        if display.name == "tuple" or display not in display.function.body.variables:
            return False
        for user, used in (use for load in self._symbols.loads(display) for use in uses(load)):
            is_stored = user.kind is Kind.STORE_ITEM and user.args[0] is used
            is_handed = user.kind is Kind.CALL and not self._symbols.callee(user)
            if is_stored or is_handed or user.name in ("update", "setdefault", "add"):
                return True
        return False

    def _stored_item(self, store: Op, container: Value) -> set[Atom]:
        is_container = Is.CONTAINER in container or Is.UNKNOWN in container
        is_container = is_container or any(isinstance(atom, Layer) for atom in container)
        return holding(self.value(store.args[1]), store.name) if is_container else set()

    def _named(self, op: Op) -> Iterator[Atom]:
        for symbol in self._symbols.resolve(op):
            if symbol is op:
                continue
            if isinstance(symbol, Op):
                yield from self.value(symbol)
            elif symbol in ("math.pi", "math.inf", "numpy.pi", "numpy.inf"):
                yield Is.NUMBER
            else:
                yield symbol if isinstance(symbol, Module) else Outside(symbol)

    def _item(self, op: Op) -> Iterable[Atom]:
        container, index = self.value(op.args[0]), op.args[1]
        if index.kind is Kind.OPAQUE and index.name == "slice":
            return {Is.TENSOR if atom in TENSORS else atom for atom in container}
        found = item((a for a in container if not isinstance(a, Instance)), op.name)
        for cls in classes_in(container):
            methods = self._classes.methods(cls, "__getitem__")
            found.update(*map(self._solver.ask, methods), () if methods else UNKNOWN)
        if op.name == "params" and Is.UNKNOWN in container:
            found = found - UNKNOWN | holding({Is.PARAMETER})
        return found

    def _narrowed(self, op: Op) -> Iterable[Atom]:
        given = self.value(op.args[0])
        if len(op.args) == 1:
            return given
        found: set[Atom] = set(given & TRAITS)
        classes = self.value(op.args[1])
        for atom in {*classes, *item(a for a in classes if isinstance(a, Inside))}:
            if isinstance(atom, Function) and atom.is_class:
                found |= self._instance(atom)
            elif isinstance(atom, Outside):
                name = atom.name.rpartition(".")[2]
                if name in _SEQUENCES:
                    found |= {a for a in given if isinstance(a, Inside) or a is Is.UNKNOWN}
                else:
                    found.add(Is.TENSOR if name == "is_tensor" else _by_class_name(atom.name))
            elif atom is Is.UNKNOWN or isinstance(atom, Function):
                found |= given
        return found | (given & TENSORS if Is.TENSOR in found else NOTHING)

    def _annotation(self, node: ast.AST | None, scope: Function) -> Value:
        """The value that an annotation promises; empty where it says nothing useful."""
        if isinstance(node, ast.BinOp):
            return self._annotation(node.left, scope) | self._annotation(node.right, scope)
        if isinstance(node, ast.Subscript):
            outer = getattr(node.value, "attr", getattr(node.value, "id", ""))
            parts = getattr(node.slice, "elts", [node.slice])
            parts = parts[-1:] if outer.lower() == "dict" else parts
            inner = [self._annotation(part, scope) for part in parts if _name_in(part) != "..."]
            joined = NOTHING.union(*(each or UNKNOWN for each in inner))
            if outer in _SEQUENCES and any(inner):
                return frozenset(holding(joined))
            return joined if outer in ("Optional", "Union") and any(inner) else NOTHING
        name = _name_in(node)
        for binding in scope.module.top.body.bindings.get(name, ()):
            classes = [each for each in self._symbols.functions(binding) if each.is_class]
            if classes:
                return NOTHING.union(*map(self._instance, classes))
        atom = library.annotated(name)
        if name in torch_ops.PLAIN_LAYERS:
            atom = Layer(name)
        return NOTHING if atom is None else frozenset((atom,))

    def _instance(self, cls: Function) -> Value:
        if not self._classes.is_tensor(cls):
            return frozenset((Instance(cls),))
        # `.data` is a plain tensor, and so goes round the class's own methods too.
        members = (name for each in self._classes.lineage(cls) for name in each.body.bindings)
        intercepts = any(
            name in _INTERCEPTING or (name.endswith("_") and name in torch_ops.TABLE)
            for name in members
        )
        return frozenset((Instance(cls), Is.TENSOR, *[Is.SUBCLASS] * intercepts))

    def _parameter(self, op: Op) -> Iterable[Atom]:
        function = op.function
        if op is function.this and function.owner:
            is_class = function.has_decorator("classmethod") or function.name == "__new__"
            return (function.owner,) if is_class else self._instance(function.owner)
        if op.name == ANY:
            return holding(UNKNOWN)
        declared = self._annotation(op.node.annotation, function)
        default = function.defaults.get(op.name)
        found = set(declared | self.value(default) if default else declared)
        owner = function.owner
        if owner and function.name == "backward" and self._classes.is_autograd_function(owner):
            return found | TENSOR
        is_asked = self._arguments and not names.suggests_options(op.name)
        given = list(self._arguments(op)) if self._arguments and is_asked else []
        for argument in given or [None]:
            passed = self.value(argument) if argument else UNKNOWN
            found |= passed - UNKNOWN if declared else passed
        return found

    def _given_traits(self, op: Op) -> Iterator[Atom]:
        """Traits that statements give to an object, as in `fully_shard(model)`."""
        for user in op.users:
            if user.kind is Kind.STORE_ATTRIBUTE and user.args[0] is op:
                if op is not op.function.this and user.args[1].kind is Kind.CALL:
                    yield from self.value(user.args[1]) & TRAITS
            elif user.kind is Kind.CALL and user.args[0].name in _SHARDING:
                yield Is.SHARDED

    def _attribute(self, op: Op) -> Iterable[Atom]:
        if op not in self._symbols.resolve(op):
            return self._named(op)
        name, owner = op.name, self.value(op.args[0])
        if name == ANY:
            # A computed name that is always a parameter's or a buffer's.
            spelled = [_conventional(each) for each in _strings(op.args[1])]
            if spelled and UNKNOWN not in spelled:
                return (owner & TRAITS).union(*spelled)
            if listed := _listed_with(op.args[1]):
                return self.value(listed)
        found: set[Atom] = set()
        if self._symbols.callee(op.args[0]) == "super":
            return self._inherited(op)
        for atom in owner:
            if isinstance(atom, Instance):
                own = self._solver.ask((atom.cls, name))
                is_defined = self._classes.defines(atom.cls, name)
                found |= own if is_defined else {*own, *(owner & TRAITS)}
            elif isinstance(atom, Function):
                members = self._classes.member(atom, name) if atom.is_class else []
                found.update(*map(self.value, members), () if members else UNKNOWN)
                bound = [f for f in found if isinstance(f, Function) and _is_class_method(f)]
                found = found.difference(bound).union(Method(each, atom) for each in bound)
            elif isinstance(atom, Inside):
                is_wrapped = name == "module" and isinstance(atom.atom, (Instance, Layer))
                if is_wrapped or (name in ("values", "indices") and not any(op.calls())):
                    found.add(atom.atom)
            elif atom in TENSORS:
                found |= {*_tensor_attribute(name), *(owner & TRAITS)}
            elif atom is Is.ARRAY:
                found.add(Is.NUMBER if name in ("shape", "size", "ndim") else Is.ARRAY)
            elif atom is Is.PACKED:
                found.add(Is.TENSOR)
            elif atom is Is.RECORD:
                found.add(Is.RECORD if name in torch_ops.PARAMETER_NAMES else Is.UNKNOWN)
            elif atom not in TRAITS and atom not in (Is.NONE, Is.CONTAINER):
                found |= {*_conventional(name), *(owner & TRAITS)}
        return found

    def _inherited(self, op: Op) -> Iterable[Atom]:
        cls = op.function.owner
        methods = self._classes.methods(cls, op.name, 1) if cls else []
        if cls and not methods and op.name == "forward":
            return {Is.UNKNOWN, *self._base_layer(cls)}
        return [Method(method, cls) for method in methods if cls] or UNKNOWN

    def _base_layer(self, cls: Function, built: Op | None = None) -> set[Atom]:
        """The layer of torch's that a class extends, as its constructors or `built` set it up."""
        bases = [name for name in self._classes.outside_bases(cls) if library.is_layer(name)]
        if not bases:
            return set()
        lineage = self._classes.lineage(cls)
        own = (method for each in lineage for method in self._classes.methods(each, "__init__"))
        named = (op for method in own for op in method.body.named.get("__init__", ()))
        calls = [call for op in named for call in op.calls()] or ([built] if built else [])
        found = (library.outside_result(name, call, self.value) for name in bases for call in calls)
        return set().union(*found) or {Layer(name.rpartition(".")[2]) for name in bases}

    def _field(self, cls: Function, name: str) -> Iterable[Atom]:
        """What an attribute of an instance may hold."""
        if name == ANY:
            is_local = self._local is self
            return (
                {Is.UNKNOWN, *self._traits_inside(cls)}
                if is_local
                else self._local._solver.ask((cls, ANY))
            )
        found: set[Atom] = set()
        for member in self._classes.member(cls, name):
            method = member.function.body.defined.get(member)
            if method is None or method.is_class or method.has_decorator("staticmethod"):
                found |= self.value(member)
            elif method.has_decorator("property", "cached_property"):
                found |= self._solver.ask(method)
            elif not method.has_decorator("setter", "deleter"):
                found.add(Method(method, cls))
        for store in self._classes.fillings(cls, name):
            types = (
                self if self._local is not self and self._is_given(store.stored) else self._local
            )
            if store.kind is Kind.STORE_ITEM:
                found |= types._stored_item(store, self._local.value(store.args[0]))
                continue
            stored = types.value(store.stored)
            is_buffer = torch_ops.registers_buffer(store)
            found |= {Is.BUFFER, *(stored - kinds(stored))} if is_buffer else stored
        bound = self._classes.member(cls, name)
        given = [*bound, *(store.stored for store in self._classes.fillings(cls, name))]
        if given and all(identity(op).literal is None for op in given):
            found.add(Is.UNKNOWN)  # It waits for a subclass, or for other code, to set it.
        if not self._classes.defines(cls, name) and not self._classes.is_tensor(cls):
            found |= _conventional(name)
            if not self._classes.is_module(cls):  # What `setattr` puts under any name.
                for store in self._classes.by_name(cls):
                    found |= self._local.value(store.args[1]) - UNKNOWN
        return found

    def _is_given(self, stored: Op) -> bool:
        """Whether it is an argument, or a list of its items, or it moved to a device."""
        found = definitions(stored)
        for op in found:
            if op.kind is Kind.PARAMETER:
                return True
            is_listed = self._symbols.callee(op) in _LISTING
            inner = (
                [op.receiver] if op.method in torch_ops.MODULE_METHODS else op.args[1:] * is_listed
            )
            found += [each for given in inner for each in definitions(given) if each not in found]
        return False

    def _traits_inside(self, cls: Function) -> Iterator[Atom]:
        for each in self._classes.lineage(cls):
            for method in self._classes.methods(each, "__init__"):
                for op in method.body.ops:
                    if op.kind is Kind.STORE_ATTRIBUTE and op.args[1].kind is Kind.CALL:
                        if not torch_ops.registers_buffer(op):
                            yield from self._module_traits(self.value(op.args[1]), False)

    def _module_traits(self, module: Value, is_module: bool = True) -> Iterator[Atom]:
        """The traits of the parameters in a module, or of a parameter."""
        for atom in leaves(module):
            if isinstance(atom, Instance):
                yield from self._solver.ask((atom.cls, ANY)) & TRAITS
            if is_module or isinstance(atom, (Layer, Instance)) or atom is Is.PARAMETER:
                yield from module & TRAITS

    def _result(self, function: Function) -> Iterable[Atom]:
        exits = function.body.exits
        if function.is_generator:
            yielded = (op.args[0] for op in exits if op.kind is Kind.YIELD)
            return holding(NOTHING.union(*map(self.value, yielded)))
        declared = self._annotation(getattr(function.node, "returns", None), function)
        results = (op.args[0] for op in exits if not _handed_back(op.args[0], only=True))
        found = NOTHING.union(*map(self.value, results))
        return declared | found - UNKNOWN if declared else found if exits else UNKNOWN

    def _call(self, call: Op) -> Iterator[Atom]:
        dotted = self._symbols.callee(call)
        if dotted.startswith("torch.") and (operation := self._operations.of_function(call)):
            yield from library.operation_result(operation, self.value)
            return
        if call.method in _MAPPING and call.args[1:]:
            mapped = [atom for atom in self.value(call.args[1]) if isinstance(atom, Function)]
            yield from holding(NOTHING.union(*map(self._solver.ask, mapped)))
        if dotted.endswith(".DataLoader") and (collate := call.keywords.get("collate_fn")):
            made = [atom for atom in self.value(collate) if isinstance(atom, Function)]
            yield from holding(
                NOTHING.union(*(self._solver.ask(f) for f in made if not f.is_class))
            )
        if dotted == "collections.defaultdict" and call.args[1:]:
            made = [a for a in self.value(call.args[1]) if isinstance(a, Function) and a.is_class]
            yield from holding(NOTHING.union(*map(self._instance, made))) if made else ()
        if dotted == "dataclasses.field" and (factory := call.keywords.get("default_factory")):
            classes = (a for a in self.value(factory) if isinstance(a, Function) and a.is_class)
            yield from NOTHING.union(*map(self._instance, classes))
        if call.method and not dotted:
            yield from self._method_result(call)
        if not dotted and call.args[1:] and self._features.has(Feature.PACKING):
            if Is.PACKED in self.value(call.args[1]) and Is.UNKNOWN in self.value(call.args[0]):
                yield from holding({Is.PACKED}, "0")  # As a recurrent layer gives.
        # Callers are asked what a parameter is that gets called, but not how that was built.
        is_given = identity(call.receiver if call.method else call.args[0]).kind is Kind.PARAMETER
        is_given = is_given and call.function.name != "__init__"
        for atom in (self if is_given or call.method in _ON_ARRAYS else self._local).value(
            call.args[0]
        ):
            if isinstance(atom, Outside):
                yield from library.outside_result(atom.name, call, self.value)
            elif isinstance(atom, Function) and atom.is_class:
                yield from self._instance(atom)
                base = self._base_layer(atom, call)
                yield from base & TRAITS if self.entries(atom) else base
            elif isinstance(atom, (Function, Method)):
                function = atom.function if isinstance(atom, Method) else atom
                yield from self._solver.ask(function)
                yield from self._passed_through(call, function, isinstance(atom, Method))
            elif isinstance(atom, Instance):
                methods = self.entries(atom.cls)
                yield from NOTHING.union(*map(self._solver.ask, methods)) if methods else UNKNOWN
            elif isinstance(atom, Layer):
                given = self.value(call.args[1]) if call.args[1:] else UNKNOWN
                yield from library.layer_result(atom, given, self._features.has(Feature.PACKING))
            elif atom is Is.ARRAY:
                yield Is.NUMBER if call.method in ("item", "tolist") else Is.ARRAY
            elif atom is Is.MODULE or (atom is Is.UNKNOWN and call.method in ("", ANY)):
                yield Is.UNKNOWN
            elif atom is Is.RECORD:
                yield atom

    def _passed_through(self, call: Op, function: Function, is_bound: bool) -> Iterator[Atom]:
        """The arguments that a function returns as they are."""
        order = list(function.body.parameters)[is_bound:]
        for result in function.results if not function.is_generator else ():
            for parameter in _handed_back(result):
                at = order.index(parameter.name) if parameter.name in order else -1
                given = call.argument(at, parameter.name)
                yield from self.value(given) if given else UNKNOWN

    def entries(self, cls: Function) -> list[Function]:
        """The methods that calling an instance runs."""
        return self._classes.methods(cls, "__call__") or self._classes.methods(cls, "forward")

    def may_be_in_inference(self, op: Op) -> bool:
        """By a block or a decorator around it, whose manager may come from a variable."""
        if mode := self._operations.grad_mode(op):
            return mode == "inference_mode"
        if not self._features.has(Feature.PASSED_MODES):
            return False
        makers = (each.args[0] for each in op.contexts if each and each.kind is Kind.CALL)
        return any(Outside("torch.inference_mode") in self.value(each) for each in makers)

    def _made_in(self, call: Op) -> Iterator[Atom]:
        """In inference mode, any call may make tensors, unless it gives a part of an old object."""
        is_marked = call.contexts or call.function.decorators
        if is_marked and self.may_be_in_inference(call):
            operation = self._operations.as_method(call)
            is_old = call.method in torch_ops.MODULE_METHODS | library.CONTAINER_METHODS
            is_old = is_old or self._symbols.callee(call) in library.ITERATING | {"super"}
            if not is_old and not (operation and operation.aliases):
                yield Is.INFERENCE

    def _method_result(self, call: Op) -> Iterator[Atom]:
        """What a method that the project does not define gives."""
        name, owner = call.method, self.value(call.receiver)
        operation = self._operations.as_method(call)
        for atom in owner:
            if isinstance(atom, Function) and name == "apply":
                forwards = self._classes.methods(atom, "forward") if atom.is_class else []
                yield from NOTHING.union(*map(self._solver.ask, forwards)) or UNKNOWN
            elif atom in TENSORS:
                yield from library.operation_result(operation, self.value) if operation else UNKNOWN
                if name == "as_subclass" and call.args[1:]:
                    classes = (a for a in self.value(call.args[1]) if isinstance(a, Function))
                    yield from NOTHING.union(*map(self._instance, classes))
            elif atom is Is.CONTAINER or atom is Is.TEXT:
                yield from self._container_result(call, owner)
            elif atom is Is.PACKED and name in torch_ops.SAME_OR_COPY:
                yield atom
            elif atom is Is.RECORD:
                yield Is.RECORD if name.startswith("parse_") else Is.UNKNOWN
            elif isinstance(atom, Instance) and self._classes.defines(atom.cls, name):
                yield from self._own_result(call, atom.cls)
            elif isinstance(atom, (Instance, Layer)) or atom is Is.MODULE or atom is Is.UNKNOWN:
                yield from self._module_result(call, owner, atom)
                if atom is Is.UNKNOWN:
                    yield from self._guessed_result(call, owner)

    def _own_result(self, call: Op, cls: Function) -> Iterator[Atom]:
        """What the class's own method gives, though only callers may show the class."""
        if Is.UNKNOWN in self.value(call.args[0]):
            yield Is.UNKNOWN
        if self._local is not self:
            for method in self._classes.methods(cls, call.method):
                yield from self._solver.ask(method)
        if call.method == "parameters" and not cls.module.has("torch"):
            yield from holding([Is.RECORD] * cls.module.has("self.data"))  # Another framework's.

    def _module_result(self, call: Op, owner: Value, atom: Atom) -> Iterator[Atom]:
        name = call.method
        if name in torch_ops.GIVES_SAME_MODULE:
            yield from {atom, *(owner & TRAITS), *(a for a in owner if isinstance(a, Inside))}
            yield from library.traits_of_call(name, call.keywords, self.value)
            if name == "to" and any(
                names.suggests_dtype(names.name_of(op)) for op in call.args[1:]
            ):
                yield Is.FOREIGN
            return
        if name in _GETTERS:
            yield from (_GETTERS[name], *self._module_traits(owner))
            return
        held = _LISTS.get(name.removeprefix("named_"))
        if held is None:
            if atom is not Is.UNKNOWN:
                yield Is.UNKNOWN
            return
        items = {held, *self._module_traits(owner)}
        if atom is Is.UNKNOWN and held is Is.PARAMETER and self._local is not self:
            items |= self._foreign_parameters
        if held is not Is.PARAMETER and held is not Is.MODULE:
            items |= {Is.BUFFER, Is.INTEGER}  # Batch norms count their batches.
        is_named = name.startswith("named_")
        yield from holding(holding({Is.TEXT}, "0") | holding(items, "1") if is_named else items)

    @cached_property
    def _foreign_parameters(self) -> set[Atom]:
        """The records that the project's models of another framework list as their parameters."""
        classes, local = self._classes, self._local
        methods = classes.methods_named("parameters")
        listed = leaves(NOTHING.union(*map(local._solver.ask, methods)))
        records = (Instance(cls) for cls in classes_in(listed) if self._records.has_data(cls))
        return {*records, *listed & {Is.RECORD}}

    def _guessed_result(self, call: Op, owner: Value) -> Iterator[Atom]:
        """On an unknown object, a method that only tensors have is taken to be theirs."""
        name, operation = call.method, self._operations.as_method(call)
        if name in library.CONTAINER_METHODS:
            yield from self._container_result(call, owner)
        elif operation and (name in _TENSORS_ONLY or name.endswith("_")):
            for cls in self._records.defining(name):
                own = NOTHING.union(*map(self._solver.ask, self._classes.methods(cls, name)))
                yield from own | self._instance(cls) if Is.UNKNOWN in own or not own else own
            yield from library.operation_result(operation, self.value)
            if name == "long" and self._features.has(Feature.PACKING):
                yield Is.UNKNOWN  # A packed sequence has the casts too.
        elif name in ("rsample", "log_prob"):  # Of a distribution.
            yield Is.TENSOR
        elif name in torch_ops.METADATA:
            yield Is.NUMBER
        elif name.removeprefix("named_") not in _LISTS:
            yield Is.UNKNOWN

    def _container_result(self, call: Op, container: Value) -> Iterable[Atom]:
        name = call.method
        if name == "items":
            return holding(holding({Is.UNKNOWN}, "0") | holding(item(container), "1"))
        if name in ("values", "copy"):
            return holding(item(container))
        if name in library.CONTAINER_METHODS and name != "keys":
            return item(container).union(*map(self.value, call.args[2:]))
        return UNKNOWN


_INTERCEPTING = torch_ops.words(
    "__torch_function__ __torch_dispatch__ __setitem__ __iadd__ __isub__ __imul__ __itruediv__ "
    "data detach"
)
_LISTING = library.COLLECTING | library.PASSING | {"torch.nn.ModuleList", "torch.nn.ModuleDict"}
_MAPPING = torch_ops.words("map imap starmap imap_unordered")  # The methods of pools.
_SHARDING = torch_ops.words("fully_shard parallelize_module distribute_module")
_LISTS: dict[str, Atom] = {
    "parameters": Is.PARAMETER,
    "buffers": Is.BUFFER,
    "state_dict": Is.TENSOR,
    "modules": Is.MODULE,
    "children": Is.MODULE,
}
_GETTERS: dict[str, Atom] = {"get_parameter": Is.PARAMETER, "get_buffer": Is.BUFFER}
# Arrays, modules and strings have none of these.
_TENSORS_ONLY = torch_ops.NEW | torch_ops.words(
    "detach clone contiguous unsqueeze permute narrow view_as expand expand_as type_as masked_fill "
    "index_select softmax log_softmax sigmoid topk chunk unbind mm bmm matmul clamp long pow norm "
    "eq ne gt lt exp sqrt numpy t to_sparse to_sparse_coo to_sparse_csr"
)


def _handed_back(result: Op, only: bool = False) -> list[Op]:
    """The parameters that a result may be. With `only`, none unless it can be nothing else."""
    found = definitions(result)
    if not only:
        moved = (op.receiver for op in found if op.method in torch_ops.GIVES_SAME_MODULE)
        found = found + [each for op in moved for each in definitions(op)]
    given = [op for op in found if op.kind is Kind.PARAMETER and op is not op.function.this]
    return given if not only or (given == found and result.kind is Kind.PARAMETER) else []


def _name_in(node: ast.AST | None) -> str:
    if isinstance(node, ast.Constant):
        return "..." if node.value is ... else str(node.value).rpartition(".")[2]
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _strings(op: Op) -> list[str]:
    """The constants that a loop over a display runs through."""
    is_loop = op.kind is Kind.ELEMENT and op.args[0].kind is Kind.COLLECT
    return [each.name for each in op.args[0].args] if is_loop else []


def _listed_with(name: Op) -> Op | None:
    """For the name in `for name, p in m.named_parameters()`, the p."""
    if name.kind is not Kind.UNPACK or name.name != "0" or name.args[0].kind is not Kind.ELEMENT:
        return None
    pair = name.args[0]
    is_listed = identity(pair.args[0]).method in ("named_parameters", "named_buffers")
    return next((each for each in pair.users if is_listed and each.name == "1"), None)


def _by_class_name(dotted: str) -> Atom:
    name = dotted.rpartition(".")[2]
    if atom := library.annotated(name):
        return atom
    return Layer(name) if dotted.startswith("torch.nn.") else Is.UNKNOWN


def _is_class_method(function: Function) -> bool:
    return function.has_decorator("classmethod")


def _tensor_attribute(name: str) -> Value:
    if name in torch_ops.VIEW_ATTRIBUTES:
        return TENSOR
    return NUMBER if name in ("shape", "ndim") else _conventional(name)


def _conventional(name: str) -> Value:
    """What an attribute holds by torch's own naming, where no definition is in sight."""
    if name in torch_ops.PARAMETER_NAMES or name.startswith(torch_ops.PARAMETER_PREFIXES):
        return frozenset({Is.PARAMETER})
    if name in torch_ops.BUFFER_NAMES:
        return frozenset({Is.BUFFER})
    if name in ("saved_tensors", "saved_variables"):
        return frozenset(holding(TENSOR))
    if name in ("grad", "_grad"):
        return frozenset({Is.GRADIENT})
    return NUMBER if name == "shape" else UNKNOWN
