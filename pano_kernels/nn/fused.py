"""Frozen inference layers, each one CPU kernel with its residual and activations.

Each keeps the plain layers that it stands for. They are its reference, and run wherever the kernel
does not: on a GPU, in another type, for a gradient, and in export.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pano_kernels.nn.deform import PredictingLayer
from pano_kernels.nn.units import resize
from pano_kernels.ops import fused
from pano_kernels.ops._core.tensors import as_pair
from pano_kernels.ops.attention import position_attention
from pano_kernels.ops.attention.cpu_backend import position
from pano_kernels.ops.fused import cpu_backend as kernels
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.cpu_backend import Activation, Ending, Window

RECTIFIERS = (nn.ReLU, nn.LeakyReLU, nn.PReLU)


def is_activation(module: nn.Module | None) -> bool:
    return type(module) in RECTIFIERS or (type(module) is nn.GELU and module.approximate == "none")


def _activation(module: nn.Module | None, channels: int, repeats: int = 1) -> Activation:
    if module is None or isinstance(module, nn.GELU):
        return Activation(gelu=module is not None)
    slope = getattr(module, "weight", getattr(module, "negative_slope", 0))
    return Activation(slopes=packing.padded((_ones(channels) * slope).repeat(repeats)))


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


def _affine(channels: int, factor: Tensor | None = None, term: Tensor | None = None) -> Tensor:
    """From any that broadcast to [B, channels]."""
    parts = (
        _ones(1, channels) * (own if each is None else each)
        for each, own in ((factor, 1), (term, 0))
    )
    return packing.padded(torch.stack(torch.broadcast_tensors(*parts), 1))


class Fused(nn.Module):
    """after(before(layers(x, ...)) + residual). The first call packs all, and fixes it."""

    takes_activation = takes_residual = True
    channels: int | None = None  # of the input, where the weights fix them

    def __init__(self, *layers: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the kernel's products."""
        super().__init__()
        self.layers, self.product_dtype = nn.Sequential(*layers), dtype
        self.before: nn.Module | None = None
        self.after: nn.Module | None = None
        self._packed: tuple[Any, Activation, Activation] | None = None

    def reference(self, x: Tensor, *arguments: Any) -> Tensor:
        return self.layers(x)

    def pack(self, channels: int) -> Any:
        """What `fill` needs of the weights."""

    def output_shape(self, x: Tensor, *arguments: Any) -> Sequence[int] | None:
        """None if the kernel cannot serve this call."""
        return x.shape

    def fill(self, ending: Ending, packed: Any, x: Tensor, *arguments: Any) -> None:
        raise NotImplementedError

    def allocate(self, shape: Sequence[int]) -> Tensor:
        return kernels.new_map(*shape)

    def activations(self, channels: int) -> tuple[Activation, Activation]:
        return _activation(self.before, channels), _activation(self.after, channels)

    def forward(self, x: Tensor, *arguments: Any, residual: Tensor | None = None) -> Tensor:
        usable = fused.takes(x) if residual is None else fused.takes(x, residual)
        shape = (
            self.output_shape(x, *arguments)
            if usable and self.channels in (None, x.shape[1])
            else None
        )
        if (
            shape is None
            or min(shape) < 1
            or (residual is not None and residual.shape != tuple(shape))
        ):
            result = self.reference(x, *arguments)
            result = result if self.before is None else self.before(result)
            result = result if residual is None else result + residual
            return result if self.after is None else self.after(result)
        if self._packed is None:
            self.channels = x.shape[1]
            self._packed = self.pack(x.shape[1]), *self.activations(shape[1])
        packed, before, after = self._packed
        output, added = (
            self.allocate(shape),
            None if residual is None else kernels.by_pixel(residual),
        )
        self.fill(Ending(output, added, before, after), packed, kernels.by_pixel(x), *arguments)
        return output


class Convolution(Fused):
    def __init__(
        self, conv: nn.Conv2d, *, dtype: torch.dtype = torch.float32, keeps_ties: bool = False
    ) -> None:
        """It has one group, and pads with zeros.

        With `keeps_ties`, equal patches give equal bits, which Winograd's transform does not.
        """
        super().__init__(conv, dtype=dtype)
        self.keeps_ties = keeps_ties
        self.channels, self.outputs = conv.in_channels, conv.out_channels
        assert not isinstance(conv.padding, str)
        self.window = Window(conv.kernel_size, conv.stride, conv.padding, conv.dilation)

    def pack(self, channels: int) -> packing.Layer:
        conv: Any = self.layers[0]
        axis = packing.winograd_axis(conv.weight, conv.stride, self.product_dtype)
        axis = packing.DIRECT if self.keeps_ties else axis
        return packing.layer(conv.weight, conv.bias, self.product_dtype, axis)

    def output_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape[0], self.outputs, *self.window.output_size(x)

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        kernels.convolve(x, packed, self.window, ending)


class TransposedConvolution(Fused):
    """Of one group, without dilation. Its argument is any `output_size`."""

    takes_residual = False

    def __init__(self, conv: nn.ConvTranspose2d, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(conv, dtype=dtype)
        self.channels, self.stride = conv.in_channels, conv.stride

    def reference(self, x: Tensor, *size: Any) -> Tensor:
        return self.layers[0](x, *size)

    def pack(self, channels: int) -> list[packing.Phase]:
        conv: Any = self.layers[0]
        return packing.phases(conv.weight, conv.bias, conv.stride, conv.padding, self.product_dtype)

    def activations(self, channels: int) -> tuple[Activation, Activation]:
        return _activation(self.before, channels, self.stride[1]), Activation()

    def output_shape(self, x: Tensor, *size: Any) -> Sequence[int]:
        conv: Any = self.layers[0]
        window = conv.stride, conv.padding, conv.kernel_size
        extra = conv._output_padding(x, size[0] if size else None, *window, 2, conv.dilation)
        sides = zip(x.shape[2:], *window, extra)
        return len(x), conv.out_channels, *((n - 1) * s - 2 * p + k + e for n, s, p, k, e in sides)

    def allocate(self, shape: Sequence[int]) -> Tensor:
        return kernels.new_map(*shape[:3], shape[3] + -shape[3] % self.stride[1])[..., : shape[3]]

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        kernels.convolve_transposed(x, packed, self.stride, ending)


class FeedForward(Fused):
    """[A LayerNorm over channels,] 1×1, 3×3 depthwise, [an activation,] and 1×1."""

    def __init__(
        self, norm: nn.Module | None, expand: nn.Conv2d, depthwise: nn.Conv2d,
        activation: nn.Module | None, project: nn.Conv2d, *, dtype: torch.dtype = torch.float32,
    ) -> None:  # fmt: skip
        parts = norm, expand, depthwise, activation, project
        super().__init__(*(nn.Identity() if each is None else each for each in parts), dtype=dtype)
        self.channels, self.outputs = expand.in_channels, project.out_channels

    def pack(self, channels: int) -> Any:
        parts: Any = self.layers
        norm, expand, depthwise, activation, project = parts
        weight, bias = expand.weight, expand.bias
        if isinstance(norm, nn.LayerNorm):
            bias = weight.flatten(1) @ norm.bias + (0 if bias is None else bias)
            weight = weight * norm.weight[:, None, None]
        return (
            getattr(norm, "eps", None),
            packing.layer(weight, bias, self.product_dtype),
            packing.depthwise(depthwise.weight, depthwise.bias),
            _activation(activation if is_activation(activation) else None, len(weight)),
            packing.layer(project.weight, project.bias, self.product_dtype),
        )

    def output_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape[0], self.outputs, *x.shape[2:]

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        kernels.feed_forward(ending, x, *packed)


class Deformable(Fused):
    def __init__(self, layer: PredictingLayer, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(layer, dtype=dtype)

    @property
    def _layer(self) -> Any:
        return self.layers[0]

    def pack(self, channels: int) -> kernels.Predictor:
        return self._layer.packed_predictor(self.product_dtype)

    def output_shape(self, x: Tensor, *_: Any) -> Sequence[int] | None:
        return self._layer.fused_shape(x)

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        self._layer.fill(ending, packed, x)


class Norm(Fused):
    """A LayerNorm over channels."""

    takes_activation = takes_residual = False

    def pack(self, channels: int) -> Any:
        norm: Any = self.layers[0]
        return norm.eps, _affine(channels, norm.weight, norm.bias)

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        kernels.normalise(x, packed[0], packed[1], ending.output)


def batch_norm_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The factor and the term that a BatchNorm is in evaluation."""
    factor = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return factor, (norm.bias if norm.affine else 0) - norm.running_mean * factor


class Scale(Fused):
    """A BatchNorm, or nothing, or the product with its argument: a gate for each channel."""

    def reference(self, x: Tensor, *gate: Any) -> Tensor:
        return x * gate[0] if gate else self.layers(x)

    def pack(self, channels: int) -> Tensor:
        return _affine(channels, *(batch_norm_affine(self.layers[0]) if self.layers else ()))

    def output_shape(self, x: Tensor, *gate: Any) -> Sequence[int] | None:
        shapes = (1,), (1, x.shape[1], 1, 1), (*x.shape[:2], 1, 1)
        fits = all(isinstance(g, Tensor) and g.shape in shapes and g.dtype == x.dtype for g in gate)
        return x.shape if fits else None

    def fill(self, ending: Ending, packed: Any, x: Tensor, *gate: Any) -> None:
        affine = _affine(x.shape[1], gate[0].view(len(gate[0]), -1)) if gate else packed
        kernels.pool(x, Window(), False, affine, ending)


class Pool(Fused):
    """MaxPool2d without dilation, or AvgPool2d that counts no padding, after any GroupNorm."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        pool: Any = layers[-1]
        window = pool.kernel_size, pool.stride, pool.padding
        self.window = Window(*(as_pair("Pool", "window", each) for each in window))
        self.rounds_up, self.is_mean = pool.ceil_mode, isinstance(pool, nn.AvgPool2d)

    def pack(self, channels: int) -> Tensor:
        return _affine(channels)

    def output_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return *x.shape[:2], *self.window.output_size(x, self.rounds_up)

    def fill(self, ending: Ending, packed: Any, x: Tensor, *_: Any) -> None:
        if isinstance(norm := self.layers[0], nn.GroupNorm):  # It has one group.
            rows = x.permute(0, 2, 3, 1).flatten(2)
            mean = rows.mean(2).double().mean(1, keepdim=True)
            square = rows.norm(dim=2).double().square().mean(1, keepdim=True) / rows.shape[2]
            factor = ((square - mean.square()).clamp(min=0) + norm.eps).rsqrt() * norm.weight
            packed = _affine(x.shape[1], factor.float(), (norm.bias - mean * factor).float())
        kernels.pool(x, self.window, self.is_mean, packed, ending)


class Resize(Fused):
    """Bilinear. Its arguments are the size and `align_corners`."""

    def reference(self, x: Tensor, *arguments: Any) -> Tensor:
        return resize(x, *arguments)

    def output_shape(self, x: Tensor, *arguments: Any) -> Sequence[int]:
        return *x.shape[:2], *arguments[0]

    def fill(self, ending: Ending, packed: Any, x: Tensor, *arguments: Any) -> None:
        kernels.resize(x, arguments[1], ending)


class PairedAttention(Fused):
    """`position_attention` with its factors in bfloat16, given the key, value, heads and scale."""

    takes_activation = takes_residual = False

    def reference(self, x: Tensor, *arguments: Any) -> Tensor:
        key, value, heads, scale = arguments
        return position_attention(x, key, value, heads=heads, scale=scale)

    def output_shape(self, x: Tensor, *arguments: Any) -> Sequence[int] | None:
        key, value, heads, _ = arguments
        fits = fused.takes(key, value) and fused.has_bfloat16() and x.shape[1] % (2 * heads) == 0
        return (
            x.shape if fits and key.shape == value.shape and key.shape[:2] == x.shape[:2] else None
        )

    def fill(self, ending: Ending, packed: Any, x: Tensor, *arguments: Any) -> None:
        key, value, heads, scale = arguments
        log_sums = x.new_empty(len(x), heads, *x.shape[2:])
        position.forward(ending.output, log_sums, x, key, value, heads, scale, paired=True)


def join_channels(maps: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, into reused memory."""
    if not fused.takes(*maps):
        return torch.cat(list(maps), 1)
    shape = len(maps[0]), sum(each.shape[1] for each in maps), *maps[0].shape[2:]
    return torch.cat(list(maps), 1, out=kernels.new_map(*shape))
