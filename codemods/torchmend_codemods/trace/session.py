"""One recording: the folder that switches a recorder on, and what comes back in it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchmend_codemods.documents import Document, read_document
from torchmend_codemods.errors import SourceError
from torchmend_codemods.repository import search
from torchmend_codemods.trace.evidence import Entry, Evidence, Recorded, digest, sites_in
from torchmend_codemods.trace.fingerprints import MAY_HAVE_SITES, Site
from torchmend_codemods.trace.verdicts import Observation

_RECORDER = Path(__file__).with_name("recorder")


class RecorderFolder:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        hidden = shutil.ignore_patterns("__pycache__", "sitecustomize.py")
        shutil.copytree(_RECORDER, self._folder / "_torchmend_recorder", ignore=hidden)
        shutil.copy(_RECORDER / "sitecustomize.py", self._folder)

    def environment(self) -> dict[str, str]:
        """The environment in which every Python process records."""
        search = filter(None, (str(self._folder), os.environ.get("PYTHONPATH")))
        return {**os.environ, "PYTHONPATH": os.pathsep.join(search)}

    def _publish(self, name: str, content: object) -> None:
        draft = self._folder / "draft.json"
        draft.write_text(json.dumps(content))
        draft.rename(self._folder / name)

    def _notes(self) -> Iterator[Any]:
        path = self._folder / "notes"
        return map(json.loads, path.read_bytes().split(b"\n")[:-1] if path.exists() else ())


class _Source(NamedTuple):
    name: str  # From its project's root.
    document: Document
    first: int  # The number of its first site.


class Session(RecorderFolder):
    """Records the `.data` sites."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._sites: list[tuple[Recorded, int, list[Site]]] = []

    def plan(self, roots: Iterable[str]) -> None:
        """Tell the recorder which files matter. It waits for that, and not for their parsing."""
        sources: dict[str, _Source] = {}
        size = 0
        try:
            for path, name, document in _scripts(roots):
                sources[path] = _Source(name, document, size)
                size += document.code.count("data")  # Room for every site.
        finally:
            files = {
                path: (hashlib.sha256(source.document.content).hexdigest(), source.first)
                for path, source in sources.items()
            }
            self._publish("plan.json", {"size": size, "files": files})
        for name, document, first in sources.values():
            recorded = Recorded(name, digest(document.code))
            self._sites.append((recorded, first, sites_in(document.code)))

    def collect(self, evidence: Evidence) -> tuple[int, int]:
        """Add what all processes recorded. Returns how many sites ran, and how many there are."""
        calls: Counter[int] = Counter()
        for path in self._folder.glob("*.calls"):
            calls.update({at: n for at, n in enumerate(array("Q", path.read_bytes())) if n})
        signs = defaultdict(set)
        for number, sign in self._notes():
            signs[number].add(sign)
        for source, first, sites in self._sites:
            entries = {
                site.position: Entry(Observation(calls[at], frozenset(signs[at])), site.identity)
                for at, site in enumerate(sites, first)
            }
            if entries:
                evidence.add(source, entries)
        return len(calls), sum(len(sites) for _, _, sites in self._sites)


def _scripts(roots: Iterable[str]) -> Iterator[tuple[str, str, Document]]:
    for root in roots:
        for path in (each for each in search(root).files if each.endswith(".py")):
            try:
                document = read_document(path)
            except SourceError:
                continue  # `check` names such a file; here it only has nothing to record.
            if MAY_HAVE_SITES.search(document.code):
                yield os.path.realpath(path), Path(path).relative_to(root).as_posix(), document


class LineSession(RecorderFolder):
    """Records which lines of some files run."""

    def __init__(self, folder: str, paths: Iterable[str]) -> None:
        super().__init__(folder)
        self._publish("lines.json", [os.path.realpath(path) for path in paths])

    def collect(self) -> LinesRun:
        lines = defaultdict(set)
        for path, content_digest, line in self._notes():
            lines[path, content_digest].add(line)
        return LinesRun(dict(lines))


class LinesRun(NamedTuple):
    by_version: dict[tuple[str, str], set[int]]

    @property
    def is_complete(self) -> bool:
        """False if another tool took over the trace function."""
        return ("", "") not in self.by_version

    def of(self, path: str, content: bytes) -> set[int]:
        version = os.path.realpath(path), hashlib.sha256(content).hexdigest()
        return self.by_version.get(version, set())
