"""The small programs in fixtures/guards. fixtures/README.md describes the format."""

import difflib
import re
from pathlib import Path
from typing import NamedTuple

from cases import FIXTURES
from commands import write
from torchmend_codemods import migrate


class Guard(NamedTuple):
    table: Path
    title: str
    head: str  # What every program of the table starts with.
    code: str
    expected: str

    @property
    def name(self):
        return f"{self.table.stem}: {self.title}"

    def files(self):
        main, *others = re.split(r"^# file: (.+)\n", self.code, flags=re.MULTILINE)
        return {"main.py": self.head + main, **dict(zip(others[::2], others[1::2], strict=True))}

    def lay_out(self, folder):
        return write(folder, {"pyproject.toml": "", **self.files()})

    def record(self, expected):
        head, guards = read(self.table)
        guards = [g._replace(expected=expected) if g.title == self.title else g for g in guards]
        entries = (f"### {g.title}\n{g.code}---\n{g.expected}" for g in guards)
        self.table.write_text(head + "\n".join(entries))


def read(table):
    head, *parts = re.split(r"^### (.+)\n", table.read_text(), flags=re.MULTILINE)
    guards = []
    for title, entry in zip(parts[::2], parts[1::2], strict=True):
        code, _, expected = f"{entry.rstrip()}\n".partition("\n---\n")
        guards.append(Guard(table, title, head, f"{code.rstrip()}\n", expected))
    return head, guards


GUARDS = [guard for table in sorted(FIXTURES.glob("guards/*.txt")) for guard in read(table)[1]]


def changed_lines(before, after):
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm="")
    return [line for line in list(lines)[2:] if not line.startswith("@@") and line[1:].strip()]


def outcome(guard, folder):
    """What becomes of the guard's main.py, which is laid out in `folder`."""
    path, before = folder / "main.py", guard.files()["main.py"]
    default, findings = migrate(before, path=path)
    lines = changed_lines(before, default)
    held = [each for each in findings if not each.safety.is_default]
    lines += dict.fromkeys(f"{f.safety.value} ({f.cause}): {f.message}" for f in held)
    if any(each.fixes for each in held):
        opted = migrate(before, path=path, unsafe=True).source
        lines += [f"unsafe {line}" for line in changed_lines(default, opted) if line[0] == "+"]
    choices = (", ".join(fix.form for fix in each.fixes) for each in findings if each.fixes[1:])
    lines += dict.fromkeys(f"offers {forms}" for forms in choices)
    return "\n".join(lines or ["nothing"]) + "\n"
