"""Statistics of an activation over the calibration batches, in constant memory."""

import torch
from torch import Tensor

# A histogram's bins are a float32's upper 16 bits, so that it needs no range in advance.
_DROPPED_BITS = 16
_BINS = 2**15
BINS_PER_OCTAVE = 128


def histogram(values: Tensor) -> Tensor:
    """The count of absolute values in each bin, on the CPU."""
    bits = values.detach().float().abs().flatten().view(torch.int32)
    return torch.bincount(bits >> _DROPPED_BITS, minlength=_BINS).cpu()


def bin_values(bins: Tensor, fraction: float) -> Tensor:
    """The float64 value at `fraction` of each bin's width: 0 is its lower edge."""
    bits = (bins << _DROPPED_BITS) + int(fraction * 2**_DROPPED_BITS)
    return bits.int().view(torch.float32).double()


class ActivationObserver:
    """Accumulates the histogram and the per-channel mean of one [B, C, ...] activation."""

    def __init__(self) -> None:
        self.batches = 0
        self.histogram = torch.zeros(_BINS, dtype=torch.int64, device="cpu")
        self._sum_of_means = torch.zeros((), dtype=torch.float64, device="cpu")

    def update(self, activation: Tensor) -> None:
        means = activation.detach().float().mean((0, *range(2, activation.dim())))
        self.histogram += histogram(activation)
        self._sum_of_means = self._sum_of_means + means.cpu().double()
        self.batches += 1

    @property
    def channel_means(self) -> Tensor:
        """float32 [C]. Every batch has the same weight, whatever its size."""
        return (self._sum_of_means / self.batches).float()
