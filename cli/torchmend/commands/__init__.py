"""The commands and their options. Each body is imported only when its command runs."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from torchmend.options import Options

F = TypeVar("F", bound=Callable[..., Any])

FORMATS = ("text", "json", "github", "sarif", "markdown")


class _OnFiles(click.Command):
    """Takes a word such as `-x.py` for the file of that name, as pre-commit passes no `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {"-", "--", *(name for each in self.get_params(ctx) for name in each.opts)}

        def is_file(word: str) -> bool:
            return word[:1] == "-" and word.partition("=")[0] not in known and os.path.isfile(word)

        return super().parse_args(ctx, [f"./{word}" if is_file(word) else word for word in args])


def _rule_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from torchmend_codemods.rules import all_rules

    return [name for name in all_rules() if name.startswith(typed)]


def _rules(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, multiple=True, metavar="RULES", shell_complete=_rule_names, help=help)


def _common(command: F) -> F:
    decorators = [
        click.argument("paths", nargs=-1, type=click.Path(allow_dash=True, readable=False)),
        click.option("--unsafe", is_flag=True, help="Include fixes that rest on an assumption."),
        _rules("--select", "Run only these rules (comma-separated)."),
        _rules("--ignore", "Do not run these rules."),
        click.option("--exclude", multiple=True, metavar="GLOB", help="Skip what matches."),
        click.option(
            "--trace",
            "traces",
            multiple=True,
            type=click.Path(readable=False),
            help="Use the evidence in this trace file.",
        ),
        click.option("-j", "--jobs", type=click.IntRange(1), help="Processes to use."),
        click.option(
            "--color",
            type=click.Choice(["auto", "always", "never"]),
            default="auto",
            help="When to use colour.",
        ),
        click.option("--stdin-filename", metavar="PATH", help="The file that `-` stands for."),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


_assign = click.option(
    "--assign",
    type=click.Choice(["copy", "set"]),
    help="With --unsafe: rewrite unsafe assignments with copy_ or with set_.",
)


def _run(name: str, *given: Any) -> None:
    from torchmend.terminal import complain
    from torchmend_codemods import TorchmendError

    try:
        status = importlib.import_module(f"{__name__}.{name}").run(*given)
    except TorchmendError as error:
        complain(str(error))
        status = 2
    except (KeyboardInterrupt, click.Abort):
        complain("interrupted")
        status = 130
    raise SystemExit(status)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torchmend", message="torchmend %(version)s")
def torchmend() -> None:
    """Migrate legacy PyTorch code: `.data` accesses and placeholder loops.

    Start with `torchmend diff`, which changes nothing.
    """


@torchmend.command("diff", cls=_OnFiles)
@_common
@_assign
def diff_command(**options: Any) -> None:
    """Preview the fixes. Piped, print a patch for `git apply`."""
    _run("diff", Options(**options))


@torchmend.command("fix", cls=_OnFiles)
@_common
@_assign
@click.option("-y", "--yes", is_flag=True, help="Write without asking.")
@click.option("-i", "--interactive", is_flag=True, help="Decide on each fix, unsafe ones too.")
@click.option("--verify", metavar="COMMAND", help="Keep only fixes with which COMMAND passes.")
def fix_command(yes: bool, interactive: bool, verify: str | None, **options: Any) -> None:
    """Preview the fixes, ask, and write them."""
    if yes and interactive:
        raise click.UsageError("--yes and --interactive contradict each other.")
    if "-" in options["paths"] and (interactive or verify or len(options["paths"]) > 1):
        raise click.UsageError("`fix -` takes no other path, no --interactive and no --verify.")
    _run("fix", Options(**options), yes, interactive, verify)


@torchmend.command("check", cls=_OnFiles)
@_common
@click.option("--format", "form", type=click.Choice(FORMATS), default="text", help="How to report.")
@click.option("--statistics", is_flag=True, help="Count the findings by rule and by cause.")
@click.option("--show-unknown", is_flag=True, help="List unknown receivers, not only their count.")
@click.option("--add-ignores", is_flag=True, help="Mark each finding with an ignore comment.")
def check_command(
    form: str, statistics: bool, show_unknown: bool, add_ignores: bool, **options: Any
) -> None:
    """List the findings. Exit with 1 if there are any."""
    if add_ignores and "-" in options["paths"]:
        raise click.UsageError("--add-ignores needs files, not standard input.")
    _run("check", Options(**options), form, statistics, show_unknown, add_ignores)


@torchmend.command("explain")
@click.argument("rule", required=False, shell_complete=_rule_names)
def explain_command(rule: str | None) -> None:
    """Say what a rule does and why, or list the rules."""
    _run("explain", rule)


@torchmend.command("trace", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o", "--output", required=True, type=click.Path(), help="The trace to write or add to."
)
@click.option(
    "--source",
    "sources",
    multiple=True,
    type=click.Path(exists=True, file_okay=False),
    help="Also record the project in this folder.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def trace_command(output: str, sources: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Run COMMAND unchanged and record what happens at each site."""
    _run("trace", output, sources, command)
