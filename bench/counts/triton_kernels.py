"""Compiles the Triton kernels that some calls launch, for sm_90, and counts each one."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton

from counts import sass
from harness.deform_cases import TUNED
from pano_kernels.ops._core import triton_launch
from support import compare, fused_layers, triton_offline
from support.attention import Channel, Fast, Position

CHIP = 90
TOOLS = Path(triton.knobs.nvidia.cuobjdump.path).parent


def _train(case) -> None:
    layout = "channels_last"
    compare.with_gradients(case.ours, case.operands(), dtype=torch.float16, layout=layout)


# Each makes calls on CPU tensors, whose launches are recorded and do not run.
CASES: dict[str, Callable[[], object]] = {
    **{name: functools.partial(_train, case) for name, case in TUNED.items()},
    "position3200": lambda: _train(Position(64, 512, (25, 128), (25, 128), batch=1)),
    "channel3200": lambda: _train(Channel(512, (25, 128), batch=1)),
    "fast12800": lambda: _train(Fast(32, 128, (50, 256), (50, 256), batch=1)),
    **{x: functools.partial(fused_layers.call, x, torch.float16) for x in fused_layers.NAMES},
}


def count() -> Iterator[tuple[str, str, triton_launch.Config, sass.Counts]]:
    """Each launch's case, kernel, first configuration and counts."""
    for name, call in CASES.items():
        for launch in triton_offline.launches_on(CHIP, call):
            config = launch.kernel.candidates(launch.layer)[0]
            compiled = triton_offline.compile_for(CHIP, launch, config)
            with tempfile.TemporaryDirectory() as folder:
                (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
                ((kernel, counts),) = sass.read(cubin, TOOLS).items()
            yield name, kernel, config, counts._replace(shared_bytes=compiled.metadata.shared)
