"""A Jupyter notebook as one program, changed without reformatting its JSON."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchmend_codemods.documents.magics import mask_magics
from torchmend_codemods.documents.script import Document
from torchmend_codemods.edits import Change, splice
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import LINE_END

# A statement between cells keeps neighbouring writes from sharing a block across them.
_CELL_BREAK = "\npass\n"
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
    offset: int
    line: int


class Notebook(Document):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._cells: list[_Cell] = []
        parts: list[str] = []
        offset, line = 0, 1
        try:
            for number, source in self._code_cells():
                code = mask_magics("".join(source.value)) + _CELL_BREAK
                self._cells.append(_Cell(number, source, offset, line))
                parts.append(code)
                offset, line = offset + len(code), line + len(LINE_END.findall(code))
        except (json.JSONDecodeError, RecursionError) as error:
            raise SourceError(f"broken notebook: invalid JSON: {error}") from None
        except (KeyError, TypeError, AttributeError):
            raise SourceError("broken notebook: it has no cells in nbformat 4") from None
        self.code = "".join(parts)
        blank = _CELL_BREAK.replace("pass", "    ")
        self.shown = "".join("".join(cell.source.value) + blank for cell in self._cells)

    def _code_cells(self) -> Iterator[tuple[int, _Member]]:
        metadata = json.loads(self.text).get("metadata") or {}
        language = (metadata.get("kernelspec") or {}).get("language") or "python"
        if not language.lower().startswith(("python", "ipython")):
            return
        cells = self._fields(self.text.index("{"))["cells"]
        if not isinstance(cells.value, list):
            raise TypeError
        for number, cell in enumerate(self._members(cells.start), 1):
            if cell.value["cell_type"] == "code":
                yield number, self._fields(cell.start)["source"]

    def _members(self, start: int) -> Iterator[_Member]:
        """The items of the array, or the keys and values of the object, that opens at `start`."""
        end = start + 1
        while (gap := _FILLER.match(self.text, end)) and self.text[gap.end()] not in "]}":
            value, end = _decode(self.text, gap.end())
            yield _Member(value, gap.end(), end)

    def _fields(self, start: int) -> dict[str, _Member]:
        members = self._members(start)
        return {key.value: value for key, value in zip(members, members, strict=True)}

    def locate(self, line: int) -> tuple[int | None, int]:
        cell = self._cells[bisect_right(self._cells, line, key=lambda cell: cell.line) - 1]
        return cell.number, line - cell.line + 1

    def text_changes(self, changes: Sequence[Change]) -> list[Change]:
        by_cell = defaultdict(list)
        for start, end, text in changes:
            at = bisect_right(self._cells, start, key=lambda cell: cell.offset) - 1
            offset = self._cells[at].offset
            by_cell[at].append(Change(start - offset, end - offset, text))
        escape = self.text.isascii()
        return [self._respell(self._cells[at].source, own, escape) for at, own in by_cell.items()]

    def _respell(self, source: _Member, changes: list[Change], escape: bool) -> Change:
        code = splice("".join(source.value), changes)
        if isinstance(source.value, str):
            return Change(source.start, source.end, json.dumps(code, ensure_ascii=escape))
        items = list(self._members(source.start))
        spelled = {item.value: self.text[item.start : item.end] for item in items}
        separator = "," + self.text[source.start + 1 : items[0].start]
        if len(items) > 1:
            separator = self.text[items[0].end : items[1].start]
        lines = _LINES.findall(code)
        new = (spelled.get(line) or json.dumps(line, ensure_ascii=escape) for line in lines)
        return Change(items[0].start, items[-1].end, separator.join(new))
