"""Puts guarded statements in `with` blocks, or in such a block that stands next to them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import libcst as cst

from torchmend_codemods.edits import Guard, Span
from torchmend_codemods.transforms.calls import assignments_before_calls
from torchmend_codemods.transforms.code import Place
from torchmend_codemods.transforms.fragments import rewrite_statements
from torchmend_codemods.transforms.grouping import Groups
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting


class _Block(NamedTuple):
    indent: str
    step: str
    manager: str  # Its dotted name, where no block is joined.
    skipped: int  # Statements at the start that stay outside.
    joins_previous: bool
    joins_next: bool  # The text then ends with that block's header.


class WrapInBlock(cst.CSTTransformer):
    def __init__(self, block: _Block, prepares_lines: bool) -> None:
        super().__init__()
        self._block, self._prepares_lines = block, prepares_lines

    def on_visit(self, node: cst.CSTNode) -> bool:
        return False

    def leave_Module(self, _: cst.Module, run: cst.Module) -> cst.Module:
        block, footer = self._block, run.footer
        if self._prepares_lines:
            run = run.visit(PrepareLines(block))
        outside, inside = run.body[: block.skipped], run.body[block.skipped :]
        if block.joins_next:
            *inside, following = inside
            wrapper = cst.ensure_type(following, cst.With)
            header = cst.ensure_type(wrapper.body, cst.IndentedBlock).header
            body = cst.IndentedBlock(inside, header, block.step, wrapper.leading_lines)
            wrapper = wrapper.with_changes(body=body, leading_lines=[])
        else:
            body = cst.IndentedBlock(inside, indent=block.step, footer=footer)
            wrapper = cst.With([cst.WithItem(cst.Call(_dotted(block.manager)))], body)
        return run.with_changes(body=[*outside, wrapper], footer=[])


class PrepareLines(cst.CSTTransformer):
    """libcst would not indent a line after a backslash, and would indent a module's blank one."""

    def __init__(self, block: _Block) -> None:
        super().__init__()
        self._block = block

    def leave_Module(self, old: cst.Module, new: cst.Module) -> cst.Module:
        skipped = self._block.skipped
        return new.with_changes(body=[*old.body[:skipped], *new.body[skipped:]])

    def leave_EmptyLine(self, _: cst.EmptyLine, line: cst.EmptyLine) -> cst.EmptyLine:
        return line if line.comment else line.with_changes(indent=False)

    def leave_SimpleWhitespace(
        self, _: cst.SimpleWhitespace, space: cst.SimpleWhitespace
    ) -> cst.SimpleWhitespace:
        return space.with_changes(value=space.value.replace("\n", "\n" + self._block.step))


def _dotted(name: str) -> cst.BaseExpression:
    owner, _, last = name.rpartition(".")
    return cst.Attribute(_dotted(owner), cst.Name(last)) if owner else cst.Name(last)


def plan(job: Job, edits: list[Guard]) -> Iterator[Step]:
    by_mode: dict[str, list[Guard]] = defaultdict(list)
    for edit in edits:
        by_mode[f"torch.{edit.mode}"].append(edit)
    split = assignments_before_calls(job)
    guarded = {job.code.statement(edit.statement) for edit in edits}
    for manager, guards in sorted(by_mode.items()):
        for run in Groups(job.code, guards, split).runs():
            before, after = job.code.neighbour(run[0], -1), job.code.neighbour(run[-1], 1)
            if run[0] in split or before in guarded or not _is_block(job, before, manager):
                before = None
            if after in guarded or not _is_block(job, after, manager):
                after = None
            yield _step(job, run, manager, int(run[0] in split), before, after)


def _is_block(job: Job, place: Place | None, manager: str) -> bool:
    match place and place.node:
        case ast.With([ast.withitem(ast.Call(name, [], []), None)], [first, *_]) if place:
            return job.code.starts_line(first) and job.names.meaning(name, place) == manager
    return False


def _step(
    job: Job,
    run: list[Place],
    manager: str,
    skipped: int,
    before: Place | None,
    after: Place | None,
) -> Step:
    code = job.code
    start, end = run[0].span.start, code.end_with_comments(run[-1])
    indent, step = code.indent_at(start), code.indent_step(before or after or run[0])
    if before:
        start = code.end_with_comments(before)
    if after:
        header = code.logical_line(after.span.start)
        if before and (code.indent_step(after) != step or "#" in code.text[slice(*header)]):
            after = None
        else:
            end = header.end
    name = "_" if before or after else job.names.spell(manager, run[0])
    block = _Block(indent, step, name, skipped, bool(before), bool(after))
    return rewriting(Span(start, end), Level.BLOCK, partial(_wrap, block))


def _wrap(block: _Block, text: str) -> str:
    if block.joins_next:
        text += f"\n{block.indent}{block.step}pass"
    transformer = WrapInBlock(block, "\\\n" in text or ("\n\n" in text and not block.indent))
    if not block.joins_previous:
        return rewrite_statements(text, block.indent, transformer)
    # A stand-in for the previous block's body takes the first line, and goes with the header.
    wrapped = rewrite_statements("pass" + text, block.indent, transformer)
    return wrapped[wrapped.index(f"{block.step}pass\n") + len(f"{block.step}pass") :]
