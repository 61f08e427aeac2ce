"""Files that hold Python code: reading them and turning changes into bytes."""

from __future__ import annotations

import os
import stat

from torchmend_codemods.documents.script import Document
from torchmend_codemods.errors import SourceError

__all__ = ["Document", "decode_document", "read_document"]

MAX_BYTES = {".py": 10_000_000, ".ipynb": 200_000_000}


def read_document(path: str) -> Document:
    try:
        status = os.stat(path)
        # A pipe would block the read for ever.
        if not stat.S_ISREG(status.st_mode):
            raise SourceError("not a regular file")
        _check_size(path, status.st_size)
        with open(path, "rb", buffering=0) as file:
            return decode_document(path, file.read())
    except OSError as error:
        raise SourceError(f"cannot be read: {error.strerror}") from None


def decode_document(path: str, content: bytes) -> Document:
    _check_size(path, len(content))
    if b"\0" in content:
        raise SourceError("a binary or UTF-16 file, not Python source: it holds null bytes")
    if not path.lower().endswith(".ipynb"):
        return Document(content)
    from torchmend_codemods.documents.notebook import Notebook

    return Notebook(content)


def _check_size(path: str, size: int) -> None:
    limit = MAX_BYTES[".ipynb" if path.lower().endswith(".ipynb") else ".py"]
    if size > limit:
        raise SourceError(f"larger than the limit of {limit // 1_000_000} MB")
