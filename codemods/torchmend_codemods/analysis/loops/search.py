"""Where a text may fill a placeholder. Cheap enough to run on every file."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STORE = re.compile(
    r"""\](?<!["']\])(?:(?:\)? *|,[\w., ]+ |, *\([\w, ]+\) )=(?!=| *-?(?:[\d.]+|torch\.inf)\n)"""
    r"|\.copy_\()"
)
_SLOT = re.compile(r"(?<![\w.])(\w+)(?:\.data)?\[([^][]*)(?:\]\[([^][]*))?(?=\]|\Z)")
_EVENT = re.compile(
    r"(?:zeros|empty|ones|full|randn?|clone|\.new|Tensor)(?:_like)?\("
    r"|\n[ \t]*(?:for\b(.*?)\bin\b[^\n]*?(range\(|$)|while\b(.*))",
    re.MULTILINE,
)
_NO_GRADIENT = re.compile(
    r"\b(?:np|numpy)\.\w+\(|[^\n]*(?:\n[^\n=)]*)*dtype=torch\.(?:long|u?int|bool)"
)
_BOOKKEEPING = re.compile(
    r"(?:^|_)(?:tokens|ids|indices|idxs?|lengths|counts|labels|masks?)(?:_buf)?$"
)
_COMMA = re.compile(r",(?![^(]*\))")
_WORD = re.compile(r"\w+")
_BOUNDS = re.compile(r"\w+ *: *\w+")
_RANGE = "<range>"


def fill_offsets(text: str) -> Iterator[int]:
    """The stores `x[t] =` that follow an allocation of x, and then a loop over t, in a function."""
    text = text.replace("\r", "\n") if "\r" in text else text
    scopes: dict[int, tuple[int, set[str], set[str], set[str]]] = {}
    for store in _STORE.finditer(text):
        at = store.start()
        line = text.rfind("\n", 0, max(text.rfind("[", 0, at), 0)) + 1
        head = text[line:at]
        slots = _SLOT.findall(head)
        if not slots or not head.startswith((" ", "\t", "for")):
            continue
        start = _function_start(text, line, len(head) - len(head.lstrip()))
        scanned, allocated, looped, counters = scopes.get(start, (start, set(), set(), set()))
        for match in _EVENT.finditer(text, scanned, at):
            if match.lastindex:
                counters.update(
                    _WORD.findall(match[1] or match[3] or ""), [_RANGE] * bool(match[2])
                )
                looped |= allocated
                allocated.clear()
            elif not _NO_GRADIENT.match(text, max(match.start() - 3, 0)):
                allocated.update(_targets(text, match.start()))
        scopes[start] = at, allocated, looped, counters
        for name, *indices in slots:
            if name in looped and not is_bookkeeping(name) and _counts(",".join(indices), counters):
                yield at


def is_bookkeeping(name: str) -> bool:
    """Whether the name is that of indices or counts, which carry no gradient."""
    return bool(_BOOKKEEPING.search(name))


def _counts(index: str, counters: set[str]) -> bool:
    """Whether the index may pick one slot, cell or chunk in each round of a loop."""
    pieces = (each.strip() for each in _COMMA.split(re.sub("#.*", "", index)))
    used = [each for each in pieces if each not in ("", ":", "...")]
    if any(":" in each for each in used):
        if len(used) > 1 or used[0].endswith(":") or used[0].startswith(":"):
            return False
        if _RANGE in counters and _BOUNDS.fullmatch(used[0]):
            return True
    return 0 < len(used) < 3 and all(counters.intersection(_WORD.findall(each)) for each in used)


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
