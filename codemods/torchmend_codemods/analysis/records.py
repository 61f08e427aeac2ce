"""The project's *records*: objects that are no tensors, and have a `data` of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import library
from torchmend_codemods.analysis.classes import Classes
from torchmend_codemods.analysis.ir import Function, Kind
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.project import Module, Project

OF_COLLECTIONS = ("__getitem__", "__iter__")
OF_TUPLES = (*OF_COLLECTIONS, "__add__", "__mul__", "__rmul__")
_USED = re.compile(r"""(?<=self\.)data|(?<=def )data\(""")
_REGISTERED = wrapped(r"""_(?:buffer|parameter)\(["']\Z""")
_DECLARED = re.compile(r"(?<=[ \t])data *[:=]")
_BY_NAME = wrapped(r"__getattr__ *=|self\.register_\w+\(\w+,|setattr\(self, *\w+,")
_INLINE = re.compile(r"(?:namedtuple|NamedTuple|Namespace|make_dataclass)\((?:[^()]|\([^()]*\))*")
_MAKERS = ("namedtuple", "NamedTuple", "SimpleNamespace", "Namespace", "make_dataclass")
# With one of these, the keys of a dictionary may become attributes.
_KEYED = ("__getattr__", "EasyDict", "Munch", "Box", "addict")
_DATA_KEY, _KEY = re.compile(r"""data["'] *:"""), re.compile(r"""["'](\w+)["'] *:""")
_MENTIONED = re.compile(
    r"""self\.data\b|\n[ \t]+data[ \t]*(?::|=[ \t])|def data\(|["']data["']"""
    r"|[( ]data=|__getattr__ ="
)
_DELEGATING = wrapped(r"getattr\(self\._?data,|return self\[\w+\](?=(?:(?!def )[\s\S])*getattr\()")


class Records:
    def __init__(self, project: Project, classes: Classes) -> None:
        self._project, self._classes = project, classes

    @memo
    def has_data(self, cls: Function) -> bool:
        """Whether instances have a `data` that is not a tensor's."""
        classes = self._classes
        is_keyed = any(op.kind is not Kind.DEFINE for op in classes.member(cls, "__getattr__"))
        lookups = (op for each in classes.methods(cls, "__getattr__") for op in each.body.ops)
        is_keyed |= any(op.kind is Kind.ITEM and op.args[0] is op.function.this for op in lookups)
        built = classes.built_by_name(cls) if classes.by_name(cls) else ()
        is_given = any("data" in call.keywords for call in built)
        # The library's containers are known by their base.
        is_container = any(each.startswith("collections.") for each in classes.outside_bases(cls))
        is_used = not is_container and classes.fields(cls, "data")
        is_own = classes.defines(cls, "data") or is_used or is_keyed or is_given
        return bool(is_own) and not classes.is_tensor(cls)

    @memo
    def defining(self, member: str) -> list[Function]:
        """The classes of records that have such a member, or hand any on to their `data`."""
        # The items of the library's containers are judged by the project's features.
        bases = () if member.startswith("__") else ("UserDict", "UserList")
        found = (*self._all, *self._classes.derived_from(*bases))
        return [*(cls for cls in found if self._classes.defines(cls, member)), *self.proxies]

    def have(self, member: str) -> bool:
        """Whether any may have the member, be it of a class or made on the spot."""
        return member in self.inline_members or bool(self.defining(member))

    @cached_property
    def proxies(self) -> list[Function]:
        """The classes that take every other member from their `data`."""
        found = (
            each.owner
            for file in self._project.mentioning("__getattr__")
            for each in file.functions_at(m.start() for m in _DELEGATING.finditer(file.text))
            if each.name == "__getattr__"
        )
        return [cls for cls in found if cls and self.has_data(cls)]

    @cached_property
    def inline_members(self) -> set[str]:
        """Those of the named tuples and namespaces that have a `data`."""
        mentioning, bases = self._project.mentioning, self._classes.outside_bases
        files = {file for word in _MAKERS for file in mentioning(word)}
        found = {word for file in files for word in _fields(file.text)}
        if any(map(mentioning, _KEYED)):
            texts = (file.text for file in mentioning("data"))
            found.update(*(_KEY.findall(each) for text in texts for each in _entries(text)))
        is_tuple = "namedtuple" in found or any("typing.NamedTuple" in bases(c) for c in self._all)
        return found.union(OF_TUPLES if is_tuple else ())

    def may_be_made_by(self, spelled: str) -> bool:
        """Whether what is called by this name may give one, judged by the text alone."""
        project, name = self._project, spelled.rpartition(".")[2]
        files = [file for each, file in project.subclass_files(name) if each == name]
        if name == spelled:
            files += (f for f in project.mentioning(name) if f"\ndef {name}(" in f.text)
        is_library = spelled.startswith(("np.", "numpy.")) or name in library.RECORDS
        tuples = project.mentioning("namedtuple")
        is_tuple = any(f"tuple({quote}{name}{quote}" in f.text for f in tuples for quote in "\"'")
        return is_library or is_tuple or any(_MENTIONED.search(file.text) for file in files)

    @cached_property
    def _all(self) -> list[Function]:
        files = self._project.mentioning("data")
        around = (each for file in files for each in file.functions_at(_field_offsets(file)))
        found = [each for each in around if each.is_class and self.has_data(each)]
        found += self._with_inline_base()
        return [each for cls in found for each in (cls, *self._classes.subclasses(cls))]

    def _with_inline_base(self) -> Iterator[Function]:
        """Classes that may extend a `namedtuple` with a `data`, which is made in their file."""
        for file in self._project.mentioning("namedtuple"):
            if any(_fields(file.text)):
                own = (each for each in file.top.body.defined.values() if each.is_class)
                yield from (cls for cls in own if "" in self._classes.outside_bases(cls))


def _field_offsets(file: Module) -> Iterator[int]:
    """Where the text may give a class a `data`."""
    text = file.text
    for at in file.offsets("data"):
        if _USED.match(text, at) or (
            text[at - 1] in "\"'" and _REGISTERED.search(text, max(at - 60, 0), at)
        ):
            yield at
        elif _DECLARED.match(text, at) and not text[text.rfind("\n", 0, at) : at].strip():
            yield from [at] * (text.rfind("def ", 0, at) < text.rfind("class ", 0, at))
    if file.has("(data=") or file.has(" data="):
        yield from (match.start() for match in _BY_NAME.finditer(text))


def _fields(text: str) -> Iterator[str]:
    """The words in each call that makes a record, or a class of them, with a `data`."""
    for match in _INLINE.finditer(text):
        words = re.findall(r"\w+", match[0])
        yield from words if "data" in words else ()


def _entries(text: str) -> Iterator[str]:
    """The text of each display of a dictionary that has the key "data"."""
    for at in (match.start() for match in _DATA_KEY.finditer(text)):
        if text[at - 1] in "\"'":
            yield text[text.rfind("{", 0, at) : text.find("}", at)]
