"""Which project a file belongs to, and which files that project has.

A *checkout* is a folder with `.git` or `.hg`. A *root* is the top of a project: a checkout with its
submodules, or outside version control the outermost folder that looks like a project. A *shared*
folder, such as the home folder or `/tmp`, holds unrelated things, so it counts only with its own
files and what they import. Answers are kept until `forget` is called.
"""

from __future__ import annotations

import os
import re
import stat
from functools import cache
from itertools import takewhile

from torchmend_codemods.documents import read_document
from torchmend_codemods.errors import SourceError
from torchmend_codemods.listing import (
    NOT_SOURCE,
    Listing,
    ancestors,
    ask_git,
    git_ls_files,
    is_repository,
    is_source,
    is_within,
    walk,
)

_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg")
_SUBMODULE = re.compile(rb'^\s*path\s*=\s*"?(.*?)"?\s*$', re.MULTILINE)


def find_root(folder: str) -> str:
    """The top of the project that really holds `folder`, however that was reached."""
    folder = os.path.realpath(folder)
    return _marked_root(folder) or _unmarked_root(folder)


def project_files(root: str) -> list[str]:
    """The sorted real paths of the scripts and notebooks that count as evidence."""
    return sorted(_evidence(os.path.realpath(root)))


def evidence_root(path: str, *started_in: str) -> str:
    """What to give `project_files` for the file at the real `path`: as a rule, its root.

    Where nothing marks a root, it is widened to the folders `started_in`. For a file in an ignored
    folder it is that folder, whose files then count together with those of the project around it.
    """
    folder = os.path.dirname(path)
    root = _marked_root(folder)
    if root is None:
        wider = (each for each in started_in if is_within(folder, each) and not _is_shared(each))
        root = min((_unmarked_root(folder), *wider), key=len)
    if path in _evidence(root):
        return root
    inner = reversed(list(takewhile(lambda each: each != root, ancestors(folder))))
    usable = (each for each in inner if os.path.basename(each) not in NOT_SOURCE)
    return next((each for each in usable if path in _evidence(each)), root)


def search(folder: str) -> Listing:
    """What lies below the real `folder`, in nested repositories too. It may itself be ignored."""
    whole = _listing(find_checkout(folder) or folder)
    found = Listing(
        [path for path in whole.files if is_within(path, folder)],
        [path for path in whole.repositories if is_within(path, folder)],
        {path: cause for path, cause in whole.unreadable.items() if is_within(path, folder)},
    )
    own = found if any(found) else _listing(folder)
    files, unreadable = list(own.files), dict(own.unreadable)
    for nested in map(search, own.repositories):
        files += nested.files
        unreadable |= nested.unreadable
    return Listing(files, [], unreadable)


@cache
def find_checkout(folder: str) -> str | None:
    """The nearest checkout that holds the real `folder`."""
    top = next(filter(is_repository, ancestors(folder)), None)
    if top is None or not _is_shared(top):
        return top
    # A repository of dotfiles does not own the projects that happen to lie below it.
    branch = os.path.relpath(folder, top).split(os.sep)[0]
    tracked, _ = git_ls_files(top, "--", branch) or ([], "")
    return top if any(map(is_source, tracked)) else None


def forget() -> None:
    """Look at the disk again, in a process that outlives changes to it."""
    for each in (find_checkout, _marked_root, _unmarked_root, _imported, _listing, _evidence):
        each.cache_clear()


@cache
def _marked_root(folder: str) -> str | None:
    if top := find_checkout(folder):
        outer = find_checkout(above) if (above := os.path.dirname(top)) != top else None
        return _marked_root(outer) if outer and top in _submodules(outer) else top
    marked = (
        each
        for each in reversed(_private_ancestors(folder))
        if any(os.path.isfile(os.path.join(each, name)) for name in _MARKERS)
    )
    return next(marked, None)


@cache
def _unmarked_root(folder: str) -> str:
    """The outermost folder from which the code is imported."""
    root = folder
    for inner in _private_ancestors(folder):
        outer, name = os.path.split(inner)
        is_part = inner == root and (name == "src" or _is_package(inner)) and not _is_shared(outer)
        if is_part or name in _imported(outer):
            root = outer
    return root


@cache
def _imported(folder: str) -> set[str]:
    """The top-level names that the files directly in the folder import."""
    names = set()
    for path in filter(is_source, _entries(folder)):
        try:
            code = read_document(path).code
        except SourceError:
            continue
        names.update(re.findall(r"^[ \t]*(?:from|import) +\.?(\w+)", code, re.MULTILINE))
    return names


@cache
def _listing(folder: str) -> Listing:
    listed = ask_git(folder) if find_checkout(folder) == folder else None
    return listed or walk(folder, find_root(folder))


@cache
def _evidence(root: str) -> frozenset[str]:
    if _is_shared(root) and find_checkout(root) != root:
        entries = _entries(root)
        imported = (each for each in entries if os.path.basename(each) in _imported(root))
        files = [*filter(is_source, entries)]
        files += [path for each in imported for path in _listing(each).files]
        return frozenset(filter(os.path.isfile, map(os.path.realpath, files)))
    paths = _real_files(root)
    return paths if (outer := find_root(root)) == root else paths | _evidence(outer)


def _real_files(folder: str) -> frozenset[str]:
    listing = _listing(folder)
    links = set(filter(os.path.islink, listing.files))
    targets = filter(os.path.isfile, map(os.path.realpath, links))
    parts = map(_real_files, _submodules(folder).intersection(listing.repositories))
    return frozenset(listing.files).difference(links).union(targets, *parts)


def _submodules(top: str) -> set[str]:
    path = os.path.join(top, ".gitmodules")
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return set()
    with open(path, "rb") as file:
        names = _SUBMODULE.findall(file.read())
    return {os.path.normpath(os.path.join(top, os.fsdecode(name))) for name in names}


def _private_ancestors(folder: str) -> list[str]:
    return list(takewhile(lambda each: not _is_shared(each), ancestors(folder)))


def _is_shared(folder: str) -> bool:
    if folder in (os.path.realpath(os.path.expanduser("~")), os.path.dirname(folder)):
        return True
    return os.path.isdir(folder) and bool(os.stat(folder).st_mode & stat.S_ISVTX)


def _is_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))


def _entries(folder: str) -> list[str]:
    names = os.listdir(folder) if os.access(folder + os.sep, os.R_OK) else []
    return [os.path.join(folder, name) for name in names]
