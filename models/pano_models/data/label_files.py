"""The ids in a label image, and what shows that it holds something else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from pano_models.data.class_maps import MOST_IDS
from pano_models.io import images
from pano_models.labels import VOID, Colour

Ids = npt.NDArray[Any]
Decoder = Callable[[Image.Image], Ids]

_FINEST_GREY_STEP = 4
_BRIGHT = 64


def indices(image: Image.Image) -> Ids:
    """Grey values, or a palette's indices."""
    ids = np.asarray(image)
    if ids.ndim == 3:
        if ids.shape[2] > 2 and (ids[..., :1] != ids[..., 1:3]).any():
            raise ValueError("it holds colours; a label image must hold ids, in grey or a palette")
        ids = ids[..., 0]
    if ids.dtype.kind == "f" or ids.min() < 0 or ids.max() >= MOST_IDS:
        raise ValueError(f"its ids must be whole numbers below {MOST_IDS}")
    return ids.astype(np.uint8) if ids.dtype == bool else ids


def _packed(rgb: object) -> Ids:
    red, green, blue = np.moveaxis(np.asarray(rgb, np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def numbers_in_colours(image: Image.Image) -> Ids:
    """Stanford's. Its colour for no data lies past the ids, and becomes 0."""
    numbers = _packed(image.convert("RGB"))
    return np.where(numbers < MOST_IDS, numbers, 0)


@dataclass(frozen=True)
class ColourTable:
    """A pixel's id is the place of its colour."""

    colours: Sequence[Colour]

    def __call__(self, image: Image.Image) -> Ids:
        pixels, known = _packed(image.convert("RGB")), _packed(self.colours)
        order = known.argsort()
        ids = order[np.searchsorted(known, pixels, sorter=order) % len(known)]
        if len(stray := pixels[known[ids] != pixels]):
            raise ValueError(f"it has the colour #{stray[0]:06x}, which no class has")
        return ids


def read(path: Path, decode: Decoder) -> Ids:
    with images.naming(path):
        return decode(images.read_upright(path))


def _has_soft_edges(ids: Ids) -> bool:
    """A class covers areas, where a value between black and white hardly equals its neighbours."""
    here = ids[:-1, :-1]
    between = (here != 0) & (here != VOID)
    flat = between & (here == ids[1:, :-1]) & (here == ids[:-1, 1:])
    return bool(2 * flat.sum() < between.sum())


def refuse_grey_levels(id_counts: Ids, examples: Mapping[int, Path]) -> None:
    """Of ids without names, in which white would be taken for void.

    `examples` has a label image for each id.
    """
    present = id_counts[:VOID].nonzero()[0]
    largest, has_white = int(present.max(initial=0)), bool(id_counts[VOID])
    if has_white and largest == 0:
        raise ValueError(
            "the labels hold only 0 and 255, which is void; a class map such as "
            "{0: background, 255: object} can make 255 a class"
        )
    if not has_white or largest < _BRIGHT:
        return
    if _has_soft_edges(read(examples[largest], indices)):
        raise ValueError(
            "the labels have soft edges, as after smooth resizing or JPEG, so their values are no "
            "ids; threshold them, or resize the originals to the nearest pixel"
        )
    if np.diff(present, prepend=-VOID).min() >= _FINEST_GREY_STEP:
        named = ", ".join(f"{each}: name{index}" for index, each in enumerate([*present, VOID]))
        raise ValueError(
            "the labels look like grey levels, in which 255 may be a class or void; say which in "
            f"a class map, such as {{{named}}}"
        )
