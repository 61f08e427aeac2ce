"""Analyses and rewrites files in memory, in several processes where that pays."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from torchmend import journal, workers
from torchmend.discovery import Task, discover, standard_input
from torchmend.notebooks import outside_magics, writable
from torchmend.options import Options
from torchmend.terminal import complain
from torchmend_codemods import Finding, SourceError, TorchmendError, engine
from torchmend_codemods.analysis.facts import Analysis
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.documents import Document, decode_document, read_document
from torchmend_codemods.edits import Change
from torchmend_codemods.errors import MagicError
from torchmend_codemods.findings import Fix
from torchmend_codemods.source import check_syntax

if TYPE_CHECKING:
    from torchmend_codemods.trace.evidence import Evidence

_FILES_PER_WORKER = 30  # With fewer, starting a process costs more than it saves.
_MEMORY = 1_100_000_000  # Bytes, past which a process lets go of what it has learned.
_PROGRESS_AFTER = 0.5  # Seconds.


class Result(NamedTuple):
    task: Task
    document: Document | None = None  # Only where there is something to report or pass on.
    findings: tuple[Finding, ...] = ()
    changes: tuple[Change, ...] = ()
    error: str = ""
    is_stale: bool = False


class Outcome(NamedTuple):
    results: list[Result]  # Only those that have something to say.
    files: int

    @property
    def errors(self) -> list[Result]:
        return [result for result in self.results if result.error]


class _Processor:
    def __init__(self, options: Options, evidence: Evidence | None, rewrites: bool) -> None:
        self._options, self._evidence, self._rewrites = options, evidence, rewrites
        self._projects: dict[str | None, Project] = {}
        self._analyses: dict[str | None, Analysis] = {}
        self._budget = _MEMORY

    def _project(self, task: Task) -> Project:
        if task.root not in self._projects:
            self._projects[task.root] = Project(task.root)
        return self._projects[task.root]

    def select(self, tasks: list[Task]) -> list[Task]:
        """Leave out the files whose text shows that no rule has anything to look at."""
        return [task for task in tasks if not self._is_idle(task)]

    def _is_idle(self, task: Task) -> bool:
        if task.is_parsed_anyway or task.error or task.content is not None:
            return False
        module = self._project(task).modules.get(task.path)
        if module is None or not module.is_readable:
            return False
        return not engine.applicable_rules(module.text, task.settings)

    def prepare(self, tasks: list[Task]) -> None:
        """Do once what each worker would do again."""
        for task in tasks:
            self._project(task).index()

    def __call__(self, task: Task) -> Result | None:
        document = None
        try:
            if task.error:
                raise SourceError(task.error)
            if task.content is None:
                document = read_document(task.path)
            else:
                document = decode_document(task.path, task.content)
            return self._analyse(task, document)
        except SourceError as error:
            return Result(task, error=describe(error, document))
        except Exception as error:
            return Result(task, error=f"left alone after an error in torchmend itself: {error!r}")

    def _analyse(self, task: Task, document: Document) -> Result | None:
        analysis, code, evidence = self._analysis(task), document.code, self._evidence
        if task.is_parsed_anyway:
            check_syntax(code)
        observations = evidence.observations(task.path, code) if evidence else None
        findings = tuple(engine.find(code, task.path, analysis, task.settings, observations))
        is_stale = bool(evidence and evidence.is_stale(task.path, code))
        if not (findings or is_stale or task.content is not None):
            return None
        findings = outside_magics(document, findings)
        try:
            changes = self._changes(task, document, findings)
        except MagicError:
            findings = writable(findings, lambda fix: document.rewritten(engine.apply(code, [fix])))
            changes = self._changes(task, document, findings)
        return Result(task, document, findings, changes, is_stale=is_stale)

    def _analysis(self, task: Task) -> Analysis:
        project = self._project(task)
        if project.footprint > self._budget:
            self._analyses.clear()
            for each in self._projects.values():
                each.forget_trees()
            gc.collect()
            # Questions that need much are asked again, so make room for those.
            self._budget = max(self._budget * 11 // 10, project.footprint + _MEMORY // 2)
        if task.root not in self._analyses:
            self._analyses[task.root] = Analysis(project)
        return self._analyses[task.root]

    def _changes(
        self, task: Task, document: Document, findings: tuple[Finding, ...]
    ) -> tuple[Change, ...]:
        fixes = chosen_fixes(findings, self._options) if self._rewrites else []
        tree = self._project(task).open(task.path, document.code).top.node if fixes else None
        changes = tuple(engine.apply(document.code, fixes, task.path, tree)) if fixes else ()
        if changes:
            document.rewritten(changes)  # Fails now, before any preview, if it ever would.
        if self._rewrites and document.code != document.text:
            # In a notebook, so does a fix that a prompt may offer later.
            offered = (finding.fixes[0] for finding in findings if finding.fixes)
            document.rewritten(engine.apply(document.code, dict.fromkeys(offered)))
        return changes


def describe(error: SourceError, document: Document | None) -> str:
    if document and error.line and (place := document.locate(error.line))[0]:
        return f"cell {place[0]}, line {place[1]}: {error.cause}"
    return str(error)


def chosen_fixes(findings: tuple[Finding, ...], options: Options) -> list[Fix]:
    fixes = (finding.chosen_fix(options.unsafe, options.assign) for finding in findings)
    return list(dict.fromkeys(filter(None, fixes)))


def process(options: Options, rewrites: bool) -> Outcome:
    """Run the rules on everything that the options name, and name what could not be processed."""
    try:
        return _process(options, rewrites)
    except TorchmendError as error:
        if options.paths != ("-",):
            raise
        # `fix -` must still pass its input on, or an editor would empty its buffer.
        complain(str(error))
        return Outcome([Result(standard_input(options.stdin_filename), error=str(error))], 1)


def _process(options: Options, rewrites: bool) -> Outcome:
    journal.refuse_unfinished(options.paths)
    evidence = None
    if options.traces:
        from torchmend_codemods.trace.evidence import load

        evidence = load(options.traces)
    tasks = discover(options)
    processor = _Processor(options, evidence, rewrites)
    selected = processor.select(tasks)
    running = _run(processor, selected, options.jobs)
    results = sorted(
        filter(None, _with_progress(running, len(selected))), key=attrgetter("task.shown")
    )
    for result in results:
        if result.error:
            complain(f"{result.task.shown}: {result.error}")
        elif result.is_stale:
            note = "changed since it was traced, so its stale evidence is not used"
            complain(f"{result.task.shown}: {note}", "warning")
    return Outcome(results, len(tasks))


def _run(processor: _Processor, tasks: list[Task], jobs: int | None) -> Iterator[Result | None]:
    if jobs is None:
        jobs = min(workers.cores(), len(tasks) // _FILES_PER_WORKER + 1)
    if min(jobs, len(tasks)) <= 1:
        return map(processor, tasks)
    processor.prepare(tasks)
    return workers.run(processor, sorted(tasks, key=attrgetter("path")), min(jobs, len(tasks)))


def _with_progress(results: Iterator[Result | None], total: int) -> Iterator[Result | None]:
    started = time.monotonic()
    for done, result in enumerate(results, 1):
        yield result
        if time.monotonic() - started > _PROGRESS_AFTER and done < total and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            console = Console(stderr=True)
            yield from track(results, "Analysing", total, done, console=console, transient=True)
