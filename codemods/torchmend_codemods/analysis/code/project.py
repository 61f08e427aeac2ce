"""The files around the one being analysed, and the imports that connect them."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis.code.scopes import Module
from torchmend_codemods.analysis.code.words import find_use
from torchmend_codemods.documents import read_document
from torchmend_codemods.errors import SourceError
from torchmend_codemods.repository import project_files

_TREE_BYTES_PER_CHARACTER = 40
_IMPORT = re.compile(r"import\b[ \t]*(\([^)]*|(?:[^\r\n#;\\]|\\\r?\n)*)")
_QUOTED = re.compile(r"""["'](\w+)["']""")
_FROM = re.compile(r"\s*(?:from\s+([\w.]+)\s*)?")
_NAME = re.compile(r"(?:^|[(,\r\n])\s*([\w.]+|\*)")


class Project:
    """Reads files only when asked. Without a root, there are no other files."""

    def __init__(self, root: str | None = None) -> None:
        self.root = root
        self._text_size = 0
        self._texts: dict[str, str] = {}
        self._modules: dict[str, Module | None] = {}
        self._located: dict[tuple[str, str], str | None] = {}
        self._importers: dict[str, dict[str, set[str]]] = {}
        self._users: dict[tuple[str, str], list[str]] = {}
        self._mentions: dict[tuple[str, str], bool] = {}
        self._imports: dict[str, list[str]] = {}
        self._search_paths: dict[str, list[str]] = {}
        self._quoted: dict[str, set[str]] = {}
        self._listings: dict[str, set[str]] = {}
        self._matches: dict[tuple[str, tuple[str, ...]], bool] = {}

    def text(self, path: str) -> str:
        if path not in self._texts:
            try:
                self.remember(path, read_document(path).code)
            except SourceError:
                # Reported where the file itself is processed; as evidence it shows nothing.
                self._texts[path] = ""
        return self._texts[path]

    def remember(self, path: str, text: str) -> None:
        """Take a file's code from a caller that has read it anyway."""
        self._text_size += len(text) * (path not in self._texts)
        self._texts[path] = text

    def matches(self, path: str, patterns: tuple[str, ...]) -> bool:
        if (path, patterns) not in self._matches:
            text = self.text(path)
            self._matches[path, patterns] = any(re.search(each, text) for each in patterns)
        return self._matches[path, patterns]

    def open(self, path: str, text: str) -> Module:
        """Parse the source under analysis, which may differ from what is on disk."""
        known = self._modules.get(path)
        if known is None or known.source.text != text:
            known = self._modules[path] = Module(path, text)
            self._texts[path] = text
        return known

    def module(self, path: str) -> Module | None:
        if path not in self._modules:
            try:
                self.open(path, self.text(path))
            except SourceError:
                self._modules[path] = None
        return self._modules[path]

    @property
    def footprint(self) -> tuple[int, int]:
        """Roughly how many bytes the texts take, and how many the syntax trees."""
        parsed = sum(module.outline.parsed_size for module in self._modules.values() if module)
        return self._text_size, parsed * _TREE_BYTES_PER_CHARACTER

    def forget_trees(self) -> None:
        self._modules.clear()

    def locate(self, name: str, importer: str) -> str | None:
        """The file of the module that `importer` calls `name`, which may start with dots."""
        folder = importer.rpartition(os.sep)[0]
        if (name, folder) not in self._located:
            self._located[name, folder] = self._search(name, folder) if self.root else None
        return self._located[name, folder]

    def _search(self, name: str, folder: str) -> str | None:
        absolute = name.lstrip(".")
        top = absolute.partition(".")[0]
        if absolute != name:
            bases = [os.path.normpath(folder + "/.." * (len(name) - len(absolute) - 1))]
        else:
            bases = [
                b
                for b in self._bases(folder)
                if not self._entries(b).isdisjoint((top, f"{top}.py"))
            ]
        for base in bases:
            stem = os.sep.join([base, *absolute.split(".")]) if absolute else base
            above, _, last = stem.rpartition(os.sep)
            if f"{last}.py" in self._entries(above):
                return f"{stem}.py"
            if last in self._entries(above) and "__init__.py" in self._entries(stem):
                return f"{stem}{os.sep}__init__.py"
        return None

    def _bases(self, folder: str) -> list[str]:
        """Where absolute imports may start, nearest first."""
        if folder not in self._search_paths:
            root, current, found = self.root or folder, folder, []
            while len(current) >= len(root) and current != os.path.dirname(current):
                found += [current] * ("__init__.py" not in self._entries(current))
                current = os.path.dirname(current)
            self._search_paths[folder] = [*found, os.path.join(root, "src"), root, current, folder]
        return self._search_paths[folder]

    def _entries(self, folder: str) -> set[str]:
        if folder not in self._listings:
            is_readable = os.access(folder + "/.", os.R_OK)
            self._listings[folder] = set(os.listdir(folder + "/") if is_readable else ())
        return self._listings[folder]

    def imports(self, path: str) -> list[str]:
        """The project's files that `path` imports."""
        if path not in self._imports:
            found = (self.locate(name, path) for name, _ in self._imported_names(path))
            self._imports[path] = sorted({file for file in found if file and file != path})
        return self._imports[path]

    def importers(self, path: str) -> dict[str, set[str]]:
        """The files that import `path`, each with the names that it takes; "*" is all of them."""
        if path not in self._importers:
            stem = os.path.basename(path.removesuffix(".py").removesuffix(os.sep + "__init__"))
            found = self._importers[path] = {}
            for file, module, names in self._imports_by_stem.get(stem, ()):
                if file != path and self.locate(module, file) == path:
                    found.setdefault(file, set()).update(_NAME.findall(names))
        return self._importers[path]

    def users(self, path: str, name: str) -> list[str]:
        """The files that import a module's `name`, also through a package."""
        if (path, name) not in self._users:
            sources, found = [path], set()
            for source in sources:  # Grows as packages re-export the name.
                for file, names in self.importers(source).items():
                    if name in names or ("*" in names and self.mentions(file, name)):
                        found.add(file)
                    passes_on = file.endswith("__init__.py") and not names.isdisjoint(("*", name))
                    if (
                        passes_on
                        and file not in sources
                        and (file in found or self.mentions(file, "import *"))
                    ):
                        sources.append(file)
            self._users[path, name] = sorted(found - {path})
        return self._users[path, name]

    def quoted_names(self, path: str) -> set[str]:
        if path not in self._quoted:
            self._quoted[path] = set(_QUOTED.findall(self.text(path)))
        return self._quoted[path]

    def mentions(self, path: str, word: str) -> bool:
        """Whether the file has the name, or the `.attribute`, other than where it defines it."""
        if (path, word) not in self._mentions:
            self._mentions[path, word] = any(find_use(self.text(path), word))
        return self._mentions[path, word]

    @cached_property
    def _imports_by_stem(self) -> dict[str, list[tuple[str, str, str]]]:
        paths = project_files(self.root) if self.root else []
        stems = {part for path in paths for part in path.removesuffix(".py").split(os.sep)[-2:]}
        index = defaultdict(list)
        for path in paths:
            for module, names in self._imported_names(path):
                stem = module.rpartition(".")[2]
                stem = stem or os.path.basename(os.path.normpath(path + "/.." * len(module)))
                if stem in stems:
                    index[stem].append((path, module, names))
        return index

    def _imported_names(self, path: str) -> Iterator[tuple[str, str]]:
        """What may be modules in import statements, with the names taken, read without parsing."""
        text = self.text(path)
        for match in _IMPORT.finditer(text):
            start = match.start()
            head = _FROM.fullmatch(text, text.rfind("\n", 0, start) + 1, start)
            if head is None:
                continue
            package = head[1] or ""
            if package:
                yield package, match[1]
                package += "" if package.endswith(".") else "."
            for name in _NAME.findall(match[1]):
                yield package + name, "*"
