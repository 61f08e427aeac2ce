"""Keeps the original files while `--verify` tries fixes, so that no kill can lose them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from torchmend.discovery import shown_path
from torchmend.terminal import complain
from torchmend.writing import write_atomically
from torchmend_codemods import TorchmendError
from torchmend_codemods.repository import find_root

NAME = ".torchmend-journal"


class Journal:
    """One JSON line before each write: the file, the new content's hash, and once the original."""

    def __init__(self, file: BinaryIO, folder: str) -> None:
        self._file, self._folder = file, folder
        self._kept: set[str] = set()

    def announce(self, path: str, original: bytes, content: bytes) -> None:
        import json

        entry = {"path": os.path.relpath(path, self._folder), "written": _digest(content)}
        if path not in self._kept:
            entry["original"] = original.decode("latin-1")
        try:
            self._file.write(json.dumps(entry).encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise TorchmendError(f"{NAME}: not written: {error.strerror}") from None
        self._kept.add(path)


@contextmanager
def protecting() -> Iterator[Journal]:
    """Restore the announced files unless the block ends normally."""
    folder = find_root(os.getcwd())
    path = os.path.join(folder, NAME)
    try:
        file = open(path, "a+b")  # noqa: SIM115
    except OSError as error:
        raise TorchmendError(f"{shown_path(path)}: not written: {error.strerror}") from None
    with file:
        if not _lock(file):
            raise TorchmendError("another `torchmend fix --verify` is running in this project")
        try:
            yield Journal(file, folder)
        except BaseException:
            _restore(path)
            raise
        os.unlink(path)


def recover(paths: Iterable[str]) -> None:
    """Undo a run that was killed, in or above the working folder or the named paths."""
    folders: set[str] = set()
    for folder in map(os.path.abspath, (".", *paths)):
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    for folder in sorted(folders):
        if os.path.isfile(path := os.path.join(folder, NAME)):
            with open(path, "rb") as file:
                if _lock(file):
                    _restore(path)


def _lock(file: BinaryIO) -> bool:
    """The system drops the lock with the process, however that ends."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _restore(journal: str) -> None:
    import json
    from pathlib import Path

    originals: dict[Path, bytes] = {}
    written: set[tuple[Path, str]] = set()
    try:
        # A last line without its end announces a write that never began.
        for entry in map(json.loads, Path(journal).read_bytes().split(b"\n")[:-1]):
            path = Path(os.path.normpath(Path(journal).parent / entry["path"]))
            written.add((path, entry["written"]))
            if "original" in entry:
                originals[path] = entry["original"].encode("latin-1")
        for path, original in originals.items():
            current = path.read_bytes() if path.exists() else original
            if current != original:
                _put_back(str(path), original, (path, _digest(current)) in written)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TorchmendError(f"{shown_path(journal)}: cannot restore the files: {error}") from None
    os.unlink(journal)


def _put_back(path: str, original: bytes, is_ours: bool) -> None:
    if is_ours:
        write_atomically(path, original)
        complain(f"{shown_path(path)}: restored after an interrupted --verify", "note")
    else:
        write_atomically(copy := f"{path}.torchmend-original", original)
        note = f"edited since an interrupted --verify, so kept; the original is {shown_path(copy)}"
        complain(f"{shown_path(path)}: {note}", "warning")


def _digest(content: bytes) -> str:
    import hashlib

    return hashlib.sha256(content).hexdigest()
