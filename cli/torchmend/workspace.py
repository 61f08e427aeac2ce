"""The files on disk, brought in line with a changing selection of fixes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torchmend.options import Options
from torchmend.processing import Outcome, Result, chosen_fixes
from torchmend.terminal import complain
from torchmend.writing import replace_content
from torchmend_codemods import Finding, SourceError, engine
from torchmend_codemods.documents import Document
from torchmend_codemods.edits import Change
from torchmend_codemods.findings import Fix


class Pick(NamedTuple):
    path: str
    fix: Fix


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
        self._applied: dict[str, set[Fix]] = defaultdict(set)
        self._changes: dict[str, Sequence[Change]] = {}
        self._on_disk = {path: self.document(path).content for path in self.results}

    def document(self, path: str) -> Document:
        document = self.results[path].document
        assert document
        return document

    def is_fixed(self, result: Result, finding: Finding) -> bool:
        return not self._applied[result.task.path].isdisjoint(finding.fixes)

    def written(self) -> list[Result]:
        """The results as they went to disk: with those changes, and the findings behind them."""
        return [
            result._replace(
                changes=tuple(self._changes[path]),
                findings=tuple(f for f in result.findings if self.is_fixed(result, f)),
            )
            for path, result in self.results.items()
            if path in self._changes
        ]

    def write(
        self, picks: Iterable[Pick], announce: Callable[[str, bytes, bytes], None] | None = None
    ) -> None:
        """Make the files hold exactly these fixes. `announce` hears of each write before it."""
        wanted = _by_path(picks)
        for path, result in self.results.items():
            if wanted[path] == self._applied[path] or path in self.failures:
                continue
            document = self.document(path)
            try:
                is_batch = wanted[path] == self._batch_by_path[path]
                changes = result.changes if is_batch else engine.apply(document.code, wanted[path])
                content = document.rewritten(changes)
                if announce:
                    announce(path, document.content, content)
                replace_content(path, self._on_disk[path], content)
            except SourceError as error:
                self.failures[path] = str(error)
                complain(f"{result.task.shown}: {error}")
            else:
                self._on_disk[path], self._applied[path] = content, wanted[path]
                self._changes[path] = changes


def _by_path(picks: Iterable[Pick]) -> dict[str, set[Fix]]:
    grouped: dict[str, set[Fix]] = defaultdict(set)
    for path, fix in picks:
        grouped[path].add(fix)
    return grouped
