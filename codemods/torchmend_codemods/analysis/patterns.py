"""Searches in the text of code, however a formatter has wrapped it."""

from __future__ import annotations

import re

# What follows the target of an assignment, up to its value.
ASSIGNED = r"(?::[^=\n]+|,[\w.,\[\] ]*)? *=(?!=)"
# The start of a call that sets an attribute by a name, up to its first argument.
SETTING = r"(?:setattr|patch\.object)\("


def wrapped(pattern: str) -> re.Pattern[str]:
    """A line may end after each `\\(` of the pattern, and after each `, *`."""
    return re.compile(pattern.replace(r"\(", r"\(\s*").replace(", *", r",\s*"))


def line_around(text: str, at: int) -> int:
    """The start of the nearest line above that begins further left; -1 at the top level."""
    start = text.rfind("\n", 0, at) + 1
    head = text[start : start + 200].partition("\n")[0]
    depth = len(head) - len(head.lstrip())
    while start and depth:
        start = text.rfind("\n", 0, start - 1) + 1
        head = text[start : start + depth].partition("\n")[0].lstrip()
        if head and head[0] not in "#)]}":
            return start
    return -1


def statement_start(text: str, at: int) -> int:
    """That of its line, or of the line above that opens the bracket around it."""
    while (outer := line_around(text, at)) >= 0 and text[text.find("\n", outer) - 1] in "([{,":
        at = outer
    return text.rfind("\n", 0, at) + 1
