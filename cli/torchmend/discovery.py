"""From the paths on the command line to the files to process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torchmend.config import Configs
from torchmend.options import Options
from torchmend_codemods.analysis.code.project import find_root
from torchmend_codemods.documents import source_files
from torchmend_codemods.errors import TorchmendError
from torchmend_codemods.settings import Settings

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


# Up to this many files, naming every broken one is worth more than the time that it takes.
_FEW = 50


class Task(NamedTuple):
    path: str  # Absolute.
    shown: str  # As reports name it.
    root: str | None
    settings: Settings
    is_parsed_anyway: bool = False  # Even if no rule has anything to look at.
    content: bytes | None = None  # For standard input.
    error: str = ""


class _Patterns(NamedTuple):
    folder: str
    spec: GitIgnoreSpec

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether the patterns exclude the path, if any of them matches it."""
        relative = path.removeprefix(os.path.join(self.folder, ""))
        return self.spec.check_file(relative + "/" * is_folder).include


def shown_path(path: str) -> str:
    inside = path.removeprefix(os.path.join(os.getcwd(), ""))
    return (inside if inside != path else os.path.relpath(path)).replace(os.sep, "/")


def discover(options: Options) -> list[Task]:
    configs, tasks = Configs(options), {}
    for given in options.paths or (".",):
        if given == "-":
            tasks["-"] = _standard_input(options.stdin_filename, configs)
            continue
        path = os.path.abspath(given)
        is_folder = os.path.isdir(path)
        if is_folder:
            found = _Search(path, configs, options.exclude).tasks()
        else:
            folder = os.path.dirname(path)
            settings = configs.of(folder).settings
            found = [
                Task(path, shown_path(path), find_root(folder), settings, is_parsed_anyway=True)
            ]
        for task in found:
            # A link and its target are one file, and a patch must name the target.
            is_link = os.path.islink(task.path) and os.path.exists(task.path)
            real = os.path.realpath(task.path) if is_link or not is_folder else task.path
            if is_link:
                task = task._replace(path=real, shown=shown_path(real))
            if real not in tasks or task.is_parsed_anyway:
                tasks[real] = task
    found = sorted(tasks.values(), key=lambda task: task.shown)
    return [task._replace(is_parsed_anyway=True) for task in found] if len(found) <= _FEW else found


def _standard_input(name: str | None, configs: Configs) -> Task:
    path = os.path.abspath(name or "-")
    folder = os.path.dirname(path)
    root, shown = (find_root(folder), shown_path(path)) if name else (None, "-")
    return Task(path, shown, root, configs.of(folder).settings, True, sys.stdin.buffer.read())


class _Search:
    def __init__(self, top: str, configs: Configs, exclude: tuple[str, ...]) -> None:
        self._top, self._configs, self._root = top, configs, find_root(top)
        self._extra = _patterns(os.getcwd(), exclude)
        self._ignored: dict[str, list[_Patterns]] = {}
        self._excluded: dict[str, list[_Patterns]] = {}

    def tasks(self) -> list[Task]:
        errors: list[OSError] = []
        paths = list(source_files(self._top, self._is_wanted, errors.append))
        found = [self._task(path) for path in paths]
        for error in errors:
            found.append(
                self._task(error.filename)._replace(error=f"cannot be read: {error.strerror}")
            )
        return found

    def _task(self, path: str) -> Task:
        settings = self._configs.of(os.path.dirname(path)).settings
        return Task(path, shown_path(path), self._root, settings)

    def _is_wanted(self, path: str, is_folder: bool) -> bool:
        folder = os.path.dirname(path)
        config = self._configs.of(folder)
        if config.folder not in self._excluded:
            self._excluded[config.folder] = _patterns(config.folder, config.exclude) + self._extra
        if any(patterns.verdict(path, is_folder) for patterns in self._excluded[config.folder]):
            return False
        verdicts = (patterns.verdict(path, is_folder) for patterns in self._gitignores(folder))
        return not next((verdict for verdict in verdicts if verdict is not None), False)

    def _gitignores(self, folder: str) -> list[_Patterns]:
        """The ignore files that govern the folder's entries, nearest first."""
        if folder not in self._ignored:
            above = os.path.dirname(folder)
            is_repository = os.path.exists(os.path.join(folder, ".git"))
            goes_on = not is_repository and above != folder
            goes_on = goes_on and (len(folder) > len(self._root) or _in_repository(above))
            inherited = self._gitignores(above) if goes_on else []
            if folder == self._top:
                # A folder that is named on the command line is wanted, ignored or not.
                inherited = [each for each in inherited if not each.verdict(folder, True)]
            own = _read_ignores(folder, ".gitignore")
            local = _read_ignores(folder, ".git/info/exclude") if is_repository else []
            self._ignored[folder] = own + local + inherited
        return self._ignored[folder]


def _in_repository(folder: str) -> bool:
    above = os.path.dirname(folder)
    return os.path.exists(os.path.join(folder, ".git")) or (
        above != folder and _in_repository(above)
    )


def _read_ignores(folder: str, name: str) -> list[_Patterns]:
    try:
        with open(
            os.path.join(folder, name), encoding="utf-8-sig", errors="surrogateescape"
        ) as file:
            lines = [line for line in file.read().split("\n") if line and not line.startswith("#")]
    except OSError:
        return []
    try:
        return _patterns(folder, lines)
    except TorchmendError:
        # Git skips a pattern that it cannot read, and honours the others.
        return _patterns(folder, filter(_is_valid, lines))


def _is_valid(pattern: str) -> bool:
    try:
        return bool(_patterns("", [pattern]))
    except TorchmendError:
        return False


def _patterns(folder: str, lines: Iterable[str]) -> list[_Patterns]:
    patterns = [line.removeprefix("./") for line in lines]
    if not patterns:
        return []
    from pathspec import GitIgnoreSpec

    try:
        return [_Patterns(folder, GitIgnoreSpec.from_lines(patterns))]
    except ValueError as error:
        raise TorchmendError(f"cannot exclude: {error}") from None
