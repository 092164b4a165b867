"""The two GEMMs of channel and fast attention in Triton, with the L2 normalisation fused in."""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import mma, promote_index
from pano_kernels.ops.attention import reference
from pano_kernels.ops.attention.triton_tiles import load_tile, split_range, store_tile

_NORM_EPS = tl.constexpr(reference.NORM_EPS)


@triton.jit
def _norms(
    resident, x, strides, start, pixels, CHANNELS: tl.constexpr, LAYER: tl.constexpr
):  # fmt: skip
    """Each pixel's L2 norm, as a column. `resident` is one tile of the channels of `x`."""
    squares = resident.to(tl.float32) * resident.to(tl.float32)
    if resident.shape[1] < CHANNELS:
        squares = tl.zeros_like(squares)
        for first in range(0, CHANNELS, resident.shape[1]):
            block = load_tile(
                x, strides, start, pixels, first, CHANNELS, resident.shape[0], resident.shape[1],
                LAYER,
            )  # fmt: skip
            squares += block.to(tl.float32) * block.to(tl.float32)
    return tl.sqrt(tl.sum(squares, 1))[:, None]


@triton.jit
def _inverse(norms):
    return 1 / tl.maximum(norms, _NORM_EPS, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["batch", "splits"])
def gram(
    left, right, partials, left_strides, right_strides, batch, splits, pixels,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns a block of the matrix, for one split of the pixels."""
    row_blocks: tl.constexpr = (LAYER.rows + ROWS - 1) // ROWS
    column_blocks: tl.constexpr = (LAYER.columns + COLUMNS - 1) // COLUMNS
    mirrors: tl.constexpr = LAYER.symmetric and ROWS == COLUMNS
    program = tl.program_id(0)
    row, column = program // column_blocks % row_blocks * ROWS, program % column_blocks * COLUMNS
    if mirrors and column < row:
        return
    matrix = program // (row_blocks * column_blocks)
    left += (matrix % batch).to(tl.int64) * left_strides[0]
    right += (matrix % batch).to(tl.int64) * right_strides[0]

    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    first, last = split_range(pixels, matrix // batch, splits, PIXELS)
    for start in range(first, last, PIXELS):
        left_tile = load_tile(
            left, left_strides, start, pixels, row, LAYER.rows, PIXELS, ROWS, LAYER
        )
        right_tile = load_tile(
            right, right_strides, start, pixels, column, LAYER.columns, PIXELS, COLUMNS, LAYER
        )
        if LAYER.normalise:
            norms = _norms(left_tile, left, left_strides, start, pixels, LAYER.rows, LAYER)
            left_tile = (left_tile.to(tl.float32) * _inverse(norms)).to(right_tile.dtype)
        acc = mma(tl.trans(left_tile), right_tile, acc, LAYER.tf32)

    partials += matrix.to(tl.int64) * (LAYER.rows * LAYER.columns)
    i = promote_index(row + tl.arange(0, ROWS), LAYER)[:, None]
    j = promote_index(column + tl.arange(0, COLUMNS), LAYER)[None, :]
    valid = (i < LAYER.rows) & (j < LAYER.columns)
    tl.store(partials + i * LAYER.columns + j, acc, valid)
    if mirrors and column > row:
        tl.store(partials + j * LAYER.columns + i, acc, valid)


@triton.jit
def _add_term(
    acc, matrix, matrix_strides, x, strides, entry, start, pixels, row,
    STEP: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """`matrix_strides` read the matrix as a feature map whose pixels are its rows."""
    matrix, x = matrix + entry * matrix_strides[0], x + entry * strides[0]
    squares = tl.zeros((acc.shape[0],), tl.float32)
    for first in range(0, LAYER.columns, STEP):
        block = load_tile(
            x, strides, start, pixels, first, LAYER.columns, acc.shape[0], STEP, LAYER
        )
        weights = load_tile(
            matrix, matrix_strides, row, LAYER.rows, first, LAYER.columns, acc.shape[1], STEP,
            LAYER,
        )  # fmt: skip
        if LAYER.normalise:
            squares += tl.sum(block.to(tl.float32) * block.to(tl.float32), 1)
        # With a half-precision input, TF32 keeps its accuracy and the matrix's range.
        acc = mma(block.to(weights.dtype), tl.trans(weights), acc, LAYER.tf32 or LAYER.half)
    if LAYER.normalise:
        acc *= _inverse(tl.sqrt(squares))[:, None]
    return acc


@triton.jit(do_not_specialize=["batch"])
def mix(
    output, matrix, x, second_matrix, second_x, through,
    output_strides, matrix_strides, x_strides, second_matrix_strides, second_x_strides,
    through_strides, batch, pixels,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the output: some pixels, and some rows of the matrix."""
    row_blocks: tl.constexpr = (LAYER.rows + ROWS - 1) // ROWS
    strip, strips = tl.program_id(0) // row_blocks, tl.cdiv(pixels, PIXELS)
    row, start = tl.program_id(0) % row_blocks * ROWS, strip % strips * PIXELS
    entry = (strip // strips).to(tl.int64)
    zeros = tl.zeros((PIXELS, ROWS), tl.float32)
    acc = _add_term(
        zeros, matrix, matrix_strides, x, x_strides, entry, start, pixels, row, COLUMNS, LAYER
    )
    if second_matrix is not None:
        acc = _add_term(
            acc, second_matrix, second_matrix_strides, second_x, second_x_strides,
            entry, start, pixels, row, COLUMNS, LAYER,
        )  # fmt: skip
    if through is not None:
        through += entry * through_strides[0]
        resident = load_tile(
            through, through_strides, start, pixels, row, LAYER.rows, PIXELS, ROWS, LAYER
        )
        norms = _norms(resident, through, through_strides, start, pixels, LAYER.rows, LAYER)
        dots = acc * resident.to(tl.float32)
        if row_blocks > 1:
            dots = zeros
            for each in range(0, LAYER.rows, ROWS):
                block = load_tile(
                    through, through_strides, start, pixels, each, LAYER.rows, PIXELS, ROWS, LAYER
                )
                dots += block.to(tl.float32) * _add_term(
                    zeros, matrix, matrix_strides, x, x_strides,
                    entry, start, pixels, each, COLUMNS, LAYER,
                )  # fmt: skip
        inverse = _inverse(norms)
        radial = tl.where(norms >= _NORM_EPS, tl.sum(dots, 1)[:, None] * inverse, 0.0)
        acc = (acc - resident.to(tl.float32) * inverse * radial) * inverse
    store_tile(
        output + entry * output_strides[0], output_strides, start, pixels, row, acc, LAYER.rows,
        LAYER,
    )  # fmt: skip
