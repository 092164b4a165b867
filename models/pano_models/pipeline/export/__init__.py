"""`pano export`. Each writer yields its report, line by line, as it works."""

from collections.abc import Iterator

import torch

from pano_kernels.export import targets
from pano_models.pipeline.export import onnx_targets, px2
from pano_models.pipeline.export.source import Source
from pano_models.pipeline.options import ExportOptions, RigOptions
from pano_models.pipeline.stitching import Stitching
from pano_models.sizes import check_size, parse_size
from pano_models.weights.loader import load_model

_MOST_PIXELS = 4096 * 2048  # The graph is checked unfused, with the whole attention matrix.


def run(weights: str, options: ExportOptions, rig: RigOptions) -> Iterator[str]:
    target = targets.named(options.target)
    target.check_precision(options.precision)
    if options.precision == "int8" and not options.calibration:
        raise ValueError("int8 needs --calibration: a folder of typical images")
    if options.plugins and target.opset is None:
        raise ValueError(f"--plugins is for ONNX files, which {target.name} cannot read")
    if options.plugin_library and not options.plugins:
        raise ValueError("--plugin-library needs --plugins")
    if rig.rescale and not options.frame_size:
        raise ValueError("--rescale needs --frame-size, since the graph's sizes are fixed")
    if rig.rig is None:
        if options.frame_size or set(rig.changed) - {"size"}:
            raise ValueError("--frame-size and the options of the rig and the panorama need --rig")
        source = Source(parse_size("--size", rig.size or "400x2048"), None)
    else:
        size = parse_size("--frame-size", options.frame_size) if options.frame_size else None
        stitching = Stitching(rig, torch.device("cpu"), frame_size=size)
        source = Source(stitching.target.size_hw, stitching)
    check_size("--size", source.size, _MOST_PIXELS)
    wrap = bool(source.stitching and source.stitching.target.wraps)
    write = px2.write if target.opset is None else onnx_targets.write
    wrap = wrap if options.wrap is None else options.wrap
    yield from write(load_model(weights), source, wrap, options)
