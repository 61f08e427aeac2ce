"""Where the project puts code of its own in the place of torch's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.values import TENSORS, Method, is_only

_BY_STRING = re.compile(r"setattr\([\w.]*(?:init|Tensor|Parameter|functional|\bF|\btorch),")
_BY_VARIABLE = re.compile(r"setattr\((?!self,|module,)\w+,")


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
        pattern = re.compile(rf"\.{name}(?<!self\.{name}) = (?:lambda|\w+\s|[\w.]+\()")
        files = (file for file in program.project.mentioning(name) if spelled in file.text)
        stores = [*(op for file in files for op in _stores(file, pattern)), *self._by_string]
        listed = re.compile(rf"""["']{name}["']|\b{name}=(?:lambda|[\w.]+\.{name}\b)""")
        homes = (op.function for op in self._on_tensors)
        is_set = any(listed.search(each.module.text, *each.extent) for each in homes)
        return {*[""] * is_set} | {
            program.symbols.dotted(op.args[0])
            for op in stores
            if op.name in (name, ANY) and self._is_patch(op)
        }

    @cached_property
    def _by_string(self) -> list[Op]:
        program = self._program
        stores = (
            op for f in program.project.mentioning("setattr") for op in _stores(f, _BY_STRING)
        )
        return [op for op in stores if program.symbols.dotted(op.args[0])]

    @cached_property
    def _on_tensors(self) -> list[Op]:
        """Each `setattr` that may give one tensor a method of its own."""
        program = self._program
        files = (f for f in program.project.mentioning("setattr") if f.has("Parameter("))
        stores = (op for file in files for op in _stores(file, _BY_VARIABLE))
        named = (op for op in stores if op.name == ANY or op.name in torch_ops.TABLE)
        return [op for op in named if is_only(program.local_value(op.args[0]), TENSORS)]

    def _is_patch(self, store: Op) -> bool:
        program, value = self._program, store.stored
        return (
            bool(program.symbols.dotted(store.args[0]))
            or program.symbols.callee(value) in ("types.MethodType", "functools.partial")
            or any(isinstance(atom, (Function, Method)) for atom in program.local_value(value))
        )


def _stores(file: Module, pattern: re.Pattern[str]) -> Iterator[Op]:
    for function in file.functions_at(match.start() for match in pattern.finditer(file.text)):
        yield from (op for op in function.body.ops if op.kind is Kind.STORE_ATTRIBUTE)
