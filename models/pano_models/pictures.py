"""Reading pictures as people have them, and writing labels and overlays."""

import warnings
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps, PngImagePlugin

from pano_models.files import replacing
from pano_models.labels import VOID, Classes

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".gif",
    ".ppm",
    ".pgm",
)
MAX_PIXELS = 2**27  # 16384×8192

_FORMATS = (
    "PNG",
    "JPEG",
    "BMP",
    "TIFF",
    "WEBP",
    "AVIF",
    "GIF",
    "PPM",
)  # none that starts a program
_WRITER = "pano-kernels"


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return Image.open(path, formats=_FORMATS)


def read_rgb(path: Path) -> Image.Image:
    """8-bit RGB, turned as its EXIF data say. Raises OSError or ValueError."""
    try:
        with _open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(
                    f"it is {file.width}x{file.height}; the limit is {MAX_PIXELS:,} pixels"
                )
            picture, is_netpbm = ImageOps.exif_transpose(file), file.format == "PPM"
    except (Image.DecompressionBombError, SyntaxError) as error:
        raise ValueError(str(error)) from error
    if picture.mode.startswith("I;16") or (picture.mode == "I" and is_netpbm):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no agreed white; save it with 8 or 16 bits")
    picture.info.pop("transparency", None)
    return picture.convert("RGB")


def overlay(picture: Image.Image, labels: npt.NDArray[np.uint8], classes: Classes) -> Image.Image:
    """Half the picture, and half each label's colour. Void is black."""
    colours = Image.fromarray(labels)
    black = [0] * 3 * (VOID + 1 - len(classes.palette))
    colours.putpalette([*(value for colour in classes.palette for value in colour), *black])
    return Image.blend(picture, colours.convert("RGB"), 0.5)


def write_png(picture: Image.Image, path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _WRITER)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        picture.save(temporary, "PNG", pnginfo=text, compress_level=1, icc_profile=None)


def was_written_by_us(path: Path) -> bool:
    try:
        with _open(path) as file:
            return file.info.get("Software") == _WRITER
    except (OSError, Image.DecompressionBombError):
        return False
