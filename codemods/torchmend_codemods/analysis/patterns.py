"""Searches in the text of code, however a formatter has wrapped it."""

from __future__ import annotations

import re

# What follows the target of an assignment, up to its value.
ASSIGNED = r"(?::[^=\n]+|,[\w.,\[\] ]*)? *=(?!=)"
# The start of a call that sets an attribute by a name, up to its first argument.
SETTING = r"(?:setattr|patch\.object)\("
_GAP = r"\s*(?!\s)"  # All of it, or a failing search would try each length of each gap.
_CLAUSE = re.compile(r"[ \t]+(?:\.|(?:for|if|else) .*[^:\n]\n)")  # It continues an expression.
_OPEN = ("(", "[", "{", ",")


def wrapped(pattern: str) -> re.Pattern[str]:
    """A line may end after each `\\(` of the pattern, and after each `, *`."""
    return re.compile(pattern.replace(r"\(", r"\(" + _GAP).replace(", *", "," + _GAP))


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
    start = text.rfind("\n", 0, at) + 1
    while text[max(start - 3, 0) : start].rstrip().endswith(_OPEN) or _CLAUSE.match(text, start):
        outer = line_around(text, start)
        if outer < 0 or not text.endswith(_OPEN, 0, text.find("\n", outer)):
            break
        start = outer
    return start
