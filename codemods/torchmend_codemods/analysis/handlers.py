"""Where the project catches an error, and so would notice a rewrite that raises another."""

from __future__ import annotations

import ast

from torchmend_codemods.analysis.ir import Kind, Op, outward
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.values import Is

_MISSING = "AttributeError"


def is_caught(op: Op, *errors: str) -> bool:
    """Whether a `try` around it names one of the errors. A bare `except` names "Exception"."""
    around = outward(op.function, op.statement)
    handlers = (each for statement in around for each in getattr(statement, "handlers", ()))
    named = (ast.unparse(each.type) if each.type else "Exception" for each in handlers)
    return any(error in text for text in named for error in errors)


def _may_take_none(user: Op, data: Op) -> bool:
    if user.kind is Kind.OPERATOR:
        return user.name in ("eq", "ne")
    is_index = data is user.args[-1] and (user.kind is Kind.ITEM or bool(user.args[2:]))
    return is_index or user.kind not in (Kind.ITEM, Kind.STORE_ITEM)


class Handlers:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._upwards = Search(self._step_to_callers)

    def catch_none(self, data: Op) -> bool:
        """Whether the code counts on `None.data` to raise an `AttributeError`, as `detach` does."""
        takers = [user for user in data.users if user.kind is not Kind.ATTRIBUTE]
        tensor = data.args[0]
        is_optional = bool(takers) and (
            tensor.name in ("grad", "bias") or Is.NONE in self._program.value(tensor)
        )
        # Under any handler, an operation that takes None would go on where the old one stopped.
        goes_on = any(_may_take_none(user, data) for user in takers)
        if is_optional and goes_on and is_caught(data, "Exception"):
            return True
        if not self._program.project.mentioning(_MISSING):
            return False
        return bool(self._upwards.nearest(data)) if is_optional else self._is_guarded(data)

    def _step_to_callers(self, op: Op) -> tuple[bool | None, list[Op]]:
        if self._is_guarded(op):
            return True, []
        callers = self._program.graph.callers(op.function, not op.function.owner)
        return None, [call.op for call in callers.calls]

    def _is_guarded(self, op: Op) -> bool:
        wrappers = filter(None, (*op.contexts, *op.function.decorators))
        is_near = op.function.module.has(_MISSING) and is_caught(op, _MISSING)
        return is_near or any(map(self._may_swallow, wrappers))

    def _may_swallow(self, wrapper: Op) -> bool:
        """Whether a context manager or a decorator is given the error, or names it in its body."""
        symbols = self._program.symbols
        made = (
            op for op in symbols.resolve(wrapper) if isinstance(op, Op) and op.kind is Kind.CALL
        )
        parts = [wrapper, *(each for call in made for each in call.inputs)]
        functions = (each for op in parts for each in symbols.functions(op))
        return any(op.name == _MISSING for op in parts) or any(
            each.module.offsets(_MISSING, *each.extent) for each in functions
        )
