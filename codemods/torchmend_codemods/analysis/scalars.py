"""Whether a tensor has dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto

from torchmend_codemods.analysis import names, torch_ops
from torchmend_codemods.analysis.calls import results_of
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, is_sliced, uses
from torchmend_codemods.analysis.patches import Patches
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.solver import Solver
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import NUMBER, TENSORS, Is, Layer, is_only, kinds

_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_KEEPING = (
    torch_ops.MOVES
    | frozenset(torch_ops.CASTS)
    | torch_ops.words("to type type_as data detach contiguous Variable Parameter")
)
_WITH_DIMENSIONS = torch_ops.words(
    "unsqueeze cat stack view reshape flatten expand repeat mm bmm linear softmax log_softmax topk "
    "t transpose permute embedding nonzero gather index_select multinomial sort chunk split"
)


class Rank(IntEnum):
    SCALAR = auto()
    HIGHER = auto()
    UNKNOWN = auto()


class Scalars:
    def __init__(self, program: Program, patches: Patches) -> None:
        self._program, self._patches = program, patches
        self._solver: Solver[Op, Rank] = Solver(self._find)
        # What it may be. A Python number gives nothing.
        self.ranks = self._solver.ask

    def _find(self, op: Op) -> Iterable[Rank]:
        if self._is_option(op):
            return ()
        if is_only(self._program.local_value(op), NUMBER):
            return [Rank.UNKNOWN] * self._may_become_tensor(op)
        if any(user.name in torch_ops.RESHAPES for user in op.users):
            return [Rank.UNKNOWN]
        return [*self._as_made(op), *[Rank.UNKNOWN] * self._is_doubtful(op)]

    def _is_doubtful(self, op: Op) -> bool:
        """Whether it may be something else than the code around it shows."""
        program = self._program
        is_changed = self._may_be_reshaped(op) or self._patches.may_intercept(op)
        return is_changed or program.may_be_own_method(op) or program.may_be_exchanged(op)

    def _may_become_tensor(self, number: Op) -> bool:
        return number.kind is Kind.ATTRIBUTE and self._program.may_be_exchanged(number)

    def _as_made(self, op: Op) -> Iterable[Rank]:
        program, kind = self._program, op.kind
        if kind is Kind.PHI:
            return self._join(op.args)
        if kind is Kind.NARROW or kind is Kind.STORE_ITEM:
            return self.ranks(op.args[0])
        if kind is Kind.FREE:
            return self._join(program.symbols.bindings(op)) or [Rank.UNKNOWN]
        if kind is Kind.PARAMETER:
            given = program.graph.arguments(op)
            return self._join(filter(None, given)) | (
                {Rank.UNKNOWN} if not given or not all(given) else set()
            )
        if kind is Kind.UNPACK or kind is Kind.ITEM:
            return self._part(op)
        if operation := program.operation(op):
            return self._computed(operation)
        if kind is Kind.CALL:
            return self._called(op)
        cls = program.classes.class_of_self(op.args[0]) if kind is Kind.ATTRIBUTE else None
        stores = program.classes.stores(cls, op.name) if cls else []
        if values := [store.stored for store in stores if store.stored.literal is not None]:
            return self._join(values)
        return [
            Rank.HIGHER
            if Is.PARAMETER in program.local_value(op) or op.name == "grad"
            else Rank.UNKNOWN
        ]

    def _may_be_reshaped(self, op: Op) -> bool:
        """In place: here, or by a function that gets it."""
        program, holders = self._program, [op]
        for user, used in (use for holder in holders for use in uses(holder)):
            is_assigned = user.kind is Kind.STORE_ATTRIBUTE and user.name == "data"
            if user.name in torch_ops.RESHAPES or (is_assigned and user.args[0] is used):
                return True
            if user.kind in (Kind.COLLECT, Kind.ELEMENT) and user not in holders:
                holders.append(user)
            elif user.kind is Kind.CALL and not program.symbols.callee(user):
                is_given = not program.operation(user) and user.method != "append"
                if is_given and program.features.has(Feature.GROWING_IN_PLACE):
                    return True
        return False

    def _is_option(self, op: Op) -> bool:
        """`args.weight`, which in arithmetic is a number unless the code shows a tensor."""
        if op.kind is not Kind.ATTRIBUTE or not names.suggests_options(names.name_of(op.args[0])):
            return False
        return self._program.known(op).isdisjoint(TENSORS | {Is.ARRAY})

    def _join(self, ops: Iterable[Op]) -> set[Rank]:
        return {rank for op in ops for rank in self.ranks(op)}

    def _part(self, op: Op) -> Iterable[Rank]:
        whole = op.args[0]
        results = results_of(self._program.callees(whole))
        at = int(op.name) if op.name.isdigit() else -1
        if results and all(each.name == "tuple" and 0 <= at < len(each.args) for each in results):
            return self._join(each.args[at] for each in results)
        operation = self._program.operation(whole)
        has_dimension = (
            operation and "q" in operation.letters and operation.name in _WITH_DIMENSIONS
        )
        keeps = operation and whole.keywords.get("keepdim")
        is_cut = is_sliced(op) and op.args[1].kind is not Kind.COLLECT
        return [Rank.HIGHER if has_dimension or keeps or is_cut else Rank.UNKNOWN]

    def _computed(self, operation: Operation) -> Iterable[Rank]:
        name = operation.plain_name
        if name.endswith(_LOSSES):
            has_more = any(isinstance(op.literal, (str, bool)) for op in operation.operands)
            has_more = has_more or len(operation.operands) > 3
            return [Rank.UNKNOWN if has_more else _by_reduction(operation.keywords)]
        if name in torch_ops.REDUCTIONS and (len(operation.inputs) == 1 or name == "dot"):
            return [Rank.SCALAR]
        if name in _KEEPING or name in torch_ops.LIKE or name == "clone":
            return self._join(operation.inputs[:1])
        if "e" in operation.letters and name not in ("max", "min"):
            return self._broadcast(operation.inputs)
        is_made = name in torch_ops.FACTORIES | torch_ops.NEW or name.endswith("Tensor")
        if is_made and name.endswith("tensor"):
            data = operation.operands[-1:]
            is_number = data and type(data[0].literal) in (int, float)
            is_made = bool(data) and data[0].kind is Kind.COLLECT
            if is_number:
                return [Rank.SCALAR]
        return [Rank.HIGHER if is_made or name in _WITH_DIMENSIONS else Rank.UNKNOWN]

    def _broadcast(self, operands: Iterable[Op]) -> set[Rank]:
        found = [
            self.ranks(op)
            for op in operands
            if not is_only(self._program.known(op), NUMBER) or self._may_become_tensor(op)
        ]
        ranks = {Rank.HIGHER} if any(Rank.HIGHER in each for each in found) else set()
        if all(each != {Rank.HIGHER} for each in found):
            ranks |= {rank for each in found for rank in each}
        return ranks

    def _called(self, call: Op) -> Iterable[Rank]:
        program = self._program
        if callees := program.callees(call):
            is_whole = program.all_callees(call) and not any(c.function.is_wrapped for c in callees)
            return [*self._join(results_of(callees)), *[Rank.UNKNOWN] * (not is_whole)]
        if call.method and program.classes.is_replaced(call.method):
            return [Rank.UNKNOWN]
        atoms = kinds(program.known(call.args[0]))
        found = set()
        for atom in atoms:
            if not isinstance(atom, Layer):
                found.add(Rank.UNKNOWN)
            elif atom.name.endswith("Loss"):
                is_varied = atom.is_varied or program.may_be_exchanged(call.args[0])
                is_varied |= program.features.has(Feature.SET_REDUCTION, Feature.FORWARD_HOOKS)
                found.add(Rank.UNKNOWN if is_varied else Rank.SCALAR)
            else:
                found.add(Rank.HIGHER)
        return found or [Rank.UNKNOWN]


def _by_reduction(keywords: dict[str, Op]) -> Rank:
    given = [keywords[name].literal for name in ("reduction", "reduce", "**") if name in keywords]
    if not given or given[0] in ("mean", "sum", "batchmean", True):
        return Rank.SCALAR
    return Rank.UNKNOWN if given[0] is ... else Rank.HIGHER
