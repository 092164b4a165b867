"""How closely an exported file matches its module, and how closely it must."""

from typing import NamedTuple

import torch
from torch import Tensor

from pano_kernels.geometry.projection import UNSEEN

TOLERANCE = 1e-3  # of the largest value
# After a discontinuous op, such as argmax, a near tie can go either way and change what follows.
_MIN_MATCH_RATE = 0.9
# Rounding flips more such ties, so after a discontinuous op, float16 is allowed what int8 is.
_MAX_RMS_ERROR = {"float16": 0.1, "int8": 0.75}


class Agreement(NamedTuple):
    """Of one output with PyTorch's, on the example."""

    name: str
    error: float  # the largest difference, over the largest value
    rms_error: float  # the differences' root mean square, over the values'
    match_rate: (
        float  # of floats that are within 0.001 of the largest value, or of others that match
    )
    exact: bool  # whether it holds integers or booleans

    def __str__(self) -> str:
        if self.exact:
            return f"{self.name}: {self.match_rate:.3%} match"
        return f"{self.name}: largest error {self.error:.1e}, RMS error {self.rms_error:.1e}"

    def require(self, precision: str, discontinuous: bool, runtime: str) -> None:
        if precision == "float32":
            passes = self.match_rate >= (_MIN_MATCH_RATE if discontinuous else 1)
        else:
            limit = _MAX_RMS_ERROR["int8" if discontinuous else precision]
            passes = self.match_rate >= 1 - limit if self.exact else self.rms_error <= limit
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
    # The kernels may round a uint8 image one level the other way.
    slack = int(expected.dtype == torch.uint8 and expected.dim() == 4)
    exact, actual, expected = not expected.is_floating_point(), actual.float(), expected.float()
    if not expected.isfinite().all():
        raise ValueError(f"{name} is not finite in PyTorch, so the export cannot be checked")
    difference, scale = (actual - expected).abs(), max(expected.abs().max().item(), 1e-30)
    rms_error = (difference / scale).double().norm() / (expected / scale).double().norm().clamp(
        1e-30
    )
    if exact and not slack:  # Labels that are void in both, as where no camera sees, tell nothing.
        difference = difference[(expected != UNSEEN) | (actual != UNSEEN)]
    if not difference.numel():
        return Agreement(name, 0, 0, 1, exact)
    match_rate = (
        difference <= (slack if exact else TOLERANCE * scale)
    ).sum().item() / difference.numel()
    return Agreement(name, difference.max().item() / scale, rms_error.item(), match_rate, exact)
