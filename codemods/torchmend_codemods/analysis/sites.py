"""Every `.data` of a module, and what the code does with it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.ir import Kind, Op
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module

_DATA = re.compile(r"\.[\s\\]*data\b")
_NOT_A_SITE = re.compile(r"[ \t]*(?:from [\w.]*|import [\w., ]*|#.*)|.*\btorch\.utils")


class Form(Enum):
    UNKNOWN_RECEIVER = auto()
    ASSIGNMENT = auto()  # x.data = y
    WRITE = auto()  # x.data.mul_(2), x.data[i] = v, x.data += v, f(out=x.data)
    RESHAPE = auto()  # x.data.resize_(n) as a statement
    AUTOGRAD_STATE = auto()  # x.data.requires_grad
    FIRST_ITEM = auto()  # x.data[0], where x may be a scalar
    SLOT_WRITE = auto()  # out.data[t] = v, filling a placeholder
    READ = auto()


class Site(NamedTuple):
    op: Op  # The read of `x.data`, or the store to it.
    form: Form
    steps: tuple[Op, ...] = ()  # The views and in-place operations applied to it, in order.
    operands: tuple[Site, ...] = ()  # The statement's other sites, where this one is its point.

    @property
    def node(self) -> ast.Attribute:
        node: ast.Attribute = self.op.node
        return node

    @property
    def receiver(self) -> Op:
        return self.op.args[0]

    @property
    def statement(self) -> ast.stmt:
        statement: ast.stmt = self.op.statement
        return statement

    @property
    def top(self) -> Op:
        return self.steps[-1] if self.steps else self.op

    @property
    def is_point_of_statement(self) -> bool:
        """Whether the statement exists to do this write."""
        if self.form is not Form.WRITE:
            return self.form in (Form.ASSIGNMENT, Form.RESHAPE)
        statement, node = self.statement, self.top.node
        if isinstance(statement, ast.Assign):
            return statement.targets == [node]
        return node is statement or (isinstance(statement, ast.Expr) and statement.value is node)


def site_offsets(text: str) -> Iterator[int]:
    """Where the text may have a site. Cheap enough to run on every file."""
    for match in _DATA.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        is_plain = "\r" not in text[line_start : match.start()]
        if not (is_plain and _NOT_A_SITE.fullmatch(text, line_start, match.start())):
            yield match.end() - 1


def data_ops(module: Module) -> list[Op]:
    found = module.named("data", site_offsets(module.text))
    # No tensor can be called, so `x.data()` is a method of something else.
    members = (op for op in found if op.kind in (Kind.ATTRIBUTE, Kind.STORE_ATTRIBUTE))
    return [op for op in members if isinstance(op.node, ast.Attribute) and not any(op.calls())]


def only_user(op: Op) -> Op | None:
    """What the same expression does with a value: a method call counts as one step."""
    if len(op.users) != 1 or op in op.function.body.variables:
        return None
    user = op.users[0]
    return next(user.calls(), user) if user.kind is Kind.ATTRIBUTE else user


def classify(op: Op, program: Program) -> Site:
    if op.kind is Kind.STORE_ATTRIBUTE:
        return Site(op, Form.ASSIGNMENT)
    steps: list[Op] = []
    writes = reshapes = False
    current = op
    while user := _next_step(current):
        operation = program.operation(user)
        if user.kind is Kind.STORE_ITEM and user.args[0] is current:
            return Site(op, Form.WRITE, (*steps, user))
        if not operation or current not in operation.aliased or operation.name in ("numpy", "data"):
            break
        if user.kind is Kind.OPERATOR and not operation.writes:
            break
        reshapes = reshapes or operation.name in torch_ops.RESHAPES
        writes = writes or (
            current in operation.written and operation.name not in torch_ops.RESHAPES
        )
        steps.append(current := user)
    if isinstance(op.statement, ast.AugAssign) and op.statement.target is op.node and not writes:
        return Site(op, Form.ASSIGNMENT)  # `@=`, which is not in place.
    for count, alias in enumerate((op, *steps)):
        if alias.method.endswith("_"):
            break
        if _uses_autograd_state(alias):
            return Site(op, Form.AUTOGRAD_STATE, tuple(steps[:count]))
    is_statement = isinstance(op.statement, ast.Expr) and op.statement.value is current.node
    if reshapes and is_statement and all(step.method.endswith("_") for step in steps):
        return Site(op, Form.RESHAPE, tuple(steps))
    return Site(op, Form.WRITE if writes else Form.READ, tuple(steps))


def _uses_autograd_state(alias: Op) -> bool:
    """Whether all that happens to a temporary is that its own state is read or set."""
    if len(alias.users) != 1 or alias in alias.function.body.variables:
        return False
    member = alias.users[0]
    if member.kind not in (Kind.ATTRIBUTE, Kind.STORE_ATTRIBUTE) or member.args[0] is not alias:
        return False
    if member.name in torch_ops.FLAG_SETTERS:
        is_used = any(call.users for call in member.calls())
        return not is_used and isinstance(alias.statement, ast.Expr)
    is_stored = member.kind is Kind.STORE_ATTRIBUTE and alias.name == "data"
    return is_stored or member.name in torch_ops.AUTOGRAD_STATE


def _next_step(op: Op) -> Op | None:
    """Like `only_user`, where `x.data[i] += v` uses `x.data` twice, and stores the result back."""
    if isinstance(op.statement, ast.AugAssign) and op.users and op.kind is not Kind.OPERATOR:
        if op.node is op.statement.target or op.node is getattr(op.statement.target, "value", None):
            return op.users[0]
    return None if op.kind is Kind.OPERATOR else only_user(op)


def first_item(site: Site) -> Op | None:
    """The index of `x.data[0]`, or of `x.data.cpu().numpy()[0]`."""
    step = only_user(site.op)
    while step and step.method in ("cpu", "numpy") and len(step.inputs) == 1:
        step = only_user(step)
    return step if step and step.kind is Kind.ITEM and step.args[1].literal == 0 else None


def group_by_statement(sites: list[Site]) -> list[Site]:
    """Hand the reads and writes of a statement to the site that is its point."""
    by_statement: dict[ast.stmt, list[Site]] = {}
    for site in sites:
        by_statement.setdefault(site.statement, []).append(site)
    grouped = []
    for own in by_statement.values():
        heads = [site for site in own if site.is_point_of_statement]
        heads = heads or [site for site in own if site.form is Form.UNKNOWN_RECEIVER and site.steps]
        if not heads:
            grouped += own
            continue
        head = min(heads, key=lambda site: site.form is not Form.ASSIGNMENT)
        joins = (Form.READ, Form.WRITE, head.form)
        operands = tuple(site for site in own if site is not head and site.form in joins)
        grouped += [head._replace(operands=operands), *(s for s in own if s.form not in joins)]
    return grouped
