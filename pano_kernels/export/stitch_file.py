"""The file that the C API reads: csrc/c_api/stitch_file.h. docs/deploy-px2.md has its format."""

import copy
import io
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pano_kernels.files import atomic_write
from pano_kernels.geometry import Stitcher
from pano_kernels.ops.stitch.lookup_table import RUN, LookupTable, reach_of

MAGIC, VERSION = b"PANOSTCH", 1


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def encode(
    lut: LookupTable, frame_sizes: Sequence[Sequence[int]], affine: Tensor, labels: Sequence[int],
    seen: Tensor, margin: int,
) -> bytes:  # fmt: skip
    """The file's content. `lut` and `seen` are without the margins."""
    height, width = lut.size
    columns = torch.arange(-margin, width + margin) % width
    lut = LookupTable.pack((each[..., columns] for each in lut.unpack()), lut.wrap)
    entries, fields, _ = lut.samples.shape
    header = VERSION, lut.camera_count, height, width, margin, len(labels), entries, fields
    sections = (
        ("<i4", (*header, lut.wrap)),
        ("<i4", frame_sizes),
        ("<f4", affine.numpy()),
        ("<i4", lut.starts.numpy()),
        ("<i4", lut.cameras.numpy()),
        ("<f4", lut.samples.numpy()),
        ("u1", labels),
        ("u1", seen.numpy()),
    )
    content = MAGIC + b"".join(np.asarray(values, dtype).tobytes() for dtype, values in sections)
    return content + _checksum(content)


def decode(content: bytes) -> tuple[LookupTable, list[list[int]], Tensor]:
    """What a stitch needs: the lookup table with its margins, the frames' sizes, and `affine`."""
    if not content.startswith(MAGIC) or _checksum(content[:-4]) != content[-4:]:
        raise ValueError("its .stitch file is damaged")
    stream = io.BytesIO(content[len(MAGIC) :])

    def take(dtype: str, *shape: int) -> Tensor:
        return torch.tensor(np.frombuffer(stream.read(4 * math.prod(shape)), dtype)).view(shape)

    version, count, height, width, margin, _, entries, fields, wrap = take("<i4", 9).tolist()
    if version != VERSION:
        raise ValueError(f"its .stitch file has format version {version}; upgrade pano-kernels")
    sizes, affine = take("<i4", count, 2).tolist(), take("<f4", 2, 3)
    size = [height, width + 2 * margin]
    starts, cameras = take("<i4", -(-math.prod(size) // RUN) + 1), take("<i4", entries)
    samples = take("<f4", entries, fields, RUN)
    # The kernels trust these.
    is_ordered = starts[[0, -1]].tolist() == [0, entries] and (starts.diff() >= 0).all()
    if not (is_ordered and ((cameras >= 0) & (cameras < count)).all() and samples.isfinite().all()):
        raise ValueError("its lookup table points outside the frames")
    lut = LookupTable(starts, cameras, samples, size, reach_of(samples), count, bool(wrap))
    return lut, sizes, affine


def write_stitch_file(
    stitcher: Stitcher, labels: Sequence[int], path: str | os.PathLike[str], *, margin: int = 0
) -> None:
    """Write what the C API needs around a network.

    Args:
        stitcher: With the `mean` and `std` of the network's three channels.
        labels: The label, from 0 to 255, that each of the network's outputs stands for.
        margin: How many columns from the other edge the network sees on each side.
    """
    width = stitcher.target.width
    if stitcher.affine is None or stitcher.affine.shape[1] != 3:
        raise ValueError("the stitcher needs a mean and a std for three channels")
    if stitcher.exposure is not None:
        raise ValueError("the C API cannot match exposure")
    if not 1 <= len(labels) <= 256 or not all(0 <= each <= 255 for each in labels):
        raise ValueError(f"labels must be 1 to 256 numbers from 0 to 255, got {list(labels)}")
    if not 0 <= margin <= width:
        raise ValueError(f"margin must be from 0 to {width}, got {margin}")
    stitcher = copy.deepcopy(stitcher).cpu()
    sizes, affine = [source.size_hw for source in stitcher.sources], stitcher.get_buffer("affine")
    with atomic_write(Path(path)) as temporary:
        temporary.write_bytes(encode(stitcher.lut, sizes, affine, labels, stitcher.valid, margin))
