"""Loading the compiled modules, and describing tensors to them."""

import contextlib
import functools
import importlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INTEGER_DTYPES = (
    torch.uint8, torch.int8, torch.bool, torch.uint16, torch.int16, torch.int32, torch.int64,
)  # fmt: skip
# As in DType of csrc/common/view.h, which knows integers only by their size.
_DTYPE_CODES = {
    **{dtype: code for code, dtype in enumerate(DTYPES)},
    **{dtype: len(DTYPES) - 1 + dtype.itemsize.bit_length() for dtype in INTEGER_DTYPES},
}

_PACKAGE = Path(__file__).parents[2]
_BUILD_RECORD = _PACKAGE / "_build.json"

UNBUILT = (
    f"{_PACKAGE} is a checkout whose kernels were never built, and it hides any installed copy; "
    "run `pip install -e .` in it, or start Python in another folder"
)

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_LARGE_BYTES = 4 * 2**20
_KEPT_BYTES = 128 * 10**6

View = tuple[int, int, tuple[int, ...]]


def is_built() -> bool:
    """Whether a build has run for this copy, even one that found no compiler."""
    return _BUILD_RECORD.exists()


@functools.cache
def _import(name: str) -> ModuleType | str:
    if not is_built():
        return UNBUILT
    skipped: dict[str, str] = json.loads(_BUILD_RECORD.read_text())["skipped"]
    if name in skipped:
        return f"not built, because {skipped[name]}"
    try:
        return importlib.import_module(f"pano_kernels._{name}")
    except ImportError as error:
        return f"failed to load: {error}"


def load_failure(name: str) -> str | None:
    """Why the "cpu" or "cuda" module cannot be used, or None if it can."""
    loaded = _import(name)
    return loaded if isinstance(loaded, str) else None


def module(name: str) -> ModuleType:
    loaded = _import(name)
    if isinstance(loaded, str):
        raise ImportError(f"the {name} kernels are unavailable: {loaded}")
    return loaded


def view(tensor: Tensor | None) -> View | None:
    """The address, type and strides that a kernel sees. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _DTYPE_CODES[tensor.dtype], tensor.stride()


def views(*tensors: Tensor | None) -> tuple[View | None, ...]:
    return tuple(map(view, tensors))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def queue(tensor: Tensor) -> tuple[int, int]:
    """The device index and the caller's stream on it; zeros for a tensor on no GPU."""
    if not tensor.is_cuda:
        return 0, 0
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index)


@functools.cache
def instruction_set() -> str:
    """The widest that this CPU has, up to $PANO_KERNELS_ISA."""
    cap = os.environ.get("PANO_KERNELS_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"PANO_KERNELS_ISA must be one of {INSTRUCTION_SETS}, got {cap!r}")
    usable: list[str] = module("cpu").instruction_sets()
    return usable[: INSTRUCTION_SETS.index(cap) + 1][-1]


_first_process = os.getpid()
_kept = threading.local()


def _workspace(floats: int) -> Tensor:
    """A thread keeps a modest one between calls, since fresh pages cost as much as filling them."""
    workspace: Tensor | None = getattr(_kept, "workspace", None)
    if workspace is None or workspace.numel() < floats:
        workspace = _kept.workspace = None
        workspace = torch.empty(floats, dtype=torch.float32, device="cpu")
        _prefer_large_pages(workspace)
        if workspace.nbytes <= _KEPT_BYTES:
            _kept.workspace = workspace
    return workspace


def release_workspace() -> None:
    _kept.workspace = None


def _prefer_large_pages(tensor: Tensor | None) -> None:
    if tensor is not None and tensor.nbytes >= _LARGE_BYTES:
        module("cpu").prefer_large_pages(tensor.data_ptr(), tensor.nbytes)


def in_large_pages(tensor: Tensor) -> Tensor:
    """A contiguous copy of a CPU tensor that kernels will read again and again."""
    copy = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    if not load_failure("cpu"):
        _prefer_large_pages(copy)
    return copy.copy_(tensor)


class Launches:
    """CPU kernels with their arguments, which run in order for the price of one Python call."""

    def __init__(self) -> None:
        self.launches: list[Any] = []
        self.kept: list[object] = []  # what holds memory that they use
        self._floats: dict[int, int] = {}  # of workspace, by the number of threads

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """In the block, this thread's CPU kernels are recorded here, and do not run."""
        _kept.capturing = self
        try:
            yield
        finally:
            _kept.capturing = None

    def __call__(self) -> None:
        # OpenMP hangs in a forked process if its parent has used it.
        threads = torch.get_num_threads() if os.getpid() == _first_process else 1
        run = module("cpu").run
        if threads not in self._floats:
            self._floats[threads] = run(self.launches, (threads, 0))
        workspace = _workspace(self._floats[threads])
        run(self.launches, (threads, workspace.data_ptr()))


def keep[T](value: T) -> T:
    """Keeps a kernel's operand alive for as long as any capture of the kernel."""
    if capturing := getattr(_kept, "capturing", None):
        capturing.kept.append(value)
    return value


def run_on_cpu(kernel: str, results: Iterable[Tensor | None], *arguments: Any) -> None:
    """Call a CPU kernel that fills the dense `results`, with its workspace and torch's threads."""
    launches = (capturing := getattr(_kept, "capturing", None)) or Launches()
    launches.launches.append(getattr(module("cpu"), kernel)(instruction_set(), *arguments))
    for result in results:
        _prefer_large_pages(result)
    if not capturing:
        launches()


def run_on_gpu(kernel: str, results: Iterable[Tensor | None], *arguments: Any) -> None:
    """The same for a CUDA kernel that takes the CPU kernel's arguments."""
    first = next(each for each in results if each is not None)
    getattr(module("cuda"), kernel)(*arguments, queue(first))


Run = Callable[..., None]  # run_on_cpu or run_on_gpu
