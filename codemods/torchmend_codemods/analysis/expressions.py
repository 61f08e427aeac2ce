"""Lowers expressions and assignment targets to operations.

What only moves values is spelled out here, so that nothing later has to know it: `getattr` and
`setattr`, `register_buffer`, `append`, the calls of `map`, and the unpacking of `zip` and
`enumerate`.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, ClassVar

from torchmend_codemods.analysis.builder import Builder
from torchmend_codemods.analysis.ir import ANY, Block, Function, Kind, Op, definitions, identity
from torchmend_codemods.errors import SourceError
from torchmend_codemods.source import MAX_NESTING, TOO_DEEP

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.MatMult: "matmul",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
    ast.USub: "neg",
    ast.UAdd: "positive",
    ast.Invert: "bitwise_not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_REGISTERING = ("register_buffer", "register_parameter", "add_module", "register_module")
_REGISTERED = ("name", "param", "parameter", "tensor", "module")
_ARITIES_FOR_LOCALS = {"locals": 0, "vars": 0, "eval": 1, "exec": 1}
_QUEUEING = ("put", "put_nowait")
_SEQUENCES = (ast.Tuple, ast.List)


class Expressions(Builder):
    FILLING = frozenset(("append", "appendleft", "extend", "insert", "update", "clear", *_QUEUEING))
    _lowerings: ClassVar[dict[type, Any]] = {}

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._depth = 0
        self._at = self.body.at
        self._rebound_elsewhere = function.module.declared[
            "nonlocal" if function.outer else "global"
        ]

    def value(self, node: ast.expr) -> Op:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise SourceError(TOO_DEEP)
        op: Op = self._lowerings[type(node)](self, node)
        self._at[node] = op
        self._depth -= 1
        return op

    def _Name(self, node: ast.Name) -> Op:
        known = self.variables.get(node.id)
        if known is None:
            return self.emit(Kind.FREE, node, node.id)
        if node.id in self._rebound_elsewhere and node.id not in self.declared_free:
            return self.emit(Kind.PHI, node, "", (known, self.emit(Kind.FREE, node, node.id)))
        return known

    def _Constant(self, node: ast.Constant) -> Op:
        return self.emit(Kind.CONSTANT, node, node.value if type(node.value) is str else "")

    def _Attribute(self, node: ast.Attribute) -> Op:
        return self.emit(Kind.ATTRIBUTE, node, node.attr, (self.value(node.value),))

    def _Subscript(self, node: ast.Subscript) -> Op:
        container, index = self.value(node.value), self.value(node.slice)
        return self.emit(Kind.ITEM, node, _key(index), (container, index))

    def _Starred(self, node: ast.Starred) -> Op:
        return self.emit(Kind.ELEMENT, node, "*", (self.value(node.value),))

    def _Call(self, node: ast.Call) -> Op:
        callee = self.value(node.func)
        given = [self.value(argument) for argument in node.args]
        name = callee.name
        is_lookup = name == "__getattr__" and callee.kind is Kind.ATTRIBUTE and len(given) == 1
        if is_lookup and callee.args[0].kind is not Kind.CALL:
            return self.emit(Kind.ATTRIBUTE, node, ANY, (callee.args[0], given[0]))
        if callee.kind is Kind.FREE and name == "getattr" and len(given) > 1:
            spelled = given[1].name if given[1].kind is Kind.CONSTANT else ""
            found = self.emit(
                Kind.ATTRIBUTE, node, spelled or ANY, (*given[: 1 if spelled else 2],)
            )
            return self.emit(Kind.PHI, node, "", (found, given[2])) if given[2:] else found
        if name == "_make" and callee.kind is Kind.ATTRIBUTE and len(given) == 1:  # A namedtuple.
            items = self.emit(Kind.ELEMENT, node, "*", (given[0],))
            return self.emit(Kind.CALL, node, "", (callee.args[0], items))
        is_mocked = name == "object" and _last_name(node.func) == "patch"
        if len(given) == 3 and (is_mocked or (callee.kind is Kind.FREE and name == "setattr")):
            return self.emit(Kind.STORE_ATTRIBUTE, node, _key(given[1]), (given[0], given[2]))
        if callee.kind is Kind.FREE and name == "map" and given[1:]:
            given = [self._mapped(node, *given)]
        keywords = {each.arg or "**": self.value(each.value) for each in node.keywords}
        is_method = callee.kind is Kind.ATTRIBUTE and isinstance(node.func, ast.Attribute)
        if is_method and name in _REGISTERING:
            named = [keywords[each] for each in _REGISTERED if each in keywords]
            if len(pair := [*given, *named]) > 1:
                stored = callee.args[0], pair[1]
                return self.emit(Kind.STORE_ATTRIBUTE, node, _key(pair[0]), stored)
        if callee.kind is Kind.FREE and _ARITIES_FOR_LOCALS.get(name) == len(given):
            return self._with_locals(node, callee, given)
        call = self.emit(Kind.CALL, node, "", (callee, *given))
        if keywords:
            self.add_keywords(call, keywords)
        if isinstance(node.func, ast.Attribute) and name in self.FILLING:
            self._fill(call, node.func.value)
        if is_method and name == "step" and given and "scaler" in _last_name(node.func).lower():
            # A gradient scaler steps the optimizer that it is given.
            self.emit(Kind.CALL, node, "", (self.emit(Kind.ATTRIBUTE, node, name, (given[0],)),))
        return call

    def _with_locals(self, node: ast.Call, callee: Op, given: list[Op]) -> Op:
        """A call that gets at every variable: it may give any of them, or a dict of all."""
        variables = self.emit(Kind.COLLECT, node, "dict")
        self.add_keywords(variables, dict(self.variables))
        call = self.emit(Kind.CALL, node, "", (callee, *given))
        self.add_keywords(call, {"locals": variables})
        return call if given else self.emit(Kind.PHI, node, "", (call, variables))

    def _mapped(self, node: ast.Call, function: Op, *iterables: Op) -> Op:
        """What `map` gives, as a generator that calls the function."""
        contexts, growing = self.contexts, self.emit(Kind.COLLECT, node, "list")
        self.contexts, head = (None,), self.open_loop()
        growing = self.emit(Kind.PHI, node, "", (growing,))
        items = [
            self.emit(Kind.ELEMENT, node, "*" * _is_starred(each.node), (each,))
            for each in iterables
        ]
        result = self.emit(Kind.CALL, node, "", (function, *items))
        return self._collected(node, growing, result, [head], contexts)

    def _fill(self, call: Op, container: ast.expr) -> None:
        if isinstance(container, ast.IfExp):
            self._fill(call, container.body)
            self._fill(call, container.orelse)
        elif call.method == "clear":
            self.empty(container)
        elif call.method == "update" and (owner := _owner_of_namespace(call.receiver)):
            for each in call.args[1:]:
                value = self.emit(Kind.ELEMENT, call.node, "*", (each,))
                self.emit(Kind.STORE_ATTRIBUTE, call.node, ANY, (owner, value))
            for name, value in call.keywords.items():
                self.emit(Kind.STORE_ATTRIBUTE, call.node, name.replace("**", ANY), (owner, value))
        elif item := self._added(call):
            filled = self.store_item(call.node, container, (self._at[container], item), ANY)
            whole = holder(container)
            known = self.variables.get(whole.id) if isinstance(whole, ast.Name) else self._at[whole]
            if whole is not container and known:
                self.store_item(call.node, whole, (known, filled), ANY)

    def _added(self, call: Op) -> Op | None:
        """What a method puts into its container."""
        node, given = call.node, call.args[1:]
        if call.method == "extend" and given:
            return self.emit(Kind.ELEMENT, node, "*", given[-1:])
        if call.method in _QUEUEING:  # A tensor's `put` takes an index and a source.
            is_queued = given and all(each.kind is Kind.CONSTANT for each in given[1:])
            return given[0] if is_queued else None
        if call.method != "update":
            return given[-1] if given else None
        if not _updates_dict(call):
            return None
        items = [self.emit(Kind.ELEMENT, node, "*", (each,)) for each in given]
        return self.emit(Kind.PHI, node, "", (*items, *call.keywords.values()))

    def empty(self, container: ast.expr) -> None:
        if isinstance(container, ast.Name) and container.id in self.variables:
            self.variables[container.id] = self.emit(Kind.COLLECT, container, "list")

    def store_item(self, node: ast.AST, container: ast.expr, args: tuple[Op, ...], key: str) -> Op:
        op = self.emit(Kind.STORE_ITEM, node, key, args)
        if isinstance(container, ast.Name) and self.variables.get(container.id) is args[0]:
            self.variables[container.id] = op
            self.body.bindings.setdefault(container.id, []).append(op)
        return op

    def operator(
        self, node: ast.AST, symbol: ast.AST, operands: tuple[Op, ...], in_place: bool = False
    ) -> Op:
        name = OPERATORS.get(type(symbol))
        if name is None:
            return self.emit(Kind.OPAQUE, node, "test", operands)
        return self.emit(
            Kind.OPERATOR, node, name + "_" * (in_place and name != "matmul"), operands
        )

    def _BinOp(self, node: ast.BinOp) -> Op:
        return self.operator(node, node.op, (self.value(node.left), self.value(node.right)))

    def _UnaryOp(self, node: ast.UnaryOp) -> Op:
        return self.operator(node, node.op, (self.value(node.operand),))

    def _Compare(self, node: ast.Compare) -> Op:
        return self.operator(node, node.ops[0], self._values([node.left, *node.comparators]))

    def _BoolOp(self, node: ast.BoolOp) -> Op:
        first, *others = node.values
        values, ends = [self.value(first)], []
        for operand in others:
            # Skipping an operand matters only where it runs or binds something.
            if isinstance(operand, (ast.Call, ast.NamedExpr, ast.Await)):
                ends.append(self.leave())
                self.branch(ends[-1])
            values.append(self.value(operand))
        if ends:
            self.merge([*ends, self.leave()])
        return self.emit(Kind.PHI, node, "", tuple(values))

    def _IfExp(self, node: ast.IfExp) -> Op:
        self.value(node.test)
        start, ends, values = self.leave(), [], []
        for holds, branch in ((True, node.body), (False, node.orelse)):
            self.branch(start)
            self.narrow(node.test, holds)
            values.append(self.value(branch))
            ends.append(self.leave())
        self.merge(ends)
        return self.emit(Kind.PHI, node, "", tuple(values))

    def _NamedExpr(self, node: ast.NamedExpr) -> Op:
        self.bind(node.target.id, value := self.value(node.value))
        return value

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Op:
        items = self._values(node.elts)
        is_fixed = isinstance(node, ast.Tuple) and not any(map(_is_starred, node.elts))
        return self.emit(Kind.COLLECT, node, "tuple" if is_fixed else "list", items)

    def _Dict(self, node: ast.Dict) -> Op:
        keyed, others = {}, []
        for key, value in zip(node.keys, node.values, strict=True):
            name = self._dict_key(key) if key else ANY
            item = self.value(value)
            if name != ANY:
                keyed[name] = item
            else:
                others.append(item if key else self.emit(Kind.ITEM, value, ANY, (item, item)))
        op = self.emit(Kind.COLLECT, node, "dict", tuple(others))
        self.add_keywords(op, keyed)
        return op

    def _dict_key(self, node: ast.expr) -> str:
        key = self.value(node)
        if key.kind is not Kind.CONSTANT:
            self.emit(Kind.OPAQUE, node, "key", (key,))  # The dict holds on to it.
        return _key(key)

    def _ListComp(self, node: ast.ListComp | ast.DictComp | ast.GeneratorExp) -> Op:
        contexts, heads = self.contexts, []
        names = [
            n.id for g in node.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)
        ]
        hidden = {name: self.variables[name] for name in names if name in self.variables}
        growing = self.emit(
            Kind.COLLECT, node, "dict" if isinstance(node, ast.DictComp) else "list"
        )
        for generator in node.generators:
            iterable = self.value(generator.iter)
            if isinstance(node, ast.GeneratorExp):
                self.contexts = (None,)
            heads.append(self.open_loop())
            if len(heads) == 1:
                growing = self.emit(Kind.PHI, node, "", (growing,))
            self.iterate(generator.target, iterable)
            for test in generator.ifs:
                self.value(test)
                self.narrow(test, True)
        if isinstance(node, ast.DictComp):
            self._dict_key(node.key)
        item = self.value(node.value if isinstance(node, ast.DictComp) else node.elt)
        filled = self._collected(node, growing, item, heads, contexts)
        for name in names:
            self.variables.pop(name, None)
        self.variables.update(hidden)
        return filled

    def _collected(
        self,
        node: ast.expr,
        growing: Op,
        item: Op,
        heads: list[Block],
        outside: tuple[Op | None, ...],
    ) -> Op:
        """Add the item, and leave the comprehension's loops for the contexts outside."""
        filled = self.emit(Kind.STORE_ITEM, node, ANY, (growing, item))
        self.add_inputs(growing, [filled])
        end = self.leave()
        for head in reversed(heads):
            self.close_loop(head, [end])
        self.branch(end)
        self.contexts = outside
        return filled

    def _Yield(self, node: ast.Yield | ast.YieldFrom) -> Op:
        given = (self.value(node.value or ast.copy_location(ast.Constant(None), node)),)
        if isinstance(node, ast.YieldFrom):
            given = (self.emit(Kind.ELEMENT, node, "*", given),)
        self.body.exits.append(op := self.emit(Kind.YIELD, node, "", given))
        return op

    def _Await(self, node: ast.Await) -> Op:
        return self.emit(Kind.PHI, node, "await", (self.value(node.value),))

    def _other(self, node: ast.expr) -> Op:
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        name = "slice" if isinstance(node, ast.Slice) else "text"
        return self.emit(Kind.OPAQUE, node, name, self._values(parts))

    def _values(self, nodes: Sequence[ast.expr]) -> tuple[Op, ...]:
        return tuple([self.value(node) for node in nodes])

    def define(self, node: Any) -> Op:
        """A function, lambda or class. What stands outside its body is evaluated now."""
        decorators = [self.value(each) for each in getattr(node, "decorator_list", ())]
        defaults: dict[str, Op] = {}
        inputs: tuple[Op, ...] = ()
        if isinstance(node, ast.ClassDef):
            inputs = self._values(node.bases)
        else:
            given = node.args
            if given.defaults or given.kwonlyargs:
                named = [*given.posonlyargs, *given.args][::-1]
                pairs = [*zip(named, given.defaults[::-1], strict=False)]
                pairs += zip(given.kwonlyargs, given.kw_defaults, strict=True)
                defaults = {each.arg: self.value(default) for each, default in pairs if default}
            if self.function.outer and not self.function.is_class:
                inputs = self._captured(node)
        op = self.emit(Kind.DEFINE, node, getattr(node, "name", ""), inputs)
        function = self.body.defined[op] = Function(self.function.module, node, op)
        function.decorators, function.defaults = decorators, defaults
        return op

    def _captured(self, node: ast.AST) -> tuple[Op, ...]:
        inside = list(ast.walk(node))
        names = {each.id for each in inside if isinstance(each, ast.Name)}
        names -= {each.arg for each in inside if isinstance(each, ast.arg)}
        return tuple(self.variables[name] for name in sorted(names & self.variables.keys()))

    def assign(self, target: ast.expr, value: Op) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value)
        elif isinstance(target, ast.Attribute):
            stored = self.value(target.value), value
            self._at[target] = self.emit(Kind.STORE_ATTRIBUTE, target, target.attr, stored)
        elif isinstance(target, ast.Subscript):
            container, index = self.value(target.value), self.value(target.slice)
            parts = container, value, index
            self._at[target] = self.store_item(target, target.value, parts, _key(index))
        elif isinstance(target, ast.Starred):
            self.assign(target.value, self.emit(Kind.COLLECT, target, "list", (value,)))
        elif isinstance(target, _SEQUENCES):
            self._unpack(target.elts, value)

    def _unpack(self, targets: list[ast.expr], value: Op) -> None:
        is_fixed = not any(map(_is_starred, targets))
        is_literal = value.kind is Kind.COLLECT and value.name == "tuple"
        for position, target in enumerate(targets):
            if is_fixed and is_literal and len(value.args) == len(targets):
                self.assign(target, value.args[position])
            else:
                key = str(position) if is_fixed else ANY
                self.assign(target, self.emit(Kind.UNPACK, target, key, (value,)))

    def iterate(self, target: ast.expr, iterable: Op, node: ast.AST | None = None) -> None:
        """Bind the target of a loop. The items of one `zip` share its node."""
        source = identity(iterable)
        callee = source.args[0] if source.kind is Kind.CALL else None
        name = callee.name if callee and callee.kind is Kind.FREE else ""
        targets = target.elts if isinstance(target, _SEQUENCES) else []
        given = source.args[1:]
        is_plain = not any(map(_is_starred, [*targets, *(each.node for each in given)]))
        if name == "zip" and is_plain and len(targets) == len(given):
            for each, part in zip(targets, given, strict=True):
                self.iterate(each, part, source.node)
        elif name == "enumerate" and is_plain and len(targets) == 2 and given:
            self.assign(targets[0], self.emit(Kind.OPAQUE, targets[0], "count"))
            self.iterate(targets[1], given[0], node)
        else:
            self.assign(target, self.emit(Kind.ELEMENT, node or target, "", (iterable,)))

    def narrow(self, test: ast.expr, holds: bool) -> None:
        """Note what `isinstance` and `is_tensor` say where the test holds, or fails."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            self.narrow(test.operand, not holds)
        elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
            for part in test.values:
                self.narrow(part, holds)
        elif holds and isinstance(test, ast.Call) and test.args:
            call, tested = self._at[test], test.args[0]
            if call.kind is Kind.CALL and call.args[0].name.endswith(("isinstance", "is_tensor")):
                if isinstance(tested, ast.Name) and tested.id in self.variables:
                    classes = call.args[2] if len(call.args) > 2 else call.args[0]
                    refined = self.variables[tested.id], classes
                    self.variables[tested.id] = self.emit(Kind.NARROW, test, "", refined)


_SAME_AS = {
    "List": "_Tuple",
    "Set": "_Tuple",
    "YieldFrom": "_Yield",
    "Lambda": "define",
    **dict.fromkeys(("SetComp", "DictComp", "GeneratorExp"), "_ListComp"),
}
for _kind in ast.expr.__subclasses__():
    _name = _SAME_AS.get(_kind.__name__, f"_{_kind.__name__}")
    Expressions._lowerings[_kind] = getattr(Expressions, _name, Expressions._other)


def holder(container: ast.expr) -> ast.expr:
    """The d of `d[k]` or `d.setdefault(k, [])`."""
    while True:
        if isinstance(container, ast.Subscript):
            container = container.value
        elif getattr(method := getattr(container, "func", None), "attr", "") == "setdefault":
            container = getattr(method, "value", container)
        else:
            return container


def _owner_of_namespace(op: Op) -> Op | None:
    """The x of `vars(x)` or `x.__dict__`."""
    if op.kind is Kind.CALL and op.args[0].name == "vars":
        return op.argument(0, "")
    return op.args[0] if op.kind is Kind.ATTRIBUTE and op.name == "__dict__" else None


def _updates_dict(call: Op) -> bool:
    """Whether an `update` is a dictionary's. Meters, bars and averages have one too."""
    parts = [each for op in (call.receiver, *call.args[1:]) for each in definitions(op)]
    spelled = ((op.args[0] if op.kind is Kind.CALL else op).name for op in parts)
    is_named = any(
        name.lower().endswith(("dict", "losses")) for name in (*spelled, _last_name(call.node.func))
    )
    return is_named and not call.args[2:] and bool(call.inputs[1:])


def _last_name(method: ast.expr) -> str:
    """The b of `a.b.method`."""
    receiver = getattr(method, "value", None)
    return getattr(receiver, "attr", "") or getattr(receiver, "id", "")


def _key(index: Op) -> str:
    constant = index.literal
    return str(constant) if type(constant) in (str, int) else ANY


def _is_starred(node: ast.AST) -> bool:
    return isinstance(node, ast.Starred)
