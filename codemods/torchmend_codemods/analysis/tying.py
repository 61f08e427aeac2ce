"""Where a text may keep a view of a weight in some object. Cheap enough to run on every file."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.patterns import ASSIGNED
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
_STORE = rf"(?:(?:\.\w+|\]){ASSIGNED}|\.(?:append|extend|register_buffer)\(|setattr\()"
# Up to a part of the value, which may stand lines below an opening bracket.
_VALUE = r"[^\n]*(?:(?<=[(\[{,])\n+[^\n]+)*"
_STORING = re.compile(rf"{_STORE}{_VALUE}\Z")
_BINDING = re.compile(rf"\n[ \t]*(?:for )?([\w, ()]+?)(?::[^=\n]+)? (?:=|in) {_VALUE}\Z")
# The weight itself is stored.
_TYING = re.compile(r"\n[^:\n]*(?:\.\w+|\]) *= *[\w.]+(?<!\.T)(?<!\.mT)\n")
_DEFINED = re.compile(rf"self\.(\w+){ASSIGNED} [\w.]*Parameter\(")
_VIEWED = re.compile(rf"{_NO_VIEW}[.\[]")
_REACH = 200


def candidates(project: Project) -> Iterator[tuple[Module, list[int]]]:
    """The weights that go into a store, at once or by way of their function's variables."""
    found: dict[Module, list[int]] = {}
    for file in dict.fromkeys(file for word in _WORDS for file in project.mentioning(word)):
        found[file] = [m.start() for pattern in _WEIGHTS for m in pattern.finditer(file.text)]
    for name in _own_names(project):
        for file in project.mentioning(name):
            read = (at for at in file.offsets(name) if _is_read_from_outside(file.text, at, name))
            found.setdefault(file, []).extend(read)
    for file, offsets in found.items():
        yield file, [at for at in offsets if _is_stored(file.text, at)]


def _own_names(project: Project) -> list[str]:
    """Those that the project's modules give their parameters."""
    texts = (file.text for file in project.mentioning("Parameter"))
    found = {name for text in texts for name in _DEFINED.findall(text)}
    return sorted(found - torch_ops.PARAMETER_NAMES)


def _is_read_from_outside(text: str, at: int, name: str) -> bool:
    is_member = text[at - 1] == "." and not text.endswith("self.", 0, at)
    return is_member and bool(_VIEWED.match(text, at + len(name)))


def _is_stored(text: str, start: int) -> bool:
    if _TYING.search(text, text.rfind("\n", 0, start), text.find("\n", start) + 1):
        return False
    uses, followed = [start], set[str]()
    for at in uses:
        if _STORING.search(text, max(at - _REACH, 0), at):
            return True
        binding = _BINDING.search(text, max(at - _REACH, 0), at)
        for name in set(re.findall(r"\w+", binding[1])) - followed if binding else ():
            followed.add(name)
            end = text.find("def ", at)
            later = _word(name).finditer(text, at, len(text) if end < 0 else end)
            uses += (match.start() for match in later)
    return False


def _word(name: str) -> re.Pattern[str]:
    return re.compile(rf"{name}(?<![\w.]{name}){_NO_VIEW}")
