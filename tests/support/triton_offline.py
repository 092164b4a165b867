"""Compiles the Triton kernels that a call would launch, for any chip, without a GPU."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import pano_kernels as pk
from pano_kernels.ops._core import backends, triton_launch
from pano_kernels.ops._core.triton_launch import OPTIONS, Kernel


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple
    layer: tuple


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int
    tensor_cores: bool


class _Driver:
    def __init__(self, chip):
        self.chip = chip

    def get_current_target(self):
        return GPUTarget("cuda", self.chip, 32)

    def get_current_device(self):
        return self.chip  # Triton keeps one target a device.

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def recorded_launches():
    """Collects launches in place of running them."""
    launches = []

    def record(kernel, tensors, scalars, layer):
        launches.append(Launch(kernel, (*tensors, *scalars, layer), layer))

    with mock.patch.object(Kernel, "__call__", record):
        yield launches


def launches_on(chip, call):
    """What a call on CPU tensors would launch on a large GPU of that chip."""
    traits = {"has_large_smem": chip == 90, "sm_count": 132}
    with (
        recorded_launches() as launches,
        mock.patch.object(backends, "choose", return_value="triton"),
        mock.patch.multiple(triton_launch, **{k: lambda _, x=x: x for k, x in traits.items()}),
        pk.use_backend("triton"),
    ):
        call()
        triton_launch.forget_launches()
    return launches


def compile_for(chip, launch, config):
    triton.runtime.driver.set_active(_Driver(chip))
    options = launch.kernel.as_triton(config).all_kwargs() | OPTIONS
    return launch.kernel.function.warmup(*launch.arguments, grid=(1,), **options)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    tensor_cores = re.search(r"mma\.sync|wgmma\.mma_async", compiled.asm["ptx"]) is not None
    return Resources(int(registers), int(stack), compiled.metadata.shared, tensor_cores)
