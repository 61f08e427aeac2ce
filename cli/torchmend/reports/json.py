"""Findings for programs."""

from __future__ import annotations

import json

from torchmend.reports import Report


def render(report: Report) -> str:
    findings = [
        {
            "path": entry.path,
            "cell": entry.cell,
            "line": (finding := entry.finding).line,
            "column": finding.column,
            "end_line": finding.end_line,
            "end_column": finding.end_column,
            "rule": finding.rule,
            "safety": finding.safety.value,
            "traced": finding.traced,
            "message": finding.message,
            "cause": finding.cause or None,
            "assumption": entry.assumption or None,
            "advice": finding.advice,
        }
        for entry in report.entries
    ]
    errors = [{"path": path, "message": message} for path, message in report.errors]
    return json.dumps({"findings": findings, "errors": errors}, indent=2)
