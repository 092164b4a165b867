"""`pano export` for the targets that read ONNX."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pano_kernels import export
from pano_kernels.export import targets
from pano_kernels.export.tensorrt import builder, installation
from pano_models.evaluation import scores
from pano_models.labels import VOID
from pano_models.networks.segmenter import Segmenter
from pano_models.pipeline.export.destination import prepare
from pano_models.pipeline.export.source import Source
from pano_models.pipeline.graphs import Logits, Pipeline
from pano_models.pipeline.options import ExportOptions
from pano_models.progress import track


def _engine_obstacle(target: targets.Target) -> str | None:
    try:
        trt = installation.library()
        if installation.target_of(trt).name != target.name:
            return f"{target.name} needs TensorRT {target.tensorrt}"
    except installation.TensorRTUnavailable as error:
        return str(error)
    except ImportError:
        return "TensorRT is not installed"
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
    prepare(out)
    if source.stitching:
        module: Logits = Pipeline(
            model, source.stitching.stitcher, wrap=wrap, **source.stitching.metadata()
        )
    else:
        module = (Pipeline if options.pipeline else Logits)(model, wrap=wrap)
    whole = isinstance(module, Pipeline)

    def inputs_of(frames: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(x.permute(0, 2, 3, 1) if whole else model.preprocessing(x) for x in frames)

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
        input_names=list(source.frame_sizes) if whole else ["input"],
        output_names=["labels", None] if whole else ["logits"],
    )
    session = export.Session(out)
    yield f"Wrote {out}, for {target.name} in {options.precision}."
    yield from (f"  {spec}" for spec in (*session.inputs, *session.outputs))
    yield "ONNX Runtime against PyTorch:"
    yield from (f"  {each}" for each in agreements)
    if found:
        confusion = torch.stack([
            _confusion(module, session, inputs_of(source.read(job)), source.seen(job))
            for job in track(held_out or seen, "Comparing")
        ]).sum(0)  # fmt: skip
        compared = f"{len(held_out or seen)} {'held-out' if held_out else 'calibration'} images"
        yield from _agreement(scores.Scores(confusion, [*model.classes.names, "void"]), compared)
    yield from _build_or_explain(options, target)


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


def _build_or_explain(options: ExportOptions, target: targets.Target) -> Iterator[str]:
    out, engine = options.out, options.out.with_suffix(".engine")
    obstacle = _engine_obstacle(target) if options.engine else "--no-engine was given"
    if obstacle is None:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as limits:
            built = export.build_engine(out)
        described = installation.describe(installation.library())
        yield " ".join(
            [f"Built {built}, with {described}.", *(str(each.message) for each in limits)]
        )
        return
    stale = f" {engine} is now out of date." if engine.exists() else ""
    yield f"No engine was built, since {obstacle}.{stale} On the target, run:"
    yield f"  {builder.trtexec_line(out, target, options.precision)}"
