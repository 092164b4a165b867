"""What the attention kernels are compiled for, the tiles tried for each layer, and their grids."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pano_kernels.ops._core.triton_launch import Config, Kernel, blocks_of, covering
from pano_kernels.ops.attention import triton_position, triton_summaries


class Heads(NamedTuple):
    """Position attention without its picture sizes. `depth` and `channels` are a head's."""

    heads: int
    depth: int
    channels: int
    own_queries: bool
    planar: bool
    half: bool
    tf32: bool
    wide: bool
    roomy: bool
    small: bool  # too few pixels to fill the GPU with large tiles


class Matrix(NamedTuple):
    """The matrix that a product of summaries.py makes or applies."""

    rows: int
    columns: int
    unit: bool
    symmetric: bool
    planar: bool
    half: bool
    tf32: bool
    wide: bool
    roomy: bool


class Strip(NamedTuple):
    own: int
    step: int
    width: int
    warps: int
    stages: int


class Block(NamedTuple):
    pixels: int
    rows: int
    columns: int
    warps: int
    stages: int


def fit_strips(layer: Heads, strips: Iterable[Strip]) -> list[Config]:
    depth, channels = min(64, covering(layer.depth)), covering(layer.channels)
    configs = (
        Config((s.own, s.step, depth, min(s.width, channels)), s.warps, s.stages) for s in strips
    )
    return list(dict.fromkeys(configs))


def fit_blocks(layer: Matrix, blocks: Iterable[Block]) -> list[Config]:
    rows, columns = covering(layer.rows), covering(layer.columns)
    configs = (
        Config((b.pixels, min(b.rows, rows), min(b.columns, columns)), b.warps, b.stages)
        for b in blocks
    )
    return list(dict.fromkeys(configs))


def _attend_tiles(layer: Heads) -> list[Config]:
    if layer.half:
        strips = [Strip(64, 64, 128, 4, 2), Strip(128, 64, 256, 8, 3 if layer.roomy else 2)]
        strips += [Strip(64, 64, 256, 4, 2)] if layer.roomy else []
    else:
        strips = [Strip(64, 32, 128, 4, 1)]
        strips += [Strip(128, 32, 128, 8, 2)] if layer.roomy else [Strip(64, 32, 128, 8, 2)]
    return fit_strips(layer, strips)


def _score_tiles(layer: Heads) -> list[Config]:
    if layer.half:
        strips = [Strip(64, 64, 64, 4, 3), Strip(128, 64, 64, 8, 3)]
        strips += [Strip(128, 128, 64, 8, 3)] if layer.roomy else []
    elif layer.roomy:
        strips = [Strip(64, 32, 32, 4, 2), Strip(128, 32, 32, 8, 3)]
    else:
        strips = [Strip(32, 32, 32, 4, 2), Strip(64, 32, 32, 8, 2)]
    return fit_strips(layer, strips)


def _mean_tiles(layer: Heads) -> list[Config]:
    return [Config((32, min(128, covering(layer.channels))))]


def _gram_tiles(layer: Matrix) -> list[Config]:
    columns = 128 if layer.half or layer.roomy else 64
    large = Block(64 if layer.half else 32, 128, columns, 8, 3)
    return fit_blocks(layer, [Block(32, 64, 64, 4, 2), large])


def _mix_tiles(layer: Matrix) -> list[Config]:
    large = Block(128, 128 if layer.half or layer.roomy else 64, 32, 8, 3)
    return fit_blocks(layer, [Block(64, 64, 32, 4, 2), large])


def _strips(scalars: tuple[Any, ...], own: int) -> int:
    maps, parts, owners, _ = scalars[-4:]
    return int(maps * parts * blocks_of(owners, own))


def _attend_programs(layer: Heads, scalars: tuple[Any, ...], *constants: int) -> int:
    own, _, _, width = constants
    return _strips(scalars, own) * blocks_of(layer.channels, width)


def _score_programs(layer: Heads, scalars: tuple[Any, ...], *constants: int) -> int:
    own, _, depth, _ = constants
    return _strips(scalars, own) * blocks_of(layer.depth, depth)


def _mean_programs(layer: Heads, scalars: tuple[Any, ...], own: int, width: int) -> int:
    return int(scalars[-2] * blocks_of(scalars[-1], own))


def _gram_programs(layer: Matrix, scalars: tuple[Any, ...], *constants: int) -> int:
    (batch, parts, _), (_, rows, columns) = scalars[-3:], constants
    return int(batch * parts * blocks_of(layer.rows, rows) * blocks_of(layer.columns, columns))


def _mix_programs(layer: Matrix, scalars: tuple[Any, ...], *constants: int) -> int:
    (batch, count), (pixels, rows, _) = scalars[-2:], constants
    return int(batch * blocks_of(count, pixels) * blocks_of(layer.rows, rows))


attend = Kernel(triton_position.attend, _attend_tiles, _attend_programs)
mean_gradients = Kernel(triton_position.mean_gradients, _mean_tiles, _mean_programs)
score_gradients = Kernel(
    triton_position.score_gradients, _score_tiles, _score_programs, ["grad_other"]
)
gram = Kernel(triton_summaries.gram, _gram_tiles, _gram_programs)
mix = Kernel(triton_summaries.mix, _mix_tiles, _mix_programs)
