"""Logical lines, read with `tokenize` from where one is known to start."""

from __future__ import annotations

import tokenize
from collections.abc import Iterator

from torchmend_codemods.source import LINE_END


def line_tokens(text: str, start: int = 0) -> Iterator[tokenize.TokenInfo]:
    """The tokens of one logical line. A blank line or a comment counts as such a line."""

    def physical_lines() -> Iterator[str]:
        at = start
        for end in LINE_END.finditer(text, start):
            yield text[at : end.start()] + "\n"
            at = end.end()
        yield text[at:] + "\n"

    has_code = False
    for token in tokenize.generate_tokens(physical_lines().__next__):
        yield token
        if token.type == tokenize.NEWLINE or (token.type == tokenize.NL and not has_code):
            return
        has_code = has_code or token.type != tokenize.COMMENT


def line_count(text: str, start: int) -> int:
    """How many physical lines the logical line at `start` has."""
    *_, last = line_tokens(text, start)
    return last.start[0]


def logical_lines(text: str) -> Iterator[str]:
    """The parts of a text, with plain line feeds, that joining by line feeds puts together."""
    lines, row, start = text.split("\n"), 0, 0
    while row < len(lines):
        count = line_count(text, start)
        yield (line := "\n".join(lines[row : row + count]))
        row, start = row + count, start + len(line) + 1


def comments(line: str) -> list[str]:
    tokens = line_tokens(line) if "#" in line else ()
    return [token.string for token in tokens if token.type == tokenize.COMMENT]
