"""A trace function for the few frames that hold a site.

A recording property sees only tensors. This sees the calls in which the receiver was none.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, Callable

from .ledger import Ledger
from .plan import Code, Plan, Site
from .watches import Watches


class Frame:
    def __init__(self, frames: Frames, code: Code) -> None:
        self._frames, self._code = frames, code
        self.expected: Site | None = None  # The site whose instruction is running.
        self._expected_at = -1
        self.stored: list[tuple[Site, Any, int]] = []  # Slot values: site, probe, version.

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Frame:
        site = self._code.at_offset.get(frame.f_lasti) if event == "opcode" else None
        is_prefix = site is self.expected and 0 < frame.f_lasti - self._expected_at <= 2
        if self.expected is not None and not is_prefix:
            self._frames.ledger.mark(self.expected.numbers, "not-tensor")
        self.expected, self._expected_at = site, frame.f_lasti
        if event == "line":
            frame.f_trace_opcodes = frame.f_lineno in self._code.lines
        if event != "opcode":
            self._frames.watches.look_at_recent()
        if event == "return":
            for slot, probe, version in self.stored:
                if probe._version != version:
                    self._frames.ledger.mark(slot.numbers, "value-changed")
        return self


class Frames:
    def __init__(
        self, plan: Plan, ledger: Ledger, watches: Watches, on_slots: Callable[[], None]
    ) -> None:
        self.ledger, self.watches = ledger, watches
        self._plan, self._on_slots = plan, on_slots

    def start(self) -> None:
        """Begin, unless a debugger or a coverage tool has the trace function."""
        if sys.gettrace() is not None:
            return
        foreign, enter = self._plan.foreign, self._enter

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            if code.co_name == "forward" and self.watches.awaits_forward:
                # Date the writes through lasting aliases before a new graph begins.
                self.watches.before_a_pass()
            return None if code.co_filename in foreign else enter(frame)

        frame: FrameType | None = sys._getframe()
        while frame is not None:  # Those that are importing torch right now.
            frame.f_trace, frame.f_trace_opcodes = enter(frame), True
            frame = frame.f_back
        threading.settrace(on_call)
        sys.settrace(on_call)

    def _enter(self, frame: FrameType) -> Any:
        code = self._plan.of(frame.f_code)
        if code is None:
            return None
        if code.slot_at_line:
            self._on_slots()
        frame.f_trace_opcodes = True
        return frame.f_trace or Frame(self, code)


def tracer_of(frame: FrameType) -> Frame | None:
    tracer = frame.f_trace
    return tracer if isinstance(tracer, Frame) and sys.gettrace() is not None else None
