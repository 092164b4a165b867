"""The C++ runtime of csrc/runtime, through ctypes."""

import collections
import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type FilePath = str | os.PathLike[str]
type Frame = Tensor | NDArray[np.uint8]
type Result = tuple[NDArray[np.uint8], NDArray[np.float32] | None]

# The values of pano_format and of PANO_NV12_*.
_FORMATS = {"rgb": 0, "bgr": 1, "rgba": 2, "bgra": 3} | {
    f"nv12_{name}": value
    for value, name in enumerate(("bt601", "bt709", "bt601_full", "bt709_full"), 16)
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Options(ctypes.Structure):
    _fields_ = (
        *_fields(c_char_p, "stitch network plugins"),
        *_fields(c_int, "device confidence host_frames"),
    )


class _Sizes(ctypes.Structure):
    _fields_ = _fields(c_int, "cameras height width input_width classes")


class _Frame(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "pixels chroma"),
        *_fields(c_int, "height width"),
        ("row_bytes", ctypes.c_size_t),
        ("format", c_int),
    )


class _Result(ctypes.Structure):
    _fields_ = (
        ("labels", POINTER(ctypes.c_uint8)),
        ("confidence", POINTER(ctypes.c_float)),
        *_fields(c_void_p, "device_labels device_confidence"),
    )


def _load(path: FilePath | None) -> ctypes.CDLL:
    path = path or os.environ.get("PANO_RUNTIME_LIBRARY")
    name = os.path.abspath(path) if path else "libpano_runtime.so"
    try:
        library = ctypes.CDLL(name)
        library.pano_runtime_sizes.restype = _Sizes
    except (OSError, AttributeError) as error:
        raise ValueError(
            f"{name} does not load as the runtime's library ({error}); build it as docs/runtime.md "
            "says, and name it in `library` or PANO_RUNTIME_LIBRARY"
        ) from None
    library.pano_error.restype = c_char_p
    library.pano_runtime_close.restype = None
    return library


def _close(library: ctypes.CDLL, handle: c_void_p, frames_in_flight: object) -> None:
    """Holds the frames until the GPU has finished with them."""
    library.pano_runtime_close(handle)


class Runtime:
    """From a rig's frames to labels, with an .enet file or a TensorRT engine.

    An engine holds machine code, so load only files that you trust.

    Args:
        library: libpano_runtime.so; by default $PANO_RUNTIME_LIBRARY, or on the loader's path.
        plugins: A library of TensorRT plugins, to load before the engine.
        host_frames: Frames are arrays or CPU tensors. Otherwise they are on the GPU, and are read
            on torch's current stream.
    """

    def __init__(
        self,
        stitch: FilePath,
        network: FilePath,
        *,
        library: FilePath | None = None,
        plugins: FilePath | None = None,
        device: int = 0,
        confidence: bool = False,
        host_frames: bool = True,
    ) -> None:
        self._library, self._handle, self._lock = _load(library), c_void_p(), threading.RLock()
        self._device = torch.device("cpu" if host_frames else f"cuda:{device}")
        paths = (each and os.fsencode(each) for each in (stitch, network, plugins))
        options = _Options(*(each or None for each in paths), device, confidence, host_frames)
        self._check(self._library.pano_runtime_open(byref(options), byref(self._handle)))
        self._in_flight: collections.deque[list[Tensor]] = collections.deque()
        self._closer = weakref.finalize(self, _close, self._library, self._handle, self._in_flight)
        sizes = self._library.pano_runtime_sizes(self._handle)
        self.size_hw: tuple[int, int] = sizes.height, sizes.width

    def submit(self, frames: Sequence[Frame], format: str = "rgb") -> None:
        """Enqueue uint8 [H, W, 3 or 4], or NV12's [H·3/2, W], for each of the rig's cameras."""
        if format not in _FORMATS:
            raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
        tensors = [self._tensor(index, each, format) for index, each in enumerate(frames)]
        described = (_Frame * len(tensors))()
        for index, x in enumerate(tensors):
            height, width = len(x) if x.dim() == 3 else len(x) // 3 * 2, x.shape[1]
            described[index] = _Frame(x.data_ptr(), 0, height, width, x.stride(0), _FORMATS[format])
        on_gpu = self._device.type == "cuda"
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream if on_gpu else 0)
        with self._lock:
            self._call("submit", described, len(tensors), stream)
            self._in_flight.append(tensors)

    def wait(self) -> Result:
        """The labels [h, w] of the oldest frames in flight, and their confidence if asked for."""
        with self._lock:
            self._call("wait", byref(result := _Result()))
            self._in_flight.popleft()
            labels, confidence = (
                np.ctypeslib.as_array(each, self.size_hw).copy() if each else None
                for each in (result.labels, result.confidence)
            )
        assert labels is not None
        return labels, confidence

    def __call__(self, frames: Sequence[Frame], format: str = "rgb") -> Result:
        with self._lock:
            if self._in_flight:
                raise ValueError("earlier frames are in flight; wait for them first")
            self.submit(frames, format)
            return self.wait()

    def close(self) -> None:
        with self._lock:
            self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tensor(self, index: int, frame: Frame, format: str) -> Tensor:
        """With dense rows, at any pitch."""
        # Torch takes no array that is read-only, or has a negative stride.
        x = (
            frame
            if isinstance(frame, Tensor)
            else torch.as_tensor(np.require(frame, None, ["C", "W"]))
        )
        if format.startswith("nv12"):
            shape, fits = "[H·3/2, W]", x.dim() == 2 and len(x) % 3 == 0
        else:
            shape, fits = f"[H, W, {len(format)}]", x.shape[2:] == (len(format),)
        if not (fits and x.numel()) or x.dtype != torch.uint8 or x.device != self._device:
            raise ValueError(
                f"frame {index} must be uint8 {shape} on {self._device}, got {x.dtype} "
                f"{list(x.shape)} on {x.device}"
            )
        pitched = x[0].is_contiguous() and x.stride(0) >= x[0].numel()
        return x if pitched else x.clone(memory_format=torch.contiguous_format)

    def _call(self, name: str, *arguments: object) -> None:
        if not self._closer.alive:
            raise ValueError("the runtime is closed")
        self._check(getattr(self._library, f"pano_runtime_{name}")(self._handle, *arguments))

    def _check(self, status: int) -> None:
        if status:
            raise ValueError(os.fsdecode(self._library.pano_error()))
