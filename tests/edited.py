"""Builds edits by hand from the code that they concern, and applies them."""

import ast
from itertools import pairwise

from torchmend_codemods import Safety, engine
from torchmend_codemods.edits import Guard, Read, Replace, Span, ToCall, splice
from torchmend_codemods.findings import Fix
from torchmend_codemods.source import Source


class Program:
    def __init__(self, text):
        self.text, self.source, self.tree = text, Source(text), ast.parse(text)
        self.parent = {c: n for n in ast.walk(self.tree) for c in ast.iter_child_nodes(n)}
        self.data = [n for n in self.parent if isinstance(n, ast.Attribute) and n.attr == "data"]

    def span(self, node):
        return Span(self.source.start(node), self.source.end(node))

    def find(self, code, kind=ast.expr):
        """The span of the first node whose code is, or for a statement starts with, `code`."""
        nodes = sorted((n for n in self.parent if isinstance(n, kind)), key=self.span)
        fits = str.__eq__ if kind is ast.expr else str.startswith
        return self.span(next(n for n in nodes if fits(ast.unparse(n), code)))

    def statement(self, node):
        return node if isinstance(node, ast.stmt) else self.statement(self.parent[node])

    def guard(self, statement, mode="no_grad", hoists=True):
        parents, node = [], statement
        while hoists and isinstance(node := self.parent[node], ast.If | ast.For):
            parents.append(self.span(node))
        return Guard(self.span(statement), mode, tuple(parents))

    def site(self, node, value_first=False, hoists=True):
        """The edits that a simple rule would plan for one `.data`."""
        statement = self.statement(node)
        guard = self.guard(statement, hoists=hoists)
        if isinstance(node.ctx, ast.Store) and not isinstance(statement, ast.AugAssign):
            is_single = getattr(statement, "targets", [node]) == [node]
            return [ToCall(guard.statement, "set_", False, value_first or not is_single), guard]
        if isinstance(statement, ast.Expr | ast.AugAssign):
            return [Read(self.span(node), detach=False), guard]
        return [Read(self.span(node), detach=True)]

    def sites(self, **options):
        return [edit for node in self.data for edit in self.site(node, **options)]

    def replace(self, code, template, *parts):
        return Replace(self.find(code), template, tuple(map(self.find, parts)))

    def unwrapped(self, template="{0}"):
        """The edits that replace each `Variable(x)`."""
        calls = [n for n in self.parent if isinstance(n, ast.Call)]
        wrappers = [call for call in calls if ast.unparse(call.func).endswith("Variable")]
        return [Replace(self.span(call), template, (self.span(call.args[0]),)) for call in wrappers]

    def apply(self, edits, path=None, **options):
        changes = engine.apply(self.text, [Fix(Safety.SAFE, tuple(edits))], path, **options)
        assert all(a.end <= b.start for a, b in pairwise(changes))
        return splice(self.text, changes)


def mended(text, path=None, **options):
    program = Program(text)
    return program.apply(program.sites(**options) + program.unwrapped(), path and str(path))
