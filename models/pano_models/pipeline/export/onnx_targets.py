"""`pano export` for the targets that read ONNX."""

import collections
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pano_kernels import export
from pano_kernels.export import targets
from pano_kernels.export.onnx import graphs
from pano_kernels.export.tensorrt import builder, installation, plugin_library
from pano_models.evaluation import scores
from pano_models.labels import VOID
from pano_models.networks.segmenter import Segmenter
from pano_models.pipeline.export import saved_frame
from pano_models.pipeline.export.destination import prepare
from pano_models.pipeline.export.source import Source
from pano_models.pipeline.graphs import Logits, Pipeline
from pano_models.pipeline.options import ExportOptions
from pano_models.progress import track


def _engine_obstacle(target: targets.Target, options: ExportOptions, plugins: bool) -> str | None:
    try:
        trt = installation.library()
        if installation.target_of(trt).name != target.name:
            return f"{target.name} needs TensorRT {target.tensorrt}"
    except installation.TensorRTUnavailable as error:
        return str(error)
    except ImportError:
        return "TensorRT is not installed"
    if plugins and trt.__name__ == installation.RTX:
        return plugin_library.RTX_REFUSAL
    if plugins and plugin_library.named(options.plugin_library) is None:
        return "its plugins need --plugin-library"
    return (
        None if trt.__name__ == installation.RTX or torch.cuda.is_available() else "there is no GPU"
    )


def write(model: Segmenter, source: Source, wrap: bool, options: ExportOptions) -> Iterator[str]:
    out, target = options.out, targets.named(options.target)
    if out.suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx, got {out}")
    engine = out.with_suffix(".engine")
    if engine.exists() and not out.exists():
        raise ValueError(f"{engine} exists, and is no earlier export; choose another --out")
    found = source.find(options.calibration) if options.calibration else []
    # An export for the DRIVE PX2 may have the same name, and keeps its own two files.
    stem = out if out.with_suffix(".prototxt").exists() else out.with_suffix("")
    stitch_file, frame_file = Path(f"{stem}.stitch"), Path(f"{stem}{saved_frame.SUFFIX}")
    rig = source.stitching
    whole = rig is not None if options.pipeline is None else options.pipeline
    if rig and rig.options.match_exposure and not whole:
        raise ValueError("the C++ runtime cannot match exposure; leave --no-pipeline out")
    if options.plugin_library and not options.plugin_library.is_file():
        raise ValueError(f"--plugin-library: there is no file {options.plugin_library}")
    prepare(out, stitch_file, frame_file)
    if rig and whole:
        module: Logits = Pipeline(model, rig.stitcher, wrap=wrap, **rig.metadata())
    else:
        module = (Pipeline if whole else Logits)(model, wrap=wrap)

    def inputs_of(frames: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if whole:
            return tuple(x.permute(0, 2, 3, 1) for x in frames)
        image = rig.stitcher([x.float() for x in frames]) if rig else frames[0]
        return (model.preprocessing.normalise(image),)

    held_out = found[4::5]
    seen = [job for job in found if job not in held_out]
    agreements = export.to_onnx(
        module,
        inputs_of(source.read(found[0]) if found else source.noise()),
        out,
        target.name,
        precision=options.precision,
        calibration=(inputs_of(source.read(job)) for job in track(seen, "Calibrating"))
        if found
        else None,
        plugins=options.plugins,
        input_names=list(source.frame_sizes) if whole else ["input"],
        output_names=["labels", None] if whole else ["logits"],
    )
    source.write_stitch_file(model, stitch_file)
    saved_frame.write(model, source, wrap, frame_file)
    session, plugins = export.Session(out), plugin_library.needed_by(graphs.read(out))
    yield f"Wrote {out}, for {target.name} in {options.precision}."
    yield from (f"  {spec}" for spec in (*session.inputs, *session.outputs))
    if options.plugins:
        counts = (f"{count} {name}" for name, count in collections.Counter(plugins).items())
        yield f"Plugin nodes: {', '.join(counts) or 'none, since no plugin serves its layers'}."
    yield f"Wrote {stitch_file} and {frame_file}, for the C++ runtime."
    yield f"ONNX Runtime{' and our CPU kernels' * bool(plugins)} against PyTorch:"
    yield from (f"  {each}" for each in agreements)
    if found:
        confusion = torch.stack([
            _confusion(module, session, inputs_of(source.read(job)), source.seen(job))
            for job in track(held_out or seen, "Comparing")
        ]).sum(0)  # fmt: skip
        compared = f"{len(held_out or seen)} {'held-out' if held_out else 'calibration'} images"
        yield from _agreement(scores.Scores(confusion, [*model.classes.names, "void"]), compared)
    yield from _build_or_explain(options, target, bool(plugins))


@torch.no_grad()
def _confusion(
    module: Logits, session: export.Session, inputs: Sequence[Tensor], seen: Tensor
) -> Tensor:
    """Of the file's labels with the float model's, where a camera sees. Void is the last class."""
    ours, (theirs,) = module(*inputs), session.run(list(inputs))
    if isinstance(module, Pipeline):
        expected, actual = ours[0].long(), theirs.long()
    else:
        expected, actual = (module.model.as_labels(each.argmax(1)) for each in (ours, theirs))
    void = len(module.model.classes.names)
    expected, actual = (each.clamp(max=void) for each in (expected, actual))
    return scores.count(actual, expected.masked_fill(~seen, VOID), void + 1)


def _agreement(found: scores.Scores, compared: str) -> Iterator[str]:
    whole = found.whole
    if whole["pixel_accuracy"] is None:
        yield f"No camera saw any of the {compared}, so labels were not compared."
        return
    yield (
        f"Its labels agree with the float model's on {whole['pixel_accuracy']:.2f}% of the pixels "
        f"of {compared}, where a camera sees. By the float model's class, the worst first:"
    )
    classes = {name: each for name, each in whole["classes"].items() if each["pixels"]}
    for name, each in sorted(classes.items(), key=lambda item: item[1]["accuracy"]):
        yield f"  {name}: {each['accuracy']:.2f}% of {each['pixels']:,} pixels"


def _build_or_explain(
    options: ExportOptions, target: targets.Target, plugins: bool
) -> Iterator[str]:
    out, engine = options.out, options.out.with_suffix(".engine")
    obstacle = (
        _engine_obstacle(target, options, plugins) if options.engine else "--no-engine was given"
    )
    if obstacle is None:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as limits:
            built = export.build_engine(out, plugins=options.plugin_library)
        described = installation.describe(installation.library())
        yield " ".join(
            [f"Built {built}, with {described}.", *(str(each.message) for each in limits)]
        )
        return
    stale = f" {engine} is now out of date." if engine.exists() else ""
    yield f"No engine was built, since {obstacle}.{stale} On the target, run:"
    yield f"  {builder.trtexec_line(out, target, options.precision, plugins)}"
