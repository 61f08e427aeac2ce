"""A cell as plain Python, line for line, read as IPython reads it.

A *margin* is a prompt, or the indentation of a whole cell. IPython strips it, and so does this.
Any other line that is not Python gets a stand-in of its own length.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import LINE, parse

_OPEN_CELLS = ("time", "timeit", "capture", "prun")
_FOREIGN_CELL = re.compile(
    r"bash|sh|shell|cmd|sx|system|script|writefile|file|html|js|javascript|latex|markdown|md|svg"
    r"|sql|r|perl|ruby|scala|julia|raw|shellscript|powershell|pwsh|csharp|cython\w*|!",
    re.IGNORECASE,
)
# Databricks names a cell's language with a single percent sign.
_HEADER = re.compile(r"[ \t]*(?:%%|%(?=(?:sql|md|sh|scala|r)\s*$))(\w+|!)")
_RUNS_CODE = re.compile(r"%{0,2}(?:time|timeit|prun|lprun|mprun|memit|debug|snakeviz)[ \t]+")
_MAX_OPTIONS = 16
_PROMPT = re.compile(r"[ \t]*(?:>>>|In \[\d+\]:)(?: |$)")
_ANY_PROMPT = re.compile(r"[ \t]*(?:>>>|In \[\d+\]:|\.{3,}:?)(?: |$)")
_MAGIC = re.compile(
    r"""(?P<target>(?:[\w.,*() \t]|\[[^][=\r\n]*\])+=[ \t]*)(?=!|%\w)
    | (?=[%!?,;/] | [\w.*%\[\]-]+\?\??\s*$)""",
    re.VERBOSE,
)
# Magics that work without their percent sign.
_AUTOMAGIC = re.compile(
    r"(?:pip|conda|mamba|uv|cd|ls|ll|cat|cp|mv|rm|rmdir|mkdir|more|less|man|env|set_env|run|load"
    r"|time|timeit|prun|matplotlib|pylab|load_ext|reload_ext|autoreload|tensorboard|config|reset"
    r"|history|store|who|whos|pdb)[ \t]+[^\s=(]"
)
_FUTURE = re.compile(r"^(from\s+__future)__\b")
_TOKEN = re.compile(r"""\\(?:\r\n|.)|\"\"\"|'''|["'#()\[\]{}]""", re.DOTALL)


class Kind(Enum):
    PYTHON = auto()
    TIMED = auto()  # Python that a magic runs, where a block cannot go.
    MAGIC = auto()  # A statement that is not Python.
    FILLER = auto()  # No statement, and no new line may go before it.


class Line(NamedTuple):
    code: str  # With its line end, as is `shown`.
    shown: str  # What the cell has after the margin.
    kind: Kind = Kind.PYTHON
    margin: str = ""
    shift: int = 0  # How far to the left the code has moved.
    is_local: bool = False  # What it binds is lost when the cell ends.


def read_cell(source: str, language: str) -> list[Line]:
    """`source` ends with a line end. `language` is what the cell's metadata names, if anything."""
    texts, start = LINE.findall(source), 0
    lines, names = [], []
    for at, text in enumerate(texts):
        if header := _HEADER.match(text):
            lines += [*map(_filler, texts[start:at]), _header(text)]
            names.append(header[1])
            start = at + 1
        elif not _is_blank(text):
            break
    is_other_process = any(name.startswith(("python", "pypy")) for name in names)
    if is_other_process or any(map(_FOREIGN_CELL.fullmatch, [language, *names])):
        return list(map(_filler, texts))
    body = _statements(_without_margins(texts[start:]))
    is_unknown = any(name not in _OPEN_CELLS for name in names)
    is_doubtful = is_unknown or "python" not in (language.lower() or "python")
    if is_doubtful and not _is_python("".join(line.code for line in body)):
        return list(map(_filler, texts))
    if is_unknown:
        # The magic may run its cell, in a way that nothing here knows.
        body = [line._replace(kind=Kind.TIMED, is_local=True) for line in body]
    return lines + [line._replace(is_local=True) if "timeit" in names else line for line in body]


def _filler(text: str) -> Line:
    return Line(_padded("", text, "#"), text, Kind.FILLER)


def _header(text: str) -> Line:
    """`%%timeit` takes a statement that sets the cell up."""
    (line,) = _stand_in([Line(text, text)], "")
    return line._replace(is_local=True) if line.kind is Kind.TIMED else _filler(text)


def _without_margins(texts: list[str]) -> list[Line]:
    first = next((text for text in texts if not _is_blank(text)), "")
    if any(map(_PROMPT.match, [first, *texts[:2]])) and not first.lstrip().startswith(("'", '"')):
        margins = [match[0] if (match := _ANY_PROMPT.match(text)) else "" for text in texts]
    else:
        indent = _indent(first)
        if _MAGIC.match(first, len(indent)):
            # An indented magic alone does not make the cell an indented one.
            indent *= all(text.startswith(indent) or _is_blank(text) for text in texts)
        margins = [indent * text.startswith(indent) for text in texts]
    return [
        Line(code := text[len(margin) :], code, margin=margin)
        for text, margin in zip(texts, margins, strict=True)
    ]


def _statements(lines: list[Line]) -> list[Line]:
    """Replace the magics. One can only stand where a statement starts."""
    found, scanner, indent = [], _Scanner(), ""
    remaining = iter(lines)
    for line in remaining:
        text, rest = line.code, line.code.lstrip(" \t")
        if not scanner.is_between_statements:
            scanner.feed(text)
        elif _MAGIC.match(rest) or (_AUTOMAGIC.match(rest) and _is_command(rest)):
            indent = _indent(text) if scanner.opens_block else min(_indent(text), indent)
            magic, scanner = [line], _Scanner()
            while magic[-1].code.rstrip("\r\n").endswith("\\") and (more := next(remaining, None)):
                magic.append(more)
            found += _stand_in(magic, indent)
            continue
        elif not _is_blank(text):
            indent = _indent(text)
            scanner.feed(text)
            # IPython allows this import in any place, and Python only at the top.
            line = line._replace(code=_FUTURE.sub(r"\1_0", text))
        found.append(line)
    return found


def _stand_in(magic: list[Line], indent: str) -> list[Line]:
    """For one magic, whose lines are joined by backslashes."""
    first, *others = magic
    text = first.code.strip()
    target = (match["target"] or "") if (match := _MAGIC.match(text)) else ""
    runner = _RUNS_CODE.match(text, len(target))
    rest = text[runner.end() :] if runner else ""
    # The statement is what is left once the options and their values are gone.
    for word in islice(re.finditer(r"\S+", rest), _MAX_OPTIONS if rest.startswith("-") else 1):
        code = indent + target + rest[word.start() :]
        shift = len(first.code.rstrip()) - len(code)
        if others:
            code = code[:-1] + " " * shift + "\\"
        code = _padded(code, first.code, " ")
        if word[0][0] not in "-#" and _is_python(code.lstrip() + "".join(o.code for o in others)):
            timed = [first._replace(code=code, shift=shift), *others]
            return [line._replace(kind=Kind.TIMED) for line in timed]
    first = first._replace(code=_padded(indent + target, first.code, "_"), kind=Kind.MAGIC)
    return [first, *(_filler(line.code)._replace(margin=line.margin) for line in others)]


class _Scanner:
    """Follows strings, brackets and backslashes from line to line."""

    def __init__(self) -> None:
        self.is_between_statements, self.opens_block = True, False
        self._quote, self._depth = "", 0

    def feed(self, text: str) -> None:
        at, end, is_joined = 0, len(text), False
        while token := _TOKEN.search(text, at, end):
            at, is_joined = token.end(), token[0][-1] in "\r\n"
            if self._quote:
                if token[0].startswith(self._quote):
                    at, self._quote = token.start() + len(self._quote), ""
            elif token[0] == "#":
                end = token.start()
            elif token[0][0] in "\"'":
                self._quote = token[0]
            else:
                self._depth += (token[0] in "([{") - (token[0] in ")]}")
        if len(self._quote) == 1 and not is_joined:
            self._quote = ""
        self.is_between_statements = not (self._quote or self._depth > 0 or is_joined)
        self.opens_block = text[:end].rstrip().endswith(":")


def _is_command(text: str) -> bool:
    """Whether a line that starts with a magic's bare name is no Python, nor the start of any."""
    scanner = _Scanner()
    scanner.feed(text)
    return scanner.is_between_statements and not _is_python(text)


def _is_python(code: str) -> bool:
    try:
        return bool(parse(code))
    except SourceError:
        return False


def _is_blank(text: str) -> bool:
    return text.lstrip()[:1] in ("", "#")


def _indent(text: str) -> str:
    return text[: len(text) - len(text.lstrip(" \t"))]


def _padded(code: str, text: str, padding: str) -> str:
    """`code` with the length and the line end of `text`."""
    length = len(text.rstrip("\r\n"))
    return code.ljust(length, padding) + text[length:]
