"""Reads what torch knows about version counters and does not tell Python.

Only reads. The layout is measured on sample tensors, and a torch that fails the measurement
raises here, before anything else is looked at.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any, Callable

_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS_IN_A_TENSOR = 16  # At least.


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def holders(address: int) -> int:
    """The reference count of a tensor or a version counter."""
    return ctypes.c_uint32.from_address(address + _WORD).value


class Internals:
    def __init__(self, torch: Any, probe: Callable[[Any], Any]) -> None:
        tensor = torch.empty(1, requires_grad=True)
        same, other = probe(tensor), tensor.data
        (self._offset,) = (
            at
            for at in range(0, _WORDS_IN_A_TENSOR * _WORD, _WORD)
            if _word(same._cdata + at) == _word(tensor._cdata + at) != _word(other._cdata + at)
        )
        counts = [holders(self.counter(each)) for each in (tensor, other)]
        with torch.enable_grad():
            result = tensor.sin()
        saved = result.grad_fn._raw_saved_self
        if (
            counts != [2, 1]
            or holders(other._cdata) != 1
            or type(type(saved)).__name__ != "pybind11_type"
            or self._saved_tensor(saved) != tensor._cdata
        ):
            raise ValueError("unknown layout")
        self.nodes_made = getattr(torch.autograd, "_get_sequence_nr", None) or _old_clock(torch)
        self._function = torch._C._FunctionBase
        if self.number(result.grad_fn) != self.nodes_made() - 1:
            raise ValueError("unknown layout")

    def number(self, node: Any) -> float:
        """What `nodes_made` gave just before the node was made; infinite where that is unknown."""
        if hasattr(node, "_sequence_nr"):
            return int(node._sequence_nr())
        if isinstance(node, self._function):
            return math.inf
        # Before torch 2.1: it follows the node's table of methods and a weak pointer to itself.
        return _word(_word(id(node) + object.__basicsize__) + 3 * _WORD)

    def counter(self, tensor: Any) -> int:
        """The address of the version counter, which views and `detach()` share."""
        return _word(tensor._cdata + self._offset)

    def saved_counter(self, saved: Any) -> int:
        """The same for a node's saved tensor. Unpacking it instead would run the user's hooks.

        Gives no real counter once it is freed, or packed by a hook, which ends its version check.
        """
        tensor = self._saved_tensor(saved)
        return tensor and _word(tensor + self._offset)

    def _saved_tensor(self, saved: Any) -> int:
        pointer = _word(id(saved) + object.__basicsize__)
        return pointer and _word(pointer)


def _old_clock(torch: Any) -> Any:
    """`at::sequence_number::peek`, which torch binds only from 2.1."""
    peek = ctypes.PyDLL(torch._C.__file__)._ZN2at15sequence_number4peekEv
    peek.restype = ctypes.c_uint64
    return peek
