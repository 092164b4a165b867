"""The two products of summaries.py in Triton, with the scaling to unit length fused in."""

import triton
import triton.language as tl

from pano_kernels.ops._core.triton_launch import product, widen
from pano_kernels.ops.attention import reference
from pano_kernels.ops.attention.triton_tiles import read, share_of, write

_SHORTEST_NORM = tl.constexpr(reference.SHORTEST_NORM)


@triton.jit
def _norms(
    held, map, strides, start, pixels, CHANNELS: tl.constexpr, LAYER: tl.constexpr
):  # fmt: skip
    """Each pixel's length, as a column. `held` is one tile of the map's channels."""
    squares = held.to(tl.float32) * held.to(tl.float32)
    if held.shape[1] < CHANNELS:
        squares = tl.zeros_like(squares)
        for first in range(0, CHANNELS, held.shape[1]):
            block = read(
                map, strides, start, pixels, first, CHANNELS, held.shape[0], held.shape[1], LAYER
            )
            squares += block.to(tl.float32) * block.to(tl.float32)
    return tl.sqrt(tl.sum(squares, 1))[:, None]


@triton.jit
def _inverse(norms):
    return 1 / tl.maximum(norms, _SHORTEST_NORM, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["batch", "parts"])
def gram(
    left, right, sums, left_strides, right_strides, batch, parts, pixels,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns a block of the matrix, for a part of the pixels."""
    down: tl.constexpr = (LAYER.rows + ROWS - 1) // ROWS
    across: tl.constexpr = (LAYER.columns + COLUMNS - 1) // COLUMNS
    mirrors: tl.constexpr = LAYER.symmetric and ROWS == COLUMNS
    program = tl.program_id(0)
    row, column = program // across % down * ROWS, program % across * COLUMNS
    if mirrors and column < row:
        return
    matrix = program // (down * across)
    left += (matrix % batch).to(tl.int64) * left_strides[0]
    right += (matrix % batch).to(tl.int64) * right_strides[0]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first, last = share_of(pixels, matrix // batch, parts, PIXELS)
    for start in range(first, last, PIXELS):
        lefts = read(left, left_strides, start, pixels, row, LAYER.rows, PIXELS, ROWS, LAYER)
        rights = read(
            right, right_strides, start, pixels, column, LAYER.columns, PIXELS, COLUMNS, LAYER
        )
        if LAYER.unit:
            norms = _norms(lefts, left, left_strides, start, pixels, LAYER.rows, LAYER)
            lefts = (lefts.to(tl.float32) * _inverse(norms)).to(rights.dtype)
        total = product(tl.trans(lefts), rights, total, LAYER.tf32)

    sums += matrix.to(tl.int64) * (LAYER.rows * LAYER.columns)
    i = widen(row + tl.arange(0, ROWS), LAYER)[:, None]
    j = widen(column + tl.arange(0, COLUMNS), LAYER)[None, :]
    live = (i < LAYER.rows) & (j < LAYER.columns)
    tl.store(sums + i * LAYER.columns + j, total, live)
    if mirrors and column > row:
        tl.store(sums + j * LAYER.columns + i, total, live)


@triton.jit
def _add_term(
    total, matrix, matrix_strides, map, strides, entry, start, pixels, row,
    STEP: tl.constexpr, LAYER: tl.constexpr,
):  # fmt: skip
    """`matrix_strides` read the matrix as a map whose pixels are its rows."""
    matrix, map = matrix + entry * matrix_strides[0], map + entry * strides[0]
    squares = tl.zeros((total.shape[0],), tl.float32)
    for first in range(0, LAYER.columns, STEP):
        block = read(map, strides, start, pixels, first, LAYER.columns, total.shape[0], STEP, LAYER)
        factors = read(
            matrix,
            matrix_strides,
            row,
            LAYER.rows,
            first,
            LAYER.columns,
            total.shape[1],
            STEP,
            LAYER,
        )
        if LAYER.unit:
            squares += tl.sum(block.to(tl.float32) * block.to(tl.float32), 1)
        # Beside a half-precision map, TF32 keeps the map's accuracy and the matrix's range.
        total = product(block.to(factors.dtype), tl.trans(factors), total, LAYER.tf32 or LAYER.half)
    if LAYER.unit:
        total *= _inverse(tl.sqrt(squares))[:, None]
    return total


@triton.jit(do_not_specialize=["batch"])
def mix(
    output, matrix, map, second_matrix, second_map, through,
    output_strides, matrix_strides, map_strides, second_matrix_strides, second_map_strides,
    through_strides, batch, pixels,
    LAYER: tl.constexpr, PIXELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the output: some pixels, and some rows of the matrix."""
    down: tl.constexpr = (LAYER.rows + ROWS - 1) // ROWS
    strip, strips = tl.program_id(0) // down, tl.cdiv(pixels, PIXELS)
    row, start = tl.program_id(0) % down * ROWS, strip % strips * PIXELS
    entry = (strip // strips).to(tl.int64)
    zeros = tl.zeros((PIXELS, ROWS), tl.float32)
    total = _add_term(
        zeros, matrix, matrix_strides, map, map_strides, entry, start, pixels, row, COLUMNS, LAYER
    )
    if second_matrix is not None:
        total = _add_term(
            total, second_matrix, second_matrix_strides, second_map, second_map_strides,
            entry, start, pixels, row, COLUMNS, LAYER,
        )  # fmt: skip
    if through is not None:
        through += entry * through_strides[0]
        held = read(through, through_strides, start, pixels, row, LAYER.rows, PIXELS, ROWS, LAYER)
        norms = _norms(held, through, through_strides, start, pixels, LAYER.rows, LAYER)
        products = total * held.to(tl.float32)
        if down > 1:
            products = zeros
            for each in range(0, LAYER.rows, ROWS):
                block = read(
                    through, through_strides, start, pixels, each, LAYER.rows, PIXELS, ROWS, LAYER
                )
                products += block.to(tl.float32) * _add_term(
                    zeros, matrix, matrix_strides, map, map_strides,
                    entry, start, pixels, each, COLUMNS, LAYER,
                )  # fmt: skip
        inverse = _inverse(norms)
        along = tl.where(norms >= _SHORTEST_NORM, tl.sum(products, 1)[:, None] * inverse, 0.0)
        total = (total - held.to(tl.float32) * inverse * along) * inverse
    write(
        output + entry * output_strides[0],
        output_strides,
        start,
        pixels,
        row,
        total,
        LAYER.rows,
        LAYER,
    )
