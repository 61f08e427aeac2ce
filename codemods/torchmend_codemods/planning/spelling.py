"""Spells a placeholder's allocation, sizes and dtype at other places than where it is made.

In a template, `{12:15}` stands for the code with that span.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from itertools import chain, count

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, identity, key
from torchmend_codemods.analysis.loops.allocations import Target
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.fills import Fill, Slot
from torchmend_codemods.analysis.values import TENSORS, Is
from torchmend_codemods.edits import Replace

_PURE_CALLS = torch_ops.words("len int float min max size dim numel device is_available")


class Unspellable(Exception):
    """The code has no name, at the place of use, for something that a guard needs."""


class Spelling:
    def __init__(self, facts: Facts, fill: Fill) -> None:
        self._facts, self._fill, self._sizes = facts, fill, facts.analysis.loops.sizes
        self.saved: dict[str, str] = {}  # Variables to set in the allocation's place.

    def hole(self, node: ast.expr) -> str:
        start, end = self._facts.span(node)
        return f"{{{start}:{end}}}"

    def builtin(self, name: str) -> str:
        if self._facts.program.symbols.hides_builtin(self._fill.function, name):
            raise Unspellable
        return name

    def node(self, op: Op) -> ast.expr:
        """The expression in the allocation that has this value."""
        at = self._fill.function.body.at
        parts = (part for part in ast.walk(self._fill.made.node) if isinstance(part, ast.expr))
        node = next((part for part in parts if at.get(part) is op), None)
        if node is None:
            raise Unspellable
        return node

    def is_stable(self, node: ast.AST, in_loop: bool = True) -> bool:
        """Whether an expression means the same up to the loop, and all through it."""
        fill, sizes = self._fill, self._sizes
        statements = fill.statements if in_loop else fill.statements[:-1]
        names = (n for each in statements for n in ast.walk(each) if isinstance(n, ast.Name))
        rebound = {each.id for each in names if not isinstance(each.ctx, ast.Load)}
        stored = {key(op.args[0]) for op in fill.ops if op.kind is Kind.STORE_ITEM}
        program = self._facts.program
        calls = (op for op in fill.ops if op.kind is Kind.CALL and not program.operation(op))
        given = (op for call in calls if not program.symbols.callee(call) for op in call.inputs[1:])
        stored |= {key(op) for op in given if Is.CONTAINER in passed(program, op)}
        for part in ast.walk(node):
            op = fill.function.body.at.get(part)
            if getattr(part, "id", None) in rebound:
                return False
            if op and op.kind in (Kind.ATTRIBUTE, Kind.FREE) and op.node is part:
                if sizes.varies(op) and len(statements) > 1:
                    return False
            if op and op.kind is Kind.ITEM and key(op.args[0]) in stored:
                return False
            if op and any(each.index in fill.region for each in sizes.resizes(op)):
                return False
        return True

    def lasting(self, nodes: list[ast.expr], template: str, role: str) -> str:
        """`template`, or a variable that keeps its value where the loop may change that."""
        if all(map(self.is_stable, nodes)):
            return template
        if any(getattr(n, "id", "") == self._fill.name for node in nodes for n in ast.walk(node)):
            raise Unspellable  # As in `x = x.new_zeros(n)`, where the list has taken the name.
        name = self.free_name(role)
        self.saved[name] = template
        return name

    def free_name(self, role: str, may_be_short: bool = False) -> str:
        function = self._fill.function
        while function.outer and function.outer.outer:
            function = function.outer
        # Without its comments, in which a plain word such as `steps` is common.
        text = ast.unparse(function.node) if function.outer else function.module.text
        long = f"{self._fill.name}_{role}"
        may_be_short = may_be_short and not re.search(r"\b(?:locals|vars)\(\)", text)
        names = chain([role] * may_be_short, [long], (f"{long}_{number}" for number in count(2)))
        return next(name for name in names if not re.search(rf"\b{name}\b", text))

    def arguments(self, op: Op) -> Iterator[ast.expr]:
        """All that the allocation evaluates, other than its own calls."""
        inner = self._inner(op)
        yield from (each for each in op.node.args if inner is None or each is not inner.node)
        yield from (each.value for each in op.node.keywords)
        if inner:
            yield from self.arguments(inner)
        elif isinstance(op.node.func, ast.Attribute):
            yield op.node.func.value

    def _inner(self, op: Op) -> Op | None:
        operation = self._facts.program.operation(op)
        return operation.subject if operation and op is not self._fill.allocation.root else None

    def allocation(self, op: Op, sizes: list[str] | None = None) -> str:
        """The allocation without its `Variable`, perhaps with other sizes."""
        node, inner, hole = op.node, self._inner(op), self.hole
        if inner and not op.method.islower():
            return self.allocation(inner, sizes)
        given = [hole(each) for each in node.args]
        keywords = {each.arg: hole(each.value) for each in node.keywords}
        if sizes is not None and not inner:
            is_full = op.args[0].name.endswith("full")
            is_listed = is_full or not sizes or "size" in keywords
            keywords.pop("size", None)
            given = [*([_tuple(sizes)] if is_listed else sizes), *given[1:] * is_full]
            if not sizes and op.args[0].name.endswith(("new", "Tensor")):
                raise Unspellable
        callee = f"{self.allocation(inner, sizes)}.{op.method}" if inner else hole(node.func)
        return f"{callee}({', '.join([*given, *(f'{k}={v}' for k, v in keywords.items())])})"

    def shape(self, nodes: list[ast.expr], sizes: list[str], role: str) -> str:
        """The arguments of a `view` or the like."""
        found = self.lasting(nodes, _tuple(sizes), role)
        return ", ".join(sizes) if found == _tuple(sizes) else found

    def subscript(self, tensor: str, slot: Slot, indices: list[str] | None = None) -> str:
        """That slot of a tensor, perhaps with other indices."""
        indices = indices or [
            f"{self.hole(each.lower)}:{self.hole(each.upper)}"
            if isinstance(each, ast.Slice) and each.lower and each.upper
            else self.hole(each)
            for each in slot.indices
        ]
        dim, taken = slot.dim, len(indices)
        pieces = [*":" * dim, *indices] if dim >= 0 else ["...", *indices, *":" * (-dim - taken)]
        return f"{tensor}[{', '.join(pieces)}]"

    def chunk_size(self, piece: ast.Slice, extent: str, has_ragged_end: bool) -> str:
        assert piece.lower and piece.upper
        at, sizes = self._fill.function.body.at, self._sizes
        lower, upper = self.hole(piece.lower), self.hole(piece.upper)
        width = sizes.of(at[piece.upper]) - sizes.of(at[piece.lower])
        parts = (n for n in ast.walk(piece.upper) if isinstance(n, ast.expr) and n in at)
        step = next((self.hole(n) for n in parts if sizes.of(at[n]) == width), None)
        is_clipped = self._facts.program.symbols.callee(identity(at[piece.upper])) == "min"
        if is_clipped or not has_ragged_end:
            return step or f"{upper} - {lower}"
        least = self.builtin("min")
        return (
            f"{least}({step}, {extent} - {lower})"
            if step
            else f"{least}({upper}, {extent}) - {lower}"
        )

    def conversion(self, target: Target, axis: str) -> tuple[str, str]:
        """The method, and its argument, that gives a tensor this dtype or device."""
        if source := target.like or target.given:
            node = self.node(source)
            template = self.hole(node) + f".{axis}" * bool(target.like)
            return target.method or "to", self.lasting([node], template, axis)
        if not target.method and self._facts.program.features.has(Feature.OTHER_DEFAULTS):
            raise Unspellable
        return target.method or ("float" if axis == "dtype" else "cpu"), ""

    def described(self, node: ast.expr) -> Replace:
        """A read of the sizes or dtype of a placeholder that is gone."""
        made, op = self._fill.allocation, self._fill.function.body.at[node]
        if self._fill.preparations:
            raise Unspellable
        source, suffix = None, ""
        if op.name in ("dtype", "device"):
            target = made.dtype if op.name == "dtype" else made.device
            # What is given as a device may be a string, or lack the index that the tensor's has.
            source = target.like or (target.given if op.name == "dtype" else None)
            suffix = f".{op.name}" * bool(target.like)
        elif op.kind is Kind.ATTRIBUTE and made.shaped_like:
            source, suffix = made.shaped_like, f".{op.name}"
        elif made.sizes:
            op = op.users[0] if op.kind is Kind.ATTRIBUTE and len(op.users) == 1 else op
            size = self._sizes.of
            source = next((each for each in made.sizes if size(each) == size(op)), None)
            if source and not self._facts.program.known(source).isdisjoint(TENSORS | {Is.ARRAY}):
                raise Unspellable  # A size may be given as a tensor, and is read as a number.
        spelled = self.node(source) if source else None
        is_plain = isinstance(spelled, (ast.Name, ast.Attribute, ast.Constant, ast.Call))
        if not spelled or not is_plain or not self.is_stable(spelled):
            raise Unspellable
        if not isinstance(op.node, ast.expr) or ".data" in (code := ast.unparse(spelled)):
            raise Unspellable
        return Replace(self._facts.span(op.node), code + suffix)


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def is_pure(node: ast.AST) -> bool:
    """Whether evaluating it again, or not at all, makes no difference."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            if getattr(part.func, "attr", getattr(part.func, "id", "")) not in _PURE_CALLS:
                return False
        elif isinstance(part, (ast.NamedExpr, ast.Yield, ast.Await)):
            return False
    return True
