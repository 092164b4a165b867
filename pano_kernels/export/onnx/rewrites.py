"""Stand-ins, while tracing, for torch functions that TensorRT lacks or needs a plugin for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pano_kernels.ops._core.tensors import IntPair, as_pair


def halves(
    kernel_size: IntPair, stride: IntPair | None = None, padding: IntPair = 0,
    dilation: IntPair = 1, ceil_mode: bool = False, return_indices: bool = True,
) -> bool:  # fmt: skip
    """Whether these arguments of `max_pool2d` make plain 2×2 windows."""
    window = kernel_size, stride or kernel_size, padding, dilation
    pairs = [as_pair("max_pool2d", "window", each) for each in window]
    return pairs == [(2, 2), (2, 2), (0, 0), (1, 1)] and not ceil_mode


def _unpool(values: Tensor, source: Tensor, size: Sequence[int]) -> Tensor:
    """Puts each value at the first maximum of its window in `source`.

    Pixels are compared with each other and never with the pooled tensor, so a runtime that rounds
    the two differently still picks exactly one.
    """
    height, width = (2 * side for side in values.shape[2:])
    a, b, c, d = (source[..., y:height:2, x:width:2] for y in range(2) for x in range(2))
    upper = values * (a.maximum(b) >= c.maximum(d)).to(values.dtype)
    corners = []
    for row, left, right in ((upper, a, b), (values - upper, c, d)):
        first = row * (left >= right).to(values.dtype)
        corners += [first, row - first]
    spread = F.pixel_shuffle(torch.stack(corners, 2).flatten(1, 2), 2)
    return F.pad(spread, (0, size[-1] - width, 0, size[-2] - height))


def _mean(x: Tensor) -> Tensor:
    """Over all but two axes, one at a time: a single float32 sum of millions is too coarse."""
    for axis in range(x.dim() - 1, 1, -1):
        x = x.mean(axis, keepdim=True)
    return x


def _group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    groups = x.unflatten(1, (num_groups, -1))
    centred = groups - _mean(groups)
    x = (centred / (_mean(centred.pow(2)) + eps).sqrt()).flatten(1, 2)
    shape = -1, *[1] * (x.dim() - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _pad_round(x: Tensor, pad: Sequence[int]) -> Tensor:
    for index, (before, after) in enumerate(zip(pad[0::2], pad[1::2])):
        axis = x.dim() - 1 - index
        parts = x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)
        x = torch.cat([part for part in parts if part.shape[axis]], axis)
    return x


class Rewrites(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._pooled: list[tuple[Tensor, Tensor]] = []  # indices, and the tensor that they index

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.max_pool2d_with_indices and halves(*args[1:], **kwargs):
            indices = func(*args, **kwargs)[1]
            self._pooled.append((indices, args[0]))
            return F.max_pool2d(args[0], 2), indices
        if func is F.max_unpool2d and halves(args[2], kwargs["stride"], kwargs["padding"]):
            for indices, source in self._pooled:
                if indices is args[1] and args[0].dim() == 4:
                    return _unpool(args[0], source, func(*args, **kwargs).shape)
        if func is F.group_norm:
            return _group_norm(*args, **kwargs)
        if func is F.instance_norm and kwargs["use_input_stats"]:
            affine = (kwargs[key] for key in ("weight", "bias", "eps"))
            return _group_norm(args[0], args[0].shape[1], *affine)
        if func is F.pad and kwargs.get("mode") == "circular":
            return _pad_round(*args)
        return func(*args, **kwargs)
