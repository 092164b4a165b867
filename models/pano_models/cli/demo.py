"""`pano demo`: each op on maps made from a generated panorama, beside its reference."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor

import pano_kernels as pk
from pano_kernels.geometry import Cylinder

_SIZE = 400, 2048


def _panorama() -> Tensor:
    """Sky, a skyline and a striped road, which join at the seam."""
    height = torch.linspace(1, -1, _SIZE[0])[:, None]
    angle = torch.arange(_SIZE[1]) * (2 * math.pi / _SIZE[1])
    skyline = 0.35 + 0.15 * (5 * angle).sin().sign() + 0.1 * (13 * angle).cos().sign()
    stripes = ((12 * angle).sin() > 0.97) * 0.6
    sky = torch.tensor([0.4, 0.6, 0.9])[:, None, None] - 0.2 * height
    walls = (
        torch.tensor([0.6, 0.4, 0.3])[:, None, None]
        + 0.1 * (200 * angle).sin() * (60 * height).sin()
    )
    ground = torch.where(height > 0, walls, 0.25 + stripes)
    return torch.where(height > skyline, sky, ground).unsqueeze(0)


def _calls(device: torch.device) -> dict[str, Callable[[], Tensor]]:
    generator, picture = torch.Generator().manual_seed(0), _panorama().to(device)

    def weights(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) / math.prod(shape[1:]) ** 0.5).to(device)

    def features(channels: int, stride: int) -> Tensor:
        return F.conv2d(picture - 0.4, 4 * weights(channels, 3, stride, stride), stride=stride)

    stem = picture, 2 * features(98, 4), weights(64, 3, 7, 7)
    mlp = features(128, 4), 2 * features(256, 4), weights(128, 128)
    query, key, value, logits = (
        features(64, 16) / 8,
        features(64, 16),
        features(512, 16),
        features(19, 4),
    )
    small, target = value / 60, pk.upsample_argmax(features(19, 4), _SIZE)
    swirl = Cylinder(*_SIZE[::-1]).pixel_grid().float().to(device)[None]
    swirl += 20 * (swirl.flip(3) / 50).sin()
    return {
        "deform_conv2d": lambda: pk.deform_conv2d(*stem, stride=4, padding=3, wrap=True),
        "deform_mlp": lambda: pk.deform_mlp(*mlp, wrap=True),
        "position_attention": lambda: pk.position_attention(query, key, value),
        "channel_attention": lambda: pk.channel_attention(small),
        "fast_attention": lambda: pk.fast_attention(query, key, value),
        "remap": lambda: pk.remap(picture, swirl, wrap=True),
        "upsample_argmax": lambda: pk.upsample_argmax(logits, _SIZE),
        "upsample_cross_entropy": lambda: pk.upsample_cross_entropy(logits, target),
    }


def _timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    times = []
    for _ in range(4):
        start, result = time.perf_counter(), call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(1e3 * (time.perf_counter() - start))
    return result.float(), min(times)


def run(device: torch.device) -> None:
    title = f"A {_SIZE[0]}x{_SIZE[1]} panorama on {device}, float32, best of 4"
    table = Table("Op", "Ours, ms", "PyTorch, ms", "Speed-up", "Difference", title=title)
    for name, call in _calls(device).items():
        result, ours = _timed(call, device)
        with pk.use_backend("reference"):
            expected, plain = _timed(call, device)
        difference = (result - expected).norm() / expected.norm()
        table.add_row(
            name, f"{ours:.2f}", f"{plain:.2f}", f"{plain / ours:.1f}x", f"{difference:.0e}"
        )
    Console().print(table)
