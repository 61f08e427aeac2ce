"""Tensors that the code shows to have a node in a graph: *activations*, and views of leaves."""

from __future__ import annotations

from collections.abc import Iterable

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.gradients import HOLDING, Gradients, held
from torchmend_codemods.analysis.ir import Kind, Op, is_sliced
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.values import Is, Layer

# A value, and whether the tensor was computed from it.
_Step = tuple[Op, bool]


class Activations:
    def __init__(self, program: Program, gradients: Gradients) -> None:
        self._program, self._gradients = program, gradients
        self._to_graph = Search(self._step_to_graph)

    def has_node(self, op: Op) -> bool:
        """Whether a layer gave it, or it is computed from a leaf or from what a layer gave."""
        return self._to_graph.nearest((op, False)) is not None

    def _step_to_graph(self, step: _Step) -> tuple[Op | None, list[_Step]]:
        (op, is_input), program = step, self._program
        if self._gradients.is_leaf(op):
            return op if is_input else None, []
        is_off = program.operations.is_grad_off(op)
        if op.kind in HOLDING:
            return None, [(each, is_input or is_sliced(op)) for each in held(op)]
        if operation := program.operation(op):
            if "d" not in operation.letters or is_off:
                return None, []
            is_same = operation.writes or operation.name in torch_ops.SAME_OR_COPY
            inputs = operation.aliased or operation.inputs
            return None, [(each, is_input or not is_same) for each in inputs]
        if collected := _collected(program, op):
            return None, [(each, is_input) for each in collected]
        if op.kind is Kind.CALL and is_off:
            return None, []
        if op.kind is Kind.CALL and op.inputs[1:] and self.runs_layer(op):
            return op, []
        if op.kind is Kind.CALL and not program.known_callees(op):
            inputs = op.inputs[1:] if self._gradients.is_tracked(op) else ()
            return None, [(each, is_input) for each in inputs]
        return None, [(each, is_input) for each in program.earlier_names(op)]

    @memo
    def history(self, target: Op) -> list[Op]:
        """All that an activation may be, or be a view of, wherever it was kept on the way."""
        found = dict.fromkeys([target] * self.has_node(target))
        pending = list(found)
        for op in pending:
            earlier = [each for each in dict.fromkeys(self._earlier(op)) if each not in found]
            found.update(dict.fromkeys(earlier))
            pending += earlier
        return pending

    def _earlier(self, op: Op) -> Iterable[Op]:
        program = self._program
        if op.kind in HOLDING:
            is_copied = op.kind is Kind.STORE_ITEM and self._gradients.is_tensor(op.args[0])
            return op.args[:1] if is_copied else held(op)
        if operation := program.operation(op):
            return operation.aliased if "d" in operation.letters else ()
        return _collected(program, op) or program.earlier_names(op)

    def runs_layer(self, call: Op) -> bool:
        called = () if self._program.symbols.callee(call) else self._program.known(call.args[0])
        is_named = Is.UNKNOWN in called and names.suggests_model(names.name_of(call.args[0]))
        return is_named or any(isinstance(atom, Layer) or atom is Is.MODULE for atom in called)


def _collected(program: Program, op: Op) -> tuple[Op, ...]:
    """The arguments whose items the like of `list` or `zip` hands on."""
    dotted = program.symbols.callee(op)
    return library.iterated(dotted, op) if dotted in library.COLLECTING | library.JOINING else ()
