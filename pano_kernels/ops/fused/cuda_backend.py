"""Runs fused layers on the CUDA C++ kernels. The structs are those of csrc/cuda/api.h."""

import torch
from torch import Tensor

from pano_kernels.ops._core import native
from pano_kernels.ops.fused import packing
from pano_kernels.ops.fused.activations import ACTIVATIONS
from pano_kernels.ops.fused.deform_layer import DeformLayer, offset_limit


def _filter(weight: Tensor) -> tuple[int, int, int, bool]:
    """DeformFilter."""
    is_mlp = weight.dim() == 2
    return weight.shape[1], len(weight), 1 if is_mlp else weight.shape[2], is_mlp


def _packed(weight: Tensor, *others: Tensor | None) -> Tensor:
    """From the fields of DeformWeights."""
    kernels, sizes = native.module("cuda"), _filter(weight)
    packed = weight.new_empty(kernels.deform_layer_packed_floats(sizes), dtype=torch.float32)
    views = native.views(weight, *others)
    kernels.deform_layer_pack(sizes, views, packed.data_ptr(), native.queue(packed))
    return packed


def _widened(parameters: Tensor, count: int) -> Tensor:
    return parameters.float().expand(count).contiguous()


def _parameters(activation: str, parameters: Tensor | None, channels: int) -> Tensor | None:
    """In float32, and with a slope for each channel."""
    if parameters is None:
        return None
    return packing.once(_widened, parameters, channels if activation == "prelu" else -1)


def deform_layer(layer: DeformLayer, output: Tensor) -> None:
    kernels, x = native.module("cuda"), layer.input
    packed = packing.once(
        _packed, layer.weight, layer.bias, layer.depthwise, layer.predictor, layer.predictor_bias
    )
    before = _parameters(layer.activation, layer.parameters, output.shape[1])
    after = _parameters(layer.final_activation, layer.final_parameters, output.shape[1])
    epilogue = (
        *native.views(output, layer.residual),
        (list(ACTIVATIONS).index(layer.activation), native.address(before)),
        (list(ACTIVATIONS).index(layer.final_activation), native.address(after)),
    )
    flat, limit = x.flatten(2), offset_limit(x, layer.depthwise is not None)
    sizes = len(x), *x.shape[2:], layer.stride, layer.wrap, float(limit)
    described = _filter(layer.weight), native.view(flat), *sizes
    workspace = packed.new_empty(kernels.deform_layer_workspace_floats(described))
    kernels.deform_layer(
        described, packed.data_ptr(), epilogue, workspace.data_ptr(), native.queue(x)
    )
