"""Launching Triton kernels: tuned once per layer, then called without Triton's dispatch."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pano_kernels.ops._core import backends, recording

INTERPRETED = tl.constexpr(backends.triton_is_interpreted())
_MAX_CACHED_LAUNCHES = 8192
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 announces that the default will change.
_compiling = threading.local()
Launch = Callable[[Sequence[Tensor | None]], None]
_launch_cache: dict[Hashable, Launch] = {}


class Config(NamedTuple):
    """Values for a kernel's constants after LAYER, in their order, and how to compile it."""

    constants: tuple[int, ...]
    warps: int = 4
    stages: int = 1


@triton.jit
def mma(left, right, acc, TF32: tl.constexpr):
    """acc + left @ right on tensor cores, with a float32 accumulator.

    Unless TF32 is allowed, float32 operands use 3xTF32, which keeps float32's accuracy.
    """
    if INTERPRETED:  # whose bfloat16 dot is wrong
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32 and not TF32:
        acc = tl.dot(left, right, acc, input_precision="tf32x3")
    else:
        acc = tl.dot(left, right, acc, input_precision="tf32")
    return acc


@triton.jit
def _asm_mov(values, PURE: tl.constexpr):
    if not INTERPRETED:
        bits: tl.constexpr = values.dtype.primitive_bitwidth
        if bits == 64:
            values = tl.inline_asm_elementwise(
                "mov.b64 $0, $1;", "=l,l", [values], values.dtype, PURE, 1
            )
        else:
            values = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [values], values.dtype, PURE, 32 // bits
            )
    return values


@triton.jit
def opaque(indices):
    """The indices, hidden from Triton's alignment and contiguity analysis. Costs nothing."""
    return _asm_mov(indices, True)


@triton.jit
def to_mma_layout(values):
    """The values, converted to the MMA operand layout here, once, rather than at each load."""
    return _asm_mov(values, False)


@triton.jit
def promote_index(index, LAYER: tl.constexpr):
    if LAYER.int64_indices:
        index = index.to(tl.int64)
    return index


@triton.constexpr_function
def is_ragged(size, block):
    """Whether the last block needs a mask."""
    return size % block != 0


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def mma_size(size: int) -> int:
    """The smallest MMA tile dimension that holds `size`."""
    return max(16, next_power_of_2(size))


def strides(*tensors: Tensor | None) -> list[tuple[int, ...] | None]:
    return [None if each is None else each.stride() for each in tensors]


def allows_tf32(dtype: torch.dtype, convolution: bool = False) -> bool:
    return dtype == torch.float32 and backends.float32_precisions()[convolution] == "tf32"


def needs_int64_indices(*tensors: Tensor | None) -> bool:
    """Whether an address within one batch entry can pass 32 bits."""
    return any(
        sum(size * stride for size, stride in zip(each.shape[1:], each.stride()[1:])) >= 2**31
        for each in tensors
        if each is not None and each.untyped_storage().nbytes() >= 2**30
    )


def spans_int64(*tensors: Tensor | None) -> bool:
    """Whether an address within a whole tensor, or a tile's overhang, can pass 32 bits."""
    return any(
        each is not None and each.untyped_storage().nbytes() >= 2**30 * each.element_size()
        for each in tensors
    )


@functools.cache
def sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def has_large_smem(device: torch.device) -> bool:
    """Whether the GPU has Hopper's 227 KB of shared memory, which the largest tiles need."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] in (9, 10)


def own_tile(layer: Any) -> list[Config]:
    """The `candidates` of a kernel whose tile is chosen by rule, and never timed."""
    return [layer.tile]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """In the block, this thread's kernels do not run, but compile side by side."""
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),  # The launch raises them again.
    ):
        _compiling.active = True
        try:
            yield
        finally:
            _compiling.active = False


def forget_launches() -> None:
    _launch_cache.clear()
    recording.forget()


def _time(run: Callable[[], None], quantiles: Sequence[float]) -> Any:
    return triton.testing.do_bench(run, warmup=2, rep=10, quantiles=quantiles)


class Kernel:
    """A Triton kernel whose parameters are tensors, scalars, LAYER, then tuned constants.

    LAYER is a named tuple of compile-time metadata that holds no image size. `candidates(layer)`
    gives the configurations to time, the safest first, and `programs(layer, scalars, *constants)`
    the size of the grid. Tensors named in `accumulates` must arrive as zeros.
    """

    def __init__(
        self,
        function: Any,
        candidates: Callable[[Any], Sequence[Config]],
        programs: Callable[..., int],
        accumulates: Sequence[str] = (),
    ) -> None:
        self.function = function
        self.candidates = candidates
        self._programs = programs
        self._accumulates = accumulates
        self._constant_names = function.arg_names[function.arg_names.index("LAYER") + 1 :]
        self._tuners: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def __call__(
        self, tensors: Sequence[Tensor | None], scalars: tuple[Any, ...], layer: Hashable
    ) -> None:
        if not (recorder := recording.current.recorder):
            self._launch(tensors, scalars, layer)
            return
        with torch._C._DisableTorchDispatch():  # Tuning and the interpreter run operators.
            again = self._launch(tensors, scalars, layer)
        recorder.launched(again or (lambda given: self(given, scalars, layer)), tensors)

    def _launch(
        self, tensors: Sequence[Tensor | None], scalars: tuple[Any, ...], layer: Hashable
    ) -> Launch | None:
        """Gives what repeats it for other tensors of the same types and alignment."""
        first = tensors[0]
        device = first.get_device() if first is not None and first.is_cuda else None
        deterministic = torch.are_deterministic_algorithms_enabled()
        signature = [
            each if each is None else (each.dtype, each.data_ptr() % 16) for each in tensors
        ]
        key = (self, layer, scalars, device, deterministic, *signature)
        if cached := _launch_cache.get(key):
            cached(tensors)
            return cached
        # Timing synchronises, which a capture forbids, and its choice changes the reduction order.
        capturing = device is not None and torch.cuda.is_current_stream_capturing()
        configs = tuple(self.configs(layer))
        if device is None or capturing or deterministic:
            configs = configs[:1]
        if getattr(_compiling, "active", False):
            for config in configs if not INTERPRETED.value else ():
                options = self.as_triton(config).all_kwargs() | OPTIONS
                self.function.warmup(*tensors, *scalars, layer, grid=(1,), **options)
            return None
        with self._lock:
            compiled, constants = self._tune_and_run(tensors, scalars, layer, configs)
        if device is None or capturing or INTERPRETED.value:
            return None
        run = compiled[self._programs(layer, scalars, *constants), 1, 1]
        rest = *scalars, layer, *constants

        def again(given: Sequence[Tensor | None]) -> None:
            run(*given, *rest, stream=torch._C._cuda_getCurrentRawStream(device))

        if len(_launch_cache) >= _MAX_CACHED_LAUNCHES:
            _launch_cache.clear()
        _launch_cache[key] = again
        return again

    def configs(self, layer: Hashable) -> Sequence[Config]:
        return self.candidates(layer)

    def as_triton(self, config: Config) -> Any:
        constants = dict(zip(self._constant_names, config.constants, strict=True))
        return triton.Config(constants, num_warps=config.warps, num_stages=config.stages)

    def _tune_and_run(
        self,
        tensors: Sequence[Tensor | None],
        scalars: tuple[Any, ...],
        layer: Hashable,
        configs: tuple[Config, ...],
    ) -> tuple[Any, tuple[int, ...]]:
        given = dict(zip(self.function.arg_names, tensors))
        zeroed = tuple(name for name in self._accumulates if given[name] is not None)
        if (tuner := self._tuners.get((configs, zeroed))) is None:
            tuner = self._tuners[configs, zeroed] = triton.autotune(
                [self.as_triton(config) for config in configs],
                key=["LAYER"],
                reset_to_zero=zeroed,
                do_bench=_time,
                cache_results=True,
            )(self.function)

        def constants(values: dict[str, Any]) -> tuple[int, ...]:
            return tuple(values[name] for name in self._constant_names)

        def grid(values: dict[str, Any]) -> tuple[int]:
            return (self._programs(layer, scalars, *constants(values)),)

        compiled = tuner[grid](*tensors, *scalars, layer, **OPTIONS)
        return compiled, constants(tuner.best_config.kwargs)
