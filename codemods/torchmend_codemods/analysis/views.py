"""Views that object to a write of their base, or of themselves."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import (
    Function,
    Kind,
    Op,
    before,
    definitions,
    identity,
    is_sliced,
    key,
)
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Place, Places, overlap
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.values import TENSORS

# They give the tensor itself, or a copy; neither is a view.
_NO_VIEWS = (
    torch_ops.MOVES | frozenset(torch_ops.CASTS) | torch_ops.words("to type type_as contiguous")
)


class Views:
    def __init__(self, program: Program, places: Places, gradients: Gradients) -> None:
        self._program, self._places, self._gradients = program, places, gradients

    def _base(self, op: Op) -> Op | None:
        """What `op` is a view of, where autograd knows that and a gradient may flow."""
        program = self._program
        is_row = op.kind in (Kind.ELEMENT, Kind.UNPACK, Kind.ITEM)
        if is_row:
            whole = program.operation(op.args[0])
            if whole and "q" in whole.letters:
                return self._base(op.args[0])
            if program.local_value(op.args[0]).isdisjoint(TENSORS) and not is_sliced(op):
                return None
            return op.args[0] if self._gradients.is_tracked(op.args[0]) else None
        operation = program.operation(op)
        if not operation or not operation.aliased or "d" not in operation.letters:
            return None
        if (
            operation.name in _NO_VIEWS
            or operation.name.endswith("_")
            or "dropout" in operation.name
        ):
            return None
        return operation.aliased[0] if self._gradients.is_tracked(operation.aliased[0]) else None

    def chain(self, target: Op) -> Iterator[Op]:
        """The views that lead from a tracked tensor to `target`."""
        found = definitions(target)
        for op in found:
            if base := self._base(op):
                yield op
                found += [each for each in definitions(base) if each not in found]

    def is_brittle(self, view: Op) -> bool:
        """Whether autograd refuses the view once its base has been written."""
        is_row = view.kind in (Kind.ELEMENT, Kind.UNPACK)
        operation = self._program.operation(view.args[0] if view.kind is Kind.ITEM else view)
        is_one_of_several = is_row or bool(operation and "q" in operation.letters)
        return is_one_of_several or self._program.operations.is_grad_off(view)

    @memo
    def _named_views(self, function: Function) -> dict[Op, list[tuple[Op, int]]]:
        """By root: the views that have a variable, with the operations that they outlast."""
        found: dict[Op, list[tuple[Op, int]]] = {}
        for view in function.body.variables:
            if view.function is function and (self._base(view) or self._holds_views(view)):
                later = [
                    u for u in view.users if u.name not in ("data", "detach", *torch_ops.METADATA)
                ]
                for root in {place.root for place in self._places.named(view)}:
                    found.setdefault(root, []).append((view, before(later, view.bit)))
        return found

    def _holds_views(self, op: Op) -> bool:
        return op.kind is Kind.STORE_ITEM and bool(self._base(op.args[1]))

    def used_across(self, write: Op, target: Op) -> Iterator[Op]:
        """The views of `target` that are made before the write, and used after it."""
        own, views = self._places.named(target), self._named_views(write.function)
        for root in {place.root for place in own}:
            for view, during in views.get(root, ()):
                if during & write.bit and overlap(self._places.named(view), own):
                    yield view

    def kept(self, target: Op) -> Op | None:
        """A store of the class that keeps a view of the same attribute."""
        root, *steps = key(target)
        classes = self._program.classes
        cls = classes.class_of_self(root) if isinstance(root, Op) else None
        if not cls or not steps or not isinstance(steps[0], str):
            return None
        paths = {place.path for place in self._places.named(target)}
        for method in {access.function for access in classes.fields(cls, steps[0])}:
            for store in method.body.ops:
                if store.kind is Kind.STORE_ATTRIBUTE and store.name != "data" and method.this:
                    mine = [Place(method.this, path) for path in paths]
                    if self._base(store.args[1]) and overlap(
                        self._places.named(store.args[1]), mine
                    ):
                        return store
        return None

    @cached_property
    def freed(self) -> set[str]:
        """The names of the tensors whose storage is resized, by themselves or by a helper."""
        program, found = self._program, []
        for file in program.project.mentioning("resize_"):
            for member in file.named("resize_") if "storage().resize_" in file.text else ():
                if member.args and member.args[0].method.endswith("storage"):
                    found.append(identity(member.args[0].receiver))
        for op in found:
            given = program.graph.arguments(op) if op.kind is Kind.PARAMETER else ()
            found += [each for each in map(identity, filter(None, given)) if each not in found]
        return {names.name_of(op) for op in found if op.kind is not Kind.PARAMETER}
