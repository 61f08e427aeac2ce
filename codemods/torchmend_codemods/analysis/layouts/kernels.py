"""The layout that each PyTorch operation gives its result."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.code.operations import Operation
from torchmend_codemods.analysis.code.scopes import scope_of
from torchmend_codemods.analysis.layouts import shapes
from torchmend_codemods.analysis.layouts.shapes import CONTIGUOUS, DEFAULT, Layout, opaque, symbol
from torchmend_codemods.analysis.layouts.sizes import Sizes
from torchmend_codemods.analysis.tensors import conventions
from torchmend_codemods.analysis.tensors.features import Feature, Features
from torchmend_codemods.analysis.tensors.inference import Inference
from torchmend_codemods.analysis.tensors.values import Kind
from torchmend_codemods.analysis.vocabulary import words

_LOSS_OPTIONS = ("reduction", "reduce", None)
_FACTORS = ("alpha", "value", "out")
_KEEPS_INTEGERS = words("Add Sub Mult add sub mul neg abs USub UAdd")
# Autocast runs these in float32.
_UPCAST = words("""
    Pow pow exp expm1 log log1p log2 log10 rsqrt reciprocal softplus erfinv acos asin sinh cosh tan
    softmax log_softmax cumsum cumprod renorm normalize sum prod norm logsumexp addcmul addcdiv
""")


class Kernels:
    def __init__(
        self,
        inference: Inference,
        features: Features,
        sizes: Sizes,
        layout: Callable[[ast.expr], Layout],
    ) -> None:
        self._inference, self._features = inference, features
        self._sizes, self._layout = sizes, layout

    def call(self, op: Operation) -> Layout:
        name, unknown = op.tensor_name, opaque(symbol(op.call))
        if self._inference.glance(op.call.func).kind is Kind.NETWORK:
            return self._layer(op) or unknown
        if op.is_torch and name in vocab.FACTORIES:
            return self._factory(op)
        if op.imported == "copy.deepcopy" and op.subject:
            return self._layout(op.subject)._replace(fresh=True)
        if not name or op.subject is None or self._is_overridden(op):
            return unknown._replace(shape=()) if self._returns_scalar(op) else unknown
        if name in ("cat", "stack"):
            return self._joined(op, op.subject)
        source = self._layout(op.subject)
        if name in vocab.NEW_METHODS or name in vocab.LIKE_FACTORIES:
            return self._like(op, source)
        if name in vocab.ALIASING or op.writes_subject:
            return self._aliased(op, source)
        result = self._computed(op, op.subject, source)
        return self._under_autocast(result, op.call) if name in _UPCAST else result

    def _returns_scalar(self, op: Operation) -> bool:
        function = (
            None if op.builtin or not _may_be_loss(op.call) else self._inference.function(op.call)
        )
        results = function.index.results if function else []
        returned = [r.value for r in results if isinstance(r, ast.Return) and r.value]
        return bool(returned) and all(self._layout(value).shape == () for value in returned)

    def _is_overridden(self, op: Operation) -> bool:
        if not op.is_method or op.subject is None:
            return False
        receiver = self._inference.local(op.subject).innermost()
        return not receiver.may_be_tensor or (
            receiver.scope is not None and self._inference.function(op.call) is not None
        )

    def _computed(self, op: Operation, subject: ast.expr, source: Layout) -> Layout:
        name, unknown = op.name, opaque(symbol(op.call))
        if op.keyword("dtype"):
            return unknown
        if name == "clone":
            strides = unknown.strides if op.call.keywords else source.strides
            return source._replace(fresh=True, strides=strides)
        if name in vocab.UNARY:
            return self.elementwise(op.call, name, [subject])
        if name in vocab.BROADCASTING:
            bounds = [k.value for k in op.call.keywords if k.arg not in _FACTORS]
            return self.elementwise(op.call, name, [subject, *op.rest, *bounds])
        if name in ("matmul", "mm") and op.rest:
            return self.product(op.call, subject, op.rest[0])
        result = unknown._replace(device=source.device, fresh=True, constant=source.constant)
        if source.floating:
            result = result._replace(dtype=source.dtype, floating=True)
        if name in vocab.SHAPE_KEEPING:
            is_plain = source.strides == CONTIGUOUS or name.endswith("softmax")
            shape = unknown.shape if name == "masked_fill" else source.shape
            dtype = source.dtype if name != "cumsum" and name != "cumprod" else result.dtype
            strides = CONTIGUOUS if is_plain else unknown.strides
            return result._replace(shape=shape, dtype=dtype, strides=strides, constant=False)
        if name in vocab.REDUCTIONS:
            return self._reduced(op, source, result)
        if name.endswith(("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")):
            return unknown._replace(shape=()) if reduces_to_scalar(op.call, 2) else unknown
        if name == "dot":
            return unknown._replace(shape=())
        return unknown._replace(fresh=name in vocab.TENSOR_METHODS and name != "einsum")

    def _reduced(self, op: Operation, source: Layout, result: Layout) -> Layout:
        given = syntax.arguments(op.call)[0 if op.is_method else 1 :]
        if op.name == "norm" and (order := op.keyword("p", 0)):
            given.remove(order)
        if op.name in ("mean", "logsumexp", "amax", "amin"):
            result = result._replace(dtype=source.dtype, floating=source.floating)
        if not given:
            return result._replace(shape=(), strides=CONTIGUOUS)
        dim = syntax.integer(op.keyword("dim", 1 if op.name == "norm" else 0))
        if dim is None or len(given) > 1 or op.name in ("max", "min", "median"):
            return opaque(symbol(op.call))._replace(fresh=True)
        return result._replace(shape=shapes.without(source.shape, dim))

    def elementwise(self, node: ast.expr, name: str, operands: list[ast.expr]) -> Layout:
        unknown = opaque(symbol(node))._replace(fresh=True)
        kinds = [self._inference.value(operand).kind for operand in operands]
        numbers = [o for o, k in zip(operands, kinds, strict=True) if k is Kind.SCALAR]
        tensors = [self._layout(operand) for operand in operands if operand not in numbers]
        if not tensors or any(isinstance(syntax.literal(n), complex) for n in numbers):
            return unknown
        shape: shapes.Shape | None = tensors[0].shape
        for other in tensors[1:]:
            shape = None if shape is None else shapes.broadcast(shape, other.shape)
        result = shapes.merge(tensors, symbol(node))._replace(fresh=True)
        floats = [tensor for tensor in tensors if tensor.dtype != "bool"]
        if len({tensor.dtype for tensor in floats}) == 1 and any(t.floating for t in floats):
            result = result._replace(dtype=floats[0].dtype, floating=True)
        elif name not in _KEEPS_INTEGERS or any(syntax.integer(n) is None for n in numbers):
            result = result._replace(dtype=unknown.dtype, floating=False)
        if name == "abs" and self._features.nearby(scope_of(node), Feature.COMPLEX):
            result = result._replace(dtype=unknown.dtype)
        # The first operand that has every dimension decides the order of the strides.
        strides = tensors[0].strides if tensors[0].shape == shape else unknown.strides
        result = result._replace(shape=unknown.shape if shape is None else shape, strides=strides)
        return self._under_autocast(result, node) if name in _UPCAST else result

    def product(self, node: ast.expr, left: ast.expr, right: ast.expr) -> Layout:
        a, b = self._layout(left), self._layout(right)
        result = a._replace(strides=CONTIGUOUS, fresh=True, constant=a.constant and b.constant)
        if shapes.has_rank(a.shape + b.shape) and a.shape and len(b.shape) == 2:
            result = result._replace(shape=(*a.shape[:-1], b.shape[1]))
        else:
            result = result._replace(shape=(f"*{symbol(node)}",), strides=symbol(node))
        return self._under_autocast(result, node)

    def _under_autocast(self, layout: Layout, node: ast.expr) -> Layout:
        casts = self._features.nearby(scope_of(node), Feature.AUTOCAST)
        return layout._replace(dtype=symbol(node)) if casts else layout

    def _factory(self, op: Operation) -> Layout:
        call, unknown = op.call, opaque(symbol(op.call))
        device = DEFAULT if op.imported == f"torch.{op.name}" else op.imported.rpartition(".")[0]
        result = unknown._replace(device=device, strides=CONTIGUOUS, fresh=True, constant=True)
        if op.name in vocab.TYPED_FACTORIES:
            result = result.with_dtype(vocab.TYPED_FACTORIES[op.name])
            if len(call.args) > 1 or (call.args and syntax.integer(call.args[0]) is not None):
                result = result._replace(shape=self._sizes.shape(call.args))
            elif call.args and not isinstance(call.args[0], (ast.List, ast.Tuple)):
                return result._replace(strides=unknown.strides, fresh=False, constant=False)
            elif not call.args:
                result = result._replace(shape=("0",))
        elif op.name in vocab.FLOAT_FACTORIES:
            result = result._replace(shape=self._sizes.shape(size_arguments(op)))
            fill = syntax.literal(op.keyword("fill_value", 0))
            if op.name != "full" or isinstance(fill, float) or _is_infinity(op):
                result = result.with_dtype(DEFAULT)
            elif isinstance(fill, int):
                result = result.with_dtype("bool" if isinstance(fill, bool) else "int64")
        elif op.name in ("eye", "linspace", "logspace"):
            result = result.with_dtype(DEFAULT)
            if op.name == "eye" and call.args:
                rows, columns = call.args[0], call.args[-1]
                result = result._replace(shape=(self._sizes.size(rows), self._sizes.size(columns)))
        elif op.name == "tensor" and op.subject:
            result = _from_literal(op.subject, result, unknown)
        if self._features.in_file(scope_of(call), Feature.DEFAULTS_CHANGED):
            dtype = unknown.dtype if result.dtype == DEFAULT else result.dtype
            result = result._replace(dtype=dtype, device=unknown.device)
        return self.with_options(call, result)

    def _like(self, op: Operation, source: Layout) -> Layout:
        result = source._replace(fresh=True, constant=True)
        if op.name in vocab.NEW_METHODS:
            shape = self._sizes.shape(size_arguments(op))
            from_data = op.name == "new_tensor" or (op.name == "new" and len(op.rest) < 2)
            if from_data:
                unknown = opaque(symbol(op.call))
                result = result._replace(shape=unknown.shape, strides=unknown.strides)
                result = result._replace(fresh=op.name != "new" or len(shape) == len(op.rest))
            else:
                result = result._replace(shape=shape, strides=CONTIGUOUS)
        return self.with_options(op.call, result)

    def with_options(self, call: ast.Call, layout: Layout) -> Layout:
        for keyword in call.keywords:
            if keyword.arg == "dtype":
                given = self._sizes.dtype(keyword.value)
                layout = layout._replace(dtype=given.dtype, floating=given.floating)
            elif keyword.arg == "device":
                layout = layout._replace(device=self._sizes.device(keyword.value))
            elif keyword.arg == "requires_grad":
                layout = layout._replace(constant=syntax.literal(keyword.value) is False)
            elif keyword.arg in ("memory_format", "pin_memory"):
                layout = layout._replace(strides=symbol(call))
            elif keyword.arg in ("layout", "out", None):
                return opaque(symbol(call))._replace(shape=layout.shape)
        return layout

    def _aliased(self, op: Operation, source: Layout) -> Layout:
        name, unknown = op.name, opaque(symbol(op.call))
        if name == "detach":
            return source._replace(constant=True)
        if name in vocab.WRAPPERS:
            plain = name != "Parameter" and len(syntax.arguments(op.call)) == 1
            return source._replace(constant=plain and source.constant)
        if op.writes_subject or name == "requires_grad_":
            given = map(self._inference.value, syntax.arguments(op.call))
            plain = name != "requires_grad_" and all(v.kind is Kind.SCALAR for v in given)
            return source._replace(constant=plain and source.constant)
        if name == "contiguous":
            return self.with_options(op.call, source._replace(strides=CONTIGUOUS))
        if name in vocab.CONVERSIONS:
            return self._converted(op, source)
        if name not in vocab.VIEWS and name not in ("reshape", "reshape_as", "flatten"):
            return unknown
        view = source._replace(shape=unknown.shape, strides=unknown.strides)
        if name.startswith(("expand", "as_strided", "unfold")):
            return view._replace(fresh=False)  # Its elements may overlap.
        if name in ("view", "reshape") and any(map(self._sizes.is_dtype, op.rest)):
            return unknown
        if name in ("view_as", "reshape_as") and op.rest:
            view = view._replace(shape=self._layout(op.rest[0]).shape)
        elif name in ("view", "reshape"):
            shape = self._sizes.shape(op.rest)
            literal = all(size.isdigit() for size in shape) or (
                len(op.rest) == 1 and shape[0][0] == "*"
            )
            view = view._replace(shape=shape) if literal and op.rest else view
        elif name == "unsqueeze" and shapes.has_rank(source.shape):
            if (dim := syntax.integer(op.keyword("dim", 0))) is not None:
                at = dim if dim >= 0 else len(source.shape) + 1 + dim
                view = view._replace(shape=(*source.shape[:at], "1", *source.shape[at:]))
        reshapes = name.startswith(("view", "reshape", "flatten"))
        return (
            view._replace(strides=CONTIGUOUS) if reshapes and source.strides == CONTIGUOUS else view
        )

    def _converted(self, op: Operation, source: Layout) -> Layout:
        name, unknown = op.name, symbol(op.call)
        if name in vocab.CASTS:
            return source.with_dtype(vocab.CASTS[name])
        if name == "pin_memory":
            return source._replace(strides=unknown)
        if name not in ("to", "type", "type_as"):
            return source._replace(device=unknown if op.rest else f"'{name}'")
        for given in op.rest[:2]:
            if name == "to" and self._sizes.is_device(given):
                source = source._replace(device=self._sizes.device(given))
                continue
            if name == "to" and self._sizes.is_dtype(given):
                model = self._sizes.dtype(given)._replace(device=source.device)
            elif name == "type":
                model = self._sizes.dtype(given)._replace(device=unknown)
            elif name == "type_as" or self._inference.local(given).kind is Kind.TENSOR:
                model = self._layout(given)
            else:
                model = opaque(unknown)
            source = source._replace(
                dtype=model.dtype, floating=model.floating, device=model.device
            )
        return self.with_options(op.call, source)

    def _joined(self, op: Operation, given: ast.expr) -> Layout:
        unknown = opaque(symbol(op.call))._replace(fresh=True)
        if not isinstance(given, (ast.List, ast.Tuple)) or not given.elts:
            return unknown
        common = shapes.merge(list(map(self._layout, given.elts)), symbol(op.call))
        return common._replace(shape=unknown.shape, strides=unknown.strides, fresh=True)

    def indexed(self, node: ast.Subscript) -> Layout:
        source, unknown = self._layout(node.value), opaque(symbol(node))
        parts = syntax.indices(node)
        picks = [at for at, part in enumerate(parts) if not syntax.is_full_slice(part)]
        view = source._replace(shape=unknown.shape, strides=unknown.strides, fresh=False)
        if len(picks) != 1 or not self._is_index(parts[picks[0]]):
            return view
        strides = CONTIGUOUS if picks == [0] and source.strides == CONTIGUOUS else unknown.strides
        return view._replace(shape=shapes.without(source.shape, picks[0]), strides=strides)

    def _is_index(self, node: ast.expr) -> bool:
        is_flag = isinstance(syntax.literal(node), bool)
        return self._inference.local(node).kind is Kind.SCALAR and not is_flag

    def _layer(self, op: Operation) -> Layout | None:
        built = self._sizes.resolve(op.call.func)
        name = self._inference.value(built).name
        if (
            not isinstance(built, ast.Call)
            or syntax.last_name(built.func) != name
            or not op.call.args
        ):
            return None
        given = self._layout(op.call.args[0])
        if name.endswith("Loss"):
            scalar = reduces_to_scalar(built, 1)
            return opaque(symbol(op.call))._replace(shape=()) if scalar else None
        if name in vocab.ACTIVATION_LAYERS and not syntax.arguments(built):
            return self.elementwise(op.call, name.lower(), op.call.args[:1])
        width = syntax.argument(built, 1, "out_features" if name == "Linear" else "hidden_size")
        if width is None or name not in ("Linear", *vocab.CELLS):
            return None
        if name in vocab.CELLS and len(op.call.args) > 1 and not shapes.has_rank(given.shape):
            # A cell checks its state against its input and returns one of the same layout.
            state = op.call.args[1]
            state = state.elts[0] if isinstance(state, ast.Tuple) and state.elts else state
            if name != "LSTMCell" or state is not op.call.args[1]:
                given = self._layout(state)
                return self._from_layer(given, op.call)
        ranked = given.shape and not given.shape[-1].startswith("*")
        batch = given.shape[:-1] if ranked else shapes.without(given.shape, -1)
        return self._from_layer(given._replace(shape=(*batch, self._sizes.size(width))), op.call)

    def _from_layer(self, layout: Layout, call: ast.Call) -> Layout:
        layout = layout._replace(strides=CONTIGUOUS, floating=True, fresh=True, constant=False)
        return self._under_autocast(layout, call)


def _may_be_loss(call: ast.Call) -> bool:
    """Only for these is it worth opening the callee to learn whether it returns a scalar."""
    targets = getattr(syntax.statement_of(call), "targets", ())
    return any(conventions.is_loss(syntax.last_name(node)) for node in (call.func, *targets))


def size_arguments(op: Operation) -> list[ast.expr]:
    """The arguments that give a factory's shape."""
    if named := op.keyword("size"):
        return [named]
    return op.call.args[:1] if op.name.endswith("full") else op.call.args


def reduces_to_scalar(loss: ast.Call, positional: int) -> bool:
    options = (k.value for k in loss.keywords if k.arg in _LOSS_OPTIONS)
    reducing = ("mean", "sum", "batchmean", True)
    return len(loss.args) <= positional and all(syntax.literal(v) in reducing for v in options)


def _is_infinity(op: Operation) -> bool:
    fill = op.keyword("fill_value", 0)
    return fill is not None and ast.unparse(fill).lstrip("-").startswith(("float(", "math.inf"))


def _from_literal(data: ast.expr, result: Layout, unknown: Layout) -> Layout:
    sizes = []
    while isinstance(data, (ast.List, ast.Tuple)) and data.elts:
        if any(isinstance(item, ast.Starred) for item in data.elts):
            return result
        sizes.append(str(len(data.elts)))
        data = data.elts[0]
    if not isinstance(number := syntax.literal(data), (int, float)):
        return result._replace(strides=unknown.strides, device=unknown.device)
    result = result._replace(shape=tuple(sizes))
    return result.with_dtype(DEFAULT) if isinstance(number, float) else result
