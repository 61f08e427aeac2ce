"""Keeps the original files while `--verify` tries fixes, so that no kill can lose them.

Journals live in the user's state folder, where no clone brings one and no `git clean` removes it.
Each belongs to one checkout and names only files inside it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

from torchmend.discovery import shown_path
from torchmend.terminal import complain
from torchmend.writing import content_of, forget_bytecode, write_atomically
from torchmend_codemods import TorchmendError
from torchmend_codemods.repository import find_root

_NAME_IN_0_1 = ".torchmend-journal"


class Journal:
    """JSON lines: the checkout, then each file's original and the hash of each trial."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._files: dict[str, BinaryIO] = {}  # By checkout.
        self._roots: dict[str, str] = {}  # By the path that was announced.

    def keep(self, path: str, original: bytes) -> None:
        root = self._roots[path] = find_root(os.path.dirname(os.path.realpath(path)))
        if root not in self._files:
            self._files[root] = self._open(root)
            _append(self._files[root], {"root": root, "checkout": _checkout(root)})
        self._note(path, original=original.decode("latin-1"))

    def announce(self, path: str, content: bytes) -> None:
        """Call it before a write, so that a later run can tell the trial from the user's edits."""
        self._note(path, written=_digest(content))

    def discard(self) -> None:
        for file in self._files.values():
            with suppress(FileNotFoundError):
                os.unlink(file.name)

    def _note(self, path: str, **entry: str) -> None:
        root = self._roots[path]
        _append(self._files[root], {"path": os.path.relpath(os.path.realpath(path), root), **entry})

    def _open(self, root: str) -> BinaryIO:
        name = _digest(os.fsencode(root + _checkout(root)))[:32]
        path = os.path.join(_state_folder(), f"{name}.journal")
        try:
            os.makedirs(_state_folder(), 0o700, exist_ok=True)
            file = self._stack.enter_context(open(path, "a+b"))  # noqa: SIM115
        except OSError as error:
            advice = "set XDG_STATE_HOME to a folder that can be written"
            raise TorchmendError(f"{path}: not written: {error.strerror}; {advice}") from None
        if not _lock(file):
            raise TorchmendError("another `torchmend fix --verify` is running in this project")
        if _read(file).changed:
            raise _unfinished(root)
        file.truncate(0)
        return file


@contextmanager
def journaling() -> Iterator[Journal]:
    with ExitStack() as stack:
        yield Journal(stack)


def set_aside(path: str, content: bytes) -> str:
    """Keep a version of a file that is about to be overwritten. Returns where it is."""
    copy = os.path.join(_state_folder(), f"{_digest(content)[:12]}-{os.path.basename(path)}")
    write_atomically(copy, content)
    return copy


def refuse_unfinished(paths: Iterable[str]) -> None:
    """Raise if a killed run has left untested fixes in the projects of `paths`. Writes nothing."""
    paths = _on_disk(paths)
    for old in _journals_of_0_1(paths):
        note = "left by torchmend 0.1.0 and not used; it may hold your original files"
        complain(f"{shown_path(old)}: {note} (see 'After a kill' in docs/tracing.md)", "warning")
    for _, record in _abandoned(paths):
        if record.changed:
            raise _unfinished(record.root)


def recover(paths: Iterable[str]) -> None:
    """Undo the runs that were killed in the projects of `paths`."""
    for journal, record in _abandoned(_on_disk(paths)):
        try:
            for path, current in record.changed.items():
                is_ours = current is not None and (path, _digest(current)) in record.written
                _put_back(path, record.originals[path], is_ours)
            os.unlink(journal)
        except OSError as error:
            raise TorchmendError(f"{journal}: cannot restore the files: {error}") from None


class _Record(NamedTuple):
    root: str
    originals: dict[str, bytes]
    written: set[tuple[str, str]]

    @property
    def changed(self) -> dict[str, bytes | None]:
        now = {path: content_of(path) for path in self.originals}
        return {path: now[path] for path in now if now[path] != self.originals[path]}

    def concerns(self, root: str) -> bool:
        is_part = _is_inside(root, self.root) and not os.path.exists(os.path.join(root, ".git"))
        return is_part or any(_is_inside(path, root) for path in self.originals)


def _abandoned(paths: list[str]) -> Iterator[tuple[str, _Record]]:
    folder = _state_folder()
    names = os.listdir(folder) if os.access(folder, os.R_OK) else ()
    for name in sorted(name for name in names if name.endswith(".journal")):
        roots = {find_root(_folder_of(os.path.realpath(path))) for path in paths}
        with suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
            record = _read(file)
            if record.root and any(map(record.concerns, roots)) and _lock(file):
                if os.path.exists(file.name):  # Its run may have ended this very moment.
                    yield file.name, _read(file)


def _read(file: BinaryIO) -> _Record:
    """Gives an empty record where the checkout is gone, or is another one in the same place."""
    import json

    record = _Record("", {}, set())
    try:
        file.seek(0)
        # A last line without its end announces a write that never began.
        entries = map(json.loads, file.read().split(b"\n")[:-1])
        header = next(entries, None)
        if not header or header["checkout"] != _checkout(header["root"]):
            return record
        record = record._replace(root=header["root"])
        for entry in entries:
            path = os.path.realpath(os.path.join(record.root, entry["path"]))
            if not _is_inside(path, record.root):
                continue  # It has become a link that leads out of the checkout.
            if "original" in entry:
                record.originals[path] = entry["original"].encode("latin-1")
            else:
                record.written.add((path, entry["written"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise TorchmendError(f"{file.name}: a damaged journal; look into it and move it") from None
    return record


def _put_back(path: str, original: bytes, is_ours: bool) -> None:
    if is_ours:
        write_atomically(path, original)
        forget_bytecode(path)
        complain(f"{shown_path(path)}: restored after an interrupted --verify", "note")
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_atomically(copy := f"{path}.torchmend-original", original)
    note = "changed since an interrupted --verify, so left as it is, and may hold untested fixes"
    complain(f"{shown_path(path)}: {note}; the original is {shown_path(copy)}", "warning")


def _unfinished(root: str) -> TorchmendError:
    cause = "an interrupted `fix --verify` left untested fixes here"
    return TorchmendError(f"{root}: {cause}; `torchmend fix` restores the files")


def _journals_of_0_1(paths: list[str]) -> list[str]:
    folders: set[str] = set()
    for folder in map(os.path.abspath, (".", *paths)):
        while folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return sorted(filter(os.path.isfile, (os.path.join(each, _NAME_IN_0_1) for each in folders)))


def _checkout(root: str) -> str:
    """Differs for a new clone in the same place, which may even get the old folder's inode."""
    marks = []
    with suppress(OSError):
        marks.append(os.stat(root).st_ino)
        git = os.path.join(root, ".git")
        made_once = git if os.path.isfile(git) else os.path.join(git, "description")
        marks.append(os.stat(made_once).st_mtime_ns)
    return repr(marks)


def _state_folder() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(
        base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "torchmend"
    )


def _on_disk(paths: Iterable[str]) -> list[str]:
    return [path for path in list(paths) or ["."] if path != "-"]


def _folder_of(path: str) -> str:
    return path if os.path.isdir(path) else os.path.dirname(path)


def _is_inside(path: str, folder: str) -> bool:
    return os.path.commonpath((path, folder)) == folder


def _append(file: BinaryIO, entry: dict[str, str]) -> None:
    import json

    try:
        file.write(json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    except OSError as error:
        raise TorchmendError(f"{file.name}: not written: {error.strerror}") from None


def _lock(file: BinaryIO) -> bool:
    """The system drops the lock with the process, however that ends."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _digest(content: bytes) -> str:
    import hashlib

    return hashlib.sha256(content).hexdigest()
