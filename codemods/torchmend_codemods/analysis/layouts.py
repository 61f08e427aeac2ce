"""Which tensors are new, and have the shape and strides of another."""

from __future__ import annotations

import ast
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import Call
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, identity, key, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.sources import Sources
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import TENSORS, Is, is_only, is_open

_SIZED = (torch_ops.FACTORIES | torch_ops.NEW) - {"tensor", "new_tensor", "normal", "full"}
_SAME_LAYOUT = torch_ops.MOVES | torch_ops.words(
    "Parameter Variable requires_grad_ to type float detach contiguous data"
)
_PERMUTING = frozenset(Feature.PERMUTING.words) | {"t", "T", "mT"}
_FLOATING = torch_ops.words("empty zeros ones rand randn eye linspace Tensor FloatTensor float")
_PARAMETERS = frozenset({Is.PARAMETER})


class _Inside(NamedTuple):
    """The calls that lead from the assignment into a helper."""

    call: Call
    outer: _Inside | None


class Layouts:
    def __init__(self, program: Program, dtypes: Sources) -> None:
        self._program, self._dtypes = program, dtypes

    @memo
    def is_update(
        self, target: Op, value: Op, inside: _Inside | None = None, trusts_twins: bool = False
    ) -> bool:
        """Whether the value is a new tensor that is laid out like the target.

        A twin may have another shape. Where it meets x, the result has x's shape or a larger one,
        on which `copy_` raises. Alone it may be smaller, and `copy_` would broadcast it.
        """
        value = _undetached(value)
        operation = self._program.operation(value)
        if operation is None:
            return self._returns_update(target, value, inside, trusts_twins)
        name, subject = operation.name, operation.subject
        if value.kind is Kind.ITEM or "memory_format" in operation.keywords or subject is None:
            return False
        if operation.writes:
            is_reshaped = name in torch_ops.RESHAPES
            return not is_reshaped and self.is_update(target, subject, inside, trusts_twins)
        if name in torch_ops.LIKE:
            return self._is_alike(subject, target, inside, trusts_twins)
        if name in _SIZED:
            size = operation.operands[name in torch_ops.NEW :][:1]
            is_contiguous = not self._program.features.has(Feature.PERMUTING)
            return bool(size) and is_contiguous and _is_shape_of(size[0], target)
        tensors = [op for op in operation.inputs if not self._is_scalar(op, inside)]
        is_pairwise = name in ("max", "min") and len(tensors) == 2
        return (
            (operation.is_elementwise or is_pairwise)
            and not operation.aliases
            and bool(tensors)
            and all(self._is_alike(op, target, inside, True) for op in tensors)
            and (trusts_twins or any(self._is_alike(op, target, inside, False) for op in tensors))
        )

    def _returns_update(
        self, target: Op, call: Op, inside: _Inside | None, trusts_twins: bool
    ) -> bool:
        """Whether a helper computes one, and does nothing else with it."""
        program, outer = self._program, inside
        callees = program.known_callees(call) and program.all_callees(
            call, program.known(call.args[0])
        )
        while outer:
            if any(each.function is outer.call.function for each in callees):
                return False
            outer = outer.outer
        results = [(each, result) for each in callees for result in each.function.results]
        return bool(results) and all(
            self._is_private(result)
            and not callee.function.is_wrapped
            and self.is_update(target, result, _Inside(callee, inside), trusts_twins)
            for callee, result in results
        )

    def _is_private(self, op: Op) -> bool:
        """Whether one operation gets it, once; and the same of all that it is an alias of."""
        op = identity(op)
        users, operation = [user for user, _ in uses(op)], self._program.operation(op)
        return (
            len(users) == 1
            and (users[0].block is op.block or not users[0].block.loop)
            and not any(self._program.symbols.loads(op))
            and all(map(self._is_private, operation.aliased if operation else ()))
        )

    def _is_scalar(self, op: Op, inside: _Inside | None) -> bool:
        op = identity(op)
        if inside and op.kind is Kind.PARAMETER and (given := inside.call.argument(op)):
            return self._is_scalar(given, inside.outer)
        operation = self._program.operation(op)
        is_reduced = (
            operation and operation.name in torch_ops.REDUCTIONS and len(operation.inputs) == 1
        )
        return bool(is_reduced) or self._dtypes.is_number(op)

    def _is_alike(self, op: Op, target: Op, inside: _Inside | None, trusts_twins: bool) -> bool:
        """Whether it is x, its gradient, what x was made like, its twin, or an update of those."""
        op, target = _undetached(op), identity(target)
        if inside and op.kind is Kind.PARAMETER and (given := inside.call.argument(op)):
            return self._is_alike(given, target, inside.outer, trusts_twins)
        root, *steps = spelled = key(op)
        if spelled in (key(target), (*key(target), "grad")):
            return True
        if isinstance(root, Op) and steps in ([], ["grad"]):
            if root is self._pattern(target) or (trusts_twins and self._is_twin(root, target)):
                return True
        return self.is_update(target, op, inside, trusts_twins)

    def _pattern(self, op: Op) -> Op | None:
        """The tensor that `op` was cloned from, or made like."""
        while (operation := self._program.operation(op := identity(op))) and operation.subject:
            if operation.name in torch_ops.LIKE or operation.name == "clone":
                return _undetached(operation.subject)
            if operation.name not in _SAME_LAYOUT - {"contiguous"} and not operation.writes:
                break
            op = operation.subject
        return None

    def _is_twin(self, op: Op, target: Op) -> bool:
        """Whether one `zip` pairs the parameter with one of another model, or with its gradient."""
        mine, theirs = (each.args[0] if each.kind is Kind.UNPACK else each for each in (target, op))
        if not mine.kind is theirs.kind is Kind.ELEMENT or mine.node is not theirs.node:
            return False
        program = self._program
        is_gradient = program.symbols.callee(identity(theirs.args[0])) == "torch.autograd.grad"
        is_parameter = [is_only(program.value(each), _PARAMETERS) for each in (target, op)]
        return is_parameter[0] and (is_gradient or is_parameter[1])

    def is_row_major(self, op: Op) -> bool:
        """Whether a factory made it, and only elementwise operations have followed."""
        operation = self._program.operation(identity(op))
        if operation is None:
            return self._dtypes.is_number(op)
        if operation.name in _SIZED or (operation.name.endswith("Tensor") and self.is_dense(op)):
            return True
        if operation.name in _SAME_LAYOUT or operation.writes:
            is_kept = operation.name not in torch_ops.RESHAPES
            return is_kept and all(map(self.is_row_major, operation.operands[:1]))
        return "e" in operation.letters and all(map(self.is_row_major, operation.inputs))

    def _may_adopt(self, given: Op) -> bool:
        """False where a legacy constructor gets a size or a list, and so makes new storage."""
        value = self._program.known(given)
        return is_open(value) or not value.isdisjoint(TENSORS | {Is.ARRAY})

    def is_dense(self, op: Op) -> bool:
        """Whether it is a new tensor, which shares no storage and has no gaps or repeats."""
        operation = self._program.operation(identity(op))
        if not operation or "out" in operation.keywords:
            return False
        name, subject = operation.name, operation.subject
        if operation.adopted:
            return not self._may_adopt(operation.adopted)
        if name in torch_ops.FACTORIES | torch_ops.NEW | torch_ops.LIKE or name.endswith("Tensor"):
            return True
        if (
            subject
            and (operation.writes or name in _SAME_LAYOUT)
            and name not in torch_ops.RESHAPES
        ):
            return self._is_private(subject) and self.is_dense(subject)
        inner = filter(None, map(self._program.operation, operation.inputs))
        is_permuted = any(each.name in _PERMUTING for each in inner)
        return "e" in operation.letters and not operation.aliases and not is_permuted

    def is_floating(self, op: Op) -> bool:
        """Whether a new tensor surely holds no integers, to which `copy_` would round."""
        operation = self._program.operation(op := identity(op))
        if not operation or _needs_gradient(op, operation):
            return bool(operation)
        if "dtype" in operation.keywords:
            return operation.keywords["dtype"].name.startswith("float")
        if operation.name in ("full", "tensor"):
            return any(type(getattr(node, "value", 0)) is float for node in ast.walk(op.node))
        given = operation.operands[1:] if operation.name in ("to", "type") else ()
        if any(self._dtypes.axis_of(each) != "device" for each in given):
            return False
        subject = operation.subject
        is_kept = subject and ("k" in operation.letters or operation.name in _SAME_LAYOUT)
        return operation.name in _FLOATING or bool(
            subject and is_kept and self.is_floating(subject)
        )


def _needs_gradient(op: Op, operation: Operation) -> bool:
    """Only a floating tensor can."""
    flag = op.argument(1 if operation.name == "Parameter" else -1, "requires_grad")
    if flag or operation.name in ("Parameter", "requires_grad_"):
        return all(each.literal is True for each in ([flag] if flag else operation.operands[1:]))
    return any(
        user.name == "requires_grad_"
        or (user.name == "requires_grad" and user.args[-1].literal is True)
        for user in op.users
    )


def _undetached(op: Op) -> Op:
    op = identity(op)
    while op.method == "detach" or (op.kind is Kind.ATTRIBUTE and op.name == "data"):
        op = identity(op.receiver if op.kind is Kind.CALL else op.args[0])
    return op


def _is_shape_of(size: Op, target: Op) -> bool:
    member = size.args[0] if size.kind is Kind.CALL and len(size.inputs) == 1 else size
    is_shape = member.kind is Kind.ATTRIBUTE and member.name in ("shape", "size")
    return is_shape and key(member.args[0]) == key(target)
