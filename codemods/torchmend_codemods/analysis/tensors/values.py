"""What an expression may hold, and whether two tensors may be the same one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.code.syntax import last_name

_TIED = re.compile(
    r"\.(?:weight|bias)\s*=\s*(?:[\w.]*Parameter\()?[\w.\[\]]+\.(?:weight|bias)\b(?![.\w]*clone)"
)


class Kind(Enum):
    NOTHING = auto()  # None, an empty container's item, or a definition that refers to itself.
    UNKNOWN = auto()  # No evidence, so conventions may decide.
    DOUBTFUL = auto()  # Some evidence against a tensor, so conventions may not.
    TENSOR = auto()
    NETWORK = auto()  # An nn.Module.
    OBJECT = auto()  # An instance of another class of the project.
    CONTAINER = auto()
    SCALAR = auto()
    ARRAY = auto()
    PACKED = auto()
    OTHER = auto()
    MODULE = auto()
    EXTERNAL = auto()  # Imported from outside the project.
    FUNCTION = auto()
    CLASS = auto()


class Role(Enum):
    ANY = auto()
    PARAMETER = auto()
    GRADIENT = auto()
    BUFFER = auto()
    INPUT = auto()  # An argument of a forward pass.
    CREATED = auto()  # Made by a factory.
    COMPUTED = auto()


OWNED_BY_NETWORK = frozenset((Role.PARAMETER, Role.GRADIENT, Role.BUFFER))


class Value(NamedTuple):
    kind: Kind
    name: str = ""  # The dotted name of an import or a library layer; "dict" or "tuple".
    scope: Scope | None = None  # The function, the class, or the class of the instance.
    items: tuple[Value, ...] = ()  # One for all items, unless the container is a tuple.
    role: Role = Role.ANY
    member: str = ""  # What a layer calls this tensor.
    origins: frozenset[ast.expr] = frozenset()  # Where it, or its network, is built, if known.
    is_view: bool = False

    @property
    def is_unknown(self) -> bool:
        return self.kind in (Kind.UNKNOWN, Kind.NOTHING)

    @property
    def may_be_tensor(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.UNKNOWN, Kind.DOUBTFUL, Kind.NOTHING)

    def item(self, position: int | None = None) -> Value:
        """What indexing or unpacking gives."""
        if self.kind is Kind.CONTAINER:
            size = len(self.items) if self.name == "tuple" else 0
            if position is not None and -size <= position < size:
                return self.items[position]
            return join(self.items)
        if self.kind is Kind.NETWORK:
            inner = join(self.items)
            return inner if inner.kind is Kind.NETWORK else NETWORK._replace(origins=self.origins)
        if self.kind is Kind.TENSOR:
            return self._replace(is_view=True)
        return self if self.kind in (Kind.ARRAY, Kind.NOTHING, Kind.DOUBTFUL) else UNKNOWN

    def innermost(self) -> Value:
        """The value itself, or what containers hold at any depth."""
        value = self
        while value.kind is Kind.CONTAINER:
            value = value.item()
        return value


NOTHING, UNKNOWN, DOUBTFUL = Value(Kind.NOTHING), Value(Kind.UNKNOWN), Value(Kind.DOUBTFUL)
TENSOR, NETWORK, SCALAR = Value(Kind.TENSOR), Value(Kind.NETWORK), Value(Kind.SCALAR)
ARRAY, PACKED, OTHER = Value(Kind.ARRAY), Value(Kind.PACKED), Value(Kind.OTHER)
PARAMETER = TENSOR._replace(role=Role.PARAMETER)
GRADIENT = TENSOR._replace(role=Role.GRADIENT)


def made(role: Role, origin: ast.expr) -> Value:
    return Value(Kind.TENSOR, role=role, origins=frozenset([origin]))


def sequence(item: Value, name: str = "") -> Value:
    return Value(Kind.CONTAINER, name, items=(item,))


def record(*items: Value) -> Value:
    return Value(Kind.CONTAINER, "tuple", items=items)


def join(values: Iterable[Value]) -> Value:
    result = NOTHING
    for value in values:
        result = _join(result, value)
    return result


def _join(a: Value, b: Value) -> Value:
    if a is b or b.kind is Kind.NOTHING:
        return a
    if a.kind is Kind.NOTHING:
        return b
    if a.kind is b.kind is Kind.CONTAINER:
        if a.name == b.name and len(a.items) == len(b.items):
            return a._replace(items=tuple(map(_join, a.items, b.items)))
        return sequence(join(a.items + b.items))
    if a.kind is b.kind:
        if a.kind in (Kind.MODULE, Kind.EXTERNAL, Kind.FUNCTION, Kind.CLASS):
            return a if a == b else UNKNOWN
        return Value(
            a.kind,
            a.name if a.name == b.name else "",
            a.scope if a.scope is b.scope else None,
            role=_join_roles(a.role, b.role),
            member=a.member if a.member == b.member else "",
            origins=a.origins | b.origins if a.origins and b.origins else frozenset(),
            is_view=a.is_view or b.is_view,
        )
    a, b = sorted((a, b), key=lambda value: value.kind.value)
    if a.kind is Kind.UNKNOWN:
        if b.kind is Kind.CONTAINER:
            return b._replace(items=tuple(_join(a, item) for item in b.items))
        if b.kind in (Kind.TENSOR, Kind.NETWORK):
            return Value(b.kind, role=b.role if b.role is Role.PARAMETER else Role.ANY)
        return UNKNOWN if b.kind is Kind.SCALAR else DOUBTFUL
    # Numbers and builtin containers have no `.data`, so they never reach a site.
    if a.kind is Kind.TENSOR and b.kind is Kind.SCALAR:
        return a
    if a.kind is Kind.TENSOR and b.kind is Kind.CONTAINER:
        return _join(a, b.innermost())
    return OTHER if a.kind.value > Kind.NETWORK.value else DOUBTFUL


def _join_roles(a: Role, b: Role) -> Role:
    if a is b:
        return a
    if {a, b} == {Role.CREATED, Role.COMPUTED}:
        return Role.COMPUTED
    return Role.PARAMETER if {a, b} == {Role.PARAMETER, Role.ANY} else Role.ANY


def may_alias(tensor: Value, other: Value) -> bool:
    """Whether `other` may be `tensor`, share its storage, or contain it."""
    if other.kind is Kind.CONTAINER:
        return any(may_alias(tensor, item) for item in other.items)
    holds = other.kind in (Kind.NETWORK, Kind.OBJECT)
    if not holds and not other.may_be_tensor:
        return False
    if (tensor.role is Role.GRADIENT) != (other.role is Role.GRADIENT):
        return Role.ANY in (tensor.role, other.role) and not holds
    if tensor.member and other.member and tensor.member != other.member:
        return _are_tied(tensor.origins | other.origins)
    if tensor.origins & other.origins:
        return True
    if tensor.origins and other.origins:
        origins = tensor.origins | other.origins
        # A network that is built elsewhere may be what the tensor was built for.
        is_part = holds or {tensor.role, other.role} <= OWNED_BY_NETWORK
        is_whole = holds or not (_is_made(tensor) and _is_made(other))
        return _are_tied(origins) or (is_part and is_whole and len(set(map(scope_of, origins))) > 1)
    if holds:
        return tensor.role is not Role.COMPUTED
    if Role.INPUT in (tensor.role, other.role):
        return {tensor.role, other.role} <= {Role.INPUT, Role.ANY}
    return tensor.role is other.role or Role.ANY in (tensor.role, other.role)


def _is_made(tensor: Value) -> bool:
    """Whether the origins are those of the tensor itself, not of a network around it."""
    names = (last_name(getattr(origin, "func", origin)) for origin in tensor.origins)
    return all(name == "Parameter" or not name[:1].isupper() for name in names)


def _are_tied(origins: frozenset[ast.expr]) -> bool:
    modules = {scope_of(origin).module for origin in origins}
    return any(module.scopes_matching(_TIED) for module in modules)
