"""Derives analysis/torch_ops.txt from the installed torch, by its schemas and by trying each call.

Run this file to write the table again. test_torch_ops.py holds the table against it.
"""

import functools
import re
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

TABLE = Path(__file__).parent.parent / "codemods/torchmend_codemods/analysis/torch_ops.txt"
HEADER = "# Written by tests/derive_operations.py. torch_ops.py explains the letters.\n"
ORDER = "mtqvwsrdke"

# Backend entry points, which abort on arguments that they do not expect.
NOT_TRIED = re.compile(
    r"^_|cudnn|miopen|mkldnn|fbgemm|quantize|native_|batch_norm_|^set_|^sym_|backward|_cell$"
    r"|^(lstm|gru|rnn_\w+|from_file|share_memory_|record_stream|resize_\w*|embedding_\w+)$"
)
# What the calls cannot show: it takes another device, another dtype, or another library.
BY_HAND = {
    **dict.fromkeys(("cuda", "xpu", "pin_memory", "type"), "tvdk"),
    **dict.fromkeys(("as_tensor", "asarray"), "tvd"),
    **dict.fromkeys(("from_numpy", "from_dlpack", "frombuffer"), "tv"),
    **dict.fromkeys(("half", "bfloat16", "cfloat", "cdouble", "chalf", "as_subclass"), "tvd"),
    **dict.fromkeys(("long", "int", "short", "char", "byte", "bool"), "tv"),
    **dict.fromkeys(("new_tensor", "tensor", "linspace", "logspace", "range", "one_hot"), "t"),
    **dict.fromkeys(("new", "new_full", "new_empty_strided"), "tk"),
    **dict.fromkeys(("to_sparse", "to_sparse_coo", "to_sparse_csr"), "tvdk"),
    **dict.fromkeys(("to_sparse_csc", "to_sparse_bsr", "to_sparse_bsc"), "tvdk"),
    "sparse_coo_tensor": "tsrd",
    **dict.fromkeys(("resize_", "resize_as_", "set_", "share_memory_"), "tvwk"),
    **dict.fromkeys(("untyped_storage", "storage", "numpy"), "v"),
    **dict.fromkeys(("_values", "_indices"), "tv"),
    **dict.fromkeys(("resize", "resize_as", "dequantize"), "tvsrd"),
    "scaled_dot_product_attention": "tsrdk",  # The fused kernels need four dimensions.
}


def argument_lists(dtype):
    """Yields fresh arguments, so that one call cannot affect the next."""

    def tensor(*shape):
        return (torch.rand(shape) + 0.25).to(dtype).requires_grad_().clone()

    def x():
        return tensor(2, 2)

    def index():
        return torch.tensor([0, 1])

    def grid():
        return torch.tensor([[0, 1], [1, 0]])

    def mask():
        return grid().bool()

    def vector():
        return tensor(2)

    def batch():
        return tensor(2, 2, 2)

    def image():
        return tensor(2, 2, 2, 2)

    def pair():
        return [x(), x()]

    makers = [
        *[(x,), (x, x), (x, x, x), (x, 0), (x, 1), (x, 2), (x, 0.5), (x, 0, 1), (x, 0, 0, 1)],
        *[(x, 0.2, 0.8), (x, x, 0.5), (x, 2, 0, 1.0), (x, (2, 2)), (x, (1, 0)), (x, (2,))],
        *[(x, 0, index), (x, 0, grid), (x, 0, index, x), (x, 0, grid, x), (x, 0, index, 0.5)],
        *[(x, mask), (x, mask, 0.5), (x, mask, x), (mask, x, x), (x, index), (index, x)],
        *[(x, vector), (vector, vector), (vector,), (batch, batch), (batch, batch, batch)],
        *[(image,), (image, image), (image, 1), (image, 2), (pair,), (pair, 0), (x, 0.0, False)],
        *[("ij->ji", x), ("ij,jk->ik", x, x), ((2, 2),), ((2, 2), 0.5), (2,), (0, 2, (2,))],
    ]
    for row in makers:
        yield [maker() if callable(maker) else maker for maker in row]


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) and value.layout is torch.strided else []


def storages(value):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(value)} - {0}


def tried(function, dtype):
    """The letters that each successful call shows. `K` is a result of another dtype."""
    for arguments in argument_lists(dtype):
        saved, given = [], tensors_in(arguments)
        versions = [tensor._version for tensor in given]

        def pack(tensor, saved=saved):
            saved.append(tensor.detach())
            return saved[-1]

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                result = function(*arguments)
        except Exception:
            continue
        made = tensors_in(result)
        shown = {
            "t": isinstance(result, torch.Tensor),
            "q": bool(made) and not isinstance(result, torch.Tensor),
            "v": storages(result) & storages(arguments),
            "w": versions != [tensor._version for tensor in given],
            "s": storages(saved) & storages(arguments),
            "r": storages(saved) & storages(result),
            "d": any(tensor.requires_grad for tensor in made),
            "K": not made or not given or made[0].dtype != dtype,
        }
        yield {letter for letter, holds in shown.items() if holds}


def from_schemas(name):
    packet, letters = getattr(torch.ops.aten, name, None), set()
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():
        operator = getattr(packet, overload)
        schema = operator._schema
        types = [str(each.type) for each in (*schema.arguments, *schema.returns)]
        if any(argument.is_out for argument in schema.arguments) or "Tensor" not in "".join(types):
            continue
        results = [str(result.type) for result in schema.returns]
        first = (
            schema.arguments[0].alias_info if types[0] == "Tensor" and schema.arguments else None
        )
        shown = {
            "t": results == ["Tensor"],
            "q": results != ["Tensor"] and "Tensor" in "".join(results),
            "v": first,
            "w": first and first.is_write,
            "e": torch.Tag.pointwise in operator.tags,
        }
        letters |= {letter for letter, holds in shown.items() if holds}
    return letters


def describe(name):
    functions = [getattr(owner, name, None) for owner in (torch.Tensor, torch, F)]
    letters = from_schemas(name) | ({"m"} if callable(functions[0]) else set())
    if name in BY_HAND:
        return letters | set(BY_HAND[name])
    usable = [] if NOT_TRIED.search(name) else filter(callable, functions)
    calls = [
        shown
        for function in usable
        for dtype in (torch.float32, torch.float64)
        for shown in tried(function, dtype)
    ]
    if not calls:
        return letters | (set("srd") if letters & set("tq") else set())
    letters = letters.union(*calls)
    return letters - {"K"} if "K" in letters else letters | {"k"}


@functools.cache
def derive():
    methods = {name for name in dir(torch.Tensor) if callable(getattr(torch.Tensor, name))}
    functions = {name for name in dir(torch) if from_schemas(name)}
    layers = {name for name, value in vars(F).items() if callable(value) and name.islower()}
    functions -= {"random"}  # A module.
    names = sorted({n for n in methods | functions | layers if n[0] != "_"} | set(BY_HAND))
    with warnings.catch_warnings(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        table = {name: "".join(sorted(describe(name), key=ORDER.index)) for name in names}
    return {name: letters for name, letters in table.items() if letters}


if __name__ == "__main__":
    TABLE.write_text(HEADER + "".join(f"{name} {flags}\n" for name, flags in derive().items()))
