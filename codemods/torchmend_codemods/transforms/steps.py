"""A step rewrites one span. Steps nest, and an outer one sees the results of those inside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from torchmend_codemods.edits import Change, Edit, Read, Replace, Span, splice
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import LINE_END
from torchmend_codemods.transforms.code import Code
from torchmend_codemods.transforms.names import Names

# The text of a span after the inner steps. Steps read and write plain line feeds.
Inner = Callable[[Span], str]


class Job:
    """What the plans for one source share."""

    def __init__(self, code: Code, edits: Collection[Edit]) -> None:
        self.code, self.edits, self.names = code, edits, Names(code)

    @cached_property
    def expression_edits(self) -> dict[int, list[Read | Replace]]:
        """The edits of expressions, with their spans in this text, by where they start."""
        found = defaultdict(list)
        for edit in self.edits:
            if isinstance(edit, (Read, Replace)):
                span = self.code.here(edit.node)
                found[span.start].append(replace(edit, node=span))
        return found


class Level(IntEnum):
    """Which of two steps with the same span is the outer one."""

    BLOCK = 0
    LINE = 1
    STATEMENT = 2
    AROUND_EXPRESSION = 3
    EXPRESSION = 4
    ATTRIBUTE = 5


class Step(NamedTuple):
    span: Span
    level: Level
    run: Callable[[Inner], str]


def rewriting(span: Span, level: Level, rewrite: Callable[[str], str]) -> Step:
    """The step that passes the text of its span through `rewrite`."""
    return Step(span, level, lambda inner: rewrite(inner(span)))


def writing(start: int, end: int, text: str) -> Step:
    """The step that puts fixed text in a span. An empty one lies outside the steps it touches."""
    return Step(Span(start, end), Level.BLOCK, lambda inner: text)


def deleting(code: Code, start: int, end: int) -> Step:
    """The step that takes out whole lines. Lines that other steps add after one of them stay."""

    def added(inner: Inner) -> str:
        ends = map(code.line_end, range(code.line_at(start), code.line_at(end - 1) + 1))
        texts = (inner(Span(at, at)) for at in ends)
        return "".join(f"{text[1:]}\n" for text in texts if text.startswith("\n"))

    return Step(Span(start, end), Level.BLOCK, added)


class _Nest(NamedTuple):
    step: Step
    inside: list[_Nest]


def run_steps(code: Code, steps: Iterable[Step]) -> list[Change]:
    outermost: list[_Nest] = []
    open_nests: list[_Nest] = []
    for step in sorted(steps, key=_outer_first):
        while open_nests and open_nests[-1].step.span.end <= step.span.start:
            open_nests.pop()
        if open_nests and open_nests[-1].step.span.end < step.span.end:
            raise SourceError("left alone, as two fixes overlap", code.line_at(step.span.start))
        nest = _Nest(step, [])
        (open_nests[-1].inside if open_nests else outermost).append(nest)
        open_nests.append(nest)
    return [
        Change(start, end, text.replace("\n", code.newline(start)))
        for start, end, text in _changes(code, outermost, Span(0, len(code.text)))
    ]


def _outer_first(step: Step) -> tuple[int, bool, int, int]:
    start, end = step.span
    return start, end > start, -end, step.level


def _changes(code: Code, nests: list[_Nest], within: Span) -> Iterator[Change]:
    for nest in nests:
        start, end = nest.step.span
        if within.start <= start and end <= within.end:
            yield Change(start, end, _run(code, nest))
        elif start < within.end and within.start < end:
            yield from _changes(code, nest.inside, within)


def _run(code: Code, nest: _Nest) -> str:
    def inner(span: Span) -> str:
        return LINE_END.sub("\n", splice(code.text, _changes(code, nest.inside, span), *span))

    return nest.step.run(inner)
