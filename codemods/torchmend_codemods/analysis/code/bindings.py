"""The places where names get their values."""

from __future__ import annotations

import ast
from enum import Enum, auto

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.syntax import begin, finish, parent


class How(Enum):
    ASSIGNED = auto()
    AUGMENTED = auto()
    ITERATED = auto()
    PARAMETER = auto()
    IMPORTED = auto()
    DEFINED = auto()
    OPAQUE = auto()


class Binding:
    """One place where a name or a dotted attribute gets a value."""

    __slots__ = ("annotation", "how", "node", "path", "region", "value", "when")

    def __init__(self, node: ast.AST) -> None:
        self.node = node
        self.how = How.OPAQUE
        self.value: ast.expr | None = None
        self.annotation: ast.expr | None = None
        self.path: tuple[int | None, ...] = ()  # Positions to unpack; None is a starred target.
        self.region: ast.AST | None = None  # The lambda or comprehension that owns the name.
        self.when = finish(node)
        if isinstance(node, ast.arg):
            self.how, self.annotation = How.PARAMETER, node.annotation
            if isinstance(owner := parent(parent(node)), ast.Lambda):
                self.how, self.region = How.OPAQUE, owner
        elif isinstance(node, ast.alias):
            self.how = How.IMPORTED
        elif isinstance(node, syntax.DEFINITIONS):
            self.how = How.DEFINED
        elif isinstance(node, ast.ExceptHandler):
            self.when = begin(node)
        else:
            self._read_target(node)

    def _read_target(self, target: ast.AST) -> None:
        owner = parent(target)
        while isinstance(owner, (ast.Tuple, ast.List, ast.Starred)):
            if not isinstance(owner, ast.Starred):
                at = next(i for i, item in enumerate(owner.elts) if item is target)
                if any(isinstance(item, ast.Starred) for item in owner.elts[:at]):
                    at -= len(owner.elts)
                self.path = (None if isinstance(target, ast.Starred) else at, *self.path)
            target, owner = owner, parent(owner)
        if isinstance(owner, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            self.how, self.value, self.when = How.ASSIGNED, owner.value, finish(owner)
            self.annotation = getattr(owner, "annotation", None)
            while self.path and (step := self.path[0]) is not None:
                items = self.value.elts if isinstance(self.value, syntax.DISPLAYS) else []
                is_spelled = not any(isinstance(item, ast.Starred) for item in items)
                if not (is_spelled and -len(items) <= step < len(items)):
                    break
                self.value, self.path = items[step], self.path[1:]
        elif isinstance(owner, ast.AugAssign):
            self.how, self.value, self.when = How.AUGMENTED, owner.value, finish(owner)
        elif isinstance(owner, (ast.For, ast.AsyncFor, ast.comprehension)):
            self.how, self.value, self.when = How.ITERATED, owner.iter, finish(owner.iter)
            self.region = parent(owner) if isinstance(owner, ast.comprehension) else None

    @property
    def plain_value(self) -> ast.expr | None:
        """The expression that the name stands for, where there is exactly one."""
        return self.value if self.how is How.ASSIGNED and not self.path else None

    @property
    def is_chained(self) -> bool:
        """Whether the value gets a second name at once, as in `a = b = value`."""
        return len(getattr(parent(self.node), "targets", ())) > 1

    @property
    def is_static(self) -> bool:
        """Whether the name comes from an import, a `def` or a `class`."""
        return self.how in (How.IMPORTED, How.DEFINED)

    def dominates(self, use: ast.AST) -> bool:
        """Whether the binding, which comes earlier, runs on every way to `use`."""
        if self.how is How.PARAMETER:
            return True
        statement = syntax.statement_of(self.node)
        if isinstance(self.node, ast.ExceptHandler):
            return syntax.in_block(self.node.body, use)
        if isinstance(statement, (ast.For, ast.AsyncFor)):
            return syntax.in_block(statement.body, use)
        return syntax.in_block(syntax.straight_block(statement), use)
