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
    try:
        with open(path, "rb") as file:
            if file.read() != expected:
                raise SourceError("not written: it changed after it was read")
        if not os.access(path, os.W_OK) or not os.stat(path).st_mode & 0o222:
            raise SourceError("not written: it is read-only")
        write_atomically(path, content)
    except OSError as error:
        raise SourceError(f"not written: {error.strerror}") from None
