"""Runs the user's command on the files with one selection of fixes after another.

The command may edit, revert or delete those files, so each trial first writes all of them anew.
"""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from torchmend import journal
from torchmend.terminal import complain, printable
from torchmend.workspace import Pick, Rewrite, Workspace
from torchmend.writing import content_of, forget_bytecode, write_atomically
from torchmend_codemods import Safety, SourceError, TorchmendError
from torchmend_codemods.documents import decode_document
from torchmend_codemods.trace.rewrites import is_reformatting, undoes
from torchmend_codemods.trace.session import LineSession, LinesRun

_TAIL_LINES, _TAIL_BYTES = 8, 4000


class Passed(NamedTuple):
    rewrites: dict[str, Rewrite]
    left: dict[str, bytes]  # The files as the command left them.
    lines: LinesRun


class Trials:
    def __init__(self, workspace: Workspace, paths: list[str], log: journal.Journal) -> None:
        self._workspace, self._log = workspace, log
        self._originals = {path: workspace.document(path).content for path in paths}
        self._modes = {path: stat.S_IMODE(os.stat(path).st_mode) for path in paths}
        self._written = dict(self._originals)
        # For each file, the latest edit by somebody else that a trial has overwritten.
        self._overwritten: dict[str, tuple[bytes, bytes]] = {}
        self.passed: Passed | None = None  # The latest trial that did.
        for path, original in self._originals.items():
            log.keep(path, original)

    def run(self, command: str, picks: list[Pick]) -> str:
        """How the command fails with these fixes, or nothing if it passes."""
        rewrites = self._workspace.rewrites(picks)
        self._put(self._originals | {path: each.content for path, each in rewrites.items()})
        watched = {pick.path for pick in picks if pick.fix.safety is Safety.UNSAFE}
        with tempfile.TemporaryDirectory(prefix="torchmend-", ignore_cleanup_errors=True) as folder:
            session = LineSession(folder, watched)
            failure = _failure(command, session.environment() if watched else dict(os.environ))
            lines = session.collect()
        left = {}
        for path, written in self._written.items():
            content = content_of(path)
            if content is None or (content != written and self._is_undone(path, content)):
                cause = "the --verify command reverts or deletes it, so it cannot test its fixes"
                raise TorchmendError(f"{self._shown(path)}: {cause}; nothing was written")
            left[path] = content
        if not failure:
            self.passed = Passed(rewrites, left, lines)
        return failure

    def finish(self) -> None:
        """Leave the files as they were after the latest trial that passed."""
        assert self.passed
        self._put(self.passed.left)
        edited = set()
        for path, content in self.passed.left.items():
            rewrite = self.passed.rewrites.get(path)
            if content != (rewrite.content if rewrite else self._originals[path]):
                edited.add(path)
                note = "also edited while the command ran, and left as it was when that passed"
                complain(f"{self._shown(path)}: {note}", "note")
        self._workspace.note_written(self.passed.rewrites)
        self._end(edited)

    def undo(self) -> None:
        self._put(self._originals)
        self._end(set())

    def _end(self, edited: set[str]) -> None:
        for path, (written, content) in self._overwritten.items():
            # The command's own formatter has done the same again.
            if path not in edited or not _compare(is_reformatting, path, written, content):
                note = "an edit made while the command ran was overwritten; that version is"
                complain(f"{self._shown(path)}: {note} {journal.set_aside(path, content)}", "note")
        self._log.discard()

    def _put(self, contents: dict[str, bytes]) -> None:
        for path, content in contents.items():
            if (current := content_of(path)) != content:
                if current is not None and current != self._written[path]:
                    self._overwritten[path] = self._written[path], current
                self._log.announce(path, content)
                try:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    write_atomically(path, content)
                    os.chmod(path, self._modes[path])
                except OSError as error:
                    cause = f"not written: {error.strerror}"
                    raise TorchmendError(f"{self._shown(path)}: {cause}") from None
            self._written[path] = content
            forget_bytecode(path)

    def _is_undone(self, path: str, content: bytes) -> bool:
        versions = self._originals[path], self._written[path], content
        return _compare(undoes, path, *versions) is not False

    def _shown(self, path: str) -> str:
        return self._workspace.results[path].task.shown


def _compare(question: Callable[..., bool], path: str, *versions: bytes) -> bool | None:
    """None where a version is no Python."""
    try:
        return question(*(decode_document(path, each).code for each in versions))
    except SourceError:
        return None


def _failure(command: str, environment: dict[str, str]) -> str:
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            shell=True,
            # Cached bytecode is keyed by size and whole seconds, which two trials can share.
            env=environment | {"PYTHONDONTWRITEBYTECODE": "1"},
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
            process.wait()
            raise
        output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        tail = output.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
    lines = [f"the command exited with status {status}", *(f"    {printable(t)}" for t in tail)]
    return "\n".join(lines) if status else ""
