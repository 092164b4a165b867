"""Memory that is used again from frame to frame: fresh pages cost as much as filling them."""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

_SMALLEST_BYTES = 2**17  # The allocator reuses smaller ones by itself.
_ALIGNMENT = 64


def _aligned(size: int) -> npt.NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for large pages.
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def aligned(size: int) -> Tensor:
    """So many bytes, from the start of a cache line."""
    return torch.from_numpy(_aligned(max(size, _ALIGNMENT)))


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.frame, self._bytes = size, 0, _aligned(size)
        self._lent: weakref.ref[npt.NDArray[np.uint8]] | None = None

    @property
    def is_free(self) -> bool:
        return self._lent is None or self._lent() is None

    def lend(self, size: int) -> Tensor:
        """The array lives exactly as long as any tensor that shares its memory."""
        array = self._bytes[:size]
        self._lent = weakref.ref(array)
        return torch.from_numpy(array)


class _Current(threading.local):
    pool: "Pool | None" = None


_current = _Current()


class Pool:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # the smallest first
        self._frame, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()

    @contextlib.contextmanager
    def frame(self) -> Iterator[None]:
        """In the block, this thread's ops take their CPU results from the pool."""
        self._frame += 1
        previous, _current.pool = _current.pool, self
        try:
            yield
        finally:
            _current.pool = previous

    def take(self, size: int) -> Tensor:
        with self._lock:
            block = next(
                (b for b in self._blocks if size <= b.size <= 4 * size and b.is_free), None
            )
            if block is None:  # What this frame has not needed was for another size.
                kept = [each for each in self._blocks if each.frame == self._frame]
                self._blocks = sorted([*kept, block := _Block(size)], key=lambda each: each.size)
            block.frame = self._frame
            return block.lend(size)


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, layout: torch.memory_format
) -> Tensor:
    pool = _current.pool
    if (
        pool is None
        or device.type != "cpu"
        or (size := math.prod(shape) * dtype.itemsize) < _SMALLEST_BYTES
    ):
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
    memory = pool.take(size).view(dtype)
    if layout != torch.channels_last:
        return memory.view(shape)
    _, channels, height, width = shape
    return memory.as_strided(shape, (height * width * channels, 1, width * channels, channels))
