"""Guards the files that an export would replace."""

from pathlib import Path

from pano_kernels.export.onnx import graphs
from pano_kernels.export.stitch_file import MAGIC


def _was_written_by_us(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":
        try:
            return graphs.read(path).producer_name == graphs.PRODUCER
        except ValueError:
            return False
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith(MAGIC) or graphs.PRODUCER.encode() in start


def prepare(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        if not _was_written_by_us(path):
            raise ValueError(f"{path} exists, and is no earlier export; choose another --out")
    paths[0].parent.mkdir(parents=True, exist_ok=True)
