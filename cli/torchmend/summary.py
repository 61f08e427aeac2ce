"""The few lines that end every run."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Iterable

import click

from torchmend.options import Options
from torchmend.processing import Outcome, Result
from torchmend.terminal import SAFETY_COLORS, count, printable
from torchmend_codemods import Finding, Safety

# What a statement counts as, by the start of its rule's name.
_KINDS = {
    "data-assignment": "assignment",
    "placeholder-": "loop",
    "data-write": "in-place write",
    "data-read": "read",
    "": "other",
}

IsFixed = Callable[[Result, Finding], bool]


def in_batch(options: Options) -> IsFixed:
    return lambda _, finding: finding.chosen_fix(options.unsafe, options.assign) is not None


def command(name: str, options: Options, *flags: str) -> str:
    """The command line that does `name` to the same files."""
    words = ["torchmend", name, *flags]
    words += ["--unsafe"] if options.unsafe and "--unsafe" not in flags else []
    repeated = {
        "--assign": [options.assign] if options.assign and name != "check" else (),
        "--select": options.select,
        "--ignore": options.ignore,
        "--exclude": options.exclude,
        "--trace": options.traces,
    }
    words += [
        word for flag, values in repeated.items() for value in values for word in (flag, value)
    ]
    paths = [
        f"./{path}" if path.startswith("-") and path != "-" else path for path in options.paths
    ]
    return printable(shlex.join(words + paths[:4])) + " ..." * (len(paths) > 4)


def by_cause(findings: Iterable[Finding]) -> list[str]:
    causes = Counter((finding.cause, finding.safety) for finding in findings)
    return [
        f"{number:6}  {click.style(safety.value, fg=SAFETY_COLORS[safety])}  {cause}"
        for (cause, safety), number in causes.most_common()
    ]


def _by_kind(results: Iterable[Result], is_fixed: IsFixed) -> str:
    """Counts statements, so that the many easy reads do not hide the rest."""
    kinds: dict[str, dict[object, bool]] = {kind: {} for kind in _KINDS.values()}
    for result in results:
        for finding in (each for each in result.findings if not each.advisory):
            own = kinds[next(_KINDS[start] for start in _KINDS if finding.rule.startswith(start))]
            statement = result.task.path, finding.statement_lines
            own[statement] = own.get(statement, True) and is_fixed(result, finding)
    return ", ".join(
        f"{sum(own.values())} of {count(len(own), kind)}" for kind, own in kinds.items() if own
    )


def summary(
    outcome: Outcome,
    options: Options,
    is_fixed: IsFixed,
    verb: str,
    apply: str = "",
    causes: bool = True,
) -> str:
    """`verb` says what becomes of the fixed sites; `apply` is the command that still has to run."""
    found = [(result, finding) for result in outcome.results for finding in result.findings]
    fixed = [(result, finding) for result, finding in found if is_fixed(result, finding)]
    left = [f for result, f in found if not f.advisory and not is_fixed(result, f)]
    levels = Counter(finding.safety for finding in left)
    held = [finding for finding in left if not finding.safety.is_default]
    repairs = sum(finding.safety is Safety.REPAIR for _, finding in fixed)
    traced = sum(finding.traced for _, finding in fixed)
    files = len({result.task.path for result, _ in fixed})

    parts = [f"{count(len(fixed), 'site')} {verb} in {files} of {count(outcome.files, 'file')}"]
    notes = [count(repairs, "repair")] * bool(repairs) + [f"{traced} traced"] * bool(traced)
    parts[0] += f" ({', '.join(notes)})" if notes else ""
    parts += [f"{len(left) - len(held)} skipped"] if len(held) < len(left) else []
    waiting = "unsafe left" if options.unsafe else "waiting for --unsafe"
    parts += [f"{levels[Safety.UNSAFE]} {waiting}", f"{levels[Safety.MANUAL]} manual"]
    lines = [click.style(", ".join(parts) + ".", bold=True)]
    if kinds := _by_kind(outcome.results, is_fixed):
        lines.append(f"By statement: {kinds}.")
    lines += by_cause(held) if causes else ()
    if unknown := sum(finding.advisory for _, finding in found):
        receivers = count(unknown, "unknown receiver")
        lines.append(f"{receivers} left alone; `torchmend check --show-unknown` lists them.")
    if outcome.errors:
        lines.append(
            click.style(f"{count(len(outcome.errors), 'file')} could not be processed.", fg="red")
        )
    if fixed and apply:
        if causes and levels[Safety.UNSAFE] and not options.unsafe:
            lines.append(f"To see the fixes that wait: {command('diff', options, '--unsafe')}")
        if causes and levels[Safety.MANUAL]:
            lines.append(f"To see the manual sites: {command('check', options)}")
        lines.append(f"Next: {apply}")
    elif levels[Safety.UNSAFE] and not options.unsafe:
        lines.append(f"Next: {command('diff', options, '--unsafe')}")
    elif left:
        flags = () if causes else ("--add-ignores",)
        lines.append(f"Next: {command('check', options, *flags)}")
    elif fixed:
        lines.append("Next: run your tests, and review the changes.")
    return "\n".join(lines)
