"""Pooling over windows, and over the whole feature map."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import int8
from pano_kernels.ops.fused.affine import WithAffine
from pano_kernels.ops.fused.definition import FusedOp, Layer, Shape, by_pixel, geometry

# In the order of PoolKind in csrc/cpu/api.h.
POOLS = "max", "average", "average with padding", "adaptive average"


@dataclass(kw_only=True)
class Pool2d(WithAffine):
    """The scale and shift follow the pooling. An adaptive pool's `kernel` is its result's size."""

    kind: str
    kernel: Shape
    stride: Shape = (1, 1)
    padding: Shape = (0, 0)
    ceil_mode: bool = False

    def shape(self) -> Shape:
        window = self.kernel, self.stride, self.padding
        if (
            self.kind not in POOLS
            or {*map(len, window)} != {2}
            or not all(
                kernel > 0 and stride > 0 and 0 <= 2 * padding <= kernel
                for kernel, stride, padding in zip(*window)
            )
        ):
            raise ValueError(
                f"there is no {self.kind} pool with the kernel, stride and padding {window}"
            )
        sides = []
        for side, kernel, stride, padding in zip(self.input.shape[2:], *window):
            count = (side + 2 * padding - kernel + self.ceil_mode * (stride - 1)) // stride + 1
            count -= self.ceil_mode and (count - 1) * stride >= side + padding
            sides.append(kernel if self.kind == "adaptive average" else count)
        return self.check_affine((*self.input.shape[:2], *sides))

    def takes_bytes(self) -> bool:
        """As whole numbers."""
        return True

    def reference(self) -> Tensor:
        x = int8.dequantize(self.input, ())
        window = x, list(self.kernel), list(self.stride), list(self.padding)
        if self.kind == "max":
            return self.apply_affine(F.max_pool2d(*window, ceil_mode=self.ceil_mode))
        if self.kind == "adaptive average":
            return self.apply_affine(F.adaptive_avg_pool2d(x, (self.kernel[0], self.kernel[1])))
        return self.apply_affine(F.avg_pool2d(*window, self.ceil_mode, self.kind != "average"))

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        sizes = geometry(x.shape, output.shape, self.kernel, self.stride, self.padding)
        rest = POOLS.index(self.kind), self.affine(output.shape), self.epilogue(output)
        native.run_on_cpu("pool2d", (), sizes, native.view(x), *rest)

    def describe(self) -> list[str]:
        return [self.kind, *self.describe_affine(), *super().describe()]


@dataclass(kw_only=True)
class GlobalAverage(Layer):
    def shape(self) -> Shape:
        return *self.input.shape[:2], 1, 1

    def reference(self) -> Tensor:
        return self.input.mean((2, 3), keepdim=True)

    def launch(self, output: Tensor) -> None:
        x = by_pixel(self.input)
        native.run_on_cpu(
            "global_average", (), geometry(x.shape, output.shape), *native.views(x, output)
        )


pool2d = FusedOp("pool2d", Pool2d, triton="triton_backend:pool2d")
global_average = FusedOp("global_average", GlobalAverage, triton="triton_backend:global_average")
