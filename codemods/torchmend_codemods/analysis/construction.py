"""Tensors and modules that were just built, so that nothing else can know them yet."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import CONSTRUCTORS, is_spread
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import (
    ANY,
    Function,
    Key,
    Kind,
    Op,
    after,
    before,
    definitions,
    dominates,
    identity,
    is_sliced,
    key,
    members,
    uses,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import (
    NOTHING,
    TRAITS,
    Inside,
    Instance,
    Is,
    Layer,
    Value,
    classes_in,
    is_open,
    kinds,
)

_HARMLESS = torch_ops.METADATA | torch_ops.words("data requires_grad")
# These methods give their receiver, so they are harmless only where the result is dropped.
_SWITCHING = torch_ops.words("eval train")
_FILLING = torch_ops.words("normal_ uniform_ zero_ fill_ copy_ mul_")
# What leads to all of a module's tensors, even where it is not called.
_REACHING = torch_ops.MODULE_METHODS | {ANY, "_parameters", "_buffers", "_modules", "__dict__"}
_PARTS = (Kind.ATTRIBUTE, Kind.ITEM, Kind.ELEMENT)
_BUILDING = ("__init__", "reset_parameters", "reset_running_stats", "add_module")
_STORING = ("__setattr__", "__setitem__", "add_module", "register_module")
# What assigning a parameter or a buffer runs.
_REGISTERING = ("__setattr__", "register_parameter", "register_buffer")
_FROZEN = "FrozenBatchNorm2d"  # Of torchvision. Its weight and bias are buffers.
_KNOWN_LAYERS = torch_ops.PLAIN_LAYERS | {_FROZEN}
_CONVERTING = torch_ops.GIVES_SAME_MODULE - {"apply", "requires_grad_", "share_memory"}
_INSPECTING = torch_ops.words("isinstance hasattr len print type super")


class Slot(NamedTuple):
    """How a module keeps a plain parameter or buffer."""

    is_buffer: bool
    requires_grad: bool


class Construction:
    def __init__(self, program: Program, gradients: Gradients) -> None:
        self._program, self._gradients = program, gradients

    def is_unshared(self, target: Op, at: Op) -> bool:
        """Whether this function made the tensor or its module, and has shown it to nobody."""
        if self._program.features.has(Feature.WATCHED_BUILDING, Feature.FUNCTION_MODES):
            return False
        chain = list(self._owners(target))
        for depth, owner in enumerate(chain):
            for made, start in self._makers(owner, at):
                if not self._is_new(made) or not self._is_untouched(chain, start, at):
                    return False
                if not all(self._keeps_to_itself(inner) for inner in chain[:depth]):
                    return False
            if self._makers(owner, at):
                return True
        return False

    def _owners(self, op: Op) -> Iterator[Op]:
        """The tensor, its module, and the modules around that."""
        yield (op := identity(op))
        while op.kind in _PARTS:
            yield (op := identity(op.args[0]))

    def _makers(self, op: Op, at: Op) -> list[tuple[Op, Op]]:
        """The calls that gave this object, each with the operation from which it has its name."""
        if op.kind in (Kind.CALL, Kind.PHI):
            return [(each, each) for each in definitions(op)]
        stores = [
            each for each in self._stores(at.function).get(key(op), ()) if each.index < at.index
        ]
        if not stores or not dominates(stores[-1], at):
            return []
        store = stores[-1]
        is_private = self._has_one_use(store.args[1]) and not self._intercepts(store.args[0])
        return [(store.args[1] if is_private else store, store)]

    def _has_one_use(self, op: Op) -> bool:
        """Whether one operation gets it, under any of its definitions, other than to fill it."""
        made = (op, *definitions(op))
        pairs = (pair for each in made for pair in uses(each))
        users = {u for u, used in pairs if u.kind is not Kind.STORE_ITEM or u.args[0] is not used}
        return len(users) == 1 and not any(any(self._program.symbols.loads(e)) for e in made)

    def _intercepts(self, owner: Op) -> bool:
        """Whether storing a layer on the object runs code of the project."""
        classes = classes_in(self._program.local_value(owner))
        return any(
            self._program.classes.member(cls, name) or self._is_redefined(cls, name)
            for cls in classes
            for name in _STORING
        )

    @memo
    def _is_redefined(self, cls: Function, name: str) -> bool:
        """Whether a subclass, or a mixin of one, may run code under that name."""
        classes = self._program.classes
        heirs = (*classes.subclasses(cls), *classes.with_computed_base)
        others = {base for each in heirs for base in classes.lineage(each)}
        bodies = (each.body for each in others.difference(classes.lineage(cls)))
        return any(op.literal is ... for body in bodies for op in body.bindings.get(name, ()))

    @memo
    def _stores(self, function: Function) -> dict[Key, list[Op]]:
        found: dict[Key, list[Op]] = {}
        for op in function.body.ops:
            if op.kind is Kind.STORE_ATTRIBUTE:
                found.setdefault((*key(op.args[0]), op.name), []).append(op)
            elif op.kind is Kind.STORE_ITEM and op.args[2:]:
                step = (op.name,) if op.name != ANY else key(op.args[2])
                found.setdefault((*key(op.args[0]), step), []).append(op)
        return found

    def _is_new(self, made: Op, seen: frozenset[Function] = frozenset()) -> bool:
        program = self._program
        if made.kind is not Kind.CALL:
            is_computed = made.kind is Kind.OPERATOR and not made.name.endswith("_")
            return is_computed and Is.CONTAINER not in program.local_value(made)
        if made.method in _CONVERTING:
            is_own = self._has_one_use(made.receiver) and not self._is_overridden(made.args[0])
            return is_own and self._is_new(made.receiver, seen)
        if operation := program.operation(made):
            return not operation.aliases or operation.name in torch_ops.WRAPPERS
        layer = program.symbols.callee(made).rpartition(".")[2]
        if layer in _KNOWN_LAYERS:
            if self._is_patched(layer):
                return False
            return layer != "Embedding" or not _may_bring_weight(made)
        value = program.local_value(made.args[0])
        classes = [atom for atom in value if isinstance(atom, Function) and atom.is_class]
        if classes:
            is_inherited = made.args[0] is made.function.this  # As `cls(...)` is.
            if is_inherited and any(map(program.classes.subclasses, classes)):
                return False
            return len(classes) == len(value) and all(map(self._is_undecorated, classes))
        callees = program.all_callees(made)
        return bool(callees) and all(self._returns_new(call.function, seen) for call in callees)

    def _is_overridden(self, method: Op) -> bool:
        """Whether a switch or a conversion may run code of the project, in any submodule."""
        program, classes = self._program, self._program.classes
        owner = kinds(program.local_value(method.args[0]))
        if all(isinstance(atom, Layer) and atom.name in _KNOWN_LAYERS for atom in owner):
            return False
        spelled = (method.name, "train" if method.name in _SWITCHING else "_apply")
        owners = (each.owner for name in spelled for each in classes.methods_named(name))
        return any(cls and classes.is_module(cls) for cls in owners)

    @memo
    def _is_patched(self, layer: str) -> bool:
        """Whether the project replaces one of torch's layers, or how it is built."""
        members = "|".join((*_BUILDING, *_REGISTERING, "__new__"))
        named = rf"[\w.]*\b{layer}"
        patch = wrapped(
            rf"\n\s*{named}(?:\.(?:{members})|(?<=\.{layer})) *= "
            rf"""|(?:setattr|patch|patch\.object)\(["']?{named}\b"""
        )
        likely = re.compile(rf"""{layer}(?:(?:\.\w+)?(?: *= |["'])|,)""")
        return any(
            patch.search(file.text, max(match.start() - 120, 0), match.end())
            for file in self._program.project.mentioning(layer)
            for match in likely.finditer(file.text)
        )

    def _is_undecorated(self, function: Function) -> bool:
        """Whether its decorators, if any, hand it back as it is."""
        for decorator in function.decorators:
            found = self._program.symbols.functions(decorator)
            results = [result for each in found for result in each.results]
            is_same = results and all(op.kind is Kind.PARAMETER for op in results)
            stores = (
                op for each in found for op in each.body.ops if op.kind is Kind.STORE_ATTRIBUTE
            )
            is_same = is_same and not any(
                op.name in (ANY, *_BUILDING, *_REGISTERING) for op in stores
            )
            if not is_same and decorator.name not in ("staticmethod", "classmethod"):
                return False
        return True

    def _returns_new(self, function: Function, seen: frozenset[Function]) -> bool:
        exits = function.body.exits
        return (
            function not in seen
            and self._is_undecorated(function)
            and bool(exits)
            and all(
                self._is_new(made, seen | {function}) and self._is_untouched([made], made, leaving)
                for leaving in exits
                for made in definitions(leaving.args[0])
            )
        )

    def _is_untouched(self, chain: list[Op], start: Op, at: Op) -> bool:
        """Whether nothing between the two gets the tensor, or an object that holds it.

        `chain` has the tensor and its owners. Each is followed under every name that it may have.
        """
        between = after(start) & before([at], start.bit)
        root, function = chain[-1], at.function
        found = definitions(root)
        if root.kind is Kind.FREE:
            found = [op for op in function.body.named[root.name] if op.kind is Kind.FREE]
        loads = (load for op in found for load in self._program.symbols.loads(op))
        is_visible = root.kind is Kind.FREE or any(loads) or self._has_other_names(start)
        if is_visible and any(map(self._program.may_run_project, members(function, between))):
            return False
        if root is function.this:
            found += _super_calls(function)
        for inner in (*reversed(chain[:-1]), None):
            pairs = [pair for op in found for pair in uses(op)]
            if not all(self._is_harmless(*pair, inner) for pair in pairs if pair[0].bit & between):
                return False
            if inner:
                found = [op for op, _ in pairs if op.kind in _PARTS and _may_be_same(op, inner)]
        return not any(_is_named(op) for op in found if op.bit & between and op is not chain[0])

    def _has_other_names(self, start: Op) -> bool:
        """Whether it stores a layer on an object that something else may hold already."""
        if start.kind not in (Kind.STORE_ATTRIBUTE, Kind.STORE_ITEM):
            return False
        owner, earlier = identity(start.args[0]), before([start])
        is_built = owner is start.function.this and start.function.name in CONSTRUCTORS
        is_own = is_built or self._is_new(owner)
        handed = (
            user
            for user, used in uses(owner)
            if used in user.inputs[1:] or user.kind is Kind.COLLECT
        )
        callee = self._program.symbols.callee
        return not is_own or any(
            op.bit & earlier and callee(op) not in _INSPECTING for op in handed
        )

    def _is_harmless(self, user: Op, used: Op, inner: Op | None = None) -> bool:
        """`used` is the tensor, or else an object that holds it by way of `inner`."""
        kind = user.kind
        if kind is Kind.OPAQUE:
            return user.name != "key"
        if kind is Kind.CALL:
            return self._is_harmless_call(user, used)
        if kind is Kind.ATTRIBUTE:
            return self._is_harmless_attribute(user, inner)
        if self._program.callees(user) or self._is_described(user):
            return False
        if inner is None:
            return kind is Kind.STORE_ATTRIBUTE and user.name == "data"
        if kind in (Kind.STORE_ATTRIBUTE, Kind.STORE_ITEM):
            return user.args[1] is not used and not _may_be_same(user, inner)
        return kind in _PARTS and not is_sliced(user)

    def _is_described(self, store: Op) -> bool:
        """Whether a setter or a descriptor that `callees` does not show may take the store."""
        if store.kind is not Kind.STORE_ATTRIBUTE or store.name == "data":
            return False
        classes, owner = self._program.classes, self._program.local_value(store.args[0])
        members = (op for cls in classes_in(owner) for op in classes.member(cls, store.name))
        if any(op.kind is Kind.CALL for op in members):
            return True
        is_redefined = any(self._is_redefined(cls, store.name) for cls in classes_in(owner))
        return is_redefined or (is_open(owner) and bool(classes.with_property(store.name)))

    def _is_harmless_attribute(self, member: Op, inner: Op | None) -> bool:
        if member.name == "data":
            calls = (user for user in member.users if user.kind is Kind.CALL)
            return all(self._is_harmless_call(call, member) for call in calls)
        if member.name in _SWITCHING:
            is_statement = all(map(_is_dropped, member.users)) and any(member.calls())
            return is_statement and not self._is_overridden(member)
        return member.name in _HARMLESS or bool(inner and self._is_field(member, inner))

    def _is_harmless_call(self, call: Op, used: Op) -> bool:
        program = self._program
        if operation := program.operation(call):
            if operation.letters == torch_ops.INITIALISER:
                return _is_dropped(call)
            return not operation.aliases and "d" not in operation.letters
        parameters = [each for to in program.all_callees(call) for each in to.parameters(used)]
        if parameters and Is.PARAMETER in program.local_value(used):
            return all(map(_is_only_filled, parameters))
        return program.symbols.callee(call) in _INSPECTING

    def _is_field(self, member: Op, inner: Op) -> bool:
        """Whether the attribute gives a part of its object, and runs no code that sees the rest."""
        program, classes = self._program, self._program.classes
        if member.name in _REACHING:
            return False
        if any(member.calls()):
            return all(isinstance(atom, Layer) for atom in program.local_value(member))
        owner = program.local_value(member.args[0])
        known = classes_in(owner)
        if is_open(owner) and member.name != inner.name:
            return not classes.with_property(member.name)
        return not any(
            classes.methods(cls, member.name) or self._is_redefined(cls, member.name)
            for cls in known
        )

    def _keeps_to_itself(self, member: Op) -> bool:
        """Whether its module's constructor made this attribute, and gave it to nothing else."""
        atoms = self._module_of(member)
        classes = classes_in(atoms)
        if member.kind is not Kind.ATTRIBUTE:
            return not classes  # A container of the project may have been handed its items.
        is_known = all(
            isinstance(atom, (Instance, Layer, Inside)) or atom is Is.MODULE for atom in atoms
        )
        return (
            bool(atoms)
            and is_known
            and all(self._is_private(cls, member.name, self._omitted(member)) for cls in classes)
        )

    @memo
    def _is_private(self, cls: Function, name: str, omitted: frozenset[Op]) -> bool:
        program = self._program
        building = self._building(cls)
        if building is None:
            return False
        for access in program.classes.fields(cls, name):
            if access.function not in building or _needs(access, omitted):
                continue
            if access.kind is Kind.STORE_ATTRIBUTE:
                value = access.args[1]
                if self._intercepts(access.args[0]):
                    return False
                if not self._has_one_use(value) or not self._is_made(value):
                    return False
            elif not all(
                self._is_harmless(user, used) or self._only_initialises(user)
                for user, used in uses(access)
            ):
                return False
        return True

    def _module_of(self, member: Op) -> Value:
        """What has the attribute: if the function has just stored that, no earlier one counts."""
        owner = identity(member.args[0])
        made = [op for op, _ in self._makers(owner, member)] or [member.args[0]]
        return kinds(NOTHING.union(*map(self._program.local_value, made)))

    def _omitted(self, member: Op) -> frozenset[Op]:
        """The parameters of the module's constructor that were left at None."""
        made = identity(member.args[0])
        calls = self._program.callees(made) if "**" not in made.keywords else []
        return frozenset(
            call.function.body.parameters[name]
            for call in calls
            for name, default in call.function.defaults.items()
            if default.literal is None and not call.argument(call.function.body.parameters[name])
        )

    def _is_made(self, value: Op) -> bool:
        dotted = self._program.symbols.callee(value)
        if dotted.rpartition(".")[2] in torch_ops.LAYER_CONTAINERS:
            parts = list(value.args[1:])
            for part in parts:
                parts += [each for each in _items(part) if each not in parts]
            items = (each for each in parts if not _items(each) and each.kind is not Kind.COLLECT)
            return all(map(self._has_one_use, parts)) and all(map(self._is_made, items))
        made = (each for each in definitions(value) if each.literal is not None)
        return all(each.kind is Kind.CALL and self._is_new(each) for each in made)

    def _only_initialises(self, user: Op) -> bool:
        """Whether `self.layer.weight` goes no further than an initialiser."""
        if user.kind is not Kind.ATTRIBUTE or user.name not in torch_ops.PARAMETER_NAMES:
            return False
        return all(self._is_harmless(*pair) for pair in uses(user))

    @memo
    def _building(self, cls: Function) -> set[Function] | None:
        """The methods that building an instance runs. None if anything else gets at `self`."""
        program, classes = self._program, self._program.classes
        found = [
            f
            for each in classes.lineage(cls)
            for name in _BUILDING
            for f in classes.methods(each, name)
        ]
        lineage = classes.lineage(cls)
        if any(map(_is_made_otherwise, lineage)) or not all(map(self._is_undecorated, lineage)):
            return None
        is_embedding = "torch.nn.Embedding" in classes.outside_bases(cls)
        for method in found:
            if method.is_wrapped and not self._is_undecorated(method):
                return None
            selves = [method.this, *_super_calls(method)] if method.this else []
            for user, used in (pair for each in selves for pair in uses(each)):
                if user.kind is Kind.ATTRIBUTE:
                    own = [f for e in classes.lineage(cls) for f in classes.methods(e, user.name)]
                    is_base = user.name == "__init__" and is_embedding
                    if is_base and any(map(_may_bring_weight, user.calls())):
                        return None
                    found += [each for each in own if each not in found]
                    is_known = own or user.name in _BUILDING or user.name.startswith("register_")
                    is_reached = any(user.calls()) or user.name in _REACHING
                    if is_reached and not is_known:
                        return None
                elif user.kind is Kind.CALL:
                    if (
                        program.symbols.callee(user) not in _INSPECTING
                        and user.method != "__init__"
                    ) or (is_embedding and _may_bring_weight(user)):
                        return None
                elif user.kind is Kind.STORE_ATTRIBUTE and user.stored is not used:
                    if self._is_described(user):
                        return None
                    found += {call.function for call in program.callees(user)}.difference(found)
                else:
                    return None
        is_plain = all(
            name.startswith(("torch.nn.", "abc.")) for name in classes.outside_bases(cls)
        )
        layers = (name.rpartition(".")[2] for name in classes.outside_bases(cls))
        is_patched = any(map(self._is_patched, _KNOWN_LAYERS.intersection(layers)))
        return set(found) if is_plain and not is_patched else None

    def slot(self, target: Op) -> Slot | None:
        """How every module that this may be keeps the tensor, if they agree."""
        target = identity(target)
        if target.kind is not Kind.ATTRIBUTE or not self._program.local_value(target).isdisjoint(
            TRAITS - {Is.FOREIGN, Is.INTEGER}
        ):
            return None
        stores = self._stores(target.function).get(key(target), ())
        if earlier := [each for each in stores if each.index < target.index]:
            return self._slot_of_store(earlier[-1]) if dominates(earlier[-1], target) else None
        found: set[Slot | None] = set()
        atoms = self._module_of(target)
        for atom in atoms - {Is.MODULE} if len(atoms) > 1 else atoms:
            if isinstance(atom, Instance):
                found |= self._slots_of_class(atom.cls, target.name, self._omitted(target))
            elif not isinstance(atom, Inside):
                found.add(
                    _slot_of_layer(atom.name, target.name) if isinstance(atom, Layer) else None
                )
        return found.pop() if len(found) == 1 else None

    def _slots_of_class(self, cls: Function, name: str, omitted: frozenset[Op]) -> set[Slot | None]:
        classes = self._program.classes
        if any(classes.member(cls, each) for each in (name, *_REGISTERING)):
            return {None}
        stores = [
            op
            for op in classes.stores(cls, name)
            if op.args[1].literal is not None and not _needs(op, omitted)
        ]
        layers = {base.rpartition(".")[2] for base in classes.outside_bases(cls)}
        layers -= {"Module", *torch_ops.LAYER_CONTAINERS}
        found = {self._slot_of_store(store) for store in stores}
        found |= {
            _slot_of_layer(layer, name)
            for layer in layers
            if not stores or _slot_of_layer(layer, name)
        }
        # Where the class has no such attribute, the old statement raised.
        return found

    def _slot_of_store(self, store: Op) -> Slot | None:
        if torch_ops.registers_buffer(store):
            return None if self._gradients.is_tracked(store.stored, True) else Slot(True, False)
        found = set()
        for made in definitions(store.args[1]):
            flag = made.argument(1, "requires_grad") if made.kind is Kind.CALL else None
            is_plain = self._program.symbols.callee(made).endswith(".Parameter")
            is_plain = is_plain and (not flag or isinstance(flag.literal, bool))
            is_plain = is_plain and "**" not in made.keywords and not any(map(is_spread, made.args))
            if made.literal is not None:
                found.add(Slot(False, not flag or flag.literal is True) if is_plain else None)
        return found.pop() if len(found) == 1 else None


def _may_bring_weight(call: Op) -> bool:
    """An embedding can be handed its weight, or be told to freeze it."""
    is_listed = call.args[5:] or any(map(is_spread, call.args))
    return bool(is_listed) or not all(name[0].isalpha() for name in call.keywords)


def _is_made_otherwise(cls: Function) -> bool:
    """Whether a metaclass, a hook of a base or an assigned method may take part in building."""
    bound = (op for name in _BUILDING for op in cls.body.bindings.get(name, ()))
    if any(op.kind is not Kind.DEFINE or op.name not in _BUILDING for op in bound):
        return True
    is_plain = all(ast.unparse(each.value).endswith("ABCMeta") for each in cls.node.keywords)
    return not is_plain or not {"__new__", "__init_subclass__"}.isdisjoint(cls.body.bindings)


def _super_calls(method: Function) -> list[Op]:
    return [call for op in method.body.named.get("super", ()) for call in op.calls()]


def _may_be_same(one: Op, other: Op) -> bool:
    """Whether two parts of an object may be one. A container has names as well as positions."""
    names = (one.name, other.name)
    is_spelled = all(map(str.isdigit, names)) or all(map(str.isidentifier, names))
    return not is_spelled or one.name == other.name


def _is_named(op: Op) -> bool:
    """Whether a variable may keep it."""
    return op in op.function.body.variables or any(user.kind is Kind.PHI for user in op.users)


def _is_dropped(call: Op) -> bool:
    return isinstance(call.statement, ast.Expr) and call.statement.value is call.node


def _is_only_filled(tensor: Op) -> bool:
    """Whether its function only inspects it, fills it, or takes its rows."""
    for user, _ in uses(tensor):
        if user.name in _FILLING:
            if not any(user.calls()) or not all(map(_is_only_filled, user.calls())):
                return False
        elif user.kind is not Kind.ITEM and not (
            user.kind is Kind.ATTRIBUTE and user.name in _HARMLESS
        ):
            return False
    return True


def _slot_of_layer(layer: str, name: str) -> Slot | None:
    if layer not in _KNOWN_LAYERS:
        return None
    if name in torch_ops.BUFFER_NAMES or layer == _FROZEN:
        return Slot(True, False)
    return Slot(False, True) if name in ("weight", "bias") else None


def _needs(store: Op, omitted: frozenset[Op]) -> bool:
    """Whether a store cannot have run, as it takes an item of a parameter that is None."""
    value = store.args[-1]
    return value.kind is Kind.ITEM and identity(value.args[0]) in omitted


def _items(container: Op) -> list[Op]:
    """What its own function puts into a list or a dictionary."""
    displays = [op for op in definitions(container) if op.kind is Kind.COLLECT]
    if len(displays) != len(definitions(container)):
        return []
    stores = (user for op in displays for user, _ in uses(op) if user.kind is Kind.STORE_ITEM)
    return [*(each for op in displays for each in op.inputs), *(op.stored for op in stores)]
