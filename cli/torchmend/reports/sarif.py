"""SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
from importlib.metadata import version
from textwrap import shorten
from urllib.parse import quote

from torchmend.reports import Entry, Report, repository_path
from torchmend_codemods.rules import all_rules

_MAX_DESCRIPTION = 1000  # GitHub allows 1,024 characters.


def render(report: Report) -> str:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": shorten(rule.why, _MAX_DESCRIPTION)},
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
    region = dict(
        zip(("startLine", "startColumn", "endLine", "endColumn"), entry.region, strict=True)
    )
    return {
        "ruleId": finding.rule,
        "level": "note" if finding.advisory else "warning",
        "message": _message(entry.explanation + " This rests on a trace." * finding.traced),
        "locations": [_location(entry.path, region)],
        "properties": {
            "safety": finding.safety.value,
            "cause": finding.cause,
            "traced": finding.traced,
        },
    }


def _message(text: str) -> dict[str, str]:
    # SARIF reads `[text](target)` as a link, even in plain text.
    if "](" in text:
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": text}


def _location(path: str, region: dict[str, int] | None = None) -> dict[str, object]:
    physical: dict[str, object] = {
        "artifactLocation": {"uri": quote(os.fsencode(repository_path(path)))}
    }
    return {"physicalLocation": physical | ({"region": region} if region else {})}
