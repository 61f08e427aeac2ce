"""Removes statements that no longer do anything."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import takewhile

from torchmend_codemods.edits import Remove
from torchmend_codemods.transforms.code import Code, Place
from torchmend_codemods.transforms.steps import Job, Step, deleting, writing
from torchmend_codemods.transforms.tokens import comments


def plan(job: Job, edits: list[Remove]) -> Iterator[Step]:
    """A block keeps at least one statement, unless it is a plain `else`, which then goes too."""
    code = job.code
    places = sorted((code.statement(edit.statement) for edit in edits), key=lambda each: each.span)
    by_block: dict[int, list[Place]] = {}
    for place in filter(code.owns_lines, places):
        by_block.setdefault(id(place.block), []).append(place)
    for own in by_block.values():
        first, last = own[0], own[-1]
        if len(own) < len(first.block):
            yield from of_places(code, own)
            continue
        is_else = first.parent and isinstance(first.parent.node, ast.If)
        start, end = (
            code.line_start(first.node.lineno - 1),
            code.line_start((last.node.end_lineno or 0) + 1),
        )
        if (
            is_else
            and code.line(first.node.lineno - 1).strip() == "else:"
            and "#" not in code.text[start:end]
        ):
            yield deleting(code, start, end)
        else:
            yield from of_places(code, own[1:])


def of_places(code: Code, places: list[Place]) -> Iterator[Step]:
    """Take statements out with their lines. Their comments stay."""
    runs: list[list[int]] = []
    for place in places:
        first, last = place.node.lineno, place.node.end_lineno or 0
        if notes := comments(code.text[slice(*code.lines(place))]):
            yield writing(*code.lines(place), f"\n{code.indent(first)}".join(notes))
        elif runs and not code.text[code.line_start(runs[-1][1] + 1) : place.span.start].strip():
            runs[-1][1] = last
        else:
            runs.append([first, last])
    for first, last in runs:
        above, below = _blank_lines(code, first, -1), _blank_lines(code, last, 1)
        # Of the gaps on both sides the wider one stays, and none at the start of a block.
        is_first = first == 1 or code.line(first - 1).endswith(":")
        last += below if is_first else min(above, below)
        yield deleting(code, code.line_start(first), code.line_start(last + 1))


def _blank_lines(code: Code, line: int, direction: int) -> int:
    lines = range(line + direction, code.line_at(len(code.text)) if direction > 0 else 0, direction)
    return len(list(takewhile(lambda other: not code.line(other).strip(), lines)))
