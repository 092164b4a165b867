"""Position attention in Triton, bound by tensor-core products.

A program owns OWN pixels of one side (queries or keys) and walks the other side STEP at a time,
rebuilding its strip of the table. Wide values are cut into blocks of WIDTH channels, since their
sums must fit in registers. Where the owning side is too short to fill the GPU, the walk is cut
into `parts`, whose results the caller adds. Logarithms are to base 2.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import product
from pano_kernels.ops.attention.triton_tiles import read, share_of, tile, write

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _head(tensor, strides, map, CHANNELS: tl.constexpr, LAYER: tl.constexpr):
    """Where a head starts. Maps number the heads of all batch entries, and of all parts."""
    entry, head = (map // LAYER.heads).to(tl.int64), (map % LAYER.heads).to(tl.int64)
    return tensor + entry * strides[0] + head * CHANNELS * strides[1]


@triton.jit
def _pairs(
    held, own, own_strides, first_own, owners, other, other_strides, first_other, others,
    CHANNELS: tl.constexpr, STEP: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Dot products [own, other] over all channels. `held` is the first block of the own side."""
    OWN: tl.constexpr = held.shape[0]
    BLOCK: tl.constexpr = held.shape[1]
    total = tl.zeros((OWN, STEP), tl.float32)
    if CHANNELS <= BLOCK:
        right = read(other, other_strides, first_other, others, 0, CHANNELS, STEP, BLOCK, LAYER)
        total = product(held, tl.trans(right), total, LAYER.tf32)
    else:
        for first in range(0, CHANNELS, BLOCK):
            left = read(own, own_strides, first_own, owners, first, CHANNELS, OWN, BLOCK, LAYER)
            right = read(
                other, other_strides, first_other, others, first, CHANNELS, STEP, BLOCK, LAYER
            )
            total = product(left, tl.trans(right), total, LAYER.tf32)
    return total


@triton.jit(do_not_specialize=["maps", "parts"])
def attend(
    own, other, values, output, log_sums,
    own_strides, other_strides, value_strides, output_strides, scale, maps, parts, owners, others,
    LAYER: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The output, where queries are the own side; else the gradient of the values."""
    blocks: tl.constexpr = (LAYER.channels + WIDTH - 1) // WIDTH
    strip, strips = tl.program_id(0) // blocks, tl.cdiv(owners, OWN)
    first_channel, first_own = tl.program_id(0) % blocks * WIDTH, strip % strips * OWN
    map, part = strip // strips % maps, strip // strips // maps
    own = _head(own, own_strides, map, LAYER.depth, LAYER)
    other = _head(other, other_strides, map, LAYER.depth, LAYER)
    values = _head(values, value_strides, map, LAYER.channels, LAYER)
    log_sums += map.to(tl.int64) * (owners if LAYER.own_queries else others)

    held = read(own, own_strides, first_own, owners, 0, LAYER.depth, OWN, DEPTH, LAYER)
    total = tl.zeros((OWN, WIDTH), tl.float32)
    largest, sums = tl.full((OWN,), -3e38, tl.float32), tl.zeros((OWN,), tl.float32)
    first, last = share_of(others, part, parts, STEP)
    for start in range(first, last, STEP):
        scores = _pairs(
            held, own, own_strides, first_own, owners, other, other_strides, start, others,
            LAYER.depth, STEP, LAYER,
        ) * (scale * _LOG2_E)  # fmt: skip
        column = start + tl.arange(0, STEP)
        if LAYER.own_queries:
            scores += tl.where(column < others, 0.0, -float("inf"))[None, :]
            raised = tl.maximum(largest, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
            largest, sums = raised, sums * fade + tl.sum(weights, 1)
            total *= fade[:, None]
        else:
            weights = tl.exp2(
                scores - tl.load(log_sums + column, column < others, float("inf"))[None, :]
            )
        block = read(
            values, value_strides, start, others, first_channel, LAYER.channels, STEP, WIDTH, LAYER
        )
        total = product(weights.to(block.dtype), block, total, LAYER.tf32)

    if LAYER.own_queries:
        total *= (1 / sums)[:, None]
        row = first_own + tl.arange(0, OWN)
        if first_channel == 0:
            tl.store(log_sums + row, largest + tl.log2(sums), row < owners)
    output = _head(output, output_strides, part * maps + map, LAYER.channels, LAYER)
    write(output, output_strides, first_own, owners, first_channel, total, LAYER.channels, LAYER)


@triton.jit(do_not_specialize=["maps"])
def mean_gradients(
    output, grad_output, means, output_strides, grad_strides, maps, pixels,
    LAYER: tl.constexpr, OWN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The mean gradient of each row of the table, which is the output times its gradient."""
    strips = tl.cdiv(pixels, OWN)
    map, start = tl.program_id(0) // strips, tl.program_id(0) % strips * OWN
    output = _head(output, output_strides, map, LAYER.channels, LAYER)
    grad_output = _head(grad_output, grad_strides, map, LAYER.channels, LAYER)
    total = tl.zeros((OWN, WIDTH), tl.float32)
    for first in range(0, LAYER.channels, WIDTH):
        left = read(output, output_strides, start, pixels, first, LAYER.channels, OWN, WIDTH, LAYER)
        right = read(
            grad_output, grad_strides, start, pixels, first, LAYER.channels, OWN, WIDTH, LAYER
        )
        total += left.to(tl.float32) * right.to(tl.float32)
    row = start + tl.arange(0, OWN)
    tl.store(means + map.to(tl.int64) * pixels + row, tl.sum(total, 1), row < pixels)


@triton.jit(do_not_specialize=["maps", "parts"])
def score_gradients(
    own, other, own_values, other_values, log_sums, means, grad_own, grad_other,
    own_strides, other_strides, own_value_strides, other_value_strides,
    grad_own_strides, grad_other_strides, scale, maps, parts, owners, others,
    LAYER: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The own side's gradient and, by atomic adds, the other's if asked for.

    The queries' "values" are the gradient of the output.
    """
    blocks: tl.constexpr = (LAYER.depth + DEPTH - 1) // DEPTH
    strip, strips = tl.program_id(0) // blocks, tl.cdiv(owners, OWN)
    channel, first_own = tl.program_id(0) % blocks * DEPTH, strip % strips * OWN
    map, part = strip // strips % maps, strip // strips // maps
    own = _head(own, own_strides, map, LAYER.depth, LAYER)
    other = _head(other, other_strides, map, LAYER.depth, LAYER)
    own_values = _head(own_values, own_value_strides, map, LAYER.channels, LAYER)
    other_values = _head(other_values, other_value_strides, map, LAYER.channels, LAYER)
    first_query = map.to(tl.int64) * (owners if LAYER.own_queries else others)
    row = first_own + tl.arange(0, OWN)

    held = read(own, own_strides, first_own, owners, channel, LAYER.depth, OWN, DEPTH, LAYER)
    held_values = read(
        own_values, own_value_strides, first_own, owners, 0, LAYER.channels, OWN, WIDTH, LAYER
    )
    total = tl.zeros((OWN, DEPTH), tl.float32)
    first, last = share_of(others, part, parts, STEP)
    for start in range(first, last, STEP):
        column = start + tl.arange(0, STEP)
        if LAYER.own_queries:
            query, exists, key_exists = (
                row[:, None],
                row[:, None] < owners,
                column[None, :] < others,
            )
        else:
            query, exists, key_exists = (
                column[None, :],
                column[None, :] < others,
                row[:, None] < owners,
            )
        grad_weights = _pairs(
            held_values, own_values, own_value_strides, first_own, owners,
            other_values, other_value_strides, start, others, LAYER.channels, STEP, LAYER,
        ) - tl.load(means + first_query + query, exists, 0.0)  # fmt: skip
        scores = _pairs(
            held, own, own_strides, first_own, owners, other, other_strides, start, others,
            LAYER.depth, STEP, LAYER,
        ) * (scale * _LOG2_E)  # fmt: skip
        weights = tl.exp2(scores - tl.load(log_sums + first_query + query, exists, 0.0))
        grad_scores = tl.where(key_exists, weights * grad_weights, 0.0).to(held.dtype)
        block = read(other, other_strides, start, others, channel, LAYER.depth, STEP, DEPTH, LAYER)
        total = product(grad_scores, block, total, LAYER.tf32)
        if grad_other is not None:
            share = product(
                tl.trans(grad_scores), held, tl.zeros((STEP, DEPTH), tl.float32), LAYER.tf32
            )
            pointers, live = tile(
                _head(grad_other, grad_other_strides, map, LAYER.depth, LAYER), grad_other_strides,
                start, others, channel, LAYER.depth, STEP, DEPTH, LAYER,
            )  # fmt: skip
            tl.atomic_add(pointers, share * scale, live, "relaxed")

    grad_own = _head(grad_own, grad_own_strides, part * maps + map, LAYER.depth, LAYER)
    write(grad_own, grad_own_strides, first_own, owners, channel, total * scale, LAYER.depth, LAYER)
