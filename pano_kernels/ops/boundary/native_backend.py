"""Runs boundary_strength on the C++ or CUDA kernels, which take the same arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pano_kernels.ops._core import native


class _Boundary(NamedTuple):
    run: native.Run

    def forward(self, output: Tensor, steps: Tensor, boundary: Tensor) -> None:
        values, lines = (
            boundary.float().contiguous(),
            (*boundary.shape, steps.data_ptr(), output.data_ptr()),
        )
        self.run("boundary_forward", [output, steps], lines, values.data_ptr())

    def backward(
        self, gradients: Sequence[Tensor], grad_output: Tensor, steps: Tensor, boundary: Tensor
    ) -> None:
        grad_output = grad_output.float().contiguous()
        partials = grad_output.new_zeros(*boundary.shape[:2], *boundary.shape[1:])
        self.run(
            "boundary_backward",
            [partials],
            (*boundary.shape, steps.data_ptr(), grad_output.data_ptr()),
            partials.data_ptr(),
        )
        gradients[0].copy_(partials.sum(1))


cpu_boundary, cuda_boundary = _Boundary(native.run_on_cpu), _Boundary(native.run_on_gpu)
