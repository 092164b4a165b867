"""One small case of each kind that the kernels treat differently, for the shared tests."""

import pytest

from support import deform
from support.attention import Channel, Fast, Position
from support.resample import Remap, Stitch
from support.upsample import Loss

CASES = {
    **deform.KINDS,
    "position": Position(heads=2, scale=0.7),
    "channel": Channel(),
    "fast": Fast(),
    "loss": Loss(),
    "remap": Remap(),
    "stitch": Stitch(),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def random_case(rng, kind, all_widths, largest):
    widths = rng.choices(all_widths, k=2)
    size, other = ((rng.randint(2, largest[0]), rng.randint(2, largest[1])) for _ in range(2))
    return [
        Position(*widths, size, other, heads=rng.randint(1, 3), batch=1),
        Fast(*widths, size, other, averaged=kind % 2 == 0),
        Channel(widths[0], size),
        Loss(widths[0], size, (3 * other[0], 3 * other[1]), rng.random() < 0.5),
        deform.mlp(*widths, size=size, wrap=rng.random() < 0.5),
        Remap(widths[0], size, other, wrap=rng.random() < 0.5),
        Stitch(rng.randint(1, 5), size, other, box=rng.choice([1, 3, 9])),
    ][kind % 7]
