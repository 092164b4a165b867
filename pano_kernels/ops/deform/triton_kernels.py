"""Deformable convolution in Triton: samples go straight into tensor-core matmuls.

All three kernels are bound by gathers (the backward one by atomic adds) rather than by their
matmuls. `input` and `weight` are packed; see triton_sampling.py for slots and lanes. A tile's
DEPTH is its slots times its lanes.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_epilogue import apply
from pano_kernels.ops._core.triton_launch import mma, opaque, promote_index
from pano_kernels.ops.deform import triton_table
from pano_kernels.ops.deform.triton_sampling import (
    address,
    as_tile,
    corner_weights,
    element,
    entry_lanes,
    locate,
    offset_channel,
    sample,
    sample_address,
    tile_count,
    tile_pixels,
    tile_samples,
)

_SIZES = ["batch", "height", "width", "out_height"]


@triton.jit
def _weight_columns(
    first_slot, chunk, DEPTH: tl.constexpr, LANES: tl.constexpr, LAYER: tl.constexpr
):
    """Where a tile's slots and lanes lie in a row of the packed weight, and which exist."""
    position = tl.arange(0, DEPTH)
    if LAYER.segment == LANES:
        column = first_slot * LANES + position
    else:
        column = (first_slot + position // LANES) * LAYER.segment + chunk * LANES + position % LANES
    return column, column < LAYER.row_length


@triton.jit
def _group_slots(group, slot, LAYER: tl.constexpr):
    """(tap, segment, exists) for slots of a weight group."""
    if LAYER.taps == 1:
        tap, segment = slot * 0, slot
    else:
        tap, segment = slot // LAYER.segments_per_group, slot % LAYER.segments_per_group
    return tap, group * LAYER.segments_per_group + segment, slot < LAYER.slots


@triton.jit
def _outputs(group, first, OUTPUTS: tl.constexpr, LAYER: tl.constexpr):
    within = first + tl.arange(0, OUTPUTS)
    return promote_index(group * LAYER.outputs + within, LAYER), within < LAYER.outputs


@triton.jit
def _output_tile(tensor, strides, pixels, channel, channel_valid):
    entry, y, x, valid = pixels
    pointers = address(tensor, strides, entry, channel[None, :], y[:, None], x[:, None])
    return pointers, valid[:, None] & channel_valid[None, :]


@triton.jit
def _fill_table(
    table, offset, offset_strides, mask, mask_strides, limit, height, width, out_height, out_width,
    tile, group, first_slot, input, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr,
    LAYER: tl.constexpr,
):  # fmt: skip
    """A program's own entries. Programs that share some write the same values."""
    count: tl.constexpr = LAYER.slots // LAYER.splits
    for first in tl.range(0, PIXELS * count, 256, num_stages=1, loop_unroll_factor=3):
        place = first + tl.arange(0, 256)
        if LAYER.pixels_inner:
            pixel, slot = place % PIXELS, first_slot + place // PIXELS
        else:
            pixel, slot = place // count, first_slot + place % count
        pixels = tile_pixels(tile, pixel, out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
        tap, segment, _ = _group_slots(group, slot, LAYER)
        own = place < PIXELS * count
        location = locate(
            offset, offset_strides, mask, mask_strides, height, width,
            pixels, tap, segment, own, LAYER, limit,
        )  # fmt: skip
        entry = triton_table.entries(table, pixels, group, slot, out_height, out_width, LAYER)
        first_pixel = pixels[0] * height * width
        triton_table.write(
            table, entry, pixels[3] & own, input, first_pixel, location, segment, LAYER
        )
    triton_table.write_zeros(table, LAYER)
    tl.debug_barrier()


@triton.jit
def _weight_tile(
    weight, channel, first_slot, chunk, DEPTH: tl.constexpr, LANES: tl.constexpr,
    LAYER: tl.constexpr,
):  # fmt: skip
    column, column_valid = _weight_columns(first_slot, chunk, DEPTH, LANES, LAYER)
    pointers = weight + channel[None, :] * LAYER.row_length + column[:, None]
    if DEPTH == LANES:
        return tl.load(pointers)
    else:
        return tl.load(pointers, column_valid[:, None], other=0.0)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    input, offset, mask, weight, table, output, bias, residual, parameters, final_parameters,
    offset_strides, mask_strides, output_strides, limit,
    batch, height, width, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, LANES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of pixels, a block of one group's outputs, and a split of the slots."""
    SLOTS: tl.constexpr = DEPTH // LANES
    chunks: tl.constexpr = LAYER.segment // LANES
    blocks: tl.constexpr = (LAYER.outputs + OUTPUTS - 1) // OUTPUTS
    program = tl.program_id(0)
    group = program // blocks % LAYER.groups
    channel, channel_valid = _outputs(group, program % blocks * OUTPUTS, OUTPUTS, LAYER)
    split = program // (blocks * LAYER.groups) % LAYER.splits
    tile = program // (blocks * LAYER.groups * LAYER.splits)
    rows = tile_pixels(tile, tl.arange(0, PIXELS), out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
    weight_row = channel
    if LAYER.outputs % OUTPUTS != 0:
        weight_row = tl.where(channel_valid, channel, 0)

    acc = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    if table is not None:
        first_slot = split * (LAYER.slots // LAYER.splits)
        _fill_table(
            table, offset, offset_strides, mask, mask_strides, limit, height, width, out_height,
            out_width, tile, group, first_slot, input, PIXELS, TILE_WIDTH, LAYER,
        )  # fmt: skip
        entry = triton_table.entries(table, rows, group, first_slot, out_height, out_width, LAYER)
        for step in range(LAYER.slots // LAYER.splits * chunks):
            slot, chunk = step // chunks, step % chunks
            weights = _weight_tile(
                weight, weight_row, first_slot + slot, chunk, DEPTH, LANES, LAYER
            )
            lanes = input + chunk * LANES + tl.arange(0, LANES)[None, :]
            samples = triton_table.sample(lanes, entry + slot * triton_table.WORDS)
            acc = mma(samples, weights, acc, LAYER.tf32)
    else:
        pixel, slot = tile_samples(PIXELS, SLOTS, LAYER)
        pixels = tile_pixels(tile, pixel, out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
        for first_slot in range(0, LAYER.slots, SLOTS):
            tap, segment, slot_valid = _group_slots(group, first_slot + slot, LAYER)
            location = locate(
                offset, offset_strides, mask, mask_strides, height, width,
                pixels, tap, segment, slot_valid, LAYER, limit,
            )  # fmt: skip
            for chunk in range(chunks):
                weights = _weight_tile(weight, weight_row, first_slot, chunk, DEPTH, LANES, LAYER)
                lanes = entry_lanes(input, pixels[0], height, width, chunk, LANES, LAYER)
                samples = sample(lanes, location, segment, height, width, PIXELS, LAYER)
                acc = mma(samples, weights, acc, LAYER.tf32)

    entry, y, x, valid = rows
    number = (entry * out_height + y) * out_width + x
    acc = apply(acc, number, valid, channel, bias, residual, parameters, final_parameters, LAYER)
    stacked = entry + split * batch, y, x, valid
    pointers, stored = _output_tile(output, output_strides, stacked, channel, channel_valid)
    tl.store(pointers, acc, stored)


@triton.jit
def _sample_gradients(
    grad_output, grad_strides, weight, pixels, group, column, column_valid,
    LANES: tl.constexpr, OUTPUTS: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """The gradient of each masked sample in a tile, as [samples, 1, lanes]."""
    acc = tl.zeros((pixels[1].shape[0], column.shape[0]), tl.float32)
    for first in range(0, LAYER.outputs, OUTPUTS):
        channel, channel_valid = _outputs(group, first, OUTPUTS, LAYER)
        pointers, valid = _output_tile(grad_output, grad_strides, pixels, channel, channel_valid)
        weights = tl.load(
            weight + channel[:, None] * LAYER.row_length + column[None, :],
            channel_valid[:, None] & column_valid[None, :],
            other=0.0,
        )
        acc = mma(tl.load(pointers, valid, other=0.0), weights, acc, LAYER.tf32)
    # The new axis has Triton leave the MMA layout here, once, rather than at each use.
    return as_tile(acc, LANES, LAYER)[:, None, :]


@triton.jit
def _corner_dot(
    grad_tile, lanes, location, segment, height, width, CORNER: tl.constexpr, LAYER: tl.constexpr
):
    index = element(location[0][CORNER], segment, height, width, LAYER.planar, LAYER)
    inside = location[1][CORNER][:, None, None]
    values = tl.load(lanes[None, :, :] + index[:, None, None], inside, other=0.0)
    return tl.sum(tl.sum(grad_tile * values.to(tl.float32), 2), 1)


@triton.jit
def _scatter(grad_acc, grad_tile, location, segment, height, width, LAYER: tl.constexpr):
    """Scatter-adds each corner's weighted gradient into the input's."""
    corners, inside, weights = location[0], location[1], corner_weights(location)
    for left in tl.static_range(0, 4, 2):
        first = element(corners[left], segment, height, width, LAYER.planar_grad, LAYER)
        second = element(corners[left + 1], segment, height, width, LAYER.planar_grad, LAYER)
        first_grad = grad_tile * weights[left][:, None, None]
        second_grad = grad_tile * weights[left + 1][:, None, None]
        if LAYER.adjacent_corners:
            # Atomics cost by the 32-byte sector, which a row's corners share if one warp adds both.
            index = tl.interleave(
                tl.where(inside[left], first, -LAYER.segment),
                tl.where(inside[left + 1], second, -LAYER.segment),
            )
            index = (index // LAYER.segment * LAYER.segment)[:, None]
            grads = tl.permute(tl.join(first_grad, second_grad), (0, 3, 1, 2))
            grads = tl.reshape(grads, (index.shape[0], LAYER.segment))
            tl.atomic_add(grad_acc + index, grads, index >= 0, "relaxed")
        else:
            first, second = (
                grad_acc[None] + first[:, None, None],
                grad_acc[None] + second[:, None, None],
            )
            tl.atomic_add(first, first_grad, inside[left][:, None, None], "relaxed")
            tl.atomic_add(second, second_grad, inside[left + 1][:, None, None], "relaxed")


@triton.jit(do_not_specialize=_SIZES)
def backward_data(
    input, offset, mask, weight, grad_output, grad_input, grad_offset, grad_mask,
    offset_strides, mask_strides, grad_strides, grad_offset_strides, grad_mask_strides,
    batch, height, width, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, LANES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of pixels and slots, with every channel that shares their offsets.

    So it alone writes their offset and mask gradients, and only the input's needs atomics. Its
    slots belong to one weight group or, where an offset group spans several segments, are taps of
    that offset group.
    """
    SLOTS: tl.constexpr = DEPTH // LANES
    SHARING: tl.constexpr = LAYER.segments_per_offset
    owners: tl.constexpr = LAYER.groups if SHARING == 1 else LAYER.segments // SHARING
    blocks: tl.constexpr = ((LAYER.slots if SHARING == 1 else LAYER.taps) + SLOTS - 1) // SLOTS
    program = tl.program_id(0)
    first_slot, owner = program % blocks * SLOTS, program // blocks % owners
    tile = program // (blocks * owners)
    pixel, slot = tile_samples(PIXELS, SLOTS, LAYER)
    pixels = tile_pixels(tile, pixel, out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
    rows = tile_pixels(tile, tl.arange(0, PIXELS), out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
    if SHARING == 1:
        tap, segment, slot_valid = _group_slots(owner, first_slot + slot, LAYER)
    else:
        tap = first_slot + slot
        segment, slot_valid = tap * 0 + owner * SHARING, tap < LAYER.taps
    location = locate(
        offset, offset_strides, mask, mask_strides, height, width,
        pixels, tap, segment, slot_valid, LAYER,
    )  # fmt: skip
    _, _, fy, fx, scale = location

    # Each corner's dot product with the gradient, over channels.
    top_left, top_right = tl.zeros_like(fy), tl.zeros_like(fy)
    bottom_left, bottom_right = tl.zeros_like(fy), tl.zeros_like(fy)
    chunks: tl.constexpr = LAYER.segment // LANES
    for chunk in range(SHARING * chunks):
        if SHARING == 1:
            group = owner
            column, column_valid = _weight_columns(first_slot, chunk, DEPTH, LANES, LAYER)
        else:
            own_segment = owner * SHARING + chunk // chunks
            group = own_segment // LAYER.segments_per_group
            own_tap = first_slot + tl.arange(0, DEPTH) // LANES
            own_slot = own_tap * LAYER.segments_per_group + own_segment % LAYER.segments_per_group
            column = own_slot * LAYER.segment + chunk % chunks * LANES + tl.arange(0, DEPTH) % LANES
            column_valid = own_tap < LAYER.taps
        grad_tile = _sample_gradients(
            grad_output, grad_strides, weight, rows, group, column, column_valid,
            LANES, OUTPUTS, LAYER,
        )  # fmt: skip
        if grad_offset is not None or grad_mask is not None:
            lanes = entry_lanes(input, pixels[0], height, width, chunk, LANES, LAYER)
            # Four lanes a thread, as in the float32 atomics, so that both share one layout.
            lanes += 4 * opaque(tl.zeros((1, 1), tl.int32))
            top_left += _corner_dot(grad_tile, lanes, location, segment, height, width, 0, LAYER)
            top_right += _corner_dot(grad_tile, lanes, location, segment, height, width, 1, LAYER)
            bottom_left += _corner_dot(grad_tile, lanes, location, segment, height, width, 2, LAYER)
            bottom_right += _corner_dot(
                grad_tile, lanes, location, segment, height, width, 3, LAYER
            )
        if grad_input is not None:
            grad_acc = entry_lanes(grad_input, pixels[0], height, width, chunk, LANES, LAYER)
            _scatter(grad_acc, grad_tile, location, segment, height, width, LAYER)

    top_slope, bottom_slope = top_right - top_left, bottom_right - bottom_left
    top, bottom = top_left + fx * top_slope, bottom_left + fx * bottom_slope
    valid, channel = pixels[3] & slot_valid, offset_channel(tap, segment, LAYER)
    if grad_offset is not None:
        grad_y, grad_x = bottom - top, top_slope + fy * (bottom_slope - top_slope)
        pointers = sample_address(grad_offset, grad_offset_strides, pixels, 2 * channel)
        tl.store(pointers, grad_y * scale, valid)
        pointers = sample_address(grad_offset, grad_offset_strides, pixels, 2 * channel + 1)
        tl.store(pointers, grad_x * scale, valid)
    if grad_mask is not None:
        pointers = sample_address(grad_mask, grad_mask_strides, pixels, channel)
        tl.store(pointers, top + fy * (bottom - top), valid)


@triton.jit(do_not_specialize=[*_SIZES, "programs", "copies"])
def backward_weight(
    input, offset, mask, grad_output, grad_weight,
    offset_strides, mask_strides, grad_strides, programs, copies,
    batch, height, width, out_height, out_width,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, TILE_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, LANES: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """A program owns a block of the weight, and accumulates it over one split of the pixel tiles.

    Splits are added into `copies` copies of the gradient; with one copy each, no adds race.
    """
    SLOTS: tl.constexpr = DEPTH // LANES
    chunks: tl.constexpr = LAYER.segment // LANES
    slot_blocks: tl.constexpr = (LAYER.slots + SLOTS - 1) // SLOTS
    output_blocks: tl.constexpr = (LAYER.outputs + OUTPUTS - 1) // OUTPUTS
    blocks: tl.constexpr = chunks * slot_blocks * output_blocks * LAYER.groups
    program = tl.program_id(0)
    split, splits = program // blocks, tl.num_programs(0) // blocks
    chunk, first_slot = program % chunks, program // chunks % slot_blocks * SLOTS
    first_output = program // (chunks * slot_blocks) % output_blocks * OUTPUTS
    group = program // (chunks * slot_blocks * output_blocks) % LAYER.groups
    channel, channel_valid = _outputs(group, first_output, OUTPUTS, LAYER)
    pixel, slot = tile_samples(PIXELS, SLOTS, LAYER)
    tap, segment, slot_valid = _group_slots(group, first_slot + slot, LAYER)

    acc = tl.zeros((OUTPUTS, DEPTH), tl.float32)
    tiles = batch * tile_count(out_height, out_width, PIXELS, TILE_WIDTH)
    for tile in range(split, tiles, splits):
        pixels = tile_pixels(tile, pixel, out_height, out_width, LAYER, PIXELS, TILE_WIDTH)
        rows = tile_pixels(
            tile, tl.arange(0, PIXELS), out_height, out_width, LAYER, PIXELS, TILE_WIDTH
        )
        location = locate(
            offset, offset_strides, mask, mask_strides, height, width,
            pixels, tap, segment, slot_valid, LAYER,
        )  # fmt: skip
        pointers, valid = _output_tile(grad_output, grad_strides, rows, channel, channel_valid)
        grad_tile = tl.trans(tl.load(pointers, valid, other=0.0))
        lanes = entry_lanes(input, pixels[0], height, width, chunk, LANES, LAYER)
        samples = sample(lanes, location, segment, height, width, PIXELS, LAYER)
        acc = mma(grad_tile, samples, acc, LAYER.tf32)

    column, column_valid = _weight_columns(first_slot, chunk, DEPTH, LANES, LAYER)
    row = (split % copies).to(tl.int64) * (LAYER.groups * LAYER.outputs) + channel
    tl.atomic_add(
        grad_weight + row[:, None] * LAYER.row_length + column[None, :],
        acc,
        channel_valid[:, None] & column_valid[None, :],
        "relaxed",
    )
