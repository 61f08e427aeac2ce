"""The rules as a command for `python -m libcst.tool codemod`."""

from __future__ import annotations

import argparse

import libcst as cst
from libcst.codemod import CodemodCommand, CodemodContext

from torchmend_codemods import migrate


class MigrateCommand(CodemodCommand):
    DESCRIPTION = "Migrate legacy PyTorch code with torchmend."

    def __init__(self, context: CodemodContext, unsafe: bool = False) -> None:
        super().__init__(context)
        self._unsafe = unsafe

    @staticmethod
    def add_args(arg_parser: argparse.ArgumentParser) -> None:
        arg_parser.add_argument("--unsafe", action="store_true", help="Apply unsafe fixes too.")

    def transform_module_impl(self, tree: cst.Module) -> cst.Module:
        source, findings = migrate(tree.code, path=self.context.filename, unsafe=self._unsafe)
        for finding in findings:
            if not finding.advisory and finding.chosen_fix(self._unsafe) is None:
                self.warn(f"line {finding.line}: {finding.rule}: {finding.message}")
        return cst.parse_module(source).with_changes(encoding=tree.encoding)
