"""Findings for a person, grouped so that each cause is one decision."""

from __future__ import annotations

from click import style

from torchmend.reports import Report
from torchmend.terminal import SAFETY_COLORS, count, printable


def render(report: Report) -> str:
    badges = {level: style(f"[{level.value}]", fg=color) for level, color in SAFETY_COLORS.items()}
    lines = []
    for title, group in report.groups():
        lines.append(style(f"{title}: {count(sum(e.sites for e in group), 'site')}", bold=True))
        assumptions = dict.fromkeys(entry.assumption for entry in group if entry.assumption)
        lines += [f"  --unsafe assumes that {assumption}." for assumption in assumptions]
        lines.append(f"  {group[0].finding.advice}")
        for entry in group:
            finding = entry.finding
            place, message = printable(entry.location), printable(entry.reason)
            lines.append(f"{place}: {finding.rule} {badges[finding.safety]}{entry.mark} {message}")
        lines.append("")
    return "\n".join(lines)
