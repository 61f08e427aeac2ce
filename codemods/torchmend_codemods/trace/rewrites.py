"""Compares two versions of a source, whatever their formatting."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher

from torchmend_codemods.trace.fingerprints import Statement, fingerprint, statements


def undoes(original: str, fixed: str, later: str) -> bool:
    """Whether `later` has statements back that the fixes replaced, or none that they wrote."""
    before, written, after = (
        Counter(fingerprint(s.function, s.node, exact=True) for s in statements(code))
        for code in (original, fixed, later)
    )
    added = written - before
    is_back = any(after[statement] > written[statement] for statement in before - written)
    return is_back or bool(added and not added & after)


def is_reformatting(code: str, later: str) -> bool:
    before, after = (
        [fingerprint(s.function, s.node, exact=True) for s in statements(each)]
        for each in (code, later)
    )
    return before == after


def reached(original: str, fixed: str, lines: set[int], wanted: Iterable[int]) -> set[int]:
    """The `wanted` lines of `original` whose statement ran, given the `lines` run in `fixed`."""
    old, new = _by_function(original), _by_function(fixed)
    spans = []
    for function, before in old.items():
        after = new[function]
        a, b = ([fingerprint(each.node) for each in side] for side in (before, after))
        ran = [not lines.isdisjoint(_span(each)) for each in after]
        for tag, start, end, low, high in SequenceMatcher(None, a, b, False).get_opcodes():
            for at in range(start, end):
                # A statement that became several, or none, ran if those in its place did.
                twins = [ran[low + at - start]] if tag == "equal" else ran[low : max(high, low + 1)]
                spans.append((_span(before[at]).start, any(twins)))
    spans.sort(key=lambda span: span[0])
    starts = [start for start, _ in spans]
    return {line for line in wanted if spans and spans[bisect_right(starts, line) - 1][1]}


def _by_function(code: str) -> defaultdict[str, list[Statement]]:
    groups = defaultdict(list)
    for statement in statements(code):
        if isinstance(statement.node, ast.stmt):
            groups[statement.function].append(statement)
    return groups


def _span(statement: Statement) -> range:
    """Its lines, without those of the statements inside it."""
    assert isinstance(statement.node, ast.stmt)
    first = statement.node.lineno
    ends = (getattr(part, "end_lineno", first) for part in statement.parts)
    return range(first, max(ends, default=first) + 1)
