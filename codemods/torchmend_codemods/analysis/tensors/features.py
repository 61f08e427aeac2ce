"""Which parts of PyTorch a file, and the code connected to it, makes use of."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from enum import Enum

from torchmend_codemods.analysis.code.project import Project
from torchmend_codemods.analysis.code.scopes import Module, Scope
from torchmend_codemods.analysis.code.syntax import last_name
from torchmend_codemods.analysis.tensors import conventions
from torchmend_codemods.analysis.tensors.classes import class_of_self

_IMPORTS_TORCH = re.compile(r"torch(?:(?<=import torch)|(?<=from torch)|(?<=, torch)|\.\w)")
_TORCH_IDIOM = re.compile(r"\.(?:data\.[a-z_]+_\(|(?:named_)?parameters\(\)|grad\.data\b)")
_OTHER_FRAMEWORK = re.compile(r"(?:import|from) (?:chainer|mxnet|paddle|tinygrad|oneflow|jittor)")
_OPERATORS = ("__add__", "__sub__", "__mul__", "__matmul__", "__truediv__")
_PACKS = re.compile(r"pack_(?:padded_)?sequence|PackedSequence")
_DATA_FIELD = re.compile(r"data(?:(?<=self\.data) *=[^=]|(?<=    data):|(?<=def data)\()")
# A file with more neighbours than this says nothing about any one of them.
_HUB = 24


class Feature(Enum):
    """Every alternative of a pattern starts with literal text, which keeps the search fast."""

    SPARSE = (r"to_sparse", r"sparse_(?:coo|csr)_tensor", r"sparse\.\w+Tensor")
    SPARSE_GRADIENTS = (r"sparse ?= ?True", r"to_sparse")
    COMPLEX = (r"cfloat", r"cdouble", r"\.complex", r"_complex\(", r"\.fft\.", r"\.polar\(")
    NUMPY = (r"numpy", r"scipy")
    INTERCEPTING_SUBCLASS = (r"def __torch_(?:function|dispatch)__",)
    INFERENCE = (r"inference_mode\b",)
    LAZY = (
        r"Uninitialized(?<!class Uninitialized)(?:Parameter|Buffer)[()]",
        r"Lazy(?<!class Lazy)(?:(?:Linear|Conv\w+|\w+Norm\dd)\(|ModuleMixin[,)])",
    )
    AUTOCAST = (r"autocast\b", r"amp\.initialize")
    HALF = (r"\.half\b", r"\.float16", r"HalfTensor")
    CACHED_PARAMETRIZATION = (r"parametrize\.cached",)
    FORWARD_MODE = (r"make_dual", r"symbolic_trace")
    DEFAULTS_CHANGED = (r"set_default_(?:dtype|device|tensor_type)", r"with torch\.device")
    INTEGER_PARAMETERS = (r"Parameter\([^\n]*(?:int|long|bool|Long|Int|Byte|byte|arange)",)
    DATA_PARALLEL = (r"DistributedDataParallel", r"FullyShardedDataParallel")
    IN_PLACE_LAYERS = (r"inplace ?= ?True", r"ReLU6?\(True")
    HIGHER_ORDER = (r"create_graph ?= ?(?!False)",)
    CHANNELS_LAST = (r"channels_last",)


class Features:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._torch: dict[Module, bool] = {}
        self._packs: dict[Module, bool] = {}
        self._wrappers: dict[Module, list[Scope]] = {}
        self._neighbours: dict[Scope, list[str]] = {}
        self._nearby: dict[tuple[Scope, Feature], bool] = {}

    def uses_torch(self, module: Module) -> bool:
        if module not in self._torch:
            text = module.source.text
            related = map(self._project.text, self._project.imports(module.path))
            self._torch[module] = bool(_IMPORTS_TORCH.search(text)) or (
                not _OTHER_FRAMEWORK.search(text)
                and bool(_TORCH_IDIOM.search(text) or any(map(_IMPORTS_TORCH.search, related)))
            )
        return self._torch[module]

    def packs_sequences(self, module: Module) -> bool:
        if module not in self._packs:
            self._packs[module] = bool(_PACKS.search(module.source.text))
        return self._packs[module]

    def has_lookalike(self, module: Module, name: str) -> bool:
        """Whether the module has a class with its own `data` that `name` may be an instance of."""
        word = "".join(conventions.split(name)[-1:]).rstrip("s")
        for cls in self._wrappers_in(module):
            differentiable = any(class_of_self(n.value) is cls for n in module.stores("grad"))
            if differentiable or conventions.split(cls.name)[-1].startswith(word or "?"):
                return True
        return False

    def has_arithmetic_wrapper(self, module: Module) -> bool:
        """Whether the module has a class with its own `data` that overloads an operator."""
        return any(cls.bindings(name) for cls in self._wrappers_in(module) for name in _OPERATORS)

    def _wrappers_in(self, module: Module) -> list[Scope]:
        if module not in self._wrappers:
            scopes = module.scopes_matching(_DATA_FIELD)
            self._wrappers[module] = list(filter(None, map(_class_with_data, scopes)))
        return self._wrappers[module]

    def nearby(self, scope: Scope, feature: Feature) -> bool:
        """Whether `scope` or the code connected to it has the feature."""
        key = _outermost(scope), feature
        if key not in self._nearby:
            self._nearby[key] = next(self.files_with(scope, feature.value), None) is not None
        return self._nearby[key]

    def in_file(self, scope: Scope, feature: Feature) -> bool:
        return self._project.matches(scope.module.path, feature.value)

    def imported_with(self, module: Module, pattern: re.Pattern[str]) -> Iterator[Module]:
        """Among the module and those that it imports, the ones that match."""
        imports = self._project.imports(module.path)
        for path in (module.path, *(imports if len(imports) <= _HUB else ())):
            if self._project.matches(path, (pattern.pattern,)):
                yield from filter(None, [self._project.module(path)])

    def files_with(self, scope: Scope, patterns: tuple[str, ...]) -> Iterator[str]:
        """The connected files that match one of the patterns, the scope's own first."""
        if self._project.matches(scope.module.path, patterns):
            yield scope.module.path
        for path in self._connected(_outermost(scope)):
            if self._project.matches(path, patterns):
                yield path

    def _connected(self, definition: Scope) -> list[str]:
        """The files that use a top-level definition, and the neighbours of all of these."""
        if definition not in self._neighbours:
            project, own = self._project, definition.module.path
            users = project.users(own, definition.name) if definition.name else []
            found = dict.fromkeys(users)
            for path in (own, *users) if len(users) <= _HUB else (own,):
                for neighbours in (project.imports(path), project.importers(path)):
                    if len(neighbours) <= _HUB:
                        found.update(dict.fromkeys(neighbours))
            self._neighbours[definition] = [path for path in found if path != own]
        return self._neighbours[definition]


def _outermost(scope: Scope) -> Scope:
    while scope.outer and scope.outer.outer:
        scope = scope.outer
    return scope


def _class_with_data(scope: Scope) -> Scope | None:
    cls = scope.owner or scope
    if not isinstance(cls.node, ast.ClassDef) or not conventions.split(cls.name):
        return None
    is_tensor = any(last_name(base).endswith(("Tensor", "Parameter")) for base in cls.node.bases)
    return None if is_tensor else cls
