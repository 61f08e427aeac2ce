"""What an edit inside an f-string has to respect."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from torchmend_codemods.edits import Span
from torchmend_codemods.transforms.code import Code, Place
from torchmend_codemods.transforms.steps import Step, writing

_EQUALS = re.compile(r"(?:\s*\))*(\s*=\s*)([!:}])")
_MAY_BE_LABELLED = re.compile(r"=\s*[!:}]")


def fields_around(node: ast.AST, place: Place) -> Iterator[ast.FormattedValue]:
    while node in place.parents:
        node = place.parents[node]
        if isinstance(node, ast.FormattedValue):
            yield node


def keep_labels(code: Code, edited: Iterable[Span]) -> Iterator[Step]:
    """`f"{x.data=}"` prints its own code, so the label is spelled out before that changes."""
    done = set()
    for span in edited:
        end = code.here(span).end
        if not _MAY_BE_LABELLED.search(code.text, end, code.line_end(code.line_at(end))):
            continue
        for field in fields_around(*code.expression(span)):
            start, end = code.span(field.value)
            if field not in done and (equals := _EQUALS.match(code.text, end)):
                done.add(field)
                brace = code.text.rindex("{", 0, start)
                label = code.text[brace + 1 : equals.end(1)]
                yield writing(brace, brace, label.replace("{", "{{").replace("}", "}}"))
                yield writing(*equals.span(1), "!r" if equals[2] == "}" else "")
