"""What a name refers to, across scopes and imports, and who refers to a variable."""

from __future__ import annotations

import builtins
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.project import Module, Project
from torchmend_codemods.analysis.solver import Solver

# An operation of the project, one of its modules, or the dotted name of something outside it.
Symbol = Op | Module | str

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_AS, _WORD = re.compile(r" as (\w+)"), re.compile(r"\w+")
_STAR = re.compile(r"from [\w.]*?(\w+) import \*")
_LAST_WORD = re.compile(r"(\w+)\.$")
_IMPORT = re.compile(r"from +([\w.]+) +import *(?:\([^)]*|(?:[^\n]|\\\n\n?)*)\Z")
_REFERENCES = frozenset((Kind.FREE, Kind.IMPORT, Kind.ATTRIBUTE, Kind.PHI))
# What `from ... import *` usually brings, where its source is out of sight.
_CONVENTIONAL = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "Variable": "torch.autograd.Variable",
    "init": "torch.nn.init",
}


class Symbols:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._resolved: Solver[Op, Symbol] = Solver(self._resolve)
        self._exported: Solver[tuple[Module, str], Op] = Solver(self._export)
        self._dotted: dict[Op, str] = {}

    def resolve(self, op: Op) -> frozenset[Symbol]:
        """What a name or a dotted name stands for. Any other operation stands for itself."""
        return self._resolved.ask(op) if op.kind in _REFERENCES else frozenset((op,))

    def dotted(self, op: Op) -> str:
        """The outside name that this is, as "torch.nn.Linear" or "len"; else empty."""
        name = self._dotted.get(op)
        if name is None:
            names = [each for each in self.resolve(op) if isinstance(each, str)]
            name = self._dotted[op] = max(names, key=_torch_first, default="")
        return name

    def callee(self, op: Op) -> str:
        """The outside name of what a call calls."""
        return self.dotted(op.args[0]) if op.kind is Kind.CALL else ""

    def _resolve(self, op: Op) -> Iterator[Symbol]:
        if op.kind is Kind.PHI:
            yield from self._all(op.args)
        elif op.kind is Kind.FREE:
            yield from self._free(op)
        elif op.kind is Kind.IMPORT:
            yield from self._imported(op.name, op.function.module)
        else:
            for owner in self.resolve(op.args[0]):
                if isinstance(owner, str):
                    is_short = owner.count(".") < 8  # `x = x.parent` in a loop has no end.
                    yield f"{owner}.{op.name}" if is_short else owner
                elif isinstance(owner, Module) and op.name != ANY:
                    yield from self._member(owner, op.name) or [op]
                elif isinstance(owner, Module) or owner.kind is not Kind.CONSTANT:
                    yield op

    def _all(self, ops: Iterable[Op]) -> list[Symbol]:
        return [symbol for op in ops for symbol in self.resolve(op)]

    def _free(self, op: Op) -> list[Symbol]:
        bound = self.bindings(op)
        if bound:
            return self._all(bound)
        stars = op.function.module.top.body.bindings.get("*", ())
        outside = [each.name[:-1] for each in stars if each.name.startswith("torch.")]
        is_builtin = op.name in vars(builtins)
        if outside and not is_builtin and op.name not in _CONVENTIONAL:
            return [outside[-1] + op.name]
        return [_CONVENTIONAL.get(op.name, op.name)]

    def bindings(self, free: Op) -> list[Op]:
        """All that a free variable is ever bound to."""
        name, module = free.name, free.function.module
        is_declared = name in module.declared["global"] or name in module.declared["nonlocal"]
        stores = module.named(name) if is_declared else ()
        found = [op.args[0] for op in stores if op.kind is Kind.STORE_FREE]
        scope = free.function.outer
        while scope and scope.outer:
            if not scope.is_class and name in scope.body.bindings:
                return found + scope.body.bindings[name]
            scope = scope.outer
        return found + sorted(self._exported.ask((module, name)), key=position)

    def hides_builtin(self, function: Function, name: str) -> bool:
        """Whether the function, a scope around it or a starred import binds the name."""
        scopes = [function]
        for scope in scopes:
            if name in scope.body.bindings and (scope is function or not scope.is_class):
                return True
            stars = scope.body.bindings.get("*", ())
            sources = (self._locate(_package(each.name), scope.module) for each in stars)
            outer = (scope.outer, *(each.top for each in sources if each))
            scopes += [each for each in outer if each and each not in scopes]
        return False

    def _export(self, key: tuple[Module, str]) -> Iterator[Op]:
        module, name = key
        bindings = module.top.body.bindings
        yield from bindings.get(name, ())
        if "*" not in bindings or name in vars(builtins):
            return
        last = max((op.index for op in bindings.get(name, ())), default=0)
        for star in (each for each in bindings["*"] if each.index > last):
            source = self._locate(_package(star.name), module)
            folder = source.path.removesuffix("__init__.py") if source else ""
            passes_on = (
                source
                and folder == source.path
                and any(w in source.text for w in ("import *", name))
            )
            if source and (
                passes_on or any(path.startswith(folder) for path in self._binding_files(name))
            ):
                yield from self._exported.ask((source, name))

    @memo
    def _binding_files(self, name: str) -> list[str]:
        """The files that may define the name; if none does, those that may import it."""
        files = self._project.mentioning(name)
        defining = [
            file
            for file in files
            if any(file.text.endswith(("\n", "def ", "class "), 0, at) for at in file.offsets(name))
        ]
        return [file.path for file in defining or files]

    def _locate(self, name: str, importer: Module) -> Module | None:
        is_library = name.partition(".")[0] in _LIBRARIES
        if is_library and not self._is_beside(name, importer):
            return None
        return self._project.locate(name, importer)

    def _is_beside(self, name: str, importer: Module) -> bool:
        """Whether a script's neighbour, such as `code.py`, hides the library of that name."""
        folder, modules = os.path.dirname(importer.path), self._project.modules
        is_script = os.path.join(folder, "__init__.py") not in modules
        return is_script and os.path.join(folder, name.partition(".")[0] + ".py") in modules

    def _imported(self, name: str, importer: Module) -> list[Symbol]:
        package, last = _package(name), name.rpartition(".")[2]
        if not package:
            return [self._locate(name, importer) or name]
        source = self._locate(package, importer)
        if source is None:
            return [name]
        # A package's own `from . import x` is the submodule, not the variable that it binds.
        return self._member(source, last, is_submodule=source is importer) or [name]

    def _member(self, module: Module, name: str, is_submodule: bool = False) -> list[Symbol]:
        is_package = module.path.endswith("__init__.py")
        inner = self._project.locate("." + name, module) if is_package else None
        if inner and (is_submodule or name not in module.top.body.bindings):
            return [inner]
        bound = self._exported.ask((module, name))
        return self._all(bound) + ([inner] if inner else [])

    def loads(self, op: Op) -> Iterator[Op]:
        """Where inner functions and other files read a variable that is bound to `op`."""
        function = op.function
        if function.is_class or (function.outer and not function.body.defined):
            return
        for name in function.body.variables.get(op, ()):
            for load in function.module.named(
                name, function.module.offsets(name, *function.extent)
            ):
                if load.kind is Kind.FREE and op in self.bindings(load):
                    yield load
            if function.outer is None:
                yield from self._foreign_loads(op, name)

    def _foreign_loads(self, op: Op, name: str) -> Iterator[Op]:
        meant = self.resolve(op)
        for file in self.importers(op.function.module, name):
            for load in file.named(name):
                if load.kind in _REFERENCES and not meant.isdisjoint(self.resolve(load)):
                    yield load

    def importers(self, module: Module, name: str) -> list[Module]:
        """The other files that can take the name from the module, judged by their text."""
        mentions = [file for file in self._project.mentioning(name) if file is not module]
        sources, found = [module], []
        for source in sources if mentions else ():
            for file in self._star_importers.get(source.stem, ()):
                sources += [file] * (file not in sources)
        stems = {source.stem for source in sources}
        for file in mentions:
            if (file in sources and not file.has(f"def {name}(")) or self._may_take(
                file, name, stems
            ):
                found.append(file)
        return found

    def _may_take(self, file: Module, name: str, stems: set[str]) -> bool:
        """Whether the file imports the name from a module with such a stem, or reads it off one."""
        found = self._spelled_sources(file, name)
        return "" in found or not found.isdisjoint(stems)

    @memo
    def _spelled_sources(self, file: Module, name: str) -> set[str]:
        """The last parts of the modules that the text takes the name from; "" for a package."""
        text, found = file.text, set()
        for at in file.offsets(name):
            if text[at - 1] == ".":
                if owner := _LAST_WORD.search(text, max(at - 80, 0), at):
                    found |= {owner[1], *self._renamed(file).get(owner[1], ())}
            elif statement := _IMPORT.match(text, max(text.rfind("from ", 0, at), 0), at):
                found.add(statement[1].rpartition(".")[2])
        return found

    @memo
    def _renamed(self, file: Module) -> dict[str, list[str]]:
        """For each `x as y`, by y."""
        found: dict[str, list[str]] = {}
        for match in _AS.finditer(file.text):
            for original in _WORD.findall(file.text, max(match.start() - 80, 0), match.start())[
                -1:
            ]:
                found.setdefault(match[1], []).append(original)
        return found

    @cached_property
    def _star_importers(self) -> dict[str, list[Module]]:
        """By the stem of a module, the files that import all of it."""
        found: dict[str, list[Module]] = {}
        for file in self._project.modules.values():
            for stem in _STAR.findall(file.text) if "import *" in file.text else ():
                found.setdefault(stem, []).append(file)
        return found

    def may_be_own(self, op: Op) -> bool:
        """Whether one of torch's names may be rebound to anything else, as by `import *`."""
        names = op.function.body.variables.get(op, ()) if op.function.outer is None else ()
        others = (each for name in names for each in self._exported.ask((op.function.module, name)))
        return not all(map(_is_torch_or_absent, self._all((op, *others))))

    def functions(self, op: Op) -> list[Function]:
        """The functions and classes that a name stands for."""
        found = [s for s in self.resolve(op) if isinstance(s, Op) and s.kind is Kind.DEFINE]
        return [each.function.body.defined[each] for each in sorted(found, key=position)]


def position(op: Op) -> tuple[str, int, int]:
    """An order that is the same in every run."""
    return op.function.module.name, op.line, op.index


def _package(name: str) -> str:
    package = name[: len(name) - len(name.rpartition(".")[2])]
    return package.removesuffix(".") if package.strip(".") else package


def _is_torch_or_absent(symbol: Symbol) -> bool:
    if isinstance(symbol, str):
        return symbol.startswith("torch.")
    return isinstance(symbol, Op) and symbol.literal is None


def _torch_first(name: str) -> tuple[bool, str]:
    return name.startswith("torch"), name
