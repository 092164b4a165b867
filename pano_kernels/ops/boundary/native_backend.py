"""Runs boundary_strength on the C++ or CUDA kernels, which take the same arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pano_kernels.ops._core import native


class _Boundary(NamedTuple):
    run: native.Run

    def forward(self, table: Tensor, steps: Tensor, boundary: Tensor) -> None:
        values, lines = (
            boundary.float().contiguous(),
            (*boundary.shape, steps.data_ptr(), table.data_ptr()),
        )
        self.run("boundary_forward", [table, steps], lines, values.data_ptr())

    def backward(
        self, gradients: Sequence[Tensor], upstream: Tensor, steps: Tensor, boundary: Tensor
    ) -> None:
        upstream = upstream.float().contiguous()
        sums = upstream.new_zeros(*boundary.shape[:2], *boundary.shape[1:])
        self.run(
            "boundary_backward",
            [sums],
            (*boundary.shape, steps.data_ptr(), upstream.data_ptr()),
            sums.data_ptr(),
        )
        gradients[0].copy_(sums.sum(1))


cpu_boundary, cuda_boundary = _Boundary(native.run_on_cpu), _Boundary(native.run_on_gpu)
