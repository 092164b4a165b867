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
        images.descriptor(image),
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
    accumulates: bool  # whether the kernel adds to the image's gradient, rather than writing it

    def forward(self, output: Tensor, image: Tensor, coords: Tensor, *options: Any) -> None:
        image = images.with_dense_rows(image, tensors.memory_format(image))
        coords = coords.float().contiguous()
        self.run(
            "remap_forward", [output], _remap(image, coords, *options), images.flat_view(output)
        )

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        image: Tensor,
        coords: Tensor,
        nearest: bool,
        *options: Any,
    ) -> None:
        layout = tensors.memory_format(image)
        grad_output = grad_output.float().contiguous(memory_format=layout)
        coords = coords.float().contiguous()
        grad_image = grad_coords = None
        if gradients[0] is not None:
            grad_image = images.accumulator_for(gradients[0], layout, self.accumulates)
        if gradients[1] is not None and nearest:
            gradients[1].zero_()
        elif gradients[1] is not None:
            grad_coords = images.accumulator_for(gradients[1], torch.contiguous_format, False)
            image = images.with_dense_rows(image.float(), layout)
        self.run(
            "remap_backward",
            [grad_image, grad_coords, grad_output],
            _remap(image, coords, nearest, *options),
            images.flat_view(grad_output),
            (native.view(grad_image), native.address(grad_coords)),
        )
        images.store_accumulators(gradients, (grad_image, grad_coords))


cpu_remap, cuda_remap = _Remap(native.run_on_cpu, False), _Remap(native.run_on_gpu, True)
