"""Write the rule reference and the guide's picture from the product itself."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from torchmend_codemods.rules import all_rules

DOCS = Path(__file__).parent
COLUMNS = 92


def rule_reference():
    rules = all_rules().values()
    rows = (f"| [{rule.name}](#{rule.name}) | {rule.summary} |" for rule in rules)
    parts = [
        "# Rules",
        "`make docs` writes this page from the rules. `torchmend explain RULE` prints one entry.",
        "\n".join(["| Rule | What it does |", "|---|---|", *rows]),
        *(rule.markdown() for rule in rules),
    ]
    return "\n\n".join(parts) + "\n"


def picture(folder):
    command = ["diff", "--color", "always", "main.py"]
    output = subprocess.run(
        [sys.executable, "-m", "torchmend", *command],
        cwd=shutil.copytree(DOCS.parent / "fixtures/legacy", Path(folder, "legacy")),
        env={**os.environ, "COLUMNS": str(COLUMNS)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=True,
    ).stdout
    with open(os.devnull, "w") as nowhere:
        console = Console(record=True, width=COLUMNS, file=nowhere)
        console.print(Text.from_ansi(output.rstrip()))
    svg = console.export_svg(title="torchmend diff main.py", theme=MONOKAI, unique_id="preview")
    # The picture loads no font from elsewhere, and keeps its spaces in every viewer.
    svg = re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


if __name__ == "__main__":
    (DOCS / "rules.md").write_text(rule_reference())
    with tempfile.TemporaryDirectory() as scratch:
        (DOCS / "preview.svg").write_text(picture(scratch))
