"""The proof that `x.copy_(y)` does what `x.data = y` did.

y must be a new value with x's shape and strides that nothing else gets, and no code of the project
may keep an alias of a tensor such as x. Anything unknown defeats the proof.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cached_property

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, after, definitions, key, uses
from torchmend_codemods.analysis.layouts import Layouts
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Place, Places
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.sources import Sources
from torchmend_codemods.analysis.torch_ops import Operation
from torchmend_codemods.analysis.values import TENSORS, TRAITS, Is, Layer, is_only, leaves

_DEFEATING = (
    *(Feature.SHARED_STORAGE, Feature.MEMORY_FORMATS, Feature.OTHER_FLOATS, Feature.AUTOCAST),
    *(Feature.SPARSE, Feature.FORWARD_MODE, Feature.SYMBOLIC_TRACING, Feature.FUNCTION_TRANSFORMS),
)
# They keep nothing of what they are given.
_CONSUMING = library.NUMBER_FUNCTIONS | torch_ops.words(
    "print str repr type id any all abs super copy.deepcopy torch.save"
)
# They keep the items of what they are given. Those of a tensor are views.
_ITERATING = library.ITERATING | {"torch.nn.ParameterList"}
# They keep a tensor itself at most, and so see its new storage too.
_TRUSTED = (
    *("torch.optim.", "torch.nn.", "torch.autograd.", "logging.", "math."),
    *("torch.distributed.", "torch.compile"),
)


class Holders:
    def __init__(self, program: Program, places: Places, layouts: Layouts, dtypes: Sources) -> None:
        self._program, self._places, self._layouts, self._dtypes = program, places, layouts, dtypes

    def may_copy(self, store: Op) -> bool:
        target, program = store.args[0], self._program
        if program.features.has(*_DEFEATING) or not self._is_private_update(store):
            return False
        held = program.value(target)
        is_parameter = is_only(held, frozenset({Is.PARAMETER}))
        if not held.isdisjoint(TRAITS) or not (is_parameter or self._is_new_leaf(target)):
            return False
        if self._shared is None or (is_parameter and self._shares_parameters):
            return False
        return not any(
            place.overlaps(other) and self._may_precede(sharer, store, place.root)
            for place in self._origins(target)
            for other, sharer in self._shared_places.get(place.root, ())
        )

    def _may_precede(self, sharer: Op, store: Op, made: Op) -> bool:
        """False where one function makes the tensor, writes it, and only then shares it."""
        is_local = sharer.function is store.function is made.function and made.kind is Kind.CALL
        return not is_local or bool(after(sharer, made.bit) & store.bit)

    def _origins(self, op: Op) -> set[Place]:
        return {each for place in self._places.named(op) for each in self._places.origins(place)}

    def _is_private_update(self, store: Op) -> bool:
        return self._layouts.is_update(store.args[0], store.args[1]) and self._is_only_for(store)

    def _is_only_for(self, store: Op) -> bool:
        """Whether nothing but the assignment gets the value, once for each time that it is made."""
        value, variables = store.args[1], store.function.body.variables
        while value not in variables and (operation := self._program.operation(value)):
            if len(value.users) > 1 or not operation.aliased:
                break
            value = operation.aliased[0]
        if value not in variables:
            return len(value.users) == 1
        operation = self._program.operation(value)
        is_local = value.function.outer is not None and value.block is store.block
        return (
            is_local
            and not (operation and operation.aliases)
            and all(
                user.statement is store.statement
                or (user.index < store.index and not self._is_kept_by(user, used))
                for user, used in uses(value)
            )
        )

    def _is_new_leaf(self, target: Op) -> bool:
        """Whether every caller is in sight, and hands in a tensor that torch has just made."""
        found = definitions(target)
        for op in found:
            if op.kind is Kind.PARAMETER:
                given = self._program.graph.arguments(op, is_followed=True)
                if not given or not all(given):
                    return False
                found += [e for each in given if each for e in definitions(each) if e not in found]
            elif op.kind is Kind.FREE and (bound := self._program.symbols.bindings(op)):
                found += [e for each in bound for e in definitions(each) if e not in found]
            elif not self._layouts.is_dense(op):
                return False
        return True

    @cached_property
    def _shared(self) -> list[tuple[Op, Op]] | None:
        """Each tensor whose storage gets another holder, with the operation that sees to that.

        None if the project does something unknown.
        """
        found: list[tuple[Op, Op]] = []
        for module in self._program.project.modules.values():
            for op in (op for function in module.functions() for op in function.body.ops):
                # What a pattern of `match` captures is not followed.
                if self._converts(op) or isinstance(op.node, ast.pattern):
                    return None
                found += [(tensor, op) for tensor in self._shared_by(op)]
            if not module.is_readable:
                return None
        return found

    @cached_property
    def _shares_parameters(self) -> bool:
        return any(self._may_be_parameter(tensor) for tensor, _ in self._shared or ())

    @cached_property
    def _shared_places(self) -> dict[Op, list[tuple[Place, Op]]]:
        found: dict[Op, list[tuple[Place, Op]]] = {}
        for tensor, sharer in self._shared or ():
            for place in self._origins(tensor):
                found.setdefault(place.root, []).append((place, sharer))
        return found

    def _converts(self, op: Op) -> bool:
        """Whether something may be given a dtype that the code does not name."""
        if op.method not in ("to", "type") or not op.inputs[1:]:
            return False
        given = [*op.args[1:], *filter(None, [op.keywords.get("dtype"), op.keywords.get("**")])]
        unknown = [each for each in given if self._dtypes.axis_of(each) in ("", "dtype")]
        value = self._program.local_value
        is_named = self._program.symbols.dotted
        return any(
            not is_named(each) and each.name != "dtype" and value(each).isdisjoint(TENSORS)
            for each in unknown
        )

    def _may_be_parameter(self, op: Op) -> bool:
        """Or hold some, as a module does."""
        program, found = self._program, definitions(op)
        for each in found:
            operation = program.operation(each)
            if operation and each.kind is not Kind.ITEM:
                if _makes_leaf(operation):
                    return True
                found += [e for op in operation.aliased for e in definitions(op) if e not in found]
                continue
            value = leaves(program.value(each))
            is_callback = each.kind is Kind.PARAMETER and isinstance(each.function.node, ast.Lambda)
            is_unnamed = (each.kind is Kind.ATTRIBUTE or is_callback) and Is.UNKNOWN in value
            if Is.PARAMETER in value or is_unnamed or self._places.has_parameters(each):
                return True
            if each.kind in (Kind.ITEM, Kind.ELEMENT, Kind.UNPACK):
                if Is.PARAMETER in program.value(each.args[0]):
                    return True
        return False

    def _shared_by(self, op: Op) -> Iterable[Op]:
        program, kind = self._program, op.kind
        if kind is Kind.STORE_ATTRIBUTE and op.name == "data":
            layouts, (target, value) = self._layouts, op.args
            is_new = layouts.is_update(target, value, trusts_twins=True) or layouts.is_dense(value)
            return () if is_new and self._is_only_for(op) else op.args
        if kind is Kind.STORE_ATTRIBUTE and op.name == "requires_grad":
            is_made = op.args[0].kind is Kind.CALL and op.args[1].literal is not False
            return op.args[:1] if is_made and not self._layouts.is_dense(op.args[0]) else ()
        if kind is Kind.ATTRIBUTE and op.name == "state_dict":
            is_optimizer = is_only(program.local_value(op.args[0]), frozenset({Is.RECORD}))
            calls = [
                call for call in op.calls() if len(call.inputs) == 1 and not self._is_kept(call)
            ]
            return () if is_optimizer or calls == op.users else [op]
        if kind is Kind.ELEMENT or kind is Kind.UNPACK:
            return op.args if self._has_rows(op.args[0]) and self._is_kept(op) else ()
        if operation := program.operation(op):
            return self._aliased_by(op, operation)
        return self._handed_over(op) if kind is Kind.CALL and not program.callees(op) else ()

    def _has_rows(self, op: Op) -> bool:
        """Whether it may be a tensor, whose items are views, rather than a container."""
        value = self._program.known(op)
        return op.name != "param_groups" and (Is.UNKNOWN in value or not value.isdisjoint(TENSORS))

    def _aliased_by(self, op: Op, operation: Operation) -> Iterable[Op]:
        subject = operation.subject
        if operation.name == "set_":
            return operation.inputs
        if operation.adopted:
            is_shared = self._layouts.may_adopt(operation.adopted) and self._is_kept(op)
            return (op, operation.adopted) if is_shared else ()
        if _makes_leaf(operation) and operation.aliases and subject:
            is_flag = operation.name == "requires_grad_" and subject.kind is not Kind.CALL
            return () if is_flag or self._layouts.is_dense(op) else (op, subject)
        is_item = op.kind is Kind.ITEM and self._program.known(op.args[0]).isdisjoint(TENSORS)
        is_new_object = not operation.name.endswith("_") and not is_item
        is_borrowed = subject is not None and not self._layouts.is_dense(op)
        return operation.aliased if is_new_object and is_borrowed and self._is_kept(op) else ()

    def _handed_over(self, call: Op) -> Iterable[Op]:
        """What code that is not in sight gets, and may keep an alias of."""
        program, given = self._program, call.inputs[1:]
        dotted = program.symbols.callee(call)
        if dotted in _ITERATING:
            iterated = library.iterated(dotted, call)
            return filter(self._has_rows, iterated) if self._is_kept(call) else ()
        if dotted in _CONSUMING or dotted.startswith(_TRUSTED):
            return ()
        if dotted:
            return [op for op in given if self._places.has_parameters(op) or self._has_tensors(op)]
        if call.method in _KEEPING_OBJECTS:
            return ()
        if call.method and self._places.has_parameters(call.receiver) and self._is_unseen(call):
            return [call.receiver, *given]
        # A layer may hand back its input, or a view of it.
        value = program.local_value(call.args[0])
        is_plain = all(isinstance(a, Layer) and a.name in torch_ops.PLAIN_LAYERS for a in value)
        return (
            ()
            if is_plain
            else [op for op in given if Is.PARAMETER in leaves(program.local_value(op))]
        )

    def _is_unseen(self, call: Op) -> bool:
        """Whether a method is neither one of torch's known ones, nor defined by the project."""
        name = call.method
        if name in _KNOWN_METHODS or name.startswith("register_"):
            return False
        definition = re.compile(rf"def {name}\(|\b{name}\b[^=(\n]*=")
        files = self._program.project.mentioning(name)
        return not any(definition.search(file.text) for file in files)

    def _has_tensors(self, op: Op) -> bool:
        return not leaves(self._program.local_value(op)).isdisjoint(TENSORS)

    @memo
    def _is_kept(self, op: Op) -> bool:
        """Whether an alias may outlast the assignment that it was made for, or its statement."""
        if op in op.function.body.variables and not self._feeds_one_assignment(op):
            return True
        if any(op in inner.defaults.values() for inner in op.function.body.defined.values()):
            return True
        return any(self._is_kept_by(user, op) for user in op.users)

    def _feeds_one_assignment(self, op: Op) -> bool:
        """Whether a local variable is last used by the first `x.data = y` that follows it."""
        ops = op.function.body.ops[op.index : op.block.end]
        store = next((each for each in ops if each.kind is Kind.STORE_ATTRIBUTE), None)
        if (
            not store
            or store.name != "data"
            or op.function.outer is None
            or op.function.body.defined
        ):
            return False
        is_quiet = not any(
            self._program.callees(each)
            for each in ops[: store.index - op.index]
            if each.statement is not store.statement
        )
        return is_quiet and all(op.index < user.index <= store.index for user in op.users)

    def _is_kept_by(self, user: Op, used: Op) -> bool:
        program = self._program
        if user.kind is Kind.ATTRIBUTE and any(user.calls()):
            return any(self._is_kept_by(call, used) for call in user.calls())
        if user.kind is Kind.OPAQUE or user.name in torch_ops.METADATA:
            return False
        if user.kind is Kind.STORE_ITEM:
            is_copy = not program.local_value(user.args[0]).isdisjoint(TENSORS)
            return used is user.args[1] and not is_copy
        if user.kind is Kind.STORE_ATTRIBUTE:
            is_itself = user.name == "data" and key(used) == key(user.args[0])
            return used is user.args[1] and not is_itself
        if operation := program.operation(user):
            is_stored_back = user.kind is Kind.OPERATOR and operation.writes and used.name == "data"
            is_alias = used in operation.aliased or used is operation.adopted
            return is_alias and not is_stored_back and self._is_kept(user)
        if user.kind is Kind.COLLECT:
            return self._is_kept(user)
        if callees := program.known_callees(user):
            parameters = [each for callee in callees for each in callee.parameters(used)]
            is_read = all(self._is_operand(use, each) for each in parameters for use in each.users)
            return not parameters or not is_read
        return user.method != "load_state_dict" and program.symbols.callee(user) not in _CONSUMING

    def _is_operand(self, user: Op, used: Op) -> bool:
        operation = self._program.operation(next(user.calls(), user))
        return user.kind is Kind.OPAQUE or bool(
            operation and used not in (*operation.aliased, operation.adopted)
        )


_KEEPING_OBJECTS = torch_ops.words(
    "append extend insert add_param_group __init__ update setdefault"
)

_KNOWN_METHODS = torch_ops.MODULE_METHODS | library.CONTAINER_METHODS | {"forward", "step"}


def _makes_leaf(operation: Operation) -> bool:
    return (
        operation.name in ("Parameter", "requires_grad_") or "requires_grad" in operation.keywords
    )
