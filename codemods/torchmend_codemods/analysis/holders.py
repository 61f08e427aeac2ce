"""The proof that `x.copy_(y)` does what `x.data = y` did.

y must be a new value with x's shape and strides that nothing else gets, and no code of the project
may keep an alias of a tensor such as x. Anything unknown defeats the proof.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from torchmend_codemods.analysis import library, torch_ops
from torchmend_codemods.analysis.features import Feature
from torchmend_codemods.analysis.ir import Kind, Op, definitions, identity, key, uses
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.places import Place, Places, overlap
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.sources import Sources
from torchmend_codemods.analysis.values import TENSORS, TRAITS, Inside, Is, is_only

_DEFEATING = (
    *(Feature.SHARED_STORAGE, Feature.MEMORY_FORMATS, Feature.OTHER_FLOATS, Feature.AUTOCAST),
    *(Feature.SPARSE, Feature.FORWARD_MODE, Feature.SYMBOLIC_TRACING, Feature.FUNCTION_TRANSFORMS),
)
_CONSUMING = library.NUMBER_FUNCTIONS | torch_ops.words("print str repr copy.deepcopy torch.save")
_DENSE = torch_ops.FACTORIES | torch_ops.NEW


class Holders:
    def __init__(self, program: Program, places: Places, dtypes: Sources) -> None:
        self._program, self._places, self._dtypes = program, places, dtypes

    def may_copy(self, store: Op) -> bool:
        target, value = store.args
        program = self._program
        if program.features.has(*_DEFEATING) or not self.is_update(target, value):
            return False
        held = program.value(target)
        if not self._is_only_for(value, store) or not held.isdisjoint(TRAITS):
            return False
        is_parameter = is_only(held, frozenset({Is.PARAMETER}))
        if not is_parameter and not self._is_new_leaf(target):
            return False
        if self._aliased is None or (is_parameter and self._aliases_parameters):
            return False
        held_places = self._aliased_places
        return not any(
            overlap([each], held_places.get(each.root, ())) for each in self._origins(target)
        )

    @cached_property
    def _aliases_parameters(self) -> bool:
        return any(map(self._may_be_parameter, self._aliased or ()))

    @cached_property
    def _aliased_places(self) -> dict[Op, set[Place]]:
        found: dict[Op, set[Place]] = {}
        for place in (each for op in self._aliased or () for each in self._origins(op)):
            found.setdefault(place.root, set()).add(place)
        return found

    def _origins(self, op: Op) -> set[Place]:
        return {each for place in self._places.named(op) for each in self._places.origins(place)}

    def is_update(self, target: Op, value: Op) -> bool:
        """Whether the value is a new tensor that is laid out like the target."""
        value = identity(value.args[0] if value.name == "data" and value.args else value)
        operation = self._program.operation(value)
        if not operation or value.kind is Kind.ITEM:
            return False
        if operation.writes and operation.subject:
            return operation.name not in torch_ops.RESHAPES and self.is_update(
                target, operation.subject
            )
        if operation.name in torch_ops.LIKE and operation.subject:
            return "memory_format" not in operation.keywords and self._is_alike(
                operation.subject, target
            )
        if operation.name in _DENSE and operation.name != "tensor":
            size = operation.operands[operation.name in torch_ops.NEW :][:1]
            return bool(size) and self._is_shape_of(size[0], target)
        if (
            "e" not in operation.letters
            or operation.aliases
            or "memory_format" in operation.keywords
        ):
            return False
        tensors = [op for op in operation.inputs if not self._is_scalar(op)]
        return bool(tensors) and all(
            self._is_alike(op, target) or self.is_update(target, op) for op in tensors
        )

    def _is_scalar(self, op: Op) -> bool:
        operation = self._program.operation(identity(op))
        is_reduced = (
            operation and operation.name in torch_ops.REDUCTIONS and len(operation.inputs) == 1
        )
        return bool(is_reduced) or self._dtypes.is_number(op)

    def _is_shape_of(self, size: Op, target: Op) -> bool:
        member = size.args[0] if size.kind is Kind.CALL and len(size.args) == 1 else size
        return (
            member.name in ("shape", "size")
            and bool(member.args)
            and key(member.args[0]) == key(target)
        )

    def _is_alike(self, op: Op, target: Op) -> bool:
        """Whether it is x, its gradient, what x was made like, or its twin in another model."""
        op, target = identity(op), identity(target)
        if op.method == "detach":
            return self._is_alike(op.receiver, target)
        if key(op) in (key(target), (*key(target), "grad")):
            return True
        root, *steps = key(op)
        if not isinstance(root, Op) or steps not in ([], ["grad"]):
            return False
        made = self._program.operation(target)
        if made and made.name in torch_ops.LIKE and made.subject and identity(made.subject) is root:
            return True
        is_pair = (
            root.kind is Kind.ELEMENT and target.kind is Kind.ELEMENT and root.node is target.node
        )
        parameters = frozenset({Is.PARAMETER})
        return is_pair and all(
            is_only(self._program.value(each), parameters) for each in (root, target)
        )

    def _is_only_for(self, value: Op, store: Op) -> bool:
        """Whether nothing but the assignment gets the value, once for each time that it is made."""
        while value.name == "data" or (value.method.endswith("_") and value.kind is Kind.CALL):
            value = value.receiver if value.kind is Kind.CALL else value.args[0]
        if value not in value.function.body.variables:
            return len(value.users) == 1
        is_local = value.function.outer is not None and value.block is store.block
        return is_local and all(
            user.statement is store.statement
            or (user.index < store.index and not self._is_kept_by(user, used))
            for user, used in uses(value)
        )

    def _is_new_leaf(self, target: Op) -> bool:
        """Whether every caller is in sight, and hands in a floating tensor that torch just made."""
        origins = self._origins(target)
        for place in origins:
            root = place.root
            if root.kind is Kind.PARAMETER:
                given = self._program.graph.arguments(root)
                if not given or not all(given):
                    return False
            elif place.path or not self._is_dense(root):
                return False
        return bool(origins) and all(map(self._is_whole, definitions(target)))

    def _is_whole(self, op: Op) -> bool:
        """Whether it is no view, for all that a parameter's callers show."""
        if op.kind is Kind.PARAMETER:
            given = [
                each for op in self._program.graph.arguments(op) if op for each in definitions(op)
            ]
            return all(each.kind is Kind.CALL and self._is_dense(each) for each in given)
        return self._is_dense(op)

    def _is_dense(self, op: Op) -> bool:
        """Whether it is a new tensor, which shares no storage and is not permuted."""
        op = identity(op)
        operation = self._program.operation(op)
        if not operation:
            return False
        name, subject = operation.name, operation.subject
        if name in _DENSE or name in torch_ops.LIKE or name.endswith("Tensor"):
            return not name.endswith("Tensor") or not subject or self._is_size_or_list(subject)
        is_same = operation.writes or name in _SAME_LAYOUT
        if subject and is_same and name not in torch_ops.RESHAPES:
            is_private = subject not in subject.function.body.variables or len(subject.users) == 1
            return is_private and self._is_dense(subject)
        if "e" not in operation.letters or operation.aliases:
            return False
        tensors = [each for each in operation.inputs if not self._is_scalar(each)]
        return all(self._is_dense(each) or self._is_plain_read(each) for each in tensors)

    def _is_size_or_list(self, given: Op) -> bool:
        return self._program.known(given).isdisjoint(TENSORS | {Is.ARRAY})

    def _is_plain_read(self, op: Op) -> bool:
        op = identity(op)
        op = op.receiver if op.method == "detach" else op
        return op.kind in (Kind.ATTRIBUTE, Kind.PARAMETER) and op.name not in ("T", "mT")

    def _may_be_parameter(self, op: Op) -> bool:
        program = self._program
        if op.method == "state_dict":
            return True
        for each in definitions(op):
            operation = program.operation(each)
            if operation and each.kind is not Kind.ITEM:
                if (
                    operation.name in ("Parameter", "requires_grad_")
                    or "requires_grad" in each.keywords
                ):
                    return True
                if any(map(self._may_be_parameter, operation.aliased)):
                    return True
                continue
            value = program.value(each)
            if Is.PARAMETER in value or (each.kind is Kind.ATTRIBUTE and Is.UNKNOWN in value):
                return True
            if each.kind in (Kind.ITEM, Kind.ELEMENT, Kind.UNPACK) and Is.CONTAINER not in value:
                if Is.PARAMETER in program.value(each.args[0]):
                    return True
        return False

    @cached_property
    def _aliased(self) -> list[Op] | None:
        """Every tensor of the project whose storage has another holder. None if that is unknown."""
        found: list[Op] = []
        for module in self._program.project.modules.values():
            for function in module.functions():
                for op in function.body.ops:
                    found += self._shared_by(op)
            if not module.is_readable:
                return None
        return found

    def _shared_by(self, op: Op) -> Iterator[Op]:
        program = self._program
        if op.kind is Kind.STORE_ATTRIBUTE and op.name == "data":
            if not self.is_update(*op.args) and not self._is_dense(op.args[1]):
                yield from op.args
        elif op.kind is Kind.STORE_ATTRIBUTE and op.name == "requires_grad":
            is_made = op.args[0].kind is Kind.CALL and op.args[1].literal is not False
            yield from [op.args[0]] * (is_made and not self._is_dense(op.args[0]))
        elif op.method == "state_dict":
            is_optimizer = is_only(program.local_value(op.receiver), frozenset({Is.RECORD}))
            yield from [op] * (not is_optimizer and self._is_kept(op))
        elif op.kind in (Kind.ELEMENT, Kind.UNPACK):
            if not program.local_value(op.args[0]).isdisjoint(TENSORS) and self._is_kept(op):
                yield op.args[0]
        elif operation := program.operation(op):
            is_leaf = (
                operation.name in ("Parameter", "requires_grad_") or "requires_grad" in op.keywords
            )
            subject = operation.subject
            if operation.name == "set_":
                yield from operation.inputs
            elif is_leaf and operation.aliases and subject:
                is_flag = operation.name == "requires_grad_" and subject.kind is not Kind.CALL
                yield from () if is_flag or self._is_dense(op) else (op, subject)
            elif not operation.name.endswith("_") and operation.aliased and self._is_kept(op):
                is_item = op.kind is Kind.ITEM and program.local_value(op.args[0]).isdisjoint(
                    TENSORS
                )
                yield from () if is_item else operation.aliased
        elif op.kind is Kind.CALL and self._keeps_arguments(op):
            yield from (each for each in op.inputs[1:] if self._holds_tensors(each))

    def _keeps_arguments(self, call: Op) -> bool:
        """Whether a library other than torch gets them, and its result lives on."""
        dotted = self._program.symbols.callee(call)
        is_known = dotted.startswith("torch.") or "." not in dotted or dotted in _CONSUMING
        is_passing = dotted in library.COLLECTING | library.JOINING
        return not is_known and not is_passing and self._is_kept(call)

    def _holds_tensors(self, op: Op) -> bool:
        atoms = (a.atom if isinstance(a, Inside) else a for a in self._program.local_value(op))
        return not TENSORS.isdisjoint(atoms)

    @memo
    def _is_kept(self, op: Op) -> bool:
        """Whether an alias may outlast the statement that makes it."""
        if op in op.function.body.variables:
            return True
        return any(self._is_kept_by(user, op) for user in op.users)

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
            return used is user.args[1] and not (
                user.name == "data" and key(used) == key(user.args[0])
            )
        if operation := program.operation(user):
            is_stored_back = user.kind is Kind.OPERATOR and operation.writes and used.name == "data"
            return used in operation.aliased and not is_stored_back and self._is_kept(user)
        if user.kind is Kind.COLLECT:
            return self._is_kept(user)
        return user.method != "load_state_dict" and program.symbols.callee(user) not in _CONSUMING


_SAME_LAYOUT = torch_ops.MOVES | torch_ops.words(
    "Parameter Variable requires_grad_ to type float detach contiguous data"
)
