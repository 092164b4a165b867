"""The file that the C API reads: csrc/c_api/stitch_file.h. docs/deploy-px2.md has its format."""

import copy
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pano_kernels.files import atomic_write
from pano_kernels.geometry import Stitcher
from pano_kernels.ops.stitch import LookupTable

MAGIC, VERSION = b"PANOSTCH", 1


def write_stitch_file(
    stitcher: Stitcher, labels: Sequence[int], path: str | os.PathLike[str], *, margin: int = 0
) -> None:
    """Write what the C API needs around a network.

    Args:
        stitcher: With the `mean` and `std` of the network's three channels.
        labels: The label, from 0 to 255, that each of the network's outputs stands for.
        margin: How many columns from the other edge the network sees on each side.
    """
    height, width = stitcher.target.size_hw
    if stitcher.affine is None or stitcher.affine.shape[1] != 3:
        raise ValueError("the stitcher needs a mean and a std for three channels")
    if stitcher.exposure is not None:
        raise ValueError("the C API cannot match exposure")
    if not 1 <= len(labels) <= 256 or not all(0 <= each <= 255 for each in labels):
        raise ValueError(f"labels must be 1 to 256 numbers from 0 to 255, got {list(labels)}")
    if not 0 <= margin <= width:
        raise ValueError(f"margin must be from 0 to {width}, got {margin}")
    stitcher = copy.deepcopy(stitcher).cpu()
    columns = torch.arange(-margin, width + margin) % width
    lut = LookupTable.pack(
        (each[..., columns] for each in stitcher.lut.unpack()), stitcher.lut.wrap
    )

    entries, fields, _ = lut.samples.shape
    header = VERSION, lut.camera_count, height, width, margin, len(labels), entries, fields
    sections = (
        ("<i4", (*header, lut.wrap)),
        ("<i4", [source.size_hw for source in stitcher.sources]),
        ("<f4", stitcher.get_buffer("affine").numpy()),
        ("<i4", lut.starts.numpy()),
        ("<i4", lut.cameras.numpy()),
        ("<f4", lut.samples.numpy()),
        ("u1", labels),
        ("u1", stitcher.valid.numpy()),
    )
    content = MAGIC + b"".join(np.asarray(values, dtype).tobytes() for dtype, values in sections)
    with atomic_write(Path(path)) as temporary:
        temporary.write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
