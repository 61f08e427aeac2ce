"""`x.data` becomes `x` or `x.detach()`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

import libcst as cst

from torchmend_codemods.edits import Read
from torchmend_codemods.transforms.fragments import (
    code_of,
    method_call,
    parse_expression,
    transformed,
)
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting


class DropData(cst.CSTTransformer):
    def __init__(self, detach: bool) -> None:
        super().__init__()
        self._detach = detach

    def on_visit(self, node: cst.CSTNode) -> bool:
        return False

    def leave_Attribute(self, _: cst.Attribute, node: cst.Attribute) -> cst.BaseExpression:
        if not self._detach:
            return node.value
        call = method_call(node.value, "detach")
        return call.with_changes(func=call.func.with_changes(dot=node.dot))


def plan(job: Job, edits: list[Read]) -> Iterator[Step]:
    # Where two fixes disagree, `detach()` is the exact one.
    edits = [edit for edit in edits if edit.detach or Read(edit.node, True) not in job.edits]
    for edit in edits:
        yield rewriting(job.code.here(edit.node), Level.ATTRIBUTE, partial(_rewrite, edit.detach))


@lru_cache(maxsize=1024)
def _rewrite(detach: bool, text: str) -> str:
    return code_of(transformed(parse_expression(text), DropData(detach)))
