"""Parses a module without its function bodies, and each body only when it is needed.

Most of a file never matters to a site, and parsing is the largest cost of a run. The bodies are
found by their indentation alone, so any doubt is settled by parsing the whole file after all.
"""

from __future__ import annotations

import ast
import re
from functools import cache, cached_property

from torchmend_codemods.analysis.code.syntax import body_of
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import parse

_WORTH_IT = 4000  # Characters.
_HEADER = re.compile(r"def \w+\((?:[^\n]*|[^#]{0,4000}?)(?<=:)\n")
_INDENT = re.compile(r"( *)(?:async )?")
_IRREGULAR = ("\r", "\t", "\f")


@cache
def _dedent(width: int) -> re.Pattern[str]:
    return re.compile(rf"\n {{0,{width}}}[^\s#]")


class Outline:
    def __init__(self, text: str) -> None:
        self._text = text
        self._bodies: dict[int, tuple[int, int, int]] = {}  # By the `def` line: start, end, line.
        self.parsed_size = 0
        self.has_doubts = False  # A body did not parse on its own.
        self.is_whole = len(text) < _WORTH_IT or any(each in text for each in _IRREGULAR)
        try:
            self.tree = self._whole if self.is_whole else self._parse(self._without_bodies())
        except SourceError:
            self._bodies, self.is_whole = {}, True
            self.tree = self._whole

    def fill(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        """Give the function its body, if it still lacks it."""
        if function.lineno not in self._bodies:
            return
        start, end, line = self._bodies.pop(function.lineno)
        try:
            (block,) = self._parse("\n" * (line - 2) + "if 1:\n" + self._text[start:end]).body
        except (SourceError, ValueError):
            self.has_doubts = True
            block = self._from_whole(function)
        function.body = body_of(block)
        function.end_col_offset = function.body[-1].end_col_offset

    def _from_whole(self, function: ast.stmt) -> ast.stmt:
        try:
            nodes = ast.walk(self._whole)
        except SourceError:
            return function  # The engine reports a broken file; as evidence, it shows nothing.
        same = (n for n in nodes if isinstance(n, type(function)) and n.lineno == function.lineno)
        return next(same, function)

    @cached_property
    def _whole(self) -> ast.Module:
        return self._parse(self._text)

    def _parse(self, text: str) -> ast.Module:
        self.parsed_size += len(text) - text.count("\n")
        return parse(text)

    def _without_bodies(self) -> str:
        text, parts = self._text, []
        copied, line, at = 0, 1, 0
        while header := _HEADER.search(text, at):
            at = start = header.end()
            line_start = text.rfind("\n", 0, header.start()) + 1
            indent = _INDENT.fullmatch(text, line_start, header.start())
            if indent is None or not _is_balanced(header[0]):
                continue
            after = _dedent(len(indent[1])).search(text, start - 1)
            end = after.start() if after else len(text)
            body = _without_tail(text[start:end])
            if not body or not _is_balanced(body) or (after and after[0][-1] in ")]}"):
                continue
            line += text.count("\n", copied, start)
            self._bodies[line - header[0].count("\n")] = (start, start + len(body), line)
            # The stand-in is on the body's last line, so that the function keeps its extent.
            parts += [text[copied:start], "\n" * body.count("\n"), indent[1], " pass"]
            line += body.count("\n")
            at = copied = start + len(body)
        return "".join(parts) + text[copied:]


def _is_balanced(code: str) -> bool:
    return not (code.count('"""') % 2 or code.count("'''") % 2 or code.endswith("\\"))


def _without_tail(body: str) -> str:
    """Without the blank lines and comments at its end."""
    body = body.rstrip()
    while body[(last := body.rfind("\n") + 1) :].lstrip().startswith("#"):
        body = body[:last].rstrip()
    return body
