"""A trace function for the few frames that hold a site.

A recording property sees only tensors. This sees the calls in which the receiver was none, and
dates the writes through an alias to a line.
"""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from .plan import Code, Site

if TYPE_CHECKING:
    from .aliases import Counter
    from .recording import Recording

_WATCHED = 32  # Counters for each frame; older ones are looked at between passes.


class Frame:
    def __init__(self, recording: Recording, code: Code) -> None:
        self._recording, self._code = recording, code
        self.expected: Site | None = None  # The site whose instruction is running.
        self._expected_at = -1
        self.counters: list[Counter] = []

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Frame:
        site = self._code.at_offset.get(frame.f_lasti) if event == "opcode" else None
        is_prefix = site is self.expected and 0 < frame.f_lasti - self._expected_at <= 2
        if self.expected is not None and not is_prefix:
            self._recording.ledger.mark(self.expected.numbers, "not-tensor")
        self.expected, self._expected_at = site, frame.f_lasti
        if event == "line":
            frame.f_trace_opcodes = frame.f_lineno in self._code.lines
        if event != "opcode" and self.counters:
            self._recording.look(self.counters)
            self.counters = [each for each in self.counters if each.links][-_WATCHED:]
        return self


def start(recording: Recording) -> None:
    """Begin, unless a debugger or a coverage tool has the trace function."""
    if sys.gettrace() is not None:
        return
    foreign = recording.plan.foreign

    def enter(frame: FrameType) -> Any:
        code = recording.code_of(frame)
        if code is None or not code.at_offset:
            return None
        frame.f_trace = frame.f_trace or Frame(recording, code)
        frame.f_trace_opcodes = True
        return frame.f_trace

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if recording.awaits_forward and code.co_name == "forward":
            recording.before_forward()
        return None if code.co_filename in foreign or "data" not in code.co_names else enter(frame)

    def on_call_in_thread(frame: FrameType, event: str, argument: Any) -> Any:
        recording.another_thread_ran()
        return on_call(frame, event, argument)

    frame: FrameType | None = sys._getframe()
    while frame is not None:  # Those that are importing torch right now.
        enter(frame)
        frame = frame.f_back
    threading.settrace(on_call_in_thread)
    sys.settrace(on_call)


def tracer_of(frame: FrameType) -> Frame | None:
    tracer = frame.f_trace
    return tracer if isinstance(tracer, Frame) and sys.gettrace() is not None else None
