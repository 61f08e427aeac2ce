"""The files on disk, brought in line with a changing selection of fixes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torchmend.options import Options
from torchmend.processing import Outcome, Result, chosen_fixes
from torchmend.terminal import complain
from torchmend.writing import check_replaceable, replace_content
from torchmend_codemods import Finding, SourceError, engine
from torchmend_codemods.documents import Document
from torchmend_codemods.edits import Change
from torchmend_codemods.findings import Fix


class Pick(NamedTuple):
    path: str
    fix: Fix


class Rewrite(NamedTuple):
    """One file with some of its fixes."""

    fixes: set[Fix]
    changes: Sequence[Change]
    content: bytes


class Workspace:
    def __init__(self, outcome: Outcome, options: Options) -> None:
        self.results = {r.task.path: r for r in outcome.results if r.document and r.findings}
        self.batch = [
            Pick(path, fix)
            for path, result in self.results.items()
            for fix in chosen_fixes(result.findings, options)
        ]
        self.failures: dict[str, str] = {}
        self._batch_by_path = _by_path(self.batch)
        self._on_disk: dict[str, Rewrite] = {}
        self._latest: dict[str, Rewrite] = {}  # Most files stay the same from trial to trial.

    def document(self, path: str) -> Document:
        document = self.results[path].document
        assert document
        return document

    def is_fixed(self, result: Result, finding: Finding) -> bool:
        rewrite = self._on_disk.get(result.task.path)
        return rewrite is not None and not rewrite.fixes.isdisjoint(finding.fixes)

    def written(self) -> list[Result]:
        """The results as they went to disk: with those changes, and the findings behind them."""
        return [
            result._replace(
                changes=tuple(self._on_disk[path].changes),
                findings=tuple(f for f in result.findings if self.is_fixed(result, f)),
            )
            for path, result in self.results.items()
            if path in self._on_disk
        ]

    def write(self, picks: Iterable[Pick]) -> None:
        """Write these fixes, which include all that were written before."""
        for path, rewrite in self.rewrites(picks).items():
            expected = (self._on_disk.get(path) or self.document(path)).content
            with self._noting_failure(path):
                if rewrite.content != expected:
                    replace_content(path, expected, rewrite.content)
                self._on_disk[path] = rewrite

    def note_written(self, rewrites: dict[str, Rewrite]) -> None:
        self._on_disk = rewrites

    def writable(self, picks: list[Pick]) -> list[Pick]:
        for path in self.rewrites(picks):
            with self._noting_failure(path):
                check_replaceable(path, self.document(path).content)
        return [pick for pick in picks if pick.path not in self.failures]

    def rewrites(self, picks: Iterable[Pick]) -> dict[str, Rewrite]:
        found = {}
        for path, fixes in _by_path(picks).items():
            with self._noting_failure(path):
                if path not in self.failures:
                    found[path] = self._rewrite(path, fixes)
        return found

    def _rewrite(self, path: str, fixes: set[Fix]) -> Rewrite:
        if path not in self._latest or self._latest[path].fixes != fixes:
            document, is_batch = self.document(path), fixes == self._batch_by_path[path]
            changes = (
                self.results[path].changes if is_batch else engine.apply(document.code, fixes, path)
            )
            self._latest[path] = Rewrite(fixes, changes, document.rewritten(changes))
        return self._latest[path]

    @contextmanager
    def _noting_failure(self, path: str) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            self.failures[path] = str(error)
            complain(f"{self.results[path].task.shown}: {error}")


def _by_path(picks: Iterable[Pick]) -> dict[str, set[Fix]]:
    grouped: dict[str, set[Fix]] = defaultdict(set)
    for path, fix in picks:
        grouped[path].add(fix)
    return grouped
