"""The files around the one being analysed, and the imports that connect them."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis.scopes import Module
from torchmend_codemods.documents import read_document, source_files
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import parse

_ROOT_MARKERS = (".git", ".hg", "pyproject.toml", "setup.py", "setup.cfg")
_IMPORT = re.compile(r"import\b[ \t]*(\([^)]*|(?:[^\r\n#;\\]|\\\r?\n)*)")
_FROM = re.compile(r"\s*(?:from\s+([\w.]+)\s*)?")
_NAME = re.compile(r"(?:^|[(,\r\n])\s*([\w.]+)")


def find_root(folder: str) -> str:
    """The top of the project that holds `folder`, an absolute path."""
    home, working = os.path.expanduser("~"), os.getcwd()
    found, current = None, folder
    while current not in (home, above := os.path.dirname(current)):
        if any(os.path.exists(os.path.join(current, marker)) for marker in _ROOT_MARKERS):
            return current
        if current == working:
            found = current
        current = above
    top = _import_base(folder)
    return min(found or top, top, key=len) if top != home else folder


def _import_base(folder: str) -> str:
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder = os.path.dirname(folder)
    return folder


class Project:
    """Reads files only when asked. Without a root, there are no other files."""

    def __init__(self, root: str | None = None) -> None:
        self.root = root
        self.parsed_size = 0
        self._texts: dict[str, str] = {}
        self._modules: dict[str, Module | None] = {}
        self._located: dict[tuple[str, str], str | None] = {}
        self._importers: dict[str, list[str]] = {}
        self._imports: dict[str, list[str]] = {}
        self._listings: dict[str, set[str]] = {}
        self._matches: dict[tuple[str, tuple[str, ...]], bool] = {}

    def text(self, path: str) -> str:
        if path not in self._texts:
            try:
                self._texts[path] = read_document(path).code
            except SourceError:
                # Reported where the file itself is processed; as evidence it shows nothing.
                self._texts[path] = ""
        return self._texts[path]

    def remember(self, path: str, text: str) -> None:
        """Take a file's code from a caller that has read it anyway."""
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
            known = self._modules[path] = Module(path, text, parse(text))
            self._texts[path] = text
            self.parsed_size += len(text)
        return known

    def module(self, path: str) -> Module | None:
        if path not in self._modules:
            try:
                self.open(path, self.text(path))
            except SourceError:
                self._modules[path] = None
        return self._modules[path]

    def forget_trees(self) -> None:
        self._modules.clear()
        self.parsed_size = 0

    def locate(self, name: str, importer: str) -> str | None:
        """The file of the module that `importer` calls `name`, which may start with dots."""
        folder = os.path.dirname(importer)
        if (name, folder) not in self._located:
            self._located[name, folder] = self._search(name, folder) if self.root else None
        return self._located[name, folder]

    def _search(self, name: str, folder: str) -> str | None:
        absolute = name.lstrip(".")
        top = absolute.partition(".")[0]
        if absolute != name:
            bases = [os.path.normpath(folder + "/.." * (len(name) - len(absolute) - 1))]
        else:
            bases = [base for base in self._bases(folder) if top in self._entries(base)]
        for base in bases:
            stem = os.path.join(base, *absolute.split(".")) if absolute else base
            for path in (stem + ".py", os.path.join(stem, "__init__.py")):
                if os.path.isfile(path):
                    return path
        return None

    def _bases(self, folder: str) -> Iterator[str]:
        """Where absolute imports may start, nearest first."""
        root, current = self.root or folder, folder
        while len(current) >= len(root) and current != os.path.dirname(current):
            if "__init__" not in self._entries(current):
                yield current
            current = os.path.dirname(current)
        yield from (os.path.join(root, "src"), root, current, folder)

    def _entries(self, folder: str) -> set[str]:
        if folder not in self._listings:
            names = os.listdir(folder) if os.access(folder + "/.", os.R_OK) else []
            self._listings[folder] = {name.removesuffix(".py") for name in names}
        return self._listings[folder]

    def imports(self, path: str) -> list[str]:
        """The project's files that `path` imports."""
        if path not in self._imports:
            found = (self.locate(name, path) for name in self._imported_names(path))
            self._imports[path] = sorted({file for file in found if file and file != path})
        return self._imports[path]

    def importers(self, path: str) -> list[str]:
        """The files that import `path`, directly or through packages that re-export it."""
        if path not in self._importers:
            found = self._direct_importers(path)
            for file in found:  # Grows as packages turn up.
                if file.endswith("__init__.py") and path.startswith(os.path.dirname(file)):
                    found += sorted(set(self._direct_importers(file)) - set(found))
            self._importers[path] = sorted(set(found) - {path})
        return self._importers[path]

    def _direct_importers(self, path: str) -> list[str]:
        stem = os.path.basename(path.removesuffix(".py").removesuffix(os.sep + "__init__"))
        candidates = self._imports_by_stem.get(stem, ())
        return sorted({file for file, name in candidates if self.locate(name, file) == path})

    @cached_property
    def _imports_by_stem(self) -> dict[str, list[tuple[str, str]]]:
        index = defaultdict(list)
        for path in source_files(self.root) if self.root else ():
            for name in self._imported_names(path):
                stem = name.rpartition(".")[2]
                above = os.path.normpath(path + "/.." * len(name)) if not stem else ""
                index[stem or os.path.basename(above)].append((path, name))
        return index

    def _imported_names(self, path: str) -> Iterator[str]:
        """What may be module names in import statements, read without parsing the file."""
        text = self.text(path)
        for match in _IMPORT.finditer(text):
            start = match.start()
            head = _FROM.fullmatch(text, text.rfind("\n", 0, start) + 1, start)
            if head is None:
                continue
            package = head[1] or ""
            if package:
                yield package
                package += "" if package.endswith(".") else "."
            for name in _NAME.findall(match[1]):
                yield package + name
