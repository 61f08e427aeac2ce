"""Starts the recorder that the folder asks for, then gives way to the user's own sitecustomize."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_record(torch: Any) -> None:
            load(torch)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                # A worker that outlives the traced command finds the folder gone.
                with contextlib.suppress(ImportError, FileNotFoundError):
                    importlib.import_module("_torchmend_recorder.recording").start(torch, _FOLDER)

        spec.loader.exec_module = load_and_record
        return spec


def _start() -> None:
    importlib.import_module("_torchmend_recorder")
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if os.path.exists(os.path.join(_FOLDER, "lines.json")):
        importlib.import_module("_torchmend_recorder.lines").start(_FOLDER)
    else:
        sys.meta_path.insert(0, _AfterTorch())
    own = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = own
    else:
        importlib.import_module("sitecustomize")


_start()
