"""Whole inference layers as single CPU kernels, on float32 channels-last maps.

They have no backward pass. The layers that each replaces are its reference: see nn/fused.py.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pano_kernels.ops._core import backends, native


def takes(*maps: object) -> bool:
    """Whether the kernels may serve these maps, where nothing needs to see the layers' steps."""
    return (
        not torch.compiler.is_compiling()
        and all(
            type(each) is Tensor
            and each.is_cpu
            and each.dtype == torch.float32
            and each.dim() == 4
            and each.numel()
            for each in maps
        )
        and not torch.is_grad_enabled()
        and backends.requested() in (backends.AUTO, "cpu")
        and not native.load_failure("cpu")
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._is_tracing()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def has_bfloat16() -> bool:
    return (
        not native.load_failure("cpu")
        and native.instruction_set() == "avx512"
        and native.module("cpu").has_bfloat16()
    )
