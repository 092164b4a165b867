"""The deformable layers that are timed, and the work in each."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import pano_kernels as pk
from harness import runtimes
from harness.case import Case, compiled, on_backend, plain


@dataclass(frozen=True)
class Deform(Case):
    channels: int
    outputs: int
    kernel: int
    stride: int
    size: tuple[int, int]
    offset_groups: int = 1

    # torchvision adds up coordinates in the input's type, which misses by whole pixels.
    inexact = (("torchvision", "float16"),)

    @property
    def out_size(self):
        return tuple((side - 1) // self.stride + 1 for side in self.size)

    def draw(self, batch, normal):
        """Independent offsets with σ = 2 px: harder on caches than a trained network's."""
        samples, k = self.offset_groups * self.kernel**2, self.kernel
        return {
            "input": normal(batch, self.channels, *self.size),
            "offset": 2 * normal(batch, 2 * samples, *self.out_size),
            "weight": normal(self.outputs, self.channels, k, k) / (k * self.channels**0.5),
            "bias": normal(self.outputs),
            "mask": 2 * normal(batch, samples, *self.out_size).sigmoid(),
        }

    def flops(self, batch):
        pixels = batch * self.out_size[0] * self.out_size[1]
        return 2 * pixels * self.outputs * self.channels * self.kernel**2

    def trusted(self, **operands):
        return self.grid_sample(**operands)

    def contenders(self):
        return {
            "ours": plain(self.ours),
            "ours-cuda": on_backend("cuda", self.ours),
            "torchvision": plain(self.torchvision),
            "compiled": compiled(self.grid_sample, ("cuda",)),
            "onnxruntime": runtimes.onnx_runtime(self.onnx_operator),
            "onnxruntime-grid": runtimes.onnx_runtime(runtimes.traced(self.grid_sample)),
            "openvino": runtimes.openvino(self.onnx_operator),
        }

    def ours(self, input, offset, weight, bias, mask):
        if self.offset_groups == self.channels and self.kernel == 1:
            return pk.deform_mlp(input, offset, weight.flatten(1), bias, mask)
        return pk.deform_conv2d(input, offset, weight, bias, self.stride, self.kernel // 2, 1, mask)

    def torchvision(self, input, offset, weight, bias, mask):
        window = self.stride, self.kernel // 2, 1
        return pytest.importorskip("torchvision").ops.deform_conv2d(
            input, offset, weight, bias, *window, mask
        )

    def grid_sample(self, input, offset, weight, bias, mask):
        """All taps in one grid_sample with float32 coordinates, then one GEMM."""
        (batch, _, height, width), k, (rows, columns) = input.shape, self.kernel, self.out_size
        planes, device = batch * self.offset_groups, input.device
        shift = offset.float().reshape(planes, k, k, 2, rows, columns)
        tap = torch.arange(k, device=device) - k // 2
        y = tap[:, None, None, None] + self.stride * torch.arange(rows, device=device)[:, None]
        x = tap[:, None, None] + self.stride * torch.arange(columns, device=device)
        y, x = y + shift[:, :, :, 0], x + shift[:, :, :, 1]
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        image = input.float().reshape(planes, -1, height, width)
        samples = F.grid_sample(image, grid.reshape(planes, -1, columns, 2), align_corners=False)
        samples = (samples * mask.reshape(planes, 1, -1, columns)).to(input.dtype)
        matrix = weight.flatten(1).expand(batch, -1, -1)
        output = torch.baddbmm(bias[:, None], matrix, samples.reshape(batch, -1, rows * columns))
        return output.reshape(batch, -1, rows, columns)

    def onnx_operator(self, operands):
        from onnx import TensorProto, helper, numpy_helper

        inputs = runtimes.inputs_of(operands)
        node = helper.make_node(
            "DeformConv", ["input", "weight", "offset", "bias", "mask"], ["output"],
            kernel_shape=[self.kernel] * 2, strides=[self.stride] * 2, pads=[self.kernel // 2] * 4,
            offset_group=self.offset_groups,
        )  # fmt: skip
        graph = helper.make_graph(
            [node],
            "deform",
            [
                helper.make_tensor_value_info(n, TensorProto.FLOAT, t.shape)
                for n, t in inputs.items()
            ],
            [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(operands[name].numpy(), name) for name in ("weight", "bias")],
        )
        opsets = [helper.make_opsetid("", 19)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


# The layers of Trans4PASS on a 400×2048 panorama, which the kernels are tuned on.
TUNED = {
    "stem": Deform(3, 64, 7, 4, (400, 2048)),
    "dpe64": Deform(64, 128, 3, 1, (100, 512)),
    "dpe320": Deform(320, 128, 3, 1, (25, 128)),
    "dmlp": Deform(128, 128, 1, 1, (100, 512), 128),
}
UNTUNED = {
    "stem32": Deform(3, 32, 7, 4, (692, 1030)),
    "dcn256": Deform(256, 256, 3, 2, (67, 121)),
    "dcn48g4": Deform(48, 80, 3, 1, (90, 161), 4),
    "dmlp96": Deform(96, 96, 1, 1, (45, 203), 96),
}
TEN_TIMES = {
    "stem-x10": Deform(3, 64, 7, 4, (2000, 4096)),
    "dpe64-x10": Deform(64, 128, 3, 1, (500, 1024)),
    "dpe320-x10": Deform(320, 128, 3, 1, (125, 256)),
    "dmlp-x10": Deform(128, 128, 1, 1, (500, 1024), 128),
}
