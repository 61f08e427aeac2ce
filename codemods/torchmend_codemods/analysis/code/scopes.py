"""Modules, classes and functions, each indexed on first use, and which bindings reach a use."""

from __future__ import annotations

import ast
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter

from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding, How
from torchmend_codemods.analysis.code.index import Index
from torchmend_codemods.analysis.code.outline import Outline
from torchmend_codemods.analysis.code.syntax import begin, dotted, finish, parent
from torchmend_codemods.analysis.code.words import find_word
from torchmend_codemods.source import Source

scope_of: Callable[[ast.AST], Scope] = attrgetter("scope")

# Past this many candidates, a name counts as holding anything.
_MAX_REACHING = 32
_DECLARED = re.compile(r"\w+ +(\w+(?: *, *\w+)*) *(?:[#;\r\n]|$)")
_ASSIGNED = re.compile(r" *(?:[,:)][^\n=(]*)?=(?!=)")


class Scope:
    def __init__(self, node: ast.AST, outer: Scope | None, module: Module) -> None:
        self.node, self.outer, self.module = node, outer, module
        self.name: str = getattr(node, "name", "")
        self.is_function = isinstance(node, syntax.FUNCTIONS)
        self.is_class = isinstance(node, ast.ClassDef)
        self._occurrences: dict[str, list[ast.AST]] = {}
        self._loads: dict[str, list[ast.expr]] = {}
        self._grouped: set[str] = set()
        self._bindings: dict[str, list[Binding]] = {}
        self._reaching: dict[ast.AST, list[Binding]] = {}
        self._readers: dict[str, dict[Binding, list[ast.expr]]] = {}

    @cached_property
    def index(self) -> Index:
        if isinstance(self.node, syntax.FUNCTIONS):
            self.module.outline.fill(self.node)
        return Index(self)

    @cached_property
    def children(self) -> list[Scope]:
        return [Scope(node, self, self.module) for node in self.index.definitions]

    @property
    def owner(self) -> Scope | None:
        """The class of a method."""
        return self.outer if self.is_function and self.outer and self.outer.is_class else None

    @cached_property
    def decorators(self) -> list[str]:
        nodes = getattr(self.node, "decorator_list", [])
        return [syntax.last_name(getattr(node, "func", node)) for node in nodes]

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """The positional ones."""
        if not isinstance(self.node, syntax.FUNCTIONS):
            return []
        assert self.index  # Links the parameters to this scope.
        return [*self.node.args.posonlyargs, *self.node.args.args]

    @cached_property
    def self_name(self) -> str:
        bound = self.owner and self.parameters and "staticmethod" not in self.decorators
        return self.parameters[0].arg if bound else ""

    def returned(self) -> list[ast.expr]:
        """What the function returns or yields."""
        return [result.value for result in self.index.results if result.value]

    @cached_property
    def type_tests(self) -> dict[str, list[ast.Call]]:
        """The calls that ask what a variable is, by its spelling."""
        tests = defaultdict(list)
        for name in ("isinstance", "is_tensor", "hasattr"):
            nodes = (*self.index.names.get(name, ()), *self.index.attributes.get(name, ()))
            for call in filter(None, map(syntax.call_of, nodes)):
                if call.args and (name != "hasattr" or syntax.literal(call.args[-1]) == "data"):
                    tests[dotted(call.args[0])].append(call)
        tests.pop("", None)
        return tests

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer

    def child(self, node: ast.AST) -> Scope:
        return self.children[bisect_left(self._child_lines, getattr(node, "lineno", 0))]

    @cached_property
    def _child_lines(self) -> list[int]:
        return [begin(child.node) >> 24 for child in self.children]

    def child_at(self, line: int) -> Scope | None:
        at = bisect_right(self._child_lines, line)
        child = self.children[at - 1] if at else None
        return child if child and line <= finish(child.node) >> 24 else None

    def occurrences(self, key: str) -> list[ast.AST]:
        """Every node that spells the name or dotted attribute `key`, in source order."""
        if key not in self._occurrences:
            member = key.rpartition(".")[2]
            if member == key:
                self._occurrences[key] = sorted(self.index.names.get(key, ()), key=begin)
            elif member not in self._grouped:
                self._grouped.add(member)
                for node in sorted(self.index.attributes.get(member, ()), key=begin):
                    if spelling := dotted(node):
                        self._occurrences.setdefault(spelling, []).append(node)
        return self._occurrences.get(key, [])

    def loads(self, key: str) -> list[ast.expr]:
        if key not in self._loads:
            nodes = filter(syntax.is_load, self.occurrences(key))
            self._loads[key] = [node for node in nodes if isinstance(node, ast.expr)]
        return self._loads[key]

    def bindings(self, key: str) -> list[Binding]:
        if key not in self._bindings:
            found = [Binding(node) for node in self.occurrences(key) if not syntax.is_load(node)]
            self._bindings[key] = sorted(found, key=attrgetter("when"))
        return self._bindings[key]

    def reaching(self, use: ast.expr) -> list[Binding]:
        """The bindings that can give the name or dotted attribute `use` its value.

        A name that the scope does not bind gets all bindings of the scope that does.
        """
        if use not in self._reaching:
            key = dotted(use)
            if self.outer and self.is_function and begin(use) < begin(syntax.body_of(self.node)[0]):
                # A default or an annotation is evaluated outside the function.
                found = self.outer.bindings(key) if key else []
                found = (
                    found
                    if not any(b.region for b in self.bindings(key))
                    else self._reaching_here(key, use)
                )
            else:
                found = self._reaching_here(key, use) if key else []
            if isinstance(use, ast.Name) and (not found or key in self.index.declared_outside):
                found = found + self._outer_bindings(key)
            if found and key in self.module.rebound_names:
                found = [*found, *(b for b in self.module.rebindings(key) if b not in found)]
            self._reaching[use] = found
        return self._reaching[use]

    def readers(self, binding: Binding) -> list[ast.expr]:
        """The uses in this scope that `binding` reaches."""
        key = dotted(binding.node) or getattr(binding.node, "arg", "")
        if key not in self._readers:
            readers: dict[Binding, list[ast.expr]] = defaultdict(list)
            self._readers[key] = readers
            for use in self.occurrences(key):
                reads = syntax.is_load(use) or isinstance(parent(use), ast.AugAssign)
                if reads and isinstance(use, ast.expr):
                    for reaching in self.reaching(use):
                        readers[reaching].append(use)
        return self._readers[key].get(binding, [])

    def captures(self, name: str) -> list[ast.expr]:
        """The uses of this scope's `name` in the functions and classes inside it."""
        if not self.children:
            return []
        return [
            use
            for inner in self.module.scopes_with(name)
            if inner is not self and self in inner.chain()
            for use in inner.loads(name)
            if any(scope_of(binding.node) is self for binding in inner.reaching(use))
        ]

    def _reaching_here(self, key: str, use: ast.expr) -> list[Binding]:
        bindings = self.bindings(key)
        if not bindings:
            return []
        if len(bindings) == 1 and not (only := bindings[0]).region:
            if only.how is not How.ITERATED and only.when <= begin(use) and "." not in key:
                return bindings
        if (
            any(binding.region for binding in bindings[:_MAX_REACHING])
            or len(bindings) > _MAX_REACHING
        ):
            if inner := self._region_binding(key, use):
                return [inner]
        split = bisect_right(bindings, begin(use), key=attrgetter("when"))
        found: list[Binding] = []
        certain_from = 0
        for at in range(split - 1, -1, -1):
            binding = bindings[at]
            if len(found) > _MAX_REACHING:
                return [*found, Binding(use)]
            if not binding.region and syntax.can_follow(binding.node, use):
                found.append(binding)
                if binding.dominates(use):
                    certain_from = binding.when
                    break
        around = syntax.loops_around(use) if split < len(bindings) else ()
        if loops := [loop for loop in around if begin(loop) >= certain_from]:
            last = bisect_right(bindings, finish(loops[-1]), key=attrgetter("when"))
            carried = bindings[max(split, last - _MAX_REACHING) : last]
            found += [binding for binding in carried if not binding.region]
        return found

    def _region_binding(self, key: str, use: ast.expr) -> Binding | None:
        outer: ast.AST = use
        while not isinstance(outer := parent(outer), ast.stmt):
            if isinstance(outer, (ast.Lambda, *syntax.COMPREHENSIONS)):
                bindings = self.bindings(key)
                first = bisect_left(bindings, begin(outer), key=attrgetter("when"))
                last = bisect_right(bindings, finish(outer), key=attrgetter("when"))
                for binding in bindings[first:last]:
                    in_source = binding.value and syntax.contains(binding.value, use)
                    if binding.region is outer and not in_source:
                        return binding
        return None

    def _outer_bindings(self, name: str) -> list[Binding]:
        for scope in self.chain():
            visible = scope is not self and not scope.is_class
            if visible and (found := [b for b in scope.bindings(name) if not b.region]):
                return found
        return []


def binding_at(target: ast.AST) -> Binding:
    """The binding that the name, attribute or parameter `target` makes."""
    bindings = scope_of(target).bindings(dotted(target) or getattr(target, "arg", ""))
    first = bisect_left(bindings, begin(target), key=attrgetter("when"))
    found = (bindings[at] for at in range(first, len(bindings)) if bindings[at].node is target)
    return next(found, None) or Binding(target)


def scope_inside(definition: ast.AST) -> Scope:
    """The scope that a `def` or `class` opens; `scope_of` gives the one that it stands in."""
    return scope_of(definition).child(definition)


def moment_after(statement: ast.stmt) -> ast.stmt:
    """A node that stands for the moment at which `statement` ends."""
    line, column = statement.end_lineno or 0, statement.end_col_offset or 0
    moment = ast.Pass(lineno=line, col_offset=column, end_lineno=line, end_col_offset=column)
    vars(moment).update(parent=parent(statement), scope=scope_of(statement))
    return moment


def definitions(use: ast.expr) -> list[Binding]:
    return scope_of(use).reaching(use)


def only_value(use: ast.expr) -> ast.expr | None:
    """The one expression that a name stands for at `use`."""
    found = definitions(use) if isinstance(use, ast.Name) else []
    return found[0].plain_value if len(found) == 1 else None


class Module:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.outline = path, Outline(text)
        self.source = Source(text)
        self.scope = Scope(self.outline.tree, None, self)
        self._stores: dict[str, list[ast.Attribute]] = {}
        self._with_word: dict[str | re.Pattern[str], list[Scope]] = {}

    @cached_property
    def rebound_names(self) -> set[str]:
        """The names that some function declares `global` or `nonlocal`."""
        text = self.source.text
        lists = (
            m[1]
            for word in ("global", "nonlocal")
            for at in find_word(text, word)
            if (m := _DECLARED.match(text, at))
        )
        return {name for names in lists for name in names.replace(",", " ").split()}

    def rebindings(self, name: str) -> list[Binding]:
        scopes = (s for s in self.scopes_with(name) if name in s.index.declared_outside)
        return [binding for scope in scopes for binding in scope.bindings(name)]

    def scopes_with(self, word: str) -> list[Scope]:
        """The scopes whose text has `word`, found without indexing the others."""
        if word not in self._with_word:
            self._with_word[word] = self.scopes_at(find_word(self.source.text, word))
        return self._with_word[word]

    def scopes_matching(self, pattern: re.Pattern[str]) -> list[Scope]:
        if pattern not in self._with_word:
            matches = pattern.finditer(self.source.text)
            self._with_word[pattern] = self.scopes_at(match.start() for match in matches)
        return self._with_word[pattern]

    def scopes_at(self, offsets: Iterable[int]) -> list[Scope]:
        found: dict[Scope, None] = {}
        for offset in offsets:
            line, scope = self.source.line_at(offset), self.scope
            while inner := scope.child_at(line):
                scope = inner
            found[scope] = None
        return list(found)

    def attributes(self, name: str) -> list[ast.Attribute]:
        scopes = self.scopes_with(name)
        nodes = (node for scope in scopes for node in scope.index.attributes.get(name, ()))
        return sorted(nodes, key=begin)

    def stores(self, name: str) -> list[ast.Attribute]:
        """The attributes called `name` that the module assigns."""
        if name not in self._stores:
            scopes = self.scopes_at(self.offsets(f".{name}", _ASSIGNED))
            nodes = (node for scope in scopes for node in scope.index.attributes.get(name, ()))
            self._stores[name] = sorted(filterfalse(syntax.is_load, nodes), key=begin)
        return self._stores[name]

    def offsets(self, text: str, following: re.Pattern[str]) -> Iterator[int]:
        source, at = self.source.text, -1
        while (at := source.find(text, at + 1)) >= 0:
            if following.match(source, at + len(text)):
                yield at
