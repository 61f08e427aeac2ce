"""Follows what `x.data` returned. After the rewrite, it and x share one version counter.

So a write to either, of any kind and from any code, is a write to both.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator

from .graphs import Graphs
from .internals import holders
from .ledger import Ledger
from .tensors import Tensors

_MAX_COUNTERS = 20_000


class Counter:
    """One version counter, and the sites whose rewrite would join it with others."""

    def __init__(self, address: int, probe: Any, now: object, nodes_made: int) -> None:
        self.address, self.version = address, probe._version
        self.probe = probe  # None once the counter is no longer followed.
        self.links: dict[Counter, tuple[int, ...]] = {}
        self.looked_at, self.nodes_made = now, nodes_made
        self.alone_at: object = None  # A time at which no graph had saved it.

    @property
    def is_orphan(self) -> bool:
        """Whether only the probe is left, so that nothing can write it or has saved it."""
        return holders(self.address) == 1


class Aliases:
    def __init__(self, tensors: Tensors, ledger: Ledger) -> None:
        self._tensors, self._ledger = tensors, ledger
        self.graphs = Graphs(tensors, ledger)
        self._counters: dict[int, Counter] = {}
        self._sweep_at = 256
        self._passes: list[set[int] | None] = []  # What each running backward pass has saved.

    def follow(self, sites: tuple[int, ...], tensor: Any, alias: Any) -> list[Counter]:
        if len(self._counters) > self._sweep_at:
            self._sweep()
        known = self._counters.get(self.graphs.internals.counter(tensor))
        if known:
            self.look([known])
        of_tensor, of_alias = self._counter(tensor), self._counter(alias)
        of_tensor.links[of_alias] = of_alias.links[of_tensor] = sites
        if self.graphs.is_alone(tensor, probes=1):
            of_tensor.alone_at = self.graphs.now()
        return [of_tensor, of_alias]

    def assigned(self, sites: tuple[int, ...], tensor: Any) -> None:
        address = self.graphs.internals.counter(tensor)
        known = self._counters.get(address)
        if not self.graphs.is_alone(tensor, probes=int(known is not None)):
            self.graphs.written(sites, address)
        for other, path in _joined(known, sites) if known else ():
            self.graphs.written(path, other.address)

    def look(self, counters: Iterable[Counter], is_watched: bool = False) -> None:
        """Find the writes since the last look. In a watched frame that was one line ago."""
        now, nodes_made = self.graphs.now(), self.graphs.internals.nodes_made()
        counters = [counter for counter in counters if counter.probe is not None]
        for counter in counters:
            since = math.inf if counter.looked_at == now else counter.nodes_made
            counter.looked_at, counter.nodes_made = now, nodes_made
            seen, counter.version = counter.version, counter.probe._version
            for other, sites in _joined(counter, ()) if seen != counter.version else ():
                # The node that needed it may have run, and let go of it, since the write.
                if not is_watched and any(s is None or other.address in s for s in self._passes):
                    self._ledger.mark(sites, "graph-unsettled")
                if not is_watched or other.alone_at != now:
                    self.graphs.written(sites, other.address, since)
        for counter in counters:
            if counter.probe is not None and len(counter.links) <= 1 and counter.is_orphan:
                self._drop(counter)

    def look_at_all(self) -> None:
        self.look(self._counters.values())

    def begin_pass(self, nodes: list[Any]) -> None:
        self._passes.append(set())
        self.look_at_all()
        self._passes[-1] = self.graphs.saved_by(nodes) if self._counters else set()

    def end_pass(self) -> None:
        self.look_at_all()
        self._passes.pop()
        self.graphs.forget()

    def give_up(self) -> None:
        for counter in self._counters.values():
            for sites in counter.links.values():
                self._ledger.mark(sites, "graph-unsettled")
            counter.links, counter.probe = {}, None
        self._counters.clear()

    def _sweep(self) -> None:
        self.look_at_all()
        if len(self._counters) > _MAX_COUNTERS:
            self.give_up()
        self._sweep_at = 2 * len(self._counters) + 256

    def _counter(self, tensor: Any) -> Counter:
        address = self.graphs.internals.counter(tensor)
        if address not in self._counters:
            probe, nodes_made = self._tensors.probe(tensor), self.graphs.internals.nodes_made()
            self._counters[address] = Counter(address, probe, self.graphs.now(), nodes_made)
        return self._counters[address]

    def _drop(self, counter: Counter) -> None:
        for each in (counter, *counter.links):
            each.links.pop(counter, None)
            if each is counter or not each.links:
                self._counters.pop(each.address).probe = None
        counter.links.clear()


def _joined(start: Counter, sites: tuple[int, ...]) -> Iterator[tuple[Counter, tuple[int, ...]]]:
    """The counters in use that would be one with `start`, each with the sites that lead to it."""
    seen, pending = {start}, [(start, sites)]
    while pending:
        counter, path = pending.pop()
        for other, link in list(counter.links.items()):
            if other not in seen:
                seen.add(other)
                pending.append((other, tuple({*path, *link})))
                if not other.is_orphan:
                    yield pending[-1]
