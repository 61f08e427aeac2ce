"""Patterns in `.gitignore` syntax, for `exclude` and for folders that git cannot be asked about."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchmend_codemods.errors import TorchmendError


class Pattern(NamedTuple):
    prefix: str  # The folder that it is relative to, with a separator at the end.
    regex: re.Pattern[str]
    ignores: bool
    needs_folder: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        if not path.startswith(self.prefix) or (self.needs_folder and not is_folder):
            return False
        match = self.regex.search(path[len(self.prefix) :].replace(os.sep, "/"))
        # pathspec's group marks a match of a folder above the path, which git does not count.
        return match is not None and not match.groupdict().get("ps_d")


def is_ignored(patterns: Sequence[Pattern], path: str, is_folder: bool) -> bool:
    """The last pattern that matches decides. The caller asks about the folders above."""
    return next((p.ignores for p in reversed(patterns) if p.matches(path, is_folder)), False)


def compile_patterns(folder: str, lines: Iterable[str]) -> list[Pattern]:
    patterns = []
    for line in lines:
        from pathspec import GitIgnoreSpec

        needs_folder = line.rstrip().endswith("/")
        try:
            spec = GitIgnoreSpec.from_lines([line.rstrip()[:-1] if needs_folder else line])
        except (ValueError, re.error) as error:
            raise TorchmendError(f"cannot exclude '{line}': {error}") from None
        patterns += [
            Pattern(os.path.join(folder, ""), regex, bool(each.include), needs_folder)
            for each in spec.patterns
            if (regex := getattr(each, "regex", None))
        ]
    return patterns


def read_gitignore(folder: str) -> list[Pattern]:
    path, patterns = os.path.join(folder, ".gitignore"), []
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            for line in file:
                # Git skips a pattern that it cannot read, and honours the others.
                with contextlib.suppress(TorchmendError):
                    patterns += compile_patterns(folder, [line.rstrip("\n")])
    return patterns
