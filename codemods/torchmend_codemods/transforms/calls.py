"""An assignment to `.data` becomes a method call."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import partial

import libcst as cst

from torchmend_codemods.edits import Read, Span, ToCall
from torchmend_codemods.transforms.code import Place
from torchmend_codemods.transforms.fragments import (
    StatementTransformer,
    code_of,
    method_call,
    rewrite_statements,
    stands_alone,
    with_parentheses,
    without_parentheses,
)
from torchmend_codemods.transforms.steps import Job, Level, Step, rewriting

_NEEDS_PARENTHESES = (cst.Tuple, cst.Yield, cst.GeneratorExp, cst.NamedExpr)
_PLURAL = re.compile(r"((?<=bias)es|(?<![aisu])s)?(_list|_dict)?$")
_Assignment = cst.Assign | cst.AnnAssign | cst.AugAssign


class AssignmentToCall(StatementTransformer):
    def __init__(self, edit: ToCall) -> None:
        super().__init__()
        self._edit = edit

    def leave_Assign(self, original_node: cst.CSTNode, updated_node: _Assignment) -> cst.Expr:
        assert updated_node.value
        return _call(self._edit, _targets(updated_node)[0], updated_node.value)

    leave_AugAssign = leave_AnnAssign = leave_Assign


class ValueFirst(StatementTransformer):
    """Takes targets out of an assignment, and serves them in statements that follow it."""

    def __init__(self, edit: ToCall, names: list[str | None], is_plain: bool) -> None:
        super().__init__()
        self._edit = edit
        self._names = iter(names)  # For each target the name of its value, or None if it stays.
        self._is_plain = is_plain  # Those names exist already.
        self._following: list[cst.BaseSmallStatement] = []

    def leave_SimpleStatementLine(
        self, _: cst.SimpleStatementLine, line: cst.SimpleStatementLine
    ) -> cst.FlattenSentinel[cst.BaseStatement]:
        node = line.body[0]
        assert isinstance(node, _Assignment) and node.value
        targets = [(old, self._take_out(old)) for old in _targets(node)]
        kept = [new for old, new in targets if new is old or not self._is_plain]
        statements = self._following
        if kept:
            statements.insert(0, cst.Assign([cst.AssignTarget(new) for new in kept], node.value))
        first, *rest = statements
        lines = [cst.SimpleStatementLine([statement]) for statement in rest]
        return cst.FlattenSentinel([line.with_changes(body=[first]), *lines])

    def _take_out(self, target: cst.BaseExpression) -> cst.BaseAssignTargetExpression:
        assert isinstance(target, cst.BaseAssignTargetExpression)
        if isinstance(target, (cst.Tuple, cst.List)):
            values = [self._take_out(element.value) for element in target.elements]
            pairs = list(zip(target.elements, values, strict=True))
            if all(element.value is value for element, value in pairs):
                return target
            return target.with_changes(elements=[e.with_changes(value=v) for e, v in pairs])
        if (name := next(self._names)) is None:
            return target
        if isinstance(target, cst.Attribute) and target.attr.value == "data":
            self._following.append(_call(self._edit, target, cst.Name(name)))
        else:
            self._following.append(cst.Assign([cst.AssignTarget(target)], cst.Name(name)))
        return cst.Name(name)


def _targets(node: _Assignment) -> list[cst.BaseAssignTargetExpression]:
    return [each.target for each in node.targets] if isinstance(node, cst.Assign) else [node.target]


def _call(edit: ToCall, target: cst.BaseExpression, value: cst.BaseExpression) -> cst.Expr:
    is_data = isinstance(target, cst.Attribute) and target.attr.value == "data"
    receiver = cst.ensure_type(target, cst.Attribute).value if is_data else target
    if target.lpar and not stands_alone(code_of(receiver)):
        receiver = with_parentheses(receiver)
    if edit.detach:
        receiver = method_call(receiver, "detach")
    if isinstance(value, _NEEDS_PARENTHESES):
        value = with_parentheses(value)
    if len(value.lpar) <= isinstance(value, _NEEDS_PARENTHESES):
        return cst.Expr(method_call(receiver, edit.method, [cst.Arg(value)]))
    # The call's parentheses take over, with the comments and line breaks inside them.
    closing = value.rpar[-1].whitespace_before
    argument = cst.Arg(without_parentheses(value), whitespace_after_arg=closing)
    call = method_call(receiver, edit.method, [argument])
    return cst.Expr(call.with_changes(whitespace_before_args=value.lpar[0].whitespace_after))


def plan(job: Job, edits: list[ToCall]) -> Iterator[Step]:
    for edit in edits:
        span, indent = job.code.here(edit.statement), ""
        transformer: StatementTransformer = AssignmentToCall(edit)
        if edit.value_first:
            place = job.code.statement(edit.statement)
            span, indent = job.code.lines(place), job.code.indent_at(span.start)
            plain = _plain_names(job, place)
            transformer = ValueFirst(edit, plain or _temporaries(job, place), bool(plain))
        rewrite = partial(rewrite_statements, indent=indent, transformer=transformer)
        yield rewriting(span, Level.STATEMENT, rewrite)


def assignments_before_calls(job: Job) -> set[Place]:
    """The statements that leave an assignment in front of their calls."""
    edits = (edit for edit in job.edits if isinstance(edit, ToCall) and edit.value_first)
    places = (job.code.statement(edit.statement) for edit in edits)
    return {place for place in places if None in (_plain_names(job, place) or [None])}


def _leaves(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, (ast.Tuple, ast.List)):
        for element in target.elts:
            yield from _leaves(element.value if isinstance(element, ast.Starred) else element)
    else:
        yield target


def _sides(place: Place) -> tuple[list[ast.expr], ast.expr]:
    node = place.node
    assert isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value
    return node.targets if isinstance(node, ast.Assign) else [node.target], node.value


def _taken_out(targets: list[ast.expr]) -> dict[ast.expr, bool]:
    """For each target whether it moves: `.data` does, and what would rebind an earlier one."""
    moves, used = {}, set[str]()
    for leaf in (leaf for target in targets for leaf in _leaves(target)):
        moves[leaf] = (isinstance(leaf, ast.Attribute) and leaf.attr == "data") or (
            bool(used) and ast.unparse(leaf) in used
        )
        if moves[leaf] and (len(targets) > 1 or leaf is not targets[0]):
            used.update(ast.unparse(node) for node in ast.walk(leaf) if isinstance(node, ast.expr))
    return moves


def _plain_names(job: Job, place: Place) -> list[str | None] | None:
    """The names that hold the values already, if no temporary is needed."""
    targets, value = _sides(place)
    moves = _taken_out(targets)
    rebound = {leaf.id for leaf in moves if isinstance(leaf, ast.Name)}
    values = dict.fromkeys(targets, value)
    if isinstance(value, ast.Tuple) and all(moves.values()) and len(targets) == 1:
        if isinstance(targets[0], ast.Tuple) and len(targets[0].elts) == len(value.elts):
            values = dict(zip(targets[0].elts, value.elts, strict=True))
    names = [_name(job, values.get(leaf)) if moves[leaf] else None for leaf in moves]
    pairs = zip(names, moves.values(), strict=True)
    return names if all(name and name not in rebound for name, moved in pairs if moved) else None


def _name(job: Job, value: ast.expr | None) -> str | None:
    """The plain name that `value` is, after the edits inside it."""
    if value is None or not (name := getattr(getattr(value, "value", value), "id", None)):
        return None
    inside = _edits_in(job, job.code.span(value))
    if isinstance(value, ast.Name):
        return None if inside else value.id
    return str(name) if inside == [Read(job.code.span(value), detach=False)] else None


def _edits_in(job: Job, span: Span) -> list[object]:
    return [edit for start in range(*span) for edit in job.expression_edits.get(start, ())]


def _temporaries(job: Job, place: Place) -> list[str | None]:
    names: list[str | None] = []
    for leaf, moves in _taken_out(_sides(place)[0]).items():
        candidates = (f"new_{_noun(leaf)}", "new_value", "new_data")
        names.append(job.names.temporary(place, candidates, names) if moves else None)
    return names


def _noun(node: ast.expr) -> str:
    is_item = False
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        is_item = is_item or isinstance(node, ast.Subscript)
        if isinstance(node, ast.Attribute) and node.attr != "data":
            break
        node = node.value
    name = getattr(node, "attr", None) or getattr(node, "id", "self")
    name = _PLURAL.sub("", name) if is_item else name
    return re.sub(r"^(new(_|$)|_|self$)+", "", name) or "value"
