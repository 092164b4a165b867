"""Turns a dataclass of arguments, with its reference and its kernel's launch, into an op."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from pano_kernels.ops._core import backends, buffers, native, tensors
from pano_kernels.ops._core.registration import Gemm, Op, resolve
from pano_kernels.ops.fused import activations, int8
from pano_kernels.ops.fused.activations import ACTIVATIONS
from pano_kernels.ops.fused.int8 import QParams

Shape = Sequence[int]
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor", Tensor | None: "Tensor?", Shape: "int[]", int: "int", float: "float",
    bool: "bool", str: "str", QParams: "float[]",
}  # fmt: skip
_MOST_PIXELS = 2**30  # Kernels number them in 32 bits.


@dataclasses.dataclass(kw_only=True)
class Layer:
    """A fused op's arguments. Feature maps are [B, C, H, W], in any memory format."""

    input: Tensor

    def shape(self) -> Shape:
        """Of the result. Raises ValueError for arguments that do not fit together."""
        raise NotImplementedError

    def reference(self) -> Tensor:
        raise NotImplementedError

    def launch(self, output: Tensor) -> None:
        """Fills `output` on a CPU. It may be captured, so it computes only through kernels."""
        raise NotImplementedError

    def flops(self) -> int:
        """Each tensor is only its shape here."""
        return 0

    def describe(self) -> list[str]:
        """What the kernel does, for `explain`."""
        return []

    def gemms(self) -> list[str]:
        """The names of the weights that can be int8.

        Weights `w` are quantized by `w_scale`, and their left operand by `w_qparams`.
        """
        return []

    def gemm_inputs(self) -> dict[str, Tensor]:
        """The left operand of each."""
        return {}

    def takes_bytes(self) -> bool:
        """Whether the input may be uint8."""
        return False

    def is_quantized(self) -> bool:
        return self.input.dtype == torch.uint8 or any(
            value for name, value in vars(self).items() if name.endswith("qparams")
        )

    def check(self) -> Shape:
        return self.shape()

    def result(self) -> Tensor:
        return self.reference()

    def dtype(self) -> torch.dtype:
        return self.input.dtype

    def memory_format(self) -> torch.memory_format:
        return torch.channels_last


@dataclasses.dataclass(kw_only=True)
class WithEpilogue(Layer):
    """The result is final_activation(activation(reference()) + residual).

    `launch` takes an output of any layout, which may be the residual itself. With their qparams,
    the residual and the output are uint8, and then have adjacent channels.
    """

    residual: Tensor | None = None
    activation: str = ""
    parameters: Tensor | None = None
    final_activation: str = ""
    final_parameters: Tensor | None = None
    residual_qparams: QParams = ()
    output_qparams: QParams = ()

    def check(self) -> Shape:
        shape = self.shape()
        activations.check(self.activation, self.parameters, shape[1])
        activations.check(self.final_activation, self.final_parameters, shape[1])
        require_shape("residual", self.residual, shape)
        adds_bytes = self.residual is not None and self.residual.dtype == torch.uint8
        int8.check("residual_qparams", self.residual_qparams, adds_bytes)
        int8.check("output_qparams", self.output_qparams, bool(self.output_qparams))
        return shape

    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.output_qparams else _float_dtype(self.input)

    def result(self) -> Tensor:
        x = ACTIVATIONS[self.activation](self.reference(), self.parameters)
        if self.residual is not None:
            x = x + int8.dequantize(self.residual, self.residual_qparams)
        x = ACTIVATIONS[self.final_activation](x, self.final_parameters)
        return int8.quantize(x, self.output_qparams) if self.output_qparams else x

    def epilogue(self, output: Tensor, residual: Tensor | None = None) -> tuple[Any, ...]:
        """Epilogue of csrc/cpu/api.h. `residual` stands for our own."""
        if residual is None and self.residual is not None:
            residual = by_pixel(self.residual)
        return (
            *native.views(output, residual),
            activations.struct(self.activation, self.parameters, output.shape[1]),
            activations.struct(self.final_activation, self.final_parameters, output.shape[1]),
            int8.struct(self.output_qparams),
            int8.struct(self.residual_qparams),
        )

    def describe(self) -> list[str]:
        residual, rounding = "residual" * (self.residual is not None), "to uint8"
        return [
            self.activation, residual, self.final_activation, rounding * bool(self.output_qparams)
        ]  # fmt: skip


class FusedOp(Op):
    """`pano_kernels::fused_<name>`. A call takes the layer's fields in the order of `names`."""

    is_recorded = False  # Packed weights are found by the identity of the operands.

    def __init__(self, name: str, layer: type[Layer], **gpu_kernels: str) -> None:
        """Each of `gpu_kernels` names a backend's launch(layer, output), within this package."""
        gpu = {backend: _GpuKernel(self, each) for backend, each in gpu_kernels.items()}
        fields = sorted(
            dataclasses.fields(layer), key=lambda each: "Tensor" not in _SCHEMA_TYPES[each.type]
        )
        self.layer, self.names = layer, [each.name for each in fields]
        declared = [f"{_SCHEMA_TYPES[each.type]} {each.name}" for each in fields]
        super().__init__(
            f"fused_{name}",
            operands=", ".join(each for each in declared if each.startswith("Tensor")),
            options=", ".join(each for each in declared if not each.startswith("Tensor")),
            check=self._check_layer,
            allocate=self._allocate,
            reference=self._result,
            kernels={"cpu": self, **gpu},
            gemms=self._gemms,
            differentiable=False,
        )

    def named(self, *given: Any) -> Any:
        return self.layer(**dict(zip(self.names, given)))

    def positional(self, **named: Any) -> tuple[Any, ...]:
        layer = self.layer(**named)
        return tuple(getattr(layer, name) for name in self.names)

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """The one that would be chosen, if any has a kernel for such tensors."""
        is_served = device.type != "cpu" or dtype == torch.float32
        return backends.automatic(self.offered, device, dtype) if is_served else None

    def gpu_launch(self, backend: str) -> Callable[[Any, Tensor], None]:
        return self._kernels[backend].launch()

    def _result(self, *given: Any) -> Tensor:
        wide = tensors.compute_dtype(given[0].dtype)
        layer = self.named(*(x.to(wide) if _is_float(x) else x for x in given))
        return layer.result().to(self.named(*given).dtype())

    def forward(self, output: Tensor, *given: Any) -> None:
        if (dtype := _float_dtype(given[0])) != torch.float32:
            raise TypeError(f"{self.name}: the CPU kernel takes float32, not {dtype}")
        # Capturing keeps packed weights and copies alive until the kernels have run.
        with (launches := native.Launches()).capture():
            self.named(*given).launch(output)
        launches()

    def _gemms(self, *given: Any) -> list[Gemm]:
        return [(self.named(*given).flops(), [], [])]

    def _check_layer(self, op: str, *given: Any) -> None:
        x, layer = given[0], self.named(*given)
        dtypes = *tensors.FLOAT_DTYPES, *[torch.uint8] * layer.takes_bytes()
        tensors.check_tensor(op, "input", x, "B, C, H, W", dtypes=dtypes)
        tensors.check_filled(op, "input", x)
        for name, each in zip(self.names, given):
            if isinstance(each, Tensor) and (
                each.device != x.device or each.dtype not in _operand_dtypes(name, _float_dtype(x))
            ):
                raise TypeError(f"{op}: {name} must have the input's type and device")
        try:
            shape = layer.check()
            if min(shape[1:]) < 1:
                raise ValueError(f"the input, {list(x.shape)}, is too small")
            if max(math.prod(shape[2:]), math.prod(x.shape[2:])) > _MOST_PIXELS:
                raise ValueError("the limit is 2^30 pixels")
        except ValueError as error:
            raise ValueError(f"{op}: {error}") from None

    def _allocate(self, *given: Any) -> tuple[Tensor]:
        x, layer = given[0], self.named(*given)
        return (buffers.empty(layer.shape(), layer.dtype(), x.device, layer.memory_format()),)


def _is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


def _float_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.uint8 else x.dtype


def _operand_dtypes(name: str, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """What is no GEMM's operand may be float32 beside half-precision feature maps."""
    if name in ("input", "residual"):
        return dtype, torch.uint8
    may_be_wide = name.endswith(("bias", "parameters", "scale", "shift"))
    return dtype, tensors.compute_dtype(dtype) if may_be_wide else dtype


class _GpuKernel(NamedTuple):
    op: FusedOp
    name: str

    def launch(self) -> Callable[[Any, Tensor], None]:
        return resolve(f"{__package__}.{self.name}")

    def forward(self, output: Tensor, *given: Any) -> None:
        if (layer := self.op.named(*given)).is_quantized():
            raise backends.BackendError(f"{self.op.name}: only the CPU kernel takes int8")
        self.launch()(layer, output)


def has_epilogue(op: object) -> bool:
    return isinstance(op, FusedOp) and issubclass(op.layer, WithEpilogue)


def require_shape(name: str, tensor: Tensor | None, shape: Shape) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must be {list(shape)}, got {list(tensor.shape)}")


def window_size(
    sides: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1, 1)
) -> list[int]:
    """Of the output. `padding` is above, to the left, below and to the right."""
    if len(padding) != 4 or len(stride) != 2 or len(dilation) != 2 or min(padding) < 0:
        raise ValueError("stride and dilation need two numbers, and padding four from 0 up")
    if min(*stride, *dilation, *kernel) < 1:
        raise ValueError("the kernel's sides, the stride and the dilation must be positive")
    return [
        (sides[i] + padding[i] + padding[i + 2] - dilation[i] * (kernel[i] - 1) - 1) // stride[i]
        + 1
        for i in range(2)
    ]


def geometry(
    source: Shape, result: Shape, kernel: Shape = (1, 1), stride: Shape = (1, 1),
    padding: Shape = (0, 0), dilation: Shape = (1, 1), *, groups: int = 1, offset_groups: int = 1,
    wrap: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """DeformGeometry of csrc/common/deform.h."""
    window = *kernel, *stride, *padding[:2], *dilation
    return *source, *result[1:], *window, groups, offset_groups, wrap


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Between any two layouts, as a kernel."""
    plain = native.view(target), None, (0, 0), (0, 0), int8.struct(()), int8.struct(())
    sizes = geometry(source.shape, source.shape)
    native.run_on_cpu("affine", (), sizes, native.view(source), (None, None), plain)
    return target


def gemm_operand(x: Tensor) -> Tensor:
    """`by_pixel`, with each four channels of uint8 as one word."""
    if x.dtype != torch.uint8:
        return by_pixel(x)
    if x.stride(1) != 1 or any(n % 4 for n in (x.data_ptr(), x.stride(0), *x.stride()[2:])):
        x = _copied(x)
    return x.movedim(1, 3).view(torch.float32).movedim(3, 1)


def _copied(x: Tensor) -> Tensor:
    return copy(native.keep(buffers.empty(x.shape, x.dtype, x.device, torch.channels_last)), x)


def by_pixel(x: Tensor, even_rows: bool = False) -> Tensor:
    """The feature map itself if each pixel's channels are adjacent, or else such a copy.

    With `even_rows`, all of an entry's pixels are also evenly spaced.
    """
    even = not even_rows or 1 in x.shape[2:] or x.stride(2) == x.shape[3] * x.stride(3)
    return x if even and (x.stride(1) == 1 or x.shape[1] == 1) else _copied(x)
