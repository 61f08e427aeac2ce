"""Carries out planned edits with libcst, which sees only the code that changes.

Each kind of edit has a module with a transformer, and a `plan` that says which spans to run it on.
To add a kind, write such a module and enter it in `_KINDS`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from torchmend_codemods.edits import (
    Change,
    Edit,
    Guard,
    KeepValue,
    Read,
    Remove,
    Replace,
    Span,
    Stack,
    ToCall,
    compose,
    splice,
    trimmed,
)
from torchmend_codemods.style import style_of
from torchmend_codemods.transforms import (
    blocks,
    calls,
    continuations,
    fstrings,
    imports,
    reads,
    removals,
    replacements,
    stacks,
    unfolding,
    values,
)
from torchmend_codemods.transforms.checking import check_result
from torchmend_codemods.transforms.code import Code
from torchmend_codemods.transforms.formatting import formatted
from torchmend_codemods.transforms.steps import Job, Step, run_steps


class _Kind(NamedTuple):
    plan: Callable[[Job, list[Any]], Iterable[Step]]
    # The statements that an edit needs on lines of their own.
    own_lines: Callable[[Any], Iterable[Span]] = lambda edit: ()


_KINDS: dict[type, _Kind] = {
    Read: _Kind(reads.plan),
    Replace: _Kind(replacements.plan),
    KeepValue: _Kind(values.plan),
    ToCall: _Kind(calls.plan, lambda edit: [edit.statement] * edit.value_first),
    Guard: _Kind(blocks.plan, lambda edit: [edit.statement]),
    Remove: _Kind(removals.plan),
    Stack: _Kind(stacks.plan, stacks.own_lines),
}


def carry_out(
    text: str,
    edits: Iterable[Edit],
    path: str | None,
    tree: ast.Module | None,
    exported: Container[str],
) -> list[Change]:
    """The changes to `text`, in order and apart, that the edits add up to."""
    code, unique = Code(text, tree), dict.fromkeys(edits)
    crowded = [span for edit in unique for span in _KINDS[type(edit)].own_lines(edit)]
    unfolded = run_steps(code, unfolding.plan(code, map(code.statement, crowded)))
    job = Job(code.laid_out(splice(text, unfolded)) if unfolded else code, unique.keys())
    steps: list[Step] = []
    for kind, (plan, _) in _KINDS.items():
        steps += plan(job, [edit for edit in unique if type(edit) is kind])
    expressions = [edit.node for edit in unique if isinstance(edit, (Read, Replace))]
    steps += fstrings.keep_labels(job.code, expressions)
    steps += [*continuations.plan(job.code, steps), *imports.additions(job)]
    changes = compose(unfolded, job.code.text, run_steps(job.code, steps))
    check_result(code, changes)
    if not (path or "").endswith(("__init__.py", ".ipynb")):
        changes = imports.without_unused(code, changes, exported)
    if path:
        changes = formatted(code, changes, style_of(path))
    changes = [trimmed(text, change) for change in changes]
    return [change for change in changes if change.text or change.start < change.end]
