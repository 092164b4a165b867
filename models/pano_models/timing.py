"""Times a call as a user waits for it."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

_WARM_UP_CALLS, _FEWEST_CALLS = 2, 5


def latencies(call: Callable[[], object], device: torch.device, seconds: float) -> list[float]:
    """In milliseconds, each from the call until its results are complete."""

    def timed() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return 1000 * (time.perf_counter() - start)

    for _ in range(_WARM_UP_CALLS):
        timed()
    found: list[float] = []
    end = time.perf_counter() + seconds
    while len(found) < _FEWEST_CALLS or time.perf_counter() < end:
        found.append(timed())
    return found


class Summary(NamedTuple):
    """Of latencies, in milliseconds. `pano bench --json` stores these names."""

    calls: int
    mean: float
    min: float
    p25: float
    p50: float
    p75: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, latencies_ms: Sequence[float]) -> Self:
        percentiles = np.percentile(latencies_ms, (0, 25, 50, 75, 90, 99, 100))
        return cls(len(latencies_ms), float(np.mean(latencies_ms)), *percentiles.tolist())

    @property
    def spread(self) -> float:
        """Half the interquartile range, over the median."""
        return (self.p75 - self.p25) / 2 / self.p50
