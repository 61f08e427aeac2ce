"""The proof that `x.copy_(y)` does what `x.data = y` did.

y must be a new value with x's shape and strides that nothing else gets, and no code of the project
may keep an alias of a tensor such as x. Anything unknown defeats the proof.
"""

from __future__ import annotations

import ast
from functools import cached_property

from torchmend_codemods.analysis.calls import CONSTRUCTORS
from torchmend_codemods.analysis.escapes import Escapes
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity, key
from torchmend_codemods.analysis.layouts import Layouts
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.sources import Sources
from torchmend_codemods.analysis.temporaries import Temporaries
from torchmend_codemods.analysis.values import TENSORS, TRAITS, Is, is_only

_DEFEATING = (
    *(Feature.SHARED_STORAGE, Feature.MEMORY_FORMATS, Feature.OTHER_FLOATS, Feature.AUTOCAST),
    *(Feature.SPARSE, Feature.FORWARD_MODE, Feature.SYMBOLIC_TRACING, Feature.FUNCTION_TRANSFORMS),
    *(Feature.COMPLEX, Feature.GIVEN_WEIGHTS),
)


class Holders:
    def __init__(
        self,
        program: Program,
        places: Places,
        layouts: Layouts,
        dtypes: Sources,
        temporaries: Temporaries,
    ) -> None:
        self._program, self._places, self._layouts, self._dtypes = program, places, layouts, dtypes
        self._temporaries = temporaries
        self._escapes = Escapes(program, layouts, self._temporaries)

    def may_copy(self, store: Op) -> bool:
        (target, value), program = store.args, self._program
        if program.features.has(*_DEFEATING) or not self._layouts.is_update(target, value):
            return False
        held = program.value(target)
        if not self._temporaries.is_only_for(store) or not held.isdisjoint(TRAITS):
            return False
        if is_only(held, frozenset({Is.PARAMETER})):
            is_private = self._escapes.is_private_parameter(target)
        else:
            makers = self._makers(target)
            is_private = bool(makers) and self._escapes.is_private_leaf(makers, store)
            is_private = is_private and not self._may_be_resized(store)
        return is_private and not self._converts and not self._meets_other_model(store)

    def _may_be_resized(self, store: Op) -> bool:
        """Whether its function may give the tensor, or the one it was made like, another shape."""
        others = (op for op in store.function.body.named["data"] if op.kind is store.kind)
        assigned = (op for op in others if op.node is not op.statement)
        is_update = self._layouts.is_update
        return not all(is_update(op.args[0], op.stored, trusts_twins=True) for op in assigned)

    def _makers(self, target: Op) -> frozenset[Op]:
        """What made the tensor. Nothing unless every caller is in sight, and hands in a new one."""
        found, makers = definitions(target), set()
        for op in found:
            if op.kind is Kind.PARAMETER:
                given = self._program.graph.arguments(op, is_followed=True)
                if not given or not all(given):
                    return frozenset()
                found += [e for each in given if each for e in definitions(each) if e not in found]
            elif op.kind is Kind.FREE and (bound := self._program.symbols.bindings(op)):
                found += [e for each in bound for e in definitions(each) if e not in found]
            elif self._layouts.is_dense(op) and self._layouts.is_floating(op):
                makers.add(op)
            else:
                return frozenset()
        return frozenset(makers)

    @cached_property
    def _converts(self) -> bool:
        """Whether anything may be given a dtype that the code does not name. `copy_` would cast."""
        value, is_named = self._program.local_value, self._program.symbols.dotted
        calls = (op for op in self._escapes.ops if op.method in ("to", "type"))
        given = (
            each
            for op in calls
            for each in (*op.args[1:], op.keywords.get("dtype"), op.keywords.get("**"))
            if each and self._dtypes.axis_of(each) in ("", "dtype")
        )
        return any(
            not is_named(each) and each.name != "dtype" and value(each).isdisjoint(TENSORS)
            for each in given
        )

    def _meets_other_model(self, store: Op) -> bool:
        """Whether `zip` pairs x with parameters that may have another shape, or other strides."""
        paired = key(store.args[0])[0]
        if not isinstance(paired, Op):
            return False
        paired = paired.args[0] if paired.kind is Kind.UNPACK else paired
        ops = store.function.body.ops[paired.block.start : paired.block.end]
        zipped = [op for op in ops if op.kind is Kind.ELEMENT and op.node is paired.node]
        if len(zipped) < 2:
            return False
        blueprints = frozenset().union(*map(self._blueprints, zipped))
        is_varied = len(blueprints) > 1 or "" in blueprints or self._rebuilds_models
        return is_varied or not self._are_row_major

    @cached_property
    def _rebuilds_models(self) -> bool:
        """Whether any module gets another layer or parameter after it was built."""
        program = self._program
        stores = (op for op in self._escapes.ops if op.kind is Kind.STORE_ATTRIBUTE)
        return any(
            any(map(program.is_module, program.known(op.args[0])))
            and any(a is Is.PARAMETER or program.is_module(a) for a in program.known(op.stored))
            for op in stores
            if op.function.name not in CONSTRUCTORS and op.name != "data"
        )

    @cached_property
    def _are_row_major(self) -> bool:
        """Whether every parameter and gradient that the project makes has the usual strides."""
        layouts, made = self._layouts, []
        for op in self._escapes.ops:
            if op.kind is Kind.STORE_ATTRIBUTE and op.name in ("data", "grad"):
                target, value = op.args
                made += [value] * (not layouts.is_update(target, value, trusts_twins=True))
            elif self._program.symbols.callee(op).endswith(".Parameter"):
                made.append(op)
        return all(
            op.literal is None or op.node is op.statement or layouts.is_row_major(op) for op in made
        )

    @memo
    def _blueprints(self, op: Op) -> frozenset[str]:
        """The text of each call that may have built the model; "" for one that builds several."""
        places, program, found = self._places, self._program, set[str]()
        pending = [op]
        for each in pending:
            for root in {o.root for place in places.named(each) for o in places.origins(place)}:
                dotted = program.symbols.callee(root)
                if dotted == "copy.deepcopy":
                    pending += {identity(root.args[-1])}.difference(pending)
                elif root.kind is Kind.CALL and places.has_parameters(root):
                    callers = program.graph.callers(root.function).calls
                    is_repeated = root.block.loop or callers[1:]
                    is_fixed = all(each.kind is Kind.CONSTANT for each in root.inputs[1:])
                    found.add("" if is_repeated and not is_fixed else _blueprint(root))
        return frozenset(found)


def _blueprint(call: Op) -> str:
    """Its text, and which value each local variable in that has."""
    at = call.function.body.at
    named = (at[node] for node in ast.walk(call.node) if isinstance(node, ast.Name) and node in at)
    return f"{ast.unparse(call.node)} {[op.index for op in named if op.kind is not Kind.FREE]}"
