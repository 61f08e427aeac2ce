"""Planned edits: plain data that rules produce and `transforms` carries out.

A span gives the extent of an `ast` node in characters of the source. Equal edits of several fixes
are applied once. An edit spells torch's names in full, as `torch.nn.Parameter`; the transforms
use the names that the file has for them, and import what is missing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

GradMode = Literal["no_grad", "inference_mode", "enable_grad"]


class Span(NamedTuple):
    start: int
    end: int


class Change(NamedTuple):
    """Replace `source[start:end]`: what edits add up to."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Read:
    """`x.data`, loaded or stored, becomes `x` or `x.detach()`."""

    node: Span
    detach: bool


@dataclass(frozen=True)
class Replace:
    """An expression becomes `template`, in which `{0}` stands for `parts[0]`, and so on.

    A part lies in the expression or is the expression itself, and has its own edits applied.
    """

    node: Span
    template: str
    parts: tuple[Span, ...] = ()


@dataclass(frozen=True)
class ToCall:
    """`x.data = y` or `x.data += y` becomes `x.method(y)`, or `x.detach().method(y)`.

    With `value_first`, each `.data` target becomes a new variable, and the calls follow the
    statement. That is how several targets, or a value that cannot enter a block, are served.
    """

    statement: Span
    method: str
    detach: bool = False
    value_first: bool = False


@dataclass(frozen=True)
class KeepValue:
    """`x.data = x.data.zero_()` loses its target."""

    statement: Span


@dataclass(frozen=True)
class Guard:
    """Run a statement in a grad mode. After a `value_first`, only the calls are meant.

    `parents` are the `if` and `for` statements around it, innermost first, whose headers may run
    in that mode too.
    """

    statement: Span
    mode: GradMode
    parents: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Remove:
    """A statement goes, with its `else` if that holds nothing more."""

    statement: Span


@dataclass(frozen=True)
class KeepImport:
    """The import of a name stays even if unused, since other modules take it from this one."""

    name: str


class Store(NamedTuple):
    """A write to a slot becomes an `append`, or with a `position` an assignment to the list."""

    statement: Span
    slot: Span
    position: str
    guards: str  # Method calls to put after the value.


class Collection(NamedTuple):
    """One placeholder's list. In the templates, `{12:15}` stands for the code with that span."""

    name: str
    items: str  # The list's name.
    statement: Span  # The list starts in this statement, in place of `allocation`, or after it.
    starts_at_loop: bool  # Or else right above the loop, where the placeholder stays.
    allocation: Span | None
    saved: tuple[tuple[str, str], ...]  # Variables to set first, with their templates.
    start: str
    stores: tuple[Store, ...]
    target: str  # Empty where the result is a statement by itself.
    result: str
    test: str  # Where this is false there is no result, and the tensor is `empty`, or stays.
    empty: str
    moves: tuple[Span, ...]  # Statements that now follow the result, under their own `if`.


@dataclass(frozen=True)
class Stack:
    """A loop fills lists in place of tensors, and is followed by the `stack` of each."""

    loop: Span
    collections: tuple[Collection, ...]


Edit = Stack | Read | Replace | ToCall | KeepValue | Guard | Remove | KeepImport


def splice(text: str, changes: Iterable[Change], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` after `changes`, which lie inside it, in order and apart."""
    parts = []
    for change in changes:
        parts += [text[start : change.start], change.text]
        start = change.end
    return "".join(parts) + text[start:end]


def compose(first: Sequence[Change], between: str, second: Sequence[Change]) -> list[Change]:
    """The changes that do what `first`, which results in `between`, and then `second` do."""
    extents: list[tuple[int, int, int, Change | None]] = [(c.start, c.end, 0, c) for c in second]
    shift = 0
    for start, end, text in first:
        growth = len(text) - (end - start)
        extents.append((start + shift, start + shift + len(text), growth, None))
        shift += growth
    # Insertions at one place must be popped in the order that they were given.
    extents = sorted(extents, key=lambda extent: extent[:2])[::-1]
    changes, shift = [], 0
    while extents:
        start, end = extents[-1][:2]
        old_start, inside = start - shift, []
        while extents and extents[-1][0] <= end:
            _, own_end, growth, change = extents.pop()
            end, shift = max(end, own_end), shift + growth
            inside += [change] if change else []
        changes.append(Change(old_start, end - shift, splice(between, inside, start, end)))
    return changes


def trimmed(text: str, change: Change) -> Change:
    """`change` without the ends that it leaves as they are."""
    old, new = text[change.start : change.end], change.text
    head = _shared(old, new)
    head -= old[:head].endswith("\r")
    tail = _shared(old[head:][::-1], new[head:][::-1])
    tail -= tail > 0 and old[len(old) - tail] == "\n"
    return Change(change.start + head, change.end - tail, new[head : len(new) - tail])


def _shared(old: str, new: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differences, min(len(old), len(new)))
