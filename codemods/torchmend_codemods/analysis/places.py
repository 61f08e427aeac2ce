"""Which tensors an expression may be an alias of.

A *place* names an object by a root and a path of attributes. The root is a parameter, or the call
that made the object. A container is one with its items, and a view is one with its base.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Call, outermost
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.symbols import position
from torchmend_codemods.analysis.values import (
    TENSORS,
    Instance,
    Is,
    classes_in,
    is_only,
    leaves,
)

GRAD = "grad"
_HEIGHT = 3  # A longer path ends in ANY, which gives the lattice a finite height.
_INSIDE = torch_ops.PARAMETER_LISTS | torch_ops.BUFFER_LISTS | {"state_dict", "get_parameter"}
_HANDING_ON = (
    library.COLLECTING | library.JOINING | {"copy.copy", "typing.cast", "functools.partial"}
)
_HELD = torch_ops.PARAMETER_NAMES | {ANY, "param_groups", "optimizer"}
_OF_HOLDERS = _INSIDE | torch_ops.PARAMETER_NAMES | {"data", "step", "param_groups"}
_KEEPING_TENSORS = ("Loss", "Embedding.from_pretrained", "EmbeddingBag.from_pretrained")
_PLAIN = frozenset({Is.NUMBER, Is.TEXT})
_UNITING = frozenset((Kind.PHI, Kind.COLLECT))
_SPECIAL = {Kind.ITEM: "__getitem__", Kind.ELEMENT: "__iter__"}
_FIRST = frozenset((Kind.NARROW, Kind.ITEM, Kind.ELEMENT, Kind.UNPACK))


@cache
def _extended(path: tuple[str, ...], steps: tuple[str, ...]) -> tuple[str, ...]:
    for step in steps:
        if step == GRAD:
            path += (GRAD,) * (path[-1:] != (GRAD,))
        elif path[-1:] not in ((ANY,), (GRAD,)):
            path += (step if len(path) < _HEIGHT and step not in path else ANY,)
    return path


class Place(NamedTuple):
    root: Op
    path: tuple[str, ...] = ()  # ANY stands for one or more attributes, other than `grad`.

    def plus(self, *steps: str) -> Place:
        return Place(self.root, _extended(self.path, steps)) if steps else self

    @property
    def is_gradient(self) -> bool:
        return self.path[-1:] == (GRAD,)

    @property
    def coarse(self) -> Place:
        """All that lies behind the first attribute. Callers need no more, and there are fewer."""
        return (
            self
            if self.is_gradient or len(self.path) < 2
            else Place(self.root, (self.path[0], ANY))
        )

    @property
    def whole(self) -> Place:
        """All that lies behind the root."""
        return self if self.is_gradient or not self.path else Place(self.root, (ANY,))

    def overlaps(self, other: Place) -> bool:
        if self.root is not other.root or self.is_gradient != other.is_gradient:
            return False
        for mine, theirs in zip(self.path, other.path, strict=False):
            if mine == ANY or theirs == ANY:
                return True
            if mine != theirs:
                return False
        return len(self.path) == len(other.path)

    def outlives(self, function: Function) -> bool:
        """Whether it belongs to a parameter of the function, or to an outer variable."""
        home = self.root.function
        if home is function:
            return self.root.kind is Kind.PARAMETER
        scope = function.outer
        while scope and scope is not home:
            scope = scope.outer
        return scope is not None or home.outer is None


def overlap(first: Iterable[Place], second: Iterable[Place]) -> bool:
    by_root: dict[Op, list[Place]] = {}
    for place in second:
        by_root.setdefault(place.root, []).append(place)
    return any(place.overlaps(other) for place in first for other in by_root.get(place.root, ()))


def in_order(places: Iterable[Place]) -> list[Place]:
    return sorted(places, key=lambda place: (position(place.root), place.path))


def _seen_from(place: Place, function: Function) -> Place:
    """A method that was bound in one method, and is called in another, has the same `self`."""
    home = place.root.function
    is_same = place.root is home.this and home.owner is function.owner and function.this
    return Place(function.this, place.path) if is_same and function.this else place


def _is_options(op: Op) -> bool:
    """Whether it is named like options, and not used like a module or an optimizer."""
    return names.suggests_options(names.name_of(op)) and not any(
        user.name in _OF_HOLDERS or (user.kind is Kind.CALL and user.args[0] is used)
        for user, used in uses(op)
    )


class Places:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._named: Solver[Op, Place] = Solver(self._name)
        self._aliases: Solver[Place, Place] = Solver(self._alias)
        self._origins: Solver[Place, Place] = Solver(self._origin)
        self._kept_names: Solver[Op, str] = Solver(self._find_kept_names)
        self._meetings: Solver[tuple[Place, Place], bool] = Solver(self._meet)
        # The places that the expression spells.
        self.named = self._named.ask
        # With those, the other names that the function has for the same thing.
        self.aliases = self._aliases.ask
        # With those, what any caller passes for it.
        self.origins = self._origins.ask

    def of(self, op: Op, *steps: str) -> set[Place]:
        return {alias for place in self.named(op) for alias in self.aliases(place.plus(*steps))}

    def outside(self, place: Place, function: Function) -> list[Place]:
        """The names of a place by which callers of the function know it."""
        new = function.this if function.name in CONSTRUCTORS else None
        found = (
            each for each in self.aliases(place) if each.root is not new and not each.is_gradient
        )
        # What a closure or a global variable keeps has that name anywhere.
        is_kept = place.root.function is not function and place.root.kind is Kind.CALL
        return [
            each
            for each in found
            if (is_kept and each == place) or (each.outlives(function) and each.root.function.outer)
        ]

    def at_caller(self, place: Place, call: Call) -> set[Place]:
        """What a place of the function that is called means where `call` is."""
        if place.root.function is not call.function:
            return {place}
        if place.root.kind is not Kind.PARAMETER:
            return set()
        argument = call.argument(place.root)
        if not argument and call.given is not None and place.root.name != ANY:
            argument = call.op.keywords.get("**")
            if not argument:
                return set()
        if argument:
            given = {_seen_from(each, call.op.function) for each in self.named(argument)}
            if call.op.method == "apply" and argument is call.op.receiver and place.path:
                given |= {each.plus(ANY) for each in given}  # It visits the submodules too.
            return {each.plus(*place.path) for each in given}
        # Some argument of the call, or something inside one.
        is_tensor = self._program.may_be_tensor
        passed = (op for op in call.op.inputs[1:] if self.has_parameters(op) or is_tensor(op))
        given = {each for op in passed if not _is_options(op) for each in self.named(op)}
        inner = {each.plus(ANY, *place.path) for each in given if place.path}
        return inner | {each.plus(*place.path) for each in given}

    def _name(self, op: Op) -> Iterable[Place]:
        kind, named = op.kind, self.named
        if kind in _UNITING:
            return frozenset().union(*map(named, op.inputs))
        if kind in _FIRST:
            return self._items(op.args[0], _SPECIAL.get(kind, ""))
        if op.args[1:] and self._program.symbols.callee(op) == "next":
            return self._items(op.args[1], "__next__").union(*map(named, op.args[2:]))
        if kind is Kind.STORE_ITEM:
            copies = not self._program.local_value(op.args[0]).isdisjoint(TENSORS)
            return named(op.args[0]) if copies else named(op.args[0]) | named(op.args[1])
        if kind is Kind.FREE or kind is Kind.IMPORT or kind is Kind.ATTRIBUTE:
            symbols = self._program.symbols.resolve(op)
            found = {p for s in symbols if isinstance(s, Op) and s is not op for p in named(s)}
            if op in symbols and kind is Kind.ATTRIBUTE:
                found |= set() if _is_options(op) else self._attribute(op.args[0], op.name)
            return found
        if kind is Kind.CONSTANT or kind is Kind.OPAQUE or kind is Kind.DEFINE:
            return ()
        return self._made(op)

    def _items(self, container: Op, special: str) -> frozenset[Place]:
        """A container is one with its items, but a method of the project may give any field."""
        classes, whole = self._program.classes, self.named(container)
        is_given = special == "__iter__" and container.kind is Kind.PARAMETER
        value = self._program.known if is_given else self._program.local_value
        owners = value(container) if special else ()
        own = classes_in(owners)
        spelled = (special, "__getitem__") if special == "__iter__" else (special,)
        plain = (cls for cls in own if not classes.is_module(cls))
        runs_code = any(classes.member(cls, name) for cls in plain for name in spelled)
        return whole | {each.plus(ANY) for each in whole} if runs_code else whole

    def _attribute(self, owner: Op, name: str) -> set[Place]:
        found = set(self.named(owner))
        if name in torch_ops.VIEW_ATTRIBUTES and self._program.may_be_tensor(owner):
            return found
        if name in ("values", "indices") and self._program.operation(identity(owner)):
            return found
        if name in ("_modules", "_parameters", "_buffers", "__dict__"):
            name = ANY
        inner = {place.plus(GRAD if name == "_grad" else name) for place in found}
        return inner | found if name == "module" else inner  # A wrapper is one with its module.

    def _made(self, op: Op) -> Iterator[Place]:
        operation, method = self._program.operation(op), op.method
        is_own = True
        is_called = op.kind is Kind.CALL and op.args[1:] and not operation
        if is_called and library.may_alias_input(self._program.local_value(op.args[0])):
            yield from self.named(op.args[1])
        if op.kind is Kind.OPERATOR and op.node is op.statement and self._program.callees(op):
            yield from self.named(op.args[0])
        elif op.kind is Kind.OPERATOR and self._joins_containers(op):
            yield from (place for part in op.args for place in self.named(part))
        elif operation:
            sources = () if operation.name == "numpy" else operation.aliased
            yield from (place for source in sources for place in self.named(source))
            is_own = not sources or operation.name in torch_ops.WRAPPERS
        elif method and not self._program.symbols.callee(op):
            receiver = self.named(op.receiver)
            if method in _INSIDE or method in torch_ops.MODULE_LISTS or method == "get_submodule":
                yield from (place.plus(ANY) for place in receiver)
                is_own = False
            if method in torch_ops.GIVES_SAME_MODULE or method in library.CONTAINER_METHODS:
                yield from receiver
                is_own = bool(self._program.callees(op))  # The project's own `get` may give a part.
            yield from receiver if method.endswith("modules") else ()
        elif self._program.symbols.callee(op) in _HANDING_ON:
            yield from (place for given in op.inputs[1:] for place in self.named(given))
            is_own = False
        elif self._program.symbols.callee(op) == "super" and op.function.this:
            yield Place(op.function.this)
            is_own = False
        if is_own:
            yield Place(op)

    def _joins_containers(self, operator: Op) -> bool:
        is_joining = operator.name.startswith(("add", "bitwise_or"))
        return is_joining and Is.CONTAINER in self._program.local_value(operator)

    def _alias(self, place: Place) -> Iterator[Place]:
        yield place
        for other in self._other_names(place):
            yield from self.aliases(other)

    def _other_names(self, place: Place) -> Iterator[Place]:
        root, path = place
        for user in root.users if root.kind is Kind.CALL else ():
            if user.kind is Kind.STORE_ATTRIBUTE and user.args[1] is root and user.name != "data":
                yield from (each.plus(user.name, *path) for each in self.named(user.args[0]))
        if path and path[0] != GRAD:
            yield from self._stored(place)
            yield from self._stored_by_callees(place)
        if root.kind is Kind.CALL and not self._program.operation(root):
            yield from self._returned(place)

    def _stored(self, place: Place) -> Iterator[Place]:
        """What was put into the attributes on the path, by this function or by a method."""
        root, path = place
        for depth, name in enumerate(path):
            owner = Place(root, path[:depth])
            for access, value in self._puts(root.function, name):
                if owner in self.named(access.args[0]):
                    yield from (each.plus(*path[depth + 1 :]) for each in self.named(value))
        for atom in self._program.local_value(root) if path[0] != ANY else ():
            if isinstance(atom, Instance):
                for value in self._field_values(atom.cls, path[0]):
                    for stored in self.named(value):
                        for alias in self.aliases(stored.plus(*path[1:])):
                            yield from self._on_object(alias, root, value.function)

    @memo
    def _puts(self, function: Function, name: str) -> list[tuple[Op, Op]]:
        """What it stores in an attribute, or adds to the container in another object's."""
        named = function.body.named.get(name, ())
        found = [(op, op.stored) for op in named if op.kind is Kind.STORE_ATTRIBUTE]
        for op in named:
            if op.kind is Kind.ATTRIBUTE and op.args[0] is not function.this:
                added = (user for user in op.users if user.kind is Kind.STORE_ITEM)
                found += [
                    (op, each.stored)
                    for each in added
                    if len(each.args) == 2 and each.args[0] is op
                ]
        return found

    def _stored_by_callees(self, place: Place) -> Iterator[Place]:
        """The arguments that a call puts there, as `box.keep(x)` may."""
        for call, parameter in self._receiving(place.root):
            kept = self._kept_names.ask(parameter)
            if not kept or (place.path[0] != ANY and kept.isdisjoint((*place.path, ANY))):
                continue
            for alias in self.aliases(Place(parameter, place.path)):
                if alias.root.function is call.function and alias.root is not parameter:
                    yield from self.at_caller(alias, call)

    def _find_kept_names(self, parameter: Op) -> Iterator[str]:
        """The attributes into which its function, or one that gets it next, puts an argument."""
        for op in parameter.function.body.ops:
            if op.kind is Kind.STORE_ATTRIBUTE or op.kind is Kind.STORE_ITEM:
                roots = (place.root for place in self.named(op.stored))
                if any(root.kind is Kind.PARAMETER and root is not parameter for root in roots):
                    yield op.name if op.kind is Kind.STORE_ATTRIBUTE else outermost(op.args[0]).name
        for _, inner in self._receiving(parameter):
            yield from self._kept_names.ask(inner)

    @memo
    def _receiving(self, root: Op) -> list[tuple[Call, Op]]:
        """The calls that get an object along with something else, and its parameter in each."""
        return [
            (call, parameter)
            for use, used in uses(root)
            for op in (use, *use.calls())
            for call in (self._program.known_callees(op) if op.inputs[1:] else ())
            for parameter in call.parameters(used)
        ]

    @memo
    def _field_values(self, cls: Function, name: str) -> list[Op]:
        """What an attribute was given that has a name of its own: not a number, say."""
        classes, value, found = self._program.classes, self._program.local_value, []
        for method in classes.methods(cls, name):
            if method.has_decorator("property", "cached_property"):
                found += method.results
        for store in classes.fillings(cls, name):
            is_copy = store.kind is Kind.STORE_ITEM and is_only(value(store.args[0]), TENSORS)
            found += [] if is_copy else [store.args[1]]
        return [op for op in found if self.named(op) and not is_only(value(op), _PLAIN)]

    def _on_object(self, place: Place, this: Op, method: Function) -> Iterable[Place]:
        """A place of a method, for the object `this`."""
        root = place.root
        if root is method.this:
            return [Place(this).plus(*place.path)]
        if root.function is method and root.kind is Kind.CALL:
            # What the method made has no other name, unless it may have given it to two fields.
            is_shared = sum(user.kind is not Kind.ATTRIBUTE for user in root.users) > 1
            return [Place(this).plus(f"<{root.index}>", *place.path)] * is_shared
        for call in self._program.callees(this):
            if call.function is method:
                return self.at_caller(place, call)
        return [place] if place.root.kind is Kind.PARAMETER or place.outlives(method) else []

    def _returned(self, place: Place) -> Iterator[Place]:
        call, path = place
        is_built = False
        is_plain = is_only(self._program.local_value(call), _PLAIN)
        for callee in () if is_plain else self._program.near_callees(call):
            is_built = is_built or callee.this is call
            for returned in callee.function.results:
                for result in self.named(returned):
                    for alias in {each.coarse for each in self.aliases(result.plus(*path).coarse)}:
                        is_known = alias.outlives(callee.function)
                        yield from self.at_caller(alias, callee) if is_known else ()
        if "deepcopy" in call.args[0].name and not call.inputs[2:]:  # A memo may share parts.
            return
        if path in ((), (GRAD,)) and not any(user.kind is Kind.ELEMENT for user, _ in uses(call)):
            return
        path = (ANY,) if path in ((), (GRAD,)) else path
        if self._program.callees(call) and not (is_built and self._is_inherited(call, path[0])):
            return
        if path[0] not in _HELD and not names.suggests_model(path[0]):
            if not self._program.symbols.callee(call).startswith("torch."):
                return
        # An object that something unseen made may hold whatever that was given.
        is_layer = any(not isinstance(a, Is) for a in self._program.local_value(call.args[0]))
        given = [*call.inputs[1:], *([call.receiver] if call.method and not is_layer else [])]
        adding = (use for use, _ in uses(call) if use.name == "add_param_group")
        given += [group for use in adding for each in use.calls() for group in each.inputs[1:]]
        if self._program.symbols.callee(call).endswith(_KEEPING_TENSORS):
            yield from (each for op in given for each in self.named(op))
        for held in (each for op in filter(self.has_parameters, given) for each in self.named(op)):
            yield held.plus(ANY, GRAD) if place.is_gradient else held.plus(ANY)
            yield from [held] * (path[0] == "param_groups" or path == (ANY,))

    def has_parameters(self, op: Op) -> bool:
        """Whether it is a module, an optimizer or a list of parameters, by type or by name."""
        for atom in leaves(self._program.local_value(op)):
            if atom is Is.PARAMETER or self._program.is_module(atom):
                return True
            if atom is Is.TENSOR and op.kind is Kind.COLLECT:
                return True
        name = names.name_of(op)
        is_result = op.kind is Kind.CALL and op not in op.function.body.variables
        is_model = names.suggests_model(name) and not is_result and not names.suggests_tensor(name)
        return is_model or name.endswith(("params", "parameters", "optimizer"))

    def _is_inherited(self, call: Op, name: str) -> bool:
        classes = classes_in(self._program.local_value(call))
        return name == ANY or not all(self._program.classes.stores(cls, name) for cls in classes)

    def may_meet(self, first: Place, second: Place) -> bool:
        """Whether some caller passes one object for what the two places of parameters name."""
        return bool(self._meetings.ask((first, second))) or self._are_filled_alike(first, second)

    def _are_filled_alike(self, first: Place, second: Place) -> bool:
        """Whether a method's caller has put one object into two fields of its `self`."""
        method = first.root.function
        if not first.root is second.root is method.this:
            return False
        for call in self._program.graph.callers(method, False).calls:
            own = {each.root for each in self.at_caller(Place(first.root), call)}
            one, other = (
                [
                    a
                    for p in self.at_caller(place, call)
                    for a in self.aliases(p)
                    if a.root not in own
                ]
                for place in (first, second)
            )
            if overlap(one, other):
                return True
        return False

    def _meet(self, pair: tuple[Place, Place]) -> Iterable[bool]:
        first, second = map(self.aliases, pair)
        if overlap(first, second):
            return (True,)
        saved = [place for place in first if place.root.kind is Kind.PARAMETER]
        for one, other in product(saved, second):
            home, is_given = one.root.function, other.root.kind is Kind.PARAMETER
            is_sibling = is_given and other.root.function is home and other.root is not one.root
            is_kept = other == pair[1] and not is_given and other.root.function is not home
            for call in (
                self._program.graph.callers(home, False).calls if is_sibling or is_kept else ()
            ):
                pairs = product(self.at_caller(one, call), self.at_caller(other, call))
                if any(map(self._meetings.ask, pairs)):
                    return (True,)
        return ()

    def _origin(self, place: Place) -> Iterator[Place]:
        for alias in self.aliases(place):
            yield alias
            if alias.root.kind is Kind.PARAMETER:
                for call in self._program.graph.callers(alias.root.function).calls:
                    for outer in self.at_caller(alias, call):
                        yield from self.origins(outer)
