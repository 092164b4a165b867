"""Runs stitching on the C++ or CUDA kernels, which take the same arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import images, native, tensors
from pano_kernels.ops.stitch.lookup_table import LookupTable


class _Stitch(NamedTuple):
    run: native.Run
    accumulates: bool  # whether the kernel adds to the frames' gradients, rather than writing them

    def call(
        self,
        kernel: str,
        results: Sequence[Tensor | None],
        output: Tensor,
        frames: Sequence[Tensor | None],
        options: Sequence[Any],
        *extra: int,
    ) -> None:
        """`options` are the gains, the affine transform and the lookup table's fields."""
        scales = [None if each is None else each.float().contiguous() for each in options[:2]]
        lut = LookupTable(*options[2:])
        arrays = [each.contiguous() for each in lut[:3]]
        pixels = lut.size[0] * lut.size[1]
        stitch = (
            tuple(map(images.descriptor, frames)),
            (*map(native.address, arrays), lut.samples.shape[1], pixels, lut.wrap),
            *output.shape[:2],
            *map(native.address, scales),
        )
        self.run(kernel, results, stitch, *extra, images.flat_view(output))

    def forward(self, output: Tensor, frames: Sequence[Tensor], *options: Any) -> None:
        layout = tensors.memory_format(frames[0])
        frames = [images.with_dense_rows(frame, layout) for frame in frames]
        self.call("stitch_forward", [output], output, frames, options)

    def backward(
        self,
        gradients: Sequence[Tensor | None],
        grad_output: Tensor,
        frames: Sequence[Tensor],
        *options: Any,
    ) -> None:
        layout = tensors.memory_format(frames[0])
        grad_output = grad_output.float().contiguous(memory_format=layout)
        accumulators = [
            None if each is None else images.accumulator_for(each, layout, self.accumulates)
            for each in gradients
        ]
        self.call("stitch_backward", accumulators, grad_output, accumulators, options)
        images.store_accumulators(gradients, accumulators)


class _Labels(NamedTuple):
    stitch: _Stitch

    def forward(self, labels: Tensor, maps: Sequence[Tensor], unseen: int, *lut: Any) -> None:
        maps = [images.with_dense_rows(each, torch.contiguous_format) for each in maps]
        self.stitch.call(
            "stitch_labels", [labels], labels[:, None], maps, (None, None, *lut), unseen
        )


cpu_stitch, cuda_stitch = _Stitch(native.run_on_cpu, False), _Stitch(native.run_on_gpu, True)
cpu_labels, cuda_labels = _Labels(cpu_stitch), _Labels(cuda_stitch)
