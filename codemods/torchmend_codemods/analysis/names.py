"""What imported names and definitions refer to, without looking at any run-time value."""

from __future__ import annotations

import ast
import builtins
import re

from torchmend_codemods.analysis import values
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.analysis.scopes import Binding, How, Module, definitions, scope_of
from torchmend_codemods.analysis.syntax import parent
from torchmend_codemods.analysis.values import Kind, Value

_STAR_IMPORT = re.compile(r"from\s+([\w.]+)\s+import\s+\*")
_MAX_REEXPORTS = 8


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


class Names:
    def __init__(self, project: Project) -> None:
        self._project = project

    def definition(self, binding: Binding) -> Value:
        """What an import, `def` or `class` binds."""
        scope = scope_of(binding.node)
        if isinstance(binding.node, ast.alias):
            found = self.lookup(imported_name(binding.node), scope.module)
            return found if isinstance(found, Value) else values.UNKNOWN
        inner = scope.child(binding.node)
        return Value(Kind.CLASS if inner.is_class else Kind.FUNCTION, scope=inner)

    def lookup(self, name: str, importer: Module, hops: int = 0) -> Value | list[Binding]:
        """What `importer` imports as `name`, or the assignments that give it a value."""
        # PyTorch's own sources are read as code that uses it, not to learn what it does.
        if name.partition(".")[0] == "torch":
            return Value(Kind.EXTERNAL, name)
        if self._project.locate(name, importer.path):
            return Value(Kind.MODULE, name, importer.scope)
        package, _, member = name.rpartition(".")
        if name.startswith(".") and not package.strip("."):
            package += "."
        path = self._project.locate(package, importer.path) if package else None
        if path is None:
            return values.UNKNOWN if name.startswith(".") else Value(Kind.EXTERNAL, name)
        module = self._project.module(path)
        return self.export(module, member, hops) if module else values.UNKNOWN

    def export(self, module: Module, name: str, hops: int = 0) -> Value | list[Binding]:
        if hops > _MAX_REEXPORTS:
            return values.UNKNOWN
        found = [binding for binding in module.scope.bindings(name) if not binding.region]
        for binding in reversed(found):
            if isinstance(binding.node, ast.alias):
                return self.lookup(imported_name(binding.node), module, hops + 1)
            if binding.how is How.DEFINED:
                return self.definition(binding)
        if found:
            return found
        for package in _STAR_IMPORT.findall(module.source.text):
            path = self._project.locate(package, module.path)
            if path is None or name not in self._project.text(path):
                continue
            if other := self._project.module(path):
                value = self.export(other, name, hops + 1)
                if value is not values.UNKNOWN:
                    return value
        return values.UNKNOWN
