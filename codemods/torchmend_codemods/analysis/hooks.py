"""Gradients that are *watched*: by a hook, `retain_grad` or `autograd.grad`.

A write that autograd sees gives each view of the tensor a new node, and whoever watches the old one
misses its gradient. Any activation may be a view or have one, so there a watcher anywhere counts.
For a leaf, the search starts from the few hooks, and goes back to the tensor that is viewed.
"""

from __future__ import annotations

from functools import cached_property

from torchmend_codemods.analysis import names
from torchmend_codemods.analysis.activations import Activations
from torchmend_codemods.analysis.calls import CONSTRUCTORS
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import Is
from torchmend_codemods.analysis.views import Views


class Hooks:
    def __init__(
        self, program: Program, gradients: Gradients, activations: Activations, views: Views
    ) -> None:
        self._program, self._gradients, self._views = program, gradients, views
        self._activations = activations

    def watch_activation(self, target: Op) -> bool:
        """Whether the tensor has a node of its own, in a project that watches any gradient."""
        program = self._program
        if not program.features.has(Feature.GRADIENT_HOOKS, Feature.ASKED_GRADIENTS):
            return False
        # A result that has no name cannot be watched, but what it views can.
        while target not in target.function.body.variables and (
            operation := program.operation(target)
        ):
            if not operation.aliased or target.name == "data":
                return False
            target = operation.aliased[0]
        is_hooked = self._gradients.is_hooked(target) and not self._gradients.is_leaf(target)
        return is_hooked or self._activations.has_node(target)

    def watch_view_of(self, target: Op) -> bool:
        """Whether a view of such a field is hooked, outside the function that takes it."""
        value = self._program.local_value
        if Is.PARAMETER in value(target) and self._hooks_unseen_view:
            return True
        return any(
            base.name == names.name_of(target)
            or (target.kind is not Kind.ATTRIBUTE and Is.PARAMETER in value(base) & value(target))
            for base in self._bases
        )

    @cached_property
    def _hooks_unseen_view(self) -> bool:
        """Whether a constructor hooks what may be no leaf. So early, that is a view of one."""
        calls = filter(self._program.operation, self._program.method_calls("register_hook"))
        hooked = (call.receiver for call in calls if call.function.name in CONSTRUCTORS)
        return not all(map(self._gradients.is_leaf, hooked))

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
            earlier = [
                each for given in self._program.earlier_names(op) for each in definitions(given)
            ]
            pending += [each for each in dict.fromkeys(earlier) if each not in reached]
            reached.update(dict.fromkeys(earlier))
        return bases
