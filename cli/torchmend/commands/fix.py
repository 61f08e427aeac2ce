"""`torchmend fix`."""

from __future__ import annotations

import sys

import click

from torchmend import journal
from torchmend.display import show_changes
from torchmend.options import Options
from torchmend.processing import Outcome, process
from torchmend.summary import command, in_batch, summary
from torchmend.terminal import count, say
from torchmend.workspace import Pick, Workspace
from torchmend_codemods import Safety, TorchmendError


def run(options: Options, yes: bool, interactive: bool, verify: str | None) -> int:
    if verify is not None and not verify.strip():
        raise TorchmendError("--verify needs a command, and got an empty one")
    journal.recover(options.paths)
    outcome = process(options, rewrites=True)
    if options.paths == ("-",):
        return _filter(outcome, options)
    workspace = Workspace(outcome, options)
    if interactive:
        from torchmend.review import decisions, review

        _write(workspace, review(workspace, decisions(workspace, lambda _: True), options), verify)
    elif yes:
        # Written first, so that a closed pipe cannot stop it.
        _write(workspace, workspace.batch, verify)
        show_changes(workspace.written(), options)
    elif sys.stdin.isatty() and sys.stdout.isatty():
        _write(workspace, _ask(workspace, outcome, options, verify), verify)
    else:
        show_changes(outcome.results, options)
        apply = command("fix", options, "--yes", *(("--verify", verify) if verify else ()))
        say("Nothing was written: there is no terminal to ask on.", options.color, err=True)
        say(
            summary(outcome, options, in_batch(options), "would be fixed", apply),
            options.color,
            err=True,
        )
        return 2 if outcome.errors else 0
    results = [
        r._replace(error=workspace.failures.get(r.task.path, r.error)) for r in outcome.results
    ]
    outcome = outcome._replace(results=results)
    say(summary(outcome, options, workspace.is_fixed, "fixed"), options.color, err=True)
    return 2 if outcome.errors else 0


def _ask(
    workspace: Workspace, outcome: Outcome, options: Options, verify: str | None
) -> list[Pick]:
    from torchmend.review import decisions, review

    show_changes(outcome.results, options)
    files = count(len({pick.path for pick in workspace.batch}), "file")
    picks = (
        workspace.batch
        if workspace.batch and click.confirm(f"Write these changes to {files}?")
        else []
    )
    if not verify:
        workspace.write(picks)
    unsafe = decisions(workspace, lambda finding: finding.safety is Safety.UNSAFE)
    if unsafe and not options.unsafe and (picks or not workspace.batch):
        if click.confirm(f"Review {count(len(unsafe), 'unsafe fix', 'unsafe fixes')} one by one?"):
            return picks + review(workspace, unsafe, options)
    return picks


def _write(workspace: Workspace, picks: list[Pick], verify: str | None) -> None:
    if verify and picks:
        from torchmend import verification

        verification.verify(workspace, picks, verify)
    else:
        workspace.write(picks)


def _filter(outcome: Outcome, options: Options) -> int:
    """From standard input to standard output. What cannot be processed passes through."""
    (result,) = outcome.results
    changed = result.document and result.changes and result.document.rewritten(result.changes)
    sys.stdout.buffer.write(changed or result.task.content or b"")
    sys.stdout.buffer.flush()
    say(summary(outcome, options, in_batch(options), "fixed"), options.color, err=True)
    return 2 if outcome.errors else 0
