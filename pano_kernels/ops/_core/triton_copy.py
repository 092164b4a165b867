"""A transposing copy between memory formats, several times as fast as torch's."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core.triton_launch import Config, Kernel


class Channels(NamedTuple):
    """Channels in `runs` runs, which have `source_run` values and become `target_run`."""

    runs: int
    source_run: int
    target_run: int
    source_planar: bool
    target_planar: bool
    few_pixels: bool


@triton.jit
def _offset(entry, channel, pixel, pixels, CHANNELS: tl.constexpr, PLANAR: tl.constexpr):
    if PLANAR:
        offset = (entry * CHANNELS + channel) * pixels + pixel
    else:
        offset = (entry * pixels + pixel) * CHANNELS + channel
    return offset


@triton.jit(do_not_specialize=["batch"])
def _copy(
    source, target, batch, pixels, LAYER: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    source_channels: tl.constexpr = LAYER.runs * LAYER.source_run
    target_channels: tl.constexpr = LAYER.runs * LAYER.target_run
    channel_blocks: tl.constexpr = (target_channels + CHANNELS - 1) // CHANNELS
    program, pixel_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(pixels, PIXELS)
    channel = (program % channel_blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    pixel = (program // channel_blocks % pixel_blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    entry = program // channel_blocks // pixel_blocks

    store_mask = (pixel < pixels) & (channel < target_channels)
    load_mask, source_channel = store_mask, channel
    if LAYER.source_run != LAYER.target_run:
        load_mask = store_mask & (channel % LAYER.target_run < LAYER.source_run)
        source_channel = channel // LAYER.target_run * LAYER.source_run + channel % LAYER.target_run
    source += _offset(entry, source_channel, pixel, pixels, source_channels, LAYER.source_planar)
    target += _offset(entry, channel, pixel, pixels, target_channels, LAYER.target_planar)
    tl.store(target, tl.load(source, load_mask, other=0.0), store_mask)


def _candidates(layer: Channels) -> list[Config]:
    pixels = 16 if layer.few_pixels else 512
    channels = min(64, triton.next_power_of_2(layer.runs * layer.target_run))
    return [Config((min(pixels, 4096 // channels), channels))]


def _programs(layer: Channels, scalars: tuple[Any, ...], pixels: int, channels: int) -> int:
    batch, count = scalars
    return batch * -(-count // pixels) * -(-layer.runs * layer.target_run // channels)


kernel = Kernel(_copy, _candidates, _programs)


def copy_channels(target: Tensor, source: Tensor, runs: int) -> None:
    """Copy between dense tensors of any type and format, cutting or zero-padding channel runs."""
    batch, channels, height, width = source.shape
    pixels = height * width
    layer = Channels(
        runs,
        channels // runs,
        target.shape[1] // runs,
        source.is_contiguous(),
        target.is_contiguous(),
        pixels <= 64,
    )
    kernel((source, target), (batch, pixels), layer)
