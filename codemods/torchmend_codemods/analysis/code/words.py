"""Finding names in text, which is far cheaper than parsing it."""

from __future__ import annotations

import re
from collections.abc import Iterator

_WORD = re.compile(r"\w")


def find_word(text: str, word: str) -> Iterator[int]:
    """Like a regular expression with word boundaries, without the cost of compiling one."""
    at = text.find(word)
    while at >= 0:
        end = at + len(word)
        if not (_WORD.match(text, end) or (at and _WORD.match(text, at - 1))):
            yield at
        at = text.find(word, end)


def find_use(text: str, word: str) -> Iterator[int]:
    """Where a name, or an `.attribute`, ends other than in its definition."""
    is_attribute, at = word.startswith("."), -1
    while (at := text.find(word, at + 1)) >= 0:
        starts = is_attribute or not (at and _WORD.match(text, at - 1))
        if starts and not _WORD.match(text, at + len(word)):
            if is_attribute or not text.endswith(("def ", "class "), 0, at):
                yield at + len(word)
