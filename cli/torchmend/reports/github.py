"""Workflow commands, which GitHub Actions shows as annotations."""

from __future__ import annotations

from torchmend.reports import Report, repository_path
from torchmend.terminal import printable


def render(report: Report) -> str:
    lines = []
    for entry in report.statements():
        finding, region = entry.finding, entry.region
        properties = {
            "file": repository_path(entry.path),
            "line": region.line,
            "col": region.column,
            "endLine": region.end_line,
            "title": f"torchmend {finding.rule} ({finding.safety.value}){entry.mark}",
        }
        lines.append(
            _command("notice" if finding.advisory else "warning", properties, entry.explanation)
        )
    lines += [
        _command("error", {"file": repository_path(path)}, message)
        for path, message in report.errors
    ]
    return "\n".join(lines)


def _command(level: str, properties: dict[str, object], message: str) -> str:
    pairs = (
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
    )
    return f"::{level} {','.join(pairs)}::{_escape(message)}"


def _escape(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
