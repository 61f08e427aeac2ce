"""Whether a placeholder loop's values can go straight into a list."""

from __future__ import annotations

import ast
from enum import Enum, auto

from torchmend_codemods.analysis.aliases.uses import Effect, Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import alias_chain
from torchmend_codemods.analysis.code.scopes import definitions, scope_of
from torchmend_codemods.analysis.code.syntax import begin, parent
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.layouts import Layouts
from torchmend_codemods.analysis.loops.placeholders import Placeholder
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind

_CHANGES = {Effect.WRITTEN, Effect.ALTERED}
_LEAVES_EARLY = (ast.Break, ast.Continue)
_RESIZES_LIST = ("append", "extend", "insert", "pop", "remove", "clear")


class Append(Enum):
    EXACT = auto()
    PLAUSIBLE = auto()  # A textbook loop whose values are not proved to fit.
    WRONG = auto()


class Appends:
    def __init__(self, inference: Inference, layouts: Layouts, uses: Uses) -> None:
        self._inference, self._layouts, self._uses = inference, layouts, uses

    def fills_in_order(self, placeholder: Placeholder) -> bool:
        """Whether the loop visits every slot once, from the first to the last."""
        whole, access = self.layout(placeholder), placeholder.accesses[0]
        trips = placeholder.counter.trips(self._layouts.sizes)
        iterated = placeholder.counter.source
        named = {syntax.dotted(node) for node in ast.walk(iterated)} - {""} if iterated else set()
        index = scope_of(access.node).index
        for name in named - {"range", "enumerate", "len"}:
            keys = (f"{name}.{method}" for method in _RESIZES_LIST if method in index.attributes)
            calls = (scope_of(access.node).loads(key)[-1:] for key in keys)
            if any(begin(last) > placeholder.binding.when for found in calls for last in found):
                return False
        return trips == shapes.size_at(whole.shape, access.dim)

    def layout(self, placeholder: Placeholder) -> shapes.Layout:
        assert placeholder.binding.value
        return self._layouts.of(placeholder.binding.value)

    def judge(self, placeholder: Placeholder) -> Append:
        if not self._is_textbook(placeholder):
            return Append.WRONG
        whole, write = self.layout(placeholder), placeholder.writes[0]
        slot = whole._replace(shape=shapes.without(whole.shape, placeholder.accesses[0].dim))
        value, effects = self._layouts.of(write.value), self._later_effects(write.value)
        if slot.has_other_dtype(value) or slot.has_other_shape(value) or effects & _CHANGES:
            return Append.WRONG
        # Stacking channels-last values gives a channels-last result.
        is_flat = shapes.has_rank(slot.shape) and len(slot.shape) < 3
        exact = (
            not slot.unproven(value, ("shape", "dtype", "device"))
            and (is_flat or value.strides == shapes.CONTIGUOUS)
            and whole.strides == shapes.CONTIGUOUS
            and value.fresh
            and self._inference.value(write.value).kind is Kind.TENSOR
            and not effects & {Effect.PASSED, Effect.KEPT}
        )
        return Append.EXACT if exact else Append.PLAUSIBLE

    def _is_textbook(self, placeholder: Placeholder) -> bool:
        if len(placeholder.accesses) != 1:
            return False
        write, loop = placeholder.writes[0], placeholder.counter.loop
        statement = syntax.statement_of(write.target)
        is_plain = getattr(statement, "targets", []) == [write.target] or (
            write.copy is not None and len(syntax.arguments(write.copy)) == 1
        )
        return (
            is_plain
            and syntax.block_of(statement) is loop.body
            and isinstance(placeholder.accesses[0].position, ast.Name)
            and not any(isinstance(node, _LEAVES_EARLY) for node in ast.walk(loop))
            and self.fills_in_order(placeholder)
        )

    def _later_effects(self, value: ast.expr, hops: int = 0) -> set[Effect]:
        """What else happens, in the loop, to the tensor that is stored."""
        bottom = alias_chain(value)[-1]
        if not isinstance(bottom, ast.Name):
            return {Effect.KEPT} if isinstance(bottom, (ast.Attribute, ast.IfExp)) else set()
        loop, effects = syntax.loops_around(value)[0], set()
        for binding in definitions(bottom):
            if binding.value is None or hops > 4:
                return {Effect.KEPT}
            if isinstance(parent(binding.node), ast.AugAssign):
                return {Effect.WRITTEN}
            effects |= (
                self._later_effects(binding.value, hops + 1)
                if syntax.contains(loop, binding.node)
                else {Effect.KEPT}
            )
            for use in self._uses.of(binding.value):
                if scope_of(use.node) is not scope_of(value) or syntax.contains(loop, use.node):
                    effects.add(use.effect)
        return effects
