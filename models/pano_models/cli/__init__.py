"""The `pano` command. Each subcommand imports torch only when it runs."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pano_models.cli.options import (
    Calibration,
    ClassMapFile,
    Device,
    OpOptions,
    Precision,
    RunOptions,
    grouped,
    refuse_repeats,
)
from pano_models.errors import NotOptimizedWarning, is_out_of_memory, with_flags
from pano_models.pipeline.options import MAX_NETWORK_PIXELS, ExportOptions, RigOptions

app = typer.Typer(
    help="Segment 360° imagery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Weights = Annotated[
    str, typer.Option(help="Our file, a published checkpoint, or a hub SegFormer's folder or name.")
]
AnyWeights = Annotated[
    str,
    typer.Option(
        "--weights",
        help="Our file, a published checkpoint, a hub SegFormer's folder or name, an exported "
        "ONNX file, or its engine.",
    ),
]
Inputs = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Images, folders of them, or videos. With --rig: one for each camera, or a folder "
        "that has them under the cameras' names, or none for the rig file's own images.",
        show_default=False,
    ),
]


@app.command("info")
def show_info() -> None:
    """Show versions, the instruction set, the backends, and why any is unavailable."""
    from pano_models.cli.info import describe

    print("\n".join(describe()))


@app.command("demo")
def run_demo(
    out: Annotated[Path, typer.Option(help="The image to write.")] = Path("demo.png"),
    device: Device = None,
) -> None:
    """Stitch and segment a rendered street, and time that beside plain PyTorch."""
    from pano_models.cli import demo
    from pano_models.pipeline import devices

    demo.run(out, devices.choose(device))


@app.command("stitch")
@grouped
def run_stitch(
    *,
    inputs: Inputs = None,
    out: Annotated[Path, typer.Option(help="A folder, or a .png, .jpg or .mp4 file.")],
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Also write NAME.check.png, with each camera outlined and named."
        ),
    ] = False,
    device: Device = None,
    options: RigOptions,
) -> None:
    """Join a rig's images or videos into panoramas."""
    from pano_models.pipeline import devices, stitch

    stitch.run(inputs or [], out, options, check, devices.choose(device))


@app.command("segment")
@grouped
def run_segment(
    *,
    inputs: Inputs = None,
    weights: AnyWeights,
    out: Annotated[Path, typer.Option(help="Where labels/ and overlays/ go.")],
    device: Device = None,
    max_pixels: Annotated[
        int,
        typer.Option(
            min=1, help="A larger image is shrunk for the network. Its labels keep its full size."
        ),
    ] = MAX_NETWORK_PIXELS,
    wrap: Annotated[
        bool | None,
        typer.Option(help="Give context across the seam of a 360° image. On for a 360° --rig."),
    ] = None,
    per_camera: Annotated[
        bool,
        typer.Option("--per-camera", help="Segment each camera of --rig, then stitch the labels."),
    ] = False,
    overlays: Annotated[
        bool, typer.Option(help="--no-overlays writes labels alone, which is faster.")
    ] = True,
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Also write uncertainty/, from black to white.")
    ] = False,
    precision: Precision = "float32",
    calibration: Calibration = None,
    options: RigOptions,
) -> None:
    """Write labels and a colour overlay for each image or video."""
    from pano_models.pipeline import models, segment
    from pano_models.pipeline.predictor import Predictor

    predictor = Predictor(
        weights,
        device=device,
        wrap=wrap,
        per_camera=per_camera,
        uncertainty=uncertainty,
        precision=precision,
        calibration=calibration or None,
        max_pixels=max_pixels,
        **vars(options),
    )
    models.report_agreement(predictor.model)
    segment.run(predictor, inputs or [], out, overlays=overlays)


@app.command("train")
@grouped
def run_train(
    *,
    model: Annotated[str | None, typer.Option(help="A network's name, such as fanet.")] = None,
    recipe: Annotated[
        str, typer.Option(help="A YAML file, or a shipped recipe's name.")
    ] = "default",
    pretrained: Annotated[
        bool | None, typer.Option(help="Start the encoder from ImageNet weights.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="A set, such as cityscapes, outdoor or indoor.")
    ] = None,
    lr: Annotated[float | None, typer.Option(help="The learning rate.")] = None,
    options: RunOptions,
) -> None:
    """Train or fine-tune a model on labelled images."""
    from pano_models.cli import runs
    from pano_models.training import train

    runs.run(
        train,
        recipe,
        options,
        {"model": model, "pretrained": pretrained, "classes": classes, "optimiser.lr": lr},
    )


@app.command("adapt")
@grouped
def run_adapt(
    *,
    target: Annotated[
        list[str] | None, typer.Option(help="Unlabelled panoramas. May be repeated.")
    ] = None,
    recipe: Annotated[
        str,
        typer.Option(
            "--recipe", "--method", help="p2pda, mpa, another shipped recipe or a YAML file."
        ),
    ] = "p2pda",
    modules: Annotated[
        str | None, typer.Option(help="Only these of the recipe's methods, such as sdam,adam.")
    ] = None,
    target_size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Of the panoramas' samples.")
    ] = None,
    options: RunOptions,
) -> None:
    """Adapt a trained model to unlabelled panoramas."""
    from pano_models.adaptation import adapt
    from pano_models.cli import runs

    chosen = (
        None if modules is None else [each.strip() for each in modules.lower().split(",") if each]
    )
    runs.run(
        adapt,
        recipe,
        options,
        {"target": target, "modules": chosen, "target_augment.size": target_size},
    )


@app.command("evaluate")
def run_evaluate(
    weights: AnyWeights,
    data: Annotated[
        list[str], typer.Option(help="Labelled images, as DIR or LAYOUT:DIR. May be repeated.")
    ],
    split: str = "val",
    class_map: ClassMapFile = None,
    classes: Annotated[
        str | None,
        typer.Option(help="The set to score. It also names a model's outputs, if it does not."),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Resize images and labels first.")
    ] = None,
    scales: Annotated[
        str, typer.Option(help="Average the logits over these, such as 0.75,1,1.25.")
    ] = "1",
    flip: Annotated[bool, typer.Option("--flip", help="And over their mirror images.")] = False,
    wrap: Annotated[bool, typer.Option("--wrap", help="Give context across the seam.")] = False,
    direction_offset: Annotated[
        float, typer.Option(help="Degrees to turn the eight directions left.")
    ] = 0,
    plot: Annotated[
        Path | None, typer.Option(help="A PNG for the polar plot of the directions.")
    ] = None,
    max_pixels: Annotated[
        int, typer.Option(min=1, help="An image that is larger at any scale is refused.")
    ] = 8192 * 4096,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    precision: Precision = "float32",
    calibration: Calibration = None,
    device: Device = None,
) -> None:
    """Score a model: IoU and accuracy for each class and each of eight directions."""
    from pano_models.cli import evaluate
    from pano_models.pipeline import devices

    protocol = evaluate.protocol_of(size, scales, flip, wrap, direction_offset, max_pixels)
    evaluate.run(
        weights,
        data,
        split,
        protocol,
        devices.choose(device),
        classes=classes,
        class_map=class_map,
        plot=plot,
        as_json=as_json,
        calibration=calibration,
        precision=precision,
    )


@app.command("export")
@grouped
def run_export(*, weights: Weights, options: ExportOptions, rig: RigOptions) -> None:
    """Write a model for TensorRT, at --size, and check it against PyTorch."""
    from pano_models.pipeline import export

    for line in export.run(weights, options, rig):
        print(line)


@app.command("bench")
@grouped
def run_bench(
    *,
    file: Annotated[
        str | None, typer.Argument(help="An ONNX file, an engine, or weights.", show_default=False)
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="400x2048, unless the file has its own.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each.")] = 2,
    precision: Precision = "float32",
    calibration: Calibration = None,
    device: Device = None,
    report: Annotated[
        Path | None,
        typer.Option("--json", help="Also write the times, the machine and versions to this file."),
    ] = None,
    options: OpOptions,
) -> None:
    """Show the latency on this machine, of a file, of one op, or else of each network."""
    from pano_models.cli import bench
    from pano_models.pipeline import bench_report, devices
    from pano_models.pipeline.bench import Settings
    from pano_models.pipeline.op_bench.request import parse

    if calibration and file is None:
        raise ValueError("--calibration is for a file of weights")
    settings = Settings(size, seconds, precision, devices.choose(device), calibration)
    measure: Callable[[Settings], bench.Report]
    if options.op is not None:
        if file is not None or size is not None:
            raise ValueError("--op takes its sizes from --shape, and no file or --size")
        words = options.shapes or [], options.assignments or []
        request = parse(options.op, *words, precision, options.channels_last)
        measure = functools.partial(bench.of_op, request)
    elif options != OpOptions():
        raise ValueError("--shape, --set and --channels-last need --op")
    else:
        measure = bench.of_networks if file is None else functools.partial(bench.of_file, file)
    if report:
        bench_report.check_destination(report)
    content = measure(settings)
    if report:
        bench_report.write(report, content)


@app.command("street")
def run_street(
    out: Annotated[Path, typer.Option(help="A new folder for pinhole/, panorama/ and rig/.")],
    scenes: Annotated[
        int, typer.Option(min=1, help="To train on. A quarter as many more are for validation.")
    ] = 400,
    height: Annotated[int, typer.Option(min=8, max=2048, help="Of the images.")] = 64,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Render a small synthetic street, with exact labels, to try training and adaptation on."""
    from pano_models.street import write

    write(out, scenes, height, seed)


def _run() -> None:
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if category is NotOptimizedWarning:
                print(f"pano: {message}", file=sys.stderr)
            else:
                show_others(message, category, *where)

        warnings.showwarning = show  # type: ignore[assignment]
        app()


def main() -> None:
    try:
        refuse_repeats(sys.argv[1:])
        _run()
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"pano: {with_flags(error)}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("pano: out of memory; use smaller images or batches")
