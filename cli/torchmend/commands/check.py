"""`torchmend check`."""

from __future__ import annotations

import importlib

from torchmend.options import Options
from torchmend.processing import Outcome, Result, process
from torchmend.reports import Report, entries
from torchmend.summary import command, in_batch, summary
from torchmend.terminal import complain, count, say
from torchmend.writing import replace_content
from torchmend_codemods import SourceError
from torchmend_codemods.documents import decode_document
from torchmend_codemods.source import Source
from torchmend_codemods.suppression import after_comments, ignore_comments


def run(
    options: Options, form: str, statistics: bool, show_unknown: bool, add_ignores: bool
) -> int:
    outcome = process(options, rewrites=False)
    if add_ignores:
        outcome = _add_ignores(outcome, options)
    found = entries(outcome.results)
    is_selected = any(
        entry.finding.advisory and entry.finding.rule in ",".join(options.select) for entry in found
    )
    lists_all = show_unknown or is_selected or form == "json"
    listed = [entry for entry in found if lists_all or not entry.finding.advisory]
    errors = [(result.task.shown, result.error) for result in outcome.errors]
    report = Report(listed, errors, len(found) - len(listed))
    is_text = form == "text"
    if not (statistics and is_text):
        _print(form, report, options)
    if statistics:
        _print("statistics", report, options, err=not is_text)
    text = summary(
        outcome, options, in_batch(options), "can be fixed", command("diff", options), False
    )
    say(text, options.color, err=not is_text)
    return 2 if errors else int(any(not entry.finding.advisory for entry in found))


def _print(form: str, report: Report, options: Options, err: bool = False) -> None:
    if text := importlib.import_module(f"torchmend.reports.{form}").render(report):
        say(text, options.color, err)


def _add_ignores(outcome: Outcome, options: Options) -> Outcome:
    """Mark the findings, and return those that remain."""
    results = [_mark(result) if result.findings else result for result in outcome.results]
    before, after = (len(entries(each)) for each in (outcome.results, results))
    say(f"Marked {count(before - after, 'site')} with an ignore comment.", options.color, err=True)
    return outcome._replace(results=results)


def _mark(result: Result) -> Result:
    document = result.document
    assert document
    source, path = Source(document.code), result.task.path
    changes = ignore_comments(source, (f for f in result.findings if not f.advisory), path)
    if not changes:
        return result
    try:
        content = document.rewritten(changes)
        replace_content(path, document.content, content)
    except SourceError as error:
        complain(f"{result.task.shown}: {error}")
        return result._replace(error=str(error))
    left = tuple(after_comments(source, f, changes) for f in result.findings if f.advisory)
    return result._replace(document=decode_document(path, content), findings=left)
