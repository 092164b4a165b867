"""Options that several subcommands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from pano_models.pipeline import options
from pano_models.pipeline.options import ExportOptions, RigOptions

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
]
Precision = Annotated[
    options.Precision,
    typer.Option(
        help="int8 is a CPU's fastest. bfloat16 suits a CPU that has it, and float16 a GPU newer "
        "than Pascal."
    ),
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(help="A folder of typical images, or of a rig's frames. int8 needs it."),
]

# Of a repeated option the parser keeps the last. That suits a setting, but would drop an input.
_SINGLE_INPUTS = ("--weights", "--model", "--rig", "--class-map", "--recipe", "--method", "--op")


def refuse_repeats(words: Sequence[str]) -> None:
    given: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""]):
        option, equals, attached = word.partition("=")
        value = attached if equals else following
        if option in _SINGLE_INPUTS:
            first = given.setdefault(option.replace("--method", "--recipe"), value)
            if first != value:
                raise ValueError(f"{option} takes one value, but got {first} and {value}")


def _fields(group: type) -> Iterator[inspect.Parameter]:
    for field in inspect.signature(group).parameters.values():
        shown = _HELP.get(group, {}).get(field.name)
        yield field.replace(annotation=Annotated[field.annotation, shown]) if shown else field


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as options of their own."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation
        for each in parameters
        if dataclasses.is_dataclass(each.annotation)
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{key: values.pop(key) for key in inspect.signature(group).parameters}
            )
        command(**values)

    flat = [
        part.replace(kind=part.KEYWORD_ONLY)
        for each in parameters
        for part in (_fields(each.annotation) if each.name in groups else [each])
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def _calibration(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Rig", **others)


def _panorama(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Panorama", **others)


# How typer shows the fields of the pipeline's options.
_HELP: dict[type, dict[str, Any]] = {
    RigOptions: {
        "rig": _calibration(
            "Our rig.json, or an OpenCV, ROS, Kalibr, KITTI or nuScenes calibration."
        ),
        "cameras": _calibration("The names of those to use, with commas."),
        "lens": _calibration("The lens model, where the file does not say."),
        "calibrated_size": _calibration(
            "The images' size, where the file does not say.", metavar="HxW"
        ),
        "rectified": _calibration("The images are ROS's or KITTI's rectified ones.", "--rectified"),
        "rescale": _calibration(
            "The images were resized, not cropped, after calibration.", "--rescale"
        ),
        "projection": _panorama("The surface."),
        "size": _panorama("400x2048, or 1024x2048 if equirectangular.", metavar="HxW"),
        "fov": _panorama("The horizontal field of view, in degrees."),
        "yaw": _panorama("Degrees right of forward that the middle looks."),
        "elevation": _panorama("Degrees of the bottom and top. By default pixels are square."),
        "distance": _panorama("The scene's, in metres. By default infinite."),
        "blend": _panorama("How cameras meet."),
        "antialias": _panorama("Average each pixel's whole footprint."),
        "match_exposure": _panorama("Level the cameras' brightness.", "--match-exposure"),
    },
    ExportOptions: {
        "out": typer.Option(help="NAME.onnx or, for drive-px2, NAME.prototxt."),
        "target": typer.Option(help="TensorRT 8.6; TensorRT 10, 11 and RTX; or TensorRT 4."),
        "calibration": typer.Option(
            help="A folder of typical images, or of a rig's frames. int8 needs it."
        ),
        "pipeline": typer.Option(
            help="Take uint8 frames, and give labels. On with --rig; without it there, the C++ "
            "runtime stitches."
        ),
        "wrap": typer.Option(help="Give context across the seam. On for a 360° --rig."),
        "frame_size": _calibration(
            "The frames were resized to this after calibration.", metavar="HxW"
        ),
        "engine": typer.Option(help="Build NAME.engine too, if the target's TensorRT is here."),
        "plugins": typer.Option(
            "--plugins", help="Use our TensorRT plugins, which move less data."
        ),
        "plugin_library": typer.Option(
            help="libpano_plugins.so, to build the engine. The default is $PANO_PLUGIN_LIBRARY."
        ),
    },
}

ClassMapFile = Annotated[
    Path | None, typer.Option(help="A YAML file that names or merges the stored ids.")
]


@dataclass(frozen=True)
class RunOptions:
    """Those of `train` and `adapt`. One that is given overrules the recipe."""

    out: Annotated[Path, typer.Option(help="The run's folder. The same command resumes it.")]
    data: Annotated[
        list[str] | None,
        typer.Option(help="Labelled images, as DIR or LAYOUT:DIR. May be repeated."),
    ] = None
    weights: Annotated[str | None, typer.Option(help="The model to start from.")] = None
    val: Annotated[list[str] | None, typer.Option(help="Labelled images to report scores on.")] = (
        None
    )
    class_map: ClassMapFile = None
    steps: Annotated[int | None, typer.Option(help="In all stages together.")] = None
    size: Annotated[str | None, typer.Option(metavar="HxW", help="Of the labelled samples.")] = None
    batch_size: Annotated[int | None, typer.Option(help="In each process.")] = None
    seed: int | None = None
    precision: options.FloatPrecision | None = None
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Any key of the recipe, such as optimiser.lr=1e-4."
        ),
    ] = None
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 500
    workers: Annotated[
        int | None,
        typer.Option(min=0, help="Processes that load images: 4 for a GPU, else none."),
    ] = None
    device: Device = None


def _op(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="One op", **others)


@dataclass(frozen=True)
class OpOptions:
    """Those of `bench` that describe one call of an op."""

    op: Annotated[
        str | None, _op("Such as deform_conv2d, position_attention, remap or upsample_argmax.")
    ] = None
    shapes: Annotated[
        list[str] | None,
        _op("Of a tensor, such as input=1x64x50x256. Repeat it.", "--shape", metavar="NAME=SHAPE"),
    ] = None
    assignments: Annotated[
        list[str] | None,
        _op("Another argument, such as padding=1 or wrap=true.", "--set", metavar="NAME=VALUE"),
    ] = None
    channels_last: Annotated[
        bool, _op("Store feature maps in that memory format.", "--channels-last")
    ] = False
