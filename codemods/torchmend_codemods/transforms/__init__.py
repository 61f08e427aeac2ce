"""Carries out planned edits. Text outside them is never parsed or touched."""

from __future__ import annotations

from collections.abc import Iterable

from torchmend_codemods.edits import Change, Edit, Guard, ToCall, splice
from torchmend_codemods.source import Source
from torchmend_codemods.transforms.alignment import realignments
from torchmend_codemods.transforms.blocks import Block, blocks, wrap

_Step = Change | ToCall | Block


def carry_out(source: Source, edits: Iterable[Edit]) -> list[Change]:
    """The changes to the source, in order and apart, that the edits add up to."""
    unique = list(dict.fromkeys(edits))
    inner = [edit for edit in unique if not isinstance(edit, Guard)]
    guards = [edit for edit in unique if isinstance(edit, Guard)]
    steps: list[_Step] = [*inner, *realignments(source, inner), *blocks(source, guards)]
    steps.sort(key=_outer_first, reverse=True)
    return _changes(source, steps, len(source.text) + 1)


def _outer_first(step: _Step) -> tuple[int, bool, int, int, int, str]:
    nesting = [Block, ToCall, Change].index(type(step))
    # Lines that are added after nested statements close the inner one first.
    text = step.text if isinstance(step, Change) else ""
    depth = len(text) - len(text.lstrip()) if text.startswith("\n") else -text.startswith("@")
    is_import = text.startswith("import ")
    return step.start, step.end > step.start, -step.end, nesting, -depth - is_import, text


def _changes(source: Source, steps: list[_Step], end: int) -> list[Change]:
    """Take the steps that start before `end` off the stack, and nest each into its outer one."""
    changes: list[Change] = []
    while steps and steps[-1].start < end:
        step = steps.pop()
        assert not changes or changes[-1].end <= step.start, "edits overlap"
        newline = source.newline(step.start)
        if isinstance(step, Change):
            changes.append(step._replace(text=step.text.replace("\n", newline)))
            continue
        text = splice(source.text, _changes(source, steps, step.end), step.start, step.end)
        if isinstance(step, Block):
            text = wrap(text, step, newline)
        else:
            # libcst takes longer to import than most runs take altogether.
            from torchmend_codemods.transforms.calls import to_call

            text = to_call(text, step)
        changes.append(Change(step.start, step.end, text))
    return changes
