"""What imported names and definitions refer to, without looking at any run-time value."""

from __future__ import annotations

import ast
import re

from torchmend_codemods.analysis.code.bindings import Binding, How
from torchmend_codemods.analysis.code.imports import imported_name
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module, scope_inside
from torchmend_codemods.analysis.tensors import values
from torchmend_codemods.analysis.tensors.values import Kind, Value

_STAR_IMPORT = re.compile(r"from\s+([\w.]+)\s+import\s+\*")
_MAX_REEXPORTS = 8


class Names:
    def __init__(self, project: Project) -> None:
        self._project = project

    def definition(self, binding: Binding) -> Value:
        """What a `def` or `class` binds."""
        inner = scope_inside(binding.node)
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
