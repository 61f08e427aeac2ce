"""Hide IPython's own syntax from the parser, keeping every offset."""

from __future__ import annotations

import re

from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import parse

_MAGIC = re.compile(
    r"""^([ \t]*)(?:
        (?P<target>[\w, .]+=[ ]*)?[%!]
        | \? | .*\?[ \t\r]*$
        | (?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|env|run|time|matplotlib|load_ext)[ ]+[^\s=(]
    )""",
    re.MULTILINE | re.VERBOSE,
)
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_RUN_THEIR_CELL = ("time", "timeit", "capture", "prun")
_TIMED_CALL = re.compile(r"%time +([\w.]+\([\w., =]*\))\s*")


def mask_magics(cell: str) -> str:
    magic = _CELL_MAGIC.match(cell)
    if magic and magic[1] not in _RUN_THEIR_CELL:
        return re.sub(r"[^\r\n]", " ", cell)
    # Only the parser can tell a magic from a continuation line or a line of a string.
    while _MAGIC.search(cell):
        try:
            parse(cell)
            break
        except SourceError as error:
            lines = cell.split("\n")
            at = min(error.line or 1, len(lines)) - 1
            if not (line := _MAGIC.match(lines[at])):
                break
            continued = lines[at].rstrip().endswith("\\")
            lines[at] = _stand_in(line).ljust(len(lines[at]))
            while continued and (at := at + 1) < len(lines):
                continued = lines[at].rstrip().endswith("\\")
                lines[at] = " " * len(lines[at])
            cell = "\n".join(lines)
    return cell


def _stand_in(magic: re.Match[str]) -> str:
    # A timed call, such as a backward pass, is evidence for the other lines.
    timed = _TIMED_CALL.fullmatch(magic.string, magic.end(1))
    statement = timed[1] if timed and ".data" not in timed[1] else "_"
    return magic[1] + (magic["target"] or "") + statement
