"""Symmetric INT8 scales: per tensor for activations, and per output channel for weights."""

import torch
from torch import Tensor

from pano_kernels.quantization.calibration import BINS_PER_OCTAVE, bin_values

QMAX = 127
_SEARCHED_OCTAVES = 5  # below the largest value
_TINY = 1e-30


def activation_scale(histogram: Tensor) -> float:
    """The scale with the least mean squared error, from rounding and clipping together."""
    used = histogram[1:].nonzero()[:, 0] + 1
    if not len(used):
        return 1.0
    values = bin_values(used, 0.5)
    if not values.isfinite().all():
        raise ValueError("a calibration input gives values that are not finite")
    top = int(used[-1]) + 1
    thresholds = torch.arange(max(1, top - _SEARCHED_OCTAVES * BINS_PER_OCTAVE), top + 1)
    scales = bin_values(thresholds, 0)[:, None] / QMAX
    rounding = (scales.square() / 12).minimum(values.square())
    errors = torch.where(values > QMAX * scales, (values - QMAX * scales).square(), rounding)
    return max(float(scales[(errors @ histogram[used].double()).argmin()]), _TINY)


def weight_scales(weight: Tensor) -> Tensor:
    """[O] from [O, C, ...]: each output channel's absolute maximum over 127, or 1 if that is 0."""
    amax = weight.abs().flatten(1).amax(1)
    return torch.where(amax > _TINY, amax / QMAX, 1)


def bias_correction(weight: Tensor, scales: Tensor, input_means: Tensor) -> Tensor:
    """[O], to add to the bias: it cancels the mean error that rounding an ungrouped weight adds."""
    taps, scales = weight.reshape(*weight.shape[:2], -1), scales[:, None, None]
    return (taps - (taps / scales).round() * scales).sum(2) @ input_means
