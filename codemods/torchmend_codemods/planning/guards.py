"""The edits that run a statement without autograd."""

from __future__ import annotations

import ast
from functools import partial

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.graphs.gradmode import grad_is_off
from torchmend_codemods.analysis.sites import Form
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.edits import Change, Edit, Guard, Place
from torchmend_codemods.planning import places
from torchmend_codemods.planning.torch_name import torch_name

_MAX_HOISTED = 12


def decoration(facts: Facts, scope: Scope) -> list[Edit]:
    """The edits that put a whole optimizer step under no_grad; none where that is not done."""
    return facts.once(("decoration", scope), partial(_decoration, facts, scope))


def _decoration(facts: Facts, scope: Scope) -> list[Edit]:
    function = scope.node
    closure_calls = facts.optimizers.closure_calls(scope)
    if closure_calls is None or not isinstance(function, ast.FunctionDef):
        return []
    writes = (*facts.sites(Form.WRITE), *facts.sites(Form.ASSIGNMENT))
    own = [site for site in writes if scope_of(site.node) is scope and not grad_is_off(site.node)]
    torch = torch_name(function)
    if not own or any(facts.liveness.of_write(s.node, s.receiver).obstacle for s in own):
        return []
    edits: list[Edit] = [*torch.edits, *places.lines_before(function, [f"@{torch.name}.no_grad()"])]
    for call in closure_calls:
        edits += _block(call, f"with {torch.name}.enable_grad():")
    return edits


def runs_without_grad(facts: Facts, node: ast.AST) -> bool:
    """Whether autograd is off at `node` once its function's `decoration` is applied."""
    if grad_is_off(node):
        return True
    return not syntax.is_deferred(node) and bool(decoration(facts, scope_of(node)))


def can_guard(facts: Facts, statement: ast.stmt) -> bool:
    """Whether `no_grad` takes away no graph that the statement's calls may need."""
    return runs_without_grad(facts, statement) or facts.grad_mode.can_turn_off(statement)


def no_grad(facts: Facts, statement: ast.stmt) -> list[Edit]:
    if runs_without_grad(facts, statement):
        return decoration(facts, scope_of(statement))
    torch = torch_name(statement)
    header = f"with {torch.name}.no_grad():"
    *breaks, guard = _block(statement, header)
    assert isinstance(guard, Guard)
    before, after = (_open_block(statement, step, header) for step in (-1, 1))
    guard = guard._replace(parents=_parents(facts, statement), before=before, after=after)
    return [*torch.edits, *breaks, guard]


def no_grad_after(facts: Facts, statement: ast.stmt, lines: list[str]) -> list[Edit]:
    """Add lines that run without autograd after the statement."""
    if runs_without_grad(facts, statement):
        return [*decoration(facts, scope_of(statement)), *places.lines_after(statement, lines)]
    torch, step = torch_name(statement), places.indent_step(statement)
    block = [f"with {torch.name}.no_grad():", *(step + line for line in lines)]
    return [*torch.edits, *places.lines_after(statement, block)]


def _block(statement: ast.stmt, header: str) -> list[Change | Guard]:
    guard = Guard(places.place(statement), header, places.indent_step(statement))
    return [*places.own_line(statement), guard]


def _open_block(statement: ast.stmt, step: int, header: str) -> Place | None:
    """The neighbour, if it is a block with the same header that the statement can join."""
    other, source = places.neighbour(statement, step), places.source_of(statement)
    if not isinstance(other, ast.With) or source.line(other.lineno).strip() != header:
        return None
    first, second = (other, statement) if step < 0 else (statement, other)
    inner = places.indent_of(statement) + places.indent_step(statement)
    touches = second.lineno - (first.end_lineno or 0) == 1
    fits = source.indent(other.body[0].lineno) == inner and not places.own_line(other.body[-1])
    return places.place(other) if touches and fits else None


def _parents(facts: Facts, statement: ast.stmt) -> tuple[Place, ...]:
    found = []
    for outer in syntax.ancestors(statement):
        if not isinstance(outer, (ast.If, ast.For)) or len(outer.body) > _MAX_HOISTED:
            break
        if isinstance(outer, ast.For):
            # The rows of a tensor, taken under no_grad, could outlive the loop.
            head, is_safe = outer.iter, facts.inference.value(outer.iter).kind is Kind.CONTAINER
        else:
            head, is_safe = outer.test, True
        if not is_safe or not facts.grad_mode.can_turn_off(head):
            break
        found.append(places.place(outer))
    return tuple(found)
