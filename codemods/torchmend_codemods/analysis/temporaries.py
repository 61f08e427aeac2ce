"""Whether a value is used up where it is made, or may be kept."""

from __future__ import annotations

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.ir import Kind, Op, key, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import TENSORS, Layer, is_only

# They keep nothing of what they are given.
CONSUMING = library.NUMBER_FUNCTIONS | torch_ops.words(
    "print str repr type id any all abs copy.deepcopy torch.save"
)


class Temporaries:
    def __init__(self, program: Program) -> None:
        self._program = program

    def is_only_for(self, store: Op) -> bool:
        """Whether nothing but the assignment gets the value, once for each time that it is made."""
        value, variables = store.args[1], store.function.body.variables
        while value not in variables and (operation := self._program.operation(value)):
            if len(value.users) > 1 or not operation.aliased:
                break
            value = operation.aliased[0]
        if value not in variables:
            return len(value.users) == 1
        operation = self._program.operation(value)
        is_local = value.function.outer is not None and value.block is store.block
        return (
            is_local
            and not (operation and operation.aliases)
            and all(
                user.statement is store.statement
                or (user.index < store.index and not self._is_kept_by(user, used))
                for user, used in uses(value)
            )
        )

    @memo
    def is_kept(self, op: Op) -> bool:
        """Whether an alias may outlast the assignment that it was made for, or its statement."""
        if op in op.function.body.variables and not self._feeds_one_assignment(op):
            return True
        if any(op in inner.defaults.values() for inner in op.function.body.defined.values()):
            return True
        return any(self._is_kept_by(user, op) for user in op.users)

    def _feeds_one_assignment(self, op: Op) -> bool:
        """Whether a local variable is last used by the first `x.data = y` that follows it."""
        ops = op.function.body.ops[op.index : op.block.end]
        store = next((each for each in ops if each.kind is Kind.STORE_ATTRIBUTE), None)
        if not store or store.name != "data" or not op.function.outer or op.function.body.defined:
            return False
        between = (each for each in ops[: store.index - op.index] if each.kind is Kind.CALL)
        is_quiet = all(
            each.statement is store.statement or self._program.operation(each) for each in between
        )
        return is_quiet and all(op.index < user.index <= store.index for user in op.users)

    def _is_kept_by(self, user: Op, used: Op) -> bool:
        program = self._program
        if user.kind is Kind.ATTRIBUTE and any(user.calls()):
            return any(self._is_kept_by(call, used) for call in user.calls())
        if user.kind is Kind.OPAQUE or user.name in torch_ops.METADATA:
            return False
        if user.kind is Kind.STORE_ITEM:
            is_copy = is_only(program.local_value(user.args[0]), TENSORS)
            return used is not user.args[0] and not is_copy
        if user.kind is Kind.STORE_ATTRIBUTE:
            is_itself = user.name == "data" and key(used) == key(user.args[0])
            return used is user.args[1] and not is_itself
        if operation := program.operation(user):
            is_stored_back = user.kind is Kind.OPERATOR and operation.writes and used.name == "data"
            is_alias = used in operation.aliased or used is operation.adopted
            return operation.name == "set_" or (
                is_alias and not is_stored_back and self.is_kept(user)
            )
        if user.kind is Kind.COLLECT:
            return self.is_kept(user)
        if callees := program.known_callees(user):
            parameters = [each for callee in callees for each in callee.parameters(used)]
            is_read = all(self._is_operand(use, each) for each in parameters for use in each.users)
            return not parameters or not is_read
        return not self.consumes(user)

    def consumes(self, call: Op) -> bool:
        """Whether it is a call of a builtin, or of torch, that keeps none of its arguments."""
        if call.kind is not Kind.CALL:
            return False
        value = self._program.known(call.args[0])
        is_computing = value and all(
            isinstance(atom, Layer)
            and (atom.name in torch_ops.PLAIN_LAYERS or atom.name.endswith(("Loss", "Cell")))
            for atom in value
        )
        is_loading = call.method == "load_state_dict" and not self._program.callees(call)
        return bool(is_computing) or is_loading or self._program.symbols.callee(call) in CONSUMING

    def _is_operand(self, user: Op, used: Op) -> bool:
        operation = self._program.operation(next(user.calls(), user))
        return user.kind is Kind.OPAQUE or bool(
            operation and used not in (*operation.aliased, operation.adopted)
        )
