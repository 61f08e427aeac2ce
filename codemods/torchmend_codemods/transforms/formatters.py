"""Formats single logical lines with torchmend's own copy of ruff or black."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterable
from functools import cache

from torchmend_codemods.errors import SourceError
from torchmend_codemods.style import Formatter, width
from torchmend_codemods.transforms.tokens import comments

_SEPARATOR = "_torchmend_separator_\n"
# What must precede or follow a line that starts so, at its own depth.
_BEFORE = {"elif": "if 1:", "else": "if 1:", "except": "try:", "finally": "try:"}
_AFTER = {"try": "finally:", "@": "def _():"}
_FIRST_WORD = re.compile(r"\s*(\w+|.)")


def format_lines(lines: Iterable[str], step: str, formatter: Formatter) -> dict[str, str]:
    """Each line, with its indentation, formatted. `step` is one level of indentation."""
    result = {line: line for line in lines}
    frames = {line: _frame(line, step) for line in result if line.strip()[:1] not in ("", "#")}
    if not frames:
        return result
    programs = ("\n".join([*above, line, *below, ""]) for line, (above, below) in frames.items())
    run = _black if formatter.is_black and step == "    " else _ruff
    output = run(_SEPARATOR.join(programs), step, formatter)
    for (line, (above, below)), text in zip(frames.items(), output.split(_SEPARATOR), strict=True):
        rows = text.strip("\n").split("\n")
        new = "\n".join(rows[len(above) : len(rows) - len(below)]).strip("\n")
        result[line] = _moved(new, _indent(line)) or line
    return result


def _indent(line: str) -> str:
    return line.removesuffix(line.lstrip())


def _frame(line: str, step: str) -> tuple[list[str], list[str]]:
    """The lines above and below that make a program of `line`, at its own width."""
    indent = _indent(line).rpartition("\f")[2]
    depth = min(-(-width(indent) // width(step)), len(indent))
    above = [indent[: len(indent) * level // depth] + "if 1:" for level in range(depth)]
    word, body = "".join(_FIRST_WORD.findall(line)[:1]), f"{indent} pass"
    is_header = line.removesuffix("".join(comments(line)[-1:])).rstrip().endswith(":")
    below = [body] if is_header else []
    if word == "match" and is_header:
        below = [f"{indent} case _:", f"{indent}  pass"]
    elif word == "case" and above and _is_case(line, is_header):
        above[-1] = above[-1].replace("if 1", "match _")
    above += [indent + _BEFORE[word], body] if word in _BEFORE else []
    below += [indent + _AFTER[word], body] if word in _AFTER else []
    return above, below


def _is_case(line: str, is_header: bool) -> bool:
    return is_header or bool(re.match(r"\s*case +[^\s=.,:][^=]*:", line))


def _moved(line: str, indent: str) -> str | None:
    """`line` at an indentation that formatters do not write, unless that would change a string."""
    own = _indent(line)
    if own == indent:
        return line
    if any(mark in line for mark in ('"""', "'''", "\\\n")):
        return None
    return "\n".join(row and indent + row.removeprefix(own) for row in line.split("\n"))


def _black(program: str, step: str, formatter: Formatter) -> str:
    import black
    from black.mode import TargetVersion
    from black.parsing import InvalidInput

    mode = black.Mode(
        {TargetVersion[formatter.target.upper()]} if formatter.target else set(),
        formatter.width,
        string_normalization=formatter.quotes != "preserve",
        magic_trailing_comma=formatter.magic_trailing_comma,
        preview=formatter.preview,
    )
    try:
        return black.format_str(program, mode=mode)
    except (InvalidInput, RecursionError) as error:
        raise _failure(str(error)) from None


def _ruff(program: str, step: str, formatter: Formatter) -> str:
    settings = [
        f"line-length={formatter.width}",
        'format.indent-style="tab"' if "\t" in step else f"indent-width={len(step)}",
        'format.line-ending="lf"',
        f'format.quote-style="{formatter.quotes}"',
        f"format.skip-magic-trailing-comma={not formatter.magic_trailing_comma}".lower(),
        f"format.preview={formatter.preview}".lower(),
        *([f'target-version="{formatter.target}"'] if formatter.target else []),
    ]
    # Isolated, it reads nothing from the repository.
    command = [_executable(), "format", "--isolated", "--no-cache"]
    command += [*(f"--config={setting}" for setting in settings), "-"]
    done = subprocess.run(command, input=program.encode(), capture_output=True, check=False)
    if done.returncode:
        raise _failure(done.stderr.decode(errors="replace"))
    return done.stdout.decode()


def _failure(message: str) -> SourceError:
    problem = message.strip().partition("\n")[0]
    return SourceError(f"left alone, as its rewrite could not be formatted ({problem})")


@cache
def _executable() -> str:
    from ruff import find_ruff_bin  # type: ignore[import-untyped]

    return str(find_ruff_bin())
