"""The scripts and notebooks below one folder: as git lists them, or by a walk where it cannot."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from torchmend_codemods.ignores import Pattern, is_ignored, read_gitignore

NOT_SOURCE = frozenset(
    """.git .hg .svn .bzr .tox .nox .venv .eggs .ipynb_checkpoints .mypy_cache .ruff_cache
    __pycache__ __pypackages__ node_modules site-packages""".split()  # noqa: SIM905
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_STAGED = re.compile(r"(\d{6}) [0-9a-f]+ \d\t")
_GITLINK = "160000"
_UNREADABLE = re.compile(r"could not open directory '(.*)/': (.*)")


class Listing(NamedTuple):
    """Absolute paths. A file may be a symbolic link."""

    files: list[str]
    repositories: list[str]  # Submodules and other clones, whose files are not listed.
    unreadable: dict[str, str]  # Folders, with the cause.


def is_source(name: str) -> bool:
    return name.lower().endswith((".py", ".ipynb"))


def is_repository(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in (".git", ".hg"))


def ancestors(folder: str) -> Iterator[str]:
    """The folder, and then each one above it."""
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def git_ls_files(top: str, *arguments: str) -> tuple[list[str], str] | None:
    """The entries and the warnings, or None if git is missing or refuses the repository."""
    if not os.path.exists(os.path.join(top, ".git")):
        return None
    import subprocess

    # A hook's variables describe the repository that it runs in, which may be another one.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
    }
    environment |= {"GIT_CEILING_DIRECTORIES": os.path.dirname(top), "LC_ALL": "C"}
    # Listing can run a configured command in two ways: a file monitor, and a partial clone's fetch.
    environment |= {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
    git = ["git", "-C", top, "--work-tree=.", "--literal-pathspecs", "-c", "core.fsmonitor="]
    try:
        done = subprocess.run(
            [*git, "ls-files", "-z", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(done.stdout).split("\0")[:-1], os.fsdecode(done.stderr)


def ask_git(top: str) -> Listing | None:
    """What is tracked, or untracked and not ignored, outside environments."""
    skipped = (f"--exclude={name}/" for name in NOT_SOURCE)
    answer = git_ls_files(top, "--stage", "--others", "--exclude-standard", *skipped)
    if answer is None:
        return None
    prefix = os.path.join(top, "")

    @cache
    def is_searched(folder: str) -> bool:
        return not folder or (
            is_searched(folder.rpartition("/")[0]) and _is_searched(prefix + folder)
        )

    files, repositories = set(), set()
    for entry in answer[0]:
        staged = _STAGED.match(entry)
        name = entry[staged.end() :] if staged else entry
        if name.endswith("/") or (staged and staged[1] == _GITLINK):
            if is_searched(name.rstrip("/")) and is_repository(prefix + name):
                repositories.add(os.path.normpath(prefix + name))
        elif is_source(name) and is_searched(name.rpartition("/")[0]):
            # Git also lists what was deleted, or lies outside a sparse checkout.
            if os.path.lexists(path := prefix + name.replace("/", os.sep)):
                files.add(path)
    unreadable = {prefix + name: cause for name, cause in _UNREADABLE.findall(answer[1])}
    return Listing(sorted(files), sorted(repositories), unreadable)


def walk(top: str, root: str) -> Listing:
    """Honour the `.gitignore` files from `root` down, except those that ignore `top` itself."""
    between = [folder for folder in ancestors(top) if is_within(folder, root)]
    inherited: list[Pattern] = []
    for patterns in map(read_gitignore, reversed(between[1:])):
        if not any(is_ignored(patterns, folder, True) for folder in between):
            inherited += patterns
    listing, pending = Listing([], [], {}), [(top, inherited)]
    while pending:
        folder, patterns = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            listing.unreadable[folder] = str(error.strerror)
            continue
        patterns = patterns + read_gitignore(folder)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                if is_source(entry.name) and not is_ignored(patterns, entry.path, False):
                    listing.files.append(entry.path)
            elif _is_searched(entry.path) and not is_ignored(patterns, entry.path, True):
                if is_repository(entry.path):
                    listing.repositories.append(entry.path)
                else:
                    pending.append((entry.path, patterns))
    return listing


def _is_searched(folder: str) -> bool:
    return not (
        os.path.basename(folder) in NOT_SOURCE
        or os.path.islink(folder)
        or any(os.access(folder + os.sep + name, os.F_OK) for name in _ENVIRONMENT_MARKERS)
    )
