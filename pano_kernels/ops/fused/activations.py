"""The activations that fused ops take: a name and, for some, a tensor of parameters."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import packing

# In the order of ActivationKind in csrc/cpu/api.h.
ACTIVATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "": lambda x, _: x,
    "relu": lambda x, _: x.relu(),
    "prelu": F.prelu,
    "clamp": lambda x, bounds: x.clamp(bounds[0], bounds[1]),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "silu": lambda x, _: F.silu(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "sigmoid": lambda x, _: x.sigmoid(),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "tanh": lambda x, _: x.tanh(),
    "elu": lambda x, alpha: torch.where(x < 0, alpha * x.expm1(), x),
    "mish": lambda x, _: F.mish(x),
}
_KINDS = {name: kind for kind, name in enumerate(ACTIVATIONS)}


def check(name: str, parameters: Tensor | None, channels: int) -> None:
    shapes = {"prelu": [(1,), (channels,)], "clamp": [(2,)], "elu": [(1,)]}.get(name, [None])
    if name not in ACTIVATIONS or getattr(parameters, "shape", None) not in shapes:
        raise ValueError(f"there is no activation {name!r} with such parameters")


def _slopes(slopes: Tensor, channels: int) -> Tensor:
    """With a vector to spare, since a group may start at any channel."""
    return F.pad(slopes.repeat(channels // len(slopes)), (0, packing.VECTOR))


def struct(name: str, parameters: Tensor | None, channels: int) -> tuple[int, int]:
    """Activation of csrc/cpu/api.h. Slopes repeat to fill the channels."""
    if name == "prelu":
        parameters = packing.once(_slopes, parameters, channels)
    elif parameters is not None:
        parameters = packing.once(packing.padded, parameters)
    return _KINDS[name], native.address(parameters)
