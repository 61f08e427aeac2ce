"""A call of one of the project's functions, and the contexts in which torch may run one."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity
from torchmend_codemods.analysis.project import Module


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


CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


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
            if index == at or is_spread(op):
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


def results_of(calls: Iterable[Call]) -> list[Op]:
    return [result for call in calls for result in call.function.results]


def outermost(container: Op) -> Op:
    """The container that an item, or an item of an item, belongs to."""
    container = identity(container)
    while container.kind is Kind.ITEM:
        container = identity(container.args[0])
    return container


def is_spread(op: Op) -> bool:
    return op.kind is Kind.ELEMENT and op.name == "*"
