"""A Jupyter notebook as one program, changed without reformatting its JSON."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from torchmend_codemods.documents.cells import swaps, with_margins
from torchmend_codemods.documents.magics import Kind, Line, read_cell
from torchmend_codemods.documents.script import Document, Region
from torchmend_codemods.edits import Change
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import LINE, Source

# A statement between cells keeps neighbouring writes from sharing a block across them.
_CELL_BREAK = Line("pass\n", "    \n", Kind.MAGIC)
# Where editors record the language of a single cell.
_CELL_LANGUAGES = (
    ("vscode", "languageId"),
    ("polyglot_notebook", "kernelName"),
    ("dotnet_interactive", "language"),
    ("kernel",),
    ("language",),
)
_PYTHON_KERNEL = re.compile(r"python|pyspark|^sos$", re.IGNORECASE)
_FILLER = re.compile(r"[\s,:]*")
_LINES = re.compile(r"[^\n]*\n|[^\n]+")
_decode = json.JSONDecoder().raw_decode


class _Member(NamedTuple):
    value: Any
    start: int
    end: int


class _Cell(NamedTuple):
    number: int
    source: _Member
    lines: range  # Counted from 0 over the whole notebook, without the break that follows.


class Notebook(Document):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._cells: list[_Cell] = []
        self._lines: list[Line] = []
        try:
            for number, source, language in self._code_cells():
                text, start = "".join(source.value) + "\n", len(self._lines)
                lines = read_cell(text, language)
                self._cells.append(_Cell(number, source, range(start, start + len(lines))))
                is_foreign = all(line.kind is Kind.FILLER for line in lines)
                kind = Kind.FILLER if is_foreign else Kind.MAGIC
                self._lines += [
                    *lines,
                    _CELL_BREAK._replace(kind=kind, is_local=lines[-1].is_local),
                ]
        except (json.JSONDecodeError, RecursionError) as error:
            raise SourceError(f"broken notebook: invalid JSON: {error}") from None
        except (KeyError, TypeError, AttributeError):
            raise SourceError("broken notebook: it has no cells in nbformat 4") from None
        self.code = "".join(line.code for line in self._lines)
        self.shown = "".join(line.shown for line in self._lines)

    def _code_cells(self) -> Iterator[tuple[int, _Member, str]]:
        metadata = json.loads(self.text).get("metadata")
        language = _language(metadata, ("kernelspec", "language"), ("language_info", "name"))
        if language and not _PYTHON_KERNEL.search(language):
            return
        cells = self._fields(self.text.index("{"))["cells"]
        if not isinstance(cells.value, list):
            raise TypeError
        for number, cell in enumerate(self._members(cells.start), 1):
            if cell.value["cell_type"] == "code":
                language = _language(cell.value.get("metadata"), *_CELL_LANGUAGES)
                yield number, self._fields(cell.start)["source"], language

    def _members(self, start: int) -> Iterator[_Member]:
        """The items of the array, or the keys and values of the object, that opens at `start`."""
        end = start + 1
        while (gap := _FILLER.match(self.text, end)) and self.text[gap.end()] not in "]}":
            value, end = _decode(self.text, gap.end())
            yield _Member(value, gap.end(), end)

    def _fields(self, start: int) -> dict[str, _Member]:
        members = self._members(start)
        return {key.value: value for key, value in zip(members, members, strict=True)}

    def _cell_at(self, at: int) -> _Cell:
        return self._cells[bisect_right(self._cells, at, key=lambda cell: cell.lines.start) - 1]

    @cached_property
    def _file(self) -> Source:
        return Source(self.text)

    def locate(self, line: int) -> tuple[int | None, int]:
        cell = self._cell_at(line - 1)
        return cell.number, line - cell.lines.start

    def column(self, line: int, column: int) -> int:
        return column + len(self._lines[line - 1].margin) + self._lines[line - 1].shift

    def region(self, line: int, column: int, end_line: int, end_column: int) -> Region:
        """The JSON strings that hold those lines."""
        cell = self._cell_at(line - 1)
        items = [] if isinstance(cell.source.value, str) else list(self._members(cell.source.start))
        ends = list(accumulate(len(LINE.findall(item.value)) for item in items))
        first, last = (
            items[min(bisect_right(ends, n - 1 - cell.lines.start), len(items) - 1)]
            if items
            else cell.source
            for n in (line, end_line)
        )
        return Region(*self._file.position(first.start), *self._file.position(last.end))

    def is_behind_magic(self, first: int, last: int) -> bool:
        return any(line.kind is Kind.TIMED for line in self._lines[first - 1 : last])

    def shown_changes(self, changes: Sequence[Change]) -> list[Change]:
        starts = [0, *accumulate(len(line.shown) for line in self._lines)]
        return [
            Change(starts[old.start], starts[old.stop], "".join(new))
            for old, new in swaps(self._lines, self.code, changes)
        ]

    def text_changes(self, changes: Sequence[Change]) -> list[Change]:
        texts = [line.margin + line.shown for line in self._lines]
        added: dict[int, list[str]] = defaultdict(list)
        for swap in swaps(self._lines, self.code, changes):
            texts[swap.old.start : swap.old.stop] = [""] * len(swap.old)
            added[swap.old.start] += with_margins(self._lines, swap)
        found, escape = [], self.text.isascii()
        for cell in {cell.number: cell for cell in map(self._cell_at, added)}.values():
            parts = [text for at in cell.lines for text in (*added.get(at, ()), texts[at])]
            code = "".join(parts + added.get(cell.lines.stop, [])).removesuffix("\n")
            found.append(self._respell(cell.source, code, escape))
        return found

    def _respell(self, source: _Member, code: str, escape: bool) -> Change:
        if isinstance(source.value, str) or not source.value:
            return Change(source.start, source.end, json.dumps(code, ensure_ascii=escape))
        items = list(self._members(source.start))
        spelled = {item.value: self.text[item.start : item.end] for item in items}
        separator = "," + self.text[source.start + 1 : items[0].start]
        if len(items) > 1:
            separator = self.text[items[0].end : items[1].start]
        lines = _LINES.findall(code)
        new = (spelled.get(line) or json.dumps(line, ensure_ascii=escape) for line in lines)
        return Change(items[0].start, items[-1].end, separator.join(new))


def _language(metadata: Any, *places: tuple[str, ...]) -> str:
    """What the first of the places holds that names one."""
    for keys in places:
        value = metadata
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if value and isinstance(value, str):
            return value
    return ""
