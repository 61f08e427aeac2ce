"""What was seen, in files that survive any way of ending the process."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from typing import Iterable


class Notes:
    """Appends each distinct note once, as a line of JSON."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "notes")
        self.written: set[tuple[object, ...]] = set()

    def add(self, *note: object) -> None:
        if note not in self.written:
            self.written.add(note)
            # A worker that outlives the command finds the folder gone.
            with contextlib.suppress(FileNotFoundError):
                handle = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                os.write(handle, json.dumps(note).encode() + b"\n")
                os.close(handle)


class Ledger:
    """Each site's signs as notes, and its number of calls in a mapped file."""

    def __init__(self, folder: str, sites: int) -> None:
        self._folder, self._size, self._notes = folder, 8 * max(sites, 1), Notes(folder)
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._open)

    def _open(self) -> None:
        path = os.path.join(self._folder, f"{os.getpid()}-{os.urandom(4).hex()}.calls")
        memory: mmap.mmap | bytearray
        try:
            with open(path, "w+b") as file:
                file.write(bytes(self._size))
                file.flush()
                memory = mmap.mmap(file.fileno(), self._size)
        except FileNotFoundError:
            memory = bytearray(self._size)
        self._calls = memoryview(memory).cast("Q")

    def count(self, sites: Iterable[int]) -> None:
        for site in sites:
            self._calls[site] += 1

    def mark(self, sites: Iterable[int], *signs: str) -> None:
        for site in sites:
            for sign in signs:
                self._notes.add(site, sign)

    def has(self, site: int, sign: str) -> bool:
        return (site, sign) in self._notes.written
