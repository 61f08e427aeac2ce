"""Names for statements and sites that outlive a reformatting and torchmend's own edits."""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchmend_codemods.source import parse
from torchmend_codemods.trace.verdicts import Position

MAY_HAVE_SITES = re.compile(r"\.[\s\\]*data\b")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_LAYOUT = ("ctx", "kind", "type_comment", *_BLOCKS)


class Statement(NamedTuple):
    node: ast.AST
    function: str  # Its dotted name; empty at the top level.
    branch: str  # Tells apart the blocks of one function. A `with` block does not count.

    @property
    def parts(self) -> Iterator[ast.AST]:
        """Its own nodes, without those of the statements inside it."""
        for name, value in ast.iter_fields(self.node):
            for child in _as_list(value) if name not in _BLOCKS else ():
                if isinstance(child, ast.AST):
                    yield from ast.walk(child)


class Identity(NamedTuple):
    function: str
    fingerprint: str  # Of the statement and the receiver.
    branch: str


class Site(NamedTuple):
    position: Position
    identity: Identity
    is_assignment: bool


def statements(code: str) -> Iterator[Statement]:
    """In source order. `except` and `case` clauses count as statements."""
    pending = [Statement(node, "", "") for node in reversed(parse(code).body)]
    while pending:
        yield (statement := pending.pop())
        node, function, branch = statement
        if isinstance(node, _SCOPES):
            function = f"{function}.{node.name}".lstrip(".")
        for block in reversed(_BLOCKS):
            if inner := getattr(node, block, None):
                counts = not isinstance(node, (ast.With, *_SCOPES))
                within = fingerprint(branch, block, node) if counts else branch
                pending += [Statement(each, function, within) for each in reversed(inner)]


def sites(code: str) -> list[Site]:
    """Every `.data` attribute, in the order of their ends."""
    found = []
    for statement in statements(code) if MAY_HAVE_SITES.search(code) else ():
        outer, whole = statement.node, ""
        for node in statement.parts:
            if isinstance(node, ast.Attribute) and node.attr == "data":
                whole = whole or fingerprint(outer)
                # `@=` has no in-place form, so it assigns.
                updates = isinstance(outer, ast.AugAssign) and not isinstance(outer.op, ast.MatMult)
                assigns = isinstance(node.ctx, ast.Store) and not updates
                own = fingerprint(whole, node.value, assigns)
                identity = Identity(statement.function, own, statement.branch)
                position = node.end_lineno or 0, node.end_col_offset or 0
                found.append(Site(position, identity, assigns))
    return sorted(found)


def fingerprint(*things: object, exact: bool = False) -> str:
    """Unless `exact`, code has the same fingerprint before and after a fix of its `.data`."""
    words, pending = [], list(things)
    while pending:
        thing = pending.pop()
        while not exact and (plainer := _unfixed(thing)) is not None:
            thing = plainer
        if isinstance(thing, ast.AST):
            words.append(type(thing).__name__)
            for name, value in ast.iter_fields(thing):
                # Newer Pythons add fields, which are empty in older code.
                is_own = name not in _LAYOUT or isinstance(value, ast.expr)
                if is_own and value is not None and value != []:
                    pending += [value, name]
        elif isinstance(thing, list):
            words.append(f"[{len(thing)}")
            pending += thing
        else:
            words.append(hex(thing) if isinstance(thing, int) else ascii(thing))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _unfixed(thing: object) -> ast.AST | None:
    """One step towards the form that code shares with its rewrite."""
    if not isinstance(thing, (ast.Attribute, ast.Call, ast.Subscript, ast.Expr)):
        return None
    match thing:
        case ast.Attribute(value, "data"):
            return value
        case ast.Call(ast.Attribute(value, "detach"), [], []):
            return value
        case ast.Call(
            ast.Name("Variable") | ast.Attribute(_, "Variable"),
            [ast.Attribute(value, "data")],
            [],
        ):
            return value
        case ast.Call(ast.Attribute(value, "item"), [], []):
            return ast.Subscript(value, ast.Constant(0), ast.Load())
        case ast.Expr(ast.Call(ast.Attribute(target, "set_" | "copy_"), [value], [])):
            return ast.Assign([target], value)
    return None


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
