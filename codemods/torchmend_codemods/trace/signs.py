"""What a traced run can show about a site."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Sign(str, Enum):
    """Each sign means "in at least one call". Trace files store the values."""

    # Any `.data` site.
    NOT_TENSOR = "not-tensor"  # The site also ran on something that is no tensor.
    UNCONFIRMED = "unconfirmed"  # The recorder could not rule that out.
    BACKWARD_RAN = "backward-ran"  # A backward pass ran during or after the call.
    SPARSE = "sparse"
    INFERENCE = "inference"
    LAZY = "lazy"
    SUBCLASS = (
        "subclass"  # A subclass that intercepts operations, or a conjugate or quantized tensor.
    )
    TRANSFORMED = "transformed"  # Under torch.jit.trace or a torch.func transform.
    VERSION_CONFLICT = "version-conflict"  # After the rewrite, a backward pass would raise.
    HAS_DIMS = "has-dims"
    REQUIRES_GRAD = "requires-grad"
    # `x.data = y`, and a value against its slot in a placeholder loop.
    SHAPE_DIFFERS = "shape-differs"
    DTYPE_DIFFERS = "dtype-differs"
    DEVICE_DIFFERS = "device-differs"
    STRIDES_DIFFER = "strides-differ"  # In a loop: stacking would not give a contiguous result.
    # `x.data = y`.
    TARGET_IS_VIEW = "target-is-view"
    OLD_STORAGE_HELD = "old-storage-held"  # Somebody else would see an overwrite of x.
    NEW_STORAGE_SHARED = "new-storage-shared"  # That x shares y's storage matters.
    VALUE_FREED = "value-freed"  # y's storage is smaller than y.
    ACCUMULATOR_HELD = "accumulator-held"
    NO_PROCESS_GROUP = "no-process-group"
    # Placeholder loops.
    VALUE_CHANGED = "value-changed"  # Written in place after it was stored, or no tensor.


class Observation(NamedTuple):
    """What one site did. Only its calls on tensors count."""

    calls: int = 0
    signs: frozenset[Sign] = frozenset()


Observations = dict[str, Observation]  # Of one source, by `sites.trace_key`.
