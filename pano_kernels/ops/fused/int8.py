"""What int8 means in the fused ops: uint8 activations with a zero point, and symmetric weights."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# (scale, zero point): a uint8 q stands for (q − zero point) · scale. It is empty for floats.
QParams = Sequence[float]
WHOLE_NUMBERS = 1.0, 0.0
LARGEST_WEIGHT = 127
# Four weights whose sum is within it cannot overflow 16 bits, whatever the activations.
LARGEST_PARTIAL_SUM = 128


def check(name: str, qparams: QParams, needed: bool) -> None:
    if not (needed or qparams):
        return
    scale, zero_point = qparams if len(qparams) == 2 else (0, 0)
    if not (needed and 1e-35 < scale < math.inf and zero_point in range(256)):
        raise ValueError(
            f"{name} must be a scale and a zero point for a quantized operand, and else empty; "
            f"got {list(qparams)}"
        )


def check_gemm(name: str, scale: Tensor | None, qparams: QParams, outputs: int) -> None:
    check(f"{name}_qparams", qparams, scale is not None)
    if scale is not None and scale.shape != (outputs,):
        raise ValueError(f"{name}_scale must be [{outputs}], got {list(scale.shape)}")


def struct(qparams: QParams) -> tuple[float, int]:
    """QParams of csrc/cpu/api.h."""
    scale, zero_point = qparams or WHOLE_NUMBERS
    return scale, int(zero_point)


def quantize(x: Tensor, qparams: QParams) -> Tensor:
    scale, zero_point = qparams
    return (x / scale + zero_point).round().nan_to_num(0).clamp(0, 255).to(torch.uint8)


def dequantize(x: Tensor, qparams: QParams, dtype: torch.dtype = torch.float32) -> Tensor:
    if x.dtype != torch.uint8:
        return x
    scale, zero_point = qparams or WHOLE_NUMBERS
    return (x.to(dtype) - zero_point) * scale


def whole_weights(weight: Tensor, scale: Tensor) -> Tensor:
    """Of [O, C, kh, kw], still as floats."""
    return (weight / scale.view(-1, 1, 1, 1)).round().clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)


def rounded(
    x: Tensor, weight: Tensor, scale: Tensor | None, qparams: QParams
) -> tuple[Tensor, Tensor]:
    """A convolution's operands as its GEMM sees them, in floats."""
    if qparams:
        x = dequantize(x if x.dtype == torch.uint8 else quantize(x, qparams), qparams, weight.dtype)
    return x, weight if scale is None else whole_weights(weight, scale) * scale.view(-1, 1, 1, 1)


def partial_sums(rows: Tensor) -> Tensor:
    """[…] from […, depth]: the largest sum of one sign, of the fours that share 16 bits."""
    fours = F.pad(rows, (0, -rows.shape[-1] % 8)).unflatten(-1, (-1, 2, 2, 2))
    return (fours.abs().sum((-3, -1)) + fours.sum((-3, -1)).abs()).flatten(-2).amax(-1) / 2
