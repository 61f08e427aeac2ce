"""The edits that run a statement with autograd off."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.ir import Op
from torchmend_codemods.edits import Edit, GradMode, Guard, Span


def guard(facts: Facts, op: Op, mode: GradMode = "no_grad") -> list[Edit]:
    """Put the statement of `op` in that mode, unless it is in one that serves."""
    current = facts.program.operations.certain_mode(op)
    if current in (mode, "inference_mode"):
        return []
    return [Guard(facts.span(op.statement), mode, _parents(facts, op, mode))]


def _parents(facts: Facts, op: Op, mode: GradMode) -> tuple[Span, ...]:
    """The `if` and `for` statements around it whose headers may move into the block too."""
    body, purity, found = op.function.body, facts.analysis.purity, []
    statement = op.statement
    while isinstance(statement := body.outer.get(statement), (ast.If, ast.For)):
        head = statement.iter if isinstance(statement, ast.For) else statement.test
        if isinstance(statement, ast.For) and not _is_collection(facts, body.at[head]):
            break
        is_plain = purity.allows_no_grad if mode == "no_grad" else purity.allows_inference_mode
        if not is_plain(head, op.function):
            break
        found.append(facts.span(statement))
    return tuple(found)


def _is_collection(facts: Facts, iterable: Op) -> bool:
    """Not a tensor, whose rows would outlive the loop, nor a generator, which runs code."""
    program = facts.program
    if program.symbols.callee(iterable) in ("zip", "enumerate"):
        return all(_is_collection(facts, each) for each in iterable.args[1:])
    is_listing = iterable.method.endswith(("parameters", "buffers", "modules", "children"))
    is_range = program.symbols.callee(iterable) == "range"
    return is_listing or is_range or isinstance(iterable.node, (ast.List, ast.Tuple))
