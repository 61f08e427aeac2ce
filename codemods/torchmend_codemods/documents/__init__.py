"""Files that hold Python code: finding them, reading them and turning changes into bytes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from torchmend_codemods.documents.script import Document
from torchmend_codemods.errors import SourceError

__all__ = ["Document", "decode_document", "read_document", "source_files"]

MAX_BYTES = {".py": 10_000_000, ".ipynb": 200_000_000}
_NOT_SOURCE = {
    *(".git", ".hg", ".svn", ".bzr", ".tox", ".nox", ".venv", ".eggs", ".ipynb_checkpoints"),
    *(
        ".mypy_cache",
        ".ruff_cache",
        "__pycache__",
        "__pypackages__",
        "node_modules",
        "site-packages",
    ),
}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def source_files(
    folder: str,
    wanted: Callable[[str, bool], bool] = lambda path, is_folder: True,
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[str]:
    """The scripts and notebooks below `folder`, outside environments and VCS folders."""
    for current, folders, files in os.walk(folder, onerror=on_error):
        if current != folder and any(m in files or m in folders for m in _ENVIRONMENT_MARKERS):
            folders.clear()
            continue
        prefix = os.path.join(current, "")
        folders[:] = sorted(f for f in folders if f not in _NOT_SOURCE and wanted(prefix + f, True))
        for name in sorted(files):
            if name.lower().endswith((".py", ".ipynb")) and wanted(prefix + name, False):
                yield prefix + name


def read_document(path: str) -> Document:
    try:
        # A pipe would block the read for ever.
        if not os.path.isfile(path) and os.stat(path):
            raise SourceError("not a regular file")
        _check_size(path, os.path.getsize(path))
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
