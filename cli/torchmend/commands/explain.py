"""`torchmend explain`."""

from __future__ import annotations

from rich.markdown import Markdown
from rich.table import Table

from torchmend.preview import make_console
from torchmend_codemods.errors import unknown_choice
from torchmend_codemods.rules import all_rules


def run(name: str | None) -> int:
    rules, console = all_rules(), make_console("auto")
    if name is None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        for rule in rules.values():
            table.add_row(rule.name, rule.summary)
        console.print(table)
        console.print("\nRun `torchmend explain RULE` for the details.")
    elif name in rules:
        console.print(Markdown(rules[name].markdown(), code_theme="ansi_dark"))
    else:
        raise unknown_choice("rule", name, rules)
    return 0
