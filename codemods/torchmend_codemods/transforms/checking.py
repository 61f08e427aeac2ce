"""Checks that a result compiles, by compiling only the functions that changed."""

from __future__ import annotations

from collections import defaultdict

from torchmend_codemods.edits import Change, Span, splice
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import check_compiles
from torchmend_codemods.transforms.code import FUNCTIONS, Code


def check_result(code: Code, changes: list[Change]) -> None:
    if _functions_compile(code, changes):
        return
    try:
        check_compiles(splice(code.text, changes))
    except SourceError as error:
        check_compiles(code.text)
        raise SourceError(f"left alone, as its rewrite would not compile ({error})") from None


def _functions_compile(code: Code, changes: list[Change]) -> bool:
    by_function: dict[Span, list[Change]] = defaultdict(list)
    for change in changes:
        place = code.place_at(change.start)
        functions = [p for p in place.outward() if isinstance(p.node, FUNCTIONS)] if place else []
        if not functions:
            return False
        start = code.line_start(code.line_at(code.begin(functions[-1].node)))
        by_function[Span(start, code.lines(functions[-1]).end)].append(change)
    try:
        for (start, end), own in by_function.items():
            holder = "if 1:\n" if code.indent_at(start) else ""
            check_compiles(holder + splice(code.text, own, start, max(end, own[-1].end)) + "\n")
    except SourceError:
        return False
    return True
