"""Planned edits: plain data that rules produce and `transforms` carries out.

Offsets count characters of the source. New text uses "\\n" for a line end; the transforms give
it the line end that the source has there. Equal edits of several fixes are applied once.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Change(NamedTuple):
    """Replace `source[start:end]`. Also the result of applying edits."""

    start: int
    end: int
    text: str


class ToCall(NamedTuple):
    """Turn the assignment at `source[start:end]` into a method call with its value as argument."""

    start: int
    end: int
    method: str
    operator: tuple[int, int]  # What lies between the receiver and the value.
    detach: bool = False  # Call the method on `receiver.detach()`.


class Place(NamedTuple):
    """A statement among its neighbours."""

    start: int
    end: int
    indent: str  # What it has, or would have, on a line of its own.
    previous: int  # The start of the statement before it in its block, or -1.
    size: int = 0  # For an `if` or `for`: the statements directly inside.
    is_elif: bool = False


class Guard(NamedTuple):
    """Put a statement under a context manager. Neighbours with one header share a block."""

    place: Place
    header: str
    step: str  # One level of indentation.
    parents: tuple[Place, ...] = ()  # Statements around it that may move into the block too.
    before: Place | None = None  # An equal block that the source has just before,
    after: Place | None = None  # or just after, the statement.


Edit = Change | ToCall | Guard


def splice(text: str, changes: Iterable[Change], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` after `changes`, which lie inside it, in order and apart."""
    parts = []
    for change in changes:
        parts += [text[start : change.start], change.text]
        start = change.end
    return "".join(parts) + text[start:end]
