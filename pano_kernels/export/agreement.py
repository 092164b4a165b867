"""How closely an exported file follows its module, and how closely it must."""

from typing import NamedTuple

import torch
from torch import Tensor

from pano_kernels.geometry.projection import UNSEEN

CLOSE = 1e-3  # of the largest value
# A choice between two nearly equal values can fall either way, and changes all that follows it.
_LEAST_SHARE_AFTER_A_CHOICE = 0.9
# Rounding makes more such choices fall otherwise, so after one, float16 is allowed what int8 is.
_LARGEST_NOISE = {"float16": 0.1, "int8": 0.75}


class Agreement(NamedTuple):
    """Of one output with PyTorch's, on the example."""

    name: str
    error: float  # the largest difference, over the largest value
    noise: float  # the differences' root mean square, over the values'
    share: float  # of floats that are within 0.001 of the largest value, or of others that match
    exact: bool  # whether it holds integers or booleans

    def __str__(self) -> str:
        if self.exact:
            return f"{self.name}: {self.share:.3%} match"
        return f"{self.name}: largest error {self.error:.1e}, RMS error {self.noise:.1e}"

    def require(self, precision: str, chooses: bool, runtime: str) -> None:
        if precision == "float32":
            passes = self.share >= (_LEAST_SHARE_AFTER_A_CHOICE if chooses else 1)
        else:
            limit = _LARGEST_NOISE["int8" if chooses else precision]
            passes = self.share >= 1 - limit if self.exact else self.noise <= limit
        if not passes:
            raise ValueError(
                f"in {precision}, {runtime} disagrees with PyTorch, so nothing was written ({self})"
            )


def compare(name: str, actual: Tensor, expected: Tensor) -> Agreement:
    if actual.shape != expected.shape:
        raise ValueError(
            f"{name} has shape {list(actual.shape)} in the file, and {list(expected.shape)} in "
            "PyTorch, so nothing was written"
        )
    # Pictures of bytes are rounded, which the kernels may do a step the other way.
    step = int(expected.dtype == torch.uint8 and expected.dim() == 4)
    exact, actual, expected = not expected.is_floating_point(), actual.float(), expected.float()
    if not expected.isfinite().all():
        raise ValueError(f"{name} is not finite in PyTorch, so the export cannot be checked")
    difference, scale = (actual - expected).abs(), max(expected.abs().max().item(), 1e-30)
    noise = (difference / scale).double().norm() / (expected / scale).double().norm().clamp(1e-30)
    if exact and not step:  # Labels that are void in both, as where no camera sees, tell nothing.
        difference = difference[(expected != UNSEEN) | (actual != UNSEEN)]
    if not difference.numel():
        return Agreement(name, 0, 0, 1, exact)
    share = (difference <= (step if exact else CLOSE * scale)).sum().item() / difference.numel()
    return Agreement(name, difference.max().item() / scale, noise.item(), share, exact)
