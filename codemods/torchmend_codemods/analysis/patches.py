"""Where the project puts code of its own in the place of torch's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import SETTING, wrapped
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.values import TENSORS, Method, is_only

_BY_STRING = wrapped(
    SETTING + r"(?:[\w.]*(?:init|Tensor|Parameter|functional|\bF|\btorch)|nn[fF]|th),"
)
_LOOKED_UP = wrapped(r"""(?:modules\[\s*|import_module\()["'](torch[\w.]*)""")
# What follows a name as a key or as a keyword, where its value may be a function.
_GIVEN = re.compile(r"""["'] *: *(?:lambda|[\w.]+ *[,}\n])|=(?:lambda|[\w.]+\.(?P<member>\w+))""")
# By a word that each has, the ways to give the object in a variable any member.
_BY_VARIABLE = {
    "setattr": wrapped(r"setattr\((?!self,|module,)(\w+),"),
    "vars": wrapped(r"vars\((?!self\))(\w+)\)\.update"),
    "__dict__": wrapped(r"\b(?!self\.)(\w+)\.__dict__\.update"),
}


class Patches:
    def __init__(self, program: Program) -> None:
        self._program = program

    def may_intercept(self, call: Op) -> bool:
        """Whether such code may get the operands of one of torch's operations."""
        program = self._program
        if not program.operation(call):
            return False
        if program.features.has(Feature.FUNCTION_MODES):
            return True
        namespace, _, name = program.symbols.callee(call).rpartition(".")
        if namespace:
            # An imported name can also be replaced in the module that imports it.
            own = (namespace, *[""] * (not call.method))
            is_replaced = not self._namespaces(name).isdisjoint(own)
            return is_replaced or program.symbols.may_be_own(call.args[0])
        homes = self._namespaces(call.method) if call.method else ()
        return any(not each or each.endswith(torch_ops.TENSOR_CLASSES) for each in homes)

    @memo
    def _namespaces(self, name: str) -> set[str]:
        """Those in which a function of that name is stored; "" stands for a single object."""
        program, spelled = self._program, f".{name} = "
        pattern = re.compile(rf"\.{name}(?<!self\.{name}) = ")
        files = (file for file in program.project.mentioning(name) if spelled in file.text)
        stores = [
            *(op for file in files for op in _stores(file, pattern.finditer(file.text))),
            *self._by_string,
        ]
        is_set = any(self._may_set(store, name) for store in self._on_tensors)
        listing = (f for f in self._looking_up if f.has(f'"{name}"') or f.has(f"'{name}'"))
        looked_up = (each for file in listing for each in _LOOKED_UP.findall(file.text))
        return {*[""] * is_set, *looked_up} | {
            program.symbols.dotted(op.args[0])
            for op in stores
            if op.name in (name, ANY) and self._is_patch(op)
        }

    @cached_property
    def _looking_up(self) -> list[Module]:
        """The files that set attributes, and get one of torch's modules by its name."""
        return [f for f in self._program.project.mentioning("setattr") if _LOOKED_UP.search(f.text)]

    @cached_property
    def _by_string(self) -> list[Op]:
        program = self._program
        stores = (
            op
            for f in (*program.project.mentioning("setattr"), *program.project.mentioning("patch"))
            for op in _stores(f, _BY_STRING.finditer(f.text))
        )
        return [op for op in stores if program.symbols.dotted(op.args[0])]

    @cached_property
    def _on_tensors(self) -> list[Op]:
        """Each `setattr` that may give one tensor a member of its own."""
        program, stores = self._program, list[Op]()
        for word, pattern in _BY_VARIABLE.items():
            for file in program.project.mentioning(word):
                found, makes = pattern.finditer(file.text), file.has("Parameter(")
                stores += _stores(file, (m for m in found if makes or names.suggests_tensor(m[1])))
        named = (op for op in stores if op.name == ANY or op.name in torch_ops.TABLE)
        return [op for op in named if self._may_be_on_tensor(op)]

    def _may_be_on_tensor(self, store: Op) -> bool:
        is_named = names.suggests_tensor(names.name_of(store.args[0]))
        return is_named or is_only(self._program.local_value(store.args[0]), TENSORS)

    def _may_set(self, store: Op, name: str) -> bool:
        """Whether its file lists the name with a value, or a caller gives it as a keyword."""
        function, file = store.function, store.function.module
        if store.name != ANY:
            return store.name == name
        for at in file.offsets(name):
            given = _GIVEN.match(file.text, at + len(name))
            if given and given["member"] in (None, name):
                return True
        if function.outer is None or function.is_class or not function.node.args.kwarg:
            return False
        callers = self._program.graph.callers(function, False).calls
        return name not in function.body.parameters and any(name in c.op.keywords for c in callers)

    def _is_patch(self, store: Op) -> bool:
        program, value = self._program, store.stored
        return (
            bool(program.symbols.dotted(store.args[0]))
            or self._may_be_on_tensor(store)
            or program.symbols.callee(value) in ("types.MethodType", "functools.partial")
            or any(isinstance(atom, (Function, Method)) for atom in program.local_value(value))
        )


def _stores(file: Module, matches: Iterable[re.Match[str]]) -> Iterator[Op]:
    for function in file.functions_at(match.start() for match in matches):
        yield from (op for op in function.body.ops if op.kind is Kind.STORE_ATTRIBUTE)
