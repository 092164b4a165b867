"""Statistics of an activation over the calibration batches, in constant memory."""

import torch
from torch import Tensor

# A histogram's bins are a float32's upper 16 bits, so that it needs no range in advance.
_DROPPED_BITS = 16
_BINS = 2**15
BINS_PER_OCTAVE = 128


def histograms(values: Tensor) -> Tensor:
    """[2, bins]: the count of absolute values in each bin, of the negative and of the positive."""
    in_order = values.detach().permute(sorted(range(values.dim()), key=values.stride)[::-1])
    bins = (in_order.float().flatten().view(torch.int32) >> _DROPPED_BITS).add_(_BINS)
    return torch.bincount(bins, minlength=2 * _BINS).view(2, _BINS).cpu()


def bin_values(bins: Tensor, fraction: float) -> Tensor:
    """The float64 value at `fraction` of each bin's width: 0 is its lower edge."""
    bits = (bins << _DROPPED_BITS) + int(fraction * 2**_DROPPED_BITS)
    return bits.int().view(torch.float32).double()


class ActivationObserver:
    """Accumulates the histogram and the per-channel mean of one [B, C, ...] activation."""

    def __init__(self) -> None:
        self.batches = 0
        self.by_sign = torch.zeros(2, _BINS, dtype=torch.int64, device="cpu")
        self._sum_of_means = torch.zeros((), dtype=torch.float64, device="cpu")

    def update(self, activation: Tensor) -> None:
        means = activation.detach().float().mean((0, *range(2, activation.dim())))
        self.by_sign += histograms(activation)
        self._sum_of_means = self._sum_of_means + means.cpu().double()
        self.batches += 1

    @property
    def histogram(self) -> Tensor:
        return self.by_sign.sum(0)

    @property
    def channel_means(self) -> Tensor:
        """float32 [C]. Every batch has the same weight, whatever its size."""
        return (self._sum_of_means / self.batches).float()
