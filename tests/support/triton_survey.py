"""Compiles every Triton configuration for one chip, and prints each one's resources as JSON lines.

A script, since Triton cannot compile in a process that has its interpreter on.
"""

import json
import sys
from functools import partial
from unittest import mock

import torch

import pano_kernels as pk
from pano_kernels.ops._core import triton_launch
from support import compare, fused_layers, triton_offline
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


def _calls(dtype, layout, odd):
    for name, case in (ODD_LAYERS if odd else LAYERS).items():
        operands = case.operands()
        yield name, partial(compare.with_gradients, case.ours, operands, dtype=dtype, layout=layout)
    for name in fused_layers.NAMES:
        yield name, partial(fused_layers.call, name, dtype)
    yield "argmax", partial(pk.upsample_argmax, torch.empty(1, 3, 8, 8, dtype=dtype), 32)


def survey(chip, dtype, layout, depth):
    """Odd layers have 64-bit indices and ordered gradients. Only "all" tries each configuration."""
    torch.use_deterministic_algorithms(odd := depth == "odd")
    wide = dict.fromkeys(("needs_int64_indices", "spans_int64"), lambda *_: odd)
    for name, call in _calls(getattr(torch, dtype), layout, odd):
        with mock.patch.multiple(triton_launch, **wide):
            launches = triton_offline.launches_on(chip, call)
        for launch in launches:
            for config in launch.kernel.candidates(launch.layer)[: None if depth == "all" else 1]:
                used = triton_offline.resources(triton_offline.compile_for(chip, launch, config))
                row = {"layer": name, "kernel": launch.kernel.function.__name__, "config": config}
                print(json.dumps(row | used._asdict()))


if __name__ == "__main__":
    survey(int(sys.argv[1]), *sys.argv[2:])
