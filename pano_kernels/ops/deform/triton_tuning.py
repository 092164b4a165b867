"""What the Triton kernels are compiled for, the tiles tried for each layer, and their grids."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pano_kernels.ops._core.triton_epilogue import Steps
from pano_kernels.ops._core.triton_launch import Config, Kernel, cdiv, mma_size
from pano_kernels.ops.deform import triton_kernels


class Layer(NamedTuple):
    """A convolution without its image size. Counts of outputs and slots are per weight group."""

    taps: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    wrap: bool
    groups: int
    outputs: int
    slots: int
    row_length: int
    segment: int  # padded
    segments: int
    segments_per_group: int
    segments_per_offset: int
    planar: bool  # whether the packed input is
    planar_grad: bool  # whether its gradient is
    adjacent_corners: bool  # whether a row's two corners adjoin there
    pixels_inner: bool  # whether neighbouring threads take neighbouring pixels, rather than slots
    half: bool
    tf32: bool
    int64_indices: bool
    large_smem: bool
    small: bool  # too few pixels to fill the GPU with large tiles
    # The forward pass's own:
    tabled: bool = False
    splits: int = 1
    steps: Steps | None = None


class Tile(NamedTuple):
    pixels: int
    width: int
    depth: int
    outputs: int
    warps: int
    stages: int = 1


def fit(layer: Layer, tiles: Iterable[Tile]) -> list[Config]:
    """Shrink tiles to the layer; an MMA tile's smallest dimension is 16."""
    configs = []
    for tile in tiles:
        depth = min(tile.depth, mma_size(layer.row_length))
        lanes = min(depth, layer.segment & -layer.segment)
        depth = lanes if layer.tabled else depth
        outputs = min(tile.outputs, mma_size(layer.outputs))
        constants = (tile.pixels, tile.width, depth, lanes, outputs)
        configs.append(Config(constants, tile.warps, tile.stages))
    return list(dict.fromkeys(configs))


def _is_narrow(layer: Layer) -> bool:
    """Whether a sample has so few channels that locating it costs more than multiplying it."""
    return layer.segment < 16


# Tiles for large shared memory won a sweep on an H100; the others are what fits an sm_86.
def _forward_tiles(layer: Layer) -> list[Config]:
    if _is_narrow(layer):
        tiles = [Tile(32, 8, 16, 128, 4), Tile(64, 16, 16, 128, 4), Tile(32, 8, 32, 128, 8)]
        tiles += [Tile(64, 16, 32, 128, 4)] if layer.half else []
        tiles += [Tile(32, 8, 32, 128, 4)] if layer.outputs <= 64 else []
    elif not layer.large_smem and not layer.half:
        tiles = [Tile(32, 8, 64, 128, 8), Tile(32, 8, 32, 128, 4)]
    elif layer.tabled and layer.half:
        tiles = [Tile(64, 8, 64, 128, 4), Tile(128, 16, 64, 128, 8), Tile(32, 8, 64, 128, 4)]
    elif layer.small:
        tiles = [Tile(32, 8, 64, 128, 8, 2), Tile(16, 8, 64, 128, 4, 3), Tile(32, 8, 64, 128, 8, 3)]
    elif layer.half:
        tiles = [Tile(64, 8, 64, 128, 4), Tile(32, 8, 64, 128, 4)]
    else:
        tiles = [Tile(32, 8, 64, 128, 4), Tile(128, 16, 32, 128, 8, 2)]
    return fit(layer, tiles)


def _data_tiles(layer: Layer) -> list[Config]:
    if not _is_narrow(layer) and not layer.large_smem:
        tiles = [Tile(32, 8, 64, 32, 8), Tile(16, 8, 64, 32, 4), Tile(32, 8, 32, 32, 8)]
    elif not _is_narrow(layer):
        tiles = [Tile(32, 8, 64, 128 if layer.half else 32, 4), Tile(64, 8, 32, 64, 4, 2)]
    elif layer.half:
        tiles = [Tile(64, 16, 16, 128, 8), Tile(64, 16, 32, 64, 8), Tile(32, 8, 32, 32, 4)]
    else:
        tiles = [Tile(64, 16, 16, 32, 4), Tile(32, 8, 32, 32, 4)]
        tiles += [Tile(64, 16, 32, 64, 4)] if layer.segment > 1 else []
    return fit(layer, tiles)


def _weight_tiles(layer: Layer) -> list[Config]:
    if not _is_narrow(layer):
        tiles = [Tile(32, 8, 64, 128, 8), Tile(32, 8, 64, 128, 4)]
        tiles += [Tile(64, 8, 32, 128, 4)] if layer.half else []
    elif layer.half:
        tiles = [Tile(64, 16, 32, 128, 8), Tile(64, 16, 32, 128, 4), Tile(32, 8, 16, 128, 4)]
    else:
        tiles = [Tile(32, 8, 32, 128, 8), Tile(32, 8, 32, 64, 4)]
    return fit(layer, tiles)


def _pixel_tiles(scalars: tuple[Any, ...], pixels: int, width: int) -> int:
    batch, _, _, out_height, out_width = scalars[-5:]
    return int(batch * cdiv(out_height, pixels // width) * cdiv(out_width, width))


def _forward_programs(layer: Layer, scalars: tuple[Any, ...], *constants: int) -> int:
    pixels, width, _, _, outputs = constants
    blocks = layer.groups * cdiv(layer.outputs, outputs) * layer.splits
    return _pixel_tiles(scalars, pixels, width) * blocks


def _data_programs(layer: Layer, scalars: tuple[Any, ...], *constants: int) -> int:
    pixels, width, depth, lanes, _ = constants
    if layer.segments_per_offset == 1:
        owners, slots = layer.groups, layer.slots
    else:
        owners, slots = layer.segments // layer.segments_per_offset, layer.taps
    return _pixel_tiles(scalars, pixels, width) * owners * cdiv(slots, depth // lanes)


def _weight_programs(layer: Layer, scalars: tuple[Any, ...], *constants: int) -> int:
    pixels, width, depth, lanes, outputs = constants
    programs, copies = scalars[3:5]
    blocks = layer.groups * cdiv(layer.outputs, outputs)
    blocks *= cdiv(layer.slots, depth // lanes) * (layer.segment // lanes)
    splits = copies if programs == 0 else max(1, programs // blocks)
    return int(blocks * min(splits, _pixel_tiles(scalars, pixels, width)))


forward = Kernel(triton_kernels.forward, _forward_tiles, _forward_programs)
backward_data = Kernel(triton_kernels.backward_data, _data_tiles, _data_programs, ["grad_input"])
backward_weight = Kernel(
    triton_kernels.backward_weight, _weight_tiles, _weight_programs, ["grad_weight"]
)
