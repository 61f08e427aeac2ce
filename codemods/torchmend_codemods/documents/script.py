"""A Python file, decoded as the interpreter would, with its line ends as they are."""

from __future__ import annotations

import io
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

from torchmend_codemods.edits import Change, splice
from torchmend_codemods.errors import SourceError


class Region(NamedTuple):
    line: int
    column: int
    end_line: int
    end_column: int


class Document:
    """`text` is the whole file. `code` is the Python in it, which findings and changes refer to.

    `shown` has the same offsets as `code`, with all that was hidden from the parser put back.
    """

    def __init__(self, content: bytes) -> None:
        self.content = content
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
            self.text = self.code = self.shown = content.decode(encoding)
        except (SyntaxError, UnicodeError, LookupError) as error:
            advice = "save it as UTF-8, or declare its encoding in a coding comment"
            raise SourceError(f"wrong encoding: {error} ({advice})") from None
        self.encoding = encoding

    def locate(self, line: int) -> tuple[int | None, int]:
        """The cell of a line of `code`, and its number there."""
        return None, line

    def column(self, line: int, column: int) -> int:
        """Where the user sees a column of `code`."""
        return column

    def region(self, line: int, column: int, end_line: int, end_column: int) -> Region:
        """The part of the file that holds this part of `code`."""
        return Region(line, column, end_line, end_column)

    def is_behind_magic(self, first: int, last: int) -> bool:
        """Whether a magic runs the code in these lines, so that no fix may go there."""
        return False

    def shown_changes(self, changes: Sequence[Change]) -> Sequence[Change]:
        """The changes to `shown` that make `changes` to `code`."""
        return changes

    def text_changes(self, changes: Sequence[Change]) -> Sequence[Change]:
        """The changes to `text` that make `changes` to `code`."""
        return changes

    def rewritten(self, changes: Sequence[Change]) -> bytes:
        """The file after `changes` to `code`."""
        if self.text.encode(self.encoding, "replace") != self.content:
            raise SourceError(f"{self.encoding} would change bytes outside the rewritten code")
        return splice(self.text, self.text_changes(changes)).encode(self.encoding)
