"""Reading images as people have them, and writing labels and overlays."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from torch import Tensor

from pano_kernels.files import atomic_write
from pano_models.labels import VOID, Classes
from pano_models.sizes import check_size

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
JPEG_SUFFIXES = (".jpg", ".jpeg")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SENSOR_BITS = (8, 10, 12, 14, 16)
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16([BLN])")  # Pillow's raw modes that keep only the high byte


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever is wrong with that file becomes a ValueError that names it."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """A fault in the file, found now or when it is decoded in the block, is an OSError or a
    ValueError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            file = Image.open(path, formats=_FORMATS)
        with file:
            check_size("it", (file.height, file.width))
            yield file
    except (OSError, ValueError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from error
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise ValueError(f"it is damaged ({error})") from error


def _upright(file: ImageFile.ImageFile) -> Image.Image:
    file.load()
    try:
        turn = _TO_UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer too shows the image as stored if its EXIF data are damaged.
        turn = None
    return file if turn is None else file.transpose(turn)


def read_upright(path: Path) -> Image.Image:
    """In its own mode, turned as its EXIF data say. Raises OSError or ValueError."""
    with opened(path) as file:
        return _upright(file)


def _low_bytes(path: Path) -> Image.Image | None:
    """Of an image with 16 bits a colour: what Pillow reads if told the other byte order."""
    with opened(path) as file:
        for index, tile in enumerate(file.tile):
            mode, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
            if not (deep := _DEEP_COLOUR.fullmatch(str(mode))):
                return None
            swapped = deep[0][:-1] + ("L" if deep[1] == "B" else "B")
            file.tile[index] = tile._replace(args=(swapped, *others) if others else swapped)
        return _upright(file) if file.tile else None


def _to_8_bits(values: npt.NDArray[np.integer]) -> Image.Image:
    """Cameras store 10 to 14 bits in the low end of 16, and say so nowhere."""
    largest = int(values.max())
    # Eight bits that were widened to 16 leave the low byte clear, or repeat the high one.
    widened = not (values & 255).any() or not (values % 257).any()
    bits = 16 if widened else next(each for each in _SENSOR_BITS if largest < 2**each)
    return Image.fromarray((values >> (bits - 8)).astype(np.uint8))


def read_rgb(path: Path) -> Image.Image:
    """The same as 8-bit RGB."""
    image = read_upright(path)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = _to_8_bits(np.asarray(image, np.uint16))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no agreed white; save it with 8 or 16 bits")
    elif image.mode in ("RGB", "RGBA") and (low := _low_bytes(path)):
        high_bytes, low_bytes = (np.asarray(each, np.uint16)[..., :3] for each in (image, low))
        image = _to_8_bits(high_bytes << 8 | low_bytes)
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def coloured(labels: npt.NDArray[np.uint8], classes: Classes) -> Image.Image:
    """Void is black."""
    colours = Image.fromarray(labels)
    black = [0] * 3 * (VOID + 1 - len(classes.palette))
    colours.putpalette([*(value for colour in classes.palette for value in colour), *black])
    return colours.convert("RGB")


def overlay(image: Image.Image, labels: npt.NDArray[np.uint8], classes: Classes) -> Image.Image:
    return Image.blend(image, coloured(labels, classes), 0.5)


def as_batch(image: Image.Image | npt.NDArray[np.uint8]) -> Tensor:
    """[1, 3, H, W], channels last."""
    pixels = image if isinstance(image, np.ndarray) else np.array(image)
    return torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)


def as_image(batch: Tensor) -> Image.Image:
    return Image.fromarray(batch[0].permute(1, 2, 0).cpu().numpy())


def write(image: Image.Image, path: Path, comment: str = "") -> None:
    """A PNG, or a JPEG if that is the suffix."""
    content = io.BytesIO()  # Pillow takes no notice when a full disk cuts a JPEG short.
    if path.suffix.lower() in JPEG_SUFFIXES:
        image.save(content, "JPEG", quality=95, subsampling=0, comment=comment)
    else:
        text = PngImagePlugin.PngInfo()
        if comment:
            text.add_text("comment", comment)
        # Run lengths alone halve the size of labels, and are no slower. For photographs they are.
        strategy = {"compress_type": zlib.Z_RLE} if image.mode == "L" else {}
        image.save(content, "PNG", pnginfo=text, compress_level=1, icc_profile=None, **strategy)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content.getbuffer())


def comment_of(image: Image.Image) -> str:
    comment = image.info.get("comment", "")
    return comment.decode("latin-1") if isinstance(comment, bytes) else str(comment)
