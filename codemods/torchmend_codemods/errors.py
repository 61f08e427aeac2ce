"""The errors that users can cause."""


class TorchmendError(Exception):
    """Bad input. The message is one line that gives the cause."""


class SourceError(TorchmendError):
    """One source cannot be processed. The caller knows its path and adds it to the message."""
