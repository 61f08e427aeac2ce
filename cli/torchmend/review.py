"""Goes through fixes one by one, as `git add -p` does."""

from __future__ import annotations

from collections.abc import Callable

import click

from torchmend.options import Options
from torchmend.preview import Preview
from torchmend.workspace import Pick, Workspace
from torchmend_codemods import Finding, engine
from torchmend_codemods.findings import Fix

_ANSWERS = {
    "y": "apply this fix",
    "n": "skip this fix",
    "a": "apply this and all later fixes of the same cause",
    "d": "ask no more about this file",
    "q": "quit, keeping what was accepted",
}
_FORMS = {
    "copy": ("c", "show it with copy_"),
    "set": ("s", "show it with set_"),
    "append": ("p", "show it with a bare append"),
    "guarded": ("l", "show it with its guards"),
}


def decisions(workspace: Workspace, wanted: Callable[[Finding], bool]) -> list[tuple[str, Finding]]:
    """One finding for each statement or loop that can be fixed."""
    firsts: dict[object, tuple[str, Finding]] = {}
    for path, result in workspace.results.items():
        for finding in filter(wanted, result.findings):
            if finding.fixes:
                firsts.setdefault((path, finding.fixes), (path, finding))
    return list(firsts.values())


def review(
    workspace: Workspace, pending: list[tuple[str, Finding]], options: Options
) -> list[Pick]:
    preview, picks, skipped = Preview(options.color), [], set()
    settled: dict[tuple[str, str], Fix | None] = {}  # The form to take, if one was asked for.
    has_quit = False
    for number, (path, finding) in enumerate(pending, 1):
        first = finding.chosen_fix(options.unsafe or not finding.safety.is_default, options.assign)
        assert first
        cause = finding.cause or finding.rule, finding.safety.value
        if cause in settled:
            like = settled[cause]
            picks.append(
                Pick(path, next((f for f in finding.fixes if like and f.form == like.form), first))
            )
            continue
        # Not a `break`: later fixes may have been accepted with `a`.
        if has_quit or path in skipped:
            continue
        answer, fix = _ask(preview, workspace, path, finding, first, f"({number}/{len(pending)})")
        if answer in "ya":
            picks.append(Pick(path, fix))
        if answer == "a":
            settled[cause] = None if fix is first else fix
        elif answer == "d":
            skipped.add(path)
        elif answer == "q":
            has_quit = True
    return picks


def _ask(
    preview: Preview, workspace: Workspace, path: str, finding: Finding, fix: Fix, position: str
) -> tuple[str, Fix]:
    document, shown = workspace.document(path), workspace.results[path].task.shown
    forms = {_FORMS[each.form][0]: each for each in finding.fixes if each.form in _FORMS}
    keys = _ANSWERS | {key: _FORMS[each.form][1] for key, each in forms.items()}
    while True:
        preview.show(shown, document, engine.apply(document.code, [fix], path), [(finding, fix)])
        while (answer := _read(f"{position} Apply this fix [{','.join(keys)},?]? ")) not in keys:
            click.echo("\n".join(f"{key} - {meaning}" for key, meaning in keys.items()))
        if answer in _ANSWERS:
            return answer, fix
        fix = forms[answer]


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip().lower()[:1]
    except EOFError:
        click.echo()
        return "q"
