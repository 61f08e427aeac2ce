"""The edits that turn a placeholder loop into a list and `torch.stack`."""

from __future__ import annotations

import ast
import re
from collections import defaultdict

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import operation
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.code.syntax import begin, statement_of
from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.loops.placeholders import Placeholder
from torchmend_codemods.edits import Change, Edit, ToCall
from torchmend_codemods.planning import places
from torchmend_codemods.planning.torch_name import torch_name

_LINE_LENGTH = 100


class Stack:
    def __init__(self, facts: Facts, placeholder: Placeholder) -> None:
        self._facts, self._source, self._placeholder = facts, facts.source, placeholder
        self._loop, self._name = placeholder.counter.loop, placeholder.name
        self._allocation = statement_of(placeholder.binding.node)
        self._dim = placeholder.accesses[0].dim
        self._torch = torch_name(self._loop)
        self._layout = facts.appends.layout(placeholder)
        suffixes = ("steps", "guarded", "list")
        self._list = places.unused_name(self._loop, *(f"{self._name}_{s}" for s in suffixes))

    def appending(self) -> list[Edit]:
        write, source = self._placeholder.writes[0], self._source
        statement = statement_of(write.target)
        edits: list[Edit]
        if write.copy:
            edits = [places.replace(write.copy.func, f"{self._list}.append")]
        else:
            operator = source.end(write.target), source.start(write.value)
            call = ToCall(source.start(statement), source.end(statement), "append", operator)
            edits = [places.replace(write.target, self._list), call]
        return [*edits, *self._around("[]", self._can_replace_allocation())]

    def with_slots(self) -> list[Edit]:
        edits: list[Edit] = []
        for access in self._placeholder.accesses:
            start, end = self._source.start(access.node), self._source.end(access.node)
            data = next((w.data for w in self._placeholder.writes if w.target is access.node), None)
            is_assigned = not syntax.is_load(access.node) and not isinstance(
                syntax.parent(access.node), ast.AugAssign
            )
            slot = f"{self._list}[{self._source.code(access.position)}]"
            end = max(end, self._source.end(data)) if data else end
            edits.append(Change(start, end, slot + "[...]" * is_assigned))
        slots = self._new_slots() if self._can_replace_allocation() else None
        if slots and len(f"{places.indent_of(self._loop)}{self._list} = {slots}") <= _LINE_LENGTH:
            return [*edits, *self._around(slots, True)]
        slot, dim = places.unused_name(self._loop, "slot", "part"), self._dim or ""
        slots = f"[{slot}.clone() for {slot} in {self._name}.unbind({dim})]"
        return [*edits, *self._around(slots, False, keeps_strides=True)]

    def _around(self, items: str, replaces: bool, keeps_strides: bool = False) -> list[Edit]:
        """The lines that make the list before the loop and stack it afterwards."""
        name, made = self._name, f"{self._list} = {items}"
        stack = f"{self._torch.name}.stack({self._list}{f', dim={self._dim}' * bool(self._dim)})"
        writes_back = keeps_strides and self._layout.strides != shapes.CONTIGUOUS
        last = f"{name}.copy_({stack})" if writes_back else f"{name} = {stack}"
        step, size = (
            places.indent_step(self._loop.body[0]),
            shapes.size_at(self._layout.shape, self._dim),
        )
        if size.isdigit() and int(size):
            lines = [last]
        elif replaces:
            empty = self._source.code(self._blank)
            lines = [f"{last} if {self._list} else {empty}"]
            if len(places.indent_of(self._loop) + lines[0]) > _LINE_LENGTH:
                lines = [f"if {self._list}:", step + last, "else:", f"{step}{name} = {empty}"]
        else:
            lines = [f"if {self._list}:", step + last]
        before = places.lines_before(self._loop, [made], above_comments=True)
        first = [places.replace(self._allocation, made)] if replaces else before
        return [
            *self._torch.edits,
            *first,
            *self._comments(),
            *places.lines_after(self._loop, lines),
        ]

    def _comments(self) -> list[Change]:
        """Comments inside the brackets of a slot move above its statement."""
        found: dict[ast.stmt, list[str]] = defaultdict(list)
        for access in self._placeholder.accesses:
            code = self._source.code(access.node)
            found[statement_of(access.node)] += re.findall(r"#[^\r\n]*", code)
        own = ((statement, comments) for statement, comments in found.items() if comments)
        return [
            edit for statement, comments in own for edit in places.lines_before(statement, comments)
        ]

    @property
    def _blank(self) -> ast.expr:
        assert self._placeholder.binding.value
        return self._placeholder.binding.value

    def _can_replace_allocation(self) -> bool:
        """Whether nothing needs the tensor during the loop, and it can be made after it."""
        allocation, loop, scope = self._allocation, self._loop, scope_of(self._loop)
        targets = getattr(allocation, "targets", [])
        if (
            targets != [self._placeholder.binding.node]
            or allocation.lineno != allocation.end_lineno
        ):
            return False
        slots = {syntax.root(access.node) for access in self._placeholder.accesses}
        readers = scope.readers(self._placeholder.binding)
        if any(begin(use) < syntax.finish(loop) and use not in slots for use in readers):
            return False
        if syntax.block_of(allocation) is not syntax.block_of(loop) or loop.orelse:
            return False
        # The list is empty only after no round, unless the loop runs past the slots.
        in_order = self._facts.appends.fills_in_order(self._placeholder)
        until = begin(loop) if in_order else syntax.finish(loop)
        for node in ast.walk(self._blank):
            if isinstance(node, ast.Call):
                op = operation(node)
                if not (op.is_torch or op.builtin == "len" or op.name in vocab.TENSOR_METHODS):
                    return False
            elif isinstance(node, ast.NamedExpr) or syntax.last_name(node) == "data":
                return False
            elif key := syntax.dotted(node):
                if any(syntax.finish(allocation) <= b.when <= until for b in scope.bindings(key)):
                    return False
        return True

    def _new_slots(self) -> str | None:
        """A comprehension that allocates each slot as the source allocates the whole."""
        blank, source = self._placeholder.allocation, self._source
        sizes, call = blank.sizes, blank.factory.call
        if (
            not sizes
            or len(sizes) != len(self._layout.shape)
            or not shapes.has_rank(self._layout.shape)
        ):
            return None
        if self._layout.strides != shapes.CONTIGUOUS or not -len(sizes) <= self._dim < len(sizes):
            return None
        if (
            scope_of(call).bindings("range")
            or scope_of(call).loads("_")
            or blank.factory.keyword("size")
        ):
            return None
        count = sizes[self._dim]
        rest = [source.code(size) for size in sizes if size is not count]
        as_tuple = (
            not rest or blank.factory.name.endswith("full") or (sizes != call.args and rest[1:])
        )
        shape = f"({', '.join(rest)}{',' * (len(rest) == 1)})" if as_tuple else ", ".join(rest)
        others: list[ast.expr | ast.keyword] = [
            *call.args[1 if sizes != call.args else len(sizes) :],
            *call.keywords,
        ]
        given = ", ".join([shape, *map(source.code, others)])
        return f"[{source.code(call.func)}({given}) for _ in range({source.code(count)})]"
