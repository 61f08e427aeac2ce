"""`torchmend diff`."""

from __future__ import annotations

from torchmend.display import show_changes
from torchmend.options import Options
from torchmend.processing import process
from torchmend.summary import command, in_batch, summary
from torchmend.terminal import say


def run(options: Options) -> int:
    outcome = process(options, rewrites=True)
    show_changes(outcome.results, options)
    text = summary(outcome, options, in_batch(options), "would be fixed", command("fix", options))
    say(text, options.color, err=True)
    return 2 if outcome.errors else 0
