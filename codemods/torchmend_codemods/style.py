"""The formatter and line limit that a project's configuration names. Nothing in it is run."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

DEFAULT_WIDTH = 88  # Of black and ruff.
_WIDEST = 320  # Ruff accepts no more.
_Table = dict[str, Any]
_INI_FILES = (".flake8", "setup.cfg", "tox.ini", ".pycodestyle", ".pylintrc", "pylintrc")
_LIMIT_KEYS = ("max-line-length", "column-limit")
_CHECKERS = ("flake8", "pycodestyle", "pep8")
_LIMIT_TABLES = (*_CHECKERS, "autopep8", "yapf", "style", "format", "pylint", "pylint.format")
_HOOK = re.compile(
    r"^[ -]*id: *['\"]?(black|ruff-format|flake8)\b((?:.|\n(?! *- *(?:id|repo):))*)", re.M
)
_HOOK_WIDTH = re.compile(r"(?:line-length|(?<![\w-])-l)[\s=,'\"-]*(\d+)")


class Formatter(NamedTuple):
    width: int
    is_black: bool = False  # Otherwise ruff.
    quotes: str = "preserve"  # Or "single" or "double".
    magic_trailing_comma: bool = True
    preview: bool = False
    target: str = ""  # The oldest Python, such as "py310".


class Style(NamedTuple):
    limit: int  # The longest line allowed; 0 if there is no limit.
    formatter: Formatter | None

    @property
    def narrowest(self) -> int:
        return min(self.limit, self.formatter.width) if self.formatter else self.limit


def style_of(path: str) -> Style:
    return _style_in(os.path.dirname(os.path.abspath(path)))


def width(line: str) -> int:
    """The columns that a line takes."""
    line = line.expandtabs(4)
    if line.isascii():
        return len(line)
    from unicodedata import east_asian_width

    return sum(1 + (east_asian_width(character) in "WF") for character in line)


def wrapped_comment(comment: str, indent: str, limit: int) -> list[str]:
    import textwrap

    text = comment.lstrip("#").strip()
    room = max(limit - width(indent) - 2 - (width(text) - len(text)), 20)
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines] or [indent + comment]


@lru_cache(maxsize=4096)
def _style_in(folder: str) -> Style:
    """The nearest limit and the nearest formatter, up to the top of the repository."""
    tools = _table(_toml(os.path.join(folder, "pyproject.toml")), "tool")
    text = _read(os.path.join(folder, ".pre-commit-config.yaml"))
    hooks = dict(_HOOK.findall(text))
    ruff = _ruff_table(folder, tools)
    formatter = _formatter(tools, ruff, hooks)
    limits = list(_limits(folder, tools, ruff, hooks))
    limit = min(min(limits, default=formatter.width if formatter else 0), _WIDEST)
    above = os.path.dirname(folder)
    if formatter or above == folder or os.path.exists(os.path.join(folder, ".git")):
        return Style(limit, formatter)
    outer_limit, formatter = _style_in(above)
    return Style(limit or outer_limit, formatter)


def _formatter(tools: _Table, ruff: _Table | None, hooks: dict[str, str]) -> Formatter | None:
    uses_ruff = "ruff-format" in hooks or "format" in (ruff or {})
    is_black = ("black" in tools or "black" in hooks) and not uses_ruff
    if is_black:
        table = options = _table(tools, "black")
        arguments = hooks.get("black", "")
        keeps_quotes = table.get("skip-string-normalization") or re.search(
            r"skip-string-normalization|-S\b", arguments
        )
        quotes = "preserve" if keeps_quotes else "double"
    elif uses_ruff or ruff is not None:
        table, arguments = ruff or {}, hooks.get("ruff-format", "")
        options = _table(table, "format")
        quotes = options.get("quote-style", "double")
    else:
        return None
    columns = min(
        _hook_width(arguments) or _number(table.get("line-length")) or DEFAULT_WIDTH, _WIDEST
    )
    skips_commas = options.get("skip-magic-trailing-comma") or "skip-magic-trailing" in arguments
    versions = re.findall(r"\bpy3(?:[789]|1[0-4])\b", str(table.get("target-version")))
    return Formatter(
        columns,
        is_black,
        quotes if quotes in ("single", "preserve") else "double",
        not skips_commas,
        bool(options.get("preview", table.get("preview"))) or "--preview" in arguments,
        min(versions, key=lambda version: int(version[3:]), default=""),
    )


def _ruff_table(folder: str, tools: _Table) -> _Table | None:
    paths = [os.path.join(folder, name) for name in (".ruff.toml", "ruff.toml")]
    path = next(filter(os.path.isfile, paths), None)
    if path is None and "ruff" not in tools:
        return None
    table, seen = _toml(path) if path else _table(tools, "ruff"), set()
    while isinstance(name := table.get("extend"), str):
        if (path := os.path.abspath(os.path.join(folder, name))) in seen:
            break
        seen.add(path)
        folder, base = os.path.dirname(path), _toml(path)
        base = _table(_table(base, "tool"), "ruff") or base
        options = _table(base, "format") | _table(table, "format")
        table = (
            base | table | {"extend": base.get("extend")} | ({"format": options} if options else {})
        )
    return table


def _limits(
    folder: str, tools: _Table, ruff: _Table | None, hooks: dict[str, str]
) -> Iterator[int]:
    """The limits that linters, and formatters other than black and ruff, set in a folder."""
    tables = [(name, _table(tools, name)) for name in _LIMIT_TABLES]
    tables.append(("pylint", _table(_table(tools, "pylint"), "format")))
    tables.append(("ruff", _table(_table(ruff or {}, "lint"), "pycodestyle")))
    for file in (*_INI_FILES, ".style.yapf"):
        tables += [pair for pair in _ini(os.path.join(folder, file)) if pair[0] in _LIMIT_TABLES]
    sections = _ini(os.path.join(folder, ".editorconfig"))
    tables += [pair for pair in sections if re.search(r"^\*+$|\bpy\b", pair[0])][-1:]
    if hook_limit := _hook_width(hooks.get("flake8", "")):
        yield hook_limit
    for name, table in tables:
        ignored = f"{table.get('ignore')} {table.get('extend-ignore')}"
        if limit := next(filter(None, (_number(table.get(key)) for key in _LIMIT_KEYS)), 0):
            yield limit
        elif table and name in _CHECKERS and not hook_limit:
            if not re.search(r"\bE(5|50|501)?\b", ignored) and "select" not in table:
                yield 79


def _hook_width(arguments: str) -> int:
    return int(match[1]) if (match := _HOOK_WIDTH.search(arguments)) else 0


def _number(value: object) -> int:
    return int(match[1]) if (match := re.match(r"\s*(\d{1,6})", str(value))) else 0


def _table(table: _Table, key: str) -> _Table:
    found = table.get(key)
    return {k.replace("_", "-"): v for k, v in found.items()} if isinstance(found, dict) else {}


def _read(path: str) -> str:
    try:
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read()
    except OSError:
        pass
    return ""


# A file that its own tool could not read either sets no style.
def _toml(path: str) -> _Table:
    if not (text := _read(path)):
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def _ini(path: str) -> list[tuple[str, _Table]]:
    if not (text := _read(path)):
        return []
    import configparser

    parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
    try:
        parser.read_string(f"[top]\n{text}")
    except (configparser.Error, AttributeError):
        return []
    sections = {name: dict(parser[name]) for name in parser.sections()}
    return [(name.lower(), _table(sections, name)) for name in sections]
