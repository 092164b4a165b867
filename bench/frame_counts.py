"""Prints each network's launches and bytes for a frame to labels, on a GPU in float16.

It needs no GPU: the frame is captured in the stand-in's CUDA graph, and none of our kernels runs.
Bytes are those of each launch's operands and results. The exit status is 1 if a target is missed.
"""

import argparse
import collections
import sys
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import pano_kernels as pk
from harness.targets import FRAME_COUNTS
from pano_models import optimize
from support import lively, stand_in_gpu

NETWORKS = (
    "trans4pass_tiny", "trans4pass_small", "trans4pass_plus_tiny", "trans4pass_plus_small",
    "segformer_b1", "danet", "fanet", "erfnet", "enet",
)  # fmt: skip


def moved_bytes(launch):
    """A broadcast operand is read once, and so is one that is passed twice."""
    distinct = {(x.data_ptr(), x.shape, x.stride()): x for x in (*launch.reads, *launch.writes)}
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in distinct.values())


def launches_of(call):
    """Of a second call, since a first also packs weights."""
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
    return graph.launches


def frame_launches(name, size=(400, 2048)):
    model = lively.network(name)
    with (
        stand_in_gpu.installed(),
        # These checks would run each kernel on the interpreter, at full size.
        mock.patch("pano_kernels.inference.functional.verify"),
        mock.patch("pano_kernels.inference.plan.check_kernels", return_value=[]),
        # Those checks also pack the weights, which streams may share.
        mock.patch("pano_kernels.inference.streams._MOST_STREAMS", 1),
    ):
        fast = optimize(model.cuda(), dtype=torch.float16)
        x = torch.zeros(1, *size, 3, device="cuda").permute(0, 3, 1, 2)
        pk.explain(fast, (x,))  # Planning waits for the GPU, which a capture forbids.
        return launches_of(lambda: fast.predict(x))


def _by_kernel(launches):
    sizes = collections.defaultdict(list)
    for each in launches:
        sizes[each.name].append(moved_bytes(each))
    return sorted(sizes.items(), key=lambda item: -sum(item[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--kernels", action="store_true", help="also a row for each kernel")
    options, misses = parser.parse_args(), 0
    print("| 400×2048, float16 | Launches | MB | Target |\n|---|---|---|---|")
    for name in options.networks:
        launches, verdict = frame_launches(name), ""
        moved = sum(map(moved_bytes, launches))
        if name in FRAME_COUNTS:
            most_launches, most_bytes = FRAME_COUNTS[name]
            misses += (missed := len(launches) > most_launches or moved > most_bytes)
            verdict = (
                f"{most_launches} and {most_bytes / 1e6:,.0f}: {'missed' if missed else 'met'}"
            )
        print(f"| {name} | {len(launches)} | {moved / 1e6:,.0f} | {verdict} |", flush=True)
        for kernel, sizes in _by_kernel(launches) if options.kernels else ():
            print(f"| · `{kernel}` | {len(sizes)} | {sum(sizes) / 1e6:,.0f} | |")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
