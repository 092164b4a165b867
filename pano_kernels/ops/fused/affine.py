"""x · scale + shift: a BatchNorm, a gate or, with its epilogue alone, a sum or an activation."""

from dataclasses import dataclass

from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import int8
from pano_kernels.ops.fused.definition import (
    FusedOp,
    Shape,
    WithEpilogue,
    by_pixel,
    geometry,
)


@dataclass(kw_only=True)
class WithAffine(WithEpilogue):
    """Each operand has four axes, and broadcasts to the feature map that it acts on."""

    scale: Tensor | None = None
    shift: Tensor | None = None

    def check_affine(self, shape: Shape) -> Shape:
        for each in (self.scale, self.shift):
            if each is not None and (
                each.dim() != 4 or any(own not in (1, side) for own, side in zip(each.shape, shape))
            ):
                raise ValueError(f"{list(each.shape)} does not broadcast to {list(shape)}")
        return shape

    def apply_affine(self, x: Tensor) -> Tensor:
        x = x if self.scale is None else x * self.scale
        return x if self.shift is None else x + self.shift

    def affine(self, shape: Shape) -> tuple[native.View | None, ...]:
        """Affine of csrc/cpu/api.h."""
        operands = self.scale, self.shift
        return native.views(*(x if x is None else by_pixel(x).expand(shape) for x in operands))

    def describe_affine(self) -> list[str]:
        return ["scale" * (self.scale is not None), "shift" * (self.shift is not None)]


@dataclass(kw_only=True)
class Affine(WithAffine):
    def shape(self) -> Shape:
        return self.check_affine(self.input.shape)

    def reference(self) -> Tensor:
        return self.apply_affine(int8.dequantize(self.input, ()))

    def takes_bytes(self) -> bool:
        """As whole numbers."""
        return True

    def launch(self, output: Tensor) -> None:
        shape = output.shape
        operands = native.view(self.input), self.affine(shape), self.epilogue(output)
        native.run_on_cpu("affine", (), geometry(shape, shape), *operands)

    def describe(self) -> list[str]:
        return [*self.describe_affine(), *super().describe()]


affine = FusedOp("affine", Affine, triton="triton_backend:affine")
