"""An expression becomes a template that is filled with its parts."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from functools import partial

import libcst as cst

from torchmend_codemods.edits import Replace, Span
from torchmend_codemods.transforms.code import Code, Place
from torchmend_codemods.transforms.fragments import (
    code_of,
    parse_expression,
    stands_alone,
    transformed,
    with_parentheses,
)
from torchmend_codemods.transforms.fstrings import fields_around
from torchmend_codemods.transforms.precedence import needs_parentheses
from torchmend_codemods.transforms.steps import Inner, Job, Level, Step

_HOLE = re.compile(r"\{(\d+)\}")
_TORCH_NAME = re.compile(r"torch(\.\w+)*")
_CLOSING = re.compile(r"\s*\)")


class Substitute(cst.CSTTransformer):
    """Replaces plain and dotted names."""

    def __init__(self, values: Mapping[str, cst.BaseExpression]) -> None:
        super().__init__()
        self._values = values

    def leave_Name(self, old: cst.Name, new: cst.Name) -> cst.BaseExpression:
        return self._values.get(old.value, new)

    def leave_Attribute(self, old: cst.Attribute, new: cst.Attribute) -> cst.BaseExpression:
        return self._values.get(code_of(old), new)


class Template:
    """An expression with numbered holes, in the names that `place` has for torch."""

    def __init__(self, job: Job, template: str, place: Place) -> None:
        self._text = _HOLE.sub(r"_hole_\1", template)
        self._spelled: dict[str, cst.BaseExpression] = {}
        self._slots: list[tuple[ast.Name, ast.AST]] = []
        pending: list[ast.AST] = [ast.parse(self._text, mode="eval")]
        for parent in pending:
            for node in ast.iter_child_nodes(parent):
                name = ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute)) else ""
                if _TORCH_NAME.fullmatch(name):
                    self._spelled[name] = parse_expression(job.names.spell(name, place))
                elif isinstance(node, ast.Name):
                    self._slots.append((node, parent))
                else:
                    pending.append(node)

    def filled(self, parts: list[str]) -> cst.BaseExpression:
        values = {f"_hole_{number}": parse_expression(part) for number, part in enumerate(parts)}
        for slot, parent in self._slots:
            if slot.id in values and needs_parentheses(values[slot.id], slot, parent):
                values[slot.id] = with_parentheses(values[slot.id])
        return transformed(parse_expression(self._text), Substitute(values | self._spelled))


def plan(job: Job, edits: list[Replace]) -> Iterator[Step]:
    code = job.code
    for edit in edits:
        node, place = code.expression(edit.node)
        text = edit.template
        for field in fields_around(node, place):
            # Before Python 3.12, a field cannot hold the quotes of its string.
            is_double = code.code(place.parents[field]).endswith('"')  # type: ignore[arg-type]
            text = text.replace(*("\"'" if is_double else "'\""))
        parts = [code.here(part) for part in edit.parts]
        level = Level.AROUND_EXPRESSION if edit.node in edit.parts else Level.EXPRESSION
        run = partial(_replace, code, node, place.parents[node], Template(job, text, place), parts)
        yield Step(code.span(node), level, run)


def _replace(
    code: Code, node: ast.expr, parent: ast.AST, template: Template, parts: list[Span], inner: Inner
) -> str:
    new = template.filled([inner(part) for part in parts])
    text, (start, end) = code_of(new), code.span(node)
    before = code.text[max(start - 200, 0) : start].rstrip()
    if before.endswith("(") and _CLOSING.match(code.text, end):
        if not isinstance(parent, ast.Call):
            return text
    elif not stands_alone(text) and stands_alone(code.code(node)):
        return f"({text})"
    is_brace = isinstance(parent, ast.FormattedValue) and text.startswith("{")
    return f"({text})" if is_brace or needs_parentheses(new, node, parent) else text
