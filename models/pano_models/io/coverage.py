"""Which pixels of a stitched image some camera saw."""

import base64
import contextlib
import zlib

import numpy as np
import numpy.typing as npt
from PIL import Image

from pano_models.io import images
from pano_models.io.provenance import Stamp

Seen = npt.NDArray[np.bool_]  # [H, W]

_MOST_CHARACTERS = 65_000  # what a JPEG's comment holds
_NEARLY_BLACK = 16  # as a mean; JPEG bleeds a little into the unseen part


def encode(seen: Seen) -> str:
    """For a `Stamp`."""
    text = base64.b64encode(zlib.compress(np.packbits(seen).tobytes())).decode()
    return text if len(text) <= _MOST_CHARACTERS else "-"


def stamped(image: Image.Image) -> Seen | None:
    """What `pano stitch` recorded, unless the image has since been resized or turned."""
    stamp, count = Stamp.parse(images.comment_of(image)), image.height * image.width
    with contextlib.suppress(ValueError, zlib.error):
        packed = base64.b64decode(stamp.coverage if stamp else "")
        bits = zlib.decompressobj().decompress(packed, count // 8 + 2)
        if len(bits) == -(-count // 8):
            flat = np.unpackbits(np.frombuffer(bits, np.uint8), count=count)
            seen = flat.view(bool).reshape(image.height, image.width)
            if seen.all() or np.asarray(image)[~seen].mean() < _NEARLY_BLACK:
                return seen
    return None


def of(image: Image.Image) -> Seen:
    """As stamped. In any other RGB image, pure black that runs to an edge is taken as unseen."""
    if (seen := stamped(image)) is not None:
        return seen
    red, green, blue = map(np.asarray, image.split())
    black = (red | green | blue) == 0
    unseen = np.zeros_like(black)
    for turns in range(4):
        if (turned := np.rot90(black, turns))[0].any():
            np.rot90(unseen, turns)[:] |= np.logical_and.accumulate(turned)
    return ~unseen
