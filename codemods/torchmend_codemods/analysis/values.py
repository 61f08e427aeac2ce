"""The lattice of what an expression may hold.

A *value* is a set of atoms, each one thing that it may be, and the join of two is their union. So
`UNKNOWN` beside other atoms means "these, and perhaps anything else", and nothing removes it.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from torchmend_codemods.analysis.ir import ANY, Function
from torchmend_codemods.analysis.project import Module


class Is(IntEnum):
    UNKNOWN = auto()
    TENSOR = auto()  # Other than the next three.
    PARAMETER = auto()
    BUFFER = auto()
    GRADIENT = auto()
    NUMBER = auto()
    TEXT = auto()
    NONE = auto()
    CONTAINER = auto()
    MODULE = auto()  # An nn.Module of an unknown class.
    ARRAY = auto()  # Or anything else that numpy made.
    PACKED = auto()
    RECORD = auto()  # Another object from outside the project that is no tensor.
    # Traits: something about the tensor, or about one inside the object.
    LAZY = auto()
    SPARSE = auto()
    QUANTIZED = auto()
    INFERENCE = auto()
    SHARDED = auto()
    SUBCLASS = auto()  # One that intercepts operations.
    COMPLEX = auto()
    INTEGER = auto()
    FOREIGN = auto()  # Its dtype was chosen, or comes from outside torch.


class Outside(NamedTuple):
    """A function, class or module from outside the project, by its dotted name."""

    name: str


class Layer(NamedTuple):
    """An instance of one of torch's modules."""

    name: str
    # An activation that may work in place, a loss that may not reduce, an embedding with a limit.
    is_varied: bool = False


class Instance(NamedTuple):
    cls: Function


class Method(NamedTuple):
    """A function that is bound to an object."""

    function: Function
    cls: Function


class Inside(NamedTuple):
    """A container holds `atom` under `key`."""

    key: str
    atom: Atom
    depth: int


Atom = Is | Outside | Layer | Instance | Method | Inside | Function | Module
Value = frozenset[Atom]

NOTHING: Value = frozenset()
UNKNOWN: Value = frozenset({Is.UNKNOWN})
TENSOR: Value = frozenset({Is.TENSOR})
NUMBER: Value = frozenset({Is.NUMBER})
TENSORS: Value = frozenset({Is.TENSOR, Is.PARAMETER, Is.BUFFER, Is.GRADIENT})
TRAITS: Value = frozenset(atom for atom in Is if atom >= Is.LAZY)
# Containers nest this deep before their items are unknown, which gives the lattice a finite height.
_HEIGHT = 3


def holding(items: Iterable[Atom], key: str = ANY) -> set[Atom]:
    """A container of such items. Their traits become its own."""
    found: set[Atom] = {Is.CONTAINER}
    for atom in items:
        if atom in TRAITS:
            found.add(atom)
        elif not isinstance(atom, Inside):
            found.add(Inside(key, atom, 1))
        elif atom.depth < _HEIGHT:
            found.add(Inside(key, atom, atom.depth + 1))
        else:
            found.add(Inside(key, Inside(ANY, Is.UNKNOWN, 1), 2))
    return found


def item(container: Iterable[Atom], key: str = ANY) -> set[Atom]:
    """What indexing or iterating gives."""
    found: set[Atom] = set()
    for atom in container:
        if isinstance(atom, Inside):
            if atom.key == key or ANY in (key, atom.key) or key[0] == "-":
                found.add(atom.atom)
        elif atom in TENSORS:
            found.add(Is.TENSOR)
        elif atom in TRAITS or atom in (Is.ARRAY, Is.TEXT, Is.NUMBER):
            found.add(atom)
        elif isinstance(atom, Layer) and atom.name in ("ParameterDict", "ParameterList"):
            found.add(Is.PARAMETER)
        elif atom is Is.MODULE or isinstance(atom, Layer):
            found.add(Is.MODULE)
        elif atom is not Is.CONTAINER and atom is not Is.NONE:
            found.add(Is.UNKNOWN)
    return found


def arithmetic(left: Value, right: Value) -> set[Atom]:
    """What an operator gives. A tensor wins over all else, and an array over a number."""
    found: set[Atom] = set((left | right) & TRAITS) - {Is.INTEGER, Is.INFERENCE, Is.LAZY}
    for one, other in ((left, right), (right, left)):
        if not one.isdisjoint(TENSORS):
            found.add(Is.TENSOR)
            if Is.ARRAY in other:
                found.add(Is.FOREIGN)
            if Is.INTEGER in one and Is.INTEGER in other:
                found.add(Is.INTEGER)
        if not other <= TENSORS | TRAITS:
            found |= {a for a in one if a in _KEPT_BY_ARITHMETIC or isinstance(a, Inside)}
            if any(isinstance(atom, (Instance, Outside)) for atom in one):
                found.add(Is.UNKNOWN)
    if Is.NUMBER in left and Is.NUMBER in right:
        found.add(Is.NUMBER)
    return found


_KEPT_BY_ARITHMETIC = frozenset({Is.UNKNOWN, Is.ARRAY, Is.TEXT, Is.CONTAINER})


def classes_in(value: Iterable[Atom]) -> list[Function]:
    """The project's classes of which it may be an instance."""
    return [atom.cls for atom in value if isinstance(atom, Instance)]


def leaves(value: Value) -> set[Atom]:
    """What it is, or holds at any depth."""
    found: set[Atom] = set()
    for atom in value:
        while isinstance(atom, Inside):
            atom = atom.atom
        found.add(atom)
    return found


def kinds(value: Value) -> Value:
    """The value without its traits, and without None, on which any use would raise."""
    return value - TRAITS - {Is.NONE}


def is_only(value: Value, allowed: Value) -> bool:
    found = kinds(value)
    return bool(found) and found <= allowed


def is_open(value: Value) -> bool:
    """Whether it may be something that the atoms do not name."""
    return not kinds(value) or Is.UNKNOWN in value or Is.MODULE in value
