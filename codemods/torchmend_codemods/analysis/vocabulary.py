"""What PyTorch's names mean. Methods and the functions of the same name share an entry."""

from __future__ import annotations


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def is_torch(name: str) -> bool:
    return name.partition(".")[0] == "torch"


EXTRACTING = words("item tolist data_ptr storage untyped_storage")
# The same on a tensor and on its `.data`, and never part of a graph.
METADATA = EXTRACTING | words("""
    shape dtype device ndim layout is_cuda is_cpu is_meta is_sparse is_xpu is_mps is_quantized
    nbytes itemsize size dim ndimension numel nelement stride element_size storage_offset
    is_contiguous is_floating_point is_complex is_pinned is_shared is_signed get_device
""")
NEW_METHODS = words("new new_zeros new_ones new_empty new_full new_tensor new_empty_strided")
LIKE_FACTORIES = words("zeros_like ones_like empty_like full_like rand_like randn_like")
FLOAT_FACTORIES = words("zeros ones empty full rand randn")
TYPED_FACTORIES = {
    "Tensor": "default",
    "FloatTensor": "float32",
    "DoubleTensor": "float64",
    "HalfTensor": "float16",
    "BFloat16Tensor": "bfloat16",
    "LongTensor": "int64",
    "IntTensor": "int32",
    "ShortTensor": "int16",
    "CharTensor": "int8",
    "ByteTensor": "uint8",
    "BoolTensor": "bool",
}
FACTORIES = (
    FLOAT_FACTORIES
    | frozenset(TYPED_FACTORIES)
    | words("tensor arange linspace logspace eye randint randperm empty_strided scalar_tensor")
)
# Methods that read only the metadata of their argument.
LIKE_METHODS = words("view_as reshape_as expand_as type_as resize_as_")
# These differ between a tensor and its `.data`.
AUTOGRAD_STATE = words("requires_grad grad grad_fn is_leaf _version _base retains_grad volatile")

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
}
FLOATING = words("default float32 float64 float16 bfloat16")
DTYPES = FLOATING | frozenset(CASTS.values()) | words("complex64 complex128")
MOVES = words("to cuda cpu xpu type type_as pin_memory")
CONVERSIONS = MOVES | frozenset(CASTS)

VIEWS = words("""
    view view_as narrow select t transpose permute squeeze unsqueeze expand expand_as diagonal
    as_strided unfold movedim swapaxes swapdims unflatten T mT real imag view_as_real
""")
SPLITS = words("split chunk unbind tensor_split split_with_sizes")
DETACHING = words("data detach")
WRAPPERS = words("Variable Parameter Buffer")
# The result may share its input's storage.
ALIASING = (
    VIEWS
    | SPLITS
    | CONVERSIONS
    | DETACHING
    | WRAPPERS
    | words("""
        reshape reshape_as flatten ravel contiguous numpy from_numpy as_tensor asarray conj
        coalesce _values _indices _make_subclass as_subclass _unflatten_dense_tensors
        _flatten_dense_tensors requires_grad_ share_memory_ detach_ to_dense
    """)
)

# A floating input keeps its dtype; an integer one may not.
UNARY = words("""
    abs neg sign sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan tanh sigmoid erf erfinv
    floor ceil round trunc frac reciprocal square relu gelu silu elu selu leaky_relu softplus
    hardtanh logsigmoid nan_to_num acos asin atan sinh cosh
""")
BROADCASTING = words("""
    add sub mul div true_divide pow fmod remainder clamp clip clamp_min clamp_max maximum minimum
    lerp addcmul addcdiv
""")
# These keep the shape and the dtype, but not necessarily the strides.
SHAPE_KEEPING = words("softmax log_softmax cumsum cumprod tril triu renorm normalize masked_fill")
REDUCTIONS = words("sum mean norm prod std var logsumexp amax amin nansum max min median")
PRODUCTS = words("matmul mm bmm mv linear einsum addmm baddbmm dot conv1d conv2d conv3d")
COMPARISONS = words("eq ne lt le gt ge isnan isinf isfinite equal allclose any all")

VALUE_WRITES = frozenset(f"{name}_" for name in UNARY | BROADCASTING | COMPARISONS) | words("""
    copy_ zero_ fill_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ cauchy_
    log_normal_ masked_fill_ masked_scatter_ index_add_ index_copy_ index_fill_ index_put_
    index_reduce_ scatter_ scatter_add_ scatter_reduce_ put_ fill_diagonal_ renorm_ tril_ triu_
    addmm_ addmv_ addr_ addbmm_ baddbmm_ cumsum_ cumprod_ floor_divide_ bitwise_and_ bitwise_or_
    bitwise_xor_ bitwise_not_ bitwise_left_shift_ bitwise_right_shift_ logical_and_ logical_or_
    logical_not_ logical_xor_ multiply_ divide_ subtract_ negative_ copysign_ sgn_ apply_ map_
""")
# These change the tensor object that they are called on, not its values.
RESHAPES = words("""
    set_ resize_ resize_as_ t_ transpose_ squeeze_ unsqueeze_ as_strided_ swapaxes_ swapdims_
""")
FLAG_SETTERS = words("requires_grad_ detach_ retain_grad register_hook")

# Members that neither arrays, packed sequences nor modules have.
TENSOR_ONLY = (
    VALUE_WRITES
    | RESHAPES
    | NEW_METHODS - {"new"}
    | LIKE_METHODS
    | words("""
        grad grad_fn requires_grad detach numel nelement narrow unsqueeze permute contiguous
        is_contiguous is_meta is_sparse is_leaf data_ptr element_size untyped_storage dim
        ndimension is_floating_point masked_fill index_select unbind record_stream get_device
        retain_grad log_softmax softmax clamp masked_select addcmul topk
    """)
)
TENSOR_METHODS = (
    METADATA
    | ALIASING
    | UNARY
    | BROADCASTING
    | SHAPE_KEEPING
    | REDUCTIONS
    | PRODUCTS
    | COMPARISONS
    | TENSOR_ONLY - {"retain_grad"}
    | words("""
        clone new repeat repeat_interleave gather scatter argmax argmin sort argsort nonzero flip
        roll diag inverse where multinomial bernoulli to_sparse sparse_mask outer trace unique
    """)
)

COLLECTIVES = words("""
    all_reduce broadcast reduce all_gather all_gather_into_tensor reduce_scatter gather scatter
    reduce_scatter_tensor all_to_all all_to_all_single recv irecv
""")
# These write without touching the version counter.
UNVERSIONED_COLLECTIVES = words("all_reduce broadcast")

RECURRENT_LAYERS = words("RNN LSTM GRU")
CELLS = words("RNNCell GRUCell LSTMCell")
CONTAINER_LAYERS = words("""
    Sequential ModuleList ModuleDict DataParallel DistributedDataParallel
""")
ACTIVATION_LAYERS = words("ReLU Tanh Sigmoid GELU SiLU ELU LeakyReLU Softplus")
PARAMETER_MEMBERS = words("""
    weight bias weight_g weight_v weight_orig in_proj_weight in_proj_bias bias_k bias_v
""")
BUFFER_MEMBERS = words("running_mean running_var num_batches_tracked")

# Python's own callables that keep no argument and write to none.
PURE_BUILTINS = words("""
    abs all any bool complex divmod float format getattr hasattr hash id int isinstance len max
    min pow print range repr round slice str sum type
""")
SEQUENCE_BUILTINS = words("list tuple set sorted reversed iter zip enumerate dict next")
