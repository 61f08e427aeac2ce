"""Trace files: what runs showed, tied to the source that they ran."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torchmend_codemods.errors import TorchmendError
from torchmend_codemods.source import LINE_END
from torchmend_codemods.trace.signs import Observation, Observations, Sign

FORMAT, VERSION = "torchmend-trace", 1


class Recorded(NamedTuple):
    """One version of one source."""

    path: str  # From the project's root, with forward slashes.
    digest: str


def digest(code: str) -> str:
    """Line ends do not count, so a trace serves a checkout on another system."""
    return hashlib.sha256(LINE_END.sub("\n", code).encode(errors="replace")).hexdigest()


class Evidence:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[Recorded, Observations]] = {}

    def add(self, source: Recorded, observations: Observations) -> None:
        versions = self._by_name.setdefault(source.path.rpartition("/")[2], {})
        known = versions.setdefault(source, {})
        for key, new in observations.items():
            old = known.get(key, Observation())
            known[key] = Observation(old.calls + new.calls, old.signs | new.signs)

    def observations(self, path: str, code: str) -> Observations | None:
        """What ran in this very source; None where the trace has no such version."""
        versions = self._versions(path)
        current = digest(code) if versions else ""
        return next((seen for source, seen in versions if source.digest == current), None)

    def is_stale(self, path: str, code: str) -> bool:
        ran = any(seen for _, seen in self._versions(path))
        return ran and self.observations(path, code) is None

    def _versions(self, path: str) -> list[tuple[Recorded, Observations]]:
        file = Path(path)
        named = self._by_name.get(file.name, {}).items()
        found = [each for each in named if file.as_posix().endswith("/" + each[0].path)]
        longest = max((len(source.path) for source, _ in found), default=0)
        return [each for each in found if len(each[0].path) == longest]

    def to_json(self) -> str:
        sources = [
            {
                "path": source.path,
                "sha256": source.digest,
                "sites": {
                    key: {"calls": seen.calls, "signs": sorted(sign.value for sign in seen.signs)}
                    for key, seen in observations.items()
                },
            }
            for _, versions in sorted(self._by_name.items())
            for source, observations in versions.items()
        ]
        return json.dumps({"format": FORMAT, "version": VERSION, "sources": sources}, indent=1)


def load(paths: Iterable[str]) -> Evidence:
    """Read and merge trace files."""
    evidence = Evidence()
    for path in paths:
        try:
            _read(json.loads(Path(path).read_bytes()), evidence, path)
        except OSError as error:
            raise TorchmendError(f"{path}: cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            cause = "not a trace file, or a damaged one; `torchmend trace -o FILE` writes them"
            raise TorchmendError(f"{path}: {cause}") from None
    return evidence


def _read(content: dict[str, object], evidence: Evidence, path: str) -> None:
    if content["format"] != FORMAT:
        raise ValueError
    if content["version"] != VERSION:
        cause = f"trace format version {content['version']} needs a newer torchmend"
        raise TorchmendError(f"{path}: {cause}")
    if not isinstance(sources := content["sources"], list):
        raise TypeError
    for source in sources:
        observations = {
            key: Observation(int(seen["calls"]), frozenset(map(Sign, seen["signs"])))
            for key, seen in source["sites"].items()
        }
        evidence.add(Recorded(source["path"], source["sha256"]), observations)
