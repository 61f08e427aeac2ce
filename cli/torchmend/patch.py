"""A unified diff, in the file's own bytes, that `git apply` and `patch -p1` accept."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Sequence

from torchmend.hunks import hunks
from torchmend_codemods.documents import Document
from torchmend_codemods.edits import Change

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f\x7f"\\]')


def patch(shown: str, document: Document, changes: Sequence[Change]) -> bytes:
    old = io.BytesIO(document.content).readlines()
    new = io.BytesIO(document.rewritten(changes)).readlines()
    parts = [b"--- %s\n+++ %s\n" % (_name("a/" + shown), _name("b/" + shown))]
    for hunk in hunks(document.text, document.text_changes(changes), _LINE):
        sides = (hunk.old.start + 1, len(hunk.old), hunk.new.start + 1, len(hunk.new))
        parts.append(b"@@ -%d,%d +%d,%d @@\n" % sides)
        for changed, run in hunk.rows():
            parts += [_row(b"-" if changed else b" ", old[at]) for at in run.old]
            parts += [_row(b"+", new[at]) for at in run.new if changed]
    return b"".join(parts)


def _row(sign: bytes, line: bytes) -> bytes:
    return (
        sign + line if line.endswith(b"\n") else sign + line + b"\n\\ No newline at end of file\n"
    )


def _name(path: str) -> bytes:
    name = os.fsencode(path)
    if _NEEDS_ESCAPE.search(name):
        return b'"%s"' % _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], name)
    return name + b"\t" * (b" " in name)
