"""Where statements stand, and how to put new lines around them."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.words import find_word
from torchmend_codemods.edits import Change, Place
from torchmend_codemods.source import Source

_SEMICOLON = re.compile(r"(?:[ \t]|\\\r?\n)*;(?:[ \t]|\\\r?\n)*")
_FIRST_INDENT = re.compile(r":[ \t]*[\r\n]+([ \t]+)\w")


def source_of(node: ast.AST) -> Source:
    return scope_of(node).module.source


def replace(node: ast.expr | ast.stmt, text: str) -> Change:
    source = source_of(node)
    return Change(source.start(node), source.end(node), text)


def neighbour(statement: ast.stmt, step: int) -> ast.stmt | None:
    block = syntax.block_of(statement)
    at = bisect_left(block, syntax.begin(statement), key=syntax.begin) + step
    return block[at] if 0 <= at < len(block) else None


def _header_end(statement: ast.stmt) -> int | None:
    """The offset after the colon, where the statement's block starts on its header's line."""
    source, first = source_of(statement), syntax.block_of(statement)[0]
    start = source.start(first)
    line = source.text[source.line_start(first.lineno) : start]
    if line.strip() or source.line(max(first.lineno - 1, 1)).endswith("\\"):
        colon = source.text.rfind(":", 0, start) + 1
        return colon if colon and not source.text[colon:start].strip(" \t\r\n\\") else None
    return None


def _owner_indent(statement: ast.stmt) -> str | None:
    owner = syntax.parent(statement)
    line = getattr(getattr(owner, "pattern", owner), "lineno", None)
    return None if line is None else source_of(statement).indent(line)


def indent_step(statement: ast.stmt) -> str:
    """One level of indentation, as the code around the statement has it."""
    source, outer = source_of(statement), _owner_indent(statement)
    own = source.indent(syntax.block_of(statement)[0].lineno)
    if outer is not None and _header_end(statement) is None and own.startswith(outer):
        if step := own[len(outer) :]:
            return step
    first = _FIRST_INDENT.search(source.text)
    return first[1] if first else "    "


def indent_of(statement: ast.stmt) -> str:
    if _header_end(statement) is None:
        first = statement
        while (previous := neighbour(first, -1)) and _semicolon(previous, first):
            first = previous
        return source_of(statement).indent(first.lineno)
    return (_owner_indent(statement) or "") + indent_step(statement)


def place(statement: ast.stmt) -> Place:
    source, previous = source_of(statement), neighbour(statement, -1)
    start = source.start(statement)
    return Place(
        start,
        source.end(statement),
        indent_of(statement),
        source.start(previous) if previous else -1,
        len(statement.body) + len(statement.orelse) if isinstance(statement, _HOISTABLE) else 0,
        source.text.startswith("elif", start) and isinstance(statement, ast.If),
    )


_HOISTABLE = (ast.If, ast.For)


def _semicolon(first: ast.stmt, second: ast.stmt) -> tuple[int, int] | None:
    source = source_of(first)
    gap = _SEMICOLON.fullmatch(source.text, source.end(first), source.start(second))
    return gap.span() if gap else None


def own_line(statement: ast.stmt) -> list[Change]:
    """The line breaks that free a statement from a header and from semicolons."""
    colon, gaps = _header_end(statement), []
    if colon is not None:
        gaps.append((colon, source_of(statement).start(syntax.block_of(statement)[0])))
    for step in (-1, 1):
        current = statement
        while other := neighbour(current, step):
            gap = _semicolon(other, current) if step < 0 else _semicolon(current, other)
            if gap is None:
                break
            gaps.append(gap)
            current = other
    return [Change(start, end, "\n" + indent_of(statement)) for start, end in gaps]


def lines_before(
    statement: ast.stmt, lines: list[str], above_comments: bool = False
) -> list[Change]:
    source, indent, breaks = source_of(statement), indent_of(statement), own_line(statement)
    decorators = getattr(statement, "decorator_list", [])
    line = decorators[0].lineno if decorators else statement.lineno
    while above_comments and line > 2 and source.line(line - 1).startswith(indent + "#"):
        previous = neighbour(statement, -1)
        if previous and (previous.end_lineno or 0) >= line - 1:
            break
        line -= 1
    start = source.start(statement)
    if line < statement.lineno and not breaks:
        start = source.line_start(line) + len(source.line(line)) - len(source.line(line).lstrip())
    return [
        *breaks,
        Change(
            start,
            start,
            "".join(f"{text}\n" for text in lines)
            .replace("\n", "\n" + indent)
            .replace(f"\n{indent}\n", "\n\n"),
        ),
    ]


def lines_after(statement: ast.stmt, lines: list[str]) -> list[Change]:
    source, indent = source_of(statement), indent_of(statement)
    following, last = neighbour(statement, 1), statement.end_lineno or 0
    if following and _semicolon(statement, following):
        end = source.end(statement)
    else:
        # Comments that close a block stay inside it.
        while source.line(last + 1).lstrip().startswith("#") and source.indent(last + 1) > indent:
            last += 1
        end = source.line_end(last)
    text = "".join(f"\n{indent}{text}" for text in lines)
    return [*own_line(statement), Change(end, end, text)]


def unused_name(node: ast.AST, *candidates: str) -> str:
    """The first of the names that the code around `node` does not use, or a numbered one."""
    scopes = [scope for scope in scope_of(node).chain() if scope.is_function]
    source, outermost = source_of(node), scopes[-1].node if scopes else None
    text = source.code(outermost) if isinstance(outermost, ast.stmt) else source.text
    numbered = (f"{candidates[0]}_{number}" for number in range(2, len(text) + 3))
    for names in (candidates, numbered):
        for name in names:
            if next(find_word(text, name), None) is None:
                return name
    raise AssertionError("a text has fewer names than characters")
