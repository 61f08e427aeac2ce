"""A summary that fits in a pull request's description."""

from __future__ import annotations

import re
from collections import Counter

from torchmend.reports import Entry, Report
from torchmend.terminal import count, printable
from torchmend_codemods import Safety

# GitHub allows 65,536 characters.
_BUDGET, _MAX_ERRORS = 50_000, 20


def render(report: Report) -> str:
    levels = Counter(entry.finding.safety for entry in report.entries)
    files = count(len({entry.path for entry in report.entries}), "file")
    lines = ["## torchmend", "", f"{count(len(report.entries), 'site')} in {files}."]
    if report.unlisted:
        lines[-1] += f" Left alone: {count(report.unlisted, 'unknown receiver')}."
    if levels:
        lines += ["", "| Safety | Sites |", "|---|--:|"]
        lines += [f"| {level.value} | {levels[level]} |" for level in Safety if levels[level]]
    groups = report.groups()
    for title, group in groups:
        sites = sum(entry.sites for entry in group)
        lines += ["", f"### {title} ({sites})", "", group[0].finding.advice, ""]
        lines += ["<details><summary>Sites</summary>", "", *_items(group, _BUDGET // len(groups))]
        lines += ["", "</details>"]
    if report.errors:
        lines += ["", f"### Not processed ({len(report.errors)})", ""]
        lines += [f"- {_code(path)}: {_code(cause)}" for path, cause in report.errors[:_MAX_ERRORS]]
    return "\n".join(lines)


def _items(group: list[Entry], budget: int) -> list[str]:
    items: list[str] = []
    for entry in group:
        finding = entry.finding
        label = f"{_code(entry.location)} {finding.rule}, {finding.safety.value}{entry.mark}"
        item = f"- {label}: {_prose(entry.reason)}"
        if (budget := budget - len(item) - 1) < 0:
            return [*items, f"- and {len(group) - len(items)} more"]
        items.append(item)
    return items


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return fence + padding + printable(text) + padding + fence


def _prose(message: str) -> str:
    """Keep the message's code spans, and escape all that Markdown would read outside them."""
    parts = printable(message).split("`")
    return "".join(
        _code(part) if at % 2 and part else re.sub(r"([\\*_\[\]<>|&~#@!$])", r"\\\1", part)
        for at, part in enumerate(parts)
    )
