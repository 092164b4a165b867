"""Runs the upsampling ops on the C++ or CUDA kernels, which take the same arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.ops._core import native


def _resize(logits: Tensor, size: Sequence[int], align_corners: bool) -> tuple[Any, ...]:
    """Resize of csrc/common/upsample.h."""
    return native.view(logits), *logits.shape, *size, align_corners


class _Argmax(NamedTuple):
    run: native.Run

    def forward(
        self, labels: Tensor, logits: Tensor, size: Sequence[int], align_corners: bool
    ) -> None:
        self.run(
            "upsample_argmax", [labels], _resize(logits, size, align_corners), labels.data_ptr()
        )


class _Loss(NamedTuple):
    run: native.Run
    columns_per_partial: int  # how many output columns share an entry of the kernel's partial sums

    def _call(
        self, kernel: str, result: Tensor, extra: tuple[Any, ...], logsumexp: Tensor,
        logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int,
        align_corners: bool,
    ) -> None:  # fmt: skip
        target, weight = (
            target.contiguous(),
            None if weight is None else weight.float().contiguous(),
        )
        loss = target.data_ptr(), native.address(weight), ignore_index, logsumexp.data_ptr()
        self.run(kernel, [result], _resize(logits, target.shape[1:], align_corners), loss, *extra)

    def forward(
        self, loss: Tensor, total_weight: Tensor, logsumexp: Tensor, logits: Tensor, *others: Any
    ) -> None:
        strips = -(-logsumexp.shape[2] // self.columns_per_partial)
        partials = logsumexp.new_empty((len(logits) * logits.shape[2] * strips, 2))
        self._call("upsample_loss", logsumexp, (partials.data_ptr(),), logsumexp, logits, *others)
        total, weight = partials.sum(0)
        torch.add(weight, weight == 0, out=total_weight)
        torch.div(total, total_weight, out=loss)

    def backward(
        self, gradients: Sequence[Tensor], grad_output: Tensor, total_weight: Tensor, *others: Any
    ) -> None:
        scale = grad_output / total_weight
        extra = scale.data_ptr(), native.view(gradients[0])
        self._call("upsample_loss_backward", gradients[0], extra, *others)


cpu_argmax, cuda_argmax = _Argmax(native.run_on_cpu), _Argmax(native.run_on_gpu)
cpu_loss, cuda_loss = _Loss(native.run_on_cpu, 2**22), _Loss(native.run_on_gpu, 256)
