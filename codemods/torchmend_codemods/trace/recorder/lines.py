"""Notes which lines of a few files run, for `--verify`."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import threading
from types import FrameType
from typing import Any

from .ledger import Notes


def start(folder: str) -> None:
    with open(os.path.join(folder, "lines.json")) as file:
        watched = set(json.load(file))
    notes = Notes(folder)
    tracers: dict[str, Any] = {}

    def tracer_for(path: str) -> Any:
        if path not in watched or not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            digest = hashlib.sha256(file.read()).hexdigest()  # The command may reformat it.

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                notes.add(path, digest, frame.f_lineno)
            return on_line

        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        name = frame.f_code.co_filename
        if name not in tracers:
            tracers[name] = tracer_for(os.path.realpath(name))
        return tracers[name]

    def on_audit(event: str, arguments: Any) -> None:
        if event == "sys.settrace" and sys.gettrace() is on_call:
            notes.add("", "", 0)  # A coverage tool or a debugger takes over.

    threading.settrace(on_call)
    sys.settrace(on_call)
    sys.addaudithook(on_audit)
