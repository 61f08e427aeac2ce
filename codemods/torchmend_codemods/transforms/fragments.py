"""Parsing and printing pieces of a file with libcst."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import libcst as cst

from torchmend_codemods.errors import SourceError

_PLAIN = cst.Module([])
_HOLDER = "if 1:\n"


class StatementTransformer(cst.CSTTransformer):
    """Sees statements, but not the expressions in them, which may nest deeply."""

    def on_visit(self, node: cst.CSTNode) -> bool:
        is_holder = isinstance(node, (cst.Module, cst.BaseStatement, cst.BaseSuite))
        return is_holder and super().on_visit(node)


def rewrite_statements(text: str, indent: str, transformer: cst.CSTTransformer) -> str:
    """Transform statements that stand at `indent`, which their first line comes without.

    The transformer sees them as a module. libcst moves their other lines along with them.
    """
    module = _parse(f"{_HOLDER}{indent}{text}\n" if indent else f"{text}\n")
    if not indent:
        first, *rest = module.body
        first = first.with_changes(leading_lines=[*module.header, *first.leading_lines])
        return module.with_changes(header=[], body=[first, *rest]).visit(transformer).code[:-1]
    holder = cst.ensure_type(module.body[0], cst.If)
    block = cst.ensure_type(holder.body, cst.IndentedBlock)
    run = module.with_changes(body=block.body, footer=block.footer).visit(transformer)
    holder = holder.with_changes(body=block.with_changes(body=run.body, footer=run.footer))
    return module.with_changes(body=[holder]).code[len(_HOLDER) : -1].removeprefix(indent)


def parse_expression(text: str) -> cst.BaseExpression:
    """Parse an expression that may rely on brackets around it for its line breaks."""
    is_starred = text.startswith("*")
    line = cst.ensure_type(
        _parse(f"[{text}]\n" if is_starred else f"({text})\n").body[0], cst.SimpleStatementLine
    )
    node = cst.ensure_type(line.body[0], cst.Expr).value
    if is_starred:
        return cst.ensure_type(cst.ensure_type(node, cst.List).elements[0], cst.StarredElement)
    return without_parentheses(node)


def transformed(node: cst.BaseExpression, transformer: cst.CSTTransformer) -> cst.BaseExpression:
    result = node.visit(transformer)
    assert isinstance(result, cst.BaseExpression)
    return result


def code_of(node: cst.CSTNode) -> str:
    return _PLAIN.code_for_node(node)


def method_call(
    receiver: cst.BaseExpression, method: str, arguments: Sequence[cst.Arg] = ()
) -> cst.Call:
    return cst.Call(cst.Attribute(receiver, cst.Name(method)), arguments)


def with_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def without_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    """`node` without its outermost pair."""
    return node.with_changes(lpar=node.lpar[1:], rpar=node.rpar[:-1])


def stands_alone(expression: str) -> bool:
    """Whether an expression needs no brackets around it for its line breaks."""
    try:
        return "\n" not in expression or bool(ast.parse(expression, mode="eval"))
    except SyntaxError:
        return False


def _parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError):
        shown = text.removeprefix(_HOLDER).strip().partition("\n")[0]
        raise SourceError(f"left alone, as libcst cannot read `{shown}`") from None
