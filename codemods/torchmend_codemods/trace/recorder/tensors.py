"""Questions about tensors that change nothing and keep nothing alive."""

from __future__ import annotations

import re
from typing import Any, Iterator

_WRITING = re.compile(r"[a-z]\w*_|__(?:setitem|iadd|isub|imul|itruediv)__")


class Tensors:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.data = torch.Tensor.data  # The real descriptor.
        self._plain_functions = (
            getattr(torch.Tensor.__torch_function__, "__func__", None),
            torch._C._disabled_torch_function_impl,
        )
        self._transforms_are_active = getattr(torch._C, "_are_functorch_transforms_active", bool)

    def _overrides_write(self, kind: type) -> bool:
        """`.data` is a plain tensor, and so goes round a subclass's own in-place methods."""
        own = (
            name
            for each in kind.__mro__[: kind.__mro__.index(self.torch.Tensor)]
            for name in vars(each)
        )
        return any(_WRITING.fullmatch(name) and hasattr(self.torch.Tensor, name) for name in own)

    def disguise(self, tensor: Any) -> str:
        """The sign of a tensor that cannot be asked anything without side effects."""
        torch, kind = self.torch, type(tensor)
        if kind is not torch.Tensor and kind is not torch.nn.Parameter:
            if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
                return "lazy"
            function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
            plain = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if function not in self._plain_functions or not plain or self._overrides_write(kind):
                return "subclass"
        if (
            torch._C._get_tracing_state()
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            or self._transforms_are_active()
            or torch.autograd.forward_ad._current_level >= 0
        ):
            return "transformed"
        # A dispatch mode would see the recorder's own operations.
        return "uninspected" if torch._C._len_torch_dispatch_stack() else ""

    def oddities(self, tensor: Any) -> Iterator[str]:
        if tensor.layout is not self.torch.strided:
            yield "sparse"
        elif tensor.is_quantized or tensor.is_nested:
            yield "packed"
        if tensor.is_conj() or tensor.is_neg():
            yield "conjugate"
        if tensor.is_inference():
            yield "inference"

    def is_freed(self, tensor: Any) -> bool:
        if tensor.layout is not self.torch.strided or not tensor.numel():
            return False
        storage = getattr(tensor, "untyped_storage", tensor.storage)()
        return not storage.size()

    def probe(self, tensor: Any) -> Any:
        """An empty tensor that shares the version counter, and nothing else, with `tensor`."""
        probe = tensor.detach()
        with self.recording_gradients():
            self.data.__set__(probe, probe.new_empty(0))
        return probe

    def recording_gradients(self) -> Any:
        """A context without inference mode, which also turns gradients on."""
        return self.torch.inference_mode(False)
