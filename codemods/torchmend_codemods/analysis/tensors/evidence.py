"""What the code around a variable says about it: type tests, and how it is used."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.syntax import dotted, parent

_NEVER_TENSORS = (
    ast.Constant,
    ast.JoinedStr,
    ast.Dict,
    ast.DictComp,
    ast.ListComp,
    *syntax.DISPLAYS,
)
_FOREIGN_MEMBERS = vocab.words("""
    keys items get update pop append extend copy astype decode encode strip lower upper startswith
    endswith tobytes columns iloc loc
""")


def outcome_at(test: ast.Call, use: ast.expr) -> bool | None:
    """What `test` returned, where reaching `use` shows it."""
    rebound = scope_of(use).reaching(use)
    if any(syntax.begin(test) < binding.when <= syntax.begin(use) for binding in rebound):
        return None
    for condition, holds in _conditions(test, use):
        for part, result in _implied(condition, holds):
            if part is test:
                return result
    return None


def _conditions(test: ast.Call, use: ast.expr) -> Iterator[tuple[ast.expr, bool]]:
    """The conditions around `test` that are decided at `use`."""
    node: ast.AST = test
    while isinstance(node, ast.expr):
        outer = parent(node)
        after = syntax.begin(use) >= syntax.finish(node)
        if isinstance(outer, ast.BoolOp) and after and syntax.contains(outer, use):
            yield node, isinstance(outer.op, ast.And)
        elif isinstance(outer, ast.IfExp) and node is outer.test:
            if syntax.contains(outer, use) and not syntax.contains(node, use):
                yield node, syntax.contains(outer.body, use)
        elif isinstance(outer, ast.comprehension) and node in outer.ifs:
            if syntax.contains(parent(outer), use) and not syntax.contains(node, use):
                yield node, True
        elif isinstance(outer, (ast.If, ast.Assert)) and after:
            if isinstance(outer, ast.If) and syntax.contains(outer, use):
                yield node, syntax.in_block(outer.body, use)
            elif syntax.in_block(syntax.block_of(outer), use):
                if isinstance(outer, ast.Assert):
                    yield node, True
                elif syntax.jumps(outer.body):
                    yield node, False
        node = outer


def _implied(condition: ast.expr, holds: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        yield from _implied(condition.operand, not holds)
    elif isinstance(condition, ast.BoolOp):
        if holds == isinstance(condition.op, ast.And):
            for part in condition.values:
                yield from _implied(part, holds)
    else:
        yield condition, holds


def shows_tensor(use: ast.expr) -> bool:
    """Whether this use of a variable works only on a tensor."""
    outer = parent(use)
    if isinstance(outer, ast.Attribute):
        if outer.attr in ("size", "backward"):
            call = syntax.call_of(outer)
            return call is not None and (outer.attr == "size" or not call.args)
        return (outer.attr in vocab.TENSOR_ONLY or outer.attr == "clone") and syntax.is_load(outer)
    call = syntax.call_taking(use)
    name = syntax.last_name(call.func) if call else ""
    takes_any = name in ("save_for_backward", "mv", "mm", "bmm") and call and use in call.args
    if takes_any or call is None or call.args[:1] != [use]:
        return bool(takes_any)
    if dotted(call.func).startswith(("torch.", "F.", "nn.init.")):
        return name in vocab.LIKE_FACTORIES or name in vocab.TENSOR_METHODS - vocab.ALIASING
    return name in vocab.LIKE_METHODS or name == "copy_"


def shows_packed(use: ast.expr) -> bool:
    call = syntax.call_taking(use)
    unpacked = call is not None and syntax.last_name(call.func) == "pad_packed_sequence"
    return unpacked or syntax.member_of(use) in ("batch_sizes", "sorted_indices")


def shows_network(use: ast.expr) -> bool:
    return syntax.member_of(use) in ("parameters", "named_parameters", "modules", "named_modules")


def shows_array(use: ast.expr) -> bool:
    return syntax.member_of(use) in ("astype", "toarray", "todense", "tocsr", "tocoo", "indptr")


def shows_wrapper(site: ast.Attribute) -> bool:
    """Whether the code treats this `.data` as something that a tensor's could not be."""
    outer = parent(site)
    if isinstance(outer, ast.Assign) and site in outer.targets:
        return isinstance(outer.value, _NEVER_TENSORS)
    if isinstance(outer, ast.Subscript):
        return outer.value is site and isinstance(syntax.literal(outer.slice), str)
    if isinstance(outer, ast.Compare):
        return isinstance(outer.ops[0], ast.Is) and syntax.literal(outer.comparators[0]) is None
    call = syntax.call_taking(site)
    if call and syntax.last_name(call.func) == "isinstance" and call.args[0] is site:
        return not any(
            word in ast.unparse(call.args[-1]) for word in ("Tensor", "Param", "Variable")
        )
    return syntax.member_of(site) in _FOREIGN_MEMBERS
