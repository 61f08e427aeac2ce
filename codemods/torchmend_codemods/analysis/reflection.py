"""Where code finds a function, a class or a method by a string."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis.ir import ANY, Kind, Op, identity, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.patterns import wrapped
from torchmend_codemods.analysis.project import Project
from torchmend_codemods.analysis.symbols import Symbols

_COMPUTED_NAME = wrapped(r"""getattr\([^,\n]+, *f?["'](\w+_)(?:["'] *\+|[{%])""")
_CALLED = wrapped(r"""getattr\([\w.]+, *(?!["']\w+["']\))[^()\n]+\s*\)\(""")
_LISTING = ("vars", "inspect.getmembers")
_EXPORTS = re.compile(r"__all__[^=\n]*= *[\[(][^])]*\Z")


class Reflection:
    def __init__(self, project: Project, symbols: Symbols) -> None:
        self._project, self._symbols = project, symbols

    @memo
    def is_named(self, name: str) -> bool:
        """Whether a string ends in the name, other than in `__all__`."""
        return any(
            file.text[at - 1] in "\"'.:"
            and file.text.startswith(("'", '"'), at + len(name))
            and not _EXPORTS.match(file.text, max(file.text.rfind("__all__", 0, at), 0), at)
            for file in self._project.mentioning(name)
            for at in file.offsets(name)
        )

    @cached_property
    def computed_names(self) -> list[tuple[str, Op]]:
        """Each `getattr(x, "on_" + event)`, with the constant start of its name."""
        found = []
        for file in self._project.mentioning("getattr"):
            for at in file.offsets("getattr"):
                if match := _COMPUTED_NAME.match(file.text, at):
                    line, ops = file.source.line_at(at), file.named(ANY, [at])
                    found += [
                        (match[1], op)
                        for op in ops
                        if op.kind is Kind.ATTRIBUTE and op.line == line
                    ]
        return found

    @cached_property
    def called_attributes(self) -> list[Op]:
        """Each `getattr(x, name)(...)` on an object."""
        found = []
        for file in self._project.mentioning("getattr"):
            offsets = [at for at in file.offsets("getattr") if _CALLED.match(file.text, at)]
            found += [op for op in file.named(ANY, offsets) if op.kind is Kind.ATTRIBUTE]
        return [op for op in found if any(op.calls()) and not self._symbols.dotted(op.args[0])]

    @cached_property
    def lookups(self) -> list[Op]:
        """Each `getattr(import_module(a), b)`, `globals()[b]` or `vars(a)[b]`."""
        namespaces = (
            op for name in ("import_module", "globals", "vars") for op in self._calls(name)
        )
        return [
            user
            for namespace in namespaces
            for user, used in uses(namespace)
            if user.kind in (Kind.ATTRIBUTE, Kind.ITEM) and user.name == ANY
            if user.args[0] is used
        ]

    def may_be_loaded(self, name: str) -> bool:
        """Whether a module that is imported by a string may be asked for it, or be searched."""
        return any(op.name == name or op.kind is Kind.CALL for op in self._uses_of_loaded)

    @cached_property
    def _uses_of_loaded(self) -> list[Op]:
        loaded = (op for name in ("import_module", "__import__") for op in self._calls(name))
        users = (user for module in loaded for user, _ in uses(module))
        return [
            op for op in users if op.kind is Kind.ATTRIBUTE or self._symbols.callee(op) in _LISTING
        ]

    @cached_property
    def method_calls(self) -> list[tuple[Op, Op]]:
        """Each call that runs a `methodcaller`, with what it runs on."""
        users = (user for made in self._calls("methodcaller") for user, _ in uses(made))
        return [(op, identity(op.args[-1])) for op in users if op.kind is Kind.CALL and op.args[1:]]

    def _calls(self, name: str) -> Iterator[Op]:
        for file in self._project.mentioning(name):
            called = [at for at in file.offsets(name) if file.text.startswith("(", at + len(name))]
            for function in file.functions_at(called):
                for op in function.body.ops:
                    if op.kind is Kind.CALL and op.args[0].name.endswith(name):
                        yield from [op] * bool(self._symbols.callee(op))
