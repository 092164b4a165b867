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
