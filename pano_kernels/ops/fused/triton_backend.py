"""Runs the fused ops on the Triton kernels. Each fills a dense output, mostly channels-last."""

import math

import torch
from torch import Tensor

from pano_kernels.ops._core import triton_affine
from pano_kernels.ops._core.triton_copy import copy_channels
from pano_kernels.ops._core.triton_epilogue import Epilogue
from pano_kernels.ops.attention import triton_backend as attention_backend
from pano_kernels.ops.deform import triton_backend as deform_backend
from pano_kernels.ops.deform.geometry import describe
from pano_kernels.ops.deform.packing import padded_width
from pano_kernels.ops.fused import (
    packing,
    triton_conv,
    triton_depthwise,
    triton_dmlp,
    triton_pixelwise,
    triton_pool,
    triton_tiles,
)
from pano_kernels.ops.fused.affine import Affine
from pano_kernels.ops.fused.attention import Attention
from pano_kernels.ops.fused.conv2d import Conv2d
from pano_kernels.ops.fused.deform_layer import DeformLayer, offset_limit
from pano_kernels.ops.fused.inverted_residual import InvertedResidual, convolve
from pano_kernels.ops.fused.norms import GroupNormAffine, LayerNorm
from pano_kernels.ops.fused.pool import GlobalAverage, Pool2d
from pano_kernels.ops.fused.resize import Resize
from pano_kernels.ops.fused.triton_conv import Prologue
from pano_kernels.ops.fused.triton_depthwise import Projection
from pano_kernels.ops.fused.triton_operands import (
    activated,
    by_pixel,
    empty_map,
    epilogue_of,
    parameters,
    vector,
)
from pano_kernels.ops.fused.triton_tiles import Window

_MOST_DEPTHWISE_TAPS = 49  # They are unrolled.
_LARGEST_GEMM = 2e10  # FLOPs, beside which a launch for the epilogue is small


def affine(layer: Affine, output: Tensor) -> None:
    triton_affine.affine(
        by_pixel(layer.input), epilogue_of(layer, output), layer.scale, layer.shift
    )


def layer_norm(layer: LayerNorm, output: Tensor) -> None:
    epilogue = epilogue_of(layer, output, layer.bias)
    triton_pixelwise.layer_norm(
        by_pixel(layer.input), vector(layer.weight), layer.epsilon, epilogue
    )


def resize(layer: Resize, output: Tensor) -> None:
    triton_pixelwise.resize(
        by_pixel(layer.input), layer.nearest, layer.align_corners, epilogue_of(layer, output)
    )


def pool2d(layer: Pool2d, output: Tensor) -> None:
    window, epilogue = (
        Window.of(layer.kernel, layer.stride, layer.padding),
        epilogue_of(layer, output),
    )
    triton_pool.pool(by_pixel(layer.input), layer.kind, window, epilogue, layer.scale, layer.shift)


def global_average(layer: GlobalAverage, output: Tensor) -> None:
    triton_pool.global_average(by_pixel(layer.input), output)


def group_norm_affine(layer: GroupNormAffine, output: Tensor) -> None:
    weights = vector(layer.weight), vector(layer.bias)
    triton_pool.group_norm_affine(
        by_pixel(layer.input), *weights, layer.groups, layer.epsilon, output
    )


def attention(layer: Attention, output: Tensor) -> None:
    query, key, value = map(by_pixel, (layer.input, layer.key, layer.value))
    attention_backend.position.forward(
        output, None, query, key, value, layer.heads, layer.scale, layer.bias
    )


def _channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).contiguous(memory_format=torch.channels_last)


def _by_cudnn(
    x: Tensor, weight: Tensor, layer: Conv2d | InvertedResidual, epilogue: Epilogue
) -> None:
    weight = packing.once(_channels_last, weight, x.dtype)
    window = layer.stride, layer.padding, layer.dilation
    sums = convolve(by_pixel(x), weight, None, *window, x.shape[1] // weight.shape[1])
    triton_affine.affine(by_pixel(sums), epilogue)


def _window(weight: Tensor, layer: Conv2d | InvertedResidual) -> Window:
    return Window.of(weight.shape[2:], layer.stride, layer.padding, layer.dilation)


def _depthwise(
    x: Tensor, weight: Tensor, layer: Conv2d | InvertedResidual, epilogue: Epilogue
) -> None:
    if math.prod(weight.shape[2:]) > _MOST_DEPTHWISE_TAPS:
        _by_cudnn(x, weight, layer, epilogue)
    else:
        triton_depthwise.depthwise(x, weight, _window(weight, layer), epilogue)


def conv2d(layer: Conv2d, output: Tensor) -> None:
    x, weight, epilogue = layer.input, layer.weight, epilogue_of(layer, output, layer.bias)
    flops = 2 * output.numel() * math.prod(weight.shape[1:])
    if layer.is_depthwise:
        _depthwise(x, weight, layer, epilogue)
    elif layer.has_prologue:
        own = parameters(layer.input_activation, layer.input_parameters, x.shape[1])
        prologue = Prologue(layer.scale, layer.shift, own, layer.input_activation, layer.epsilon)
        triton_conv.conv(x, weight, Window(), epilogue, prologue)
    # cuDNN would round a linear layer's float32 to TF32.
    elif layer.groups > 1 or (flops > _LARGEST_GEMM and not layer.is_pointwise):
        _by_cudnn(x, weight, layer, epilogue)
    else:
        triton_conv.conv(x, weight, _window(weight, layer), epilogue)


def inverted_residual(layer: InvertedResidual, output: Tensor) -> None:
    """The expanded feature map goes through the L2 cache, since tiles would share its halo."""
    x, weight, project = layer.input, layer.depthwise, layer.project
    if layer.expand is not None:
        hidden = empty_map(x, len(layer.expand))
        first = activated(
            hidden, layer.expand_bias, layer.expand_activation, layer.expand_parameters
        )
        norm = Prologue(epsilon=layer.epsilon) if layer.epsilon >= 0 else None
        triton_conv.conv(x, layer.expand, Window(), first, norm)
        x = hidden
    last = epilogue_of(
        layer, output, layer.depthwise_bias if project is None else layer.project_bias
    )
    if weight is not None and project is None:
        return _depthwise(x, weight, layer, last)
    if weight is not None:
        name, values = layer.depthwise_activation, layer.depthwise_parameters
        if math.prod(weight.shape[2:]) <= _MOST_DEPTHWISE_TAPS and triton_tiles.projects(
            output.numel() // output.shape[1], output.shape[1], x.device
        ):
            own = vector(layer.depthwise_bias), parameters(name, values, x.shape[1])
            projection = Projection(project, *own, name)
            return triton_depthwise.depthwise(x, weight, _window(weight, layer), last, projection)
        hidden = empty_map(x, x.shape[1], output.shape[2:])
        _depthwise(x, weight, layer, activated(hidden, layer.depthwise_bias, name, values))
        x = hidden
    assert project is not None
    return triton_conv.conv(x, project, Window(), last)


def _in_steps(layer: DeformLayer, limit: int, epilogue: Epilogue) -> None:
    """The predictor's convolution, and then the deformable one, which clamps and gates."""
    x, side, is_mlp = layer.input, layer.predictor.shape[-1], layer.depthwise is not None
    channels, stride, half = len(layer.predictor), [layer.stride] * 2, side // 2
    if not is_mlp:
        x = by_pixel(x, padded_width(x.shape[1]))
    source, window = x, Window.of([side] * 2, stride, [half] * 2)._replace(wrap=layer.wrap)
    if layer.depthwise is not None:
        smoothing = Window(3, 3, top=1, left=1, wrap=layer.wrap)
        source, window = empty_map(x, x.shape[1]), Window()
        triton_depthwise.depthwise(x, layer.depthwise, smoothing, Epilogue(source))
    predicted = empty_map(x, channels + -channels % 8, epilogue.output.shape[2:])
    bias = vector(layer.predictor_bias, predicted.shape[1])
    triton_conv.conv(source, layer.predictor, window, Epilogue(predicted, bias))
    offset, gate = predicted[:, : 2 * channels // 3], predicted[:, 2 * channels // 3 : channels]
    weight = packing.once(_deform_weight, layer.weight, x.dtype, x.shape[1])
    g = describe(x, offset, weight, [*stride, half, half, 1, 1], layer.wrap)
    deform_backend.convolve(g, x, offset, gate, weight, epilogue, limit)


def _deform_weight(weight: Tensor, dtype: torch.dtype, channels: int) -> Tensor:
    weight = weight if weight.dim() == 4 else weight[..., None, None]
    padded = torch.nn.functional.pad(weight, (0, 0, 0, 0, 0, channels - weight.shape[1]))
    return _channels_last(padded, dtype)


def deform_layer(layer: DeformLayer, output: Tensor) -> None:
    x, is_mlp = layer.input, layer.depthwise is not None
    is_planar = not output.is_contiguous(memory_format=torch.channels_last)
    target = empty_map(output, output.shape[1]) if is_planar else output
    limit, epilogue = offset_limit(x, is_mlp), epilogue_of(layer, target, layer.bias)
    if layer.depthwise is not None and triton_dmlp.fits(x):
        predictor = layer.depthwise, layer.predictor, layer.predictor_bias
        triton_dmlp.dmlp(x, *predictor, layer.weight, limit, layer.wrap, epilogue)
    else:
        _in_steps(layer, limit, epilogue)
    if is_planar:
        copy_channels(output, target, 1)
