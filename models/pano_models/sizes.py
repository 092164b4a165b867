"""Sizes as users type them, and their limit."""

import re

from pano_kernels.geometry.projection import MAX_PIXELS
from pano_models.errors import OptionError


def check_size(name: str, size: tuple[int, int], limit: int = MAX_PIXELS) -> tuple[int, int]:
    if size[0] * size[1] > limit:
        raise OptionError(f"{name} is {size[0]}x{size[1]}; the limit is {limit:,} pixels")
    return size


def parse_size(name: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})[xX×]([1-9]\d{0,8})", text)):
        raise OptionError(f"{name} must be HEIGHTxWIDTH, such as 400x2048; got {text!r}")
    return check_size(name, (int(match[1]), int(match[2])))
