"""Replaces `Tensor.data` with a property that records what it is asked to do."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterable, Iterator

from . import frames
from .aliases import Aliases, Counter
from .ledger import Ledger
from .plan import Code, Plan
from .tensors import Tensors


def start(torch: Any, folder: str) -> None:
    Recording(torch, folder).install()


class _Data(property):
    __name__ = "data"  # `__torch_function__` handlers ask the descriptor for it.


class Recording:
    def __init__(self, torch: Any, folder: str) -> None:
        self._torch, self._tensors, self.plan = torch, Tensors(torch), Plan(folder)
        self.ledger = Ledger(folder, self.plan.size)
        self.awaits_forward = True
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)
        self._aliases: Aliases | None = None
        with contextlib.suppress(Exception):  # Then no call settles a question about graphs.
            self._aliases = Aliases(self._tensors, self.ledger)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def install(self) -> None:
        torch, real = self._torch, self._tensors.data

        def get(tensor: Any) -> Any:
            try:
                alias = real.__get__(tensor)
            except Exception:
                self._at_site(sys._getframe(1), tensor, None, is_assignment=False)
                raise
            self._at_site(sys._getframe(1), tensor, alias, is_assignment=False)
            return alias

        def set(tensor: Any, value: Any) -> None:
            self._at_site(sys._getframe(1), tensor, value, is_assignment=True)
            real.__set__(tensor, value)

        torch.Tensor.data = _Data(get, set, real.__delete__)
        engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = _Engine(engine, self._backward)
        atexit.register(self.before_forward)
        frames.start(self)

    def code_of(self, frame: FrameType) -> Code | None:
        code = self.plan.of(frame.f_code)
        if code and code.lost:
            self.ledger.mark(code.lost, "uninspected")
        return code

    @contextlib.contextmanager
    def _inspecting(self, sites: Iterable[int] = ()) -> Iterator[None]:
        """The user's code neither sees the recorder work nor fail, and a failure is no evidence."""
        with self._lock, self._torch._C.DisableTorchFunction():
            try:
                if self._aliases and sys.gettrace() is None and threading.active_count() > 1:
                    self._aliases.graphs.forget()
                yield
            except Exception:
                self.ledger.mark(sites, "uninspected")
                if self._aliases:
                    self._aliases.give_up()

    def _at_site(self, frame: FrameType, tensor: Any, other: Any, is_assignment: bool) -> None:
        """`other` is the value that is assigned, or the alias that was read."""
        code = self.code_of(frame)
        site = code.at_offset.get(frame.f_lasti) if code else None
        if site is None:
            return
        sites, tracer = site.numbers, frames.tracer_of(frame)
        if tracer is None or tracer.expected is not site or len(sites) > 1:
            self.ledger.mark(sites, "unconfirmed")
        if tracer:
            tracer.expected = None
        self.ledger.count(sites)
        with self._inspecting(sites):
            involved = (tensor, other) if is_assignment else (tensor,)
            disguises = list(filter(None, map(self._tensors.disguise, involved)))
            if disguises or other is None or len(sites) > 1:
                self.ledger.mark(sites, "uninspected", *disguises)
                return
            self.ledger.mark(sites, *self._signs(tensor, other if is_assignment else None))
            if self._aliases is None:
                self.ledger.mark(sites, "graph-unsettled")
            elif tensor.is_inference() or not self._aliases.graphs.internals.counter(tensor):
                # It has no version counter, even after it was assigned an ordinary storage.
                self.ledger.mark(sites, "inference")
            elif is_assignment:
                self._aliases.assigned(sites, tensor)
            else:
                counters = self._aliases.follow(sites, tensor, other)
                if tracer:
                    tracer.counters += counters

    def _signs(self, tensor: Any, value: Any) -> Iterator[str]:
        yield from self._tensors.oddities(tensor)
        if tensor.dim():
            yield "has-dims"
        if self._tensors.is_freed(tensor if value is None else value):
            yield "value-freed"
        if value is None:
            return
        yield from self._tensors.oddities(value)
        if tensor.requires_grad and tensor._is_view():
            yield "view-with-grad"
        for aspect in ("dtype", "device"):
            old, new = (str(getattr(each, aspect)) for each in (tensor, value))
            if old != new:
                yield f"{aspect}-differs:{old} to {new}".replace("torch.", "")

    def look(self, counters: list[Counter]) -> None:
        with self._inspecting():
            assert self._aliases
            self._aliases.look(counters, is_watched=True)

    def before_forward(self) -> None:
        """Date the writes through lasting aliases before a new graph begins."""
        self.awaits_forward = False
        if self._aliases:
            with self._inspecting():
                self._aliases.look_at_all()

    def another_thread_ran(self) -> None:
        if self._aliases:
            self._aliases.graphs.forget()

    def _backward(self, run: Callable[..., Any], *given: Any, **options: Any) -> Any:
        aliases, nodes = self._aliases, []
        if aliases is None:
            return run(*given, **options)
        with self._inspecting():
            nodes = aliases.graphs.nodes_behind(given[0])
            aliases.begin_pass(nodes)
        try:
            result = run(*given, **options)
            with self._inspecting():
                _, _, keeps_graph, _, inputs = given[:5]
                if not keeps_graph and not inputs:
                    aliases.graphs.release(nodes)
            return result
        finally:
            with self._inspecting():
                aliases.end_pass()
            self.awaits_forward = True


class _Engine:
    """Stands in for autograd's engine, through which every backward pass goes."""

    def __init__(self, engine: Any, backward: Callable[..., Any]) -> None:
        self._engine = engine
        self.run_backward = functools.partial(backward, engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
