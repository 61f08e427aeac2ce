"""Each site's calls and signs, in a mapped file that survives any way of ending the process."""

from __future__ import annotations

import mmap
import os
from typing import Iterable


class Ledger:
    def __init__(self, folder: str, sites: int, signs: list[str]) -> None:
        self._folder, self._size = folder, 16 * max(sites, 1)
        self._bits = {sign: 1 << bit for bit, sign in enumerate(signs)}
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._open)

    def _open(self) -> None:
        path = os.path.join(self._folder, f"{os.getpid()}-{os.urandom(4).hex()}.ledger")
        memory: mmap.mmap | bytearray
        try:
            with open(path, "w+b") as file:
                file.write(bytes(self._size))
                file.flush()
                memory = mmap.mmap(file.fileno(), self._size)
        except FileNotFoundError:  # A worker that outlives the traced command.
            memory = bytearray(self._size)
        self._numbers = memoryview(memory).cast("Q")

    def count(self, sites: Iterable[int]) -> None:
        for site in sites:
            self._numbers[2 * site] += 1

    def mark(self, sites: Iterable[int], *signs: str) -> None:
        bits = sum(self._bits[sign] for sign in set(signs))
        for site in sites:
            self._numbers[2 * site + 1] |= bits
