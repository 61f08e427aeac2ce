"""Finds the statements and expressions that spans mean, without walking the whole tree."""

from __future__ import annotations

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torchmend_codemods.edits import Span
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import Source, parse
from torchmend_codemods.transforms.tokens import line_count

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
_LINE_REST = re.compile(r"[ \t\f]*(#[^\r\n]*)?(?![^\r\n])")


@dataclass(eq=False)
class Place:
    """A statement among its neighbours. Each statement has one such object."""

    node: ast.stmt
    span: Span
    block: list[ast.stmt]
    index: int
    parent: Place | None

    def outward(self) -> Iterator[Place]:
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """The parent of each node in the statement, but outside the statements in it."""
        found: dict[ast.AST, ast.AST] = {}
        pending: list[ast.AST] = [self.node]
        for node in pending:
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, (ast.stmt, ast.expr_context)):
                    found[child] = node
                    pending.append(child)
        return found


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    """The blocks of a compound statement, in source order."""
    if not hasattr(node, "body"):
        return [case.body for case in node.cases] if isinstance(node, ast.Match) else []
    handlers = [handler.body for handler in getattr(node, "handlers", ())]
    blocks = [node.body, *handlers, getattr(node, "orelse", []), getattr(node, "finalbody", [])]
    return [block for block in blocks if block]


class Code(Source):
    def __init__(self, text: str, tree: ast.Module | None = None) -> None:
        super().__init__(text)
        self.tree = tree or parse(text)
        self._places: dict[ast.stmt, Place] = {}
        self._by_span: dict[Span, Place] = {}
        self._moved: dict[Span, Span] = {}

    def laid_out(self, text: str) -> Code:
        """The same program in another layout, which understands the spans of this one."""
        other = Code(text)
        for old, new in zip(ast.walk(self.tree), ast.walk(other.tree), strict=True):
            if isinstance(old, (ast.stmt, ast.expr)) and isinstance(new, (ast.stmt, ast.expr)):
                other._moved[self.span(old)] = other.span(new)
        return other

    def span(self, node: ast.stmt | ast.expr) -> Span:
        return Span(self.start(node), self.end(node))

    def here(self, span: Span) -> Span:
        """Where the span of an edit lies in this text."""
        return self._moved.get(span, span)

    def statement(self, span: Span) -> Place:
        """The statement that an edit means."""
        span = self.here(span)
        place = self._by_span.get(span) or self.place_at(span.start)
        if place is None or place.span != span:
            raise SourceError("left alone, as a fix does not fit", self.line_at(span.start))
        return place

    def expression(self, span: Span) -> tuple[ast.expr, Place]:
        """The expression that an edit means, and its statement."""
        span = self.here(span)
        if place := self.place_at(span.start):
            for node in reversed(place.parents):
                if isinstance(node, ast.expr) and self.span(node) == span:
                    return node, place
        raise SourceError("left alone, as a fix does not fit", self.line_at(span.start))

    def place_at(self, offset: int) -> Place | None:
        """The last statement that begins at `offset` or before."""
        place, blocks = None, blocks_of(self.tree)
        while begun := [block for block in blocks if self.begin(block[0]) <= offset]:
            index = bisect_right(begun[-1], offset, key=self.begin) - 1
            place = self.place(begun[-1], index, place)
            blocks = blocks_of(place.node)
        return place

    def place(self, block: list[ast.stmt], index: int, parent: Place | None) -> Place:
        node = block[index]
        if node not in self._places:
            span = self.span(node)
            self._places[node] = self._by_span[span] = Place(node, span, block, index, parent)
        return self._places[node]

    def neighbour(self, place: Place, step: int) -> Place | None:
        index = place.index + step
        is_inside = 0 <= index < len(place.block)
        return self.place(place.block, index, place.parent) if is_inside else None

    def begin(self, node: ast.stmt) -> int:
        """Where a statement starts, with its decorators."""
        if isinstance(node, DEFINITIONS) and node.decorator_list:
            line = node.decorator_list[0].lineno
            while not self.line(line).lstrip().startswith("@"):
                line -= 1
            return self.text.index("@", self.line_start(line))
        return self.start(node)

    def starts_line(self, node: ast.stmt) -> bool:
        if self.text[self.line_start(node.lineno) : self.start(node)].strip():
            return False
        above = self.line(node.lineno - 1).strip() if node.lineno > 1 else ""
        is_continued = above.endswith("\\") and above[:-1].rstrip()[-1:] in (":", ";", "")
        return not is_continued or above.startswith("#")

    def owns_lines(self, place: Place) -> bool:
        """Whether no header, other statement or semicolon shares the statement's lines."""
        return self.starts_line(place.node) and bool(_LINE_REST.match(self.text, place.span.end))

    def lines(self, place: Place) -> Span:
        """A statement with the rest of its last line."""
        return Span(place.span.start, self.line_end(place.node.end_lineno or 0))

    def end_with_comments(self, place: Place) -> int:
        """The end of a statement's last line, or of the deeper comments right below it."""
        line, depth = place.node.end_lineno or 0, len(self.indent(place.node.lineno))
        while self.line(line + 1).lstrip().startswith("#") and len(self.indent(line + 1)) > depth:
            line += 1
        return self.line_end(line)

    def logical_line(self, offset: int) -> Span:
        """The logical line around `offset`, without its indentation and terminator."""
        place, wanted = self.place_at(offset), self.line_at(offset)
        if place and not blocks_of(place.node) and self.owns_lines(place):
            if wanted <= (place.node.end_lineno or 0):
                return self.lines(place)
        while place and not self.starts_line(place.node):
            place = self.neighbour(place, -1) or place.parent
        first = self.line_at(self.begin(place.node)) if place else 1
        while (after := first + line_count(self.text, self.line_start(first))) <= wanted:
            first = after
        start = self.line_end(first) - len(self.line(first).lstrip())
        return Span(start, self.line_end(after - 1))

    def indent_at(self, offset: int) -> str:
        return self.indent(self.line_at(offset))

    def indent_step(self, place: Place | None) -> str:
        """One level of indentation, as the code around a statement has it."""
        around = [outer.node for outer in place.outward()] if place else []
        for node in (*around, *self.tree.body):
            body = getattr(node, "body", None)
            if body and self.starts_line(body[0]):
                outer, inner = self.indent(node.lineno), self.indent(body[0].lineno)
                if inner.startswith(outer) and inner != outer:
                    return inner[len(outer) :]
        return "    "
