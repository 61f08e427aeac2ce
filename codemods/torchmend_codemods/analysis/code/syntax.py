"""Small questions about syntax trees, whose nodes `scopes` has linked to their parents."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
DISPLAYS = (ast.List, ast.Tuple, ast.Set)
_SCOPES = (*DEFINITIONS, ast.Module)
_JUMPS = (ast.Return, ast.Raise, ast.Continue, ast.Break)

parent: Callable[[ast.AST], ast.AST] = attrgetter("parent")

FOREVER = 1 << 62  # Later than the `begin` or `finish` of any node.


def begin(node: Any) -> int:
    """A number that orders nodes by where they start."""
    position: int = node.lineno << 24 | node.col_offset
    return position


def finish(node: Any) -> int:
    position: int = node.end_lineno << 24 | node.end_col_offset
    return position


def contains(outer: ast.AST, inner: ast.AST) -> bool:
    return begin(outer) <= begin(inner) <= finish(outer)


def in_block(block: list[ast.stmt], node: ast.AST) -> bool:
    return bool(block) and begin(block[0]) <= begin(node) <= finish(block[-1])


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes around `node`, innermost first, within its function, class or module."""
    node = parent(node)
    while not isinstance(node, _SCOPES):
        yield node
        node = parent(node)


def statement_of(node: ast.AST) -> ast.stmt:
    while not isinstance(node, ast.stmt):
        node = parent(node)
    return node


def statement_lines(node: ast.expr) -> tuple[int, int]:
    """The first and last line of the statement around `node`, or of its header."""
    statement = statement_of(node)
    body = getattr(statement, "body", None)
    last = max(body[0].lineno - 1, node.end_lineno or 0) if body else statement.end_lineno or 0
    return min(statement.lineno, node.lineno), last


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    owner = parent(statement)
    for field in ("orelse", "finalbody"):
        block: list[ast.stmt] = getattr(owner, field, [])
        if in_block(block, statement):
            return block
    return body_of(owner)


def body_of(node: Any) -> list[ast.stmt]:
    body: list[ast.stmt] = node.body
    return body


def straight_block(node: ast.AST) -> list[ast.stmt]:
    """The widest block that runs `node` whenever it runs: `with` is no branch."""
    statement = statement_of(node)
    while isinstance(owner := parent(statement), (ast.With, ast.AsyncWith)):
        statement = owner
    return block_of(statement)


def loops_around(node: ast.AST) -> list[ast.AST]:
    """The loops that repeat `node`, innermost first."""
    return [
        outer
        for outer in ancestors(node)
        if isinstance(outer, (ast.While, *COMPREHENSIONS))
        or (isinstance(outer, LOOPS) and in_block(outer.body, node))
    ]


def is_deferred(node: ast.AST) -> bool:
    """Whether `node` runs at another time than its statement."""
    return any(isinstance(outer, (ast.Lambda, ast.GeneratorExp)) for outer in ancestors(node))


def can_follow(first: ast.AST, later: ast.AST) -> bool:
    """Whether `later` can run after `first` without a loop going round."""
    outer, then = first, begin(later)
    while not isinstance(outer := parent(outer), _SCOPES):
        if isinstance(outer, ast.If):
            if begin(outer) <= then <= finish(outer):
                return not (in_block(outer.orelse, later) and in_block(outer.body, first))
            arm = outer.body if in_block(outer.body, first) else outer.orelse
            if in_block(arm, first) and isinstance(arm[-1], (ast.Return, ast.Raise)):
                return False
    return True


def jumps(block: list[ast.stmt]) -> bool:
    return isinstance(block[-1], _JUMPS)


def dotted(node: ast.AST) -> str:
    """`a.b.c` for a chain of names, otherwise the empty string."""
    path = ""
    while isinstance(node, ast.Attribute):
        path = f".{node.attr}{path}"
        node = node.value
    return node.id + path if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def root(node: ast.expr) -> ast.expr:
    """What a chain of attributes and subscripts starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node


def is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def call_of(function: ast.AST) -> ast.Call | None:
    """The call whose callee is `function`."""
    call = parent(function)
    return call if isinstance(call, ast.Call) and call.func is function else None


def member_of(node: ast.AST) -> str:
    """`name` where the source reads `node.name`."""
    outer = parent(node)
    return outer.attr if isinstance(outer, ast.Attribute) else ""


def method_call(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The receiver and the name where `node` is `receiver.name(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value, node.func.attr
    return None


def call_taking(node: ast.AST) -> ast.Call | None:
    """The call that `node` is an argument of."""
    outer = parent(node)
    if isinstance(outer, (ast.keyword, ast.Starred)):
        outer = parent(outer)
    return outer if isinstance(outer, ast.Call) and outer.func is not node else None


def argument(call: ast.Call, position: int | None, name: str = "") -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg == name:
            return keyword.value
    if position is None or not 0 <= position < len(call.args):
        return None
    starred = any(isinstance(given, ast.Starred) for given in call.args[: position + 1])
    return None if starred else call.args[position]


def arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def literal(node: ast.AST | None) -> object:
    """The value of a constant or a negative number, otherwise `NotImplemented`."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = node.operand.value if isinstance(node.operand, ast.Constant) else None
        return -value if isinstance(value, (int, float)) else NotImplemented
    return node.value if isinstance(node, ast.Constant) else NotImplemented


def integer(node: ast.AST | None) -> int | None:
    value = literal(node)
    return value if type(value) is int else None


def indices(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def is_full_slice(node: ast.AST) -> bool:
    return isinstance(node, ast.Slice) and not (node.lower or node.upper or node.step)


def is_discarded(node: ast.AST) -> bool:
    return isinstance(parent(node), ast.Expr)
