"""`torchmend trace`."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile

import click

from torchmend import journal
from torchmend.terminal import count, printable
from torchmend.writing import write_atomically
from torchmend_codemods import TorchmendError
from torchmend_codemods.repository import find_root
from torchmend_codemods.trace.evidence import Evidence, load
from torchmend_codemods.trace.session import Session


def run(output: str, sources: tuple[str, ...], command: tuple[str, ...]) -> int:
    journal.refuse_unfinished((".", *sources))
    # Before the run, which may take hours: fail on an output that cannot be used.
    _earlier(output)
    if not os.access(os.path.dirname(os.path.abspath(output)), os.W_OK):
        raise TorchmendError(f"{output}: not written: its folder is missing or read-only")
    scripts = [
        os.path.dirname(word) for word in command if word.endswith(".py") and os.path.isfile(word)
    ]
    roots = dict.fromkeys(
        find_root(os.path.abspath(folder)) for folder in (*scripts, *sources, ".")
    )
    with tempfile.TemporaryDirectory(prefix="torchmend-", ignore_cleanup_errors=True) as folder:
        session = Session(folder)
        process = _start(command, session.environment())
        session.plan(roots)
        status = process.wait()
        evidence = _earlier(output)
        ran, total = session.collect(evidence)
    try:
        write_atomically(output, evidence.to_json().encode() + b"\n")
    except OSError as error:
        raise TorchmendError(f"{output}: not written: {error.strerror}") from None
    following = printable(shlex.join(["torchmend", "diff", "--trace", output]))
    click.echo(f"torchmend: {ran} of {count(total, 'site')} ran. Next: {following}", err=True)
    return status if status >= 0 else 128 - status


def _earlier(output: str) -> Evidence:
    return load([output] if os.path.exists(output) and os.path.getsize(output) else [])


def _start(command: tuple[str, ...], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        process = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise TorchmendError(f"{command[0]}: cannot be run: {error.strerror}") from None
    # The keyboard's signals reach the command by themselves. What it has recorded is kept.
    for name in ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP"):
        if stop := getattr(signal, name, None):  # Windows lacks two of them.
            passes_on = name in ("SIGTERM", "SIGHUP")
            signal.signal(
                stop, (lambda n, _: process.send_signal(n)) if passes_on else signal.SIG_IGN
            )
    return process
