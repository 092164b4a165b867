"""Builds the native modules under sanitizers, the CUDA one on the shim, and runs tests on them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import build_native

ROOT = Path(__file__).resolve().parents[2]
SHIM = ROOT / "tests" / "shim"
FIBERS = SHIM / "fibers.cpp"
FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMPILER = ["g++"]
needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux"
)


def build_cpu(folder, variant, instructions, edited_sources=None):
    """With one variant's kernels in the place of each. `edited_sources` stands in for csrc/."""
    sources = edited_sources or build_native.SOURCES
    flags = [*FLAGS, "-fopenmp", "-Wno-psabi", "-iquote", str(sources)]
    command = build_native.host_command(COMPILER, flags)
    kernels = [*command, *instructions, *build_native.MATH_FLAGS, f"-DPANO_ISA={variant}"]
    aliases = [f"-D{name}={variant}" for name in ("baseline", *build_native.X86_VARIANTS)]
    units = [build_native.binding("cpu", command)]
    for each in sorted((sources / "cpu").rglob("*.cpp")):
        units.append(
            build_native.Unit(
                each.stem, each, [*command, *aliases] if each.stem == "dispatch" else kernels
            )
        )
    build_native.link(units, [*COMPILER, *flags], folder / "_cpu.so", folder / "cpu")


def build_shim(folder, edited_headers=None, flags=FLAGS, host_sources=()):
    """`edited_headers` is a folder whose files stand in for those of csrc/."""
    command = build_native.host_command(COMPILER, [*flags, f"-I{SHIM}"])
    device = [*command, "-fno-strict-aliasing", "-include", "cuda_runtime.h", "-x", "c++"]
    units = [
        *(build_native.Unit(each.stem, each, command) for each in (FIBERS, *host_sources)),
        build_native.binding(
            "cuda", command, PANO_DEVICE_TYPE="cpu", PANO_ARCHITECTURES="the shim"
        ),
    ]
    for source in (*build_native.cuda_sources(), *build_native.c_api_sources()):
        edited = edited_headers and (edited_headers / "cuda" / f"{source.stem}.cuh").exists()
        headers = ["-iquote", str(edited_headers)] if edited else []
        units.append(build_native.Unit(source.stem, source, [*device, *headers]))
    build_native.link(units, [*COMPILER, *flags], folder / "_cuda.so", folder / "cuda")


def run_tests(folder, *arguments):
    """Run pytest with the modules in `folder` in place of the installed ones."""
    runtimes = [
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python never frees everything, and with a GPU in sight the suite would not use the shim.
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider"]
    command += [f"--native-modules={folder}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def assert_passes(result, at_least):
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= at_least
