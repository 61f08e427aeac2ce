"""The options that `check`, `diff` and `fix` share."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Options(NamedTuple):
    paths: tuple[str, ...]
    unsafe: bool
    select: tuple[str, ...]
    ignore: tuple[str, ...]
    exclude: tuple[str, ...]
    traces: tuple[str, ...]
    jobs: int | None
    color: str
    stdin_filename: str | None
    assign: Literal["copy", "set"] | None = None
