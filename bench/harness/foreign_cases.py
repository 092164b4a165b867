"""torchvision's and timm's networks under `pk.optimize`, beside the runtimes and PyTorch."""

import copy
import functools
import math
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import pano_kernels as pk
from harness import runtimes
from harness.case import Case, Contender
from support import foreign_networks


@functools.lru_cache(1)
def _network(name):
    return foreign_networks.create(name).requires_grad_(False)


@functools.lru_cache(1)
def _exported(case):
    """As torch's own exporter writes it."""
    example = (torch.randn(1, 3, *case.size),)
    program = torch.onnx.export(_network(case.name), example, input_names=["x"], verbose=False)
    return program.model_proto.SerializeToString()


def _first_result(module):
    def run(x):
        return tree_leaves(module(x))[0]

    run.release = getattr(module, "release_memory", lambda: None)
    return run


@dataclass(frozen=True)
class Foreign(Case):
    name: str
    size: tuple[int, int]

    @property
    def inexact(self):
        """OpenVINO's ViT is off by 1.5e-3 of the largest value."""
        return [("openvino", "float32")] if self.name.startswith("vit") else []

    def draw(self, batch, normal):
        return {"x": normal(batch, 3, *self.size)}

    def tolerance(self, dtype):
        return 1e-4

    def error(self, output, expected):
        return (output - expected).abs().max() / expected.abs().max()

    def trusted(self, x):
        return _first_result(_network(self.name))(x)

    def flops(self, batch):
        with FlopCounterMode(display=False) as count:
            copy.deepcopy(_network(self.name)).to("meta")(
                torch.empty(batch, 3, *self.size, device="meta")
            )
        return count.get_total_flops()

    def _optimized(self, operands):
        return _first_result(pk.optimize(_network(self.name), (torch.randn(1, 3, 64, 64),)))

    def _eager(self, operands):
        module = copy.deepcopy(_network(self.name)).to(memory_format=torch.channels_last)
        return _first_result(module)

    def contenders(self):
        return {
            "ours": Contender(self._optimized, ("cpu",), backward=False),
            "eager": Contender(self._eager, ("cpu",), backward=False),
            "openvino": runtimes.openvino(lambda _: _exported(self)),
            "onnxruntime": runtimes.onnx_runtime(lambda _: _exported(self)),
        }


class Quantized(Foreign):
    """Our fastest precision beside OpenVINO's. Each quantizer sees the timed image."""

    shows_errors, flops = True, None

    def error(self, output, expected):
        return (output - expected).norm() / expected.norm()

    def _optimized(self, operands):
        options = {"dtype": torch.int8, "calibration": [(operands["x"],)], "tolerance": math.inf}
        return _first_result(
            pk.optimize(_network(self.name), (torch.randn(1, 3, 64, 64),), **options)
        )

    def contenders(self):
        peers = runtimes.openvino_at_its_fastest(lambda _: _exported(Foreign(self.name, self.size)))
        return {"ours": Contender(self._optimized, ("cpu",), backward=False), **peers}


FOREIGN = {
    f"{name}-{height}x{width}{suffix}": kind(name, (height, width))
    for name in foreign_networks.NAMES
    for height, width in ((256, 320), (416, 1056))
    for suffix, kind in (("", Foreign), ("-int8", Quantized))
}
