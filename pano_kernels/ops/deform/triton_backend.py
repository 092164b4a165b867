"""Runs the deformable ops on the Triton kernels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.triton_affine import split_k
from pano_kernels.ops._core.triton_copy import copy_channels
from pano_kernels.ops._core.triton_epilogue import Epilogue
from pano_kernels.ops._core.triton_launch import cdiv
from pano_kernels.ops.deform import packing, shared_gradients, triton_table, triton_tuning
from pano_kernels.ops.deform.geometry import Geometry, Gradients, describe
from pano_kernels.ops.deform.triton_tuning import Layer

_SMALL_PIXELS = 16384
_WEIGHT_PROGRAMS_PER_SM = 4
_DETERMINISTIC_WORKSPACE_SIZE = 2**22
_MAX_WEIGHT_COPIES = 128


@functools.lru_cache(1024)
def _layer(
    g: Geometry,
    planar: bool,
    pixels_inner: bool,
    half: bool,
    tf32: bool,
    int64_indices: bool,
    large_smem: bool,
) -> Layer:
    segment, segments = packing.padded_segment(g), g.channels // g.segment
    slots = g.taps * segments // g.groups
    # Padding can widen a packed input or a weight beyond the tensors that were measured.
    largest = max(g.height * g.width * segments, g.out_channels * slots) * segment
    return Layer(
        g.taps, g.kernel_w, g.stride_h, g.stride_w, g.padding_h, g.padding_w,
        g.dilation_h, g.dilation_w, g.wrap, g.groups,
        outputs=g.out_channels // g.groups,
        slots=slots,
        row_length=slots * segment,
        segment=segment,
        segments=segments,
        segments_per_group=segments // g.groups,
        segments_per_offset=segments // g.offset_groups,
        planar=planar,
        planar_grad=g.channels == g.offset_groups,
        adjacent_corners=g.channels == g.offset_groups or segments * segment <= 4,
        pixels_inner=pixels_inner,
        half=half,
        tf32=tf32,
        int64_indices=int64_indices or largest >= 2**31,
        large_smem=large_smem,
        small=g.batch * g.out_height * g.out_width < _SMALL_PIXELS,
    )  # fmt: skip


def _describe_layer(g: Geometry, input: Tensor, offset: Tensor, *others: Tensor | None) -> Layer:
    pixels_inner = offset.stride(3) <= offset.stride(1)
    planar = packing.is_planar(g, offset)
    int64_indices = triton_launch.needs_int64_indices(offset, *others)
    tf32 = triton_launch.allows_tf32(input.dtype)
    return _layer(
        g,
        planar,
        pixels_inner,
        input.dtype != torch.float32,
        tf32,
        int64_indices,
        triton_launch.has_large_smem(input.device),
    )


def _sizes(g: Geometry) -> tuple[int, ...]:
    return g.batch, g.height, g.width, g.out_height, g.out_width


def forward(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    epilogue = Epilogue(output, None if bias is None else bias.contiguous())
    convolve(describe(input, offset, weight, window, wrap), input, offset, mask, weight, epilogue)


def _split_count(layer: Layer, pixels: int, device: torch.device) -> int:
    """Of the slots, so that a deep layer with few pixels fills the GPU."""
    wanted = 2 * triton_launch.sm_count(device) // (cdiv(pixels, 64) * cdiv(layer.outputs, 128))
    return max(each for each in range(1, 10) if layer.slots % each == 0 and each <= max(1, wanted))


def convolve(
    g: Geometry, input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor,
    epilogue: Epilogue, limit: int | None = None,
) -> None:  # fmt: skip
    """With a `limit`, the offsets and the mask are a predictor's, yet to be clamped and gated."""
    layer = _describe_layer(g, input, offset, mask, epilogue.output)
    packed = packing.pack(input, g, copy_channels, layer.planar)
    matrix = packing.pack(weight, g, copy_channels)
    pixels, table, splits = g.batch * g.out_height * g.out_width, None, 1
    # For narrower segments, the table would be as large as the samples.
    if layer.segment >= 64 and layer.segment % 32 == 0:
        words = triton_table.size(pixels * g.groups * layer.slots, layer.segment)
        table = input.new_empty(words, dtype=torch.int64)
        if layer.small and epilogue.output.stride(1) == 1:
            splits = _split_count(layer, pixels, input.device)
    with split_k(epilogue, splits) as own:
        triton_tuning.forward(
            (packed, offset, mask, matrix, table, *own.tensors),
            (
                *triton_launch.strides(offset, mask, own.output),
                None if limit is None else float(limit),
                *_sizes(g),
            ),
            layer._replace(tabled=table is not None, splits=splits, steps=own.steps),
        )


def backward(
    results: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Sequence[int],
    wrap: bool,
) -> None:
    g = describe(input, offset, weight, window, wrap)
    grads = shared_gradients.fill(Gradients(*results), grad_output, offset, weight, mask, g)
    layer = _describe_layer(g, input, offset, mask, grad_output, grads.offset, grads.mask)
    needs_positions = grads.offset is not None or grads.mask is not None
    packed = input
    if needs_positions or grads.weight is not None:
        packed = packing.pack(input, g, copy_channels, layer.planar)
    strides = triton_launch.strides(offset, mask, grad_output)

    if needs_positions or grads.input is not None:
        matrix = packing.pack(weight, g, copy_channels)
        grad_acc = (
            None if grads.input is None else packing.accumulator(grads.input, g, layer.planar_grad)
        )
        triton_tuning.backward_data(
            (packed, offset, mask, matrix, grad_output, grad_acc, grads.offset, grads.mask),
            (*strides, *triton_launch.strides(grads.offset, grads.mask), *_sizes(g)),
            layer,
        )
        packing.unpack(grads.input, grad_acc, g, copy_channels)

    if grads.weight is not None:
        grad_acc = packing.accumulator(grads.weight, g)
        target, copies = grad_acc, 1
        programs = _WEIGHT_PROGRAMS_PER_SM * triton_launch.sm_count(input.device)
        if torch.are_deterministic_algorithms_enabled():
            copies = min(
                _MAX_WEIGHT_COPIES, max(1, _DETERMINISTIC_WORKSPACE_SIZE // grad_acc.numel())
            )
            target, programs = grad_acc.new_zeros(copies, *grad_acc.permute(0, 2, 3, 1).shape), 0
        triton_tuning.backward_weight(
            (packed, offset, mask, grad_output, target),
            (*strides, programs, copies, *_sizes(g)),
            layer,
        )
        if target is not grad_acc:
            grad_acc.copy_(target.sum(0).permute(0, 3, 1, 2))
        packing.unpack(grads.weight, grad_acc, g, copy_channels)
