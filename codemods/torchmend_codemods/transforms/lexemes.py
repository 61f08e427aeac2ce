"""Just enough of Python's tokens to re-indent a statement."""

from __future__ import annotations

import re

LEXEME = re.compile(
    r"""
    (?P<skipped>
        \#[^\r\n]*
        | \"\"\"(?:[^\\]|\\.)*?\"\"\" | '''(?:[^\\]|\\.)*?'''
        | "(?:[^"\\\r\n]|\\\r\n|\\.)*" | '(?:[^'\\\r\n]|\\\r\n|\\.)*'
    )
    | (?P<opening>[(\[{])
    | (?P<closing>[)\]}])
    | (?:\r\n?|\n)(?:[ \t]*\f)*(?P<indent>[ \t]*)
    """,
    re.VERBOSE | re.DOTALL,
)
