"""`pano export --target drive-px2`."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from pathlib import Path

import torch

from pano_kernels import export
from pano_kernels.export import caffe, targets
from pano_kernels.export.onnx import graphs
from pano_kernels.export.runner import TensorSpec
from pano_kernels.export.tensorrt import builder
from pano_kernels.files import atomic_write
from pano_models.networks.enet import ENet
from pano_models.networks.segmenter import METADATA_KEY, Segmenter, wrap_margin
from pano_models.pipeline.export import enet_file, saved_frame
from pano_models.pipeline.export.destination import prepare
from pano_models.pipeline.export.source import Source
from pano_models.pipeline.graphs import Logits
from pano_models.pipeline.options import ExportOptions


def write(model: Segmenter, source: Source, wrap: bool, options: ExportOptions) -> Iterator[str]:
    suffixes = ".prototxt", ".caffemodel", ".stitch", ".json", saved_frame.SUFFIX, enet_file.SUFFIX
    stem = options.out.with_suffix("") if options.out.suffix in suffixes else options.out
    if stem.is_dir() or stem.suffix.lower() == ".onnx":
        raise ValueError(
            f"--out must name the files, such as {stem.with_suffix('')}/model.prototxt"
        )
    if options.calibration:
        raise ValueError("--calibration is for ONNX files")
    if source.stitching and source.stitching.options.match_exposure:
        raise ValueError("the C API cannot match exposure")
    paths = [Path(f"{stem}{each}") for each in suffixes]
    description, _, stitch_file, metadata, frame_file, weights_file = paths
    fused = type(model) is ENet
    prepare(*paths)
    height, width = source.size
    margin = wrap_margin(width) if wrap else 0
    x = TensorSpec("input", (1, 3, height, width + 2 * margin), torch.float32)
    with contextlib.ExitStack() as pending:  # No file appears before all are checked.

        def new(path: Path) -> Path:
            return pending.enter_context(atomic_write(path))

        source.write_stitch_file(model, new(stitch_file), margin)
        saved_frame.write(model, source, wrap, new(frame_file))
        own = json.loads(Logits(model, wrap=wrap).export_metadata()[METADATA_KEY])
        content = {"producer": graphs.PRODUCER, **own, "cameras": list(source.frame_sizes)}
        new(metadata).write_text(json.dumps(content, indent=1))
        if fused:
            fused_agreement = enet_file.write(model, new(weights_file))
        agreement = export.to_caffe(
            model, (x.noise(torch.Generator().manual_seed(0)),), description
        )
    if not fused:  # An earlier export's would not suit the new .stitch file.
        paths.pop().unlink(missing_ok=True)
    yield f"Wrote {', '.join(map(str, paths))}, for drive-px2.\n  {x}"
    reader = (
        "OpenCV's Caffe reader"
        if caffe.has_reader()
        else "The layers (OpenCV 4 would read the files too)"
    )
    yield f"{reader} against PyTorch:\n  {agreement}"
    line = builder.trtexec_line(description, targets.named("drive-px2"), "float32")
    yield f"On the board, this builds and times the engine:\n  {line}"
    if fused:
        yield f"The .enet file's layers against PyTorch:\n  {fused_agreement}"
        line = shlex.join(["pano_bench", stitch_file.name, weights_file.name, frame_file.name])
        yield f"On the board, this checks and times our fused kernels, without TensorRT:\n  {line}"
