"""Analyses a few lines of code, and finds their operations by how they are spelled."""

import ast
from textwrap import dedent

from commands import write
from torchmend_codemods.analysis.facts import Analysis
from torchmend_codemods.analysis.project import Project


class Analysed:
    def __init__(self, code, folder=None, neighbours=None):
        """`code` is main.py. Its neighbours, as text by path, are written into `folder`."""
        files = {"main.py": code, **(neighbours or {})}
        files = {path: dedent(text).strip() + "\n" for path, text in files.items()}
        project = Project(folder and str(write(folder, files)))
        self.module = project.open(
            str(folder / "main.py") if folder else "main.py", files["main.py"]
        )
        self.analysis = Analysis(project)
        self.program = self.analysis.program

    def op(self, code, occurrence=0):
        """The value of an expression, or the store of a target."""
        found = [
            (node.lineno, node.col_offset, op)
            for function in self.module.functions()
            for node, op in function.body.at.items()
            if isinstance(node, ast.expr) and ast.unparse(node) == code
        ]
        return sorted(found, key=lambda each: each[:2])[occurrence][2]

    def argument(self, callee):
        """The first argument of the one call of `callee`."""
        (call,) = self.op(callee).calls()
        return call.args[1]

    def function(self, name):
        return next(each for each in self.module.functions() if each.name == name)


def spelled(ops):
    return sorted(ast.unparse(op.node) for op in ops)
