"""What rules report. Everything here is immutable and can cross a process boundary."""

from __future__ import annotations

from enum import Enum
from typing import Literal, NamedTuple

from torchmend_codemods.edits import Edit

Form = Literal["copy", "set", "append", "guarded", "only"]


class Safety(str, Enum):
    SAFE = "safe"
    REPAIR = "repair"
    UNSAFE = "unsafe"
    MANUAL = "manual"

    @property
    def is_default(self) -> bool:
        return self in (Safety.SAFE, Safety.REPAIR)


class Fix(NamedTuple):
    """One way to rewrite a site. Any subset of a source's fixes can be applied together.

    The findings of one statement carry equal fixes, so that the statement changes as a whole.
    """

    safety: Safety
    edits: tuple[Edit, ...]
    form: Form = "only"
    assumption: str = ""  # What an unsafe fix rests on, worded to follow "Assumes that".


class Finding(NamedTuple):
    """One site. Lines and columns count from 1, in characters; the end column is exclusive."""

    rule: str
    line: int
    column: int
    end_line: int
    end_column: int
    message: str  # The reason, naming the user's code.
    advice: str  # What to do. The same for every finding of a cause.
    cause: str  # A short name that groups what is held back; empty for a default fix.
    fixes: tuple[Fix, ...]  # The best comes first; empty for a manual finding.
    statement_lines: tuple[int, int]  # First and last line of the statement, or of its header.
    advisory: bool = False  # Only counted in summaries; does not affect the exit status.
    traced: bool = False  # The verdict rests on a trace.

    @property
    def safety(self) -> Safety:
        return self.fixes[0].safety if self.fixes else Safety.MANUAL

    def chosen_fix(self, unsafe: bool = False, assign: Form | None = None) -> Fix | None:
        """The fix that a batch run applies, given `--unsafe` and `--assign`."""
        if not unsafe:
            return self.fixes[0] if self.safety.is_default else None
        wanted = assign if self.safety is Safety.UNSAFE else None
        preferred = (fix for fix in self.fixes if fix.form == wanted)
        return next(preferred, self.fixes[0] if self.fixes else None)
