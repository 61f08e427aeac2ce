"""What calls into PyTorch, numpy and the standard library return."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable

from torchmend_codemods.analysis import vocabulary as vocab
from torchmend_codemods.analysis.code import syntax
from torchmend_codemods.analysis.tensors import values
from torchmend_codemods.analysis.tensors.values import (
    Kind,
    Role,
    Value,
    join,
    made,
    record,
    sequence,
)
from torchmend_codemods.analysis.vocabulary import is_torch, words

Evaluate = Callable[[ast.expr], Value]

_ARRAY_LIBRARIES = words("numpy scipy pandas cupy xarray sklearn")
_OPAQUE_STANDARD = words("pickle functools operator random importlib weakref collections queue")
_SCALAR_METHODS = words("item size dim numel nelement ndimension element_size")
_TORCH_FUNCTIONS = vocab.TENSOR_METHODS - vocab.METADATA | words(
    "cat concat stack hstack vstack dstack normal block_diag kron meshgrid complex"
)
_WRAPS_NETWORK = words("compile script trace weight_norm spectral_norm")
_MEMBERS_OF_NETWORKS = {
    "parameters": values.PARAMETER,
    "buffers": values.TENSOR._replace(role=Role.BUFFER),
    "modules": values.NETWORK,
    "children": values.NETWORK,
}
_RETURNS_RECEIVER = vocab.CONVERSIONS | words("eval train apply copy values")
_MAKES_VIEW = vocab.VIEWS | vocab.SPLITS | words("reshape flatten _unflatten_dense_tensors")
_TENSOR_RESULTS = vocab.TENSOR_ONLY - vocab.METADATA


def is_torch_function(name: str) -> bool:
    """Whether `name` computes tensors from tensors."""
    known = is_torch(name) and name.rpartition(".")[2] in _TORCH_FUNCTIONS
    return known or name.startswith(("torch.nn.functional.", "torch.linalg.", "torch.fft."))


def external_call(name: str, call: ast.Call, evaluate: Evaluate) -> Value:
    package, last = name.partition(".")[0], name.rpartition(".")[2]

    def first() -> Value:
        given = syntax.argument(call, 0, "data")
        return evaluate(given) if given else values.NOTHING

    if package == "torch":
        return _torch_call(name, last, call, first, evaluate)
    if package == "builtins":
        return _builtin_call(last, call, first, evaluate)
    if name in ("copy.deepcopy", "copy.copy"):
        original = first()
        return original._replace(origins=frozenset([call])) if last == "deepcopy" else original
    if name == "typing.cast" and len(call.args) == 2:
        return evaluate(call.args[1])
    if name == "itertools.chain":
        return sequence(join(iterate(evaluate(given)) for given in call.args))
    if name in ("collections.OrderedDict", "collections.defaultdict") and not call.args[1:]:
        return sequence(values.UNKNOWN if call.args else values.NOTHING, "dict")
    if last in ("namedtuple", "NamedTuple"):
        return values.OTHER._replace(name="class")
    if package in _ARRAY_LIBRARIES:
        return values.ARRAY
    if package == "math":
        return values.SCALAR
    if package in sys.stdlib_module_names:
        return values.UNKNOWN if package in _OPAQUE_STANDARD | {"itertools"} else values.OTHER
    return values.DOUBTFUL if last[:1].isupper() else values.UNKNOWN


def _torch_call(
    name: str, last: str, call: ast.Call, first: Callable[[], Value], evaluate: Evaluate
) -> Value:
    if last in vocab.FACTORIES or last in vocab.LIKE_FACTORIES:
        return made(Role.CREATED, call)
    if "Parameter" in last and not last.endswith(("List", "Dict")):
        return made(Role.PARAMETER, call)._replace(origins=first().origins | {call})
    if last.startswith("Parameter"):
        return sequence(values.PARAMETER, "dict" if last.endswith("Dict") else "")
    if "pack" in last.lower() and ".rnn." in name:
        return values.TENSOR if last.startswith(("pad_", "unpack")) else values.PACKED
    if last in ("from_numpy", "as_tensor"):
        return values.TENSOR
    if last in vocab.ALIASING or name.startswith("torch.nn.init."):
        source = first().innermost()
        source = source.item() if last in _MAKES_VIEW else source
        return source if source.kind is Kind.TENSOR else values.TENSOR
    if last in _WRAPS_NETWORK and name != "torch.trace":
        return first()
    if name.startswith("torch.nn.") and last[:1].isupper():
        return _layer(last, call, evaluate)
    if name == "torch.autograd.grad":
        return sequence(values.GRADIENT._replace(is_view=True))
    if is_torch_function(name):
        return made(Role.COMPUTED, call)
    return values.OTHER if last[:1].isupper() else values.UNKNOWN


def _layer(name: str, call: ast.Call, evaluate: Evaluate) -> Value:
    origins: frozenset[ast.expr] = frozenset([call])
    if name not in vocab.CONTAINER_LAYERS:
        return Value(Kind.NETWORK, name, origins=origins)
    given = call.args[:1] if name.endswith("Parallel") else call.args
    parts = [part.item() if part.kind is Kind.CONTAINER else part for part in map(evaluate, given)]
    known = parts and all(part.origins for part in parts)
    origins = origins.union(*(part.origins for part in parts)) if known else frozenset()
    return Value(Kind.NETWORK, name, items=tuple(parts), origins=origins)


def _builtin_call(
    name: str, call: ast.Call, first: Callable[[], Value], evaluate: Evaluate
) -> Value:
    if name in ("list", "tuple", "set", "sorted", "reversed", "iter"):
        return sequence(iterate(first()))
    if name == "filter" and len(call.args) == 2:
        return sequence(iterate(evaluate(call.args[1])))
    if name == "zip" and not any(isinstance(given, ast.Starred) for given in call.args):
        return sequence(record(*(iterate(evaluate(given)) for given in call.args)))
    if name == "enumerate":
        return sequence(record(values.SCALAR, iterate(first())))
    if name == "dict":
        pairs = first()
        item = pairs.item() if pairs.name == "dict" else pairs.item().item(1)
        return sequence(values.UNKNOWN if call.keywords else item, "dict")
    if name in ("next", "sum", "max", "min", "abs"):
        several = name in ("max", "min") and len(call.args) > 1
        return join(map(evaluate, call.args)) if several else _element(first())
    if name == "range":
        return sequence(values.SCALAR)
    if name in ("int", "float", "len", "bool", "round"):
        return values.SCALAR
    return values.OTHER if name in ("str", "open", "bytes", "memoryview") else values.UNKNOWN


def _element(value: Value) -> Value:
    return value if value.kind is Kind.SCALAR else iterate(value)


def iterate(value: Value) -> Value:
    return values.UNKNOWN if value.name == "dict" else value.item()


def method_result(receiver: Value, name: str, call: ast.Call, evaluate: Evaluate) -> Value:
    """The result of a method that the project does not define."""
    if receiver.kind is Kind.CONTAINER:
        return _container_method(receiver, name, call, evaluate)
    if name == "numpy" or (receiver.kind is Kind.ARRAY and name != "item"):
        return values.ARRAY
    if name in _SCALAR_METHODS:
        return values.SCALAR
    if receiver.kind is not Kind.TENSOR:
        if found := _network_method(receiver, name):
            return found
        if name in _RETURNS_RECEIVER or (name == "clone" and receiver.may_be_tensor):
            return receiver
        if name == "items" and receiver.is_unknown:
            return sequence(record(values.UNKNOWN, values.UNKNOWN))
        if name == "parse_args":
            return values.OTHER
        if receiver.kind is Kind.NOTHING or name not in _TENSOR_RESULTS:
            return receiver if receiver.kind is Kind.NOTHING else values.UNKNOWN
        receiver = values.TENSOR._replace(role=receiver.role)
    if name in vocab.NEW_METHODS:
        return made(Role.CREATED, call)
    if name == "as_subclass" and call.args:
        return values.TENSOR._replace(scope=evaluate(call.args[0]).scope)
    if name in _MAKES_VIEW:
        return receiver.item()
    if name in vocab.ALIASING or name in vocab.VALUE_WRITES or name in vocab.RESHAPES:
        return receiver
    if name in vocab.METADATA:
        return values.OTHER
    return made(Role.COMPUTED, call) if name in vocab.TENSOR_METHODS else values.UNKNOWN


def _network_method(receiver: Value, name: str) -> Value | None:
    if name == "state_dict":
        return sequence(values.TENSOR._replace(origins=receiver.origins), "dict")
    member = _MEMBERS_OF_NETWORKS.get(name.removeprefix("named_"))
    if member is None or (member is values.NETWORK and receiver.kind is not Kind.NETWORK):
        return None
    if receiver.kind is Kind.NETWORK:
        member = member._replace(origins=receiver.origins)
    return sequence(record(values.OTHER, member) if name.startswith("named_") else member)


def _container_method(receiver: Value, name: str, call: ast.Call, evaluate: Evaluate) -> Value:
    if name == "items":
        return sequence(record(values.UNKNOWN, receiver.item()))
    if name == "values":
        return sequence(receiver.item())
    if name in ("get", "pop", "setdefault", "popleft"):
        return join([receiver.item(), *map(evaluate, call.args[1:])])
    # A name such as `weights` may stand for one tensor as well as for several.
    if name in vocab.TENSOR_METHODS:
        return method_result(receiver.innermost(), name, call, evaluate)
    return receiver if name == "copy" else values.UNKNOWN


def table(name: str, owner: str) -> Value | None:
    """The containers that modules and optimizers keep their tensors in."""
    buffers = sequence(_MEMBERS_OF_NETWORKS["buffers"], "dict")
    if name == "state" and "optim" in owner:
        return sequence(buffers, "dict")
    return {
        "param_groups": sequence(sequence(values.UNKNOWN, "dict")),
        "_parameters": sequence(values.PARAMETER, "dict"),
        "_buffers": buffers,
        "saved_tensors": sequence(values.TENSOR),
    }.get(name)


def annotated_external(name: str) -> Value:
    """An instance of the class that an annotation or `isinstance` names."""
    last = name.rpartition(".")[2]
    if last == "PackedSequence":
        return values.PACKED
    if is_torch(name):
        if last.endswith(("Tensor", "Variable", "Parameter")):
            return values.PARAMETER if last.endswith("Parameter") else values.TENSOR
        return Value(Kind.NETWORK, last) if name.startswith("torch.nn.") else values.OTHER
    package = name.partition(".")[0]
    if name in ("builtins.int", "builtins.float", "builtins.bool"):
        return values.SCALAR
    if package in ("typing", "builtins") or name.startswith("collections.abc."):
        return values.OTHER if last in ("str", "bytes") else values.UNKNOWN
    if package in _ARRAY_LIBRARIES:
        return values.ARRAY
    return values.OTHER if package in sys.stdlib_module_names else values.DOUBTFUL
