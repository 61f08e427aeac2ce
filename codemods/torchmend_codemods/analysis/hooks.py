"""Hooks on views. A write that autograd sees gives a view a new node, and drops its hooks.

There are few hooks, so the search starts from them, and goes back to the tensor that is viewed.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from torchmend_codemods.analysis import names
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import Is, classes_in
from torchmend_codemods.analysis.views import Views


class Hooks:
    def __init__(self, program: Program, gradients: Gradients, views: Views) -> None:
        self._program, self._gradients, self._views = program, gradients, views

    def watch_view_of(self, target: Op) -> bool:
        """Whether a view of such a field is hooked, outside the function that takes it."""
        value = self._program.local_value
        return any(
            base.name == names.name_of(target)
            or (target.kind is not Kind.ATTRIBUTE and Is.PARAMETER in value(base) & value(target))
            for base in self._bases
        )

    @cached_property
    def _bases(self) -> list[Op]:
        calls = map(self._program.method_calls, ("register_hook", "retain_grad"))
        hooked = [op for found in calls for call in found for op in definitions(call.receiver)]
        reached = dict.fromkeys(hooked)
        pending, bases = list(reached), []
        for op in pending:
            base = identity(self._gradients.base(op))
            if op not in hooked and base.kind is Kind.ATTRIBUTE and any(self._views.chain(op)):
                bases.append(base)
            earlier = [each for given in self._sources(op) for each in definitions(given)]
            pending += [each for each in dict.fromkeys(earlier) if each not in reached]
            reached.update(dict.fromkeys(earlier))
        return bases

    def _sources(self, op: Op) -> Iterable[Op]:
        """The same object in a caller, in a callee, or where it was stored."""
        program = self._program
        if op.kind is Kind.PARAMETER:
            return filter(None, program.graph.arguments(op))
        if op.kind is Kind.ATTRIBUTE:
            classes = classes_in(program.known(op.args[0]))
            return (
                store.stored for cls in classes for store in program.classes.stores(cls, op.name)
            )
        callees = (call.function for call in program.known_callees(op))
        return (leaving.args[0] for each in callees for leaving in each.body.exits)
