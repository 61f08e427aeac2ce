"""Python source text: positions in it, and parsing it within the stated limits."""

from __future__ import annotations

import ast
import re
import symtable
import sys
import warnings
from bisect import bisect_right
from functools import cached_property

from torchmend_codemods.errors import SourceError

MAX_NESTING = 1000
TOO_DEEP = f"the code nests deeper than the limit of {MAX_NESTING} levels"

# Python ends lines at these alone; str.splitlines also splits at form feeds and U+2028.
LINE_END = re.compile(r"\r\n?|\n")
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NEWLINE = re.compile(r"\n")
_INDENT = re.compile(r"[ \t\f]*")
_PYTHON_2 = re.compile(r"Missing parentheses in call|multiple exception types|leading zeros")
_MAX_HINTED = 1000  # Characters of a line.
_ASYNC = re.compile(r"\basync\s*=(?!=)")
# The syntax that each version of Python added, as it looks on the line that an older one refuses.
_ADDED_IN = {
    (3, 11): r"\bexcept\s*\*|\w\[[^]]*(?<=[\[,])\s*\*\w|\*\w+\s*:\s*\*\w",
    (3, 12): r"^\s*type\s+\w+\s*[\[=]|\b(?:def|class)\s+\w+\s*\[|^syntax error: f-string"
    r"""|\b[rR]?[fF][rR]?(["'])[^{\n]*\{[^}\n]*(?:\1|$)""",
    (3, 13): r"\b(?:def|class|type)\s+\w+\s*\[[^]]*=",
    (3, 14): r"""\b[rR]?[tT][rR]?["']|multiple exception types""",
    (3, 15): r"^\s*lazy\s+(?:import|from)\b|unpacking cannot be used in",
}

Located = ast.expr | ast.stmt | ast.arg | ast.keyword | ast.alias


class Source:
    """Converts between lines, `ast` positions (whose columns count bytes) and offsets."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _line_starts(self) -> list[int]:
        pattern = LINE_END if "\r" in self.text else _NEWLINE
        return [0, *[end.end() for end in pattern.finditer(self.text)]]

    def line_at(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def line_start(self, line: int) -> int:
        starts = self._line_starts
        return starts[line - 1] if line <= len(starts) else len(self.text)

    def line_end(self, line: int) -> int:
        """The offset just before the line's terminator."""
        return self.line_start(line) + len(self.line(line))

    def line(self, line: int) -> str:
        return self.text[self.line_start(line) : self.line_start(line + 1)].rstrip("\r\n")

    def indent(self, line: int) -> str:
        match = _INDENT.match(self.text, self.line_start(line))
        return match[0].rpartition("\f")[2] if match else ""

    def newline(self, offset: int) -> str:
        """The terminator of the line at `offset`, or of the line before a last, open one."""
        previous = self.line_start(max(self.line_at(offset) - 1, 1))
        match = LINE_END.search(self.text, offset) or LINE_END.search(self.text, previous)
        return match[0] if match else "\n"

    def position(self, offset: int) -> tuple[int, int]:
        line = self.line_at(offset)
        return line, offset - self.line_start(line) + 1

    def start(self, node: Located) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Located) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def code(self, node: Located) -> str:
        return self.text[self.start(node) : self.end(node)]

    def _offset(self, line: int, byte_column: int) -> int:
        start = self.line_start(line)
        if self.text.isascii():
            return start + byte_column
        prefix = self.text[start : start + byte_column].encode()[:byte_column]
        return start + len(prefix.decode())


def parse(text: str) -> ast.Module:
    tree = _compile(text, ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.Module)
    return tree


def check_syntax(text: str) -> None:
    """Like `parse`, without the cost of building a tree."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(text, "<source>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        parse(text)


def check_compiles(text: str) -> None:
    _compile(text, 0)


def _compile(text: str, flags: int) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return compile(text, "<source>", "exec", flags, dont_inherit=True)
    except (RecursionError, MemoryError):
        raise SourceError(TOO_DEEP) from None
    except SyntaxError as error:
        raise SourceError(_describe(error, text), error.lineno) from None
    except ValueError as error:
        raise SourceError(f"not Python source: {error}") from None


def _describe(error: SyntaxError, text: str) -> str:
    problem = f"syntax error: {error.msg}"
    if "too many" in error.msg:
        return f"{problem} (Python's own nesting limit)"
    line = Source(text).line(error.lineno or 1)[:_MAX_HINTED]
    hints = []
    if _ASYNC.search(line):
        hints.append("`async` is a keyword since Python 3.7; torch now calls it `non_blocking`")
    if _PYTHON_2.match(error.msg):
        hints.append("if this is Python 2 code, port it to Python 3 first")
    newer = [
        version
        for version, syntax in _ADDED_IN.items()
        if version > sys.version_info and re.search(syntax, f"{problem}\n{line}", re.MULTILINE)
    ]
    if newer:
        needed = ".".join(map(str, max(newer)))
        hints.append(f"if the file is for Python {needed} or newer, run torchmend with that one")
    return f"{problem} ({'; '.join(hints)})" if hints else problem
