"""`[tool.torchmend]` in pyproject.toml, combined with the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from torchmend.options import Options
from torchmend_codemods.errors import TorchmendError, unknown_choice
from torchmend_codemods.rules import check_rule_names
from torchmend_codemods.settings import Settings

_KEYS = ("select", "ignore", "exclude", "tensors", "not-tensors")


class Config(NamedTuple):
    settings: Settings
    folder: str = ""  # What the patterns of `exclude` are relative to.
    exclude: tuple[str, ...] = ()


class Configs:
    """Each file gets the nearest pyproject.toml that has the table."""

    def __init__(self, options: Options) -> None:
        self._select, self._ignore = _rules(options.select), _rules(options.ignore)
        self._by_folder: dict[str, Config] = {}

    def of(self, folder: str) -> Config:
        if folder not in self._by_folder:
            above, table = os.path.dirname(folder), _read(os.path.join(folder, "pyproject.toml"))
            is_top = table is not None or above == folder
            self._by_folder[folder] = (
                self._combine(folder, table or {}) if is_top else self.of(above)
            )
        return self._by_folder[folder]

    def _combine(self, folder: str, table: dict[str, list[str]]) -> Config:
        select, ignore, exclude, tensors, others = (table.get(key, []) for key in _KEYS)
        settings = Settings(
            self._select or frozenset(select),
            self._ignore | (frozenset(ignore) - self._select),
            frozenset(tensors),
            frozenset(others),
        )
        return Config(settings, folder, tuple(exclude))


def _rules(given: Iterable[str]) -> frozenset[str]:
    names = frozenset(name for text in given for name in text.replace(",", " ").split())
    check_rule_names(names)
    return names


def _read(path: str) -> dict[str, list[str]] | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            content = file.read()
        return (
            _table(content.decode("utf-8-sig"))
            if b"torchmend" in content.replace(b"\0", b"")
            else None
        )
    except (OSError, ValueError, TorchmendError) as error:
        raise TorchmendError(f"{os.path.relpath(path)}: {error}") from None


def _table(text: str) -> dict[str, list[str]] | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    table = tomllib.loads(text).get("tool", {}).get("torchmend")
    if table is None:
        return None
    if not isinstance(table, dict):
        raise TorchmendError("tool.torchmend must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise unknown_choice("key", key, _KEYS)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise TorchmendError(f"'{key}' must be a list of strings")
    return table | {key: sorted(_rules(table.get(key, ()))) for key in ("select", "ignore")}
