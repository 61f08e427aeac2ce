"""Where a text may fill a placeholder. Cheap enough to run on every file."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STORE = re.compile(r"""\](?<!["']\])(?:(?:\)? *|,[\w., ]+ |, *\([\w, ]+\) )=(?!=)|\.copy_\()""")
_INDEXED = re.compile(r"(?<![\w.])(\w+)(?:\.data)?\[")
_EVENT = re.compile(
    r"(?:zeros|empty|ones|full|randn?|clone|\.new|Tensor)(?:_like)?\("
    r"|\n[ \t]*(?:for\b(.*?)\bin\b|while\b(.*))"
)
_CHUNK = re.compile(r"[\w)] *: *[\w(]")
_WORD = re.compile(r"\w+")
_PART_OF_SLOT = re.compile(r"\[\w+, *(?::, *)*(?:: *[^\s,\]]|[^,\]:]+:)")


def fill_offsets(text: str) -> Iterator[int]:
    """The stores `x[t] =` that follow an allocation of x, and then a loop over t, in a function."""
    text = text.replace("\r", "\n") if "\r" in text else text
    scopes: dict[int, tuple[int, set[str], set[str], set[str]]] = {}
    for store in _STORE.finditer(text):
        at = store.start()
        line = text.rfind("\n", 0, max(text.rfind("[", 0, at), 0)) + 1
        head = text[line:at]
        names = _INDEXED.findall(head)
        if not names or not head.startswith((" ", "\t", "for")) or _PART_OF_SLOT.search(head):
            continue
        start = _function_start(text, line, len(head) - len(head.lstrip()))
        scanned, allocated, looped, counters = scopes.get(start, (start, set(), set(), set()))
        for match in _EVENT.finditer(text, scanned, at):
            if match.lastindex:
                counters.update(_WORD.findall(match[match.lastindex]))
                looped |= allocated
                allocated.clear()
            else:
                allocated.update(_targets(text, match.start()))
        scopes[start] = at, allocated, looped, counters
        index = head[head.index("[") :]
        is_chunk = _CHUNK.search(index) is not None
        if not looped.isdisjoint(names) and (is_chunk or counters.intersection(_WORD.findall(index))):
            yield at


def _function_start(text: str, at: int, indent: int) -> int:
    """The last `def` that is far enough to the left to hold both a loop and a statement in it."""
    while (at := text.rfind("def ", 0, at)) > 0:
        before = text[text.rfind("\n", 0, at) + 1 : at].removesuffix("async ")
        if not before or (before.isspace() and 2 * len(before) < indent):
            return at
    return 0


def _targets(text: str, at: int) -> list[str]:
    """The words before the `=` of the statement, which may open a bracket on the line above."""
    start = text.rfind("\n", 0, at) + 1
    if "=" not in text[start:at]:
        start = text.rfind("\n", 0, max(text.rfind("= ", 0, at), 0)) + 1
    return _WORD.findall(text[start:at].rpartition("=")[0])
