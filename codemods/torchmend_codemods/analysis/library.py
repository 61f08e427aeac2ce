"""What calls of builtins, numpy and torch give, as values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.ir import ANY, Kind, Op, definitions
from torchmend_codemods.analysis.torch_ops import Operation, words
from torchmend_codemods.analysis.values import (
    NUMBER,
    TENSORS,
    TRAITS,
    UNKNOWN,
    Atom,
    Inside,
    Is,
    Layer,
    Outside,
    Value,
    arithmetic,
    holding,
    item,
    leaves,
)

Evaluate = Callable[[Op], Value]

# They give a container of what their last argument holds.
COLLECTING = words(
    "list tuple set frozenset sorted reversed iter filter map dict collections.OrderedDict "
    "collections.deque tqdm.tqdm tqdm.auto.tqdm itertools.cycle"
)
# They give one of the things that their arguments are or hold.
CHOOSING = words("next max min sum abs")
PASSING = words("copy.copy copy.deepcopy typing.cast")
JOINING = words("zip enumerate itertools.chain")
ITERATING = COLLECTING | JOINING | CHOOSING - {"abs"}
_UNPICKLING = words("pickle.load pickle.loads joblib.load dill.load cloudpickle.loads")
_MAPPINGS = words("dict collections.OrderedDict")
_PAIRING = words("zip enumerate items list sorted reversed filter")
CONTAINER_METHODS = words("items values keys get pop setdefault copy popleft get_nowait")
NUMBER_FUNCTIONS = words("len int float bool round isinstance hasattr range")
RECORDS = words(
    "UserDict UserList UserString SimpleNamespace Namespace ArgumentParser namedtuple NamedTuple "
    "MNIST FashionMNIST CIFAR10 CIFAR100 SVHN BatchEncoding BatchFeature"
)
_ON_NUMBERS = words(
    "sqrt log log2 log10 exp power prod abs sin cos floor ceil minimum maximum clip"
)
_INTEGER_DTYPE = re.compile(
    r"int|bool|torch\.(?:u?int\d*|long|short|bool|.*(?:Long|Int|Byte|Bool)Tensor)"
)
_INTEGER_RESULTS = torch_ops.COMPARISONS | words(
    "long int short char byte bool argmax argmin argsort randint randperm arange nonzero "
    "bincount argwhere bucketize count_nonzero multinomial one_hot searchsorted isin any all"
)
_TRAITS_BY_NAME = {
    **dict.fromkeys(("UninitializedParameter", "UninitializedBuffer"), Is.LAZY),
    **dict.fromkeys(("fully_shard", "distribute_tensor", "parallelize_module"), Is.SHARDED),
    **dict.fromkeys(("distribute_module", "from_local"), Is.SHARDED),
    **dict.fromkeys(("view_as_complex", "complex", "polar", "cfloat", "cdouble"), Is.COMPLEX),
    **dict.fromkeys(words("fft fft2 fftn rfft rfft2 rfftn ifft ifft2 ifftn ihfft"), Is.COMPLEX),
    **dict.fromkeys(("stft", "eigvals", "eig", "conj", "_neg_view"), Is.COMPLEX),
    **dict.fromkeys(("from_numpy", "half", "double", "bfloat16", "frombuffer"), Is.FOREIGN),
}
_KEPT_BY_VIEWS = frozenset({Is.INTEGER, Is.INFERENCE})


def iterated(dotted: str, call: Op) -> tuple[Op, ...]:
    """The arguments whose items a function of `ITERATING` takes."""
    given = call.args[1:]
    if dotted in ("max", "min") and given[1:]:
        return ()
    if dotted in JOINING and dotted != "enumerate":
        return given
    return given[-1:] if dotted == "filter" else given[:1]


def callback(dotted: str, call: Op) -> Op | None:
    """The argument that a function of `ITERATING` calls, and does not hand on."""
    is_first = dotted == "filter" or (dotted == "iter" and len(call.args) == 3)
    if is_first and call.args[1:]:
        return call.args[1]
    return call.keywords.get("key") if dotted == "sorted" else None


def traits_of_call(name: str, keywords: dict[str, Op], value: Evaluate) -> set[Atom]:
    """What the name of a call, and its `dtype` and `sparse`, say of the result."""
    found: set[Atom] = {_TRAITS_BY_NAME[name]} if name in _TRAITS_BY_NAME else set()
    if name.startswith("Lazy"):
        found.add(Is.LAZY)
    if name.startswith(("quantize_per_", "_make_per_", "_empty_affine_", "empty_quantized")):
        found.add(Is.QUANTIZED)
    is_sparse = "sparse" in keywords and keywords["sparse"].literal is not False
    if is_sparse or name.startswith(("to_sparse", "sparse_")):
        found.add(Is.SPARSE)
    if "dtype" in keywords:
        found |= _of_dtype(keywords["dtype"], value)
    return found


def _of_dtype(dtype: Op, value: Evaluate) -> set[Atom]:
    if dtype.kind is Kind.ATTRIBUTE and dtype.name == "dtype":
        return set(value(dtype.args[0]) & {Is.INTEGER, Is.COMPLEX, Is.FOREIGN})
    found: set[Atom] = set()
    for atom in value(dtype):
        name = atom.name if isinstance(atom, Outside) else ""
        if _INTEGER_DTYPE.fullmatch(name):
            found.add(Is.INTEGER)
        elif name.startswith(("torch.complex", "torch.cfloat", "torch.cdouble")):
            found.add(Is.COMPLEX)
        elif not name.endswith((".float", ".float32", ".FloatTensor")) and atom is not Is.NONE:
            found.add(Is.FOREIGN)
    return found


def operation_result(operation: Operation, value: Evaluate) -> set[Atom]:
    name, letters = operation.name, operation.letters
    if name == "numpy":
        return {Is.ARRAY}
    if "t" not in letters and "q" not in letters:
        return {Is.NUMBER if name in torch_ops.METADATA else Is.UNKNOWN}
    subject = value(operation.subject) if operation.subject else frozenset()
    found = traits_of_call(name, operation.keywords, value)
    if name not in torch_ops.CASTS and name not in ("to_dense", "dequantize", "int_repr"):
        found |= subject & TRAITS - (set() if operation.aliases else _KEPT_BY_VIEWS) - {Is.LAZY}
        found |= subject & {Is.INTEGER} if name in ("clone", "sum", "cumsum") else set()
    if name == "type" and operation.operands[1:]:
        found = found - {Is.FOREIGN} | _of_dtype(operation.operands[1], value)
    if name == "to":
        named = [op for op in operation.operands[1:] if op.name.startswith(("int", "uint", "long"))]
        found |= {atom for op in named for atom in _of_dtype(op, value)}
    if name in ("to", "type_as"):
        found |= {atom for op in operation.operands[1:] for atom in value(op) & {Is.INTEGER}}
    data = operation.inputs[name == "full" :][:1] if name in ("tensor", "full") else ()
    if name in _INTEGER_RESULTS or any(map(_holds_integers, data)):
        found |= set() if "dtype" in operation.keywords else {Is.INTEGER}
    if name in ("tensor", "as_tensor") and operation.subject and "dtype" not in operation.keywords:
        is_numpys = Is.ARRAY in leaves(subject) or _is_numpy_scalar(operation.subject, value)
        found |= {Is.FOREIGN} if is_numpys else set()
    if "q" in letters:
        found |= holding({Is.TENSOR})
    if "t" in letters:
        found.add({"Parameter": Is.PARAMETER, "Buffer": Is.BUFFER}.get(name, Is.TENSOR))
    return found


def _is_numpy_scalar(data: Op, value: Evaluate) -> bool:
    """Whether it is the like of `np.log(2)`, which has double precision, or holds one."""
    if data.kind in (Kind.COLLECT, Kind.OPERATOR):
        return any(_is_numpy_scalar(each, value) for each in data.args)
    called = value(data.args[0]) if data.kind is Kind.CALL else ()
    return any(isinstance(atom, Outside) and atom.name.startswith("numpy.") for atom in called)


def _holds_integers(data: Op | None) -> bool:
    if data and data.name == "mul" and data.args and data.args[0].kind is Kind.COLLECT:
        data = data.args[0]  # As in `[0] * n`.
    while data and data.kind is Kind.COLLECT and data.args:
        if any(type(each.literal) is float for each in data.args):
            return False
        data = data.args[0]
    return data is not None and type(data.literal) in (int, bool)


def outside_result(dotted: str, call: Op, value: Evaluate) -> Iterable[Atom]:
    """What a call of something outside the project gives, other than a tensor operation."""
    given, name = call.args[1:], dotted.rpartition(".")[2]
    if dotted.startswith("torch."):
        return _torch_result(dotted, name, call, value)
    if dotted.startswith("torchvision.") and name == "FrozenBatchNorm2d":
        return {Layer(name)}
    if dotted.startswith(("numpy.", "scipy.")):
        if name in _ON_NUMBERS and given:
            return arithmetic(value(given[0]), NUMBER) - {Is.TENSOR} | (
                {Is.ARRAY} if not value(given[0]).isdisjoint(TENSORS) else set()
            )
        is_number = dotted.startswith("numpy.random.") and not given and name[0].islower()
        return {Is.NUMBER if is_number and name != "default_rng" else Is.ARRAY}
    if dotted == "pow" and given:
        return arithmetic(value(given[0]), value(given[-1]))
    if dotted in NUMBER_FUNCTIONS or dotted.startswith(("math.", "random.uniform")):
        return NUMBER
    if dotted == "complex" or dotted.startswith("cmath."):
        return {Is.NUMBER, Is.COMPLEX}
    if dotted in ("str", "repr") or dotted.startswith("os.path."):
        return {Is.TEXT}
    if name in RECORDS or dotted.startswith(("pandas.", "PIL.", "sklearn.")):
        return {Is.RECORD}
    if dotted == "collections.defaultdict" and given and given[0].name in ("int", "float"):
        return {Is.UNKNOWN, *holding(NUMBER)}
    if dotted in _UNPICKLING:
        return {Is.UNKNOWN, Is.FOREIGN}
    if dotted in PASSING and given:
        return value(given[-1 if name == "cast" else 0])
    if dotted in COLLECTING:
        keyed = call.keywords.items() if dotted in _MAPPINGS else ()
        found = {atom for key, op in keyed for atom in holding(value(op), key)}
        for source in iterated(dotted, call):
            held = item(value(source))
            found |= holding(_mapped(source, held) if dotted in _MAPPINGS else held)
        return found | {Is.CONTAINER}
    if dotted in CHOOSING and given:
        items = item(value(given[0])) if name == "next" or len(given) == 1 else value(given[0])
        return {*items, *(atom for op in given[1:] for atom in value(op))}
    if dotted in JOINING:
        if name == "chain":
            return holding(atom for op in given for atom in item(value(op)))
        columns = [NUMBER] * (name == "enumerate") + [frozenset(item(value(op))) for op in given]
        keys = ["*" if op.name == "*" else str(n) for n, op in enumerate((call, *given))]
        return holding(a for key, c in zip(keys, columns, strict=False) for a in holding(c, key))
    return UNKNOWN


def _mapped(source: Op, items: set[Atom]) -> set[Atom]:
    """The values of `dict(source)`. A mapping has them as its items, and all else has pairs."""
    made = definitions(source)
    spelled = {(op.args[0] if op.kind is Kind.CALL else op).name for op in made}
    if spelled <= {"dict", "OrderedDict", "state_dict"}:
        return items
    inner = {atom for atom in items if isinstance(atom, Inside)}
    found = items - inner - {Is.CONTAINER} | item(inner, "1")
    is_paired = spelled <= _PAIRING or all(op.method.startswith("named_") for op in made)
    is_paired = is_paired and all(atom.key != ANY for atom in inner)
    return found if is_paired or not inner else found | inner | UNKNOWN


def _torch_result(dotted: str, name: str, call: Op, value: Evaluate) -> Iterable[Atom]:
    given = [value(op) for op in call.inputs[1:]]
    found = traits_of_call(name, call.keywords, value).union(*(each & TRAITS for each in given))
    if name.startswith("pack_") or name == "PackedSequence":
        return {Is.PACKED}
    if name == "pad_packed_sequence" or dotted == "torch.autograd.grad":
        return holding({Is.TENSOR})
    if Is.QUANTIZED in found and name[0] == "_":
        return {Is.TENSOR, Is.QUANTIZED}
    if name in ("pad_sequence", "parameters_to_vector", "_flatten_dense_tensors"):
        return found | {Is.TENSOR}
    if name.startswith("Uninitialized"):
        return found | {Is.PARAMETER}
    if dotted.startswith("torch.optim.") and name[0].isupper():
        return {Is.RECORD}
    if name == "DataLoader":
        # Python's floats are collated in double precision.
        return holding(UNKNOWN if "collate_fn" in call.keywords else {Is.TENSOR, Is.FOREIGN})
    if name in ("weight_norm", "spectral_norm", "compile", "script", "trace", "fully_shard"):
        return found.union(*given[:1])
    is_pretrained = name == "from_pretrained"
    if dotted.startswith("torch.nn.") and (name[0].isupper() or is_pretrained):
        name = "Embedding" if is_pretrained else name
        if name in torch_ops.LAYER_CONTAINERS | torch_ops.LAYER_WRAPPERS:
            parts = frozenset().union(*given)
            inner = parts if name == "Sequential" or "Parallel" in name else item(parts)
            found |= holding({*inner, *item(inner)} - {Is.UNKNOWN}) - {Is.CONTAINER}
        return found | {Layer(name, _is_varied(name, call))}
    if dotted == "torch.load":
        return {Is.UNKNOWN, Is.FOREIGN}
    return {Is.UNKNOWN} | (found & {Is.SHARDED})


def is_layer(dotted: str) -> bool:
    """Whether it names a module of torch's that has a forward pass of its own."""
    name = dotted.rpartition(".")[2]
    is_other = name.startswith(("Module", "Parameter", "Uninitialized", "Buffer", "Packed"))
    return dotted.startswith("torch.nn.") and name[0].isupper() and not is_other


def _is_varied(layer: str, call: Op) -> bool:
    if layer.endswith("Loss"):
        flags = [call.keywords.get(name) for name in ("reduction", "reduce", "**")]
        return any(flag and flag.literal not in ("mean", "sum", True) for flag in flags)
    if layer == "Embedding":
        limit = call.argument(3, "max_norm") or call.keywords.get("**")
        return limit is not None and limit.literal is not None
    takes_number = layer in ("LeakyReLU", "ELU", "CELU") or "Dropout" in layer
    flags = [*map(call.keywords.get, ("inplace", "**")), *call.args[1 + takes_number :][-1:]]
    is_possible = bool(re.search("(?<!P)[RE]e?LU|SiLU|Dropout|Hard|Mish|Threshold", layer))
    return is_possible and any(flag and flag.literal in (True, ...) for flag in flags)


def layer_result(layer: Layer, given: Value, packs: bool) -> Iterable[Atom]:
    """What calling one of torch's layers on `given` gives."""
    if layer.name in torch_ops.RECURRENT_LAYERS:
        is_packed = Is.PACKED in given or (packs and Is.UNKNOWN in given)
        output = {Is.PACKED} if is_packed else set()
        output |= {Is.TENSOR} if not given.isdisjoint(TENSORS | UNKNOWN) else set()
        return holding(output, "0") | holding({Is.TENSOR, *holding({Is.TENSOR})}, "1")
    is_passing = layer.name in ("Identity", "Sequential") and Is.PACKED in given
    return {Is.TENSOR, *[Is.PACKED] * is_passing}


def may_alias_input(called: Value) -> bool:
    """Whether a call of such layers may give back its argument, or a view of that."""
    layers = [atom for atom in leaves(called) if isinstance(atom, Layer)]
    names = {layer.name for layer in layers}
    if "Sequential" in names and not names.isdisjoint(torch_ops.PLAIN_LAYERS):
        return False
    return any(
        _PASSING_LAYER.search(name) or (is_varied and name != "Embedding" and "Loss" not in name)
        for name, is_varied in layers
    )


def annotated(name: str) -> Atom | None:
    """What a name in an annotation stands for."""
    if name.endswith("Tensor") or name == "Variable":
        return Is.TENSOR
    return _ANNOTATIONS.get(name)


_PASSING_LAYER = re.compile("Identity|Dropout|[Ff]latten")
_ANNOTATIONS: dict[str, Atom] = {
    "Parameter": Is.PARAMETER,
    "Module": Is.MODULE,
    "str": Is.TEXT,
    "None": Is.NONE,
    "float": Is.NUMBER,
    "int": Is.NUMBER,
    "bool": Is.NUMBER,
    "ndarray": Is.ARRAY,
    "PackedSequence": Is.PACKED,
    "Namespace": Is.RECORD,
}
