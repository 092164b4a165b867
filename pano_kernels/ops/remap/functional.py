"""The public remap op."""

import numbers

import torch
from torch import Tensor

from pano_kernels.ops._core import images, native, tensors
from pano_kernels.ops._core.registration import Op, native_kernels
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.remap import reference


def _check_fill(op: str, fill: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= fill <= high and fill == int(fill)):
        raise ValueError(f"{op}: fill must be a whole number from {low} to {high}, got {fill}")


def _check(op: str, image: Tensor, coords: Tensor, nearest: bool, fill: float, wrap: bool) -> None:
    images.check_image(op, "image", image, (*tensors.FLOAT_DTYPES, *native.INTEGER_DTYPES))
    if not nearest and image.dtype not in images.BLENDED_DTYPES:
        raise TypeError(
            f"{op}: image is {image.dtype}, which cannot be blended; "
            'use mode="nearest" for labels, or convert it to float'
        )
    tensors.check_tensor(op, "coords", coords, "B or 1, h, w, 2", image)
    tensors.check_filled(op, "coords", coords)
    if coords.shape[3] != 2 or (coords.shape[0] != 1 and coords.shape[0] != image.shape[0]):
        raise ValueError(
            f"{op}: coords must be [{image.shape[0]} or 1, h, w, 2], got shape {list(coords.shape)}"
        )
    _check_fill(op, fill, image.dtype)


_remap = Op(
    "remap",
    operands="Tensor image, Tensor coords",
    options="bool nearest, Scalar fill, bool wrap",
    check=_check,
    allocate=lambda image, coords, *_: (
        tensors.empty_like(image, (*image.shape[:2], *coords.shape[1:3])),
    ),
    reference=reference.remap,
    kernels=native_kernels(__package__, "remap"),
    unordered=True,
)


@fx_leaf
def remap(
    image: Tensor, coords: Tensor, *, mode: str = "bilinear", fill: float = 0, wrap: bool = False
) -> Tensor:
    """Sample `image` [B, C, H, W] at `coords`, giving [B, C, h, w] of the same type.

    Args:
        image: Floating-point or uint8; with `mode="nearest"`, other integers and bool too.
        coords: [B or 1, h, w, 2], as x and y in pixels. Integers are pixel centres.
        mode: "bilinear", or "nearest", where halves round up and `coords` get no gradient.
        fill: The value of every pixel outside the image.
        wrap: Whether the left and right edges join.
    """
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f'remap: mode must be "bilinear" or "nearest", got {mode!r}')
    if not isinstance(fill, int | float):
        if not isinstance(fill, numbers.Real):
            raise TypeError(f"remap: fill must be one number, got {type(fill).__name__}")
        fill = int(fill) if isinstance(fill, numbers.Integral) else float(fill)
    if mode == "nearest" and isinstance(coords, Tensor):
        coords = coords.detach()
    return _remap(image, coords, mode == "nearest", fill, bool(wrap))
