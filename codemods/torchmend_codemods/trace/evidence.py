"""Trace files: what runs showed, and which of today's sites that still speaks about."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torchmend_codemods.errors import SourceError, TorchmendError
from torchmend_codemods.source import LINE_END
from torchmend_codemods.trace import fingerprints
from torchmend_codemods.trace.fingerprints import Identity, Site
from torchmend_codemods.trace.history import earlier_versions
from torchmend_codemods.trace.verdicts import Observation, Observations, Position

FORMAT, VERSION = "torchmend-trace", 2
T = TypeVar("T")


class Recorded(NamedTuple):
    """One version of one source."""

    path: str  # From the project's root, with forward slashes.
    digest: str


class Entry(NamedTuple):
    seen: Observation
    identity: Identity | None  # Format 1 has only positions.


Entries = dict[Position, Entry]
_Known = list[tuple[Identity, Observation]]


def digest(code: str) -> str:
    """Line ends do not count, so a trace serves a checkout on another system."""
    return hashlib.sha256(LINE_END.sub("\n", code).encode(errors="replace")).hexdigest()


class Evidence:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[Recorded, Entries]] = {}
        self._last: tuple[tuple[str, str], tuple[Observations, bool]] | None = None

    def add(self, source: Recorded, entries: Entries) -> None:
        versions = self._by_name.setdefault(source.path.rpartition("/")[2], {})
        known = versions.setdefault(source, {})
        for position, new in entries.items():
            old = known.get(position, Entry(Observation(), None))
            known[position] = Entry(old.seen.plus(new.seen), new.identity or old.identity)
        self._last = None

    def observations(self, path: str, code: str) -> Observations:
        """What was seen at the sites of `code`, today's text of the file at the absolute `path`.

        A site that never ran has no calls. One that is new or has changed is left out.
        """
        return self._match(path, code)[0]

    def is_stale(self, path: str, code: str) -> bool:
        """Whether a site that ran has changed, and so lost its evidence. A fixed one is gone."""
        return self._match(path, code)[1]

    def _match(self, path: str, code: str) -> tuple[Observations, bool]:
        if self._last is None or self._last[0] != (path, code):
            self._last = (path, code), _match_versions(path, code, self._versions(path))
        return self._last[1]

    def _versions(self, path: str) -> list[tuple[Recorded, Entries]]:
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
                    f"{line}:{column}": {
                        "calls": seen.calls,
                        "signs": sorted(seen.signs),
                        **(identity._asdict() if identity else {}),
                    }
                    for (line, column), (seen, identity) in entries.items()
                },
            }
            for _, versions in sorted(self._by_name.items())
            for source, entries in versions.items()
        ]
        return json.dumps({"format": FORMAT, "version": VERSION, "sources": sources}, indent=1)


@lru_cache(maxsize=2)
def sites_in(code: str) -> list[Site]:
    try:
        return fingerprints.sites(code)
    except SourceError:
        return []  # `check` names such a file.


def _match_versions(
    path: str, code: str, versions: list[tuple[Recorded, Entries]]
) -> tuple[Observations, bool]:
    current = sites_in(code) if versions else []
    found: dict[Position, Observation] = {}
    lost: set[str] = set()  # Functions in which a site that ran is no longer there.
    for source, entries in versions if current else ():
        known = _identified(path, code, source, entries)
        if known is None:
            lost.update(site.identity.function for site in current if entries)
            continue
        present = {site.identity[:2] for site in current}
        lost.update(each.function for each, seen in known if any(seen) and each[:2] not in present)
        for site, seen in _paired(current, known):
            blank = Observation(is_assignment=site.is_assignment)
            found[site.position] = found.get(site.position, blank).plus(seen)
    changed = (site.identity.function for site in current if site.position not in found)
    return found, not lost.isdisjoint(changed)


def _identified(path: str, code: str, source: Recorded, entries: Entries) -> _Known | None:
    """All the sites of a traced version. For format 1 that takes the version's text."""
    known = [(each.identity, each.seen) for _, each in sorted(entries.items()) if each.identity]
    if known:
        return known
    texts = [code] if digest(code) == source.digest or not entries else earlier_versions(path)
    text = next((text for text in texts if digest(text) == source.digest), None)
    if text is None:
        return None
    blank = Entry(Observation(), None)
    return [(site.identity, entries.get(site.position, blank).seen) for site in sites_in(text)]


def _paired(current: list[Site], known: _Known) -> Iterator[tuple[Site, Observation]]:
    """Equal statements of one function pair up in order, or else branch by branch."""
    earlier = _grouped(known, lambda each: each[0][:2])
    for key, sites in _grouped(current, lambda site: site.identity[:2]).items():
        if len(sites) == len(earlier[key]):
            yield from zip(sites, (seen for _, seen in earlier[key]), strict=True)
            continue
        in_branch = _grouped(earlier[key], lambda each: each[0].branch)
        for branch, own in _grouped(sites, lambda site: site.identity.branch).items():
            candidates = [seen for _, seen in in_branch[branch]]
            if len(own) == len(candidates):
                yield from zip(own, candidates, strict=True)
            elif len(own) < len(candidates):
                # Each may be any of them, so it gets every sign and the fewest calls.
                signs = frozenset[str]().union(*(seen.signs for seen in candidates))
                worst = Observation(min(seen.calls for seen in candidates), signs)
                yield from ((site, worst) for site in own)


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> defaultdict[object, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def load(paths: Iterable[str]) -> Evidence:
    """Read and merge trace files."""
    evidence = Evidence()
    for path in paths:
        try:
            _read(json.loads(Path(path).read_bytes()), evidence, path)
        except OSError as error:
            raise TorchmendError(f"{path}: cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            cause = "not a trace file, or a damaged one; `torchmend trace -o FILE` writes them"
            raise TorchmendError(f"{path}: {cause}") from None
    return evidence


def _read(content: dict[str, Any], evidence: Evidence, path: str) -> None:
    if content["format"] != FORMAT:
        raise ValueError
    if (version := content["version"]) not in (1, VERSION):
        raise TorchmendError(f"{path}: trace format version {version} needs a newer torchmend")
    for source in _checked(list, content["sources"]):
        entries = {}
        for key, site in source["sites"].items():
            line, column = map(int, key.split(":"))
            signs = {_checked(str, sign) for sign in _checked(list, site["signs"])}
            identity = None
            if version == 1:
                signs |= _implied_in_format_1(signs)
            elif "fingerprint" in site:
                identity = Identity(*(_checked(str, site[name]) for name in Identity._fields))
            entries[line, column] = Entry(
                Observation(int(site["calls"]), frozenset(signs)), identity
            )
        evidence.add(Recorded(source["path"], _checked(str, source["sha256"])), entries)


def _implied_in_format_1(signs: set[str]) -> set[str]:
    # It noted any backward pass, related or not, and compared no dtypes of unusual tensors.
    implied = {
        "graph-unsettled": True,
        "uninspected": not signs.isdisjoint(("sparse", "inference")),
        "view-with-grad": {"target-is-view", "requires-grad"} <= signs,
    }
    return {sign for sign, holds in implied.items() if holds}


def _checked(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value
