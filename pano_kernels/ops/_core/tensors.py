"""Argument checks, autocast and memory formats, as every op treats them."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.ops._core import buffers, native

FLOAT_DTYPES = (*native.DTYPES, torch.float64)

IntPair = int | Sequence[int]


def as_pair(op: str, name: str, value: IntPair) -> tuple[int, int]:
    """One number for both axes, or height then width."""
    if isinstance(value, int):
        return value, value
    try:
        first, second = value if isinstance(value, Sequence) else (value, value)
        return _as_index(first), _as_index(second)
    except (TypeError, ValueError):
        raise TypeError(f"{op}: {name} must be an int or a pair of ints, got {value!r}") from None


def _as_index(value: Any) -> Any:
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)


def check_axes(op: str, name: str, value: object, layout: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.dim() != layout.count(",") + 1:
        raise ValueError(f"{op}: {name} must be [{layout}], got shape {list(value.shape)}")
    return value


def check_tensor(
    op: str,
    name: str,
    value: object,
    layout: str,
    like: Tensor | None = None,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
) -> None:
    """Require a tensor of one of `dtypes` with the axes of `layout`, on the device of `like`."""
    value = check_axes(op, name, value, layout)
    if value.dtype not in dtypes:
        *others, last = (str(each).removeprefix("torch.") for each in dtypes)
        raise TypeError(f"{op}: {name} must be {', '.join(others)} or {last}, got {value.dtype}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{op}: {name} is on {value.device}, but the input is on {like.device}")


def check_same_dtype(op: str, name: str, value: Tensor, like: Tensor) -> None:
    if value.dtype != like.dtype:
        raise TypeError(f"{op}: {name} is {value.dtype}, but the input is {like.dtype}")


def check_filled(op: str, name: str, value: Tensor) -> None:
    if 0 in value.shape[1:]:
        raise ValueError(
            f"{op}: {name} may be empty only in its batch, got shape {list(value.shape)}"
        )


def _autocast(value: object) -> object:
    if not isinstance(value, Tensor) or value.is_meta or value.dtype not in native.DTYPES:
        return value
    device = value.device.type
    return (
        value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value
    )


def autocast(*operands: Tensor | None) -> tuple[Any, ...]:
    """Cast the operands of a matmul as autocast would. Coordinates never come here."""
    if not torch._C._is_any_autocast_enabled():
        return operands
    return tuple(_autocast(operand) for operand in operands)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Keeps the matmuls inside an op in the type that the op chose."""
    if tensor.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of coordinates and accumulators for data of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def memory_format(tensor: Tensor) -> torch.memory_format:
    """Channels-last for a tensor whose channels vary fastest, slices of one included."""
    if tensor.dim() == 4 and 0 < tensor.stride(1) < tensor.stride(3) and not tensor.is_contiguous():
        return torch.channels_last
    return torch.contiguous_format


def empty_like(
    tensor: Tensor, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised dense tensor with the type, device and memory format of `tensor`."""
    shape = tensor.shape if shape is None else shape
    return buffers.empty(shape, dtype or tensor.dtype, tensor.device, memory_format(tensor))


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if contiguous or channels-last, else a copy in the nearer of the two."""
    return tensor.contiguous(memory_format=memory_format(tensor))
