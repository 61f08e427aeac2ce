"""Whether an expression needs parentheses in a place."""

from __future__ import annotations

import ast

import libcst as cst

# From the loosest to the tightest. Operators have the names of both `ast` and libcst.
_ORDER = (
    "Tuple Yield NamedExpr GeneratorExp",
    "Lambda",
    "IfExp",
    "Or",
    "And",
    "Not",
    "Compare Comparison",
    "BitOr",
    "BitXor",
    "BitAnd",
    "LShift RShift LeftShift RightShift",
    "Add Sub Subtract",
    "Mult MatMult Div FloorDiv Mod Multiply MatrixMultiply Divide FloorDivide Modulo",
    "UAdd USub Invert Plus Minus BitInvert",
    "Pow Power",
    "Await",
    "Integer",  # `1.real` is no attribute.
    "Atom",
)
_RANK = {name: rank for rank, names in enumerate(_ORDER) for name in names.split()}


def needs_parentheses(node: cst.BaseExpression, slot: ast.AST, parent: ast.AST) -> bool:
    """Whether `node` needs them to take the place of `slot`, a child of `parent`."""
    if isinstance(node, cst.Tuple) and isinstance(parent, ast.Assign):
        return False
    rank = _RANK.get(type(getattr(node, "operator", node)).__name__, _RANK["Atom"])
    return not node.lpar and rank < _lowest_rank(slot, parent)


def _lowest_rank(slot: ast.AST, parent: ast.AST) -> int:
    rank = _RANK.get(type(getattr(parent, "op", parent)).__name__, 0)
    match parent:
        case ast.Attribute() | ast.Await():
            return _RANK["Atom"]
        case ast.Subscript(value=operand) | ast.Call(func=operand) if operand is slot:
            return _RANK["Atom"]
        case ast.BinOp(op=ast.Pow()):
            return rank + 1 if parent.left is slot else _RANK["USub"]
        case ast.BinOp():
            return rank + (parent.right is slot)
        case ast.UnaryOp():
            return rank
        case ast.BoolOp() | ast.Compare():
            return rank + 1
        case ast.IfExp():
            return rank + (parent.orelse is not slot)
        case ast.Starred() | ast.Dict():
            return _RANK["BitOr"]
        case ast.comprehension():
            return _RANK["Or"]
        case ast.FormattedValue():
            return _RANK["IfExp"]
    return _RANK["Lambda"]
