"""The frames and labels that the C++ runtime's benchmark checks itself on."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.export.onnx import graphs
from pano_kernels.files import atomic_write
from pano_models.networks.segmenter import Segmenter
from pano_models.pipeline.export.source import Source
from pano_models.pipeline.labeller import Labeller

SUFFIX = ".pnm"


def _pattern(size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Noise at several scales: a stitch averages white noise to a grey that gets one label."""
    octaves = [
        F.interpolate(torch.randn(1, 3, cells, cells, generator=generator), size, mode="bilinear")
        for cells in (4, 16, 64, 256)
    ]
    return (128 + 48 * torch.stack(octaves).sum(0)).clamp(0, 255).round()


def _netpbm(magic: str, image: Tensor) -> bytes:
    header = f"{magic}\n# {graphs.PRODUCER}\n{image.shape[1]} {image.shape[0]}\n255\n"
    return header.encode() + image.byte().numpy().tobytes()


def write(model: Segmenter, source: Source, wrap: bool, path: Path) -> None:
    """A PPM image for each camera, and then PyTorch's labels for them as a PGM image."""
    generator = torch.Generator().manual_seed(0)
    frames = [_pattern(size, generator) for size in source.frame_sizes.values()]
    stitcher = source.stitching.stitcher if source.stitching else None
    (labels,) = Labeller(model, wrap)(frames, stitcher).maps
    images = [_netpbm("P6", each[0].permute(1, 2, 0)) for each in frames]
    with atomic_write(path) as temporary:
        temporary.write_bytes(b"".join([*images, _netpbm("P5", labels[0])]))
