"""Replaces `Tensor.data` with a property that records what it is asked to do."""

from __future__ import annotations

import atexit
import functools
import sys
from types import FrameType
from typing import Any, Callable, Iterator

from .frames import Frames, tracer_of
from .graphs import Graphs
from .ledger import Ledger
from .plan import Plan, Site
from .tensors import Tensors
from .watches import Watches


def start(torch: Any, folder: str) -> None:
    Recording(torch, folder).install()


class Recording:
    def __init__(self, torch: Any, folder: str) -> None:
        self._torch, self._tensors, self._plan = torch, Tensors(torch), Plan(folder)
        self._ledger = Ledger(folder, self._plan.size, self._plan.signs)
        self._graphs = Graphs(self._tensors, self._ledger)
        self._watches = Watches(self._tensors, self._ledger, self._graphs)
        self._frames = Frames(self._plan, self._ledger, self._watches, self._install_slots)
        self._since_backward: set[int] = set()
        self._has_slots = False

    def install(self) -> None:
        torch, real = self._torch, self._tensors.data

        def get(tensor: Any) -> Any:
            alias = real.__get__(tensor)
            self._at_site(sys._getframe(1), self._read, tensor, alias)
            return alias

        def set(tensor: Any, value: Any) -> None:
            if isinstance(value, torch.Tensor):
                self._at_site(sys._getframe(1), self._assigned, tensor, value)
            real.__set__(tensor, value)

        torch.Tensor.data = property(get, set, real.__delete__)
        engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = _Engine(engine, self._backward)
        atexit.register(self._watches.look_at_all)
        self._frames.start()

    def _at_site(self, frame: FrameType, record: Callable[..., None], *tensors: Any) -> None:
        code = self._plan.of(frame.f_code)
        site = code.at_offset.get(frame.f_lasti) if code else None
        if site is None:
            return
        tracer = tracer_of(frame)
        if tracer is None or tracer.expected is not site or len(site.numbers) > 1:
            self._ledger.mark(site.numbers, "unconfirmed")
        if tracer:
            tracer.expected = None
        self._since_backward.update(site.numbers)
        self._record(site, record, *tensors)

    def _record(self, site: Site, record: Callable[..., None], *tensors: Any) -> None:
        self._ledger.count(site.numbers)
        try:
            with self._torch._C.DisableTorchFunction():
                odd = [sign for tensor in tensors for sign in self._tensors.oddities(tensor)]
                self._ledger.mark(site.numbers, *odd)
                if odd != ["lazy"] and tensors[0].dim():
                    self._ledger.mark(site.numbers, "has-dims")
                if not odd:
                    record(site, *tensors)
        except Exception:
            # The user's run matters more. What cannot be inspected is no ordinary tensor.
            self._ledger.mark(site.numbers, "subclass", "has-dims")

    def _read(self, site: Site, tensor: Any, alias: Any) -> None:
        if site.kind == "write":
            # A write that autograd sees rebuilds the graphs of views, without their hooks.
            has_views = self._tensors.is_referenced(tensor) and self._tensors.has_other_holders(
                tensor, 1
            )
            if tensor.grad_fn is not None and (tensor._is_view() or has_views):
                self._ledger.mark(site.numbers, "version-conflict")
            self._watches.written(site.numbers, self._tensors.identities(tensor))
        else:
            self._watches.follow_alias(site.numbers, tensor, alias)

    def _assigned(self, site: Site, tensor: Any, value: Any) -> None:
        self._ledger.mark(site.numbers, *self._assignment_signs(tensor, value))
        self._graphs.write(site.numbers, self._tensors.identities(tensor))
        if self._tensors.has_other_holders(tensor):
            self._graphs.link(*self._tensors.identities(tensor))
        self._watches.follow_sharing(site.numbers, tensor, value)

    def _assignment_signs(self, tensor: Any, value: Any) -> Iterator[str]:
        tensors = self._tensors
        yield from tensors.differences(tensor, value)
        facts = {
            "strides-differ": tensor.stride() != value.stride(),
            "target-is-view": tensor._is_view(),
            "old-storage-held": tensors.has_other_holders(tensor),
            "new-storage-shared": tensors.has_other_holders(value) or value.is_pinned(),
            "value-freed": tensors.is_freed(value),
            "requires-grad": tensor.requires_grad,
            "accumulator-held": tensor.requires_grad and tensors.is_referenced(tensor),
            "no-process-group": not tensors.has_process_group(),
        }
        # A tensor with no storage left has nowhere to copy to, and shared memory has readers afar.
        facts["old-storage-held"] |= tensors.is_freed(tensor) or (
            tensor.is_cpu and tensor.is_shared()
        )
        facts["new-storage-shared"] |= value.is_cpu and value.is_shared()
        yield from (sign for sign, holds in facts.items() if holds)

    def _backward(self, run: Callable[..., Any], outputs: Any, *rest: Any, **options: Any) -> Any:
        self._watches.before_a_pass()
        try:
            with self._graphs.backward(outputs):
                return run(outputs, *rest, **options)
        finally:
            self._ledger.mark(list(self._since_backward), "backward-ran")
            self._since_backward.clear()
            self._watches.awaits_forward = True

    def _install_slots(self) -> None:
        """Watch stores into slots, from the first run of a function that has a loop of them."""
        if not self._has_slots:
            self._has_slots = True
            for name in ("__setitem__", "copy_"):
                setattr(self._torch.Tensor, name, self._storing(getattr(self._torch.Tensor, name)))

    def _storing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def store(target: Any, *given: Any, **options: Any) -> Any:
            result = real(target, *given, **options)
            frame = sys._getframe(1)
            code = self._plan.of(frame.f_code)
            site = code.slot_at_line.get(frame.f_lineno) if code else None
            if site and given:
                index, value = given if real.__name__ == "__setitem__" else (..., given[0])
                if isinstance(value, self._torch.Tensor):
                    self._record(site, functools.partial(self._stored, frame, index), target, value)
                else:
                    self._ledger.count(site.numbers)
                    self._ledger.mark(site.numbers, "value-changed")
            return result

        return store

    def _stored(self, frame: FrameType, index: Any, site: Site, target: Any, value: Any) -> None:
        whole = target if target._base is None else target._base
        signs = list(self._tensors.differences(target.detach()[index], value))
        if not whole.is_contiguous() or (value.dim() > 2 and not value.is_contiguous()):
            signs.append("strides-differ")
        tracer = tracer_of(frame)
        if tracer is None or not self._tensors.storage(value).resizable():
            signs.append("value-changed")
        else:
            tracer.stored.append((site, self._tensors.probe(value), value._version))
        self._ledger.mark(site.numbers, *signs)


class _Engine:
    """Stands in for autograd's engine, through which every backward pass goes."""

    def __init__(self, engine: Any, backward: Callable[..., Any]) -> None:
        self._engine = engine
        self.run_backward = functools.partial(backward, engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
