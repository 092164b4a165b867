"""Position attention in Triton, bound by tensor-core matmuls.

As in FlashAttention, a program keeps BLOCK_M pixels of the outer operand (queries or keys), streams
the inner one BLOCK_N at a time, and recomputes its rows of the attention matrix. Wide values are
tiled by BLOCK_V channels, since the accumulator must fit in registers. Where the outer operand is
too short to fill the GPU, the inner loop is cut into `splits` (split-K), which are then merged.
Logarithms are to base 2.
"""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import mma
from pano_kernels.ops.attention.triton_tiles import (
    load_tile,
    split_range,
    store_tile,
    tile_pointers,
)

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _head_pointer(tensor, strides, batch_head, CHANNELS: tl.constexpr, LAYER: tl.constexpr):
    """Where a head starts. `batch_head` counts heads over all batch entries and splits."""
    entry, head = (batch_head // LAYER.heads).to(tl.int64), (batch_head % LAYER.heads).to(tl.int64)
    return tensor + entry * strides[0] + head * CHANNELS * strides[1]


@triton.jit
def _dot_tile(
    resident, outer, outer_strides, outer_start, outer_len, inner, inner_strides, inner_start,
    inner_len, CHANNELS: tl.constexpr, BLOCK_N: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """Dot products [outer, inner] over all channels. `resident` is the first outer block."""
    BLOCK_M: tl.constexpr = resident.shape[0]
    BLOCK: tl.constexpr = resident.shape[1]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if CHANNELS <= BLOCK:
        right = load_tile(
            inner, inner_strides, inner_start, inner_len, 0, CHANNELS, BLOCK_N, BLOCK, LAYER
        )
        acc = mma(resident, tl.trans(right), acc, LAYER.tf32)
    else:
        for first in range(0, CHANNELS, BLOCK):
            left = load_tile(
                outer, outer_strides, outer_start, outer_len, first, CHANNELS, BLOCK_M, BLOCK, LAYER
            )
            right = load_tile(
                inner, inner_strides, inner_start, inner_len, first, CHANNELS, BLOCK_N, BLOCK, LAYER
            )
            acc = mma(left, tl.trans(right), acc, LAYER.tf32)
    return acc


@triton.jit
def _attend_step(
    state, scores, values, value_strides, logsumexp, start, inner_len, first_channel, scale,
    LAYER: tl.constexpr,
):  # fmt: skip
    """`inner_len` is None for a whole block, and `scale` for scores that have theirs."""
    acc, row_max, row_sum = state
    column = start + tl.arange(0, scores.shape[1])
    if not LAYER.outer_queries:
        if inner_len is None:
            total = tl.load(logsumexp + column)
        else:
            total = tl.load(logsumexp + column, column < inner_len, float("inf"))
        weights = tl.exp2((scores if scale is None else scores * scale) - total[None, :])
    else:
        if inner_len is not None:
            scores = tl.where((column < inner_len)[None, :], scores, -float("inf"))
        peak = tl.max(scores, 1)
        new_max = tl.maximum(row_max, peak if scale is None else peak * scale)
        weights = tl.exp2((scores if scale is None else scores * scale) - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        acc *= rescale[:, None]
    block = load_tile(
        values, value_strides, start, inner_len, first_channel, LAYER.channels, scores.shape[1],
        acc.shape[1], LAYER,
    )  # fmt: skip
    return mma(weights.to(block.dtype), block, acc, LAYER.tf32), row_max, row_sum


@triton.jit
def _scaled(scores, scale, bias, bias_strides, start, inner_len):
    if bias is None:
        return scores * scale
    else:
        column = (start + tl.arange(0, scores.shape[1]))[None, :]
        added = tl.load(bias + column * bias_strides[3], column < inner_len, other=0.0)
        return scores * scale + added.to(tl.float32) * _LOG2_E


@triton.jit(do_not_specialize=["batch_heads", "splits"])
def attend(
    outer, inner, values, output, logsumexp, bias,
    outer_strides, inner_strides, value_strides, output_strides, bias_strides, scale,
    batch_heads, splits, outer_len, inner_len,
    LAYER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The output, where queries are the outer operand; else the gradient of the values."""
    blocks: tl.constexpr = (LAYER.channels + BLOCK_V - 1) // BLOCK_V
    row_block, row_blocks = tl.program_id(0) // blocks, tl.cdiv(outer_len, BLOCK_M)
    first_channel = tl.program_id(0) % blocks * BLOCK_V
    outer_start = row_block % row_blocks * BLOCK_M
    batch_head = row_block // row_blocks % batch_heads
    split = row_block // row_blocks // batch_heads
    row = outer_start + tl.arange(0, BLOCK_M)
    outer = _head_pointer(outer, outer_strides, batch_head, LAYER.depth, LAYER)
    inner = _head_pointer(inner, inner_strides, batch_head, LAYER.depth, LAYER)
    values = _head_pointer(values, value_strides, batch_head, LAYER.channels, LAYER)
    if not LAYER.outer_queries:
        logsumexp += batch_head.to(tl.int64) * inner_len
    if bias is not None:
        bias = _head_pointer(bias, bias_strides, batch_head, 1, LAYER)
        bias += tl.minimum(row, outer_len - 1).to(tl.int64)[:, None] * bias_strides[2]
    scale *= _LOG2_E

    resident = load_tile(
        outer, outer_strides, outer_start, outer_len, 0, LAYER.depth, BLOCK_M, BLOCK_D, LAYER
    )
    state = (
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
        tl.full((BLOCK_M,), -3e38, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    first, last = split_range(inner_len, split, splits, BLOCK_N)
    if LAYER.peeled:
        whole = tl.multiple_of(tl.maximum(first, last // BLOCK_N * BLOCK_N), BLOCK_N)
        for start in range(first, whole, BLOCK_N):
            scores = _dot_tile(
                resident, outer, outer_strides, outer_start, outer_len, inner, inner_strides, start,
                None, LAYER.depth, BLOCK_N, LAYER,
            )  # fmt: skip
            state = _attend_step(
                state, scores, values, value_strides, logsumexp, start, None, first_channel, scale,
                LAYER,
            )  # fmt: skip
        first = whole
    for start in tl.range(first, last, BLOCK_N, num_stages=1 if LAYER.peeled else None):
        scores = _dot_tile(
            resident, outer, outer_strides, outer_start, outer_len, inner, inner_strides, start,
            inner_len, LAYER.depth, BLOCK_N, LAYER,
        )  # fmt: skip
        scores = _scaled(scores, scale, bias, bias_strides, start, inner_len)
        state = _attend_step(
            state, scores, values, value_strides, logsumexp, start, inner_len, first_channel, None,
            LAYER,
        )  # fmt: skip

    acc, row_max, row_sum = state
    batch_head += split * batch_heads
    if LAYER.outer_queries:
        acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]  # A split may have no keys.
        if logsumexp is not None:
            logsumexp += batch_head.to(tl.int64) * outer_len + row
            tl.store(
                logsumexp,
                row_max + tl.log2(row_sum),
                row < tl.where(first_channel == 0, outer_len, 0),
            )
    output = _head_pointer(output, output_strides, batch_head, LAYER.channels, LAYER)
    store_tile(
        output, output_strides, outer_start, outer_len, first_channel, acc, LAYER.channels, LAYER
    )


@triton.jit(do_not_specialize=["splits", "batch_heads"])
def merge(
    partials, partial_logsumexp, output, logsumexp, partial_strides, output_strides,
    splits, batch_heads, pixels, LAYER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Joins the outputs for splits of the keys, each weighted by its share of the softmax."""
    blocks: tl.constexpr = (LAYER.channels + BLOCK_V - 1) // BLOCK_V
    row_block, row_blocks = tl.program_id(0) // blocks, tl.cdiv(pixels, BLOCK_M)
    first = tl.program_id(0) % blocks * BLOCK_V
    batch_head, start = row_block // row_blocks, row_block % row_blocks * BLOCK_M
    row = start + tl.arange(0, BLOCK_M)
    acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    row_max, row_sum = tl.full((BLOCK_M,), -3e38, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for split in range(splits):
        own = split * batch_heads + batch_head
        total = tl.load(partial_logsumexp + own.to(tl.int64) * pixels + row, row < pixels, 0.0)
        part = load_tile(
            _head_pointer(partials, partial_strides, own, LAYER.channels, LAYER), partial_strides,
            start, pixels, first, LAYER.channels, BLOCK_M, BLOCK_V, LAYER,
        )  # fmt: skip
        new_max = tl.maximum(row_max, total)
        weight, rescale = tl.exp2(total - new_max), tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + part * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + weight
    if logsumexp is not None:
        logsumexp += batch_head.to(tl.int64) * pixels + row
        tl.store(logsumexp, row_max + tl.log2(row_sum), row < tl.where(first == 0, pixels, 0))
    output = _head_pointer(output, output_strides, batch_head, LAYER.channels, LAYER)
    acc *= (1 / row_sum)[:, None]
    store_tile(output, output_strides, start, pixels, first, acc, LAYER.channels, LAYER)


@triton.jit(do_not_specialize=["batch_heads"])
def mean_gradients(
    output, grad_output, delta, output_strides, grad_strides, batch_heads, pixels,
    LAYER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """FlashAttention's delta: for each query, the dot product of the output and its gradient."""
    row_blocks = tl.cdiv(pixels, BLOCK_M)
    batch_head, start = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks * BLOCK_M
    output = _head_pointer(output, output_strides, batch_head, LAYER.channels, LAYER)
    grad_output = _head_pointer(grad_output, grad_strides, batch_head, LAYER.channels, LAYER)
    acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    for first in range(0, LAYER.channels, BLOCK_V):
        left = load_tile(
            output, output_strides, start, pixels, first, LAYER.channels, BLOCK_M, BLOCK_V, LAYER
        )
        right = load_tile(
            grad_output, grad_strides, start, pixels, first, LAYER.channels, BLOCK_M, BLOCK_V, LAYER
        )
        acc += left.to(tl.float32) * right.to(tl.float32)
    row = start + tl.arange(0, BLOCK_M)
    tl.store(delta + batch_head.to(tl.int64) * pixels + row, tl.sum(acc, 1), row < pixels)


@triton.jit(do_not_specialize=["batch_heads", "splits"])
def score_gradients(
    outer, inner, outer_values, inner_values, logsumexp, delta, grad_outer, grad_inner,
    outer_strides, inner_strides, outer_value_strides, inner_value_strides,
    grad_outer_strides, grad_inner_strides, scale, batch_heads, splits, outer_len, inner_len,
    LAYER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The outer operand's gradient and, by atomic adds, the inner one's if asked for.

    The queries' "values" are the gradient of the output.
    """
    blocks: tl.constexpr = (LAYER.depth + BLOCK_D - 1) // BLOCK_D
    row_block, row_blocks = tl.program_id(0) // blocks, tl.cdiv(outer_len, BLOCK_M)
    channel, outer_start = tl.program_id(0) % blocks * BLOCK_D, row_block % row_blocks * BLOCK_M
    batch_head = row_block // row_blocks % batch_heads
    split = row_block // row_blocks // batch_heads
    outer = _head_pointer(outer, outer_strides, batch_head, LAYER.depth, LAYER)
    inner = _head_pointer(inner, inner_strides, batch_head, LAYER.depth, LAYER)
    outer_values = _head_pointer(
        outer_values, outer_value_strides, batch_head, LAYER.channels, LAYER
    )
    inner_values = _head_pointer(
        inner_values, inner_value_strides, batch_head, LAYER.channels, LAYER
    )
    first_query = batch_head.to(tl.int64) * (outer_len if LAYER.outer_queries else inner_len)
    row = outer_start + tl.arange(0, BLOCK_M)

    resident = load_tile(
        outer, outer_strides, outer_start, outer_len, channel, LAYER.depth, BLOCK_M, BLOCK_D, LAYER
    )
    resident_values = load_tile(
        outer_values, outer_value_strides, outer_start, outer_len, 0, LAYER.channels, BLOCK_M,
        BLOCK_V, LAYER,
    )  # fmt: skip
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    first, last = split_range(inner_len, split, splits, BLOCK_N)
    for start in range(first, last, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)
        if LAYER.outer_queries:
            query = row[:, None]
            query_valid, key_valid = query < outer_len, column[None, :] < inner_len
        else:
            query = column[None, :]
            query_valid, key_valid = query < inner_len, row[:, None] < outer_len
        grad_weights = _dot_tile(
            resident_values, outer_values, outer_value_strides, outer_start, outer_len,
            inner_values, inner_value_strides, start, inner_len, LAYER.channels, BLOCK_N, LAYER,
        ) - tl.load(delta + first_query + query, query_valid, 0.0)  # fmt: skip
        scores = _dot_tile(
            resident, outer, outer_strides, outer_start, outer_len, inner, inner_strides, start,
            inner_len, LAYER.depth, BLOCK_N, LAYER,
        ) * (scale * _LOG2_E)  # fmt: skip
        weights = tl.exp2(scores - tl.load(logsumexp + first_query + query, query_valid, 0.0))
        grad_scores = tl.where(key_valid, weights * grad_weights, 0.0).to(resident.dtype)
        block = load_tile(
            inner, inner_strides, start, inner_len, channel, LAYER.depth, BLOCK_N, BLOCK_D, LAYER
        )
        acc = mma(grad_scores, block, acc, LAYER.tf32)
        if grad_inner is not None:
            partial = mma(
                tl.trans(grad_scores),
                resident,
                tl.zeros((BLOCK_N, BLOCK_D), tl.float32),
                LAYER.tf32,
            )
            pointers, valid = tile_pointers(
                _head_pointer(grad_inner, grad_inner_strides, batch_head, LAYER.depth, LAYER),
                grad_inner_strides, start, inner_len, channel, LAYER.depth, BLOCK_N, BLOCK_D, LAYER,
            )  # fmt: skip
            tl.atomic_add(pointers, partial * scale, valid, "relaxed")

    grad_outer = _head_pointer(
        grad_outer, grad_outer_strides, split * batch_heads + batch_head, LAYER.depth, LAYER
    )
    store_tile(
        grad_outer, grad_outer_strides, outer_start, outer_len, channel, acc * scale, LAYER.depth,
        LAYER,
    )  # fmt: skip
