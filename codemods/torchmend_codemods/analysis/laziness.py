"""Objects that run code when they are iterated, indexed or read, with no call in sight."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.gradients import STORES
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, definitions, identity, is_sliced
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Search
from torchmend_codemods.analysis.values import (
    TENSORS,
    Instance,
    Is,
    Layer,
    classes_in,
    is_only,
    is_open,
)

LISTING = torch_ops.PARAMETER_LISTS | torch_ops.BUFFER_LISTS | torch_ops.MODULE_LISTS
_VIEWING = LISTING | torch_ops.words("items values keys state_dict split")
_FINISHED = torch_ops.words("list tuple set frozenset sorted dict collections.OrderedDict range")
_INERT = TENSORS | {Is.NUMBER, Is.TEXT, Is.ARRAY}
_FACTORY = re.compile(r"defaultdict\((?!\s*(?:list|dict|set|int|float|str)?\s*\))")
_IMPORTS_TORCH = re.compile(r"^(?:import|from) torch\b", re.MULTILINE)
# A method's text, up to where it stores on `self` or calls one of its methods.
_KEEPS = re.compile(
    r"(?<=def )(?s:(?!def ).)*?(?:self\.[^\n(]*= |self\.\w+\(|\] = "
    r"|\.(?:append|update)\(|setattr|setdefault)"
)
_OF_DISTRIBUTIONS = torch_ops.words("probs logits scale_tril covariance_matrix precision_matrix")
_PROPERTIES = ("property", "cached_property", "lazy_property")
FALLBACKS = ("__getattr__", "__getattribute__")


class Laziness:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._cached = Search(self._step_to_cache)

    @cached_property
    def has_keeping_parametrization(self) -> bool:
        """Whether reading a weight may run a `forward` that keeps its result."""
        program, word = self._program, "register_parametrization"
        named = (op for file in program.project.mentioning(word) for op in file.named(word))
        given = (each for op in named for call in op.calls() for each in call.inputs[3:4])
        classes = (cls for op in given for cls in classes_in(program.known(op)))
        forwards = [each for cls in classes for each in program.classes.methods(cls, "forward")]
        return any(op.kind is Kind.STORE_ATTRIBUTE for op in self._run_by(forwards))

    def may_run_cached(self, op: Op) -> bool:
        """Whether it, or a call that leads to it, stands under `parametrize.cached()`."""
        return bool(self._cached.nearest(op))

    def _step_to_cache(self, op: Op) -> tuple[bool | None, list[Op]]:
        program = self._program
        managers = [*filter(None, op.contexts), *op.function.decorators]
        entered = [op.function, *(call.function for m in managers for call in program.callees(m))]
        is_spelled = any(
            "cached()" in each.module.text[slice(*each.extent)] for each in entered if each.outer
        )
        if is_spelled or any(program.symbols.callee(each).endswith(".cached") for each in managers):
            return True, []
        return None, [call.op for call in program.graph.callers(op.function).calls]

    def runs_when_iterated(self, iterable: Op, statement: ast.AST) -> bool:
        """False only where all that it may be is in sight, and holds its items already."""
        pending = definitions(iterable)
        for op in pending:
            sources = self._iterated_sources(op, statement)
            if sources is None:
                return True
            pending += dict.fromkeys(e for s in sources for e in definitions(s) if e not in pending)
        return False

    def _iterated_sources(self, op: Op, statement: ast.AST) -> list[Op] | None:
        program = self._program
        if op.kind is Kind.COLLECT:
            # The body of a generator is judged with the statement that it stands in. The text of
            # a statement does not show the calls of a `map`.
            is_pending = isinstance(op.node, ast.GeneratorExp) and op.statement is not statement
            return None if is_pending or isinstance(op.node, ast.Call) else []
        dotted, value = program.symbols.callee(op), program.local_value(op)
        if dotted in _FINISHED or op.method in _VIEWING or op.literal is None or is_sliced(op):
            return []
        if is_only(value, _INERT) or (op.method and program.operation(op)):
            return []
        if any(isinstance(atom, Layer) for atom in value) and Is.UNKNOWN not in value:
            return []
        if dotted in library.COLLECTING | library.JOINING and dotted != "filter":
            return list(op.args[1:])
        if op.kind is Kind.PARAMETER:
            given = program.graph.arguments(op)
            return list(filter(None, given)) if given and all(given) else None
        if op.kind is Kind.FREE:
            return list(program.symbols.bindings(op)) or None
        if op.kind is Kind.ATTRIBUTE and (cls := program.classes.class_of_self(op.args[0])):
            return [store.args[1] for store in program.classes.stores(cls, op.name)] or None
        callees = [call.function for call in program.all_callees(op)]
        if any(each.is_generator or each.name == "__init__" for each in callees):
            return None
        return [result for each in callees for result in each.results] or None

    def makes_missing_item(self, item: Op) -> bool:
        """Whether indexing may run a factory, as that of a `defaultdict`."""
        container = item.args[0]
        if is_sliced(item) or container.name in ("data", "grad") or not self._has_factories:
            return False
        value = self._program.known(container)
        return is_open(value) or any(isinstance(atom, Instance) for atom in value)

    @cached_property
    def _has_factories(self) -> bool:
        """Whether the project has a factory that may make a tensor."""
        project = self._program.project
        if project.mentioning("__missing__"):
            return True
        for file in project.mentioning("defaultdict"):
            offsets = [match.start() for match in _FACTORY.finditer(file.text)]
            calls = (call for op in file.named("defaultdict", offsets) for call in op.calls())
            if not all(self._is_plain_factory(given) for call in calls for given in call.args[1:2]):
                return True
        return False

    def _is_plain_factory(self, factory: Op) -> bool:
        program = self._program
        if dotted := program.symbols.dotted(factory):
            return not dotted.startswith("torch.")
        if program.symbols.callee(factory) == "functools.partial" and factory.args[1:]:
            return self._is_plain_factory(factory.args[1])
        value = program.local_value(factory)
        made = [atom for atom in value if isinstance(atom, Function)]
        run = [
            f for each in made if each.is_class for f in program.classes.methods(each, "__init__")
        ]
        run += [each for each in made if not each.is_class]
        return len(made) == len(value) > 0 and not any(
            self._makes_tensor(op) or self._is_unseen(op) for op in self._run_by(run)
        )

    def _run_by(self, functions: list[Function]) -> Iterator[Op]:
        pending = list(functions)
        for function in pending:
            for op in function.body.ops:
                yield op
                pending += {call.function for call in self._program.callees(op)}.difference(pending)

    def _makes_tensor(self, op: Op) -> bool:
        if op.kind is not Kind.CALL and op.kind is not Kind.OPERATOR:
            return False
        is_torch = self._program.symbols.callee(op).startswith("torch.") or op.name == "matmul"
        return is_torch or not self._program.local_value(op).isdisjoint(TENSORS)

    def _is_unseen(self, op: Op) -> bool:
        program = self._program
        if op.kind is Kind.OPERATOR:
            return is_open(program.local_value(op))
        if op.kind is not Kind.CALL or program.callees(op):
            return False
        dotted = program.symbols.callee(op)
        return not dotted or dotted in library.PASSING

    def may_cache(self, op: Op, methods: tuple[str, ...]) -> bool:
        """Whether an attribute, item or operator may run a special method that keeps a value."""
        program = self._program
        for operand in op.args[: 1 + (op.kind is Kind.OPERATOR)]:
            value = program.local_value(operand)
            if is_open(value) and any(map(self._caching_anywhere, methods)):
                value = program.known(operand)
                if is_open(value) and op.name not in torch_ops.PARAMETER_NAMES:
                    if any(map(self._caches_tensor, methods)):
                        return True
            classes = classes_in(value)
            if any(self._caching(cls, name) for cls in classes for name in methods):
                return True
        return False

    def caches(self, cls: Function, name: str) -> bool:
        """Whether the class's property of that name may keep what it computes."""
        classes = self._program.classes
        getters = [each for each in classes.methods(cls, name) if not each.has_decorator("setter")]
        if len(classes.methods(cls, name)) != len(classes.member(cls, name)):
            return True  # A call makes it.
        ops = (op for each in getters for op in each.body.ops)
        return any(each.is_wrapped for each in getters) or any(map(_stores, ops))

    def may_be_lazy_property(self, op: Op) -> bool:
        """Whether it may be one of a distribution's, or any property by a computed name."""
        program = self._program
        if op.name in _OF_DISTRIBUTIONS:
            return is_open(program.local_value(op)) and bool(
                program.project.mentioning("distributions")
            )
        if op.name != ANY or not is_open(program.local_value(op)):
            return False
        owner = program.known(op.args[0])
        files = [a.cls.module for a in owner if isinstance(a, Instance)]
        mentions = {f for word in _PROPERTIES for f in program.project.mentioning(word)}
        caching = any(map(program.project.mentioning, _PROPERTIES[1:]))
        return not mentions.isdisjoint(files) or (Is.UNKNOWN in owner and caching)

    @memo
    def _caching(self, cls: Function, name: str) -> list[Function]:
        found = self._program.classes.methods(cls, name)
        return [method for method in found if any(map(self._may_keep, method.body.ops))]

    @memo
    def _caching_anywhere(self, name: str) -> list[Function]:
        """The special methods of that name, other than a dataset's, that may keep a value."""
        classes = (
            op.function
            for file in self._program.project.mentioning(name)
            for op in file.named(
                name, [at for at in file.offsets(name) if _KEEPS.match(file.text, at)]
            )
            if op.kind is Kind.DEFINE and op.function.is_class and "Dataset" not in op.function.name
        )
        return [method for cls in classes for method in self._caching(cls, name)]

    @memo
    def _caches_tensor(self, name: str) -> bool:
        """Whether one of those shows that it keeps a new tensor, or an argument that it returns."""
        found = self._caching_anywhere(name)
        methods = [m for m in found if _IMPORTS_TORCH.search(m.module.text)]
        results = (identity(op) for each in found for op in each.results)
        given = (op for op in results if op.kind is Kind.PARAMETER)
        return any(map(self._makes_tensor, self._run_by(methods))) or any(
            user.kind in STORES and user.stored is op for op in given for user in op.users
        )

    def _may_keep(self, op: Op) -> bool:
        callees = self._program.callees(op)
        return _stores(op) or any(call.function.name not in FALLBACKS for call in callees)


def _stores(op: Op) -> bool:
    return op.kind in STORES or op.method in ("setdefault", "update", "__setattr__")
