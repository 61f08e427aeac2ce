"""SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
from importlib.metadata import version
from urllib.parse import quote

from torchmend.reports import Entry, Report
from torchmend_codemods.rules import all_rules


def render(report: Report) -> str:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.summary},
            "help": {"text": rule.summary, "markdown": rule.markdown()},
        }
        for rule in all_rules().values()
    ]
    notifications = [
        {"level": "error", "message": _message(message), "locations": [_location(path)]}
        for path, message in report.errors
    ]
    run = {
        "tool": {"driver": {"name": "torchmend", "version": version("torchmend"), "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [
            {"executionSuccessful": not notifications, "toolExecutionNotifications": notifications}
        ],
        "results": list(map(_result, report.entries)),
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _result(entry: Entry) -> dict[str, object]:
    finding = entry.finding
    region = {
        "startLine": finding.line,
        "startColumn": finding.column,
        "endLine": finding.end_line,
        "endColumn": finding.end_column,
    }
    return {
        "ruleId": finding.rule,
        "level": "note" if finding.advisory else "warning",
        "message": _message(entry.explanation),
        "locations": [_location(entry.path, None if entry.cell else region)],
        "properties": {"safety": finding.safety.value, "cause": finding.cause},
    }


def _message(text: str) -> dict[str, str]:
    # SARIF reads `[text](target)` as a link, even in plain text.
    if "](" in text:
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": text}


def _location(path: str, region: dict[str, int] | None = None) -> dict[str, object]:
    physical: dict[str, object] = {"artifactLocation": {"uri": quote(os.fsencode(path))}}
    return {"physicalLocation": physical | ({"region": region} if region else {})}
