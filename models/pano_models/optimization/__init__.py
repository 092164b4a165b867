"""`optimize`: a network's frozen inference copy."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from pano_kernels import use_backend
from pano_kernels.ops import fused
from pano_kernels.ops._core import buffers
from pano_models.networks.segmenter import Segmenter, check_finite
from pano_models.optimization import algebra, fusing
from pano_models.optimization.graph import Graph
from pano_models.optimization.replay import Replay

_CPU_DTYPES = (torch.float32, torch.bfloat16)
_PROBE_SIZE = (40, 56)
_LARGEST_PROBE_NOISE = 0.02  # In ENet, a tie in pooling may fall the other way.


class Frozen(Segmenter):
    """Has a network's calls that predict, and no others."""

    def __init__(self, model: Segmenter, main: fx.GraphModule, cuda_graphs: bool = False) -> None:
        super().__init__(1)
        for name in ("classes", "preprocessing", "align_corners", "smallest_side", "architecture"):
            setattr(self, name, getattr(model, name))
        self.main, self._pool, self._replay = (
            main,
            buffers.Pool(),
            Replay() if cuda_graphs else None,
        )
        self.eval().requires_grad_(False)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("an optimized model only predicts; use the model that it was made from")

    run = load_state_dict = _refuse

    def release_memory(self) -> None:
        """Frees the maps that are kept for the next call."""
        self._pool = buffers.Pool()
        if self._replay:
            self._replay = Replay()

    def train(self, mode: bool = True) -> Any:
        return self._refuse() if mode else super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.release_memory()  # A CUDA graph holds the weights' old addresses.
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def main_logits(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.main(self.prepared(x))
        with self._pool.frame():
            own = self.prepared(x).to(next(self.parameters()).dtype)
            logits = self._replay(self.main, own) if self._replay and x.is_cuda else self.main(own)
        return logits.to(x.dtype)


def _rewritten(model: Segmenter, fused_dtype: torch.dtype | None) -> Frozen:
    """On the CPU in float32, after a check against the model."""
    if not isinstance(model, Segmenter) or isinstance(model, Frozen):
        raise TypeError(f"optimize takes a model that can be trained, got {type(model).__name__}")
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"), use_backend("auto"):
        model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
        x = torch.randn(
            1, 3, *_PROBE_SIZE, generator=torch.Generator().manual_seed(0), dtype=torch.float32
        )
        check_finite(expected := model.main_logits(x))  # A fused ReLU would hide a NaN.
        try:
            graph = Graph(model)
        except (fx.proxy.TraceError, TypeError, RuntimeError) as error:
            raise ValueError(
                f"optimize cannot trace {type(model).__name__}.run: {error}"
            ) from error
        algebra.simplify(graph)
        actual = graph.finished()(model.prepared(x))
        if (actual - expected).norm() > _LARGEST_PROBE_NOISE * expected.norm():
            raise ValueError(
                f"optimize would change the results of {type(model).__name__}: it has a hook, or "
                "changes a tensor in place"
            )
        if fused_dtype is not None:
            fusing.fuse(graph, fused_dtype)
        return Frozen(model, graph.finished())


def simplified(model: Segmenter) -> Segmenter:
    """A frozen copy in plain layers, on the CPU, with only the algebraic rewrites: for export."""
    return _rewritten(model, None)


def optimize(
    model: Segmenter, *, dtype: torch.dtype = torch.float32, cuda_graphs: bool = False
) -> Segmenter:
    """A frozen copy on the model's device, with the same `model(x)` and `predict(x)`, for any size.

    Args:
        dtype: On a CPU, bfloat16 rounds the factors of products, and keeps maps and sums in
            float32. On a GPU, float16 or bfloat16 is the type of weights and maps.
        cuda_graphs: On a GPU, record each new size, and replay it. For a stream of equal frames.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    on_cpu = not isinstance(model, Segmenter) or model.device.type == "cpu"
    if dtype not in (_CPU_DTYPES if on_cpu else (*_CPU_DTYPES, torch.float16)):
        raise ValueError(f"optimize has no {dtype} on {model.device}")
    if on_cpu and dtype == torch.bfloat16 and not fused.has_bfloat16():
        raise ValueError("bfloat16 needs a CPU with AVX512-BF16, and the kernels built for it")
    frozen = _rewritten(model, dtype if on_cpu else None)
    if on_cpu:
        return frozen
    frozen = Frozen(frozen, frozen.main, cuda_graphs)
    return frozen.to(model.device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
