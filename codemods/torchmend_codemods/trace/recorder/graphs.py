"""Finds the writes that would fail a version check, were autograd to see them."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

from .ledger import Ledger
from .tensors import Tensors

_MAX_WRITTEN = 200_000
_PACKED = object()  # A saved tensor that only a hook of the user's can produce.
_UNSEEN = 0  # Stands for every tensor, in a node that does not show what it has saved.


class Graphs:
    def __init__(self, tensors: Tensors, ledger: Ledger) -> None:
        self._tensors, self._ledger = tensors, ledger
        # By a tensor's or a storage's number: when each site last wrote to it.
        self._written: dict[int, dict[tuple[int, ...], float]] = {}
        self._running: list[tuple[list[Any], dict[int, list[tuple[Any, str]]] | None]] = []
        self._saved_names: dict[type, list[str]] = {}
        self._clock = getattr(tensors.torch.autograd, "_get_sequence_nr", lambda: float("inf"))
        self._latest = 0.0
        self._left: dict[int, int] = {}

    def link(self, tensor: int, old_storage: int) -> None:
        """A tensor gives up a storage whose other holders may share its version counter."""
        self._left[tensor] = old_storage

    def write(self, sites: tuple[int, ...], identities: tuple[int, ...]) -> None:
        if len(self._written) > _MAX_WRITTEN:
            self._written = dict(list(self._written.items())[_MAX_WRITTEN // 2 :])
        identities += tuple(self._left[each] for each in identities if each in self._left)
        now = self._now()
        self._latest = max(self._latest, now)
        for identity in (*identities, _UNSEEN):
            self._written.setdefault(identity, {})[sites] = now
        for at, (roots, holders) in enumerate(self._running):
            if holders is None:
                holders = self._holders(roots)
                self._running[at] = roots, holders
            # A node that has run has let go of what it saved.
            pending = (each for identity in identities for each in holders.get(identity, ()))
            if _UNSEEN in holders or any(self._unpack(node, name) for node, name in pending):
                self._ledger.mark(sites, "version-conflict")

    def _now(self) -> float:
        """Autograd numbers its nodes by thread, so on another thread a write has no date."""
        is_dated = threading.current_thread() is threading.main_thread() or self._running
        return float(self._clock()) if is_dated else float("inf")

    @contextlib.contextmanager
    def backward(self, outputs: Any) -> Iterator[None]:
        roots = [
            getattr(each, "grad_fn", None) or getattr(each, "node", None)
            for each in _as_list(outputs)
        ]
        is_dated = self._now() != float("inf")
        for node in _walk(roots) if self._written else ():
            made = node._sequence_nr() if is_dated and hasattr(node, "_sequence_nr") else -1
            for _, identity in self._saved(node) if made < self._latest else ():
                for sites, when in self._written.get(identity, {}).items():
                    if made < when:
                        self._ledger.mark(sites, "version-conflict")
        self._running.append((roots, None))
        try:
            yield
        finally:
            self._running.pop()

    def _holders(self, roots: list[Any]) -> dict[int, list[tuple[Any, str]]]:
        holders: dict[int, list[tuple[Any, str]]] = {}
        for node in _walk(roots):
            for name, identity in self._saved(node):
                holders.setdefault(identity, []).append((node, name))
        return holders

    def _saved(self, node: Any) -> Iterator[tuple[str, int]]:
        kind = type(node)
        if kind not in self._saved_names:
            self._saved_names[kind] = [n[5:] for n in dir(kind) if n.startswith("_raw_saved_")]
        if kind.__name__ == "CopySlices":
            yield "", _UNSEEN
        for name in self._saved_names[kind]:
            for tensor in self._unpack(node, name):
                if tensor is _PACKED:
                    yield name, _UNSEEN
                elif tensor.layout is self._tensors.torch.strided:
                    yield from ((name, identity) for identity in self._tensors.identities(tensor))

    def _unpack(self, node: Any, name: str) -> list[Any]:
        """What the node has saved under `name`, without running any of the user's hooks."""
        try:
            raw = _as_list(getattr(node, f"_raw_{name}"))
            if any(getattr(each, "unpack_hook", None) for each in raw):
                return [_PACKED]
            saved = getattr(node, name if name == "saved_tensors" else f"_{name}")
        except RuntimeError:
            return []
        return [tensor for tensor in _as_list(saved) if tensor is not None]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _walk(roots: list[Any]) -> list[Any]:
    nodes = [root for root in roots if root is not None]
    seen = set(nodes)
    for node in nodes:  # Grows as the graph unfolds.
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes
