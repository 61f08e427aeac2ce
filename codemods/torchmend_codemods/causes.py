"""Why a site is held back. One cause is one decision for the maintainer."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    LIVE_GRAPH = (
        "write before a backward pass",
        "no pending backward pass needs the old values",
        "Move the write after the backward pass, or compute with a clone.",
    )
    IN_PASS = (
        "write in a forward pass or hook",
        "the module runs once per backward pass, and has not saved the tensor yet",
        "Move the write next to the optimizer step, or use torch.nn.utils.parametrize.",
    )
    GATHERING = (
        "frees or gathers parameters",
        "no graph or data-parallel wrapper holds the tensor meanwhile",
        "Keep .data, or resize the storage as FSDP does.",
    )
    MANY_CALLERS = (
        "too many callers to check",
        "no caller is between a forward pass and its backward pass",
        "Check the callers, or settle it with `torchmend trace`.",
    )
    SAVED_READ = (
        "saved for backward, then overwritten",
        "the backward pass does not need the value that was read",
        "Read a copy with .detach().clone(); today the gradient uses the overwritten values.",
    )
    LAYOUT = (
        "shape, dtype or device unknown",
        "the value has the tensor's shape, dtype, device and strides, and neither is shared",
        "Check the value, or settle it with `torchmend trace`.",
    )
    HELD_STORAGE = (
        "old storage kept elsewhere",
        "the dtype and device stay the same, and no DistributedDataParallel wraps the tensor",
        "Clone what is kept and use copy_, or accept set_.",
    )
    SHARING = (
        "shares or re-points storage",
        "the dtype and device stay the same, and no DistributedDataParallel wraps the tensor",
        "Accept set_ where it runs before any wrapper is built; `torchmend trace` can show that.",
    )
    RESIZING = (
        "changes the shape",
        "the dtype and device stay the same, and no DistributedDataParallel wraps the tensor",
        "Accept set_ where it runs before any wrapper is built, or assign a new nn.Parameter.",
    )
    CAST = (
        "casts or moves a tensor",
        "",
        "Use Module.to(...) on the owner, or assign a new tensor; copy_ and set_ cannot do this.",
    )
    AUTOGRAD_STATE = (
        "autograd state through .data",
        "",
        "Drop .data if the tensor's own state is meant; otherwise write the constant or delete it.",
    )
    SPECIAL_TENSOR = (
        "lazy, sparse, inference or subclass tensor",
        "the tensor is an ordinary, dense one",
        "Check which tensors arrive here, or settle it with `torchmend trace`.",
    )
    TRANSFORMED = (
        "traced, compiled or transformed code",
        "the code does not rely on how .data behaves under that transform",
        "Rewrite it, then compare the transformed results.",
    )
    SEEN_CONFLICT = (
        "seen to conflict in a trace",
        "what the trace saw does not matter",
        "Keep .data here, or change the code so that it cannot happen.",
    )
    MAYBE_SCALAR = (
        "index into what may be a scalar",
        "the tensor has no dimensions",
        "Use .item() on a scalar, and .detach()[0] otherwise.",
    )
    NO_EQUIVALENT = (
        "no sure equivalent",
        "the operand is a tensor or a number",
        "Rewrite the statement by hand.",
    )
    UNKNOWN_RECEIVER = (
        "unknown receiver",
        "",
        "Annotate it, list it under `tensors` or `not-tensors` in pyproject.toml, or trace a run.",
    )
    GRADIENT_CUT = (
        "gradient cut by a write through .data",
        "the gradient is meant to reach the stored values",
        "Stack the values if the gradient should flow; otherwise store value.detach().",
    )
    SHARED_PLACEHOLDER = (
        "placeholder used while it is filled",
        "",
        "Collect the values in a list, and stack what each use needs.",
    )
    CHUNKS = (
        "placeholder filled in chunks",
        "",
        "Collect the chunks in a list and join them with torch.cat.",
    )
    PARTIAL_SLOTS = (
        "placeholder filled in parts of slots",
        "",
        "Build each slot whole, or nest lists and stack twice.",
    )
    HALF_STACK = (
        "float16 placeholder under autocast",
        "autocast does not run in bfloat16 here",
        "Stack outside the autocast region.",
    )

    def __init__(self, title: str, assumption: str, advice: str) -> None:
        self.title, self.assumption, self.advice = title, assumption, advice


class Obstacle(NamedTuple):
    """The one thing that keeps a site from being safe."""

    cause: Cause
    detail: str
    fatal: bool = False  # The code shows that every rewrite would break.
