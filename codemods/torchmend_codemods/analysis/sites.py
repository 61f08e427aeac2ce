"""Every `.data` of a module that may be a tensor's, and what the code does with it."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import aliased_by, next_step, operation, step_name
from torchmend_codemods.analysis.code.scopes import Module
from torchmend_codemods.analysis.code.syntax import parent

_DATA = re.compile(r"\.[\s\\]*data\b")
_NOT_A_SITE = re.compile(r"[ \t]*(?:from [\w.]*|import [\w., ]*|#.*)|.*\btorch\.utils")


class Form(Enum):
    UNKNOWN_RECEIVER = auto()
    ASSIGNMENT = auto()  # x.data = y
    WRITE = auto()  # x.data.mul_(2), x.data[i] = v, x.data += v, f(out=x.data)
    RESHAPE = auto()  # x.data.resize_(n) as a statement
    AUTOGRAD_STATE = auto()  # x.data.requires_grad
    FIRST_ITEM = auto()  # x.data[0], where x is or looks like a scalar
    SLOT_WRITE = auto()  # out.data[t] = v, filling a placeholder
    READ = auto()


class Site(NamedTuple):
    node: ast.Attribute
    form: Form
    top: ast.expr  # The end of the chain of views and in-place calls that starts at `node`.
    operands: tuple[Site, ...] = ()  # The statement's other sites, where this one is its point.

    @property
    def receiver(self) -> ast.expr:
        return self.node.value

    @property
    def statement(self) -> ast.stmt:
        return syntax.statement_of(self.node)

    @property
    def steps(self) -> list[ast.expr]:
        """What is applied to `x.data`, up to `top`."""
        found: list[ast.expr] = []
        node: ast.expr = self.node
        while node is not self.top and (step := next_step(node)):
            found.append(node := step)
        return found

    @property
    def is_point_of_statement(self) -> bool:
        """Whether the statement exists to do this write."""
        if self.form is not Form.WRITE:
            return self.form in (Form.ASSIGNMENT, Form.RESHAPE)
        outer = parent(self.top)
        if not syntax.is_load(self.top) and not isinstance(self.top, ast.Call):
            return isinstance(outer, ast.AugAssign) or getattr(outer, "targets", []) == [self.top]
        call = syntax.call_taking(self.top)
        return syntax.is_discarded(call if call and writes_argument(call, self.top) else self.top)


def site_offsets(text: str) -> Iterator[int]:
    """Where the text may have a site. Cheap enough to run on every file."""
    for match in _DATA.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        is_plain = "\r" not in text[line_start : match.start()]
        if not (is_plain and _NOT_A_SITE.fullmatch(text, line_start, match.start())):
            yield match.end() - 1


def data_attributes(module: Module) -> list[ast.Attribute]:
    scopes = module.scopes_at(site_offsets(module.source.text))
    nodes = (node for scope in scopes for node in scope.index.attributes.get("data", ()))
    return sorted(nodes, key=lambda node: (syntax.begin(node), syntax.finish(node)))


def writes_argument(call: ast.Call, given: ast.expr) -> bool:
    op = operation(call)
    writes_first = op.writes_subject and op.subject is given
    return writes_first or op.is_collective or op.keyword("out") is given


def classify(node: ast.Attribute, looks_scalar: Callable[[ast.Attribute], bool]) -> Site:
    if not syntax.is_load(node):
        outer = parent(node)
        if isinstance(outer, ast.AugAssign) and not isinstance(outer.op, ast.MatMult):
            return Site(node, Form.WRITE, node)
        return Site(node, Form.ASSIGNMENT, node)
    top: ast.expr = node
    while (step := next_step(top)) and aliased_by(step) is top and not _leaves_torch(step):
        top = step
    site = Site(node, Form.READ, top)
    names = [step_name(step) for step in site.steps]
    member = parent(node)
    if isinstance(member, ast.Attribute):
        sets_flag = member.attr in vocab.FLAG_SETTERS and syntax.is_discarded(parent(member))
        if sets_flag or member.attr in vocab.AUTOGRAD_STATE or not syntax.is_load(member):
            return site._replace(form=Form.AUTOGRAD_STATE)
    in_place = all(name in vocab.VALUE_WRITES or name in vocab.RESHAPES for name in names)
    if in_place and vocab.RESHAPES.intersection(names) and syntax.is_discarded(top):
        return site._replace(form=Form.RESHAPE)
    call = syntax.call_taking(top)
    written = vocab.VALUE_WRITES.intersection(names) or (call and writes_argument(call, top))
    if written or not (syntax.is_load(top) or isinstance(top, ast.Call)):
        return site._replace(form=Form.WRITE)
    item = first_item(node)
    return site._replace(form=Form.FIRST_ITEM) if item and looks_scalar(node) else site


def first_item(node: ast.Attribute) -> ast.Subscript | None:
    """The subscript of `x.data[0]`, or of `x.data.cpu().numpy()[0]`."""
    step = next_step(node)
    while isinstance(step, ast.Call) and step_name(step) in ("cpu", "numpy") and not step.args:
        step = next_step(step)
    return step if isinstance(step, ast.Subscript) and syntax.integer(step.slice) == 0 else None


def _leaves_torch(step: ast.expr) -> bool:
    return step_name(step) in ("numpy", "data")


def _is_unknown_write(site: Site) -> bool:
    is_unknown = site.form is Form.UNKNOWN_RECEIVER
    return is_unknown and classify(site.node, lambda _: False).is_point_of_statement


def group_by_statement(sites: list[Site]) -> list[Site]:
    """Hand the reads and writes of a statement to the site that is its point."""
    by_statement = defaultdict(list)
    for site in sites:
        by_statement[site.statement].append(site)
    grouped = []
    for own in by_statement.values():
        heads = [site for site in own if site.is_point_of_statement]
        if not heads and (unknown := next(filter(_is_unknown_write, own), None)):
            # Rewriting only the other side of a write that stays would be noise.
            reads = tuple(site for site in own if site.form is Form.READ)
            others = (site for site in own if site is not unknown and site.form is not Form.READ)
            grouped += [unknown._replace(operands=reads), *others]
            continue
        if not heads:
            grouped += own
            continue
        head = min(heads, key=lambda site: site.form is not Form.ASSIGNMENT)
        joins = (Form.READ, Form.WRITE, head.form)
        operands = tuple(site for site in own if site is not head and site.form in joins)
        grouped += [head._replace(operands=operands), *(s for s in own if s.form not in joins)]
    return grouped
