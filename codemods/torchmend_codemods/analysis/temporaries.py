"""Whether a value is used up where it is made, or may be kept."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.calls import Call
from torchmend_codemods.analysis.ir import Function, Kind, Op, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import (
    NUMBER,
    TENSORS,
    Is,
    Layer,
    is_only,
    is_open,
)

# They keep nothing of what they are given.
CONSUMING = library.NUMBER_FUNCTIONS | torch_ops.words(
    "print str repr type id any all abs copy.deepcopy torch.save"
)


def is_seed(program: Program, call: Op, used: Op) -> bool:
    """Whether a backward pass starts from it. Hooks and results may get views of that gradient."""
    dotted = program.symbols.callee(call)
    if dotted == "torch.autograd.grad":
        return used in (*call.args[3:], *call.keywords.values())
    if dotted == "torch.autograd.backward":
        return used is call.argument(1, "grad_tensors")
    return call.method == "backward" and used is call.argument(0, "gradient")


class Temporaries:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._quiet: dict[Function, bool] = {}

    def is_only_for(self, store: Op) -> bool:
        """Whether nothing but the assignment gets the value, once for each time that it is made."""
        value, variables = store.args[1], store.function.body.variables
        while value not in variables and (operation := self._program.operation(value)):
            if not operation.aliased:
                break
            value = operation.aliased[0]
        operation = self._program.operation(value)
        return (
            (value not in variables or self._is_local(value, [store]))
            and not (operation and operation.aliased)
            and all(
                user.statement is store.statement
                or (user.index < store.index and not self._is_kept_by(user, used))
                for user, used in uses(value)
            )
        )

    @memo
    def is_kept(self, op: Op) -> bool:
        """Whether an alias may still be in use when some `x.data = y` runs."""
        body = op.function.body
        if op in body.variables and not self._is_local(op, op.users):
            return True
        if any(op in inner.defaults.values() for inner in body.defined.values()):
            return True
        last = max((each.index for user in op.users for each in (user, *user.calls())), default=0)
        is_quiet = self._is_quiet(body.ops[op.index + 1 : last])
        return not is_quiet or any(self._is_kept_by(user, op) for user in op.users)

    def _is_local(self, variable: Op, users: Iterable[Op]) -> bool:
        """Whether only its function reads it, and no loop or branch lies before the users."""
        function = variable.function
        return (
            bool(function.outer and not function.is_class)
            and all(user.block is variable.block for user in users)
            and not any(self._program.symbols.loads(variable))
        )

    def _is_quiet(self, ops: Iterable[Op]) -> bool:
        """Whether no assignment can run among them."""
        return not any(map(self._may_assign, ops))

    def _may_assign(self, op: Op) -> bool:
        if op.kind is Kind.STORE_ATTRIBUTE:
            return op.name == "data"
        if op.kind is not Kind.CALL:
            is_managed = op.kind in (Kind.ENTER, Kind.EXIT)
            is_managed = is_managed and not self._program.symbols.callee(op.args[0]).startswith(
                "torch."
            )
            is_paused = op.kind is Kind.YIELD or op.name == "await"
            return is_managed or is_paused or bool(self._program.callees(op))
        if callees := self.callees(op):
            return not all(self._runs_quietly(each.function) for each in callees)
        is_plain = self._program.symbols.callee(op).startswith(("math.", "numpy."))
        is_plain = is_plain or bool(self._program.operation(op) and op.method != "backward")
        return not is_plain and not self.consumes(op)

    def _runs_quietly(self, function: Function) -> bool:
        if function not in self._quiet:
            self._quiet[function] = False  # That is the answer for a recursive one.
            self._quiet[function] = self._is_quiet(function.body.ops)
        return self._quiet[function]

    def _is_kept_by(self, user: Op, used: Op) -> bool:
        if user.kind is Kind.ATTRIBUTE:
            if user.name in torch_ops.METADATA:
                return False
            if any(user.calls()):
                return any(self._is_kept_by(call, used) for call in user.calls())
        if user.kind is Kind.OPAQUE:
            return user.name == "key"
        if user.kind is Kind.COLLECT or (user.kind is Kind.STORE_ITEM and used is user.args[0]):
            return self.is_kept(user)
        if user.kind is Kind.STORE_ITEM:
            return not is_only(self._program.local_value(user.args[0]), TENSORS)
        if user.kind is Kind.STORE_ATTRIBUTE:
            is_stored_back = user.name == "data" and user.node is user.statement  # `x.data += v`
            return used is user.args[1] and not is_stored_back
        if is_seed(self._program, user, used):
            return True
        if operation := self.operation(user, used):
            # A tensor from an array has a version of its own, so a graph may hold it unnoticed.
            is_wrapped = Is.ARRAY in self._program.local_value(used) and "t" in operation.letters
            is_alias = used in operation.aliased or used is operation.adopted
            return operation.name in torch_ops.RESHAPES or (
                is_alias and (is_wrapped or self.is_kept(user))
            )
        if callees := self.callees(user):
            parameters = [each for callee in callees for each in callee.parameters(used)]
            return not parameters or self._may_assign(user) or any(map(self.is_kept, parameters))
        return not self.consumes(user)

    def operation(self, user: Op, used: Op) -> Operation | None:
        """The torch operation that gets a value, unless it may be a set's `add` or a list's `+`."""
        program, operation = self._program, self._program.operation(user)
        if operation and user.kind is Kind.OPERATOR:
            values = [program.known(each) for each in user.args if each.name != "data"]
            may_join = operation.plain_name == "add" and sum(map(is_open, values)) > 1
            is_other = may_join or any(Is.CONTAINER in each for each in values)
            return None if is_other or self._may_overload(user) else operation
        if operation and user.method and not program.symbols.callee(user):
            is_tensor = user.receiver.name == "data" or user.method.endswith("_")
            is_tensor = is_tensor or is_only(program.known(user.receiver), TENSORS)
            return operation if is_tensor or used is user.receiver else None
        return operation

    def _may_overload(self, operator: Op) -> bool:
        """Whether an operand may be no tensor or number, and have the project's own operator."""
        program = self._program
        return any(
            program.classes.methods_named(name)
            and not is_only(program.known(this), TENSORS | NUMBER)
            for name, this, _ in specials(operator)
        )

    @memo
    def callees(self, op: Op) -> list[Call]:
        """What a call runs, where that is nothing but the project's own functions."""
        program = self._program
        found = program.known_callees(op) and program.all_callees(op, program.known(op.args[0]))
        return [] if any(call.function.is_wrapped for call in found) else found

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
        is_computing = is_computing and not self._intercepts_layers
        is_computing = is_computing and not self._program.may_be_exchanged(call.args[0])
        is_loading = call.method == "load_state_dict" and not self._has_own_loader
        return bool(is_computing) or is_loading or self._program.symbols.callee(call) in CONSUMING

    @cached_property
    def _intercepts_layers(self) -> bool:
        """Whether a hook, or another `forward`, may get what one of torch's layers is given."""
        is_hooked = self._program.features.hooks_layers
        return is_hooked or self._program.classes.is_replaced("forward")

    @cached_property
    def _has_own_loader(self) -> bool:
        files = self._program.project.mentioning("load_state_dict")
        return any("def load_state_dict" in file.text for file in files)
