"""Counts by rule and by cause."""

from __future__ import annotations

from collections import Counter

from torchmend.reports import Report
from torchmend.summary import by_cause


def render(report: Report) -> str:
    findings = [entry.finding for entry in report.entries]
    rules = Counter((finding.rule, finding.safety.value) for finding in findings).most_common()
    lines = [f"{number:6}  {safety:6}  {rule}" for (rule, safety), number in rules]
    causes = by_cause(finding for finding in findings if finding.cause)
    return "\n".join([*["By rule:"] * bool(lines), *lines, *["By cause:"] * bool(causes), *causes])
