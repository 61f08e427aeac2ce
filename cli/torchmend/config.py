"""`[tool.torchmend]` in pyproject.toml, combined with the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from torchmend.options import Options
from torchmend_codemods.errors import TorchmendError, unknown_choice
from torchmend_codemods.ignores import Pattern, compile_patterns
from torchmend_codemods.rules import check_rule_names
from torchmend_codemods.settings import Settings

_KEYS = ("select", "ignore", "exclude", "tensors", "not-tensors")


class Config(NamedTuple):
    settings: Settings
    path: str = ""
    exclude: tuple[Pattern, ...] = ()
    error: str = ""  # Why the file at `path` cannot be used.


class Configs:
    """Each file gets the nearest pyproject.toml that has the table."""

    def __init__(self, options: Options) -> None:
        self._select, self._ignore = _rules(options.select), _rules(options.ignore)
        self._by_folder: dict[str, Config] = {}

    def of(self, folder: str) -> Config:
        if folder not in self._by_folder:
            above, path = os.path.dirname(folder), os.path.join(folder, "pyproject.toml")
            try:
                table = _read(path)
                is_top = table is not None or above == folder
                config = self._combine(path, table or {}) if is_top else self.of(above)
            except TorchmendError as error:
                config = Config(Settings(), path, error=str(error))
            self._by_folder[folder] = config
        return self._by_folder[folder]

    def _combine(self, path: str, table: dict[str, list[str]]) -> Config:
        select, ignore, exclude, tensors, others = (table.get(key, []) for key in _KEYS)
        settings = Settings(
            self._select or frozenset(select),
            self._ignore | (frozenset(ignore) - self._select),
            frozenset(tensors),
            frozenset(others),
        )
        lines = (line.removeprefix("./") for line in exclude)
        return Config(settings, path, tuple(compile_patterns(os.path.dirname(path), lines)))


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
    except OSError as error:
        raise TorchmendError(f"cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise TorchmendError(f"wrong encoding: {error} (save it as UTF-8)") from None
    except (ValueError, RecursionError) as error:
        raise TorchmendError(f"invalid TOML: {error}") from None


def _table(text: str) -> dict[str, list[str]] | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    tools = tomllib.loads(text).get("tool", {})
    if not isinstance(tools, dict):
        raise TorchmendError("tool must be a table")
    table = tools.get("torchmend")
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
