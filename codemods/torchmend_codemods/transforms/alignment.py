"""Keeps continuation lines under the bracket that they were aligned with."""

from __future__ import annotations

from collections import defaultdict

from torchmend_codemods.edits import Change, ToCall
from torchmend_codemods.source import Source
from torchmend_codemods.transforms.lexemes import LEXEME


def realignments(source: Source, edits: list[Change | ToCall]) -> list[Change]:
    by_line: dict[int, list[Change]] = defaultdict(list)
    for edit in edits:
        if isinstance(edit, ToCall):
            edit = Change(*edit.operator, ".detach()" * edit.detach + f".{edit.method}(")
        line = source.line_at(edit.start)
        if "\n" not in edit.text and source.line_at(edit.end) == line:
            by_line[line].append(edit)
    moved: list[Change] = []
    reached = 0
    for line in sorted(by_line):
        start = min(change.end for change in by_line[line])
        if start >= reached:
            reached = _follow(source, start, by_line, moved)
    spans = [edit for edit in edits if source.line_at(edit.start) != source.line_at(edit.end)]
    replaced = [edit for edit in spans if isinstance(edit, Change)]
    return [m for m in moved if not any(r.start <= m.start <= r.end for r in replaced)]


def _follow(
    source: Source, start: int, by_line: dict[int, list[Change]], moved: list[Change]
) -> int:
    """Shift the lines inside the brackets that open after `start` on its line."""
    text, line_shift = source.text, 0
    brackets: list[tuple[int, int, int]] = []  # Column, its shift, and the shift of its line.
    for lexeme in LEXEME.finditer(text, start):
        if lexeme["opening"]:
            line, column = source.position(lexeme.start())
            changes = (c for c in by_line.get(line, ()) if c.end <= lexeme.start())
            growth = sum(len(change.text) - (change.end - change.start) for change in changes)
            is_last = not text[lexeme.end() : source.line_end(line)].partition("#")[0].strip()
            brackets.append((len(text) if is_last else column, line_shift + growth, line_shift))
        elif lexeme["closing"]:
            del brackets[-1:]
        elif (indent := lexeme["indent"]) is not None:
            if not brackets:
                return lexeme.start()
            column, aligned, hanging = brackets[-1]
            line_shift = aligned if len(indent) >= column else hanging
            # The last space is replaced too, to keep the change apart from one that follows it.
            spaces = 1 + max(-line_shift, 0)
            if line_shift and indent.endswith(" " * spaces):
                end = lexeme.end()
                moved.append(Change(end - spaces, end, " " * (spaces + line_shift)))
    return len(text)
