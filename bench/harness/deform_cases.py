"""The deformable layers that are timed, and the work in each."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision

import pano_kernels as pk


class Case(NamedTuple):
    channels: int
    outputs: int
    kernel: int
    stride: int
    size: tuple[int, int]
    offset_groups: int = 1

    @property
    def out_size(self):
        return tuple((side - 1) // self.stride + 1 for side in self.size)

    def shapes(self, batch):
        samples = self.offset_groups * self.kernel**2
        return {
            "input": (batch, self.channels, *self.size),
            "offset": (batch, 2 * samples, *self.out_size),
            "weight": (self.outputs, self.channels, self.kernel, self.kernel),
            "bias": (self.outputs,),
            "mask": (batch, samples, *self.out_size),
        }

    def operands(self, batch=1, device="cpu", dtype=torch.float32, layout="nchw"):
        """Independent offsets with σ = 2 px: harder on caches than a trained network's."""
        generator = torch.Generator(device).manual_seed(0)
        values = {
            name: torch.randn(shape, generator=generator, device=device)
            for name, shape in self.shapes(batch).items()
        }
        values["offset"] *= 2
        values["weight"] /= values["weight"][0].numel() ** 0.5
        values["mask"] = 2 * values["mask"].sigmoid()
        if layout == "nhwc":
            for name in ("input", "offset", "mask"):
                values[name] = values[name].contiguous(memory_format=torch.channels_last)
        return {name: each.to(dtype) for name, each in values.items()}

    def flops(self, batch):
        pixels = batch * self.out_size[0] * self.out_size[1]
        return 2 * pixels * self.outputs * self.channels * self.kernel**2

    def values_moved(self, batch):
        """Each operand read once, and the output written once."""
        shapes = [*self.shapes(batch).values(), (batch, self.outputs, *self.out_size)]
        return sum(torch.Size(shape).numel() for shape in shapes)

    def ours(self, input, offset, weight, bias, mask):
        if self.offset_groups == self.channels and self.kernel == 1:
            return pk.deform_mlp(input, offset, weight.flatten(1), bias, mask)
        return pk.deform_conv2d(input, offset, weight, bias, self.stride, self.kernel // 2, 1, mask)

    def torchvision(self, input, offset, weight, bias, mask):
        window = self.stride, self.kernel // 2, 1
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, *window, mask)

    def grid_sample(self, input, offset, weight, bias, mask):
        """All taps in one grid_sample with float32 coordinates, then one product."""
        batch, k, (height, width), (rows, columns) = (
            len(input),
            self.kernel,
            self.size,
            self.out_size,
        )
        maps, device = batch * self.offset_groups, input.device
        shift = offset.float().reshape(maps, k, k, 2, rows, columns)
        tap = torch.arange(k, device=device) - k // 2
        y = tap[:, None, None, None] + self.stride * torch.arange(rows, device=device)[:, None]
        x = tap[:, None, None] + self.stride * torch.arange(columns, device=device)
        y, x = y + shift[:, :, :, 0], x + shift[:, :, :, 1]
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        image = input.float().reshape(maps, -1, height, width)
        samples = F.grid_sample(image, grid.reshape(maps, -1, columns, 2), align_corners=False)
        samples = (samples * mask.reshape(maps, 1, -1, columns)).to(input.dtype)
        matrix = weight.flatten(1).expand(batch, -1, -1)
        output = torch.baddbmm(bias[:, None], matrix, samples.reshape(batch, -1, rows * columns))
        return output.reshape(batch, -1, rows, columns)


# The layers of Trans4PASS on a 400×2048 panorama, which the kernels are tuned on.
TUNED = {
    "stem": Case(3, 64, 7, 4, (400, 2048)),
    "dpe64": Case(64, 128, 3, 1, (100, 512)),
    "dpe320": Case(320, 128, 3, 1, (25, 128)),
    "dmlp": Case(128, 128, 1, 1, (100, 512), 128),
}
UNTUNED = {
    "stem32": Case(3, 32, 7, 4, (692, 1030)),
    "dcn256": Case(256, 256, 3, 2, (67, 121)),
    "dcn48g4": Case(48, 80, 3, 1, (90, 161), 4),
    "dmlp96": Case(96, 96, 1, 1, (45, 203), 96),
}
