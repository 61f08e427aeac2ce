"""Where a text may keep a view of a weight in some object. Cheap enough to run on every file."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.patterns import ASSIGNED, statement_start
from torchmend_codemods.analysis.project import Module, Project

_WORDS = (*sorted(torch_ops.PARAMETER_NAMES), "parameters", "named_parameters")
_NO_VIEW = (
    r"""(?![\w"']| *=(?!=)| is |\.(?:data|detach|clone|grad|shape|size|numel|dtype|device)\b)"""
)
# Each starts with a literal, which `re` finds many times as fast as one of several.
_WEIGHTS = [
    re.compile(name + _NO_VIEW)
    for name in (
        r"weight(?:(?<=\.weight)|(?<=in_proj_weight))(?:_[hi]h\w*|_[gv]|_orig)?",
        r"bias(?:(?<=\.bias)|(?<=in_proj_bias))(?:_[hi]h\w*)?",
        r"""weight(?<=["'.]weight)["']\)(?=[.\[])""",
        r"parameters(?:(?<=\.parameters)|(?<=named_parameters))\([^()]*\)",
    )
]
_VIEWS = {
    name for name, letters in torch_ops.TABLE.items() if "v" in letters and "w" not in letters
}
_VIEWS = _VIEWS - torch_ops.SAME_OR_COPY - {"detach"} | {"T", "mT"}
_MAY_BE_VIEWED = re.compile(_NO_VIEW)
_FIELD = re.compile(rf"self\.(\w+){ASSIGNED}[\s(]*[\w.]*\Z")
_TAKEN_APART = re.compile(rf"{_NO_VIEW}[.\[]")
_INDEXED = re.compile(r"""[^\s\[]*\[(?!["'])""")
_SLICED = re.compile(r"[\[(]\s*\w+\[.*\s+for ")  # In a comprehension, before the weights are named.
_MEMBER = re.compile(r"\.(\w+)")
# Into a field, or into the container of a field or of a constant.
_HOLDER = r"(?:\.\w+|\b[A-Z_]\w+)"
_STORING = re.compile(
    rf"(?:\.\w+|{_HOLDER}\[.*\]){ASSIGNED}|{_HOLDER}\.(?:append|extend)\("
    r"|register_buffer\(|setattr\("
)
_BINDING = re.compile(r"\s*(?:for )?([\w, ()]+?)(?::[^=\n]+)? (?:=|in) ")


def candidates(project: Project) -> Iterator[tuple[Module, list[int]]]:
    """The weights that are viewed and stored, at once or by way of their function's variables."""
    found: dict[Module, list[int]] = {}
    for file in dict.fromkeys(file for word in _WORDS for file in project.mentioning(word)):
        found[file] = [m.start() for pattern in _WEIGHTS for m in pattern.finditer(file.text)]
    for name in _own_names(project):
        for file in project.mentioning(name):
            found.setdefault(file, []).extend(_reads_from_outside(file.text, name))
    for file, offsets in found.items():
        yield file, [at for at in offsets if _is_kept_as_view(file.text, at)]


def _own_names(project: Project) -> list[str]:
    """Those that the project's modules give their parameters."""
    fields = (
        _FIELD.search(file.text, statement_start(file.text, at), at)
        for file in project.mentioning("Parameter")
        for at in file.offsets("Parameter")
    )
    return sorted({field[1] for field in fields if field} - torch_ops.PARAMETER_NAMES)


def _reads_from_outside(text: str, name: str) -> Iterator[int]:
    at = -1
    while (at := text.find(f".{name}", at + 1)) >= 0:
        if not text.endswith("self", 0, at) and _TAKEN_APART.match(text, at + 1 + len(name)):
            yield at + 1


def _is_kept_as_view(text: str, weight: int) -> bool:
    uses, followed = [(weight, False)], set[str]()
    for at, is_view in uses:
        start, end = statement_start(text, at), text.find("\n", at)
        end = len(text) if end < 0 else end
        is_view = is_view or bool(_INDEXED.match(text, at) or _SLICED.search(text, start, end))
        is_view = is_view or not _VIEWS.isdisjoint(_MEMBER.findall(text, start, end))
        if is_view and _STORING.search(text, start, at):
            return True
        binding = _BINDING.match(text, start, at)
        names = set(re.findall(r"\w+", binding[1])) if binding else set()
        for name in names - followed:
            followed.add(name)
            uses += ((each, is_view) for each in _later_uses(text, name, end))
    return False


def _later_uses(text: str, name: str, at: int) -> Iterator[int]:
    end = text.find("def ", at)
    while (at := text.find(name, at + 1, None if end < 0 else end)) >= 0:
        is_word = not (text[at - 1].isalnum() or text[at - 1] in "._")
        if is_word and _MAY_BE_VIEWED.match(text, at + len(name)):
            yield at
