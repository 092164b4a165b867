"""The machine's ceilings, its clock and its memory use, for a CPU or a GPU."""

import ctypes
import functools
import re
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from pano_kernels.ops._core import native
from pano_models.pipeline.machine import cpu_name, installed_versions

_PACKAGES = (
    "torch",
    "triton",
    "torchvision",
    "onnxruntime",
    "openvino",
    "nncf",
    "opencv-python-headless",
)


def describe(device):
    metadata = installed_versions(_PACKAGES)
    if device == "cuda":
        return {"hardware": torch.cuda.get_device_name(), "cuda": torch.version.cuda, **metadata}
    threads = f"{torch.get_num_threads()} threads, {native.instruction_set()}"
    return {"hardware": f"{cpu_name()}, {threads}", **metadata}


def clock():
    """Seconds, once the GPU has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(function, rounds=7, calls=1):
    times = []
    for _ in range(rounds + 1):
        start = clock()
        for _ in range(calls):
            function()
        times.append((clock() - start) / calls)
    return statistics.median(times[1:])


@functools.cache
def copy_rate(device):
    """Bytes read plus bytes written, a second, at best."""
    source, target = torch.rand(2, 2**26, device=device)
    return (
        2 * source.nbytes / min(median_seconds(lambda: target.copy_(source), 3) for _ in range(15))
    )


@functools.cache
def _gpu_gemm_rate(dtype):
    square = torch.randn(4096, 4096, device="cuda", dtype=dtype)
    return 2 * 4096**3 / median_seconds(lambda: square @ square, calls=4)


def gemm_rate(device, dtype):
    """FLOP/s of cuBLAS, or of oneDNN's convolution just now, since a CPU's clock drifts."""
    if device == "cuda":
        return _gpu_gemm_rate(dtype)
    image = torch.randn(1, 128, 100, 512, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(128, 128, 3, 3, dtype=dtype)
    return (
        2
        * weight.numel()
        * 100
        * 512
        / median_seconds(lambda: F.conv2d(image, weight, padding=1), 11)
    )


def roofline_seconds(flops, moved_bytes, device, dtype):
    return max(flops / gemm_rate(device, dtype), moved_bytes / copy_rate(device))


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(function, device):
    """The most memory that a call adds, its results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    native.release_workspace()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that malloc kept would be used unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    function()
    return _resident("VmHWM") - before


def graph_seconds(function, calls):
    """A call's time on the GPU alone, replayed from a CUDA graph on the current side stream."""
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(calls):
            function()
    finally:
        graph.capture_end()
    return median_seconds(graph.replay, rounds=2, calls=2 if calls > 1 else 1) / calls
