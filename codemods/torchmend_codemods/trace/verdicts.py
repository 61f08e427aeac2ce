"""What traced runs settle about one `.data` site."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

ConflictKind = Literal["graph", "cast", "special", "transformed"]

_SPECIAL = {
    "lazy": "it ran on an uninitialized parameter",
    "subclass": "it ran on a tensor subclass that intercepts operations",
}
# `detach()` and in-place calls cope with these, and `set_` does not.
_SPECIAL_TO_ASSIGN = {
    "sparse": "a tensor was sparse",
    "inference": "a tensor was an inference tensor",
    "packed": "a tensor was quantized or nested",
    "conjugate": "a tensor was a lazily conjugated or negated view",
    "value-freed": "the value's storage had been freed",
    "view-with-grad": "the tensor was a view that requires grad",
}


class Conflict(NamedTuple):
    kind: ConflictKind
    text: str  # A clause that can follow "in the trace, ".


class Observation(NamedTuple):
    """Each sign was seen in at least one call; docs/tracing.md lists them.

    A positive answer needs at least one call, and an inspection of every call.
    """

    calls: int = 0  # On tensors.
    signs: frozenset[str] = frozenset()
    is_assignment: bool = False

    @property
    def sometimes_other(self) -> bool:
        """The receiver was no tensor at least once; with no `calls`, every time."""
        return "not-tensor" in self.signs

    @property
    def always_tensor(self) -> bool:
        return self.calls > 0 and self.signs.isdisjoint(("not-tensor", "unconfirmed"))

    @property
    def graph_free(self) -> bool:
        """No live graph had saved a tensor at any write that the rewrite shows to autograd."""
        return self._never("version-conflict", "saved", "graph-unsettled", "view-reused")

    @property
    def met_live_graph(self) -> bool:
        """A live graph held the tensor at a write, whether or not a backward pass then used it."""
        return not self.signs.isdisjoint(("version-conflict", "saved", "view-reused"))

    @property
    def same_dtype_and_device(self) -> bool:
        return self.is_assignment and self._never() and not self._casts

    @property
    def is_scalar(self) -> bool:
        return self._never("has-dims")

    @property
    def has_dims(self) -> bool:
        return "has-dims" in self.signs

    @property
    def is_plain(self) -> bool:
        return self._never(*_SPECIAL_TO_ASSIGN)

    @property
    def sparse_or_inference(self) -> bool:
        return not self.signs.isdisjoint(("sparse", "inference"))

    @property
    def conflict(self) -> Conflict | None:
        """What was seen that makes a rewrite fail."""
        if self._casts:
            return Conflict("cast", f"the assignment changed {' and '.join(self._casts)}")
        if "version-conflict" in self.signs:
            text = "a backward pass needed a tensor that was saved before the write"
            return Conflict("graph", f"{text}, and would have failed its version check")
        if "view-reused" in self.signs and self.is_assignment:
            text = "a gradient went through an earlier view of the tensor, which `set_` misroutes"
            return Conflict("graph", text)
        if "transformed" in self.signs:
            text = "it ran under torch.jit.trace, a torch.func transform or forward-mode autograd"
            return Conflict("transformed", text)
        special = (_SPECIAL | _SPECIAL_TO_ASSIGN) if self.is_assignment else _SPECIAL
        seen = (Conflict("special", text) for sign, text in special.items() if sign in self.signs)
        return next(seen, None)

    def plus(self, other: Observation) -> Observation:
        return self._replace(calls=self.calls + other.calls, signs=self.signs | other.signs)

    def _never(self, *signs: str) -> bool:
        hidden = ("uninspected", "transformed", *_SPECIAL)
        return self.calls > 0 and self.signs.isdisjoint((*hidden, *signs))

    @property
    def _casts(self) -> list[str]:
        seen = (sign.partition("-differs") for sign in sorted(self.signs))
        return [
            f"the {aspect}{detail.replace(':', ' from ', 1)}"
            for aspect, differs, detail in seen
            if differs and aspect in ("dtype", "device")
        ]


Position = tuple[int, int]  # The `end_lineno` and `end_col_offset` of a `.data` attribute.
Observations = Mapping[Position, Observation]
