"""Tensors that are told to require grad after a view of them was taken.

That view has no graph, and gets one from the first write that autograd sees. So it does not matter
who keeps the view, or how.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import (
    Function,
    Kind,
    Op,
    after,
    bits,
    definitions,
    key,
    takers,
    uses,
)
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.values import Instance

_NO_VIEWS = torch_ops.SAME_OR_COPY | {"data", "detach", "numpy"}


class Flags:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._search = Search(self._step)

    def earlier_view(self, tensor: Op) -> Op | None:
        return self._search.nearest(tensor) if self._program.features.has(Feature.FLAGS) else None

    def _step(self, op: Op) -> tuple[Op | None, list[Op]]:
        program = self._program
        alike = op.function.body.named[op.name] if op.kind is Kind.ATTRIBUTE else [op]
        names = [*(each for each in alike if key(each) == key(op)), *program.symbols.loads(op)]
        users = [use for name in names for user, _ in uses(name) for use in (user, *user.calls())]
        flags = list(filter(_is_flag, users))
        for view in filter(self._is_kept_view, users if flags else ()):
            if after(view) & bits(each for each in flags if each.function is view.function):
                return view, []
        return None, list(self._earlier(op))

    def _earlier(self, op: Op) -> Iterator[Op]:
        program = self._program
        yield from definitions(op)
        yield from (each for each in program.symbols.resolve(op) if isinstance(each, Op))
        yield from [op.receiver] if op.method == "requires_grad_" else program.earlier_names(op)
        for atom in program.known(op.args[0]) if op.kind is Kind.ATTRIBUTE else ():
            cls = atom.cls if isinstance(atom, Instance) else atom
            if isinstance(cls, Function) and cls.is_class:
                yield from program.classes.member(cls, op.name)
                yield from program.classes.fields(cls, op.name)

    def _is_kept_view(self, op: Op) -> bool:
        operation = self._program.operation(op)
        if not operation or not operation.aliases or operation.writes:
            return False
        taking = [self._program.operation(each) for each in takers(op)]
        is_spent = taking and all(each and not each.aliases for each in taking)
        is_kept = op in op.function.body.variables or not is_spent
        return is_kept and operation.name not in _NO_VIEWS and not _is_flag(op)


def _is_flag(op: Op) -> bool:
    if op.kind is Kind.STORE_ATTRIBUTE and op.name == "requires_grad":
        return op.stored.literal is not False
    return op.method == "requires_grad_" and all(e.literal is not False for e in op.inputs[1:])
