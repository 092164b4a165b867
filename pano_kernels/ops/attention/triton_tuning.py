"""What the attention kernels are compiled for, the tiles tried for each layer, and their grids."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pano_kernels.ops._core.triton_launch import Config, Kernel, cdiv, mma_size
from pano_kernels.ops.attention import triton_gram, triton_position


class AttentionLayer(NamedTuple):
    """Position attention without its image sizes. `depth` and `channels` are a head's."""

    heads: int
    depth: int
    channels: int
    outer_queries: bool
    planar: bool
    half: bool
    tf32: bool
    int64_indices: bool
    large_smem: bool
    small: bool  # too few pixels to fill the GPU with large tiles
    # Whole blocks have a loop without masks, whose positive scale joins the exponential's FMA.
    peeled: bool = False


class GemmLayer(NamedTuple):
    """The matrix that `gram` computes or `mix` applies."""

    rows: int
    columns: int
    normalise: bool
    symmetric: bool
    planar: bool
    half: bool
    tf32: bool
    int64_indices: bool
    large_smem: bool


class AttentionTile(NamedTuple):
    outer: int
    step: int
    width: int
    warps: int
    stages: int


class GemmTile(NamedTuple):
    pixels: int
    rows: int
    columns: int
    warps: int
    stages: int


def fit_attention_tiles(
    layer: AttentionLayer, tiles: Iterable[AttentionTile], deepest: int = 64
) -> list[Config]:
    depth, channels = min(deepest, mma_size(layer.depth)), mma_size(layer.channels)
    configs = (
        Config((s.outer, s.step, depth, min(s.width, channels)), s.warps, s.stages) for s in tiles
    )
    return list(dict.fromkeys(configs))


def fit_gemm_tiles(layer: GemmLayer, tiles: Iterable[GemmTile]) -> list[Config]:
    rows, columns = mma_size(layer.rows), mma_size(layer.columns)
    configs = (
        Config((b.pixels, min(b.rows, rows), min(b.columns, columns)), b.warps, b.stages)
        for b in tiles
    )
    return list(dict.fromkeys(configs))


def _attend_tiles(layer: AttentionLayer) -> list[Config]:
    if layer.half:
        tiles = [
            AttentionTile(64, 64, 128, 4, 2),
            AttentionTile(128, 64, 256, 8, 3 if layer.large_smem else 2),
        ]
        tiles += [AttentionTile(64, 64, 256, 4, 2)] if layer.large_smem else []
    else:
        tiles = [AttentionTile(64, 32, 128, 4, 1)]
        tiles += [AttentionTile(128 if layer.large_smem else 64, 32, 128, 8, 2)]
    return fit_attention_tiles(layer, tiles, 128 if layer.half and layer.channels <= 128 else 64)


def _score_tiles(layer: AttentionLayer) -> list[Config]:
    if layer.depth < 32 or layer.depth % 16 or layer.channels % 16:
        # Tiles too small for Hopper's asynchronous MMA, with which Triton 3.6 gave such a layer
        # a wrong gradient.
        tiles = [AttentionTile(32, 32, 32, 4, 1)]
    elif layer.half:
        tiles = [AttentionTile(64, 64, 64, 4, 3), AttentionTile(128, 64, 64, 8, 3)]
        tiles += [AttentionTile(128, 128, 64, 8, 3)] if layer.large_smem else []
    elif layer.large_smem:
        tiles = [AttentionTile(64, 32, 32, 4, 2), AttentionTile(128, 32, 32, 8, 3)]
    else:
        tiles = [AttentionTile(32, 32, 32, 4, 2), AttentionTile(64, 32, 32, 8, 2)]
    return fit_attention_tiles(layer, tiles)


def _mean_tiles(layer: AttentionLayer) -> list[Config]:
    return [Config((32, min(128, mma_size(layer.channels))))]


def _gram_tiles(layer: GemmLayer) -> list[Config]:
    columns = 128 if layer.half or layer.large_smem else 64
    large = GemmTile(64 if layer.half else 32, 128, columns, 8, 3)
    return fit_gemm_tiles(layer, [GemmTile(32, 64, 64, 4, 2), large])


def _mix_tiles(layer: GemmLayer) -> list[Config]:
    large = GemmTile(128, 128 if layer.half or layer.large_smem else 64, 32, 8, 3)
    return fit_gemm_tiles(layer, [GemmTile(64, 64, 32, 4, 2), large])


def _row_blocks(scalars: tuple[Any, ...], outer: int) -> int:
    batch_heads, splits, outer_len, _ = scalars[-4:]
    return int(batch_heads * splits * cdiv(outer_len, outer))


def _attend_programs(layer: AttentionLayer, scalars: tuple[Any, ...], *constants: int) -> int:
    outer, _, _, width = constants
    return _row_blocks(scalars, outer) * cdiv(layer.channels, width)


def _score_programs(layer: AttentionLayer, scalars: tuple[Any, ...], *constants: int) -> int:
    outer, _, depth, _ = constants
    return _row_blocks(scalars, outer) * cdiv(layer.depth, depth)


def _mean_programs(layer: AttentionLayer, scalars: tuple[Any, ...], outer: int, width: int) -> int:
    return int(scalars[-2] * cdiv(scalars[-1], outer))


def _merge_programs(layer: AttentionLayer, scalars: tuple[Any, ...], outer: int, width: int) -> int:
    return _mean_programs(layer, scalars, outer, width) * cdiv(layer.channels, width)


def _gram_programs(layer: GemmLayer, scalars: tuple[Any, ...], *constants: int) -> int:
    (batch, splits, _), (_, rows, columns) = scalars[-3:], constants
    return int(batch * splits * cdiv(layer.rows, rows) * cdiv(layer.columns, columns))


def _mix_programs(layer: GemmLayer, scalars: tuple[Any, ...], *constants: int) -> int:
    (batch, count), (pixels, rows, _) = scalars[-2:], constants
    return int(batch * cdiv(count, pixels) * cdiv(layer.rows, rows))


attend = Kernel(triton_position.attend, _attend_tiles, _attend_programs)
merge = Kernel(triton_position.merge, _mean_tiles, _merge_programs)
mean_gradients = Kernel(triton_position.mean_gradients, _mean_tiles, _mean_programs)
score_gradients = Kernel(
    triton_position.score_gradients, _score_tiles, _score_programs, ["grad_inner"]
)
gram = Kernel(triton_gram.gram, _gram_tiles, _gram_programs)
mix = Kernel(triton_gram.mix, _mix_tiles, _mix_programs)
