"""How closely int8's results follow float32's."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

Results = Sequence[Tensor]  # of one call
_MOST_SHOWN = 20
_WORST = 1e6  # The error of NaN or ∞. It is finite, so that errors can be weighed.


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Measured on some of the calibration batches. Classes lie along the first result's axis 1."""

    error: float  # the worst result's RMS error, over its standard deviation
    pixels: tuple[int, ...]  # that float32 gives to each class
    matches: tuple[int, ...]  # of those, the ones that int8 gives to it too
    batches: int
    quantized: int  # GEMMs
    sensitive: tuple[str, ...]  # the layers whose error keeps them in float32
    names: Sequence[str] = ()  # of the classes

    @property
    def labels(self) -> float:
        """The share of labels that match."""
        return sum(self.matches) / sum(self.pixels) if self.pixels else math.nan

    @property
    def classes(self) -> dict[str, float]:
        """The same for each class that occurs, the worst first."""
        names = self.names or map(str, range(len(self.pixels)))
        shares = {name: m / n for name, m, n in zip(names, self.matches, self.pixels) if n}
        return dict(sorted(shares.items(), key=lambda item: item[1]))

    def __str__(self) -> str:
        lines = [
            f"{self.quantized} GEMMs run in int8, and {len(self.sensitive)} are too sensitive. On "
            f"{self.batches} calibration batches, the RMS error from float32 is {self.error:.1%}."
        ]
        if self.pixels:
            lines.append(f"{self.labels:.2%} of labels agree. By class, the worst first:")
            lines += [f"  {name}: {x:.2%}" for name, x in list(self.classes.items())[:_MOST_SHOWN]]
        return "\n".join(lines)


def _error(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float((actual != expected).double().mean())
    kept = expected.isfinite()  # −∞ masks a class out.
    actual, expected = actual[kept].double(), expected[kept].double()
    spread = (expected - expected.mean()).norm() or expected.norm() or 1
    return float(((actual - expected).norm() / spread).nan_to_num(_WORST).clamp(max=_WORST))


def error(actual: Sequence[Results], expected: Sequence[Results]) -> float:
    joined = (
        [torch.cat([x.flatten() for x in each]) for each in zip(*calls)]
        for calls in (actual, expected)
    )
    return max((_error(*pair) for pair in zip(*joined) if pair[1].numel()), default=0)


def by_class(
    actual: Sequence[Results], expected: Sequence[Results]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """`pixels` and `matches`, which are empty unless the first result can be classes' scores."""
    firsts = [each[0] for each in expected if each and each[0].is_floating_point()]
    if len(counts := {x.shape[1:2] for x in firsts}) != 1 or min(counts) < (2,):
        return (), ()
    ours, theirs = (
        torch.cat([each[0].argmax(1).flatten() for each in calls]) for calls in (actual, expected)
    )
    pixels, matches = (
        tuple(x.bincount(minlength=firsts[0].shape[1]).tolist())
        for x in (theirs, theirs[ours == theirs])
    )
    return pixels, matches
