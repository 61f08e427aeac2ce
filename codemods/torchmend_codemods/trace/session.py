"""One recording: the folder that switches the recorder on, and what comes back in it."""

from __future__ import annotations

import ast
import json
import os
import shutil
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchmend_codemods.analysis import sites
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module
from torchmend_codemods.analysis.loops.placeholders import slot_writes
from torchmend_codemods.analysis.loops.search import fill_offsets
from torchmend_codemods.errors import SourceError
from torchmend_codemods.repository import search
from torchmend_codemods.trace.evidence import Evidence, Recorded, digest
from torchmend_codemods.trace.signs import Observation, Sign

_RECORDER = Path(__file__).with_name("recorder")


class _Point(NamedTuple):
    """A place to record at, as `recorder.plan` reads it."""

    key: str
    kind: str
    first_line: int  # Of the statement, for interpreters that do not know columns.
    last_line: int


class Session:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._sources: dict[str, tuple[Recorded, list[_Point]]] = {}
        hidden = shutil.ignore_patterns("__pycache__", "sitecustomize.py")
        shutil.copytree(_RECORDER, self._folder / "_torchmend_recorder", ignore=hidden)
        shutil.copy(_RECORDER / "sitecustomize.py", self._folder)

    def plan(self, roots: Iterable[str]) -> None:
        """Tell the recorder where the sites are. It waits for this, so the command can run."""
        try:
            for root in roots:
                self._sources.update(_plan(root))
        finally:
            files = {path: points for path, (_, points) in self._sources.items()}
            draft = self._folder / "draft.json"
            draft.write_text(json.dumps({"signs": [sign.value for sign in Sign], "files": files}))
            draft.rename(self._folder / "plan.json")

    def environment(self) -> dict[str, str]:
        """The environment in which every Python process records."""
        search = filter(None, (str(self._folder), os.environ.get("PYTHONPATH")))
        return {**os.environ, "PYTHONPATH": os.pathsep.join(search)}

    def collect(self, evidence: Evidence) -> tuple[int, int]:
        """Add what all processes recorded. Returns how many places ran, and how many there are."""
        total = sum(len(points) for _, points in self._sources.values())
        calls, signs = [0] * total, [0] * total
        for ledger in self._folder.glob("*.ledger"):
            numbers = array("Q", ledger.read_bytes())
            for at in range(min(total, len(numbers) // 2)):
                calls[at] += numbers[2 * at]
                signs[at] |= numbers[2 * at + 1]
        rows = iter(zip(calls, signs, strict=True))
        for source, points in self._sources.values():
            observations = {
                point.key: Observation(count, frozenset(_signs(bits)))
                for point, (count, bits) in zip(points, rows, strict=False)
                if count or bits
            }
            evidence.add(source, observations)
        return sum(map(bool, calls)), total


def _signs(bits: int) -> Iterator[Sign]:
    return (sign for bit, sign in enumerate(Sign) if bits >> bit & 1)


def _plan(root: str) -> Iterator[tuple[str, tuple[Recorded, list[_Point]]]]:
    for path in (each for each in search(root).files if each.endswith(".py")):
        project = Project(root)
        text = project.text(path)
        if not any(next(find(text), 0) for find in (sites.site_offsets, fill_offsets)):
            continue
        try:
            points = list(_points(project.open(path, text)))
        except SourceError:
            continue  # `check` names such a file; here it only has nothing to record.
        source = Recorded(Path(path).relative_to(root).as_posix(), digest(text))
        yield os.path.realpath(path), (source, points)


def _points(module: Module) -> Iterator[_Point]:
    for node in sites.data_attributes(module):
        form = sites.classify(node, lambda _: False).form
        kind = {sites.Form.ASSIGNMENT: "assign", sites.Form.WRITE: "write"}.get(form, "read")
        yield _point(node, kind)
    for scope in module.scopes_at(fill_offsets(module.source.text)):
        for write in slot_writes(scope):
            if not write.data and syntax.loops_around(write.target):
                yield _point(write.target, "slot")


def _point(node: ast.expr, kind: str) -> _Point:
    return _Point(sites.trace_key(node), kind, *syntax.statement_lines(node))
