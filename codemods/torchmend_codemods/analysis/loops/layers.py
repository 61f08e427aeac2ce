"""What a call that is no tensor operation runs, where all of that is in sight."""

from __future__ import annotations

from torchmend_codemods.analysis import torch_ops
from torchmend_codemods.analysis.calls import Call
from torchmend_codemods.analysis.ir import Function, Kind, Op, identity, uses
from torchmend_codemods.analysis.loops.callers import passed
from torchmend_codemods.analysis.loops.sizes import Sizes
from torchmend_codemods.analysis.program import Program
from torchmend_codemods.analysis.torch_ops import words
from torchmend_codemods.analysis.values import (
    Inside,
    Is,
    Layer,
    Method,
    Value,
    is_open,
    item,
    kinds,
)

_RECURRENT = torch_ops.RECURRENT_LAYERS | words("RNNCell GRUCell LSTMCell")
_ACTIVATIONS = words("Tanh Sigmoid ReLU GELU SiLU ELU LeakyReLU Softplus Softmax LogSoftmax")
# The second argument of the constructor, which is the size of the result's last dimension.
WIDTHS = dict.fromkeys(_RECURRENT, "hidden_size")
WIDTHS |= {"Linear": "out_features", "Embedding": "embedding_dim"}
SAME_SHAPE = _ACTIVATIONS | words("Dropout Identity LayerNorm BatchNorm1d BatchNorm2d")
WEIGHTED = torch_ops.PLAIN_LAYERS | _RECURRENT
# They give a new tensor, unless they were told to work in place.
COMPUTING = WEIGHTED | _ACTIVATIONS
_WRITING = ("BatchNorm", "InstanceNorm", "Embedding")
_HARMLESS_DECORATORS = words("staticmethod classmethod script script_method export")


def name_of(program: Program, built: Op) -> str:
    """The class of torch's layer that this call builds."""
    namespace, _, name = program.symbols.callee(built).rpartition(".")
    return name if namespace == "torch.nn" else ""


def writes_itself(program: Program, layer: Layer) -> bool:
    """Whether a call may change its own tensors: statistics, long rows or singular vectors."""
    is_normed = bool(program.project.mentioning("spectral_norm"))
    return is_normed or any(word in layer.name for word in _WRITING)


def is_fixed_sequence(program: Program, sizes: Sizes, built: Op) -> bool:
    """Whether this builds a `Sequential` to which nothing adds layers."""
    if name_of(program, built) != "Sequential" or program.project.mentioning("add_module"):
        return False
    if not built.args[1:]:  # It is made to be filled, if only by code out of sight.
        return False
    fields = [user.name for user in built.users if user.kind is Kind.STORE_ATTRIBUTE]
    text = built.function.module.text
    is_extended = sizes.resizes(built) or any(f".{name}." in text for name in fields)
    return not is_extended and _holds_known_layers(program, built)


def _holds_known_layers(program: Program, built: Op) -> bool:
    """Whether its class adds only layers that are in sight, and hands it to no helper."""
    stores = [user for user in built.users if user.kind is Kind.STORE_ATTRIBUTE]
    owners = ((program.classes.class_of_self(op.args[0]), op.name) for op in stores)
    loads = [op for cls, name in owners if cls for op in program.classes.fields(cls, name)]
    for user, used in (use for op in (built, *loads) for use in uses(op)):
        if user.kind is Kind.STORE_ITEM and is_open(program.local_value(user.stored)):
            return False
        if user.kind is Kind.CALL and used is not user.args[0] and not program.symbols.callee(user):
            return False
    return True


def chains(program: Program, sizes: Sizes, call: Op) -> list[list[Layer]] | None:
    """For a call of torch's own layers: each run of layers that it may be."""
    value = _callee(program, sizes, call)
    built = sizes.resolve(call.args[0]).op
    if is_fixed_sequence(program, sizes, built):
        parts = [_plain(kinds(passed(program, each))) for each in built.args[1:]]
        held = {a.atom for a in value if isinstance(a, Inside)} - {Is.MODULE}
        if all(len(each) == 1 for each in parts) and held == {each[0] for each in parts}:
            return [[each[0] for each in parts]]
    return [[layer] for layer in _plain(value)] or None


def _plain(value: Value) -> list[Layer]:
    holders = torch_ops.LAYER_CONTAINERS | torch_ops.LAYER_WRAPPERS
    found = [atom for atom in value if isinstance(atom, Layer) and atom.name not in holders]
    return found if len(found) == len(value) else []


def functions(program: Program, sizes: Sizes, call: Op) -> list[Call] | None:
    """For a call of the project's own code: each function that it may run."""
    found = program.all_callees(call, _callee(program, sizes, call))
    decorators = {op.name.rpartition(".")[2] for each in found for op in each.function.decorators}
    is_other = any(each.function.is_generator or each.this is call for each in found)
    return found if decorators <= _HARMLESS_DECORATORS and not is_other else None


def is_code(callee: Value) -> bool:
    """Whether a call of it runs plain functions, which have no hooks and are no layers."""
    return all(isinstance(atom, (Function, Method)) for atom in callee)


def _callee(program: Program, sizes: Sizes, call: Op) -> Value:
    value = _declared_callee(program, sizes, call)
    return value if is_code(value) or not sizes.surgery.swaps_layers else frozenset()


def _declared_callee(program: Program, sizes: Sizes, call: Op) -> Value:
    callee = identity(call.args[0])
    is_replaced = callee.kind is Kind.ATTRIBUTE and program.classes.is_replaced(callee.name)
    if is_replaced or program.may_be_exchanged(callee):
        return frozenset()
    if callee.kind in (Kind.ELEMENT, Kind.ITEM):
        built = sizes.resolve(callee.args[0]).op
        if name_of(program, built) == "ModuleList":
            given = [item(passed(program, each)) for each in built.args[1:]]
            if not any({Is.UNKNOWN, Is.MODULE} & each for each in given):
                known = kinds(program.local_value(callee)) - {Is.MODULE}
                return known if _holds_known_layers(program, built) else frozenset()
    source = sizes.resolve(callee).op
    return kinds(passed(program, source if source.kind is Kind.PARAMETER else callee))
