"""Projects the runtime's ENet onto a DRIVE PX2, from camera frames to labels. It is no measurement.

The formula and its constants are projection.py's. The bytes are counted, not derived: the unchanged
kernels label a frame on the CPU shim, which notes each sector that each block touches. Prints the
targets that are missed, which make the exit status 1.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]

import torch  # noqa: E402

import projection  # noqa: E402
from counts import cuda_kernels  # noqa: E402
from gpu_counts import markdown  # noqa: E402
from harness.stitch_cases import SIX  # noqa: E402
from pano_kernels.export import write_stitch_file  # noqa: E402
from pano_kernels.export.runtime import Runtime  # noqa: E402
from pano_kernels.geometry import Camera, Cylinder, Stitcher  # noqa: E402
from pano_models import create_model  # noqa: E402
from pano_models.networks.segmenter import wrap_margin  # noqa: E402
from pano_models.pipeline.export import enet_file  # noqa: E402
from support import runtime_builds, sanitized  # noqa: E402

HEIGHT, WIDTH, CLASSES = 400, 2048, 19
MOST_BYTES, LEAST_FPS = 0.9e9, 30
TILE_ROWS = 64  # of the image, in the tallest tiles


def counting_library(folder):
    hooks = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
    return runtime_builds.on_shim(
        folder,
        ["-O2"],
        kernel_flags=hooks,
        host_sources=[sanitized.SHIM / "traffic.cpp"],
        link_flags=["-Wl,--wrap=malloc,--wrap=free"],
    ).library


def network_flops(width):
    """Of whole tiles, and of the whole margins."""
    with torch.device("meta"), torch.no_grad():
        model, x = create_model("enet", CLASSES).eval(), torch.empty(1, 3, HEIGHT, width)
        with projection.CostCounter() as cost:
            model(x)
    return cost.flops * -(-HEIGHT // TILE_ROWS) * TILE_ROWS / HEIGHT


def count(library, network, stitcher, margin, format, confidence):
    """The cost, and the bytes of constants that a launch's blocks share."""
    stitch = network.with_suffix(".stitch")
    write_stitch_file(stitcher, range(CLASSES), stitch, margin=margin)
    sizes = [each.size_hw for each in stitcher.sources]
    shapes = [(h, w, 3) if format == "rgb" else (h * 3 // 2, w) for h, w in sizes]
    frames = [torch.randint(256, each, dtype=torch.uint8) for each in shapes]
    with Runtime(stitch, network, library=library, confidence=confidence) as runtime:
        results = runtime(frames, format)
    ctypes.CDLL(library).shim_take_traffic(totals := (ctypes.c_longlong * 4)())
    *moved, shared = totals
    cost = projection.CostCounter()
    cost.bytes = sum(moved) + sum(each.nbytes for each in results if each is not None)
    # A byte of a frame lies under at most four box filters.
    cost.flops = network_flops(WIDTH + 2 * margin) + 2 * 4 * sum(each.numel() for each in frames)
    return cost, shared


def traffic(folder):
    scaling = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    camera = Camera.from_fov(WIDTH, HEIGHT, 60)
    image = Stitcher(camera, camera, antialias=False, **scaling), 0
    rig = Stitcher(SIX, Cylinder(WIDTH, HEIGHT), **scaling), wrap_margin(WIDTH)
    library, network = counting_library(folder), folder / "model.enet"
    enet_file.write(create_model("enet", CLASSES), network)
    slowdown, missed = projection.fitted_slowdown(), []
    rows = [("Frames", "GFLOP", "MB", "FPS", "MB from L2", "FPS without it")]
    for name, *case in (
        ("One RGB image", *image, "rgb", False),
        ("Six RGB cameras, 360°", *rig, "rgb", False),
        ("Six NV12 cameras, 360°, with confidence", *rig, "nv12_bt601", True),
    ):
        cost, shared = count(library, network, *case)
        moved, fps = cost.bytes, 1 / (cost.seconds_at_peak(projection.DRIVE_PX2) @ slowdown)
        cost.bytes += shared
        uncached = 1 / (cost.seconds_at_peak(projection.DRIVE_PX2) @ slowdown)
        figures = f"{cost.flops / 1e9:.1f}", round(moved / 1e6), f"{fps:.1f}"
        rows.append((name, *figures, round(shared / 1e6), f"{uncached:.1f}"))
        if moved > MOST_BYTES or fps < LEAST_FPS:
            missed.append(f"{name}: over {MOST_BYTES / 1e9} GB, or under {LEAST_FPS} FPS")
    return rows, missed


def instructions(nvcc):
    sources = [runtime_builds.RUNTIME / each for each in ("enet/enet.cu", "frames.cu")]
    rows = [("Kernel", "Shared KB", "Loop", "FMAs", "Registers", "Stack")]
    for name, each in sorted(cuda_kernels.count(nvcc, 61, sources).items()):
        name = name.replace("runtime::", "").replace("enet::", "").replace(" >", ">")
        counts = each.loop, each.fmas, each.registers, each.stack_bytes
        rows.append((f"`{name}`", round(each.shared_bytes / 1024), *counts))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true", help="count those for sm_61 instead")
    if parser.parse_args().instructions:
        nvcc = os.environ.get("PANO_TEST_NVCC_12") or sys.exit(
            "set PANO_TEST_NVCC_12 to an nvcc 12"
        )
        print(markdown(*instructions(nvcc)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        rows, missed = traffic(Path(folder))
    print(markdown(*rows))
    print("\n".join(f"Missed: {each}" for each in missed) or "Every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
