"""A function as blocks of operations, in evaluation order, with use-def chains.

Variables are gone: an operation's inputs are the operations that computed them, and a PHI stands
where several definitions meet. A set of a function's operations is an `int`, one bit for each.
"""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchmend_codemods.analysis.project import Module

ANY = "*"  # Stands for a name or a key that the source does not spell.
_PLAIN_DECORATORS = (
    *("no_grad", "enable_grad", "staticmethod", "classmethod", "property"),
    *("abstractmethod", "override"),
)


class Kind(IntEnum):
    """Each comment gives the operation's `args`, and its `name` in quotes."""

    PARAMETER = auto()  # "x"; "*" for *args and **kwargs
    CONSTANT = auto()  # A string's text is its name.
    FREE = auto()  # "x", a variable of an outer scope
    IMPORT = auto()  # "package.module.name", with leading dots if relative
    DEFINE = auto()  # A function with the variables that it captures, or a class with its bases.
    ATTRIBUTE = auto()  # object, "x"; with the name ANY, object and the computed name
    ITEM = auto()  # container, index; a constant index is the name
    ELEMENT = auto()  # iterable: any one of its items; named "*" where all are spread
    UNPACK = auto()  # iterable, "0": the item at a position
    CALL = auto()  # callee, arguments; also `keywords`
    OPERATOR = auto()  # operands, and the name of the tensor method, as "add" or "add_"
    COLLECT = auto()  # items, "tuple", "list" or "dict"; `keywords` has those with a string key
    PHI = auto()  # alternatives
    NARROW = auto()  # value, and the classes of an isinstance test; or only a pattern as node
    STORE_ATTRIBUTE = auto()  # object, value, "x"
    STORE_ITEM = auto()  # container, value, index if any. Stands for the container from then on.
    STORE_FREE = auto()  # value, "x"
    ENTER = auto()  # context manager
    EXIT = auto()  # context manager
    RETURN = auto()  # value
    YIELD = auto()  # value
    ASSERT = auto()  # test
    OPAQUE = auto()  # Anything else, with the operations that it reads.


class Op:
    __slots__ = (
        *("args", "block", "contexts", "function", "index", "keywords", "kind", "name", "node"),
        *("statement", "users"),
    )
    kind: Kind
    name: str
    args: tuple[Op, ...]
    keywords: dict[str, Op]
    users: list[Op]
    node: Any
    statement: Any
    function: Function
    block: Block
    index: int
    # The `with` items around it, outermost first. None marks the body of a generator expression.
    contexts: tuple[Op | None, ...]

    def __repr__(self) -> str:
        return f"<{self.kind.name} {self.name} at {self.function.module.name}:{self.line}>"

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @property
    def bit(self) -> int:
        return 1 << self.index

    @property
    def inputs(self) -> tuple[Op, ...]:
        return (*self.args, *self.keywords.values()) if self.keywords else self.args

    @property
    def method(self) -> str:
        """For a call `x.f()`, the name f."""
        is_method = self.kind is Kind.CALL and self.args[0].kind is Kind.ATTRIBUTE
        return self.args[0].name if is_method else ""

    @property
    def receiver(self) -> Op:
        """For a call `x.f()`, the x."""
        return self.args[0].args[0]

    @property
    def stored(self) -> Op:
        """For a store of any kind, the value."""
        return self.args[0 if self.kind is Kind.STORE_FREE else 1]

    @property
    def literal(self) -> object:
        """The constant's value, or `...` for anything else."""
        return self.node.value if self.kind is Kind.CONSTANT else ...

    def argument(self, position: int, keyword: str) -> Op | None:
        """An argument of a call, however it is passed."""
        is_positional = 0 <= position < len(self.args) - 1
        return self.args[position + 1] if is_positional else self.keywords.get(keyword)

    def calls(self) -> Iterator[Op]:
        """The operations that call this one's value."""
        return (user for user in self.users if user.kind is Kind.CALL and user.args[0] is self)


class Block:
    """The operations from `start` up to `end`. `loop` is the head of the outermost loop around."""

    __slots__ = ("end", "loop", "loop_end", "predecessors", "start", "successors")

    def __init__(self, start: int, loop: Block | None) -> None:
        self.start = self.end = self.loop_end = start
        self.loop = loop
        self.predecessors: list[Block] = []
        self.successors: list[Block] = []


class Body:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.parameters: dict[str, Op] = {}
        self.bindings: dict[str, list[Op]] = {}  # All that each variable is ever bound to.
        self.defined: dict[Op, Function] = {}
        self.exits: list[Op] = []  # Returns and yields.
        self.last = 0  # The index of a final operation, which every return leads to.
        self.at: dict[ast.AST, Op] = {}  # The value of each expression; a target's store.
        self.annotations: dict[Op, ast.expr] = {}  # Of the values that assignments declare.
        self.outer: dict[ast.stmt, ast.stmt] = {}  # The statement around each nested one.

    @cached_property
    def named(self) -> dict[str, list[Op]]:
        found: dict[str, list[Op]] = {}
        for op in self.ops:
            name = op.name.rpartition(".")[2] if op.kind is Kind.IMPORT else op.name
            found.setdefault(name, []).append(op)
        return found

    def defined_at(self, line: int) -> list[Function]:
        """The inner functions that span a line. Only lambdas can share one."""
        inner, ends = self._by_last_line
        at = end = bisect_left(ends, line)
        while end < len(inner) and inner[end].node.lineno <= line:
            end += 1
        return inner[at:end]

    @cached_property
    def _by_last_line(self) -> tuple[list[Function], list[int]]:
        inner = sorted(self.defined.values(), key=lambda function: function.node.end_lineno)
        return inner, [function.node.end_lineno for function in inner]

    @cached_property
    def variables(self) -> dict[Op, list[str]]:
        """The variables that each operation is bound to."""
        found: dict[Op, list[str]] = {}
        for name, ops in self.bindings.items():
            for op in ops:
                found.setdefault(op, []).append(name)
        return found


class Function:
    """A function or lambda, the body of a class, or the top level of a module."""

    def __init__(self, module: Module, node: Any, definition: Op | None) -> None:
        self.module, self.node, self.definition = module, node, definition
        self.outer = definition.function if definition else None
        self.name: str = getattr(node, "name", "")
        self.is_class = isinstance(node, ast.ClassDef)
        self.decorators: list[Op] = []
        self.defaults: dict[str, Op] = {}

    def __repr__(self) -> str:
        return f"<{self.module.name}:{self.name}>"

    @cached_property
    def body(self) -> Body:
        from torchmend_codemods.analysis.lower import lower

        return lower(self)

    @property
    def owner(self) -> Function | None:
        """The class of a method."""
        return self.outer if self.outer and self.outer.is_class and not self.is_class else None

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets in the file's text of its first line, and of the line after its last."""
        source, node = self.module.source, self.node
        if self.outer is None:
            return 0, len(source.text)
        return source.line_start(node.lineno), source.line_start(node.end_lineno + 1)

    def has_decorator(self, *names: str) -> bool:
        return any(op.name.rpartition(".")[2] in names for op in self.decorators)

    @property
    def is_wrapped(self) -> bool:
        """Whether a decorator may change or keep its arguments or its result."""
        named = (op.args[0] if op.kind is Kind.CALL else op for op in self.decorators)
        return any(op.name.rpartition(".")[2] not in _PLAIN_DECORATORS for op in named)

    @cached_property
    def this(self) -> Op | None:
        """The parameter `self`, or `cls`."""
        if not self.owner or self.has_decorator("staticmethod"):
            return None
        return next(iter(self.body.parameters.values()), None)

    @cached_property
    def positions(self) -> dict[str, int]:
        """Of the parameters that can be passed by position."""
        given = self.node.args
        return {each.arg: at for at, each in enumerate((*given.posonlyargs, *given.args))}

    @property
    def results(self) -> list[Op]:
        """The values that it returns or yields."""
        return [leaving.args[0] for leaving in self.body.exits]

    @property
    def is_generator(self) -> bool:
        return any(op.kind is Kind.YIELD for op in self.body.exits)


def outward(function: Function, statement: ast.stmt) -> Iterator[ast.stmt]:
    current: ast.stmt | None = statement
    while current:
        yield current
        current = function.body.outer.get(current)


def definitions(op: Op) -> list[Op]:
    """What a variable may have been assigned, looking through merges and refinements."""
    if op.kind not in _TRANSPARENT:
        return [op]
    found, seen, stack = [], {op}, [op]
    while stack:
        current = stack.pop()
        if current.kind not in _TRANSPARENT:
            found.append(current)
            continue
        for earlier in current.args if current.kind is Kind.PHI else current.args[:1]:
            if earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
    return found


_TRANSPARENT = frozenset((Kind.PHI, Kind.NARROW, Kind.STORE_ITEM))


def identity(op: Op) -> Op:
    """The one definition of a value, or the merge of several."""
    while op.kind is Kind.NARROW or op.kind is Kind.STORE_ITEM:
        op = op.args[0]
    if op.kind is Kind.PHI and len(found := definitions(op)) == 1:
        return found[0]
    return op


Key = tuple[object, ...]


def key(op: Op) -> Key:
    """Equal for expressions that spell the same object, as `self.w.data` and `self.w` do."""
    op = identity(op)
    if op.kind is Kind.FREE:
        return (op.name,)
    if op.kind is Kind.ATTRIBUTE and op.name != ANY:
        return key(op.args[0]) + (op.name,) * (op.name != "data")
    if op.kind is Kind.ITEM and op.name != ANY:
        return (*key(op.args[0]), (op.name,))
    if op.kind is Kind.ITEM:
        index = identity(op.args[1])
        # In `for i, x in enumerate(xs)`, the element follows the count, and is `xs[i]`.
        element = index.function.body.ops[index.index + 1]
        if index.name == "count" and element.kind is Kind.ELEMENT:
            if key(element.args[0]) == key(op.args[0]):
                return (element,)
        return (*key(op.args[0]), key(index))
    return (op,)


def is_sliced(op: Op) -> bool:
    """Whether this is `x[a:b]` or `x[i, j]`, which no dict is indexed by."""
    index = op.args[1] if op.kind is Kind.ITEM else op
    return op.kind is Kind.ITEM and (index.kind is Kind.COLLECT or index.name == "slice")


def uses(op: Op) -> Iterator[tuple[Op, Op]]:
    """Each operation that reads the value, with the input that it reads it as."""
    seen, stack = {op}, [op]
    while stack:
        current = stack.pop()
        for user in current.users:
            if user.kind is Kind.PHI or (user.kind in _TRANSPARENT and user.args[0] is current):
                if user not in seen:
                    seen.add(user)
                    stack.append(user)
                if user.kind is not Kind.STORE_ITEM:
                    continue
            yield user, current


def takers(op: Op) -> Iterator[Op]:
    """Its users, where a method call counts as one use."""
    for use in op.users:
        yield from use.calls() if use.kind is Kind.ATTRIBUTE and any(use.calls()) else (use,)


def is_literal(op: Op) -> bool:
    """Whether it is a list, tuple or dict to which its function adds nothing."""
    changes = (Kind.STORE_ITEM, Kind.ATTRIBUTE)
    return op.kind is Kind.COLLECT and not any(use.kind in changes for use, _ in uses(op))


def bits(ops: Iterable[Op]) -> int:
    mask = 0
    for op in ops:
        mask |= 1 << op.index
    return mask


def after(op: Op, stops: int = 0) -> int:
    """The operations that can run after `op`. A path ends with the first of `stops` on it."""
    mask, seen, stack = 0, set(), [(op.block, op.index + 1)]
    while stack:
        block, start = stack.pop()
        span = (1 << block.end) - (1 << start)
        if hit := span & stops:
            mask |= span & ((hit & -hit) * 2 - 1)
            continue
        mask |= span
        for successor in block.successors:
            if successor not in seen:
                seen.add(successor)
                stack.append((successor, successor.start))
    return mask


def before(ops: Iterable[Op], stops: int = 0) -> int:
    """The operations that can run before one of `ops`, with none of `stops` from there on."""
    mask, seen, stack = 0, set(), [(op.block, op.index) for op in ops]
    while stack:
        block, end = stack.pop()
        span = (1 << end) - (1 << block.start)
        if hit := span & stops:
            mask |= span >> hit.bit_length() << hit.bit_length()
            continue
        mask |= span
        for predecessor in block.predecessors:
            if predecessor not in seen:
                seen.add(predecessor)
                stack.append((predecessor, predecessor.end))
    return mask


def dominates(first: Op, second: Op) -> bool:
    """Whether every path to `second` runs `first`."""
    return first.index < second.index and not before([second], first.bit) & 1


def horizon(op: Op) -> int:
    """An index that no operation which can run before `op` reaches."""
    return op.block.loop.loop_end if op.block.loop else op.index


def members(function: Function, mask: int) -> Iterator[Op]:
    ops = function.body.ops
    while mask:
        lowest = mask & -mask
        yield ops[lowest.bit_length() - 1]
        mask ^= lowest
