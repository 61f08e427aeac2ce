"""The shape, dtype, device and strides of expressions, as far as the source proves them."""

from __future__ import annotations

import ast
from bisect import bisect_right

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.aliases.uses import Effect, Uses
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.bindings import Binding, How
from torchmend_codemods.analysis.code.operations import Operation, operation, step_name
from torchmend_codemods.analysis.code.scopes import Scope, definitions, scope_of
from torchmend_codemods.analysis.code.syntax import begin, dotted, finish, parent
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.construction import Construction, just_built
from torchmend_codemods.analysis.layouts.kernels import Kernels
from torchmend_codemods.analysis.layouts.shapes import CONTIGUOUS, DEFAULT, Layout, opaque, symbol
from torchmend_codemods.analysis.layouts.sizes import Sizes, measured_tensor, variable_symbol
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import OWNED_BY_NETWORK, Kind, Role

_MAX_DEPTH = 80
_ELEMENTWISE = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.Mod, ast.FloorDiv)
_HARMLESS = (Effect.MEASURED, Effect.EXTRACTED, Effect.READ, Effect.SAVED, Effect.INSPECTED)


class Layouts:
    def __init__(self, inference: Inference, features: Features, uses: Uses) -> None:
        self._inference, self._features, self._uses = inference, features, uses
        self.sizes = Sizes(inference, self.of)
        self._kernels = Kernels(inference, features, self.sizes, self.of)
        self._known: dict[ast.expr, Layout] = {}
        self._assumed: dict[Binding, Layout] = {}
        self._relayouts: dict[tuple[Scope, str], _Relayouts] = {}
        self._interruptions: dict[Scope, list[int]] = {}
        self._stays_constant: dict[Binding, bool] = {}
        self._ranks: dict[Binding, int | None] = {}
        self._depth = 0

    def of(self, node: ast.expr) -> Layout:
        if node not in self._known:
            self._known[node] = opaque(symbol(node))  # What a cycle sees.
            if self._depth < _MAX_DEPTH:
                self._depth += 1
                self._known[node] = self._evaluate(node)
                self._depth -= 1
        return self._known[node]

    def without_out(self, op: Operation) -> Layout:
        """The layout of a call's result, were it not written to `out=`."""
        return self._kernels.call(op)

    def _evaluate(self, node: ast.expr) -> Layout:
        if isinstance(node, ast.Call):
            op = operation(node)
            return opaque(symbol(node)) if op.keyword("out") else self.without_out(op)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return self._kernels.product(node, node.left, node.right)
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ELEMENTWISE):
            return self._kernels.elementwise(node, type(node.op).__name__, [node.left, node.right])
        if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
            return self.of(node.operand)._replace(fresh=not isinstance(node.op, ast.UAdd))
        if isinstance(node, ast.Compare) and isinstance(
            node.ops[0], (ast.Lt, ast.Gt, ast.LtE, ast.GtE)
        ):
            result = self._kernels.elementwise(node, "", [node.left, *node.comparators])
            return result.with_dtype("bool")._replace(constant=True)
        if isinstance(node, ast.IfExp):
            return shapes.merge([self.of(node.body), self.of(node.orelse)], symbol(node))
        if isinstance(node, ast.Subscript):
            if self._inference.value(node.value).kind is Kind.TENSOR:
                return self._kernels.indexed(node)
            return self._opaque(node)
        if isinstance(node, ast.Attribute) and node.attr in ("data", "grad", "T", "mT"):
            return self._derived(node)
        return self._variable(node) if dotted(node) else self._opaque(node)

    def _derived(self, node: ast.Attribute) -> Layout:
        source, unknown = self.of(node.value), opaque(symbol(node))
        if self._inference.value(node.value).innermost().kind is not Kind.TENSOR:
            return self._opaque(node)
        if node.attr == "data":
            return source._replace(constant=True)
        if node.attr != "grad":
            return source._replace(shape=unknown.shape, strides=unknown.strides)
        if definitions(node) or self._version(node):
            return self._opaque(node)
        return source._replace(floating=True, fresh=False, constant=False)

    def _variable(self, node: ast.expr) -> Layout:
        found = definitions(node)
        if isinstance(node, ast.Attribute):
            built = just_built(node, self._inference)
            return (
                self._built(node, built) if built and not self._version(node) else self._held(node)
            )
        local = [binding for binding in found if scope_of(binding.node) is scope_of(node)]
        if not found or local != found or self._version(node, found[0].when):
            return self._opaque(node)
        if len(found) == 1:
            return self._bound(found[0], node)
        earlier = [binding for binding in found if binding.when <= begin(node)]
        carried = [binding for binding in found if binding not in earlier]
        if not earlier:
            return self._opaque(node)
        layout = shapes.merge([self._bound(b, node) for b in earlier], variable_symbol(node))
        return self._through_loop(node, layout, carried) if carried else layout

    def _through_loop(self, node: ast.expr, layout: Layout, carried: list[Binding]) -> Layout:
        """Keep what stays true of a variable when every round of the loop starts from it."""
        name = variable_symbol(node)
        if any(binding in self._assumed for binding in carried) or len(self._assumed) > 2:
            assumed = [self._assumed.get(binding) or opaque(name) for binding in carried]
            return shapes.merge([layout, *assumed], name)
        outer = self._known
        for _ in range(4):
            # What is derived from an assumption must not outlive it.
            self._known = {}
            self._assumed.update(dict.fromkeys(carried, layout))
            after = shapes.merge([layout, *(self._assigned(b, node) for b in carried)], name)
            for binding in carried:
                del self._assumed[binding]
            self._known = outer
            if after == layout:
                return layout
            layout = after
        return opaque(name)

    def _bound(self, binding: Binding, use: ast.expr) -> Layout:
        layout = self._assigned(binding, use)
        if layout.constant and not self._remains_constant(binding):
            layout = layout._replace(constant=False)
        if len(layout.shape) == 1 and (rank := self._unpacked_rank(binding)) is not None:
            sizes = tuple(shapes.size_at(layout.shape, dim) for dim in range(rank))
            return layout._replace(shape=sizes)
        return layout

    def _assigned(self, binding: Binding, use: ast.expr) -> Layout:
        value = binding.value
        if binding.how is How.AUGMENTED and isinstance(binding.node, ast.expr):
            if self._inference.value(binding.node).kind is Kind.TENSOR:
                return self.of(binding.node)._replace(constant=False, fresh=False)
        elif binding.how is How.ASSIGNED and value:
            is_cell = (
                isinstance(value, ast.Call)
                and self._inference.glance(value.func).name == "LSTMCell"
            )
            if not binding.path or is_cell:
                return self.of(value)
        unknown = self._opaque(use)
        name = symbol(binding.node) + self._version(use)
        return opaque(name)._replace(floating=unknown.floating)

    def _remains_constant(self, binding: Binding) -> bool:
        if binding not in self._stays_constant:
            scope = scope_of(binding.node)
            uses = (use for node in scope.readers(binding) for use in self._uses.of(node))
            harmless = all(
                use.hidden or use.effect in _HARMLESS or _is_returned(use.node) for use in uses
            )
            self._stays_constant[binding] = harmless and not scope.captures(dotted(binding.node))
        return self._stays_constant[binding]

    def _unpacked_rank(self, binding: Binding) -> int | None:
        """The rank that `a, b, c = x.shape` proves."""
        if binding not in self._ranks:
            self._ranks[binding] = None
            scope = scope_of(binding.node)
            for use in scope.readers(binding):
                statement = syntax.statement_of(use)
                if (
                    not isinstance(statement, ast.Assign)
                    or measured_tensor(statement.value) is not use
                ):
                    continue
                items = getattr(statement.targets[0], "elts", None)
                is_parameter = binding.how is How.PARAMETER and parent(statement) is scope.node
                always = is_parameter or syntax.in_block(syntax.block_of(statement), binding.node)
                if items and always and len(definitions(use)) == 1:
                    if not any(isinstance(item, ast.Starred) for item in items):
                        self._ranks[binding] = len(items)
        return self._ranks[binding]

    def _built(self, node: ast.expr, built: Construction) -> Layout:
        if not built.path:
            return self.of(built.call)._replace(constant=False)
        layer, unknown = self._inference.value(built.call).name, self._opaque(node)
        is_direct = isinstance(built.call, ast.Call) and step_name(built.call) == layer
        if not is_direct or built.path not in (".weight", ".bias") or "Lazy" in layer:
            return unknown
        assert isinstance(built.call, ast.Call)
        if self._features.in_file(scope_of(node), Feature.DEFAULTS_CHANGED):
            return unknown
        if any(keyword.arg == "_weight" for keyword in built.call.keywords):
            return unknown
        layout = Layout(unknown.shape, DEFAULT, DEFAULT, CONTIGUOUS, floating=True, fresh=True)
        if layer in ("Linear", "Embedding") and len(built.call.args) >= 2:
            first, second = map(self.sizes.size, built.call.args[:2])
            weight = (second, first) if layer == "Linear" else (first, second)
            layout = layout._replace(shape=weight if built.path == ".weight" else (second,))
        return self._kernels.with_options(built.call, layout)

    def _held(self, node: ast.Attribute) -> Layout:
        """An attribute keeps its constructor's strides; `Module.to` may change the rest."""
        layout, built = self._opaque(node), self.sizes.constructed_value(node)
        if built is None or self._version(node, ignore_calls=True):
            return layout
        first = self.of(built)
        if not shapes.has_rank(first.shape) or first.strides != CONTIGUOUS:
            return layout
        if len(first.shape) > 3 and self._features.nearby(scope_of(node), Feature.CHANNELS_LAST):
            return layout
        layout = layout._replace(strides=CONTIGUOUS)
        others = scope_of(node).module.attributes(node.attr)
        statements = [s for other in others if (s := _relayout(other))]
        elsewhere = [s for s in statements if not syntax.contains(s, node)]
        if any(map(_may_reorder, elsewhere)):
            return self._opaque(node)
        return layout if statements else layout._replace(shape=first.shape)

    def _opaque(self, node: ast.expr) -> Layout:
        role = self._inference.local(node).innermost().role
        floating = role is Role.GRADIENT or (
            role is Role.PARAMETER
            and not self._features.nearby(scope_of(node), Feature.INTEGER_PARAMETERS)
        )
        return opaque(variable_symbol(node) + self._version(node))._replace(floating=floating)

    def _version(self, node: ast.expr, since: int = 0, ignore_calls: bool = False) -> str:
        """Names the last statement after `since` that may have given `node` another layout."""
        scope, key = scope_of(node), dotted(node)
        if (scope, key) not in self._relayouts:
            self._relayouts[scope, key] = _Relayouts(self, scope.loads(key) if key else [])
        last = self._relayouts[scope, key].last_before(node)
        is_rebound = bool(key and scope.bindings(f"{key}.data"))
        if not ignore_calls and (
            is_rebound or self._inference.local(node).role in OWNED_BY_NETWORK
        ):
            calls = self._opaque_calls(scope)
            at = bisect_right(calls, begin(node))
            built = definitions(node) or definitions(getattr(node, "value", node))
            if at and calls[at - 1] > max((binding.when for binding in built), default=0):
                last = max(last, calls[at - 1])
        return f"~{last}" if last > since else ""

    def _opaque_calls(self, scope: Scope) -> list[int]:
        """Where the scope runs code that may cast or move a module's tensors."""
        if scope not in self._interruptions:
            found = []
            for op in map(operation, scope.index.calls):
                converts = op.is_method and op.name in vocab.CONVERSIONS and op.subject
                if (
                    converts
                    and op.subject
                    and self._inference.local(op.subject).kind is not Kind.TENSOR
                ):
                    found.append(finish(op.call))
                elif syntax.is_discarded(op.call) and not (op.is_torch or op.builtin):
                    if op.name not in vocab.TENSOR_METHODS and op.name not in _PLAIN_STATEMENTS:
                        found.append(finish(op.call))
            self._interruptions[scope] = sorted(found)
        return self._interruptions[scope]


_PLAIN_STATEMENTS = ("backward", "step", "zero_grad", "append", "__init__", "register_buffer")


class _Relayouts:
    """The statements of one function that may give one variable another layout."""

    def __init__(self, layouts: Layouts, uses: list[ast.expr]) -> None:
        self._layouts = layouts
        self._statements = list(dict.fromkeys(filter(None, map(_relayout, uses))))
        self._ends = [finish(statement) for statement in self._statements]
        self._latest: list[int] = []

    def last_before(self, node: ast.expr) -> int:
        count = bisect_right(self._ends, begin(node))
        while len(self._latest) < count:
            at = len(self._latest)
            self._latest.append(self._ends[at])
            if self._keeps_layout(self._statements[at]):
                self._latest[at] = self._latest[at - 1] if at else 0
        last = self._latest[count - 1] if count else 0
        later = [s for s in self._statements[count : count + 2] if not syntax.contains(s, node)]
        for loop in syntax.loops_around(node) if later else ():
            if syntax.contains(loop, later[0]):
                return max(last, begin(loop))
        return last

    def _keeps_layout(self, statement: ast.stmt) -> bool:
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return False
        target = statement.targets[0]
        if not isinstance(target, ast.Attribute):
            return False
        return not self._layouts.of(target.value).unproven(self._layouts.of(statement.value))


def _relayout(use: ast.expr) -> ast.stmt | None:
    outer = parent(use)
    if not isinstance(outer, ast.Attribute):
        return None
    if outer.attr == "data" and not syntax.is_load(outer):
        return None if isinstance(parent(outer), ast.AugAssign) else syntax.statement_of(use)
    name = syntax.member_of(outer) if outer.attr == "data" else outer.attr
    return syntax.statement_of(use) if name in vocab.RESHAPES else None


def _may_reorder(statement: ast.stmt) -> bool:
    names = (syntax.last_name(node) for node in ast.walk(statement))
    return any(name.rstrip("_") in ("t", "T", "mT", "transpose", "permute") for name in names)


def _is_returned(node: ast.expr) -> bool:
    return isinstance(parent(node), ast.Return)
