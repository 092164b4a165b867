"""The public upsampling ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.registration import Op, native_kernels
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.upsample import reference

# Source positions are float32, as in torch, and represent integers exactly well past this.
MAX_SIDE = 2**22

_LABEL_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _check_resize(op: str, logits: Tensor, size: Sequence[int], name: str) -> None:
    tensors.check_tensor(op, "logits", logits, "B, C, h, w")
    tensors.check_filled(op, "logits", logits)
    for what, (height, width) in ((name, size), ("logits", logits.shape[2:])):
        if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
            raise ValueError(f"{op}: {what} is {height}x{width}; a side must be from 1 to 2^22")


def _check_loss(op: str, logits: Tensor, target: Tensor, weight: Tensor | None, *_: object) -> None:
    if not isinstance(target, Tensor) or target.dtype != torch.int64:
        kind = getattr(target, "dtype", type(target).__name__)
        raise TypeError(f"{op}: target must be a tensor of integer labels, got {kind}")
    if target.dim() != 3:
        raise ValueError(f"{op}: target must be [B, H, W], got shape {list(target.shape)}")
    _check_resize(op, logits, target.shape[1:], "target")
    if target.shape[0] != logits.shape[0]:
        raise ValueError(f"{op}: target has a batch of {len(target)}, but logits {len(logits)}")
    if target.device != logits.device:
        raise ValueError(f"{op}: target is on {target.device}, but logits are on {logits.device}")
    if weight is not None:
        tensors.check_tensor(op, "weight", weight, "C", logits)
        if weight.shape[0] != logits.shape[1]:
            raise ValueError(f"{op}: weight needs {logits.shape[1]} values, got {len(weight)}")
        if weight.requires_grad:
            raise ValueError(f"{op}: weight has no gradient; detach it")


def _allocate_loss(logits: Tensor, target: Tensor, *_: object) -> tuple[Tensor, ...]:
    """The loss, the total weight, and each pixel's log-sum-exp."""
    return tuple(logits.new_empty(shape, dtype=torch.float32) for shape in ((), (), target.shape))


_argmax = Op(
    "upsample_argmax",
    operands="Tensor logits",
    options="SymInt[] size, bool align_corners",
    check=lambda op, logits, size, _: _check_resize(op, logits, size, "size"),
    allocate=lambda logits, size, _: (
        logits.new_empty((logits.shape[0], *size), dtype=torch.int64),
    ),
    reference=reference.upsample_argmax,
    kernels={**native_kernels(__package__, "argmax"), "triton": f"{__package__}.triton_backend"},
    differentiable=False,
)
_loss = Op(
    "upsample_cross_entropy",
    operands="Tensor logits, Tensor target, Tensor? weight",
    options="int ignore_index, bool align_corners",
    check=_check_loss,
    allocate=_allocate_loss,
    reference=reference.upsample_cross_entropy,
    kernels=native_kernels(__package__, "loss"),
    extras=2,
)


@fx_leaf
def upsample_argmax(
    logits: Tensor, size: tensors.IntPair, *, align_corners: bool = False
) -> Tensor:
    """Resize logits [B, C, h, w] bilinearly to `size`, and give the classes: int64 [B, H, W].

    The first class wins a tie, and NaN counts as the largest value, as in `torch.argmax`.
    """
    size_hw = list(tensors.as_pair("upsample_argmax", "size", size))
    return _argmax(
        logits.detach() if isinstance(logits, Tensor) else logits, size_hw, bool(align_corners)
    )


@fx_leaf
def upsample_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = 255,
    align_corners: bool = False,
) -> Tensor:
    """The weighted mean cross-entropy of logits resized bilinearly to the target's size.

    Args:
        logits: [B, C, h, w].
        target: [B, H, W] integer labels. One outside 0 to C − 1 that is not `ignore_index` raises
            IndexError, or trips a device assert on a GPU.
        weight: [C], a weight for each class.

    Returns:
        A float32 scalar (float64 for such logits), which is 0 if no pixel counts.
    """
    if isinstance(target, Tensor) and target.dtype in _LABEL_DTYPES:
        target = target.long()
    return _loss(logits, target, weight, ignore_index, bool(align_corners))
