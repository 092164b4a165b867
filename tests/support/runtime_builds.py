"""Builds csrc/runtime as strict C++11: on the shim, or with nvcc for the GPU that is present."""

import shutil
import subprocess

import torch

import build_native
from build_native import SOURCES, Unit
from support import sanitized

RUNTIME = SOURCES / "runtime"
PROGRAMS = {
    "segment": sanitized.ROOT / "examples" / "px2" / "segment.cpp",
    "pano_bench": RUNTIME / "programs" / "bench.cu",
}
_SOURCES = [
    *(SOURCES / each for each in ("c_api/pano.cu", "cuda/resample.cu", "cuda/upsample.cu")),
    *sorted({*RUNTIME.rglob("*.cu"), *RUNTIME.glob("*.cpp")} - {*PROGRAMS.values()}),
]


def _stand_in_tensorrt(folder, release):
    """In a folder of its own, since nvcc must not find the shim's other headers."""
    if release is None:
        return []
    (folder / "include").mkdir(parents=True, exist_ok=True)
    shutil.copy2(sanitized.SHIM / "NvInfer.h", folder / "include")
    return [f"-I{folder / 'include'}", "-DPANO_TENSORRT", f"-DNV_TENSORRT_MAJOR={release}"]


class Build:
    """libpano_runtime.so in `folder`, where a later build reuses the objects."""

    def __init__(self, folder, compiler, linker, host_units=()):
        self.compiler, self.linker = compiler, linker
        self.library = folder / "libpano_runtime.so"
        if not self.library.exists():
            units = [*(Unit(each.stem, each, compiler) for each in _SOURCES), *host_units]
            build_native.link(units, linker, self.library, folder / "objects")

    def program(self, name):
        if not (target := self.library.with_name(name)).exists():
            subprocess.run([*self.compiler, "-c", PROGRAMS[name], "-o", f"{target}.o"], check=True)
            subprocess.run([*self.linker, f"{target}.o", self.library, "-o", target], check=True)
        return target


def on_shim(folder, flags, tensorrt=None, kernel_flags=(), host_sources=(), link_flags=()):
    host = build_native.host_command(sanitized.COMPILER, [*flags, f"-I{sanitized.SHIM}"])
    strict = ["-std=c++11", "-Werror", "-fno-strict-aliasing", "-include", "cuda_runtime.h"]
    compiler = [*host, *strict, *kernel_flags, *_stand_in_tensorrt(folder, tensorrt), "-x", "c++"]
    units = [Unit(each.stem, each, host) for each in (sanitized.FIBERS, *host_sources)]
    return Build(folder, compiler, [*sanitized.COMPILER, *flags, *link_flags], units)


def on_gpu(folder, nvcc, tensorrt):
    compiler = build_native.nvcc_command(
        nvcc, ["sm_{}{}".format(*torch.cuda.get_device_capability())]
    )
    linker = [nvcc, "-Wno-deprecated-gpu-targets"]
    return Build(folder, [*compiler, *_stand_in_tensorrt(folder, tensorrt)], linker)
