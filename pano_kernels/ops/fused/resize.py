"""Bilinear and nearest-neighbour resizing."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused.definition import FusedOp, Shape, WithEpilogue, by_pixel


@dataclass(kw_only=True)
class Resize(WithEpilogue):
    size: Shape
    nearest: bool = False
    align_corners: bool = False

    def shape(self) -> Shape:
        if len(self.size) != 2 or (self.nearest and self.align_corners):
            raise ValueError("size needs two numbers, and only bilinear resizing aligns corners")
        return *self.input.shape[:2], *self.size

    def reference(self) -> Tensor:
        if self.nearest:
            return F.interpolate(self.input, tuple(self.size))
        return F.interpolate(self.input, tuple(self.size), None, "bilinear", self.align_corners)

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        sizes = native.view(x), *x.shape, *self.size, self.align_corners
        native.run_on_cpu("resize", (), sizes, self.nearest, self.epilogue(output))

    def describe(self) -> list[str]:
        return ["nearest" if self.nearest else "bilinear", *super().describe()]


resize = FusedOp("resize", Resize, triton="triton_backend:resize")
