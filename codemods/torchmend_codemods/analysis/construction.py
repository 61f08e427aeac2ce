"""Tensors and modules that were just built, so that nothing else can know them yet."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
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
    key,
    members,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import (
    NOTHING,
    TRAITS,
    Inside,
    Instance,
    Is,
    Layer,
    Value,
    kinds,
)

_HARMLESS = torch_ops.METADATA | torch_ops.words("data eval train requires_grad")
_FILLING = _HARMLESS | torch_ops.words("normal_ uniform_ zero_ fill_ copy_ mul_")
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
    def __init__(self, program: Program) -> None:
        self._program = program

    def is_unshared(self, target: Op, at: Op) -> bool:
        """Whether this function made the tensor or its module, and has shown it to nobody."""
        if self._program.features.has(Feature.REGISTRATION_HOOKS):
            return False
        chain = list(self._owners(target))
        for depth, owner in enumerate(chain):
            for made, start in self._makers(owner, at):
                if not self._is_new(made) or not self._is_untouched(chain[: depth + 1], start, at):
                    return False
                if not all(self._keeps_to_itself(inner) for inner in chain[:depth]):
                    return False
            if self._makers(owner, at):
                return True
        return False

    def _owners(self, op: Op) -> Iterator[Op]:
        """The tensor, its module, and the modules around that."""
        yield (op := identity(op))
        while op.kind in (Kind.ATTRIBUTE, Kind.ITEM, Kind.ELEMENT):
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
        is_private = len(store.args[1].users) == 1 and not self._intercepts(store.args[0])
        return [(store.args[1] if is_private else store, store)]

    def _intercepts(self, owner: Op) -> bool:
        """Whether storing a layer on the object runs code of the project."""
        classes = (a.cls for a in self._program.local_value(owner) if isinstance(a, Instance))
        return any(self._program.classes.member(cls, name) for cls in classes for name in _STORING)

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
            return made.kind is Kind.OPERATOR and not made.name.endswith("_")
        if made.method in _CONVERTING and not program.symbols.callee(made):
            return len(made.receiver.users) == 1 and self._is_new(made.receiver, seen)
        if operation := program.operation(made):
            return not operation.aliases or operation.name in torch_ops.WRAPPERS
        layer = program.symbols.callee(made).rpartition(".")[2]
        if layer in _KNOWN_LAYERS:
            if self._is_patched(layer):
                return False
            # An embedding can be handed its weight, or be told to freeze it.
            return layer != "Embedding" or all(name[0].isalpha() for name in made.keywords)
        value = program.local_value(made.args[0])
        classes = [atom for atom in value if isinstance(atom, Function) and atom.is_class]
        if classes:
            return len(classes) == len(value) and all(map(self._is_undecorated, classes))
        callees = program.callees(made)
        return bool(callees) and all(self._returns_new(call.function, seen) for call in callees)

    @memo
    def _is_patched(self, layer: str) -> bool:
        """Whether the project replaces one of torch's layers, or how it is built."""
        members = "|".join((*_BUILDING, *_REGISTERING, "__new__"))
        patch = re.compile(rf"\.{layer}(?:\.(?:{members}))? *= |setattr\([\w.]*\b{layer},")
        return any(patch.search(file.text) for file in self._program.project.mentioning(layer))

    def _is_undecorated(self, function: Function) -> bool:
        """Whether its decorators, if any, hand it back as it is."""
        for decorator in function.decorators:
            found = self._program.symbols.functions(decorator)
            results = [op.args[0] for each in found for op in each.body.exits]
            is_same = results and all(op.kind is Kind.PARAMETER for op in results)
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
        """Whether nothing between the two gets the tensor, or a module that holds it."""
        keys = {key(op) for op in chain}
        owners = {key(op) for op in self._owners(chain[-1])} - keys
        for op in members(at.function, after(start, at.bit) & before([at], start.bit)):
            for used in op.inputs:
                if key(used) in keys and not self._is_harmless(op, used, keys, key(chain[0])):
                    return False
                # A method of an outer object, or a function that is given one, reaches it too.
                is_handed = op.kind is Kind.CALL or (op.kind is Kind.ATTRIBUTE and any(op.calls()))
                if is_handed and key(used) in owners and not self._is_harmless(op, used, keys, ()):
                    if op.kind is not Kind.ATTRIBUTE or not self._is_sibling_layer(op):
                        return False
        return True

    def _is_sibling_layer(self, member: Op) -> bool:
        return all(isinstance(atom, Layer) for atom in self._program.local_value(member))

    def _is_harmless(self, user: Op, used: Op, keys: set[Key], tensor: Key) -> bool:
        kind, program = user.kind, self._program
        if kind in (Kind.PHI, Kind.NARROW, Kind.OPAQUE, Kind.ELEMENT):
            return True
        if kind is Kind.CALL:
            operation = program.operation(user)
            is_read = operation and not operation.aliases and "d" not in operation.letters
            is_initialised = operation and operation.letters == torch_ops.INITIALISER
            is_initialised = is_initialised or self._only_fills(user, used)
            return bool(is_read or is_initialised) or program.symbols.callee(user) in _INSPECTING
        if used.name == "data" and used.kind is Kind.ATTRIBUTE:
            return True
        if key(used) == tensor:
            return user.name in _HARMLESS and (kind is Kind.ATTRIBUTE or user.name == "data")
        if kind is Kind.STORE_ATTRIBUTE:
            return user.args[1] is not used and (*key(used), user.name) not in keys
        is_method = kind is Kind.ATTRIBUTE and any(user.calls()) and user.name not in _HARMLESS
        return kind in (Kind.ATTRIBUTE, Kind.ITEM) and not is_method

    def _only_fills(self, call: Op, used: Op) -> bool:
        """Whether a function of the project gets the tensor, and only fills it."""
        callees = self._program.callees(call) if used is not call.args[0] else []
        parameters = [each for callee in callees for each in callee.parameters(used)]
        return (
            bool(parameters)
            and not call.users
            and all(
                user.kind is Kind.ITEM or (user.kind is Kind.ATTRIBUTE and user.name in _FILLING)
                for parameter in parameters
                for user in parameter.users
            )
            and Is.PARAMETER in self._program.local_value(used)
        )

    def _keeps_to_itself(self, member: Op) -> bool:
        """Whether its module's constructor made this attribute, and gave it to nothing else."""
        if member.kind is not Kind.ATTRIBUTE:
            return True
        atoms = self._module_of(member)
        classes = [atom.cls for atom in atoms if isinstance(atom, Instance)]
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
                if value.literal is not None and not (
                    len(value.users) == 1 and self._is_made(value)
                ):
                    return False
            elif not all(
                self._is_harmless(u, access, set(), key(access)) or self._only_initialises(u)
                for u in access.users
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
            items = [each for given in value.args[1:] for each in _items(given)]
            return all(len(each.users) == 1 and self._is_made(each) for each in items)
        return all(each.literal is None or self._is_new(each) for each in definitions(value))

    def _only_initialises(self, user: Op) -> bool:
        """Whether `self.layer.weight` goes no further than an initialiser."""
        if user.kind is not Kind.ATTRIBUTE or user.name not in torch_ops.PARAMETER_NAMES:
            return False
        return all(self._is_harmless(each, user, set(), key(user)) for each in user.users)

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
        for method in found:
            for user in method.this.users if method.this else ():
                if user.kind is Kind.ATTRIBUTE:
                    own = classes.methods(cls, user.name)
                    found += [each for each in own if each not in found]
                    is_known = own or user.name in _BUILDING or user.name.startswith("register_")
                    is_reached = any(user.calls()) or user.name in (ANY, "_parameters", "__dict__")
                    if is_reached and not is_known:
                        return None
                elif user.kind is Kind.CALL:
                    if (
                        program.symbols.callee(user) not in _INSPECTING
                        and user.method != "__init__"
                    ):
                        return None
                elif user.kind is not Kind.STORE_ATTRIBUTE or user.args[1] is method.this:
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
            return Slot(True, False)
        found = set()
        for made in definitions(store.args[1]):
            flag = made.argument(1, "requires_grad") if made.kind is Kind.CALL else None
            is_plain = self._program.symbols.callee(made).endswith(".Parameter")
            is_plain = is_plain and (not flag or isinstance(flag.literal, bool))
            if made.literal is not None:
                found.add(Slot(False, not flag or flag.literal is True) if is_plain else None)
        return found.pop() if len(found) == 1 else None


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
    if container.kind is Kind.STORE_ITEM:
        return [container.args[1]]
    return list(container.inputs) if container.kind is Kind.COLLECT else [container]
