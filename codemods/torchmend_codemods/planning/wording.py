"""Naming the user's code in a message."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.ir import Op
from torchmend_codemods.source import Located, Source

_WIDTH = 48


def quote(source: Source, node: Located) -> str:
    code = " ".join(source.code(node).split())
    return f"`{code if len(code) <= _WIDTH else code[: _WIDTH - 1] + '…'}`"


def place(op: Op) -> str:
    """Where an operation is, by its path from the project's root."""
    line = op.line if not isinstance(op.node, ast.Module) else 1
    return f"{op.function.module.name}:{line}"
