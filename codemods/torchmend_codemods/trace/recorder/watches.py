"""Follows aliases and shared storages after the call that made them."""

from __future__ import annotations

import weakref
from typing import Any

from .graphs import Graphs
from .ledger import Ledger
from .tensors import Tensors


class _Counter:
    """Tells whether a tensor was written since the last look."""

    def __init__(self, tensors: Tensors, tensor: Any) -> None:
        self._probe = tensors.probe(tensor)
        self._version = self._probe._version

    def has_moved(self) -> bool:
        seen, self._version = self._version, self._probe._version
        return bool(seen != self._version)


class _Alias:
    """What `x.data` returned. After the rewrite, it and x share a version counter."""

    def __init__(self, tensors: Tensors, sites: tuple[int, ...], tensor: Any, alias: Any) -> None:
        self.sites, self.alive = sites, weakref.ref(alias)
        self._of_tensor, self._of_alias = tensors.identities(tensor), (alias._cdata,)
        self._tensor, self._alias = _Counter(tensors, tensor), _Counter(tensors, alias)

    def look(self, watches: Watches) -> None:
        if self._alias.has_moved():
            watches.written(self.sites, self._of_tensor)
        if self._tensor.has_moved():
            watches.graphs.write(self.sites, self._of_alias)


class _Sharing:
    """After `x.data = y`, a write to either shows in the other for as long as y lives."""

    def __init__(self, watches: Watches, sites: tuple[int, ...], tensor: Any, value: Any) -> None:
        self.sites, tensors = sites, watches.tensors
        self._counters = [_Counter(tensors, each) for each in (tensor, value)]
        self.storage: int = tensors.identities(value)[1]
        self._weak_storage = tensors.weak_storage(value)
        self.alive = weakref.ref(value, lambda _: self._end(watches))

    def look(self, watches: Watches) -> None:
        is_written = any(counter.has_moved() for counter in self._counters)
        # x and y are two holders; a third may outlive y.
        if is_written or watches.tensors.holder_count(self._weak_storage) > 2:
            watches.ledger.mark(self.sites, "new-storage-shared")

    def _end(self, watches: Watches) -> None:
        if watches.sharing.pop(self.storage, None):
            watches.look_at(self)


class Watches:
    def __init__(self, tensors: Tensors, ledger: Ledger, graphs: Graphs) -> None:
        self.tensors, self.ledger, self.graphs = tensors, ledger, graphs
        self.sharing: dict[int, _Sharing] = {}
        self.awaits_forward = True
        self._recent: list[_Alias] = []
        self._lasting: list[_Alias] = []

    def follow_alias(self, sites: tuple[int, ...], tensor: Any, alias: Any) -> None:
        self._recent.append(_Alias(self.tensors, sites, tensor, alias))
        if len(self._recent) > 16:
            self.look_at_recent()

    def follow_sharing(self, sites: tuple[int, ...], tensor: Any, value: Any) -> None:
        self.touch(self.tensors.identities(value)[1])
        watch = _Sharing(self, sites, tensor, value)
        self.sharing[watch.storage] = watch
        self.awaits_forward = True

    def written(self, sites: tuple[int, ...], identities: tuple[int, int]) -> None:
        self.graphs.write(sites, identities)
        self.touch(identities[1])

    def touch(self, storage: int) -> None:
        """Note that a storage is written or handed on, which matters if it is shared."""
        watch = self.sharing.get(storage)
        if watch:
            self.ledger.mark(watch.sites, "new-storage-shared")

    def look_at_recent(self) -> None:
        if self._recent:
            recent, self._recent = self._recent, []
            alive = self._look(recent)
            self._lasting += alive[:-8]
            self._recent += alive[-8:]

    def before_a_pass(self) -> None:
        """Kernels write without moving a counter, so whatever is still shared now matters."""
        self.awaits_forward = False
        for storage in list(self.sharing):
            self.touch(storage)
        self.look_at_all()

    def look_at_all(self) -> None:
        self.look_at_recent()
        lasting, self._lasting = self._lasting, []
        self._lasting += self._look(lasting)[-2000:]
        for watch in list(self.sharing.values()):
            self.look_at(watch)
        self.sharing.clear()

    def look_at(self, watch: _Alias | _Sharing) -> None:
        try:
            watch.look(self)
        except Exception:
            # This runs inside the user's code, which must not see the recorder fail.
            self.ledger.mark(watch.sites, "subclass")

    def _look(self, aliases: list[_Alias]) -> list[_Alias]:
        for alias in aliases:
            self.look_at(alias)
        return [alias for alias in aliases if alias.alive() is not None]
