"""How to spell `torch` at a site, and the import that this may need."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding
from torchmend_codemods.analysis.code.imports import imported_name
from torchmend_codemods.analysis.code.scopes import Scope, scope_of
from torchmend_codemods.edits import Change
from torchmend_codemods.planning.places import lines_before, unused_name


class TorchName(NamedTuple):
    name: str
    edits: tuple[Change, ...] = ()


def torch_name(node: ast.AST) -> TorchName:
    scopes = [s for s in scope_of(node).chain() if not s.is_class or s is scope_of(node)]
    imports = [alias for scope in scopes for alias in _torch_imports(scope, node)]
    for alias in imports:
        name = alias.asname or "torch"
        # An import that has not run yet still hides the outer one.
        nearest = next(
            scope for scope in scopes if scope.bindings(name) or scope is scope_of(alias)
        )
        if (
            imported_name(alias) == "torch"
            and nearest is scope_of(alias)
            and _means_torch(name, scopes)
        ):
            return TorchName(name)
    if not _means_torch("torch", scopes):
        name = unused_name(node, "th", "_torch")
        return TorchName(name, _import_locally(node, f"import torch as {name}"))
    if imports and not any(scope.bindings("torch") for scope in scopes if scope.is_function):
        # Beside an import from torch, it is as optional as that one.
        first = syntax.statement_of(imports[0])
        return TorchName("torch", tuple(lines_before(first, ["import torch"])))
    if scopes[0].loads("torch") and not any(scope.bindings("torch") for scope in scopes):
        return TorchName("torch")  # It comes from a star import.
    return TorchName("torch", _import_locally(node, "import torch"))


def _torch_imports(scope: Scope, node: ast.AST) -> list[ast.alias]:
    """The scope's imports of torch, or from it, that have run when `node` runs."""
    found = []
    for alias in scope.index.imports:
        if imported_name(alias).partition(".")[0] != "torch" or _is_for_types(alias):
            continue
        binding, is_own = Binding(alias), scope is scope_of(node)
        runs_first = not is_own or binding.when < syntax.begin(node)
        if runs_first and (scope.outer is None or binding.dominates(node)):
            found.append(alias)
    # An import that depends on a condition is the last choice.
    return sorted(found, key=lambda a: (len(list(syntax.ancestors(a))), syntax.begin(a)))


def _is_for_types(alias: ast.alias) -> bool:
    tests = (outer.test for outer in syntax.ancestors(alias) if isinstance(outer, ast.If))
    return any("TYPE_CHECKING" in (code := ast.unparse(t)) or "__name__" in code for t in tests)


def _means_torch(name: str, scopes: list[Scope]) -> bool:
    """Whether nothing but imports of torch, and a fallback to None, binds `name`."""
    for binding in (binding for scope in scopes for binding in scope.bindings(name)):
        if isinstance(binding.node, ast.alias):
            if imported_name(binding.node) != "torch":
                return False
        elif not binding.region and not (binding.value and syntax.literal(binding.value) is None):
            return False
    return True


def _import_locally(node: ast.AST, line: str) -> tuple[Change, ...]:
    """Import in the function, so that the file still loads where torch is missing."""
    scope = scope_of(node)
    # At module level, only what runs on import needs it.
    skipped = () if scope.is_function else (ast.Import, ast.ImportFrom, *syntax.DEFINITIONS)
    body = syntax.body_of(scope.node)
    is_documented = isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Constant)
    first = next((s for s in body[is_documented:] if not isinstance(s, skipped)), body[-1])
    return tuple(lines_before(first, [line, ""], above_comments=scope.is_function))
