"""How messages name the user's code."""

from __future__ import annotations

import ast
import os

from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.source import Located

_MAX_QUOTED = 60


def quote(node: ast.AST) -> str:
    if not isinstance(node, Located):
        return "this code"
    source = scope_of(node).module.source
    start = source.start(node)
    code = " ".join(source.text[start : min(source.end(node), start + 400)].split())
    return f"`{code}`" if len(code) <= _MAX_QUOTED else f"`{code[: _MAX_QUOTED - 3]}...`"


def where(node: ast.AST) -> str:
    module, line = scope_of(node).module, getattr(node, "lineno", 1)
    name = os.path.basename(module.path)
    # A notebook's lines count within cells, which the analysis does not see.
    return name if name.endswith(".ipynb") else f"{name}:{line}"


def cite(node: ast.AST) -> str:
    return f"{quote(node)} at {where(node)}"
