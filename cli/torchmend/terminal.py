"""Plain output in which the user's text stays text."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

import click

from torchmend_codemods import Safety

SAFETY_COLORS = {
    Safety.SAFE: "green",
    Safety.REPAIR: "cyan",
    Safety.UNSAFE: "yellow",
    Safety.MANUAL: "red",
}
TRACED = " (traced)"  # Follows the safety of a verdict that rests on a trace.
# Control characters, line separators, text direction overrides and undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def wants_color(choice: str, stream: TextIO) -> bool:
    if choice != "auto":
        return choice == "always"
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str, color: str, err: bool = False) -> None:
    click.echo(text, err=err, color=wants_color(color, sys.stderr if err else sys.stdout))


def complain(message: str, level: str = "error") -> None:
    click.echo(f"{level}: {printable(message)}", err=True)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
