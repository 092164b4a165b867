"""INT8 scales: per tensor for activations, and per output channel for weights."""

import torch
from torch import Tensor

from pano_kernels.quantization.calibration import BINS_PER_OCTAVE, bin_values

QMAX = 127
_SEARCHED_OCTAVES = 5  # below the largest value
_TINY = 1e-30


def activation_scale(histogram: Tensor, levels: float = QMAX) -> float:
    """The scale with the least mean squared error, from rounding and clipping together."""
    used = histogram[1:].nonzero()[:, 0] + 1
    if not len(used):
        return 1.0
    values = bin_values(used, 0.5)
    if not values.isfinite().all():
        raise ValueError("a calibration input gives values that are not finite")
    top = int(used[-1]) + 1
    thresholds = torch.arange(max(1, top - _SEARCHED_OCTAVES * BINS_PER_OCTAVE), top + 1)
    scales = bin_values(thresholds, 0)[:, None] / levels
    rounding = (scales.square() / 12).minimum(values.square())
    errors = torch.where(values > levels * scales, (values - levels * scales).square(), rounding)
    return max(float(scales[(errors @ histogram[used].double()).argmin()]), _TINY)


def activation_qparams(by_sign: Tensor) -> tuple[float, float]:
    """The scale and zero point of uint8, whose levels each sign shares by its reach."""

    def reach(histogram: Tensor, levels: float) -> float:
        return levels * activation_scale(histogram, levels) if histogram[1:].any() else 0

    first = [reach(each, QMAX) for each in by_sign]
    if not any(first):
        return 1.0, 0.0
    low, high = (reach(each, max(1, 255 * own / sum(first))) for each, own in zip(by_sign, first))
    return (low + high) / 255, float(round(255 * low / (low + high)))


def weight_scales(weight: Tensor) -> Tensor:
    """[O] from [O, C, ...]: each output channel's absolute maximum over 127, or 1 if that is 0."""
    amax = weight.abs().flatten(1).amax(1)
    return torch.where(amax > _TINY, amax / QMAX, 1)


def bias_correction(weight: Tensor, scales: Tensor, input_means: Tensor) -> Tensor:
    """[O], to add to the bias: it cancels the mean error that rounding the weight adds."""
    taps, scales = weight.reshape(*weight.shape[:2], -1), scales[:, None, None]
    errors = (taps - (taps / scales).round() * scales).sum(2)
    by_group = input_means.view(-1, weight.shape[1], 1)
    return (errors.unflatten(0, (len(by_group), -1)) @ by_group).flatten()
