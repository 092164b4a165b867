"""Runs stitching on the C++ or CUDA kernels, which take the same arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import images, native, tensors
from pano_kernels.ops.stitch.table import Table


class _Stitch(NamedTuple):
    run: native.Run
    adds: bool  # whether the kernel adds to the frames' gradients, rather than writing them

    def call(
        self,
        kernel: str,
        results: Sequence[Tensor | None],
        output: Tensor,
        frames: Sequence[Tensor | None],
        options: Sequence[Any],
        *extra: int,
    ) -> None:
        """`options` are the gains, the affine map and the table's fields."""
        factors = [None if each is None else each.float().contiguous() for each in options[:2]]
        table = Table(*options[2:])
        arrays = [each.contiguous() for each in table[:3]]
        pixels = table.size[0] * table.size[1]
        stitch = (
            tuple(map(images.described, frames)),
            (*map(native.address, arrays), table.samples.shape[1], pixels, table.wrap),
            *output.shape[:2],
            *map(native.address, factors),
        )
        self.run(kernel, results, stitch, *extra, images.by_pixel(output))

    def forward(self, output: Tensor, frames: Sequence[Tensor], *options: Any) -> None:
        layout = tensors.memory_format(frames[0])
        frames = [images.arranged(frame, layout) for frame in frames]
        self.call("stitch_forward", [output], output, frames, options)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        upstream: Tensor,
        frames: Sequence[Tensor],
        *options: Any,
    ) -> None:
        layout = tensors.memory_format(frames[0])
        upstream = upstream.float().contiguous(memory_format=layout)
        sums = [
            None if each is None else images.sums_for(each, layout, self.adds) for each in gradients
        ]
        self.call("stitch_backward", sums, upstream, sums, options)
        images.store_sums(gradients, sums)


class _Labels(NamedTuple):
    stitch: _Stitch

    def forward(self, labels: Tensor, maps: Sequence[Tensor], unseen: int, *table: Any) -> None:
        maps = [images.arranged(each, torch.contiguous_format) for each in maps]
        self.stitch.call(
            "stitch_labels", [labels], labels[:, None], maps, (None, None, *table), unseen
        )


cpu_stitch, cuda_stitch = _Stitch(native.run_on_cpu, False), _Stitch(native.run_on_gpu, True)
cpu_labels, cuda_labels = _Labels(cpu_stitch), _Labels(cuda_stitch)
