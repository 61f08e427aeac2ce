"""Why a site is held back. One cause is one decision for the maintainer."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    """A title, what an unsafe fix assumes, and what to do. With no assumption, there is no fix."""

    LIVE_GRAPH = (
        "write before a backward pass",
        "no pending backward pass needs the old values",
        "Move the write after the backward pass, or compute with a clone.",
    )
    IN_PASS = (
        "write in a forward pass or hook",
        "no graph has saved the tensor when the pass writes it",
        "Move the write next to the optimizer step, or use torch.nn.utils.parametrize.",
    )
    GATHERING = (
        "frees or gathers a tensor",
        "no graph has saved the tensor",
        "Keep .data if a backward pass follows, or resize the storage as FSDP does.",
    )
    UNREADABLE_CALLER = (
        "caller that cannot be parsed",
        "that file does not call this between a forward pass and its backward pass",
        "Mend the file, and run torchmend again.",
    )
    SAVED_READ = (
        "alias written while a graph needs it",
        "the backward pass does not need the value that was read",
        "Read a copy with .detach().clone(); today the gradient uses the overwritten values.",
    )
    VERSION_READ = (
        "version counter that the code reads",
        "the code that reads `_version` is meant to see this write",
        "Accept the fix if a cache that is keyed on the version should be refreshed here.",
    )
    VIEW = (
        "view that autograd tracks",
        "the view is not used in a graph after the write",
        "Take the view again after the write, or work on a clone.",
    )
    REFUSED_VIEW = (
        "view that autograd refuses after a write",
        "the view is not used with autograd on after the write",
        "Take the view again after the write, or work on a clone.",
    )
    KEPT_VIEW = (
        "view that is kept across a write",
        "the view's gradient may go straight to the tensor that owns its storage",
        "Take the view again after the write, or detach it.",
    )
    WATCHED_VIEW = (
        "view whose own gradient is watched",
        "no hook on a view of the tensor, and no gradient by one, is needed after the write",
        "Take the view, and register its hook, after the write.",
    )
    DTYPE = (
        "dtype may differ",
        "the value has the tensor's dtype and device; otherwise set_ raises",
        "Add .to(x.dtype) if that is meant, accept the fix, or settle it with `torchmend trace`.",
    )
    DEVICE = (
        "device may differ",
        "the value is on the tensor's device; otherwise set_ raises",
        "Add .to(x.device) if that is meant, accept the fix, or settle it with `torchmend trace`.",
    )
    CAST = (
        "casts or moves a tensor",
        "",
        "Use Module.to(...) on the owner, or assign a new tensor; copy_ and set_ cannot do this.",
    )
    IGNORED_CALL = (
        "call that is ignored today",
        "no other code makes up for the ignored call",
        "Accept the fix if the call is meant to take effect; otherwise delete it.",
    )
    AUTOGRAD_STATE = (
        "autograd state through .data",
        "",
        "Drop .data if the tensor's own state is meant; otherwise write the constant or delete it.",
    )
    SPECIAL_TENSOR = (
        "lazy, sparse, sharded or subclass tensor",
        "the tensor is an ordinary, dense one",
        "Check which tensors arrive here, or settle it with `torchmend trace`.",
    )
    TRANSFORMED = (
        "traced, compiled or transformed code",
        "the code does not rely on how .data behaves under that transform",
        "Rewrite it, then compare the transformed results.",
    )
    MAYBE_SCALAR = (
        "index into what may be a scalar",
        "the tensor has no dimensions",
        "Use .item() on a scalar, and .detach()[0] otherwise.",
    )
    VOLATILE = (
        "volatile is ignored",
        "nothing computed from it needs a gradient",
        "Run the evaluation under torch.no_grad(); today it builds a graph.",
    )
    USED_WHOLE = (
        "placeholder used before it is full",
        "",
        "Collect the values in a list, and stack it wherever the whole tensor is needed.",
    )
    UNEVEN_SLOTS = (
        "placeholder filled unevenly",
        "",
        "If the parts cover the tensor in order, collect them in a list and use torch.cat.",
    )
    SLOT_ALIAS = (
        "slot changed in place or kept",
        "",
        "Compute each step in a variable of its own, and append it to a list when it is final.",
    )
    SHARED_GRADIENT = (
        "value that needs a gradient of its own",
        "",
        "Keep the loop, or give that code a contiguous clone of the gradient.",
    )
    GRAD_MODE = (
        "slot filled under a `with` or another grad mode",
        "",
        "Append a value for every slot to a list, and call torch.stack where autograd is on.",
    )
    TRACED_LOOP = (
        "loop under jit.trace",
        "",
        "Use a list and torch.stack if the traced model always runs the same number of steps.",
    )
    GRADIENT_CUT = (
        "gradient cut by .data",
        "the gradient is meant to reach the stored values",
        "Accept the fix to train through the tensor; otherwise store value.detach().",
    )
    NO_EQUIVALENT = ("no sure equivalent", "", "Rewrite the statement by hand.")
    UNKNOWN_RECEIVER = (
        "unknown receiver",
        "",
        "Annotate it, list it under `tensors` or `not-tensors` in pyproject.toml, or trace a run.",
    )

    def __init__(self, title: str, assumption: str, advice: str) -> None:
        self.title, self.assumption, self.advice = title, assumption, advice


class Obstacle(NamedTuple):
    """The one thing that keeps a site from being safe."""

    cause: Cause
    detail: str
    fatal: bool = False  # The code shows that every rewrite would break.
