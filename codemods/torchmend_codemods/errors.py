"""The errors that users can cause."""

from collections.abc import Iterable


class TorchmendError(Exception):
    """Bad input. The message is one line that gives the cause."""


class SourceError(TorchmendError):
    """One source cannot be processed. The caller knows its path and adds it to the message."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.cause, self.line = cause, line


class MagicError(SourceError):
    """A change to a notebook cannot be written, as IPython reads that place in its own way."""


def unknown_choice(what: str, name: str, choices: Iterable[str]) -> TorchmendError:
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(choices), n=1, cutoff=0)
    return TorchmendError(f"unknown {what} '{name}'; did you mean '{nearest[0]}'?")
