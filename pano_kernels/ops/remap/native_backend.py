"""Runs remap on the C++ or CUDA kernels, which take the same arguments."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import images, native, tensors


@functools.lru_cache(64)
def _bits(fill: float, dtype: torch.dtype) -> int:
    value = torch.tensor(
        [fill], dtype=torch.float64 if dtype.is_floating_point else torch.int64, device="cpu"
    )
    return int.from_bytes(value.to(dtype).view(torch.uint8).tolist(), "little", signed=True)


def _remap(
    image: Tensor, coords: Tensor, nearest: bool, fill: float, wrap: bool
) -> tuple[Any, ...]:
    """Remap of csrc/common/resample.h."""
    pixels = coords.shape[1] * coords.shape[2]
    return (
        images.described(image),
        coords.data_ptr(),
        2 * pixels * (len(coords) > 1),
        len(image),
        pixels,
        image.shape[1],
        wrap,
        nearest,
        float(fill),
        _bits(fill, image.dtype) if nearest else 0,
    )


class _Remap(NamedTuple):
    run: native.Run
    adds: bool  # whether the kernel adds to the image's gradient, rather than writing it

    def forward(self, output: Tensor, image: Tensor, coords: Tensor, *options: Any) -> None:
        image = images.arranged(image, tensors.memory_format(image))
        coords = coords.float().contiguous()
        self.run(
            "remap_forward", [output], _remap(image, coords, *options), images.by_pixel(output)
        )

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        upstream: Tensor,
        image: Tensor,
        coords: Tensor,
        nearest: bool,
        *options: Any,
    ) -> None:
        layout = tensors.memory_format(image)
        upstream = upstream.float().contiguous(memory_format=layout)
        coords = coords.float().contiguous()
        to_image = to_coords = None
        if gradients[0] is not None:
            to_image = images.sums_for(gradients[0], layout, self.adds)
        if gradients[1] is not None and nearest:
            gradients[1].zero_()
        elif gradients[1] is not None:
            to_coords = images.sums_for(gradients[1], torch.contiguous_format, False)
            image = images.arranged(image.float(), layout)
        self.run(
            "remap_backward",
            [to_image, to_coords, upstream],
            _remap(image, coords, nearest, *options),
            images.by_pixel(upstream),
            (native.view(to_image), native.address(to_coords)),
        )
        images.store_sums(gradients, (to_image, to_coords))


cpu_remap, cuda_remap = _Remap(native.run_on_cpu, False), _Remap(native.run_on_gpu, True)
