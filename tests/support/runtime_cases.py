"""The builds, the rig and the stand-in engines that the C API's and the runtime's tests share."""

import fcntl
import os

import pytest
import torch

import build_native
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from support import runtime_builds, sanitized

RIG = Rig(
    Camera.from_fov(width, height, 110, yaw_deg=yaw, name=str(yaw))
    for width, height, yaw in ((48, 32, 0), (150, 90, 150))
)
SCALING = {"mean": (0.5, 0.4, 0.6), "std": (0.2, 0.3, 0.1)}
LABELS = [0, 1, 255, 2, 3]
FLOAT, HALF, INT32, UINT8 = 0, 1, 3, 5  # TensorRT's DataType


def build(request, kind):
    """Once for all of a run's workers. Only "shim" and "gpu" load into Python."""
    base = request.getfixturevalue("tmp_path_factory").getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"runtime-{kind}"
    if kind == "gpu":
        request.getfixturevalue("real_gpu")
        if not build_native.find_nvcc():
            pytest.skip("needs nvcc")
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if kind == "shim":
            return runtime_builds.on_shim(folder, ["-O1"], tensorrt=10)
        if kind == "gpu":
            built = runtime_builds.on_gpu(folder, build_native.find_nvcc(), tensorrt=10)
        else:
            built = runtime_builds.on_shim(folder, [*sanitized.FLAGS, "-O0"], tensorrt=4)
        for name in runtime_builds.PROGRAMS:
            built.program(name)
        return built


def stitcher(**options):
    return Stitcher(RIG, Cylinder(70, 19), **SCALING, **options)


def frames(seed=0):
    """uint8 [H, W, 3] for each camera."""
    torch.manual_seed(seed)
    return [torch.randint(256, (*each.size_hw, 3), dtype=torch.uint8) for each in RIG.cameras]


def stitched(stitcher, frames):
    """By the float op, from [H, W, 3] of 0 to 255."""
    return stitcher([each.permute(2, 0, 1)[None] / 255 for each in frames])


def write_engine(path, output, *inputs, weights=(), kind="plain"):
    """For tests/shim/NvInfer.h. A tensor is its DataType, and then its shape without the batch."""
    words = [kind, 1 + len(inputs)]
    for index, (dtype, *shape) in enumerate((output, *inputs)):
        words += [f"input{index}" if index else "output", int(index > 0), dtype, len(shape), *shape]
    path.write_text(" ".join(map(str, [*words, *torch.as_tensor(weights).flatten().tolist()])))
    return path
