"""Shows what would change: a preview on a terminal, and a patch anywhere else."""

from __future__ import annotations

import sys

from torchmend.options import Options
from torchmend.patch import patch
from torchmend.processing import Result


def show_changes(results: list[Result], options: Options) -> None:
    changed = [
        (result, result.document) for result in results if result.changes and result.document
    ]
    if not (sys.stdout.isatty() or options.color == "always"):
        for result, document in changed:
            sys.stdout.buffer.write(patch(result.task.shown, document, result.changes))
        sys.stdout.buffer.flush()
        return
    from torchmend.preview import Preview

    preview = Preview(options.color)
    for result, document in changed:
        fixes = ((f, f.chosen_fix(options.unsafe, options.assign)) for f in result.findings)
        applied = [(finding, fix) for finding, fix in fixes if fix]
        preview.show(result.task.shown, document, result.changes, applied)
