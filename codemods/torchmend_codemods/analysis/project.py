"""The files of a project: their text, which of them mention a name, and where imports lead.

A file is parsed only when a question reaches it.
"""

from __future__ import annotations

import ast
import os
import re
import string
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis.ir import Function, Op
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.documents import read_document
from torchmend_codemods.errors import SourceError
from torchmend_codemods.repository import project_files
from torchmend_codemods.source import Source, parse

_WORD_BYTES = bytes(b if chr(b).isalnum() or b > 127 or b == 95 else 32 for b in range(256))
_BYTES_PER_CHARACTER, _TREE_BYTES_PER_CHARACTER = 2, 46
_IN_WORDS = frozenset(string.ascii_letters + string.digits + "_")
_DECLARATIONS = {word: re.compile(word + r" ([\w, ]+)") for word in ("global", "nonlocal")}
_CLASS = re.compile(r"class\s+(\w+)\s*(?:\(([^:]*))?")
_STORED = re.compile(
    r"""["'],|(?:\[[^\n]*\])?\s*(?:[-+*/]?=[^=]|: [\w\[\]., |"']+ ="""
    r"|\.(?:append\w*|extend|insert|update|put\w*)\(|,[^\n()]*= |,?\s*\) *= )"
)
_ALIAS = re.compile(r" as ([A-Z_]\w*)")
_BASE = re.compile(r"(\w+)\s*(?:[,)\[]|$)")


class Tally:
    size = 0  # Of the text that has been parsed.


class Module:
    """One file. `name` is its path from the project's root.

    `text` is for searching: it has the offsets of `source`, with a line feed for each return.
    """

    def __init__(
        self, path: str, name: str, text: str, tally: Tally, is_readable: bool = True
    ) -> None:
        self.path, self.name, self.text = path, name, text.replace("\r", "\n")
        self.is_readable, self._tally = is_readable, tally
        self.source = Source(text)
        self._error: SourceError | None = None
        self._around: dict[int, dict[Function, None]] = {}
        self._offsets: dict[str, list[int]] = {}

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def stem(self) -> str:
        """The last part of the name that imports it."""
        return os.path.basename(os.path.splitext(self.path)[0].removesuffix(os.sep + "__init__"))

    @cached_property
    def top(self) -> Function:
        """The top level. Empty in a file that cannot be parsed."""
        self._tally.size += len(self.text)
        try:
            return Function(self, parse(self.source.text), None)
        except SourceError as error:
            self._error, self.is_readable = error, False
            return Function(self, ast.Module([], []), None)

    def forget_tree(self) -> None:
        vars(self).pop("top", None)
        self._around.clear()

    def check(self) -> None:
        """Raise the reason why the file cannot be parsed, if it cannot."""
        if self.top and self._error:
            raise self._error

    @cached_property
    def declared(self) -> dict[str, set[str]]:
        """The names in its `global` statements, and those in its `nonlocal` statements."""
        return {
            word: set(" ".join(pattern.findall(self.text)).replace(",", " ").split())
            for word, pattern in _DECLARATIONS.items()
        }

    @memo
    def has(self, text: str) -> bool:
        return text in self.text

    def functions(self) -> Iterator[Function]:
        """All of them, outer ones first."""
        found = [self.top]
        for function in found:
            found += function.body.defined.values()
            yield function

    def functions_at(self, offsets: Iterable[int]) -> list[Function]:
        """The functions that may have an operation at one of the offsets, and those around them."""
        found: dict[Function, None] = {}
        for line in sorted({self.source.line_at(offset) for offset in offsets}):
            found |= self._around.get(line) or self._functions_around(line)
        return list(found)

    def _functions_around(self, line: int) -> dict[Function, None]:
        around = [self.top]
        for function in around:
            around += function.body.defined_at(line)
        return self._around.setdefault(line, dict.fromkeys(around))

    def offsets(self, word: str, start: int = 0, end: int | None = None) -> list[int]:
        """Where the text has the word, whole, other than in a comment or an example."""
        found = self._offsets.get(word)
        if found is None:
            found = self._offsets[word] = list(self._find(word))
        if end is None or not found:
            return found
        return found[bisect_left(found, start) : bisect_left(found, end)]

    def _find(self, word: str) -> Iterator[int]:
        text, at, size = self.text, -1, len(word)
        while (at := text.find(word, at + 1)) >= 0:
            if text[at - 1 : at] in _IN_WORDS or text[at + size : at + size + 1] in _IN_WORDS:
                continue
            start_of_line = text.rfind("\n", max(at - 200, 0), at) + 1
            if not start_of_line or not text[start_of_line:at].lstrip().startswith(("#", ">>> ")):
                yield at

    def stores(self, name: str, start: int = 0, end: int | None = None) -> Iterator[int]:
        """Where the text may store into an attribute of that name, or into one of its items."""
        return (at for at in self.offsets(name, start, end) if self.is_stored(at + len(name)))

    def is_stored(self, end_of_name: int) -> bool:
        return bool(_STORED.match(self.text, end_of_name))

    def is_constructing(self, offset: int) -> bool:
        """Whether the last `def` before the offset is that of an `__init__`."""
        return self.text.startswith("def __init__(", max(self.text.rfind("def ", 0, offset), 0))

    def named(self, name: str, offsets: Iterable[int] | None = None) -> Iterator[Op]:
        """The operations of that name, in the functions that mention it, or do so at `offsets`."""
        for function in self.functions_at(self.offsets(name) if offsets is None else offsets):
            yield from function.body.named.get(name, ())


class Project:
    """Without a root, there are only the files that `open` is given."""

    def __init__(self, root: str | None = None) -> None:
        self.root = root
        self._opened: dict[str, Module] = {}
        self._parsed, self._text_size = Tally(), 0
        self._located: dict[tuple[str, str], Module | None] = {}
        self._families: dict[str, set[Module]] = {}

    def open(self, path: str, text: str) -> Module:
        """The file under analysis, whose text may differ from what is on disk."""
        module = self._opened.get(path)
        if module is None or module.source.text != text:
            module = self._opened[path] = Module(path, self._name(path), text, self._parsed)
            for index in (
                "modules",
                "_by_word",
                "_classes",
                "_folders",
                "_top_level",
                "may_inherit",
                "subclass_files",
            ):
                vars(self).pop(index, None)
            self._located.clear()
            self._families.clear()
        return module

    @property
    def footprint(self) -> int:
        """Roughly how many bytes the texts, their index and the syntax trees take."""
        return (
            self._text_size * _BYTES_PER_CHARACTER + self._parsed.size * _TREE_BYTES_PER_CHARACTER
        )

    def forget_trees(self) -> None:
        """Only for a caller that drops its analysis too."""
        for module in self._opened.values():
            module.forget_tree()
        self._parsed.size = 0

    def index(self) -> None:
        """Read all files now, and note their words and classes."""
        self._classes  # noqa: B018

    def _name(self, path: str) -> str:
        inside = path.removeprefix(f"{self.root}{os.sep}")
        name = os.path.relpath(path, self.root) if self.root and inside == path else inside
        return name.replace(os.sep, "/")

    @cached_property
    def modules(self) -> dict[str, Module]:
        for path in project_files(self.root) if self.root else ():
            if path not in self._opened:
                self._opened[path] = self._read(path)
        self._text_size = sum(len(module.text) for module in self._opened.values())
        return dict(sorted(self._opened.items()))

    def _read(self, path: str) -> Module:
        try:
            return Module(path, self._name(path), read_document(path).code, self._parsed)
        except SourceError:
            # Its words still count: they may name a hazard.
            is_open = os.path.isfile(path) and os.access(path, os.R_OK)
            with open(path if is_open else os.devnull, encoding="ascii", errors="ignore") as file:
                return Module(
                    path, self._name(path), file.read().replace("\0", ""), self._parsed, False
                )

    @cached_property
    def _by_word(self) -> dict[bytes, list[Module]]:
        index: dict[bytes, list[Module]] = defaultdict(list)
        for module in self.modules.values():
            for word in set(module.text.encode(errors="replace").translate(_WORD_BYTES).split()):
                index[word].append(module)
        return index

    def mentioning(self, word: str) -> list[Module]:
        return self._by_word.get(word.encode(errors="replace"), [])

    @cached_property
    def _classes(self) -> tuple[dict[str, set[str]], dict[str, set[str]], dict[str, set[Module]]]:
        """By a class's name: its bases, its subclasses, and the files that define one so named."""
        bases, subclasses, files = defaultdict(set), defaultdict(set), defaultdict(set)
        for module in self.mentioning("class"):
            text = module.text
            edges = [
                (match[1], text[max(match.start() - 100, 0) : match.start()].split()[-1:])
                for match in _ALIAS.finditer(text)
            ]
            for name, listed in _CLASS.findall(text):
                files[name].add(module)
                edges.append((name, _BASE.findall(listed)))
            for name, inherited in edges:
                for base in inherited:
                    bases[name].add(base)
                    subclasses[base].add(name)
        return bases, subclasses, files

    @memo
    def subclass_files(self, name: str) -> list[tuple[str, Module]]:
        """The names and files of what may be subclasses of a class, judged by names alone."""
        _, subclasses, files = self._classes
        names = sorted(_closure({name}, subclasses))
        return [(each, file) for each in names for file in sorted(files.get(each, ()), key=repr)]

    @memo
    def may_inherit(self, name: str, ancestor: str) -> bool:
        """False only for the name of a class that is neither the ancestor nor below it."""
        bases, _, files = self._classes
        return name not in files or ancestor in _closure({name}, bases)

    def family_files(self, name: str) -> set[Module]:
        """The files in which `self` may be an instance of a class of that name."""
        if name not in self._families:
            bases, subclasses, files = self._classes
            family = _closure(_closure({name}, subclasses), bases)
            self._families[name] = {file for each in family for file in files.get(each, ())}
        return self._families[name]

    @cached_property
    def _folders(self) -> set[str]:
        found: set[str] = set()
        for path in self.modules:
            while (path := os.path.dirname(path)) not in found:
                found.add(path)
        return found

    def locate(self, name: str, importer: Module) -> Module | None:
        """What `importer` calls `name`, which may start with dots. A plain folder is empty."""
        folder = os.path.dirname(importer.path)
        if (name, folder) not in self._located:
            self._located[name, folder] = self._search(name, folder) if self.root else None
        return self._located[name, folder]

    def _search(self, name: str, folder: str) -> Module | None:
        absolute = name.lstrip(".")
        dots = len(name) - len(absolute)
        bases = [os.path.normpath(folder + "/.." * (dots - 1))] if dots else self._bases(folder)
        stems = [os.sep.join([base, *absolute.split(".")]) if absolute else base for base in bases]
        for stem in stems:
            for path in (stem + os.sep + "__init__.py", stem + ".py"):
                if path in self.modules:
                    return self.modules[path]
        if not dots and (elsewhere := self._top_level.get(absolute.partition(".")[0])):
            # Scripts put folders on the search path, and repositories hold several packages.
            if len(elsewhere) == 1 and elsewhere[0] not in bases:
                return self._search("." + absolute, elsewhere[0])
        plain = next((stem for stem in stems if stem in self._folders), None)
        return (
            Module(plain + os.sep + "__init__.py", self._name(plain), "", self._parsed)
            if plain
            else None
        )

    def _bases(self, folder: str) -> list[str]:
        """Where absolute imports may start, nearest first."""
        root, current, found = self.root or folder, folder, []
        while len(current) >= len(root) and current != os.path.dirname(current):
            found += [current] * (os.path.join(current, "__init__.py") not in self.modules)
            current = os.path.dirname(current)
        return [*found, os.path.join(root, "src"), root, current, folder]

    @cached_property
    def _top_level(self) -> dict[str, list[str]]:
        """For each module or package that is not inside a package, the folders that have it."""
        found = defaultdict(list)
        for path, module in self.modules.items():
            folder = os.path.dirname(path.removesuffix(os.sep + "__init__.py"))
            if os.path.join(folder, "__init__.py") not in self.modules:
                found[module.stem].append(folder)
        return found


def _closure(names: set[str], edges: dict[str, set[str]]) -> set[str]:
    stack, found = list(names), set(names)
    while stack:
        new = edges.get(stack.pop(), set()) - found
        found |= new
        stack += new
    return found
