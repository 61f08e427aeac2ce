"""`--verify`: keep the fixes with which the user's command passes."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable

import click

from torchmend import journal
from torchmend.reports import entries
from torchmend.terminal import count, printable
from torchmend.workspace import Pick, Workspace
from torchmend_codemods import TorchmendError

_TAIL_LINES, _TAIL_BYTES = 8, 4000


def verify(workspace: Workspace, picks: list[Pick], command: str) -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    _tell("Running the command before any fix.")
    if failure := _failure(command):
        _tell(failure)
        raise TorchmendError("the --verify command fails before any fix, so nothing was written")
    with journal.protecting() as log:

        def attempt(trial: list[Pick]) -> str:
            _tell(f"Running the command with {count(len(trial), 'fix', 'fixes')}.")
            workspace.write(trial, log.announce)
            return _failure(command)

        kept, dropped = bisect(picks, attempt)
        workspace.write(kept, log.announce)
    for (path, fix), failure in dropped:
        entry = next(e for e in entries([workspace.results[path]]) if fix in e.finding.fixes)
        _tell(f"Dropped {printable(entry.location)} {entry.finding.rule}: {failure}")


def bisect(
    picks: list[Pick], attempt: Callable[[list[Pick]], str]
) -> tuple[list[Pick], list[tuple[Pick, str]]]:
    """Find each pick that breaks those kept before it. What is kept has passed as a whole."""
    kept: list[Pick] = []
    dropped = []
    while picks and (failure := attempt(kept + picks)):
        passing, failing = 0, len(picks)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if found := attempt(kept + picks[:middle]):
                failing, failure = middle, found
            else:
                passing = middle
        dropped.append((picks[passing], failure))
        kept, picks = kept + picks[:passing], picks[failing:]
    return kept + picks, dropped


def _failure(command: str) -> str:
    """How the command fails, or nothing if it passes."""
    # Cached bytecode is keyed by size and whole seconds, which two attempts can share.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            shell=True,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        tail = output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
    lines = [f"the command exited with status {status}", *(f"    {printable(t)}" for t in tail)]
    return "\n".join(lines) if status else ""


def _tell(text: str) -> None:
    click.echo(text, err=True)
