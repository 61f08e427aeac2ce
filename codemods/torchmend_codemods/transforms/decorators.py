"""Runs a whole function under `no_grad`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

import libcst as cst

from torchmend_codemods.edits import Decorate
from torchmend_codemods.transforms.fragments import (
    StatementTransformer,
    parse_expression,
    rewrite_statements,
)
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting


class AddDecorator(StatementTransformer):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._decorator = cst.Decorator(cst.Call(parse_expression(name)))

    def leave_FunctionDef(self, _: cst.FunctionDef, node: cst.FunctionDef) -> cst.FunctionDef:
        return node.with_changes(decorators=[*node.decorators, self._decorator])


def plan(job: Job, edits: list[Decorate]) -> Iterator[Step]:
    code = job.code
    for edit in edits:
        place = code.statement(edit.function)
        assert isinstance(place.node, (ast.FunctionDef, ast.AsyncFunctionDef))
        header, indent = code.logical_line(place.span.start), code.indent_at(place.span.start)
        body = f"\n{indent} pass" if code.start(place.node.body[0]) > header.end else ""
        transformer = AddDecorator(job.names.spell("torch.no_grad", place))
        yield rewriting(header, Level.BLOCK, partial(_decorate, transformer, indent, body))


def _decorate(transformer: AddDecorator, indent: str, body: str, header: str) -> str:
    return rewrite_statements(header + body, indent, transformer).removesuffix(body)
