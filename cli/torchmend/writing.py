"""Writes files so that each is always whole, and never over somebody else's change."""

from __future__ import annotations

import contextlib
import os
import stat

from torchmend_codemods import SourceError


def write_atomically(path: str, content: bytes) -> None:
    """Replace or create the file, keeping its mode, its owner and the links that point to it."""
    import tempfile

    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    handle, temporary = tempfile.mkstemp(prefix=".torchmend-", suffix=".tmp", dir=folder)
    try:
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        _copy_permissions(path, temporary)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _copy_permissions(path: str, temporary: str) -> None:
    if not os.path.exists(path):
        os.umask(mask := os.umask(0))
        os.chmod(temporary, 0o666 & ~mask)
        return
    status = os.stat(path)
    with contextlib.suppress(PermissionError, AttributeError):
        os.chown(temporary, status.st_uid, status.st_gid)
    os.chmod(temporary, stat.S_IMODE(status.st_mode))


def replace_content(path: str, expected: bytes, content: bytes) -> None:
    check_replaceable(path, expected)
    try:
        write_atomically(path, content)
    except OSError as error:
        raise SourceError(f"not written: {error.strerror}") from None


def check_replaceable(path: str, expected: bytes) -> None:
    if content_of(path) != expected:
        raise SourceError("not written: it changed after it was read")
    if not os.access(path, os.W_OK) or not os.stat(path).st_mode & 0o222:
        raise SourceError("not written: it is read-only")


def content_of(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def forget_bytecode(path: str) -> None:
    """Python trusts a cache whose source has the same size and second, or is never checked."""
    import glob
    from importlib.util import cache_from_source

    for source in {path, os.path.realpath(path)}:
        folder, name = os.path.split(source)
        pattern = f"{glob.escape(os.path.splitext(name)[0])}.*.pyc"
        # The second differs under PYTHONPYCACHEPREFIX.
        for cache in {
            os.path.join(folder, "__pycache__"),
            os.path.dirname(cache_from_source(source)),
        }:
            for stale in glob.glob(pattern, root_dir=cache):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(cache, stale))
