"""Sizes as users type them."""

import re


def parse_size(name: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})[xX×]([1-9]\d{0,8})", text)):
        raise ValueError(f"{name} must be HEIGHTxWIDTH, such as 400x2048; got {text!r}")
    return int(match[1]), int(match[2])
