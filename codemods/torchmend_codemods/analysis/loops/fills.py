"""Finds placeholders, and all that happens to each until its last loop ends."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import results_of
from torchmend_codemods.analysis.ir import Function, Kind, Op, definitions, outward
from torchmend_codemods.analysis.loops import allocations
from torchmend_codemods.analysis.loops.allocations import Allocation
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.analysis.loops.shapes import is_full
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.values import TENSORS, Is, kinds

LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
_NO_TENSORS = frozenset({Is.NUMBER, Is.ARRAY, Is.TEXT})
_METADATA = torch_ops.words("shape size dtype device dim ndim")


class Slot(NamedTuple):
    """`out[:, t]`. There are two indices for a cell of a matrix, and a slice for a chunk."""

    node: ast.Subscript
    dim: int  # That of the first index; negative after an ellipsis.
    indices: tuple[ast.expr, ...]
    data: ast.Attribute | None  # The `out.data` that it is taken from.

    @property
    def is_chunk(self) -> bool:
        return _is_slice(self.indices[0])


class Write(NamedTuple):
    slot: Slot
    op: Op
    value: Op

    @property
    def statement(self) -> ast.stmt:
        statement: ast.stmt = self.op.statement
        return statement


@dataclass(eq=False)
class Fill:
    target: ast.Name
    made: Op  # The whole expression that is assigned.
    allocation: Allocation
    statements: list[ast.stmt]  # From the allocation to the one that holds the last loop.
    preparations: list[ast.stmt] = field(default_factory=list)  # Such as `out = out.cuda()`.
    writes: list[Write] = field(default_factory=list)
    reads: list[Slot] = field(default_factory=list)
    metadata: list[ast.expr] = field(default_factory=list)  # `out.size`, `len(out)` and the like.
    whole_uses: list[ast.Name] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.target.id

    @property
    def function(self) -> Function:
        return self.made.function

    @cached_property
    def looped(self) -> list[Write]:
        return [write for write in self.writes if self.loops_around(write.statement)]

    @cached_property
    def region(self) -> range:
        """The indices of the operations after the allocation, up to the last loop's end."""
        inside = {node for each in self.statements for node in ast.walk(each)}
        last = max(op.index for op in self.function.body.ops if op.statement in inside)
        return range(self.made.index + 1, last + 1)

    @property
    def ops(self) -> list[Op]:
        return self.function.body.ops[self.region.start : self.region.stop]

    def loops_around(self, statement: ast.stmt) -> list[ast.For | ast.While]:
        """Those that begin after the allocation, outermost first."""
        loops = (each for each in outward(self.function, statement) if isinstance(each, LOOPS))
        return [each for each in loops if each.lineno > self.target.lineno][::-1]


def block_of(function: Function, statement: ast.stmt) -> list[ast.stmt]:
    parent = function.body.outer.get(statement, function.node)
    holders = [parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())]
    blocks = (getattr(each, f, []) for each in holders for f in ("body", "orelse", "finalbody"))
    return next(each for each in blocks if statement in each)


def find_fills(program: Program, module: Module) -> Iterator[Fill]:
    for function in module.functions_at(fill_offsets(module.text)):
        if function.is_class:
            continue
        body = function.body
        bound = (op for ops in body.bindings.values() for op in ops if op.kind is not Kind.IMPORT)
        stored = {
            getattr(node, "id", None)
            for op in body.ops
            if op.block.loop and (op.kind is Kind.STORE_ITEM or op.method == "copy_")
            for node in ast.walk(op.node)
        }
        for statement in dict.fromkeys(op.statement for op in bound):
            for target, value in _assigned(statement):
                if target.id in stored and target.id not in module.declared["global"]:
                    made = allocations.allocation(program, body.at[value])
                    if made and made.root.statement is statement:
                        fill = Fill(target, body.at[value], made, [statement])
                        yield from [fill] * (_gather(fill) and _stores_slots(program, fill))


def _assigned(statement: ast.AST) -> Iterator[tuple[ast.Name, ast.expr]]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            yield from ((t, v) for t, v in pairs if isinstance(t, ast.Name))
        case ast.Assign([ast.Name() as target], value):
            yield target, value
        case ast.AnnAssign(ast.Name() as target, _, ast.expr() as value):
            yield target, value


def _gather(fill: Fill) -> bool:
    """Take in the statements that follow, as long as loops fill the tensor. False if none does."""
    first = fill.statements[0]
    block = block_of(fill.function, first)
    start, is_filled = block.index(first), False
    pending = Fill(fill.target, fill.made, fill.allocation, [])
    for at, statement in enumerate(block[start + 1 :], start + 1):
        is_untouched = not (is_filled or pending.writes or pending.reads or pending.whole_uses)
        if is_untouched and preparation(fill, statement):
            fill.preparations.append(statement)
            continue
        earlier = len(pending.writes)
        _note_uses(pending, statement)
        is_rebound = any(not isinstance(each.ctx, ast.Load) for each in pending.whole_uses)
        if is_rebound or (is_filled and pending.whole_uses):
            break
        if any(fill.loops_around(write.statement) for write in pending.writes[earlier:]):
            fill.statements, is_filled = block[start : at + 1], True
            fill.writes += pending.writes
            fill.reads += pending.reads
            fill.metadata += pending.metadata
            fill.whole_uses += pending.whole_uses
            pending = Fill(fill.target, fill.made, fill.allocation, [])
    fill.writes.sort(key=lambda write: write.op.index)
    return is_filled


def preparation(fill: Fill, statement: ast.stmt) -> ast.Call | None:
    """The call in `out = out.cuda()` or `out.fill_(1)`, which may be under a condition."""
    if sum(getattr(node, "id", "") == fill.name for node in ast.walk(statement)) > 3:
        return None
    match own_part(fill, statement):
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(fill.name), method)) as call):
            return call if method in allocations.FILLS else None
        case ast.Assign([ast.Name(fill.name)], ast.IfExp(_, value, ast.Name(fill.name))):
            pass
        case ast.Assign([ast.Name(fill.name)], value):
            pass
        case _:
            return None
    match value:
        case ast.Call(ast.Attribute(ast.Name(fill.name), method)):
            return value if method in allocations.CONVERSIONS else None
        case ast.Call(
            ast.Name("Variable") | ast.Attribute(_, "Variable"), [ast.Name(fill.name)], []
        ):
            return value
    return None


def own_part(fill: Fill, statement: ast.stmt) -> ast.stmt:
    """The one statement about the placeholder in an `if`, which may move other tensors too."""
    if isinstance(statement, ast.If) and not statement.orelse:
        parts = [each for each in (statement.test, *statement.body) if fill.name in _names(each)]
        if len(parts) == 1 and isinstance(parts[0], ast.stmt):
            return parts[0]
    return statement


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _note_uses(fill: Fill, statement: ast.stmt) -> None:
    at, nodes = fill.function.body.at, list(ast.walk(statement))
    mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == fill.name]
    if not mentions:
        return
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    deferred = {each for node in nodes if isinstance(node, _SCOPES) for each in ast.walk(node)}
    for name in mentions:
        parent, slot = parents[name], _slot(name, parents)
        outer = parents[slot.node] if slot else parent
        if name in deferred:
            fill.whole_uses.append(name)
        elif (isinstance(parent, ast.Attribute) and parent.attr in _METADATA) or (
            isinstance(parent, ast.Call) and getattr(parent.func, "id", "") == "len"
        ):
            fill.metadata.append(parent)
        elif slot is None or slot.node not in at:
            fill.whole_uses.append(name)
        elif at[slot.node].kind is Kind.STORE_ITEM and isinstance(
            at[slot.node].statement, ast.Assign
        ):
            fill.writes.append(Write(slot, at[slot.node], at[slot.node].args[1]))
        elif getattr(outer, "attr", "") == "copy_" and _is_copy(at.get(parents[outer])):
            fill.writes.append(Write(slot, at[parents[outer]], at[parents[outer]].args[1]))
        elif isinstance(slot.node.ctx, ast.Load) and not slot.data:
            fill.reads.append(slot)
        else:
            fill.whole_uses.append(name)


def _is_copy(call: Op | None) -> bool:
    if call is None or call.kind is not Kind.CALL or len(call.inputs) != 2 or call.keywords:
        return False
    return isinstance(call.statement, ast.Expr) and call.statement.value is call.node


def _slot(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> Slot | None:
    node = parents[name]
    data = node if isinstance(node, ast.Attribute) and node.attr == "data" else None
    node = parents[data] if data else node
    if not isinstance(node, ast.Subscript) or node.value is not (data or name):
        return None
    pieces = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
    outer = parents[node]
    if isinstance(outer, ast.Subscript) and isinstance(outer.ctx, ast.Store):
        if outer.value is node and isinstance(node.slice, ast.Name):  # `out[i][j] = v`
            node = outer
            pieces += node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    dots = [at for at, each in enumerate(pieces) if getattr(each, "value", 0) is ...]
    used = [at for at, each in enumerate(pieces) if at not in dots and not is_full(each)]
    if not used or len(dots) > 1 or used[-1] - used[0] != len(used) - 1:
        return None
    dim = used[0] - len(pieces) * bool(dots and dots[0] < used[0])
    return Slot(node, dim, tuple(pieces[at] for at in used), data)


def _stores_slots(program: Program, fill: Fill) -> bool:
    """Whether the loop stores whole slots, cells or chunks, and what it stores are tensors."""
    at, first = fill.function.body.at, fill.looped[0]
    loops = fill.loops_around(first.statement)
    indices = first.slot.indices
    if len(indices) > len(loops) or (indices[1:] and any(map(_is_slice, indices))):
        return False  # Padding, or a part of a slot.
    if not all(_moves(at[index], fill) for index in indices):
        return False
    if not all(_is_slice(each) or allocations.is_integer(program, at[each]) for each in indices):
        return False  # A mask, or several rows at once.
    return all(is_tensor(program, write.value) for write in fill.looped)


def _is_slice(index: ast.expr) -> bool:
    return isinstance(index, ast.Slice)


def _moves(index: Op, fill: Fill) -> bool:
    """Whether an index may differ from one round to the next."""
    if index.index not in fill.region or not index.block.loop:
        return False
    is_counter = index.kind in (Kind.PHI, Kind.ELEMENT) or index.name == "count"
    return is_counter or any(_moves(each, fill) for each in index.inputs)


def is_tensor(program: Program, value: Op) -> bool:
    """Whether nothing shows a number or an array, and it is no unknown item of a sequence."""
    found = kinds(program.local_value(value) if value.function.owner else passed(program, value))
    if value.kind is Kind.CALL and value.args[0].kind is Kind.PARAMETER:
        results = results_of(program.graph.callees(value, passed(program, value.args[0])))
        found = found.union(*map(program.local_value, results))
    is_computed = all(op.kind is not Kind.ELEMENT for op in definitions(value))
    return found.isdisjoint(_NO_TENSORS) and (is_computed or not found.isdisjoint(TENSORS))
