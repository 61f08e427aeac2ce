"""`x.data = x.data.zero_()` loses its target."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import libcst as cst

from torchmend_codemods.edits import KeepValue
from torchmend_codemods.transforms.fragments import (
    StatementTransformer,
    code_of,
    rewrite_statements,
    stands_alone,
    without_parentheses,
)
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting


class DropTarget(StatementTransformer):
    def leave_Assign(
        self, original_node: cst.CSTNode, updated_node: cst.Assign | cst.AnnAssign
    ) -> cst.Expr:
        value = updated_node.value
        assert value
        if isinstance(value, cst.Call):
            bare = without_parentheses(value)
            if stands_alone(code_of(bare)):
                return cst.Expr(bare)
        return cst.Expr(value)

    leave_AnnAssign = leave_Assign


def plan(job: Job, edits: list[KeepValue]) -> Iterator[Step]:
    rewrite = partial(rewrite_statements, indent="", transformer=DropTarget())
    for edit in edits:
        yield rewriting(job.code.here(edit.statement), Level.STATEMENT, rewrite)
