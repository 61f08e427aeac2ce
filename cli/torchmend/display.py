"""Shows what would change: a preview on a terminal, and a patch anywhere else."""

from __future__ import annotations

import os
import shlex
import sys

from torchmend.discovery import shown_path
from torchmend.options import Options
from torchmend.patch import patch
from torchmend.processing import Result
from torchmend.terminal import complain
from torchmend_codemods.listing import is_within
from torchmend_codemods.repository import find_checkout


def show_changes(results: list[Result], options: Options) -> None:
    changed = [
        (result, result.document) for result in results if result.changes and result.document
    ]
    if not (sys.stdout.isatty() or options.color == "always"):
        start = _patch_start(options, [result.task.path for result, _ in changed])
        for result, document in changed:
            name = shown_path(result.task.path, start)
            sys.stdout.buffer.write(patch(name, document, result.changes))
        sys.stdout.buffer.flush()
        if changed and start != os.getcwd():
            folder = shlex.quote(shown_path(start))
            complain(f"the patch's paths start in {folder}: use `git -C {folder} apply`", "note")
        return
    from torchmend.preview import Preview

    preview = Preview(options.color)
    for result, document in changed:
        fixes = ((f, f.chosen_fix(options.unsafe, options.assign)) for f in result.findings)
        applied = [(finding, fix) for finding, fix in fixes if fix]
        preview.show(result.task.shown, document, result.changes, applied)


def _patch_start(options: Options, changed: list[str]) -> str:
    """The folder that the patch's paths start in. `git apply` refuses a path with `..`."""
    working = os.getcwd()
    named = [*map(os.path.realpath, options.paths or (".",)), *changed]
    if not all(is_within(path, working) for path in named):
        folders = (path if os.path.isdir(path) else os.path.dirname(path) for path in named)
        return os.path.commonpath([find_checkout(folder) or folder for folder in folders])
    # In `pkg`, git would take `pkg/a.py` for a path from the top, and patch the wrong file.
    top = find_checkout(working) or working
    twin = os.path.join(working, os.path.relpath(working, top))
    return top if any(is_within(path, twin) for path in changed) else working
