"""Sizes and indices as polynomials, so that equal ones compare equal however they are spelled."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import CONSTRUCTORS, Call, is_spread
from torchmend_codemods.analysis.gradients import STORES
from torchmend_codemods.analysis.ir import ANY, Function, Kind, Op, identity, key, uses
from torchmend_codemods.analysis.loops.allocations import (
    CONVERSIONS,
    allocation,
    factory_sizes,
    shape_owner,
)
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.surgery import Surgery
from torchmend_codemods.analysis.memo import memo
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.project import Module
from torchmend_codemods.analysis.torch_ops import words
from torchmend_codemods.analysis.values import (
    TENSORS,
    Instance,
    classes_in,
    is_only,
    is_open,
    kinds,
)

_GROWING = ("append", "extend", "insert", "add", "add_")
_RESIZING = words(
    "append appendleft extend insert pop popleft popitem remove discard clear add_ sub_ mul_ "
    "update setdefault difference_update intersection_update"
)
_STEADY_CALLS = words("int min max abs")
_SAME_SHAPE = CONVERSIONS | words("contiguous detach data Variable Parameter requires_grad_")
_Term = tuple[frozenset[Hashable], int]  # Unknowns that are multiplied, and their coefficient.


@dataclass(frozen=True)
class Size:
    terms: frozenset[_Term]

    @staticmethod
    def of(terms: Iterable[_Term]) -> Size:
        total: Counter[frozenset[Hashable]] = Counter()
        for unknowns, coefficient in terms:
            total[unknowns] += coefficient
        return Size(frozenset(term for term in total.items() if term[1]))

    def __add__(self, other: Size) -> Size:
        return Size.of((*self.terms, *other.terms))

    def __sub__(self, other: Size) -> Size:
        return self + other * number(-1)

    def __mul__(self, other: Size) -> Size:
        if any(a & b for a, _ in self.terms for b, _ in other.terms):
            return unknown(("product", self, other))
        return Size.of((a | b, m * n) for a, m in self.terms for b, n in other.terms)

    def has(self, part: Size) -> bool:
        """Whether it depends on one of the unknowns of `part`."""
        return any(mine & theirs for mine, _ in self.terms for theirs, _ in part.terms)

    @property
    def constant(self) -> int | None:
        return None if any(each for each, _ in self.terms) else sum(n for _, n in self.terms)


def number(value: int) -> Size:
    return Size.of([(frozenset(), value)])


def unknown(name: Hashable) -> Size:
    return Size.of([(frozenset([name]), 1)])


class Frame(NamedTuple):
    """A run of a function other than the one with the loop."""

    function: Function
    call: Call | None
    outer: Frame | None
    this: Ref | None = None


class Ref(NamedTuple):
    op: Op
    frame: Frame | None = None


class Sizes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.surgery = Surgery(program)

    @memo
    def resolve(self, op: Op, frame: Frame | None = None) -> Ref:
        """Follow arguments, constants, and fields that only a constructor sets, to their source."""
        seen = set()
        while (op := identity(op)) not in seen:
            seen.add(op)
            found = self._source(op, frame)
            if found is None:
                break
            op, frame = found
        return Ref(op, frame)

    def _source(self, op: Op, frame: Frame | None) -> Ref | None:
        if op.kind is Kind.PARAMETER and frame and frame.function is op.function:
            if frame.this and op is op.function.this:
                return frame.this
            given = frame.call.argument(op) if frame.call else None
            return Ref(given, frame.outer) if given and not is_spread(given) else None
        if op.kind is Kind.FREE:
            bound = self._program.symbols.bindings(op)
            is_fixed = len(bound) == 1 and not bound[0].block.loop and not bound[0].function.outer
            return Ref(bound[0]) if is_fixed else None
        if op.kind is not Kind.ATTRIBUTE or op.name == ANY:
            return None
        owner = self.resolve(op.args[0], frame)
        builders = [call for call in self._program.callees(owner.op) if call.this is owner.op]
        cls = self._program.classes.class_of_self(owner.op)
        cls = cls or (builders[0].function.owner if len(builders) == 1 else None)
        if cls is None and owner.op.kind is Kind.PARAMETER:
            match list(kinds(passed(self._program, owner.op))):
                case [Instance(only)] if not self._program.classes.subclasses(only):
                    cls = only
        store = self._only_store(cls, op.name) if cls else None
        if store is None or (frame and frame.function is store.function and frame.this != owner):
            return None
        call = next((each for each in builders if each.function is store.function), None)
        return Ref(store.args[1], Frame(store.function, call, owner.frame, owner))

    @memo
    def _only_store(self, cls: Function, name: str) -> Op | None:
        classes = self._program.classes
        stores = classes.stores(cls, name)
        if len(stores) != 1 or stores[0].function.name != "__init__" or stores[0].block.loop:
            return None
        if self.surgery.may_swap(stores[0].args[1]):
            return None
        is_shared = all(classes.stores(below, name) == stores for below in classes.subclasses(cls))
        is_set = classes.is_replaced(name) or self.surgery.may_set_by_name(name)
        return stores[0] if is_shared and not is_set else None

    @memo
    def varies(self, op: Op) -> bool:
        """Whether an attribute or an outer variable may be set or resized while a function runs."""
        module, helpers = op.function.module, self._with_helpers(op.function)
        if op.kind is Kind.FREE and any(op.name in names for names in module.declared.values()):
            return True
        is_own = op.kind is not Kind.FREE and self._program.classes.class_of_self(op.args[0])
        if is_own and self._program.classes.is_replaced(op.name):
            return True
        if op.kind is Kind.ATTRIBUTE and (self._is_computed_anew(op) or self._is_set_by_owner(op)):
            return True
        helped = (each for helper in helpers for each in helper.body.named.get(op.name, ()))
        return any(
            (each.kind, op.kind) == (Kind.STORE_ATTRIBUTE, Kind.ATTRIBUTE)
            or (each.kind is op.kind and any(self._may_resize(each, user) for user in each.users))
            for each in chain(self._accesses(module, op.name), helped)
            if each.function.name != "__init__" or each.function is op.function
        )

    def _is_set_by_owner(self, field: Op) -> bool:
        """Whether another object has it, and a method of that sets it, whoever may call that."""
        program, owner = self._program, field.args[0]
        if field.name in torch_ops.METADATA or owner is field.function.this:
            return False
        classes = classes_in(program.known(owner))
        stores = (each for cls in classes for each in program.classes.stores(cls, field.name))
        return any(each.function.name not in CONSTRUCTORS for each in stores)

    def _may_resize(self, container: Op, user: Op) -> bool:
        if user.kind is Kind.STORE_ITEM and user.args[0] is container:
            return not is_only(self._program.local_value(container), TENSORS)
        is_added = user.kind is Kind.STORE_ATTRIBUTE and isinstance(user.node, ast.Call)
        return (
            (is_added and user.args[0] is container)
            or user.name in _RESIZING
            or isinstance(user.statement, ast.Delete)
        )

    def _is_computed_anew(self, attribute: Op) -> bool:
        """Whether it may be a property that does more than read what never changes."""
        program, name = self._program, attribute.name
        if name in torch_ops.METADATA or name in torch_ops.VIEW_ATTRIBUTES or name == ANY:
            return False
        owner = passed(program, attribute.args[0])
        classes = classes_in(owner)
        classes += program.classes.with_property(name) if is_open(owner) else []
        methods = program.classes.methods
        getters = [each for cls in classes for each in methods(cls, name) if each.decorators]
        lacking = (cls for cls in classes if not program.classes.defines(cls, name))
        getters += (each for cls in lacking for each in methods(cls, "__getattr__"))
        return any(map(self._may_differ, getters))

    def _may_differ(self, getter: Function) -> bool:
        program, cls = self._program, getter.owner
        for op in getter.body.ops:
            if op.kind is Kind.CALL and not program.operation(op):
                if program.symbols.callee(op) not in _STEADY_CALLS:
                    return True
            elif op.kind is Kind.ATTRIBUTE and cls and not program.symbols.dotted(op):
                is_set = any(
                    s.function.name != "__init__" for s in program.classes.stores(cls, op.name)
                )
                if (
                    is_set
                    or program.classes.methods(cls, op.name)
                    or self._program.classes.is_replaced(op.name)
                ):
                    return True
        return False

    @memo
    def _accesses(self, module: Module, name: str) -> list[Op]:
        """Those that may set an attribute of that name, or resize what has the name."""
        pattern = rf"{name}\.(?:{'|'.join(_RESIZING)})\(|\.{name}[^()\n]*=|del [\w.]*{name}\["
        found = re.finditer(pattern, module.text)
        return list(module.named(name, [match.start() for match in found]))

    def _name(self, op: Op, frame: Frame | None) -> Hashable:
        op, frame = found = self.resolve(op, frame)
        if op.kind is Kind.ATTRIBUTE and op.name != ANY and not self.varies(op):
            return self._name(op.args[0], frame), op.name
        return (op.function, op.name) if op.kind is Kind.FREE and not self.varies(op) else found

    def of(self, op: Op, frame: Frame | None = None) -> Size:
        op, frame = self.resolve(op, frame)
        if type(op.literal) is int:
            return number(op.literal)
        if op.kind is Kind.OPERATOR and op.name in ("add", "sub", "mul", "neg"):
            left, right = self.of(op.args[0], frame), self.of(op.args[-1], frame)
            if op.name == "neg":
                return number(0) - left
            if len(left.terms) * len(right.terms) < 16:
                return {"add": left + right, "sub": left - right, "mul": left * right}[op.name]
        is_length = self._program.symbols.callee(op) == "len" and op.args[1:]
        if (is_length or self.measured(op, frame)) and self.reshapes(op.function):
            return unknown(Ref(op, frame))  # It may differ each time that it is read.
        if is_length:
            return self.length(op.args[1], op.index, frame)
        if measured := self.measured(op, frame):
            return self.extent(*measured, frame)
        return unknown(self._name(op, frame))

    def measured(self, op: Op, frame: Frame | None) -> tuple[Op, int] | None:
        """The tensor and the axis of `x.size(0)`, however that is spelled."""
        owner, axis = None, None
        if op.method == "size" and len(op.inputs) == 2:
            owner, axis = op.receiver, self.of(op.inputs[1], frame).constant
        elif op.kind is Kind.ITEM:
            owner, axis = shape_owner(op.args[0]), self.of(op.args[1], frame).constant
        elif op.kind is Kind.UNPACK and op.name.isdigit():
            owner, axis = shape_owner(op.args[0]), int(op.name)
        return (owner, axis) if owner and axis is not None else None

    def length(self, op: Op, index: int, frame: Frame | None = None) -> Size:
        """The length of a tensor or container, when the operation with that index runs."""
        is_tensor = is_only(self._program.local_value(op), TENSORS)
        changes = [] if is_tensor else self.resizes(op)
        changes = [each for each in changes if each.index < index or each.block.loop]
        is_shared = not is_tensor and identity(op).kind in (Kind.ATTRIBUTE, Kind.FREE)
        if any(each.index > index for each in changes) or (is_shared and self.varies(identity(op))):
            return unknown((op, index))
        if not is_tensor and self._may_shrink_elsewhere(identity(op)):
            return unknown((op, index))
        return unknown((key(op), *changes)) if changes else self.extent(op, 0, frame)

    def _may_shrink_elsewhere(self, container: Op) -> bool:
        """Whether it gets another name, and the function or a helper takes from any container."""
        program = self._program
        is_held = any(program.symbols.loads(container)) or any(
            (user.kind in STORES and user.stored is used)
            or (user.kind is Kind.COLLECT and bool(user.users))
            or any(call.this is user for call in program.callees(user))
            for user, used in uses(container)
        )
        helpers = self._with_helpers(container.function) if is_held else ()
        ops = (op for each in helpers for op in self._resizing(each) if op.kind is not Kind.CALL)
        return any(op.name not in _GROWING for op in ops)

    def resizes(self, container: Op, entered: frozenset[Op] = frozenset()) -> list[Op]:
        """Where the function may add to a container, or take from it."""
        wanted, found = key(container), []
        for op in self._resizing(container.function):
            if op.kind is not Kind.CALL:
                found += [op] * (key(op.args[0]) == wanted)
                continue
            given = [each for each in op.inputs[1:] if key(each) == wanted]
            callees = self._program.callees(op) if given else []
            inner = {each for call in callees for each in call.parameters(given[0])} - entered
            found += [op] * any(self.resizes(each, entered | inner) for each in inner)
        return found

    @memo
    def _resizing(self, function: Function) -> list[Op]:
        return [
            op
            for op in function.body.ops
            if op.kind is Kind.CALL
            or (op.kind in (Kind.ATTRIBUTE, Kind.OPERATOR) and op.name in _RESIZING)
            or (op.kind is Kind.STORE_ITEM and op.args[2:] and op.args[2].name == "slice")
            or (op.args and isinstance(op.statement, ast.Delete))
        ]

    @memo
    def reshapes(self, function: Function) -> bool:
        """Whether the function, or a helper, changes a shape in place."""
        names = torch_ops.RESHAPES
        return any(map(self._program.project.mentioning, names)) and any(
            not names.isdisjoint(each.body.named) for each in self._with_helpers(function)
        )

    @memo
    def _with_helpers(self, function: Function) -> list[Function]:
        """The function, and all that it calls."""
        found = [function]
        for each in found:
            calls = (call for op in each.body.ops for call in self._callees(op, each is function))
            found += {call.function for call in calls}.difference(found)
        return found

    def helpers(self, ops: Iterable[Op]) -> list[Function]:
        """All that the operations call, however far down."""
        called = {call.function for op in ops for call in self._callees(op, True)}
        return [each for function in called for each in self._with_helpers(function)]

    def _callees(self, op: Op, asks_callers: bool) -> list[Call]:
        found = self._program.callees(op)
        return found or (self._program.known_callees(op) if asks_callers and op.method else [])

    @memo
    def extent(self, tensor: Op, axis: int, frame: Frame | None = None) -> Size:
        """`tensor.size(axis)`."""
        tensor, frame = self.resolve(tensor, frame)
        made, operation = allocation(self._program, tensor), self._program.operation(tensor)
        listed = factory_sizes(self._program, tensor)
        if listed and -len(listed) <= axis < len(listed):
            return self.of(listed[axis], frame)
        if made and made.shaped_like:
            return self.extent(made.shaped_like, axis, frame)
        if operation and operation.name in _SAME_SHAPE and operation.subject:
            return self.extent(operation.subject, axis, frame)
        return unknown((self._name(tensor, frame), axis))

    def span(self, piece: ast.Slice, whole: Op, axis: int, frame: Frame | None = None) -> Size:
        """The size of a slice of `whole`, along an axis."""
        at = whole.function.body.at
        bounds = [self.of(at[b], frame) if b else None for b in (piece.lower, piece.upper)]
        return unknown((self.extent(whole, axis, frame), *bounds, piece.step))
