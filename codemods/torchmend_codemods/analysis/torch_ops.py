"""What torch's operations and layers do to their operands.

torch_ops.txt has a line for each tensor method and torch function, with letters for what holds:

    m  is a tensor method               t  gives a tensor         q  gives several tensors
    v  may give an alias of its subject w  may write its subject  e  works element by element
    s  may save operands for backward   r  may save its result    d  is differentiable
    k  keeps its subject's dtype

The *subject* is the receiver of a method, or a function's first argument. A torch function that
the table lacks may alias, write and save.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from torchmend_codemods.analysis.ir import Op, is_literal


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


with open(os.path.join(os.path.dirname(__file__), "torch_ops.txt"), encoding="ascii") as _file:
    TABLE: dict[str, str] = dict(line.split() for line in _file if line[0] != "#")

UNKNOWN_FUNCTION = "tvwsrd"
# Forms of the language, and constructors, that work like operations.
INDEX, INITIALISER, COLLECTIVE = "tvsdk", "tvwk", "w"
WRAPPERS = {"Variable": "tvk", "Parameter": "tvk", "Buffer": "tvk"}
TENSOR_CLASSES = ("Tensor", "Parameter", "Variable")
VIEW_ATTRIBUTES = {"data": "tvk", **dict.fromkeys(("T", "mT", "H", "mH"), "tvdk")}
VIEW_ATTRIBUTES |= {"real": "tvd", "imag": "tvd"}

# In-place methods that change no value: shape or storage, and autograd's flags.
RESHAPES = words(
    "set_ resize_ resize_as_ t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_ as_strided_"
)
GROWING = words("addbmm_")  # It broadcasts its subject to the shape of the result.
FLAG_SETTERS = words("requires_grad_ detach_ retain_grad register_hook")
# They refuse a tensor that requires grad, even with autograd off.
FOR_DETACHED = words("apply_ map_ map2_ numpy")
_NO_WRITES = FLAG_SETTERS | words("share_memory_ record_stream")
# Where the functions of activations take their `inplace`.
_FLAG_POSITIONS = {
    **dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid"), 1),
    **dict.fromkeys(("elu", "celu", "leaky_relu"), 2),
    "hardtanh": 3,
    "threshold": 3,
    "rrelu": 4,
}
_SOMETIMES_ELEMENTWISE = ("max", "min", "equal", "frexp")
_ALIASING_ALL = ("einsum", "broadcast_tensors", "meshgrid", "atleast", "module_load")
AUTOGRAD_STATE = words("requires_grad grad grad_fn is_leaf volatile retains_grad _grad _version")
# What says the same of `x` and of `x.data`, and holds no alias.
METADATA = words(
    "shape dtype device ndim layout is_cuda is_cpu is_meta is_sparse is_quantized itemsize nbytes "
    "size dim ndimension numel nelement stride element_size is_contiguous is_floating_point "
    "is_complex is_pinned is_shared data_ptr get_device storage_offset item tolist"
)
# New tensors that take only dtype, device and perhaps shape from the subject.
LIKE = words("empty_like zeros_like ones_like full_like rand_like randn_like randint_like")
NEW = words("new new_empty new_zeros new_ones new_full new_tensor")
FACTORIES = words(
    "empty zeros ones full rand randn eye linspace logspace tensor arange randint randperm normal"
)
COLLECTIVES = words(
    "all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter "
    "reduce_scatter_tensor all_to_all all_to_all_single gather scatter send recv isend irecv"
)
CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "bool": "bool",
    "cfloat": "complex64",
    "cdouble": "complex128",
}
MOVES = words("cpu cuda xpu npu pin_memory")
# They give their subject where they have nothing to do, or else a copy, and never a view.
SAME_OR_COPY = MOVES | {*CASTS, "to", "type", "type_as", "contiguous"}
FOLDING = words("matmul linear")  # They may fold a batch of matrices into one.
COMPARISONS = words(
    "eq ne lt le gt ge isnan isinf isfinite isclose logical_and logical_or logical_xor logical_not"
)
# They give no dimensions when called on a tensor alone.
REDUCTIONS = words("sum mean norm max min std var prod median dot trace argmax argmin")
# Besides views and elementwise operations, these compute the same with a graph and without.
_ONE_KERNEL = (REDUCTIONS | FOLDING | LIKE | NEW | FACTORIES) | words(
    "clone cat concat concatenate stack hstack vstack repeat repeat_interleave tile flip roll pad "
    "index_select gather scatter scatter_add index_add index_copy index_fill masked_select where "
    "masked_fill masked_scatter topk sort kthvalue amax amin cumsum tril triu diag diag_embed "
    "softmax log_softmax logsumexp normalize renorm dist mm bmm mv addmm outer ger block_diag kron "
    "bincount one_hot histc argsort multinomial bernoulli nonzero unique"
)

# Members of `nn.Module` that run no forward pass.
PARAMETER_LISTS = words("parameters named_parameters")
BUFFER_LISTS = words("buffers named_buffers")
MODULE_LISTS = words("modules named_modules children named_children")
GIVES_SAME_MODULE = words(
    "to cuda cpu xpu half float double bfloat16 type train eval apply requires_grad_ share_memory "
    "to_empty"
)
MODULE_METHODS = (PARAMETER_LISTS | BUFFER_LISTS | MODULE_LISTS | GIVES_SAME_MODULE) | words(
    "state_dict load_state_dict zero_grad get_submodule get_parameter get_buffer reset_parameters "
    "flatten_parameters register_forward_hook register_forward_pre_hook register_backward_hook "
    "register_full_backward_hook register_full_backward_pre_hook"
)
PARAMETER_NAMES = words("weight bias in_proj_weight in_proj_bias weight_g weight_v weight_orig")
PARAMETER_PREFIXES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
BUFFER_NAMES = words("running_mean running_var num_batches_tracked")
RECURRENT_LAYERS = words("RNN GRU LSTM")
LAYER_CONTAINERS = words("Sequential ModuleList ModuleDict ParameterList ParameterDict")
LAYER_WRAPPERS = words("DataParallel DistributedDataParallel")
# Layers whose weight and bias are plain parameters. None of them saves its result.
PLAIN_LAYERS = words(
    "Linear Bilinear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d "
    "Embedding LayerNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm "
    "InstanceNorm1d InstanceNorm2d InstanceNorm3d PReLU"
)


def may_decompose(operation: Operation, dotted: str) -> bool:
    """Whether it may factor a matrix, or pick another kernel, as its operands require grad."""
    name = operation.plain_name
    if name in ("norm", "vector_norm"):
        order = operation.keywords.get("p") or operation.keywords.get("ord")
        order = order or next(iter(operation.operands[1:]), None)
        is_named = order is not None and (order.literal == "nuc" or order.literal is ...)
        return is_named or bool(order and dotted == "torch.linalg.norm")
    if dotted.startswith("torch.linalg.") or operation.letters == UNKNOWN_FUNCTION:
        return True
    is_simple = "e" in operation.letters or "d" not in operation.letters or operation.aliases
    return not is_simple and name not in _ONE_KERNEL


def registers_buffer(store: Op) -> bool:
    return getattr(getattr(store.node, "func", None), "attr", "") == "register_buffer"


class Operation(NamedTuple):
    """A use of a torch operation. `operands` starts with the subject, and has no keywords."""

    name: str
    letters: str
    operands: tuple[Op, ...]
    keywords: dict[str, Op]

    @property
    def subject(self) -> Op | None:
        return self.operands[0] if self.operands else self.keywords.get("input")

    @property
    def inputs(self) -> tuple[Op, ...]:
        return (*self.operands, *self.keywords.values())

    @property
    def writes(self) -> bool:
        """Whether it may change its subject, in a way that autograd's version counter sees."""
        flag = self._in_place_flag
        return self.surely_writes or bool(flag and flag.literal)

    @property
    def surely_writes(self) -> bool:
        if self.name in _NO_WRITES or self.letters == COLLECTIVE:
            return False
        is_named = self.name.endswith("_") or self.name == "module_load"
        if "w" in self.letters and (is_named or self.letters == INITIALISER):
            return True
        return bool((flag := self._in_place_flag) and flag.literal is True)

    @property
    def _in_place_flag(self) -> Op | None:
        at = 3 if "dropout" in self.name else _FLAG_POSITIONS.get(self.name)
        given = self.operands[at : at + 1] if at else ()
        return given[0] if given else self.keywords.get("inplace")

    @property
    def written(self) -> list[Op]:
        """The operands whose values it changes."""
        found = [self.subject] if self.writes else []
        if self.name.startswith("embedding"):
            limits = [*map(self.keywords.get, ("max_norm", "**")), *self.operands[3:4]]
            if any(limit and limit.literal is not None for limit in limits):
                found += [*self.operands[1:2], self.keywords.get("weight")]
        if self.name == "instance_norm":
            found += [*self.operands[1:3], *map(self.keywords.get, ("running_mean", "running_var"))]
        return [op for op in (*found, self.keywords.get("out")) if op]

    @property
    def aliases(self) -> bool:
        """Whether the result may share its subject's storage."""
        if "v" not in self.letters:
            return False
        if self.name == "einsum":
            return len(self.operands) == 2
        is_optional = "w" in self.letters and self.letters != UNKNOWN_FUNCTION
        return not is_optional or self.name.endswith("_") or self.writes

    @property
    def aliased(self) -> tuple[Op, ...]:
        if out := self.keywords.get("out"):
            return (out,)
        if not self.aliases:
            return ()
        takes_several = self.name.startswith(_ALIASING_ALL)
        if takes_several:
            return self.operands
        return (self.subject,) if self.subject else self.inputs[:1]

    @property
    def adopted(self) -> Op | None:
        """The argument whose storage a legacy constructor takes, if it is a tensor or an array."""
        is_legacy = self.name == "new" or self.name.endswith("Tensor")
        given = self.operands[self.name == "new" :]
        return given[0] if is_legacy and len(given) == 1 else None

    @property
    def grad_flag(self) -> Op | None:
        """Its `requires_grad`, or the spread options of a factory, which may have that."""
        is_factory = self.name in FACTORIES or self.name in LIKE or self.name in NEW
        spread = self.keywords.get("**") if is_factory else None
        if spread and is_literal(spread) and not spread.args:
            spread = spread.keywords.get("requires_grad")
        return self.keywords.get("requires_grad") or spread

    @property
    def is_elementwise(self) -> bool:
        """Not for those that are so in only one of their forms."""
        is_search = self.plain_name == "where" and len(self.inputs) != 3
        return "e" in self.letters and self.name not in _SOMETIMES_ELEMENTWISE and not is_search

    @property
    def plain_name(self) -> str:
        return self.name.removesuffix("_")
