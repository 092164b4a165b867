"""Compiles every Triton configuration for one chip, and prints each one's resources as JSON lines.

A script, since Triton cannot compile in a process that has its interpreter on.
"""

import json
import sys
from unittest import mock

import torch

import pano_kernels as pk
from pano_kernels.ops._core import backends, triton_launch
from support import compare, triton_offline
from support.attention import Channel, Fast, Position
from support.deform import Conv, mlp

LAYERS = {
    "stem": Conv(3, 64, (512, 512), (7, 7), (4, 4), (3, 3), batch=1),
    "dpe": Conv(64, 128, (128, 128), (3, 3), batch=1),
    "small_dpe": Conv(320, 128, (16, 32), (3, 3), batch=1),
    "dmlp": mlp(128, 128, size=(128, 128), batch=1),
    "position": Position(64, 512, (64, 64), (64, 64), batch=1),
    "channel": Channel(512, (16, 32), batch=1),
    "fast": Fast(32, 128, (16, 32), (16, 32), batch=1),
}
# Shapes that take other branches, or that Triton specialises on.
ODD_LAYERS = {
    "grouped": Conv(18, 14, groups=2, offset_groups=3, wrap=True, mask=False, bias=False),
    "one_pixel": Conv(1, 1, (1, 1), (1, 1), padding=(0, 0), batch=1),
    "deep_position": Position(150, 300, (3, 5), (23, 29)),
    "encoder": Position(64, 64, (16, 32), (4, 8), heads=2),
    "one_query": Position(1, 1, (1, 1), (1, 1), batch=1),
    "deep_fast": Fast(150, 70, (3, 5), (23, 29)),
    "one_fast": Fast(1, 1, (1, 1), (1, 1), batch=1),
    "one_channel": Channel(1, (1, 1), batch=1),
}
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launches(case, dtype, layout, chip):
    with (
        triton_offline.recorded_launches() as recorded,
        mock.patch.object(backends, "choose", return_value="triton"),
        mock.patch.object(triton_launch, "has_large_smem", return_value=chip == 90),
        pk.use_backend("triton"),
    ):
        compare.with_gradients(case.ours, case.operands(), dtype=dtype, layout=layout)
    return recorded


def survey(chip, dtype, layout, odd):
    """Odd layers get the first configuration only, with 64-bit indices and ordered gradients."""
    torch.use_deterministic_algorithms(odd)
    for name, case in (ODD_LAYERS if odd else LAYERS).items():
        with mock.patch.object(triton_launch, "needs_int64_indices", return_value=odd):
            recorded = launches(case, getattr(torch, dtype), layout, chip)
        for launch in recorded:
            for config in launch.kernel.candidates(launch.layer)[: 1 if odd else None]:
                used = triton_offline.resources(triton_offline.compile_for(chip, launch, config))
                row = {"layer": name, "kernel": launch.kernel.function.__name__, "config": config}
                print(json.dumps(row | used._asdict()))


if __name__ == "__main__":
    survey(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:] == ["odd"])
