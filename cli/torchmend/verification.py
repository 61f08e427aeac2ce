"""`--verify`: keep the fixes with which the user's command passes."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Callable, Iterator

import click

from torchmend import journal
from torchmend.reports import entries
from torchmend.terminal import count, printable
from torchmend.trials import Passed, Trials
from torchmend.workspace import Pick, Workspace
from torchmend_codemods import Safety, TorchmendError
from torchmend_codemods.documents import decode_document
from torchmend_codemods.trace.rewrites import reached

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def verify(workspace: Workspace, picks: list[Pick], command: str) -> None:
    for stop in _STOPS:
        if signal.getsignal(stop) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(stop, signal.default_int_handler)
    if not (picks := workspace.writable(picks)):
        return
    with journal.journaling() as log:
        trials = Trials(workspace, list(dict.fromkeys(pick.path for pick in picks)), log)

        def attempt(trial: list[Pick]) -> str:
            fixes = f"with {count(len(trial), 'fix', 'fixes')}" if trial else "before any fix"
            _tell(f"Running the command {fixes}.")
            return trials.run(command, trial)

        try:
            needed = _first_to_pass(picks, attempt)
            settled = set(needed)
            rest = [pick for pick in picks if pick not in settled]
            kept, dropped = bisect(rest, lambda trial: attempt(needed + trial))
            trials.finish()
        except BaseException:
            trials.undo()
            raise
    assert trials.passed
    names = _names(workspace)
    for pick, failure in dropped:
        _tell(f"Dropped {names[pick]}: {failure}")
    for pick, reason in _not_run(workspace, needed + kept, trials.passed):
        _tell(f"Kept unverified {names[pick]}: {reason}")


def _first_to_pass(picks: list[Pick], attempt: Callable[[list[Pick]], str]) -> list[Pick]:
    """No fixes, or those that old code needs to run at all."""
    if not (failure := attempt([])):
        return []
    repairs = [pick for pick in picks if pick.fix.safety is Safety.REPAIR]
    # An unsafe fix may be a repair that is not proved. A safe one changes nothing.
    changes = [pick for pick in picks if pick.fix.safety is not Safety.SAFE]
    for trial in (repairs, changes) if repairs != changes else (repairs,):
        if trial and not (failure := attempt(trial)):
            return trial
    _tell(failure)
    also = " and after the repairs" if repairs else ""
    raise TorchmendError(f"the --verify command fails before any fix{also}, so nothing was written")


def bisect(
    picks: list[Pick], attempt: Callable[[list[Pick]], str]
) -> tuple[list[Pick], list[tuple[Pick, str]]]:
    """Find each pick that breaks those kept before it. What is kept has passed as a whole."""
    kept: list[Pick] = []
    dropped = []
    while picks and (failure := attempt(kept + picks)):
        passing, failing = 0, len(picks)
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if found := attempt(kept + picks[:middle]):
                failing, failure = middle, found
            else:
                passing = middle
        dropped.append((picks[passing], failure))
        kept, picks = kept + picks[:passing], picks[failing:]
    return kept + picks, dropped


def _not_run(workspace: Workspace, kept: list[Pick], passed: Passed) -> Iterator[tuple[Pick, str]]:
    unsafe = defaultdict(set)
    for path, fix in kept:
        if fix.safety is Safety.UNSAFE and path in passed.rewrites:
            unsafe[path].add(fix)
    for path, fixes in unsafe.items():
        findings = workspace.results[path].findings
        sites = [(fix, each.line) for each in findings for fix in each.fixes if fix in fixes]
        original, ran = workspace.document(path).code, set()
        for content in {passed.rewrites[path].content, passed.left[path]}:
            code, lines = decode_document(path, content).code, passed.lines.of(path, content)
            ran |= reached(original, code, lines, (line for _, line in sites))
        is_known = passed.lines.is_complete and path.endswith(".py")
        reason = (
            "the command never ran it" if is_known else "cannot tell whether the command ran it"
        )
        for fix in dict.fromkeys(fix for fix, line in sites if line not in ran):
            yield Pick(path, fix), reason


def _names(workspace: Workspace) -> dict[Pick, str]:
    return {
        Pick(path, fix): f"{printable(entry.location)} {entry.finding.rule}"
        for path, result in workspace.results.items()
        for entry in reversed(entries([result]))
        for fix in entry.finding.fixes
    }


def _tell(text: str) -> None:
    click.echo(text, err=True)
