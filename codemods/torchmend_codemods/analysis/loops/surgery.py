"""Whether the project replaces layers, or their weights, sizes or code, after they were built."""

from __future__ import annotations

import re
from functools import cached_property

from torchmend_codemods.analysis.ir import ANY, Kind, Op, identity
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.values import is_open

_SETTERS = ("add_module", "register_module", "setattr")
_WALKING = ("named_children", "named_modules", "_modules", "get_submodule")
_BY_KEY = re.compile(
    r"\._modules(?:\[.*\]\s*=(?!=)|\.update\()|\.set_submodule\(|\] *= *[\w.]+\(.*inplace"
    r"|(?<!self)\.(?:register_parameter\(|_parameters\[.*\] *=(?!=))"
    r"|\.__class__ *=(?!=)|(?<!self)\.weight *= *(?:[\w.]*Parameter\(|\w+\n)"
    r"|(?<!\))(?<!object)\.__setattr__\(|\.weight(?:\.data *= *|\.set_\()[^\n]*(?:\[|select|narrow)"
)
_ANY_SETTERS = {
    "setattr": wrapped(r"setattr\((?!self,)[\w.]+, *[\w.]+,"),
    "vars": re.compile(r"vars\((?!self\))[\w.]+\)(?:\.update\(|\[\w+\] *=)"),
    "__dict__": re.compile(r"(?<!self)\.__dict__(?:\.update\(|\[\w+\] *=)"),
}
# No container of layers takes a slice or several indices, which most stores to tensors have.
_ITEM_STORE = re.compile(r"""(\[[^][()'"{}#,:\n]*[,:][^][()'"{}#\n]*)?\] *= *[A-Za-z_]""")


class Surgery:
    def __init__(self, program: Program) -> None:
        self._program = program

    def may_swap(self, stored: Op) -> bool:
        """Whether it is a layer, and another may take its place."""
        value = self._program.local_value(stored)
        return any(map(self._program.is_module, value)) and self.swaps_layers

    def may_set_by_name(self, name: str) -> bool:
        """Whether a string ends in the name, and a file sets any attribute that it is told."""
        return self._sets_any_name and self._program.graph.reflection.is_named(name)

    def may_set(self, name: str) -> bool:
        """Whether some code sets such an attribute from outside, or whichever one it is told."""
        return self._sets_any_name or self._program.classes.is_replaced(name)

    @cached_property
    def _sets_any_name(self) -> bool:
        mentioning = self._program.project.mentioning
        return any(
            pattern.search(file.text)
            for word, pattern in _ANY_SETTERS.items()
            for file in mentioning(word)
        )

    @cached_property
    def swaps_layers(self) -> bool:
        mentioning = self._program.project.mentioning
        clues = (
            "_modules",
            "set_submodule",
            "inplace",
            "__class__",
            "Parameter",
            "_parameters",
            "weight",
            "__setattr__",
            "register_parameter",
        )
        keyed = {file for word in clues for file in mentioning(word)}
        if any(_BY_KEY.search(file.text) for file in keyed):
            return True
        if self._program.classes.is_replaced("forward"):
            return True
        # Files that walk modules come first: they settle it with the least parsing.
        files = dict.fromkeys(file for word in (*_WALKING, "torch") for file in mentioning(word))
        is_set = any(self._sets(file, word) for file in files for word in _SETTERS)
        others = (file for file in mentioning("setattr") if file not in files)
        return is_set or any(map(self._sets_item, files)) or any(map(self._sets_given, others))

    def _sets_given(self, file: Module) -> bool:
        """Whether a helper that knows nothing of torch is handed a module to set attributes on."""
        stores = (op for op in file.named(ANY, file.offsets("setattr")) if _is_by_name(op))
        owners = (op.args[0] for op in stores if op.kind is Kind.STORE_ATTRIBUTE)
        return any(any(map(self._program.is_module, self._program.known(each))) for each in owners)

    def _sets_item(self, file: Module) -> bool:
        """Whether it has a `sequence[i] = layer`."""
        program = self._program
        stores = (match.start() for match in _ITEM_STORE.finditer(file.text) if not match[1])
        for function in file.functions_at(stores):
            walks = any(name in function.body.named for name in _WALKING)
            for op in function.body.ops:
                if op.kind is not Kind.STORE_ITEM or not op.args[2:]:
                    continue
                parts = op.args[:2]
                if not all(map(self._may_be_layer, parts)):
                    continue
                is_passed = all(each.kind is Kind.PARAMETER for each in parts)
                value = program.value if is_passed else program.local_value
                atoms = [atom for each in parts for atom in value(each)]
                if walks or any(map(self._program.is_module, atoms)):
                    return True
        return False

    def _sets(self, file: Module, word: str) -> bool:
        for function in file.functions_at(file.offsets(word)):
            walks = any(name in function.body.named for name in _WALKING)
            for op in function.body.ops:
                if op.kind is not Kind.STORE_ATTRIBUTE or not _is_by_name(op):
                    continue
                if all(map(self._may_be_layer, op.args)) and (walks or not self._builds(op)):
                    return True
        return False

    def _builds(self, store: Op) -> bool:
        """Whether it adds to a module that its function is making."""
        owner, function = identity(store.args[0]), store.function
        if owner is function.this:
            return function.name == "__init__"
        return self._program.symbols.callee(owner).startswith("torch.nn.")

    def _may_be_layer(self, op: Op) -> bool:
        value = self._program.local_value(op)
        return is_open(value) or any(map(self._program.is_module, value))


def _is_by_name(store: Op) -> bool:
    method = getattr(getattr(store.node, "func", None), "attr", "")
    return method in _SETTERS or (store.name == ANY and not method)
