"""Checks a caller's frames, and copies them to the device."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Frame = npt.NDArray[np.uint8] | Tensor  # RGB [H, W, 3]
Frames = Frame | Sequence[Frame] | Mapping[str, Frame]


def _remedy(shape: tuple[int, ...]) -> str:
    if len(shape) == 4:
        return "; pass a batch to stream(), or one frame at a time"
    if len(shape) == 2 or shape[2:] == (1,):
        return "; repeat a grey frame's one channel three times"
    if len(shape) == 3 and shape[0] == 3 and shape[2] != 3:
        return "; move the channels last"
    return "; drop the alpha channel" if shape[2:] == (4,) else ""


def _checked(frame: Any, name: str) -> Frame:
    if not isinstance(frame, np.ndarray | Tensor):
        remedy = "; convert it with np.asarray" if hasattr(frame, "__array_interface__") else ""
        raise TypeError(
            f"{name} must be a NumPy array or a tensor, got {type(frame).__name__}{remedy}"
        )
    if (dtype := str(frame.dtype).removeprefix("torch.")) != "uint8":
        raise TypeError(f"{name} must be uint8, from 0 to 255 and not normalised, got {dtype}")
    shape = tuple(frame.shape)
    if shape[2:] != (3,) or 0 in shape:
        raise ValueError(f"{name} must be RGB [H, W, 3], got shape {list(shape)}{_remedy(shape)}")
    return frame


def in_order(frames: Any, cameras: Sequence[str]) -> list[Frame]:
    """One for each of `cameras`, or a lone one if there are none."""
    if not cameras:
        if isinstance(frames, list | tuple | Mapping):
            raise TypeError(
                f"got a {type(frames).__name__}, but there is no rig; give one frame, or pass a "
                "sequence of frames to stream()"
            )
        return [_checked(frames, "the frame")]
    wanted = f"the rig needs a frame for each of {', '.join(cameras)}"
    if isinstance(frames, Mapping):
        if unknown := [str(name) for name in frames if name not in cameras]:
            raise ValueError(f"{wanted}, and has no camera {', '.join(unknown)}")
        if missing := [name for name in cameras if name not in frames]:
            raise ValueError(f"{wanted}, and got none for {', '.join(missing)}")
        frames = [frames[name] for name in cameras]
    elif not isinstance(frames, list | tuple) and getattr(frames, "ndim", None) != 4:
        frames = [_checked(frames, "a frame")]
    if len(frames) != len(cameras):
        raise ValueError(f"{wanted}, as a list or a dict; got {len(frames)}")
    return [_checked(frame, f"the frame of {name}") for frame, name in zip(frames, cameras)]


def check_stream(frames: Any) -> None:
    """Refuses what would iterate as characters, camera names or rows of pixels."""
    if isinstance(frames, str | os.PathLike):
        fault = "a path; decode the file, or give it to pano segment"
    elif isinstance(frames, Mapping):
        fault = "a dict; give a dict for each instant, or zip the cameras' streams"
    elif isinstance(frames, np.ndarray | Tensor) and frames.ndim < 4:
        fault = f"one array of shape {list(frames.shape)}; for one frame, call the Predictor"
    else:
        return
    raise TypeError(f"stream takes an iterable of frames, got {fault}")


class Uploader:
    """Copies frames, so that their source may reuse its buffers. Any thread may call it.

    For a GPU they go through pinned memory on a stream of their own, beside the network's kernels.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Not of the usual priority, whose streams an optimized model may draw into a capture.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def _copy(self, frame: Frame) -> Tensor:
        if isinstance(frame, Tensor) and not frame.is_cpu:
            own = frame.to(self._device, memory_format=torch.contiguous_format, copy=True)
            if own.is_cuda:
                torch.cuda.current_stream(own.device).synchronize()
            return own
        pinned = self._stream is not None
        own = torch.empty(frame.shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        # NumPy takes any strides, and starts no second team of OpenMP threads.
        np.copyto(own.numpy(), frame.numpy() if isinstance(frame, Tensor) else frame)
        with torch.cuda.stream(self._stream) if pinned else contextlib.nullcontext():
            return own.to(self._device)

    def __call__(self, frames: Sequence[Frame]) -> list[Tensor]:
        """uint8 [1, 3, H, W], channels last. The copies are complete on return."""
        return [self._copy(each)[None].permute(0, 3, 1, 2) for each in frames]


def adopt(uploaded: Sequence[Tensor]) -> None:
    """Keeps the allocator from giving their memory to the next upload while kernels read it."""
    for each in uploaded:
        if each.is_cuda:
            each.record_stream(torch.cuda.current_stream(each.device))
