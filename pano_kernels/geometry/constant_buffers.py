"""Modules whose buffers follow from their arguments, and so are in no state dict."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class ConstantBuffers(nn.Module):
    """Its buffers follow device moves, and ignore dtype casts.

    `half()` would put samples whole pixels off. After `to_empty`, nothing could fill them again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._off_meta: dict[str, Tensor] = {}  # the values of those that are on the meta device

    def add_constant(self, name: str, value: Tensor | None) -> None:
        self.register_buffer(name, value, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, buffer in list(self.named_buffers(recurse=False)):
            device = fn(buffer).device
            values = self._off_meta.pop(name, buffer)
            if device.type == "meta":
                self._off_meta[name] = values.cpu()
            self._buffers[name] = values.to(device)
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if metadata.get("assign_to_params_buffers"):  # The model leaves the meta device this way.
            self._buffers.update(self._off_meta)
            self._off_meta = {}
        super()._load_from_state_dict(state, prefix, metadata, *rest)
