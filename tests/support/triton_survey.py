"""Compiles every Triton configuration for one chip, and prints each one's resources as JSON lines.

A script, since Triton cannot compile in a process that has its interpreter on.
"""

import json
import sys
from unittest import mock

import torch

import pano_kernels as pk
from pano_kernels.ops import backends, triton_launch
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
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launches(case, dtype, layout, chip):
    with (
        triton_offline.recorded_launches() as recorded,
        mock.patch.object(backends, "choose", return_value="triton"),
        mock.patch.object(triton_launch, "is_roomy", return_value=chip == 90),
        pk.use_backend("triton"),
    ):
        compare.with_gradients(case.ours, case.operands(), dtype=dtype, layout=layout)
    return recorded


def survey(chip, dtype, layout, names):
    for name in names or LAYERS:
        for launch in launches(LAYERS[name], getattr(torch, dtype), layout, chip):
            for config in launch.kernel.candidates(launch.layer):
                used = triton_offline.resources(triton_offline.compile_for(chip, launch, config))
                kernel = launch.kernel.function.__name__
                print(
                    json.dumps(
                        {"layer": name, "kernel": kernel, "config": config, **used._asdict()}
                    )
                )


if __name__ == "__main__":
    survey(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
