"""Turns one assignment into a method call, with libcst."""

from __future__ import annotations

import libcst as cst

from torchmend_codemods.edits import ToCall

_NEEDS_PARENTHESES = (cst.Tuple, cst.Yield, cst.GeneratorExp)


class AssignmentToCall(cst.CSTTransformer):
    def __init__(self, edit: ToCall) -> None:
        super().__init__()
        self._edit = edit

    def on_visit(self, node: cst.CSTNode) -> bool:
        return not isinstance(node, cst.BaseSmallStatement)

    def leave_Assign(self, original_node: cst.Assign, updated_node: cst.Assign) -> cst.Expr:
        return self._call(updated_node.targets[0].target, updated_node.value)

    def leave_AugAssign(
        self, original_node: cst.AugAssign, updated_node: cst.AugAssign
    ) -> cst.Expr:
        return self._call(updated_node.target, updated_node.value)

    def leave_AnnAssign(
        self, original_node: cst.AnnAssign, updated_node: cst.AnnAssign
    ) -> cst.Expr:
        assert updated_node.value
        return self._call(updated_node.target, updated_node.value)

    def _call(self, target: cst.BaseExpression, value: cst.BaseExpression) -> cst.Expr:
        receiver = target.value if isinstance(target, cst.Attribute) else target
        if self._edit.detach:
            receiver = cst.Call(cst.Attribute(receiver, cst.Name("detach")))
        call = cst.Call(cst.Attribute(receiver, cst.Name(self._edit.method)))
        if isinstance(value, _NEEDS_PARENTHESES) and not value.lpar:
            value = value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        argument = cst.Arg(value)
        if len(value.lpar) > isinstance(value, _NEEDS_PARENTHESES):
            # The call's parentheses take over, with the comments and line breaks inside them.
            call = call.with_changes(whitespace_before_args=value.lpar[0].whitespace_after)
            bare = value.with_changes(lpar=value.lpar[1:], rpar=value.rpar[:-1])
            argument = cst.Arg(bare, whitespace_after_arg=value.rpar[-1].whitespace_before)
        return cst.Expr(call.with_changes(args=[argument]))


def to_call(statement: str, edit: ToCall) -> str:
    return cst.parse_module(statement).visit(AssignmentToCall(edit)).code
