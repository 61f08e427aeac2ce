"""Asks the live graphs whether they have saved a tensor that is being written.

A node that has saved it gets a hook, so a conflict is noted only when a backward pass runs that
very node.
"""

from __future__ import annotations

import gc
import math
import sys
import threading
from collections import Counter
from functools import partial
from itertools import compress
from typing import Any, Iterable, Iterator, Set, Tuple

from .internals import Internals, holders
from .ledger import Ledger
from .tensors import Tensors

_RELEASED, _ALARM = "torchmend released", "torchmend alarm"  # Keys in a node's metadata.
_OPAQUE = ("CopySlices", "CppFunction")  # Nodes that do not show what they have saved.
_ANY = -1  # Stands for every counter.
_HOOKED_CALLS = 100  # After these a site is unsettled for good, and not worth more searches.

_Alarm = Set[Tuple[int, str]]


class Graphs:
    def __init__(self, tensors: Tensors, ledger: Ledger) -> None:
        self._tensors, self._torch, self._ledger = tensors, tensors.torch, ledger
        self.internals = Internals(tensors.torch, tensors.probe)
        self._saved_names: dict[type, list[str]] = {}
        self._own_nodes: Counter[int] = Counter()
        self._hooked: Counter[int] = Counter()
        self._held: set[int] = set()  # The counters that the last search found in use,
        self._views: dict[int, list[_Alarm]] = {}  # those that have differentiable views,
        self._held_at: object = None  # and the time for which that is all of them.

    def now(self) -> tuple[int, int]:
        """Stays equal for as long as this thread adds nothing to any graph."""
        thread = threading.get_ident()
        return thread, self.internals.nodes_made() - self._own_nodes[thread]

    def forget(self) -> None:
        self._held_at = None

    def is_alone(self, tensor: Any, probes: int) -> bool:
        """Whether reference counts already show that no graph can have saved the tensor."""
        if holders(self.internals.counter(tensor)) > 1 + probes:
            return False
        count = holders(tensor._cdata)
        if count != 2 or not tensor.requires_grad or not tensor.is_leaf:
            return count == 1
        # The other holder is the gradient accumulator, unless asking for that adds a third.
        before = self.internals.nodes_made()
        with self._tensors.recording_gradients():
            node = tensor.view_as(tensor).grad_fn
        self._own_nodes[threading.get_ident()] += self.internals.nodes_made() - before
        return node is not None and holders(tensor._cdata) == 2

    def written(self, sites: tuple[int, ...], counter: int, since: float = math.inf) -> None:
        """With `sites` rewritten, the counter moves: now, or after `since` nodes were made."""
        if all(self._ledger.has(site, "version-conflict") for site in sites):
            return
        is_known = self._held_at == self.now() and self._held.isdisjoint((counter, _ANY))
        if not is_known and all(self._hooked[site] > _HOOKED_CALLS for site in sites):
            return
        nodes = []
        if not is_known:
            # Asking a view for its node may rebuild that, which inference mode would spoil.
            with self._tensors.recording_gradients():
                nodes = self._search(counter)
        for alarm in self._views.get(counter, ()):
            alarm.update((site, "view-reused") for site in sites)
        if not self._held.isdisjoint((counter, _ANY)):
            self._hooked.update(sites)
            self._ledger.mark(sites, "saved" if counter in self._held else "graph-unsettled")
            for node in nodes:
                # A younger node may have saved the tensor after the write.
                if since == math.inf or self.internals.number(node) < since:
                    self._alarm(node).update((site, "version-conflict") for site in sites)

    def _alarm(self, node: Any) -> _Alarm:
        """The sites and signs to note when a backward pass runs the node."""
        if _ALARM not in node.metadata:
            node.metadata[_ALARM] = set()
            node.register_prehook(partial(self._ring, node.metadata[_ALARM]))
        alarm: _Alarm = node.metadata[_ALARM]
        return alarm

    def _ring(self, alarm: _Alarm, gradients: Any) -> None:
        for site, sign in list(alarm):
            self._ledger.mark((site,), sign)

    def _search(self, counter: int) -> list[Any]:
        """The live nodes that have saved the counter. Python holds some end of every graph."""
        tensors, contexts, others, checkpoints = self._live_objects()
        self._held = set() if self._is_visible else {_ANY}
        for checkpoint in checkpoints:
            self._held.update(self._inputs_of(checkpoint))
        self._views, roots = {}, []
        for tensor in tensors:
            if not tensor.requires_grad:
                continue
            if tensor._is_view():
                self._note_view(tensor)
                roots.append(_node_of(tensor._base))
            roots.append(_node_of(tensor))
            if tensor.is_leaf and tensor.grad is not None:
                roots.append(_node_of(tensor.grad))
        nodes = _walk(roots)
        # A Function whose forward is still running saves its tensors later, with no new node.
        running = set(contexts).difference(nodes)
        found = []
        for node in _walk([*nodes, *running, *others]):
            saved = list(self._saved(node))
            self._held.update(saved)
            if counter in saved:
                found.append(node)
        self._held_at = None if running else self.now()
        return found

    def _note_view(self, view: Any) -> None:
        """After a write to its base, autograd rebuilds or refuses the view's gradient."""
        counter, node = self.internals.counter(view), _node_of(view)
        if node is not None:
            self._views.setdefault(counter, []).append(self._alarm(node))
        elif view._base.requires_grad:  # Made under no_grad, so no hook can see its next use.
            self._held.add(counter)

    def _live_objects(self) -> list[list[Any]]:
        """Tensors, the contexts of Functions, other nodes, and activation checkpoints."""
        C = self._torch._C
        groups = (
            _subclasses(self._torch.Tensor),
            _subclasses(C._FunctionBase),
            {kind for kind in vars(C._functions).values() if isinstance(kind, type)},
            {getattr(sys.modules.get("torch.utils.checkpoint"), "_CheckpointFrame", None)},
        )
        wanted = {Graphs}.union(*groups)
        objects = gc.get_objects()
        found = list(compress(objects, map(wanted.__contains__, map(type, objects))))
        del objects  # It holds the frames of this very search.
        # `gc.freeze` hides all older objects, and this one with them.
        self._is_visible = any(each is self for each in found)
        return [[each for each in found if type(each) in group] for group in groups]

    def _inputs_of(self, checkpoint: Any) -> Iterator[int]:
        """Recent versions of torch save these outside any node."""
        for value in vars(checkpoint).values():
            for each in value if isinstance(value, (list, tuple)) else (value,):
                if isinstance(each, self._torch._C._autograd.SavedTensor):
                    yield self.internals.saved_counter(each)

    def _saved(self, node: Any) -> Iterator[int]:
        kind = type(node)
        if kind.__name__ in _OPAQUE and _RELEASED not in node.metadata:
            yield _ANY
        if kind not in self._saved_names:
            self._saved_names[kind] = [name for name in dir(kind) if name.startswith("_raw_saved")]
        for name in self._saved_names[kind]:
            try:
                saved = getattr(node, name)
            except RuntimeError:  # Freed by a backward pass.
                continue
            for each in saved if isinstance(saved, tuple) else (saved,):
                if each is not None:
                    yield self.internals.saved_counter(each)

    def nodes_behind(self, outputs: Iterable[Any]) -> list[Any]:
        return _walk(getattr(each, "node", None) or _node_of(each) for each in outputs)

    def saved_by(self, nodes: list[Any]) -> set[int] | None:
        """The counters that the nodes have saved; None where that may be any."""
        saved = {counter for node in nodes for counter in self._saved(node)}
        return None if _ANY in saved else saved

    def release(self, nodes: list[Any]) -> None:
        """Remember that a backward pass has freed the nodes."""
        for node in nodes:
            if type(node).__name__ in _OPAQUE:
                node.metadata[_RELEASED] = True


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def _node_of(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view that autograd already refuses.
        return None


def _walk(roots: Iterable[Any]) -> list[Any]:
    seen = set(roots) - {None}
    pending, nodes = list(seen), []
    while pending:
        node = pending.pop()
        try:
            edges = node.next_functions
        except RuntimeError:  # A context that has outlived its graph.
            continue
        nodes.append(node)
        for following, _ in edges:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    return nodes
