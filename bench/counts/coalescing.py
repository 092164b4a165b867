"""Runs the CUDA C++ kernels on the CPU shim, and measures how their gathers coalesce."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import pano_kernels as pk
from harness import stitch_cases
from harness.deform_cases import Deform
from pano_kernels.ops import fused
from support import compare, deform_layers, sanitized

_SECTOR_BYTES = 32


class Loads(NamedTuple):
    loads: int  # by whole warps
    sectors: int
    bytes: int  # distinct within each load

    @property
    def coalescing(self) -> float:
        return self.bytes / (_SECTOR_BYTES * self.sectors)


def _op(case, dtype: torch.dtype, layout: str) -> None:
    case.ours(**case.operands(dtype=dtype, layout=layout))


def _stitch(name: str, layout: str) -> None:
    case = stitch_cases.TUNED[name]
    frames = case.operands(dtype=torch.uint8, layout=layout)
    case.ours(frames)(**frames)


def _layer(layer: deform_layers.Layer) -> None:
    operands = {name: compare.channels_last(each) for name, each in layer.operands().items()}
    fused.deform_layer(*fused.deform_layer.positional(**operands, **layer.options))


# The benchmarks' layers, with fewer pixels or channels. Offsets are independent, with σ = 2 px.
_DMLP = Deform(16, 16, 1, 1, (100, 512), 16)
CASES: dict[str, Callable[[], None]] = {
    "dpe64 float32 nhwc": lambda: _op(Deform(64, 16, 3, 1, (32, 128)), torch.float32, "nhwc"),
    **{
        f"dmlp {dtype} {layout}": functools.partial(_op, _DMLP, getattr(torch, dtype), layout)
        for layout in ("nchw", "nhwc")
        for dtype in ("float32", "float16")
    },
    "fused-dpe64 float32 nhwc": lambda: _layer(deform_layers.Layer(64, 128, (32, 128))),
    "fused-stem float32 nhwc": lambda: _layer(deform_layers.Layer(3, 64, (128, 512), 7, 4)),
    "fused-dmlp float32 nhwc": lambda: _layer(deform_layers.dmlp(128, 128, (32, 128))),
    **{
        f"{name} uint8 {layout}": functools.partial(_stitch, name, layout)
        for layout in ("nhwc", "nchw")
        for name in ("rig6", "rig3", "rig6-plain")
    },
}


def measure(folder: Path) -> Iterator[tuple[str, Loads]]:
    """Builds in `folder`. The process must not have loaded its own CUDA module."""
    # Higher levels would copy a load instruction into several branches.
    flags = ["-Og", "-DSHIM_RECORDS_LOADS"]
    sanitized.build_shim(folder, flags=flags, host_sources=[sanitized.SHIM / "loads.cpp"])
    pk.__path__.insert(0, str(folder))
    take_totals = ctypes.CDLL(str(folder / "_cuda.so")).shim_take_load_totals
    for name, call in CASES.items():
        with torch.no_grad(), pk.use_backend("cuda"):
            call()
        take_totals(totals := (ctypes.c_longlong * 3)())
        yield name, Loads(*totals)
