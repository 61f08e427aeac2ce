"""Gives statements that share a line with a header or with each other lines of their own."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import partial

import libcst as cst

from torchmend_codemods.edits import Span
from torchmend_codemods.transforms.code import Code, Place, blocks_of
from torchmend_codemods.transforms.fragments import StatementTransformer, rewrite_statements
from torchmend_codemods.transforms.steps import Level, Step, rewriting


class OnePerLine(StatementTransformer):
    def __init__(self, step: str) -> None:
        super().__init__()
        self._step = step

    def leave_SimpleStatementLine(
        self, _: cst.SimpleStatementLine, line: cst.SimpleStatementLine
    ) -> cst.FlattenSentinel[cst.BaseStatement]:
        return cst.FlattenSentinel(_split(line))

    def leave_SimpleStatementSuite(
        self, _: cst.SimpleStatementSuite, suite: cst.SimpleStatementSuite
    ) -> cst.IndentedBlock:
        return cst.IndentedBlock(_split(suite), indent=self._step)


def _split(
    line: cst.SimpleStatementLine | cst.SimpleStatementSuite,
) -> list[cst.SimpleStatementLine]:
    *others, last = (each.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for each in line.body)
    return [
        *(cst.SimpleStatementLine([statement]) for statement in others),
        cst.SimpleStatementLine([last], trailing_whitespace=line.trailing_whitespace),
    ]


def plan(code: Code, places: Iterable[Place]) -> Iterator[Step]:
    crowded = (p for p in places if not code.owns_lines(p) and not blocks_of(p.node))
    for line, place in {code.logical_line(p.span.start): p for p in crowded}.items():
        start, header = line.start, ""
        if _follows_header(code, place.block[0], line):
            # A stand-in spares libcst the header, which may be an `else` or a `case`.
            start, header = code.text.rindex(":", start, code.start(place.block[0])), "if 1"
        rewrite = partial(_unfold, header, code.indent_at(line.start), code.indent_step(place))
        yield rewriting(Span(start, line.end), Level.LINE, rewrite)


def _follows_header(code: Code, first: ast.stmt, line: Span) -> bool:
    return code.start(first) > line.start and ":" in code.text[line.start : code.start(first)]


def _unfold(header: str, indent: str, step: str, text: str) -> str:
    return rewrite_statements(header + text, indent, OnePerLine(step)).removeprefix(header)
