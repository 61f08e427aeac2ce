"""What names mean at a statement: how to spell torch's, and which are free."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple

from torchmend_codemods.transforms.code import DEFINITIONS, FUNCTIONS, Code, Place

_SCRIPTING = re.compile(r"jit\b|script_method|ScriptModule")
_WORD = re.compile(r"\w+")
# Modules that define what torch also offers under a shorter name.
_DEFINED_IN = re.compile(r"(?<=torch\.nn)\.parameter(?=\.)|(?<=torch)\.autograd\.grad_mode(?=\.)")


class Binding(NamedTuple):
    name: str
    place: Place
    scope: Place | None  # The function or class; None for the module.
    imported: str | None  # The full name, for an import.


class MissingImport(NamedTuple):
    name: str  # What to import torch as.
    function: Place | None  # Where; None for the module.
    beside: Place | None  # An import from torch, which it should be as optional as.


def scopes_of(place: Place) -> list[Place | None]:
    """The scopes whose names a statement sees, from the innermost."""
    around = [p for p in place.outward() if p is not place and isinstance(p.node, DEFINITIONS)]
    return [*around[:1], *(p for p in around[1:] if isinstance(p.node, FUNCTIONS)), None]


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


class Names:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._bindings: dict[str, list[Binding]] = {}
        self._words: dict[Place | None, set[str]] = {}
        self._temporaries: dict[Place | None, set[str]] = defaultdict(set)
        self.missing: dict[MissingImport, None] = {}

    def spell(self, full_name: str, place: Place) -> str:
        """The code for a name such as `torch.nn.Parameter`. Notes an import that it needs."""
        for binding in self._torch_imports:
            if f"{full_name}.".startswith(f"{binding.imported}."):
                if self._imported_as(binding.name, place) == binding.imported:
                    return binding.name + full_name.removeprefix(binding.imported or "")
        return self._import_torch(place) + full_name.removeprefix("torch")

    def meaning(self, node: ast.expr, place: Place) -> str | None:
        """The full name of an imported, dotted name."""
        if isinstance(node, ast.Attribute):
            owner = self.meaning(node.value, place)
            return owner and f"{owner}.{node.attr}"
        return self._imported_as(node.id, place) if isinstance(node, ast.Name) else None

    def temporary(
        self, place: Place, candidates: Sequence[str], taken: Container[str | None] = ()
    ) -> str:
        """A free name for a value that only the next statements use. Others may use it again."""
        function = _outermost_function(place)
        name = self._free(function, candidates, taken)
        self._temporaries[function].add(name)
        return name

    def variable(self, place: Place, candidates: Sequence[str]) -> str:
        """A free name that no other fix in the function gets."""
        function = _outermost_function(place)
        name = self._free(function, candidates, self._temporaries[function])
        self._words[function].add(name)
        return name

    def _free(
        self, function: Place | None, candidates: Sequence[str], taken: Container[str | None]
    ) -> str:
        if function not in self._words:
            text = self._code.code(function.node) if function else self._code.text
            self._words[function] = set(_WORD.findall(text))
        names = chain(candidates, (f"{candidates[0]}_{number}" for number in count(2)))
        return next(n for n in names if n not in self._words[function] and n not in taken)

    def bindings(self, name: str) -> list[Binding]:
        """Where the file binds a name. A lambda or comprehension counts for the scope around it."""
        if name not in self._bindings:
            self._bindings[name] = [
                binding
                for place in self._places_with(name)
                for binding in _bindings_in(place)
                if binding.name == name
            ]
        return self._bindings[name]

    def _places_with(self, word: str) -> list[Place]:
        """The statements that may bind or import a word. Most uses have a dot after them."""
        code, places = self._code, dict[Place, None]()
        for hit in re.finditer(rf"{word}(?<![\w.]{word})\b", code.text):
            if code.text.startswith(".", hit.end()):
                line = code.text[code.text.rfind("\n", 0, hit.start()) + 1 : hit.start()]
                if "import" not in line and "from" not in line:
                    continue
            if place := code.place_at(hit.start()):
                # The name may be in a later header, such as `except E as name`.
                is_later = hit.start() >= place.span.end
                places |= dict.fromkeys(place.outward() if is_later else [place])
        return list(places)

    @cached_property
    def _torch_imports(self) -> list[Binding]:
        """Those with the longest full names, and so the shortest spellings, come first."""
        places = self._places_with("torch")
        imports = (p for p in places if isinstance(p.node, (ast.Import, ast.ImportFrom)))
        found = [binding for place in imports for binding in _bindings_in(place)]
        own = [b for b in found if (b.imported or "").partition(".")[0] == "torch"]
        return sorted(own, key=lambda binding: -(binding.imported or "").count("."))

    def _visible(self, name: str, place: Place) -> list[Binding]:
        for scope in scopes_of(place):
            if found := [binding for binding in self.bindings(name) if binding.scope is scope]:
                return found
        return []

    def _imported_as(self, name: str, place: Place) -> str | None:
        bindings = self._visible(name, place)
        if len({binding.imported for binding in bindings}) != 1:
            return None
        return bindings[0].imported if any(_has_run(b, place) for b in bindings) else None

    def _import_torch(self, place: Place) -> str:
        scopes, bindings = scopes_of(place), self._visible("torch", place)
        function = next((s for s in scopes if s and isinstance(s.node, FUNCTIONS)), None)
        if not bindings and self._uses_starred_torch(function, place):
            return "torch"
        name = "torch"
        if any(binding.imported != "torch" for binding in bindings):
            name = self._free(None, ("th", "_torch"), ())
        elif bindings and bindings[0].scope:
            # An import that has not run yet still hides the module's.
            self.missing[MissingImport(name, function, None)] = None
            return name
        eager = [b.place for b in self._torch_imports if not b.scope and _has_run(b, place)]
        beside = min(eager, key=lambda p: (len(list(p.outward())), p.span), default=None)
        # A file that takes care to load without torch still does, unless TorchScript may read it.
        is_lazy = self._torch_imports and not beside and not _SCRIPTING.search(self._code.text)
        self.missing[MissingImport(name, function if is_lazy else None, beside)] = None
        return name

    def _uses_starred_torch(self, function: Place | None, place: Place) -> bool:
        """Whether the code around relies on a star import for the name already."""
        body = self._code.tree.body
        return any(isinstance(s, ast.ImportFrom) and s.names[0].name == "*" for s in body) and any(
            isinstance(node, ast.Name) and node.id == "torch"
            for node in ast.walk((function or place).node)
        )


def _outermost_function(place: Place) -> Place | None:
    return [None, *(p for p in place.outward() if isinstance(p.node, FUNCTIONS))][-1]


def _bindings_in(place: Place) -> Iterator[Binding]:
    statement, scope = place.node, scopes_of(place)[0]
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        for alias in statement.names:
            full_name = alias.name if alias.asname else bound_name(alias)
            if isinstance(statement, ast.ImportFrom):
                full_name = f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
            yield Binding(bound_name(alias), place, scope, _DEFINED_IN.sub("", full_name))
        return
    match statement:
        case ast.Assign(value=ast.Constant(None)) if place.parent and not scope:
            return  # The fallback for an import that failed.
    for node in (statement, *place.parents):
        if isinstance(node, ast.arg):
            is_own = place.parents[place.parents[node]] is statement
            yield Binding(node.arg, place, place if is_own else scope, None)
        elif isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                yield Binding(node.id, place, scope, None)
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            yield Binding(name, place, scope, None)


def _has_run(binding: Binding, place: Place) -> bool:
    """Whether an import has run when a statement does."""
    own = binding.place
    is_deferred = any(s and isinstance(s.node, FUNCTIONS) for s in scopes_of(place))
    if own.span.start > place.span.start and (binding.scope or not is_deferred):
        return False
    tests = [outer.node.test for outer in own.outward() if isinstance(outer.node, ast.If)]
    if any(re.search("TYPE_CHECKING|MYPY|^False$", ast.unparse(test)) for test in tests):
        return False
    if any(outer.block is own.block for outer in place.outward()):
        return True
    # A module's optional import is trusted, as code that handles tensors runs only with torch.
    return not binding.scope and not any("__name__" in ast.unparse(test) for test in tests)
