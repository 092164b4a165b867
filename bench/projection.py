"""Prints the frame rates that FLOPs and bytes suggest for each target. None is a measurement.

A frame takes FLOPs / peak rate + bytes / (efficiency · bandwidth), over the exported graph. The
efficiency is fitted to the three rates that P2PDA's authors published for a GTX 1080 Ti.
"""

import argparse
import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import onnx_cost
import pano_kernels as pk
from harness.stitch_cases import SIX
from pano_kernels.export import caffe, targets
from pano_kernels.export.onnx import graphs, tracing, writer
from pano_kernels.geometry import Cylinder, Stitcher
from pano_models import create_model
from pano_models.pipeline.graphs import Logits, Pipeline
from pano_models.sizes import parse_size

PUBLISHED_FPS, PUBLISHED_SIZE = {"erfnet": 32.3, "fanet": 67.7, "danet": 17.2}, (400, 2048)
# FLOP/s and bytes/s
GTX_1080_TI, DRIVE_PX2, RTX_4090 = (11.3e12, 484e9), (3e12, 80e9), (82.6e12, 1008e9)
NETWORKS = (
    "enet", "erfnet", "fanet", "danet", "segformer_b0", "segformer_b1", "trans4pass_tiny",
    "trans4pass_plus_tiny", "trans4pass_small", "trans4pass_plus_small",
)  # fmt: skip
INT8_SPEED_UP = 4  # dp4a


class Cost:
    """FLOPs, those of them that run in INT8, and the bytes read and written."""

    def __init__(self, flops=0, int8_flops=0, bytes=0):
        super().__init__()
        self.flops, self.int8_flops, self.bytes = flops, int8_flops, bytes

    def seconds_at_peak(self, gpu):
        saved = self.int8_flops * (1 - 1 / INT8_SPEED_UP)
        return np.array([(self.flops - saved) / gpu[0], self.bytes / gpu[1]])


class CostCounter(Cost, TorchDispatchMode):
    """Counts the operators that torch runs, unfused."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        return result


@torch.no_grad()
def eager_cost(name, size):
    """As the published rates were measured: in plain PyTorch."""
    with torch.device("meta"):
        model, x = create_model(name).eval(), torch.empty(1, 3, *size)
        with pk.use_backend("reference"), CostCounter() as cost:
            model(x)
    return cost


@torch.no_grad()
def caffe_cost(name, size):
    x = torch.zeros(1, 3, *size)
    translator = caffe.Translator(tracing.program(create_model(name).eval(), [x]).module())
    with CostCounter() as cost:
        translator.run(translator.layers.input(x))
    return cost


def fitted_slowdown():
    """1 and 1 / efficiency, with the least relative error."""
    compute, memory = np.transpose(
        [
            eager_cost(name, PUBLISHED_SIZE).seconds_at_peak(GTX_1080_TI) * fps
            for name, fps in PUBLISHED_FPS.items()
        ]
    )
    return np.array([1, (1 - compute) @ memory / (memory @ memory)])


def deployed_cost(name, size, rig, pipeline, precision, plugins):
    """Of what `pano export` writes with these options, in the C++ runtime, and its bytes."""
    model = create_model(name)
    for parameter in model.parameters():  # The exporter would drop a branch that is scaled by 0.
        torch.nn.init.uniform_(parameter, 0.5, 1)
    stitcher, pixels = rig and Stitcher(rig, Cylinder(*size[::-1])), math.prod(size)
    sizes = [camera.size_hw for camera in rig.cameras] if rig else [size]
    frames = [torch.zeros(1, *each, 3, dtype=torch.uint8) for each in sizes]
    around = sum(each.nbytes for each in frames) + 2 * pixels  # and the labels, with their mask
    if pipeline:  # The runtime copies each frame into the engine, and reads int32 labels.
        module, inputs = Pipeline(model, stitcher, wrap=bool(rig)), frames
        around += sum(each.nbytes for each in frames) + 4 * pixels
    else:  # It stitches into the input, and reads the logits.
        module, inputs = Logits(model, wrap=bool(rig)), [torch.zeros(1, 3, *size)]
        around += sum(each.nbytes for each in stitcher.lut[:3]) if rig else 3 * 4 * pixels
        around += 4 * pixels * (3 + model.classes.output_count)
    lowered = writer.lowered_graph(
        *tracing.on_cpu(module, inputs), targets.named("gtx1080ti"), precision, None, plugins
    )
    if pipeline:
        lowered.graph.outputs.pop()  # the logits, which only the check reads
    graphs.prune(lowered)
    flops, int8_flops, moved = onnx_cost.count(lowered.graph, precision == "int8")
    moved["runtime"] = around
    return Cost(flops, int8_flops, moved.total()), moved


def totals(cost):
    return f"{cost.flops / 1e9:.0f}", f"{cost.bytes / 1e6:,.0f}"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--size", default="400x2048", help="of the labels")
    parser.add_argument("--rig", action="store_true", help="six 900×1600 cameras, over 360°")
    parser.add_argument("--no-pipeline", action="store_true", help="the runtime stitches")
    parser.add_argument("--bytes", action="store_true", help="also print where the bytes go")
    options = parser.parse_args()
    size, slowdown = parse_size("--size", options.size), fitted_slowdown()
    rig = SIX if options.rig else None

    def fps(cost, gpu):
        return f"{1 / (cost.seconds_at_peak(gpu) @ slowdown):.0f}"

    print(f"Bandwidth efficiency: {1 / slowdown[1]:.2f}")
    print_row("Network", "Graph", "GFLOP", "MB", "GTX 1080 Ti", "in int8", "RTX 4090")
    for name in options.networks:
        for plugins in (False, True):
            (cost, moved), (in_int8, _) = (
                deployed_cost(name, size, rig, not options.no_pipeline, precision, plugins)
                for precision in ("float32", "int8")
            )
            rates = fps(cost, GTX_1080_TI), fps(in_int8, GTX_1080_TI), fps(cost, RTX_4090)
            print_row(name, "plugins" if plugins else "standard", *totals(cost), *rates)
            if options.bytes:
                print(", ".join(f"{kind} {n / 1e6:,.0f}" for kind, n in (+moved).most_common()))
    if as_caffe := [each for each in NETWORKS[:2] if each in options.networks and not rig]:
        print_row("Caffe graph", "GFLOP", "MB", "DRIVE PX2")
    for name in as_caffe:
        cost = caffe_cost(name, size)
        print_row(name, *totals(cost), fps(cost, DRIVE_PX2))


if __name__ == "__main__":
    main()
