"""What may be evaluated with autograd off, because nothing in it can need or keep a graph."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterable, Iterator

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.gradients import Gradients
from torchmend_codemods.analysis.ir import Function, Kind, Op, definitions, identity
from torchmend_codemods.analysis.laziness import FALLBACKS, LISTING, Laziness
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.specials import specials
from torchmend_codemods.analysis.values import (
    NUMBER,
    TENSORS,
    Is,
    Layer,
    classes_in,
    is_only,
    is_open,
    kinds,
)

_PLAIN_FUNCTIONS = (
    library.NUMBER_FUNCTIONS | library.CHOOSING | library.JOINING | library.COLLECTING
) | torch_ops.words("str type slice divmod pow")
_PLAIN_MODULES = (
    "math.",
    "numpy.",
    "random.",
    "torch.nn.init.",
    "torch.finfo",
    "torch.Size",
    "torch.device",
)
_STATEFUL = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await, ast.Lambda)
_KEEPING = frozenset((Kind.STORE_ATTRIBUTE, Kind.STORE_FREE, Kind.YIELD, Kind.ENTER, Kind.DEFINE))
_GRAPH_STATE = ("requires_grad", "grad_fn", "is_leaf")
_OF_TENSORS = torch_ops.METADATA | {"data", "grad"}
_SAME_RANK = torch_ops.words("data detach Parameter float")
# The operations that autocast runs in lower precision start like this.
_AUTOCAST = (
    *("linear", "conv", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm"),
    *("einsum", "prelu", "chain_matmul", "multi_dot", "vecdot", "scaled_dot_product_attention"),
)
_LEAVES = frozenset({Is.PARAMETER, Is.BUFFER})
_DATA = frozenset({Is.NUMBER, Is.TEXT, Is.ARRAY})


class Purity:
    def __init__(self, program: Program, gradients: Gradients) -> None:
        self._program, self._gradients, self._laziness = program, gradients, Laziness(program)
        self._impure: Solver[Function, bool] = Solver(self._is_impure)

    def ops_in(self, node: ast.AST, function: Function) -> Iterator[Op]:
        """The operations that an expression or a simple statement is written with."""
        at = function.body.at
        for part in ast.walk(node):
            if not isinstance(part, ast.Name) and part in at and at[part].node is part:
                yield at[part]

    def allows_no_grad(self, node: ast.AST, function: Function) -> bool:
        if any(isinstance(part, _STATEFUL) for part in ast.walk(node)):
            return False
        at = function.body.at
        for part in ast.walk(node):
            for loop in getattr(part, "generators", ()):
                if self._laziness.runs_when_iterated(at[loop.iter], at[part].statement):
                    return False
        ops = list(self.ops_in(node, function))
        return all(self._is_pure(op) and not self._shows_mode(op, set(ops)) for op in ops)

    def _shows_mode(self, op: Op, moved: Container[Op]) -> bool:
        """Whether it changes what outlives the `moved` operations, or depends on their graph."""
        if op.kind is Kind.ATTRIBUTE and op.name in _GRAPH_STATE:
            is_leaf = is_only(self._program.local_value(op.args[0]), _LEAVES)
            return not is_leaf and any(each in moved for each in definitions(op.args[0]))
        if self._picks_kernel(op, moved) or self._fills_cast_cache(op):
            return True
        if op.kind is Kind.STORE_ITEM:
            changed = list(op.args[:1])
        elif op.method == "setdefault":
            changed = [op.receiver] if any(each.literal is ... for each in op.args[2:]) else []
        else:
            operation = self._program.operation(op)
            is_recorded = operation and operation.letters != torch_ops.INITIALISER
            changed = operation.written if operation and is_recorded else []
        is_list = "._foreach_" in self._program.symbols.callee(op)
        return not all(self._is_scratch(each, moved, is_list) for each in changed)

    def _fills_cast_cache(self, op: Op) -> bool:
        """Autocast keeps its cast of a leaf. Up to torch 2.10, one without a graph is reused."""
        program = self._program
        operation = program.operation(op)
        if not operation or not operation.name.startswith(_AUTOCAST):
            return False
        leaves = (each for each in operation.inputs if not program.operation(identity(each)))
        is_tracked = any(map(self._gradients.is_tracked, leaves))
        return is_tracked and program.features.has(Feature.AUTOCAST)

    def _picks_kernel(self, op: Op, moved: Container[Op]) -> bool:
        """Whether torch may compute it in another way, which rounds otherwise, without a graph."""
        program, is_tracked = self._program, self._gradients.is_tracked
        operation = program.operation(op)
        if operation is None:
            return False
        if operation.name in torch_ops.FOLDING and len(factors := operation.operands[:2]) == 2:
            # A matrix meets a batch in one product or in several, as it requires grad or not.
            return any(
                one in moved
                and _is_computed(program, one)
                and is_tracked(one)
                and not self.is_matrix(other)
                for one, other in (factors, factors[::-1])
            )
        return torch_ops.may_decompose(operation, program.symbols.callee(op)) and is_tracked(op)

    def is_matrix(self, op: Op) -> bool:
        """Whether it has at most two dimensions: a transpose, a weight, or a field made so."""
        program, op = self._program, identity(op)
        if (op.method or op.name) in ("t", "T"):
            return True
        if op.kind is Kind.ATTRIBUTE and op.name == "weight":
            owner = kinds(program.known(op.args[0]))
            is_flat = bool(owner) and owner <= {Layer("Linear"), Layer("Embedding")}
            return is_flat or not any(program.project.mentioning(f"Conv{n}d") for n in "123")
        operation = program.operation(op)
        if operation and operation.name in _SAME_RANK and operation.subject:
            return self.is_matrix(operation.subject)
        if operation:
            return (
                operation.name in torch_ops.FACTORIES
                and len(operation.operands) == 2
                and all(is_only(program.known(each), NUMBER) for each in operation.operands)
            )
        cls = program.classes.class_of_self(op.args[0]) if op.kind is Kind.ATTRIBUTE else None
        stored = [store.stored for store in program.classes.stores(cls, op.name)] if cls else []
        return bool(stored) and all(
            each.function.name == "__init__" != op.function.name and self.is_matrix(each)
            for each in stored
        )

    def _is_scratch(self, changed: Op, moved: Container[Op], is_list: bool) -> bool:
        """Whether the `moved` operations made it, or it is cut off from autograd."""
        program, pending = self._program, [(changed, is_list)]
        for given, is_item in pending:
            for op in definitions(given):
                operation, dotted = program.operation(op), program.symbols.callee(op)
                if (op.method or op.name) in ("data", "detach") or op.kind is Kind.CONSTANT:
                    continue
                if op not in moved:
                    return False
                if operation or op.kind in (Kind.STORE_ITEM, Kind.OPERATOR):
                    sources = operation.aliased if operation else op.args[:1]
                    onward = [(each, is_item or op.kind is Kind.ITEM) for each in sources]
                    pending += [each for each in onward if each not in pending]
                elif not dotted.startswith(_PLAIN_MODULES):
                    # A new container may hold old objects.
                    if is_item or not (op.kind is Kind.COLLECT or dotted in ("list", "dict")):
                        return False
        return True

    def _runs_special_method(self, op: Op) -> bool:
        """Whether an operator, an index or a builtin such as `float` runs impure code."""
        if op.kind is Kind.OPERATOR or op.kind is Kind.ITEM:
            if self._laziness.may_cache(op, tuple(each.name for each in specials(op))):
                return True
        calls = self._program.graph.special_calls(op)
        return any(self._impure.ask(call.function) for call in calls)

    def allows_inference_mode(self, node: ast.AST, function: Function) -> bool:
        """Only names, views and elementwise arithmetic, which involve no cache."""
        program = self._program
        for op in self.ops_in(node, function):
            if op.kind is Kind.ATTRIBUTE and self._getters(op):
                return False
            if op.kind is Kind.CALL or op.kind is Kind.OPERATOR:
                operation = program.operation(op)
                if operation is None:
                    if (
                        op.kind is Kind.CALL
                        and program.symbols.callee(op) not in library.NUMBER_FUNCTIONS
                    ):
                        return False
                elif operation.writes or not (
                    operation.aliases or "e" in operation.letters or operation.name in _SIMPLE
                ):
                    return False
        return self.allows_no_grad(node, function)

    def _getters(self, op: Op) -> list[Function]:
        """The properties that reading an attribute may run."""
        program = self._program
        if op.name in _OF_TENSORS or any(op.calls()):
            return []
        found = (
            method for cls in self._owners(op) for method in program.classes.methods(cls, op.name)
        )
        return [method for method in found if method.decorators]

    def _owners(self, op: Op) -> list[Function]:
        """The classes that may compute the attribute."""
        owner = self._program.local_value(op.args[0])
        classes, own = self._program.classes, classes_in(owner)
        if is_open(owner):
            return [*own, *self._with_property(op)]
        others = classes.with_property(op.name) if own else ()
        return [*own, *(e for e in others if any(classes.are_related(e, cls) for cls in own))]

    def _is_described(self, op: Op) -> bool:
        """Whether its class makes the attribute with a call, as in `x = property(get_x)`."""
        program, classes = self._program, self._owners(op)
        for made in (each for cls in classes for each in program.classes.member(cls, op.name)):
            built = classes_in(program.local_value(made))
            is_unseen = made.kind is Kind.CALL and is_open(program.local_value(made))
            is_unseen = is_unseen and not program.symbols.callee(made).startswith("dataclasses.")
            if is_unseen or any(program.classes.member(cls, "__get__") for cls in built):
                return True
        return False

    def _with_property(self, op: Op) -> Iterable[Function]:
        """Every layer has a weight, so there callers must show the class, unless it caches."""
        classes = self._program.classes.with_property(op.name)
        if classes and op.name in torch_ops.PARAMETER_NAMES:
            owner = self._program.value(op.args[0])
            shown = classes_in(owner)
            unseen = (each for each in classes if is_open(owner))
            return [*shown, *(each for each in unseen if self._laziness.caches(each, op.name))]
        return classes

    def _is_pure(self, op: Op) -> bool:
        program = self._program
        if op.kind is Kind.ATTRIBUTE:
            if op.name in torch_ops.PARAMETER_NAMES:
                # A property that forwards the name is judged where it is read.
                is_forwarded = op.function.name == op.name and op.function.has_decorator("property")
                is_site = bool(op.users) and op.users[0].name == "data"
                if not is_site and self._laziness.has_keeping_parametrization:
                    return False
                if not is_forwarded and program.features.has(Feature.CACHED_PARAMETRIZATIONS):
                    # Nobody assigns to the storage of a weight that is computed anew.
                    is_assigned = is_site and op.users[0].kind is Kind.STORE_ATTRIBUTE
                    if not is_site or (not is_assigned and self._laziness.may_run_cached(op)):
                        return False
            is_field = op.name not in _OF_TENSORS and not any(op.calls())
            is_field = is_field and not program.symbols.dotted(op)
            if is_field and (self._laziness.may_cache(op, FALLBACKS) or self._is_described(op)):
                return False
            if is_field and self._laziness.may_be_lazy_property(op):
                return False
            return not any(
                self._impure.ask(getter) or getter.is_wrapped for getter in self._getters(op)
            )
        if op.kind is Kind.ITEM and self._laziness.makes_missing_item(op):
            return False
        if op.kind is Kind.ELEMENT:
            return not self._consumes(op, op.args)
        if self._runs_special_method(op):
            return False
        if op.kind is not Kind.CALL:
            return True
        if self._may_be_own_method(op):
            # No tensor's method that gives a new value is called for nothing, as a set's `add` is.
            is_dropped = not op.users and not op.method.endswith("_")
            owner = program.known(op.receiver) if program.operation(op) else ()
            is_layer = any(map(program.is_module, owner))
            if is_dropped or is_layer or self._laziness.may_cache(op.args[0], (op.method,)):
                return False
        if operation := program.operation(op):
            return operation.name not in torch_ops.FLAG_SETTERS and operation.name != "backward"
        dotted = program.symbols.callee(op)
        if dotted.endswith("Error") and "." not in dotted:
            return True
        if op.method == "sample":  # A distribution turns autograd off for that itself.
            if program.symbols.callee(identity(op.receiver)).startswith("torch.distributions."):
                return True
        if dotted in library.ITERATING and self._consumes(op, library.iterated(dotted, op)):
            return False
        if dotted == "numpy.fromiter" or (dotted in library.ITERATING and "key" in op.keywords):
            return False
        if dotted:
            return dotted in _PLAIN_FUNCTIONS or dotted.startswith(_PLAIN_MODULES)
        if program.callees(op):
            if any(map(program.is_module, program.local_value(op.args[0]))):
                return False  # Pruning and weight norms keep what their hooks compute.
            functions = [call.function for call in program.all_callees(op)]
            return bool(functions) and not any(
                f.is_wrapped or self._impure.ask(f) for f in functions
            )
        is_plain = op.method in LISTING or op.method in library.CONTAINER_METHODS
        return is_plain or bool(
            op.method and is_only(program.local_value(op.receiver), _DATA | TENSORS)
        )

    def _may_be_own_method(self, call: Op) -> bool:
        """Whether it may compute a value in the project, under a tensor's or a dict's name."""
        program = self._program
        if not call.method or program.symbols.callee(call) or call.receiver.name in _OF_TENSORS:
            return False
        operation = program.operation(call)
        return not (operation and operation.aliases) and is_open(program.local_value(call.receiver))

    def _consumes(self, op: Op, iterables: Iterable[Op]) -> bool:
        """Whether it advances something that computes its items on demand."""
        return any(self._laziness.runs_when_iterated(each, op.statement) for each in iterables)

    def _is_impure(self, function: Function) -> Iterable[bool]:
        moved = set(function.body.ops)
        for op in function.body.ops:
            if op.kind in _KEEPING or not self._is_pure(op) or self._shows_mode(op, moved):
                return (True,)
        return ()


def _is_computed(program: Program, op: Op) -> bool:
    """Whether an operation made it, which under `no_grad` leaves it without `requires_grad`."""
    while (operation := program.operation(op)) and operation.aliased:
        op = operation.aliased[0]
    return op.kind in (Kind.CALL, Kind.OPERATOR)


_SIMPLE = (
    torch_ops.METADATA
    | torch_ops.NEW
    | torch_ops.LIKE
    | torch_ops.words("empty zeros ones full eye")
)
