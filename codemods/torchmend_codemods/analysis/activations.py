"""Tensors that the code shows to have a node in a graph: *activations*, and views of leaves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torchmend_codemods.analysis import library, names, torch_ops
from torchmend_codemods.analysis.calls import results_of
from torchmend_codemods.analysis.gradients import HOLDING, Gradients, held
from torchmend_codemods.analysis.ir import Kind, Op, definitions, is_sliced, key
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.values import Is, Layer, classes_in, leaves

_NO_ACTIVATIONS = torch_ops.METADATA | torch_ops.AUTOGRAD_STATE | torch_ops.BUFFER_NAMES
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
        if (holders := self._holders(op)) is not None:
            return None, [(each, is_input or is_sliced(op)) for each in holders]
        if operation := program.operation(op):
            if "d" not in operation.letters or is_off:
                return None, []
            is_same = operation.writes or operation.name in torch_ops.SAME_OR_COPY
            inputs = operation.aliased or operation.inputs
            return None, [(each, is_input or not is_same) for each in inputs]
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
        if (holders := self._holders(op)) is not None:
            return holders
        if operation := self._program.operation(op):
            return operation.aliased if "d" in operation.letters else ()
        return self._program.earlier_names(op)

    @memo
    def _holders(self, op: Op) -> Sequence[Op] | None:
        """What a container or a record is made of, or what a part comes from. Else None."""
        program = self._program
        if op.kind in (Kind.ATTRIBUTE, Kind.ITEM) and (results := results_of(program.callees(op))):
            return results
        if op.kind in HOLDING:
            is_copied = op.kind is Kind.STORE_ITEM and self._gradients.is_tensor(op.args[0])
            return op.args[:1] if is_copied else held(op)
        if op.kind is Kind.ATTRIBUTE:
            return None if op.name in torch_ops.VIEW_ATTRIBUTES else self._stored_in(op)
        if op.method in library.CONTAINER_METHODS and not program.callees(op):
            return (op.receiver, *op.args[2:])
        dotted = program.symbols.callee(op)
        if dotted in library.COLLECTING | library.JOINING:
            return (*library.iterated(dotted, op), *op.keywords.values())
        return op.inputs[1:] if program.builds_object(op) else None

    def _stored_in(self, field: Op) -> list[Op]:
        """What its class or its file stores there, or what its record was made with."""
        program, owner = self._program, field.args[0]
        if field.name in _NO_ACTIVATIONS or program.symbols.dotted(field):
            return []
        classes = set(classes_in(program.known(owner)))
        stores = field.function.module.named(field.name) if classes else ()
        found = [*program.earlier_names(field)] + [
            op.stored
            for op in (*stores, *field.function.body.named[field.name])
            if op.kind is Kind.STORE_ATTRIBUTE
            if key(op.args[0]) == key(owner) or classes & {*classes_in(program.known(op.args[0]))}
        ]
        makers = definitions(owner) * (not found and owner is not field.function.this)
        for op in makers:
            if program.builds_object(op):
                found += [op.keywords[field.name]] if field.name in op.keywords else op.args[1:]
            elif op.kind is Kind.CALL and self.runs_layer(op):
                found.append(op)
            elif op.kind is not Kind.ATTRIBUTE:
                earlier = (e for each in program.earlier_names(op) for e in definitions(each))
                makers += [each for each in dict.fromkeys(earlier) if each not in makers]
        return found

    def runs_layer(self, call: Op) -> bool:
        program = self._program
        if dotted := program.symbols.callee(call):
            given = (atom for op in call.args[1:] for atom in leaves(program.local_value(op)))
            return dotted == "functools.reduce" and any(map(program.is_module, given))
        called = program.known(call.args[0])
        is_named = Is.UNKNOWN in called and names.suggests_model(names.name_of(call.args[0]))
        # A class without a forward pass of its own has that of the layer which it extends.
        entries = (program.classes.methods(cls, "forward") for cls in classes_in(called))
        is_inherited = not any(entries) and any(map(program.is_module, called))
        is_layer = any(isinstance(atom, Layer) or atom is Is.MODULE for atom in called)
        return is_named or is_layer or is_inherited
