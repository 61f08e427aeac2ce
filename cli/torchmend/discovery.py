"""From the paths on the command line to the files to process."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torchmend.config import Configs
from torchmend.options import Options
from torchmend.terminal import count
from torchmend_codemods.ignores import Pattern, compile_patterns, is_ignored
from torchmend_codemods.listing import is_within
from torchmend_codemods.repository import evidence_root, find_root, search
from torchmend_codemods.settings import Settings

# Up to this many files, naming every broken one is worth more than the time that it takes.
_FEW = 50


class Task(NamedTuple):
    path: str  # Absolute, with symbolic links resolved.
    shown: str  # As reports name it.
    root: str | None  # The folder whose `project_files` are its evidence.
    settings: Settings
    is_parsed_anyway: bool = False  # Even if no rule has anything to look at.
    content: bytes | None = None  # For standard input.
    error: str = ""


def shown_path(path: str, start: str | None = None) -> str:
    """The path from `start`, by default the working folder."""
    inside = path.removeprefix(os.path.join(start or os.getcwd(), ""))
    return (inside if inside != path else os.path.relpath(path, start)).replace(os.sep, "/")


def discover(options: Options) -> list[Task]:
    configs, tasks = Configs(options), []
    given = [os.path.realpath(path) for path in options.paths or (".",) if path != "-"]
    folders = list(dict.fromkeys(filter(os.path.isdir, given)))
    named = set(given).difference(folders)
    paths, started_in = set(named), (os.getcwd(), *folders)
    for folder in folders:
        listing, exclusion = search(folder), _Exclusion(folder, configs, options.exclude)
        wanted = (path for path in listing.files if not exclusion.covers(path, False))
        # A link and its target are one file, and a patch must name the target.
        paths.update(os.path.realpath(path) if os.path.islink(path) else path for path in wanted)
        tasks += [
            _failure(path, f"cannot be read: {cause}")
            for path, cause in listing.unreadable.items()
            if not exclusion.covers(path, True)
        ]
    stopped: Counter[tuple[str, str]] = Counter()
    for path in paths:
        config = configs.of(os.path.dirname(path))
        if config.error:
            stopped[config.path, config.error] += 1
        else:
            root, is_parsed = evidence_root(path, *started_in), path in named or len(paths) <= _FEW
            tasks.append(Task(path, shown_path(path), root, config.settings, is_parsed))
    tasks += [
        _failure(path, f"{error} ({count(number, 'file')} skipped)")
        for (path, error), number in stopped.items()
    ]
    if "-" in options.paths:
        tasks.append(_configured(standard_input(options.stdin_filename), configs))
    return sorted({task.path: task for task in tasks}.values(), key=lambda task: task.shown)


@cache
def standard_input(name: str | None) -> Task:
    path = os.path.realpath(name or "-")
    root, shown = (evidence_root(path, os.getcwd()), shown_path(path)) if name else (None, "-")
    return Task(path, shown, root, Settings(), True, sys.stdin.buffer.read())


def _configured(task: Task, configs: Configs) -> Task:
    config = configs.of(os.path.dirname(task.path))
    error = config.error and f"{shown_path(config.path)}: {config.error}"
    return task._replace(settings=config.settings, error=error)


def _failure(path: str, error: str) -> Task:
    return Task(path, shown_path(path), None, Settings(), error=error)


class _Exclusion:
    """What `exclude` and `--exclude` take out of the search of one folder."""

    def __init__(self, top: str, configs: Configs, exclude: tuple[str, ...]) -> None:
        self._configs, self._extra = configs, _command_line_patterns(top, exclude)
        self._top, self._config = top, configs.of(top)
        self._folders: dict[str, bool] = {}

    def covers(self, path: str, is_folder: bool) -> bool:
        folder = os.path.dirname(path)
        if folder == path:
            return False
        if folder not in self._folders:
            self._folders[folder] = self.covers(folder, True)
        config = self._configs.of(folder) if len(folder) > len(self._top) else self._config
        return self._folders[folder] or any(
            is_ignored(patterns, path, is_folder) for patterns in (config.exclude, self._extra)
        )


def _command_line_patterns(top: str, lines: tuple[str, ...]) -> list[Pattern]:
    """They start in the working folder if the search does, and otherwise at the project's root."""
    root, working = find_root(top), os.getcwd()
    base = working if is_within(top, working) and is_within(working, root) else root
    return compile_patterns(base, (each for line in lines for each in _readings(line, base)))


def _readings(line: str, base: str) -> Iterator[str]:
    """The pattern itself, and the pattern as a path that leads into `base`."""
    yield line.removeprefix("./")
    negation, path = ("!", line[1:]) if line.startswith("!") else ("", line)
    if "/" in path.rstrip("/") and is_within(real := os.path.realpath(path), base) and real != base:
        yield f"{negation}/{shown_path(real, base)}{'/' * path.endswith('/')}"
