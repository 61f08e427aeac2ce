"""Questions about tensors that change nothing and keep nothing alive."""

from __future__ import annotations

import sys
from typing import Any, Iterator


class Tensors:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.data = torch.Tensor.data  # The real descriptor.
        self._nothing = torch.empty(0)
        storage = self.storage(self._nothing)
        self._references_to_a_local = sys.getrefcount(storage)
        self._plain_functions = (
            getattr(torch.Tensor.__torch_function__, "__func__", None),
            torch._C._disabled_torch_function_impl,
        )

    def oddities(self, tensor: Any) -> list[str]:
        """The signs that make a tensor no ordinary one."""
        torch, kind = self.torch, type(tensor)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            if "Uninitialized" in kind.__name__:
                return ["lazy"]
            function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
            dispatch = getattr(kind, "__torch_dispatch__", None)
            plain = dispatch is getattr(torch.Tensor, "__torch_dispatch__", None)
            if function not in self._plain_functions or not plain:
                return ["subclass"]
        functorch = getattr(torch._C, "_functorch", None)
        if torch._C._get_tracing_state() or (
            functorch and functorch.is_functorch_wrapped_tensor(tensor)
        ):
            return ["transformed"]
        if tensor.layout is not torch.strided:
            return ["sparse"]
        if tensor.is_conj() or tensor.is_quantized:
            return ["subclass"]
        return ["inference"] if tensor.is_inference() else []

    def probe(self, tensor: Any) -> Any:
        """An empty tensor that shares the version counter, and nothing else, with `tensor`."""
        probe = tensor.detach()
        self.data.__set__(probe, tensor.new_empty(0) if not tensor.is_cpu else self._nothing)
        return probe

    def storage(self, tensor: Any) -> Any:
        return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()

    def identities(self, tensor: Any) -> tuple[int, int]:
        """Numbers for the tensor that a view comes from, and for its storage."""
        base = tensor._base
        return (tensor if base is None else base)._cdata, self.storage(tensor)._cdata

    def has_other_holders(self, tensor: Any, own: int = 0) -> bool:
        """Whether the storage has more holders than the tensor and `own` known ones."""
        storage = self.storage(tensor)
        count = getattr(self.torch._C, "_storage_Use_Count", None)
        # The tensor and `storage` are two holders. Memory that is borrowed cannot be resized.
        is_named = sys.getrefcount(storage) > self._references_to_a_local
        return (
            count is None or count(storage._cdata) > 2 + own or is_named or not storage.resizable()
        )

    def holder_count(self, reference: Any) -> int:
        """The holders of a weakly referenced storage; unlimited where they cannot be counted."""
        storage = self.torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
        if storage is None:
            return 0
        if not hasattr(self.torch._C, "_storage_Use_Count"):
            return sys.maxsize
        count: int = self.torch._C._storage_Use_Count(storage._cdata) - 1
        return count if storage.resizable() else sys.maxsize

    def weak_storage(self, tensor: Any) -> Any:
        return self.torch.multiprocessing.reductions.StorageWeakRef(self.storage(tensor))

    def is_freed(self, tensor: Any) -> bool:
        return bool(tensor.numel()) and not self.storage(tensor).nbytes()

    def is_referenced(self, tensor: Any) -> bool:
        """Whether a gradient accumulator, a graph or a view holds the tensor."""
        return not hasattr(tensor, "_use_count") or tensor._use_count() > 1

    def differences(self, slot: Any, value: Any) -> Iterator[str]:
        for aspect in ("shape", "dtype", "device"):
            if getattr(slot, aspect) != getattr(value, aspect):
                yield f"{aspect}-differs"

    def has_process_group(self) -> bool:
        distributed = self.torch.distributed
        return bool(distributed.is_available() and distributed.is_initialized())
