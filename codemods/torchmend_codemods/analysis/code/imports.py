"""What a name is spelled to import, without opening any other file."""

from __future__ import annotations

import ast
import builtins

from torchmend_codemods.analysis.code.scopes import definitions
from torchmend_codemods.analysis.code.syntax import parent


def imported_name(alias: ast.alias) -> str:
    """The dotted name that an import binds; a relative one starts with dots."""
    statement = parent(alias)
    if not isinstance(statement, ast.ImportFrom):
        return alias.name if alias.asname else alias.name.partition(".")[0]
    package = f"{statement.module}." if statement.module else ""
    return "." * statement.level + package + alias.name


def spelled_import(node: ast.expr) -> str:
    """The full name of `node` where it starts at an import or a builtin, such as `torch.zeros`.

    This opens no other file, so the project's own modules are named like any other.
    """
    path = ""
    while isinstance(node, ast.Attribute):
        path, node = f".{node.attr}{path}", node.value
    if not isinstance(node, ast.Name):
        return ""
    found = definitions(node)
    for binding in found:
        if isinstance(binding.node, ast.alias):
            return imported_name(binding.node) + path
    if found:
        return ""
    # A fragment, or a file with a star import, can use torch without importing it by name.
    unbound = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "np": "numpy"}
    if node.id in unbound:
        return unbound[node.id] + path
    if node.id in ("no_grad", "enable_grad"):
        return f"torch.{node.id}"
    return f"builtins.{node.id}{path}" if hasattr(builtins, node.id) else ""
