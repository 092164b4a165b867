"""Shape inference. A result is described by a tensor on the meta device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import map_aggregate, map_arg

from pano_kernels.inference.operators import aten, invoke, packets, restrided
from pano_kernels.ops._core.registration import Op

# Torch's meta kernels for these import its compiler, which takes seconds. Their CPU kernels give
# the same shapes at once, for an empty batch.
_BY_ENTRY = packets("""convolution batch_norm layer_norm group_norm linear prelu gelu hardswish
    hardsigmoid hardtanh leaky_relu elu mish silu max_pool2d max_pool2d_with_indices max_unpool2d
    avg_pool2d adaptive_avg_pool2d upsample_bilinear2d upsample_nearest2d pad mean cat softmax""")


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> list[int]:
    """Without gaps, and with the axes in the order of the strides `like`."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda each: (like[each] or math.inf, -each)):
        strides[axis], step = step, step * max(1, shape[axis])
    return strides


def meta(
    x: Tensor, strides: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    strides = x.stride() if strides is None else strides
    return torch.empty_strided(x.shape, strides, dtype=dtype or x.dtype, device="meta")


def described(value: Any) -> Any:
    """What stands for a node's result, or the constant itself."""
    return value.meta["val"] if isinstance(value, fx.Node) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    return meta(value) if isinstance(value, Tensor) else described(value)


def _is_channels_last(x: Tensor) -> bool:
    """As torch decides a result's memory format."""
    order = [x.stride(axis) for axis in (1, 3, 2, 0)] if x.dim() == 4 else [0]
    return 0 < order[0] < order[-1] and order == sorted(order) and not x.is_contiguous()


def _from_empty_batch(target: OpOverload, arguments: dict[str, Any]) -> Any:
    """None where the batch is not simply carried through."""
    operands: list[Tensor] = []
    map_arg(arguments, lambda node: operands.append(described(node)))
    first, dims = max(operands, key=Tensor.numel), arguments.get("dim", [])
    rank, pointwise = first.dim(), torch.Tag.pointwise in target.tags
    if rank < 2 or not (pointwise or target.overloadpacket in _BY_ENTRY):
        return None
    if dims is None or {0, -rank} & {*(dims if isinstance(dims, Sequence) else [dims])}:
        return None
    if any((each.dim(), each.shape[:1]) != (rank, first.shape[:1]) for each in operands):
        return None

    def emptied(node: fx.Node) -> Tensor:
        return torch.empty(0, *described(node).shape[1:], dtype=described(node).dtype)

    def filled(result: Tensor) -> Tensor:
        shape = first.shape[0], *result.shape[1:]
        if pointwise:
            strides = dense_strides(shape, first.stride())
            return torch.empty_strided(shape, strides, dtype=result.dtype, device="meta")
        if target is aten.convolution.default:
            last = any(
                _is_channels_last(described(arguments[name])) for name in ("input", "weight")
            )
        else:
            last = all(map(_is_channels_last, operands))
        is_map = result.dim() == 4 and target.overloadpacket not in (
            aten.linear,
            aten.layer_norm,
            aten.softmax,
        )
        layout = torch.channels_last if is_map and last else torch.contiguous_format
        return torch.empty(shape, dtype=result.dtype, device="meta", memory_format=layout)

    try:
        results = invoke(target, map_arg(arguments, emptied))
    except (RuntimeError, IndexError):
        return None  # The meta kernel says whether the call is at fault.
    if isinstance(results, tuple):
        return tuple(map(filled, results))
    return filled(results) if results.dim() and not len(results) else None


def infer(target: Any, arguments: dict[str, Any], device: torch.device) -> Any:
    if target is restrided:
        return meta(described(arguments["input"]), arguments["stride"])
    if target is aten.clone.default:
        x, layout = described(arguments["input"]), arguments["memory_format"]
        if layout in (None, torch.preserve_format):
            return meta(x, dense_strides(x.shape, x.stride()))
        return torch.empty(x.shape, dtype=x.dtype, device="meta", memory_format=layout)
    quick = isinstance(target, OpOverload) and device.type == "cpu"
    if quick and (results := _from_empty_batch(target, arguments)) is not None:
        return results
    on_meta = map_aggregate(arguments, _on_meta)
    if isinstance(target, Op):
        return target.checked_results(*on_meta.values())[0]
    return invoke(target, on_meta)


def layer_of(node: fx.Node) -> Any:
    """A fused op's arguments, with what stands for each node."""
    op: Any = node.target
    return op.named(*map(described, node.kwargs.values()))
