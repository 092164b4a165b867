"""Compiles the CUDA C++ kernels for one chip, as the build does, and counts each one."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import build_native
from counts import sass


def _tools(nvcc: str) -> Path:
    """nvcc's own disassembler, or else the one that comes with Triton."""
    if Path(nvcc).with_name("cuobjdump").exists():
        return Path(nvcc).parent
    from counts.triton_kernels import TOOLS

    return TOOLS


def _readable(mangled: str) -> str:
    name = subprocess.check_output(["c++filt", "--no-params", mangled], text=True).strip()
    return re.sub(r"pano::(cuda::)?|\(anonymous namespace\)::|_kernel", "", name)


def count(nvcc: str, chip: int, sources: Sequence[Path] = ()) -> dict[str, sass.Counts]:
    """By the kernel's name and template arguments."""
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernels.cubin")
        for source in sources or build_native.cuda_sources():
            command = build_native.nvcc_command(nvcc, [f"sm_{chip}"])
            subprocess.run([*command, "-cubin", source, "-o", cubin], check=True)
            counts |= sass.read(cubin, _tools(nvcc))
    return {_readable(name): each for name, each in counts.items()}
