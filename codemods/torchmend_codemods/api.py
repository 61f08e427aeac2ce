"""The Python API."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from torchmend_codemods import engine
from torchmend_codemods.analysis.facts import Analysis
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.edits import splice
from torchmend_codemods.findings import Finding
from torchmend_codemods.repository import evidence_root, forget
from torchmend_codemods.rules import check_rule_names
from torchmend_codemods.settings import Settings
from torchmend_codemods.source import check_syntax

_BOM = "\ufeff"


class Migration(NamedTuple):
    source: str  # The new source.
    findings: list[Finding]  # All of them, fixed or not, at their positions in the old source.


def migrate(
    source: str,
    *,
    path: str | os.PathLike[str] | None = None,
    unsafe: bool = False,
    assign: Literal["copy", "set"] | None = None,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
    tensors: Iterable[str] = (),
    not_tensors: Iterable[str] = (),
) -> Migration:
    """Rewrite `source` and return it with the findings. No file is written.

    With `path`, the project around that file serves as evidence; without it, only `source` does.
    The other arguments mean what the command line's options and settings of those names mean.
    Raises `SourceError` for source that cannot be parsed, and `TorchmendError` for an unknown rule.
    """
    settings = Settings(*map(frozenset, (select, ignore, tensors, not_tensors)))
    check_rule_names(settings.select | settings.ignore)
    file = "<source>" if path is None else os.path.realpath(path)
    forget()
    project = Project(None if path is None else evidence_root(file, os.getcwd()))
    code = source.removeprefix(_BOM)
    check_syntax(code)
    findings = engine.find(code, file, Analysis(project), settings)
    fixes = filter(None, (finding.chosen_fix(unsafe, assign) for finding in findings))
    bom = _BOM * source.startswith(_BOM)
    return Migration(
        bom + splice(code, engine.apply(code, fixes, None if path is None else file)), findings
    )
