"""Finds the writes that would fail a version check, were autograd to see them."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from .ledger import Ledger
from .tensors import Tensors

_MAX_WRITTEN = 200_000


class Graphs:
    def __init__(self, tensors: Tensors, ledger: Ledger) -> None:
        self._tensors, self._ledger = tensors, ledger
        # By a tensor's or a storage's number: when each site last wrote to it.
        self._written: dict[int, dict[tuple[int, ...], float]] = {}
        self._running: list[tuple[list[Any], dict[int, list[tuple[Any, str]]] | None]] = []
        self._saved_names: dict[type, list[str]] = {}
        self._clock = getattr(tensors.torch.autograd, "_get_sequence_nr", lambda: float("inf"))
        self._latest = 0.0

    def write(self, sites: tuple[int, ...], identities: tuple[int, ...]) -> None:
        if len(self._written) > _MAX_WRITTEN:
            self._written = dict(list(self._written.items())[_MAX_WRITTEN // 2 :])
        now = self._clock()
        self._latest = max(self._latest, now)
        for identity in identities:
            self._written.setdefault(identity, {})[sites] = now
        for at, (roots, holders) in enumerate(self._running):
            if holders is None:
                holders = self._holders(roots)
                self._running[at] = roots, holders
            # A node that has run has let go of what it saved.
            pending = (each for identity in identities for each in holders.get(identity, ()))
            if any(self._unpack(node, name) for node, name in pending):
                self._ledger.mark(sites, "version-conflict")

    @contextlib.contextmanager
    def backward(self, outputs: Any) -> Iterator[None]:
        outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        roots = [getattr(output, "grad_fn", None) for output in outputs]
        for node in _walk(roots) if self._written else ():
            made = node._sequence_nr() if hasattr(node, "_sequence_nr") else -1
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
        for name in self._saved_names[kind]:
            for tensor in self._unpack(node, name):
                if tensor.layout is self._tensors.torch.strided:
                    yield from ((name, identity) for identity in self._tensors.identities(tensor))

    def _unpack(self, node: Any, name: str) -> list[Any]:
        """What the node has saved under `name`, without running any of the user's hooks."""
        try:
            raw = _as_list(getattr(node, f"_raw_{name}"))
            if any(getattr(each, "unpack_hook", None) for each in raw):
                return []  # Autograd checks no version of a tensor that a hook has packed.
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
