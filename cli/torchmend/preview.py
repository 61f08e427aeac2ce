"""The diff as a terminal shows it."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from torchmend.hunks import Hunk, Run, hunks
from torchmend.terminal import SAFETY_COLORS, TRACED, printable, wants_color
from torchmend_codemods import Finding, Safety
from torchmend_codemods.documents import Document
from torchmend_codemods.edits import Change, splice
from torchmend_codemods.findings import Fix
from torchmend_codemods.source import LINE

_WORD = re.compile(r"\.?\w+|[^\w\s]")
_MAX_WORDS = 600
_COLORS = {"-": "red", "+": "green", " ": "dim"}
_CHANGED_WORDS = {"-": "bold bright_white on dark_red", "+": "bold bright_white on dark_green"}


def make_console(color: str) -> Console:
    colored = wants_color(color, sys.stdout)
    return Console(
        force_terminal=colored or None,
        color_system="256" if colored else None,
        no_color=not colored,
        highlight=False,
        markup=False,
        emoji=False,
    )


class Preview:
    def __init__(self, color: str) -> None:
        self._console = make_console(color)
        self._width = max(self._console.width, 30)
        self._syntax = Syntax("", Syntax("", "python").lexer or "python", theme="ansi_dark")
        self._bar, self._rule = "│─" if self._console.encoding.startswith("utf") else "|-"

    def show(
        self,
        shown: str,
        document: Document,
        changes: Sequence[Change],
        applied: Sequence[tuple[Finding, Fix]],
    ) -> None:
        """`applied` is in source order."""
        changes = document.shown_changes(changes)
        old, new = LINE.findall(document.shown), LINE.findall(splice(document.shown, changes))
        title = Text.assemble((self._rule * 2 + " ", "blue"), (printable(shown), "bold"), " ")
        title.append(self._rule * (self._width - title.cell_len), "blue")
        rows, digits = [title], len(str(len(new)))
        for hunk in hunks(document.shown, changes, LINE):
            first, last = (
                bisect_left(applied, n + 1, key=_line) for n in (hunk.old.start, hunk.old.stop)
            )
            rows += self._heading(document, hunk, applied[first:last], digits)
            rows += [*self._lines(document, hunk, old, new, digits), Text()]
        for row in rows:
            self._console.print(row, soft_wrap=True)

    def _heading(
        self, document: Document, hunk: Hunk, applied: Sequence[tuple[Finding, Fix]], digits: int
    ) -> Iterator[Text]:
        margin, cell = " " * (2 * digits + 3), document.locate(hunk.runs[0].old.start + 1)[0]
        labels = [Text(f"cell {cell}", "bold")] if cell else []
        kinds = ((finding.rule, fix.safety, finding.traced) for finding, fix in applied)
        for rule, safety, traced in dict.fromkeys(kinds):
            badge = (safety.value, f"bold {SAFETY_COLORS[safety]}")
            labels.append(Text.assemble((rule, "bold"), " ", badge, TRACED * traced))
        paragraphs = [
            Text(", ").join(labels) if applied else Text("needed by the fixes nearby", "dim")
        ]
        first_of_fix = {
            fix: finding for finding, fix in reversed(applied) if fix.safety is not Safety.SAFE
        }
        notes = {}
        for fix, finding in reversed(first_of_fix.items()):
            notes[printable(finding.message) + "."] = SAFETY_COLORS[fix.safety]
        for fix in first_of_fix:
            if fix.assumption:
                notes[f"Assumes that {fix.assumption}."] = "italic yellow"
        for paragraph in (*paragraphs, *(Text(note, style) for note, style in notes.items())):
            for line in paragraph.wrap(self._console, self._width - len(margin)):
                yield Text(margin) + line

    def _lines(
        self, document: Document, hunk: Hunk, old: list[str], new: list[str], digits: int
    ) -> Iterator[Text]:
        cells = {document.locate(run.old.start + 1)[0] for run in hunk.runs}
        room = self._width - 2 * digits - 5
        lines = [old[at] for at in hunk.old] + [new[at] for at in hunk.new]
        margin = _spare_indent([_plain(line) for line in lines], room)
        for changed, run in hunk.rows():
            before = [self._colored(old[at], margin) for at in run.old]
            after = [self._colored(new[at], margin) for at in run.new if changed]
            _mark_words(before, after)
            numbers = _Numbers(document, run, digits)
            for at, text in enumerate(before):
                if changed:
                    yield from self._fold(numbers.gutter(at, None), "-", text, room)
                elif document.locate(run.old[at] + 1)[0] in cells:
                    yield from self._fold(numbers.gutter(at, at), " ", text, room)
            for at, text in enumerate(after):
                yield from self._fold(numbers.gutter(None, at), "+", text, room)

    def _colored(self, line: str, margin: int) -> Text:
        # One line at a time, since a hunk may begin inside a string.
        text = self._syntax.highlight(_plain(line)[margin:])
        text.rstrip()
        return text

    def _fold(self, gutter: str, sign: str, text: Text, room: int) -> Iterator[Text]:
        parts = [text]
        if text.cell_len > room:
            start = len(text.plain) - len(text.plain.lstrip())
            code, indent = text[start:], min(start, room // 3)
            folded = code.wrap(self._console, room - indent - 2, overflow="fold", no_wrap=False)
            parts = [Text(" " * (indent + 2 * bool(at))) + part for at, part in enumerate(folded)]
        for at, part in enumerate(parts):
            numbers = " " * len(gutter) if at else gutter
            yield Text.assemble((f"{numbers} {self._bar}{sign} ", _COLORS[sign]), part)


def _plain(line: str) -> str:
    return printable(line.rstrip()).expandtabs(4)


def _spare_indent(lines: list[str], room: int) -> int:
    """The indentation that all lines share, where dropping it saves folding some."""
    shared = min((len(line) - len(line.lstrip()) for line in lines if line), default=0)
    return shared if max(map(len, lines)) > room else 0


class _Numbers:
    """The line numbers of a run. A notebook shows only the old ones, counted within the cell."""

    def __init__(self, document: Document, run: Run, digits: int) -> None:
        self._document, self._run, self._digits = document, run, digits

    def gutter(self, old: int | None, new: int | None) -> str:
        cell, line = self._document.locate(self._run.old.start + (old or 0) + 1)
        left = "" if old is None else line
        right = "" if new is None or cell else self._run.new[new] + 1
        return f"{left:>{self._digits}} {right:>{self._digits}}"


def _line(applied: tuple[Finding, Fix]) -> int:
    return applied[0].line


def _mark_words(before: list[Text], after: list[Text]) -> None:
    """Highlight the words that differ. Indentation does not count."""
    sides = [[(t, m) for t in texts for m in _WORD.finditer(t.plain)] for texts in (before, after)]
    if not after or max(map(len, sides)) > _MAX_WORDS:
        return
    old, new = ([match[0] for _, match in side] for side in sides)
    for tag, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for sign, words in (("-", sides[0][a:b]), ("+", sides[1][c:d])) if tag != "equal" else ():
            for (text, word), following in zip(words, [*words[1:], None], strict=False):
                end = following[1].start() if following and following[0] is text else word.end()
                text.stylize(_CHANGED_WORDS[sign], word.start(), end)
