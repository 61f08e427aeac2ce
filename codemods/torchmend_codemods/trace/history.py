"""Earlier texts of a file, to find the one that a trace of format 1 speaks about."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from torchmend_codemods.documents import Document
from torchmend_codemods.errors import SourceError

_MAX_COMMITS = 50


def earlier_versions(path: str) -> Iterator[str]:
    """What git has staged, and then what it has committed, newest first."""
    folder, name = os.path.split(path)
    commits = _git(folder, "rev-list", f"--max-count={_MAX_COMMITS}", "HEAD", "--", name)
    for commit in ("", *commits.decode().split()):
        with contextlib.suppress(SourceError):
            yield Document(_git(folder, "cat-file", "blob", f"{commit}:./{name}")).code


def _git(folder: str, *words: str) -> bytes:
    import subprocess

    try:
        command = ["git", "--literal-pathspecs", *words]
        return subprocess.run(command, cwd=folder, capture_output=True).stdout
    except OSError:
        return b""
