"""The rules. Each module here defines one `RULE`, and is found by being here."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from torchmend_codemods.analysis.facts import Facts
from torchmend_codemods.analysis.sites import site_offsets
from torchmend_codemods.errors import unknown_choice
from torchmend_codemods.findings import Finding


class Rule(NamedTuple):
    name: str
    summary: str
    why: str
    before: str  # A whole program, which the tests rewrite and compare with `after`.
    after: str  # Empty where the rule only reports.
    held_back: str
    find: Callable[[Facts], Iterable[Finding]]
    # Where in a text the rule may apply. A file in which no rule may is not even parsed.
    offsets: Callable[[str], Iterator[int]] = site_offsets

    def markdown(self) -> str:
        """The rule's page, for `explain` and the reference."""
        from inspect import cleandoc

        parts = [f"## {self.name}", f"{self.summary}.", cleandoc(self.why)]
        for title, code in (("Before", self.before), ("After", self.after)):
            if code:
                parts += [
                    f"{title if self.after else 'Example'}:",
                    f"```python\n{cleandoc(code)}\n```",
                ]
        return "\n\n".join([*parts, f"**Held back:** {cleandoc(self.held_back)}"])


@cache
def all_rules() -> dict[str, Rule]:
    files = (name for name in os.listdir(__path__[0]) if not name.startswith("_"))
    modules = (f"{__name__}.{name[:-3]}" for name in files if name.endswith(".py"))
    rules: list[Rule] = [importlib.import_module(module).RULE for module in modules]
    return {rule.name: rule for rule in sorted(rules, key=lambda rule: rule.name)}


def check_rule_names(names: frozenset[str]) -> None:
    if unknown := names - all_rules().keys():
        raise unknown_choice("rule", min(unknown), all_rules())
