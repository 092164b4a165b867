"""`optimize` and `explain`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels.inference import calibrator
from pano_kernels.inference.engine import why_unfused
from pano_kernels.inference.explanation import Explanation, explain_graph
from pano_kernels.inference.graph import Options
from pano_kernels.inference.module import Optimized
from pano_kernels.inference.plan import isolated
from pano_kernels.inference.signature import Placeholder
from pano_kernels.inference.snapshot import frozen_copy
from pano_kernels.inference.verification import verify
from pano_kernels.ops import fused

_DTYPES = None, torch.float32, torch.bfloat16


def _example_tensors(example: object) -> list[Tensor]:
    tensors = [x for x in pytree.tree_leaves(example) if isinstance(x, Tensor)]
    if not (isinstance(example, tuple | list) and tensors):
        raise TypeError(
            f"example_inputs must be a tuple of tensors, such as (x,); got {type(example).__name__}"
        )
    if any(x.is_meta or not x.numel() for x in tensors):
        raise ValueError("example_inputs must hold values, with which the results are checked")
    return tensors


def optimize(
    module: nn.Module, example_inputs: tuple[Any, ...], *, dtype: torch.dtype | None = None,
    cuda_graphs: bool = False, calibration: Iterable[tuple[Any, ...]] | None = None,
    tolerance: float = calibrator.TOLERANCE,
) -> Optimized:  # fmt: skip
    """A frozen copy of any module, for inference on inputs of any size.

    Its results are those of `module.eval()`, within 1e-4 of their largest value. That is checked
    on `example_inputs`. What cannot be traced or fails the check raises ValueError.

    Args:
        dtype: On a CPU, bfloat16 rounds the operands of GEMMs, and keeps feature maps and sums in
            float32. On a GPU, float16 or bfloat16 is the type of weights and feature maps.
            int8, on a CPU, quantizes GEMMs and the feature maps between them.
        cuda_graphs: On a GPU, record each new size, and replay it. For a stream of equal frames.
        calibration: For int8, typical inputs, each like `example_inputs`. They are read once.
        tolerance: For int8, the largest RMS error, over the standard deviation of float32's
            results. Layers stay in float32 to meet it; if most would have to, that is a ValueError.
            The result's `agreement` has what was measured.
    """
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    if not isinstance(module, nn.Module):
        raise TypeError(f"optimize takes a torch.nn.Module, got {type(module).__name__}")
    tensors = _example_tensors(example_inputs)
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    if dtype not in (*_DTYPES, torch.int8 if device.type == "cpu" else torch.float16):
        advice = "; export an int8 engine for it" * (dtype == torch.int8)
        raise ValueError(f"optimize has no {dtype} on {device}{advice}")
    if (dtype == torch.int8) != (calibration is not None):
        raise ValueError("int8 needs calibration, some typical inputs, and no other type takes it")
    if calibration is not None and (unfused := why_unfused(tensors)):
        raise ValueError(f"optimize has no int8 here, since {unfused}")
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")
    if (bf16 := device.type == "cpu" and dtype == torch.bfloat16) and not fused.has_bfloat16():
        raise ValueError("bfloat16 needs a CPU with AVX512-BF16, and the kernels built for it")
    example = pytree.tree_map_only(Tensor, Tensor.detach, tuple(example_inputs))
    if device.type == "cuda":  # The checking thread has a stream of its own.
        torch.cuda.current_stream(device).synchronize()
    with torch.inference_mode(False):
        module = frozen_copy(module)
        cast = None if bf16 or dtype in (None, torch.float32, torch.int8) else dtype
        # A GPU's kernels are checked layer by layer, for each size that they are compiled for.
        fast = Optimized(module, Options(gpu_kernels=False), False, None)
        isolated(lambda: verify(fast, example, device))
        if calibration is not None:
            fast = calibrator.quantized(module, example, calibration, tolerance)
        elif bf16 or cast or cuda_graphs or device.type != "cpu":
            module = _in_half(frozen_copy(module), cast) if cast else module
            fast = Optimized(module, Options(bf16), cuda_graphs, cast)
    fast.example = fast.placeholders(example)
    fast.release_memory()
    return fast


def _in_half(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """But for BatchNorm, whose variances would overflow."""
    for part in module.modules():
        if not isinstance(part, nn.modules.batchnorm._BatchNorm):
            part._apply(lambda x: x.to(dtype) if x.is_floating_point() else x, recurse=False)
    return module


def explain(fast: nn.Module, example_inputs: tuple[Any, ...] | None = None) -> Explanation:
    """Each layer's kernel, or why it has none, by default for the example of `optimize`."""
    found = [each for each in getattr(fast, "modules", tuple)() if isinstance(each, Optimized)]
    if not found:
        raise TypeError(f"explain takes what optimize gave, got {type(fast).__name__}")
    inputs = found[0].example if example_inputs is None else found[0].placeholders(example_inputs)
    plan = found[0].plan(*inputs)
    unfused = why_unfused([x for x in pytree.tree_leaves(inputs) if isinstance(x, Placeholder)])
    return explain_graph(plan.graph, plan.memory, unfused)
