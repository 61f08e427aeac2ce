"""Patterns for code, however a formatter has wrapped it."""

from __future__ import annotations

import re

# What follows the target of an assignment, up to its value.
ASSIGNED = r"(?::[^=\n]+|,[\w.,\[\] ]*)? *=(?!=)"
# The start of a call that sets an attribute by a name, up to its first argument.
SETTING = r"(?:setattr|patch\.object)\("


def wrapped(pattern: str) -> re.Pattern[str]:
    """A line may end after each `\\(` of the pattern, and after each `, *`."""
    return re.compile(pattern.replace(r"\(", r"\(\s*").replace(", *", r",\s*"))
