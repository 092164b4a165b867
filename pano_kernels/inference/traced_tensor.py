"""What a module gets in the place of each tensor while it is traced."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from pano_kernels.inference.graph import Node, Refusal, Value


@dataclasses.dataclass
class Storage:
    value: Value  # of the tensor that owns it
    like: Tensor
    is_state: bool = False
    version: int = 0


class Traced(Tensor):
    """Stands for a tensor. It has a shape and strides, and no data."""

    value: Value
    like: Tensor  # on the meta device
    memory: Storage
    version: int
    tracer: Any

    def __new__(cls, tracer: Any, value: Value, like: Tensor, memory: Storage) -> "Traced":
        device = value.meta["device"] if isinstance(value, Node) else value.device
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.tracer, self.value, self.like = tracer, value, like
        self.memory, self.version = memory, memory.version
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps torch's transformer layers from their opaque fast paths."""
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr):
                return args[0].tracer.read(func, args[0], *args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Refusal("uses a tensor in another thread, or after its call has ended")

    def __del__(self) -> None:
        vars(self).clear()  # On Python 3.14, torch 2.9 would leak them, and so the whole graph.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"
