"""Prints the frame rates that FLOPs and bytes suggest for each target. None is a measurement.

A frame takes FLOPs / peak rate + bytes / (efficiency · bandwidth), summed over unfused layers. The
efficiency is fitted to the three rates that P2PDA's authors published for a GTX 1080 Ti.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from pano_kernels.export import caffe
from pano_kernels.export.onnx import tracing
from pano_kernels.export.onnx.rewrites import Rewrites
from pano_kernels.ops._core import backends
from pano_models import create_model

PUBLISHED_FPS = {"erfnet": 32.3, "fanet": 67.7, "danet": 17.2}
# FLOP/s and bytes/s
GTX_1080_TI, DRIVE_PX2, RTX_4090 = (11.3e12, 484e9), (3e12, 80e9), (82.6e12, 1008e9)
NETWORKS = (
    "enet", "erfnet", "fanet", "danet", "segformer_b0", "segformer_b1", "trans4pass_tiny",
    "trans4pass_plus_tiny", "trans4pass_small", "trans4pass_plus_small",
)  # fmt: skip
SIZES = [(8 * round(width * 400 / 2048 / 8), width) for width in range(2048, 0, -128)]
INT8_SPEED_UP = 4  # dp4a


class CostCounter(TorchDispatchMode):
    """Counts FLOPs, those of them that INT8 could take, and the bytes read and written."""

    def __init__(self):
        super().__init__()
        self.flops = self.int8_flops = self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        if count := flop_registry.get(func.overloadpacket):
            self.flops += (flops := count(*args, **(kwargs or {}), out_val=result))
            if func is torch.ops.aten.convolution.default and not args[6] and args[8] == 1:
                outputs, inputs = args[1].shape[:2]
                predicts_offsets = outputs == 3 * inputs
                self.int8_flops += flops * (outputs % 4 == inputs % 4 == 0 and not predicts_offsets)
        return result

    def seconds_at_peak(self, gpu, int8=False):
        saved = self.int8_flops * (1 - 1 / INT8_SPEED_UP) if int8 else 0
        return np.array([(self.flops - saved) / gpu[0], self.bytes / gpu[1]])


@torch.no_grad()
def onnx_cost(name, size):
    with torch.device("meta"):
        model, x = create_model(name).eval(), torch.empty(1, 3, *size)
        with backends.lowering(), Rewrites(), CostCounter() as cost:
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
            onnx_cost(name, SIZES[0]).seconds_at_peak(GTX_1080_TI) * fps
            for name, fps in PUBLISHED_FPS.items()
        ]
    )
    return np.array([1, (1 - compute) @ memory / (memory @ memory)])


def main():
    slowdown = fitted_slowdown()
    print(f"Bandwidth efficiency: {1 / slowdown[1]:.2f}")
    for title, gpu, count, names, precisions in (
        ("GTX 1080 Ti", GTX_1080_TI, onnx_cost, NETWORKS, (False, True)),
        ("RTX 4090", RTX_4090, onnx_cost, NETWORKS, (False,)),
        ("DRIVE PX2", DRIVE_PX2, caffe_cost, NETWORKS[:2], (False,)),
    ):
        print(f"\n{title}: GFLOP and GB at 400×2048; FPS there, and the largest size with 30 FPS")
        for name in names:
            costs = {SIZES[0]: (full := count(name, SIZES[0]))}
            cells = [name, f"{full.flops / 1e9:.0f}", f"{full.bytes / 1e9:.1f}"]
            for int8 in precisions:
                for size in SIZES:
                    costs[size] = costs.get(size) or count(name, size)
                    if costs[size].seconds_at_peak(gpu, int8) @ slowdown <= 1 / 30:
                        break
                cells += [
                    f"{1 / (full.seconds_at_peak(gpu, int8) @ slowdown):.0f}",
                    "{}×{}".format(*size),
                ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
