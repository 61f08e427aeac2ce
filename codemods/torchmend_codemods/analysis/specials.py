"""The methods that an operator, an index, a store or a builtin may run, with no call spelled."""

from __future__ import annotations

from typing import NamedTuple

from torchmend_codemods.analysis.expressions import OPERATORS
from torchmend_codemods.analysis.ir import Kind, Op

# Where Python's name for an operator is not torch's.
_STEMS = {
    "div": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "bitwise_not": "invert",
    "positive": "pos",
}
OPERATOR_METHODS = frozenset(
    f"__{side}{_STEMS.get(name, name)}__" for name in OPERATORS.values() for side in ("", "r", "i")
)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_BUILTINS = frozenset(("len", "int", "float", "bool", "round", "abs", "str", "repr", "pow"))


class Special(NamedTuple):
    """A method that is looked up on `this`, and gets `given`."""

    name: str
    this: Op
    given: tuple[Op, ...]


def specials(op: Op) -> list[Special]:
    if op.kind is Kind.OPERATOR:
        return _of_operator(op)
    if op.kind is Kind.ITEM:
        return [Special("__getitem__", op.args[0], op.args[1:])]
    if op.kind is Kind.STORE_ITEM and op.args[2:]:
        return [Special("__setitem__", op.args[0], op.args[:0:-1])]
    if op.kind is Kind.STORE_ATTRIBUTE:  # The store stands in for its name.
        return [Special("__setattr__", op.args[0], (op, op.stored))]
    if op.kind is Kind.CALL and op.args[1:]:
        callee = op.args[0]
        if callee.kind is Kind.FREE and callee.name in _BUILTINS:
            return [Special(f"__{callee.name}__", op.args[1], op.args[2:])]
    return []


def _of_operator(op: Op) -> list[Special]:
    name, left, right = op.name.removesuffix("_"), op.args[0], op.args[1:2]
    stem = _STEMS.get(name, name)
    found = [Special(f"__{stem}__", left, right)]
    if op.node is op.statement:  # An augmented assignment.
        found.append(Special(f"__i{stem}__", left, right))
    reflected = _MIRRORED.get(stem, f"r{stem}")
    return found + [Special(f"__{reflected}__", each, (left,)) for each in right]
