"""Reading and writing video through OpenCV, a frame at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from pano_kernels.extras import requires_extra
from pano_kernels.files import atomic_write

SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".ts",
    ".h264",
    ".h265",
)
MAX_SIDE = 8190  # MPEG-4's
_COMMENT_BYTES = 248
_COMMENT_BOX = (8 + _COMMENT_BYTES).to_bytes(4, "big") + b"free"  # which players skip

Frame = npt.NDArray[np.uint8]  # RGB [H, W, 3]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _opencv() -> Any:
    with requires_extra("opencv", "video"):
        import cv2
    return cv2


class Video:
    """Iterate over it once. Raises OSError."""

    def __init__(self, path: Path) -> None:
        cv2 = _opencv()
        with path.open("rb"):  # for the system's own word on a missing file
            self._capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
        if not self._capture.isOpened():
            raise OSError(f"{path.name} is not a video that OpenCV can read")
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.fps: float = self._capture.get(cv2.CAP_PROP_FPS)
        self.stated_frames = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))
        self.frames_read, self._seconds_read = 0, 0.0

    def __iter__(self) -> Iterator[Frame]:
        cv2 = _opencv()
        while (frame := self._capture.read()[1]) is not None:
            self.frames_read += 1
            self._seconds_read = max(
                self._seconds_read, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            )
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, frame)
        self._capture.release()

    @property
    def was_cut_short(self) -> bool:
        """Some containers only estimate their frames, so the clock must fall short too."""
        reached = max(self.frames_read, self._seconds_read * self.fps + 1)
        return reached < self.stated_frames - max(2, self.fps / 4)


@contextlib.contextmanager
def open_writer(path: Path, fps: float, comment: str = "") -> Iterator[Callable[[Frame], None]]:
    """Yields a function that adds a frame to an MP4. An odd side repeats its last pixel."""
    cv2, count = _opencv(), 0
    writer = cv2.VideoWriter()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, ".mp4") as temporary:

        def add(frame: Frame) -> None:
            nonlocal count
            height, width = frame.shape[:2]
            if max(height, width) > MAX_SIDE:
                raise ValueError(
                    f"a side of a video is at most {MAX_SIDE}, and this is {height}x{width}"
                )
            frame = cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            if not count:
                codec = cv2.VideoWriter.fourcc(*"mp4v")
                writer.open(
                    str(temporary.absolute()), cv2.CAP_FFMPEG, codec, fps, frame.shape[1::-1]
                )
            if not writer.isOpened():
                raise OSError(f"{path} cannot be written")
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR, frame))
            count += 1

        try:
            yield add
        finally:
            writer.release()
        # OpenCV says nothing when the disk is full.
        if (
            cv2.VideoCapture(str(temporary.absolute()), cv2.CAP_FFMPEG).get(
                cv2.CAP_PROP_FRAME_COUNT
            )
            != count
        ):
            raise OSError(f"{path} could not be written whole; is the disk full?")
        with temporary.open("ab") as file:
            file.write(_COMMENT_BOX + comment.encode().ljust(_COMMENT_BYTES))


def comment_in(path: Path) -> str:
    """What `open_writer` was given, or nothing for any other video."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_COMMENT_BOX) - _COMMENT_BYTES))
        is_ours = file.read(len(_COMMENT_BOX)) == _COMMENT_BOX
        return file.read().decode("latin-1").rstrip() if is_ours else ""
