"""Which instruction of the user's code is which site."""

from __future__ import annotations

import dis
import json
import os
import time
from types import CodeType
from typing import Any, NamedTuple

_PATIENCE = 300  # Seconds.


class Site(NamedTuple):
    numbers: tuple[int, ...]  # Several where the interpreter knows only the statement.
    kind: str


class Code:
    """The sites of one code object."""

    def __init__(self, code: CodeType, points: list[tuple[int, str, str, int, int]]) -> None:
        self.code = code  # Keeps its id from being reused.
        self.at_offset: dict[int, Site] = {}
        self.lines: set[int] = set()
        self.slot_at_line: dict[int, Site] = {}
        instructions = list(dis.get_instructions(code)) if "data" in code.co_names else []
        starts = dict(dis.findlinestarts(code))
        own_lines = set(starts.values())
        for number, _, kind, first, last in points:
            if kind == "slot" and own_lines.intersection(range(first, last + 1)):
                self.slot_at_line.update(
                    dict.fromkeys(range(first, last + 1), Site((number,), kind))
                )
        line, start = 0, 0
        for instruction, following in zip(instructions, instructions[1:]):
            line = starts.get(instruction.offset) or line
            if instruction.argval == "data" and instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
                self._add(instruction, line, range(start, following.offset), points)
            if instruction.opname != "EXTENDED_ARG":
                start = following.offset

    def _add(self, instruction: Any, line: int, offsets: range, points: list[Any]) -> None:
        stores = instruction.opname == "STORE_ATTR"
        found = [p for p in points if p[3] <= line <= p[4] and p[2] != "slot"]
        at = getattr(instruction, "positions", None)
        if at and at.end_col_offset is not None:
            found = [p for p in found if p[1] == f"{at.end_lineno}:{at.end_col_offset}"]
        else:
            found = [p for p in found if (p[2] == "assign") == stores]
        # The store that ends `x.data += v` belongs to its load.
        if found and stores == (found[0][2] == "assign"):
            kinds = {point[2] for point in found}
            site = Site(
                tuple(point[0] for point in found), kinds.pop() if len(kinds) == 1 else "read"
            )
            self.at_offset.update(dict.fromkeys(offsets, site))
            self.lines.update(range(found[0][3], found[0][4] + 1))


class Plan:
    def __init__(self, folder: str) -> None:
        path, deadline = os.path.join(folder, "plan.json"), time.monotonic() + _PATIENCE
        # torchmend reads the project while this process imports torch.
        while not os.path.exists(path) and os.path.isdir(folder) and time.monotonic() < deadline:
            time.sleep(0.01)
        with open(path) as file:
            plan = json.load(file)
        self.signs: list[str] = plan["signs"]
        self.size = 0
        self._points: dict[str, list[Any]] = {}
        for path, points in plan["files"].items():
            self._points[path] = [(self.size + at, *point) for at, point in enumerate(points)]
            self.size += len(points)
        self.foreign: set[str] = set()  # File names with nothing to record.
        self._codes: dict[int, Code] = {}

    def of(self, code: CodeType) -> Code | None:
        if code.co_filename in self.foreign:
            return None
        known = self._codes.get(id(code))
        if known is None:
            points = self._points.get(os.path.realpath(code.co_filename))
            if points is None:
                self.foreign.add(code.co_filename)
                return None
            known = self._codes[id(code)] = Code(code, points)
        return known if known.at_offset or known.slot_at_line else None
