"""Options that several subcommands share."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")
]


def parse_size(name: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})[xX×]([1-9]\d{0,8})", text)):
        raise ValueError(f"{name} must be HEIGHTxWIDTH, such as 400x2048; got {text!r}")
    return int(match[1]), int(match[2])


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
        for part in (
            inspect.signature(each.annotation).parameters.values()
            if each.name in groups
            else [each]
        )
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


def _calibration(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Rig", **others)


def _panorama(help: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Panorama", **others)


@dataclass(frozen=True)
class RigOptions:
    rig: Annotated[
        Path | None,
        _calibration("Our rig.json, or an OpenCV, ROS, Kalibr, KITTI or nuScenes calibration."),
    ] = None
    cameras: Annotated[str | None, _calibration("The names of those to use, with commas.")] = None
    lens: Annotated[
        Literal["pinhole", "fisheye"] | None,
        _calibration("The lens model, where the file does not say."),
    ] = None
    calibrated_size: Annotated[
        str | None, _calibration("The pictures' size, where the file does not say.", metavar="HxW")
    ] = None
    rectified: Annotated[
        bool, _calibration("The pictures are ROS's or KITTI's rectified ones.", "--rectified")
    ] = False
    rescale: Annotated[
        bool,
        _calibration("The pictures were resized, not cropped, after calibration.", "--rescale"),
    ] = False

    projection: Annotated[Literal["cylinder", "equirectangular"], _panorama("The surface.")] = (
        "cylinder"
    )
    size: Annotated[
        str | None, _panorama("400x2048, or 1024x2048 if equirectangular.", metavar="HxW")
    ] = None
    fov: Annotated[float, _panorama("The horizontal field of view, in degrees.")] = 360
    yaw: Annotated[float, _panorama("Degrees right of forward that the middle looks.")] = 0
    elevation: Annotated[
        tuple[float, float] | None,
        _panorama("Degrees of the bottom and top. By default pixels are square."),
    ] = None
    distance: Annotated[float | None, _panorama("The scene's, in metres. By default infinite.")] = (
        None
    )
    blend: Annotated[Literal["feather", "none"], _panorama("How cameras meet.")] = "feather"
    antialias: Annotated[bool, _panorama("Average each pixel's whole footprint.")] = True
    match_exposure: Annotated[
        bool, _panorama("Level the cameras' brightness.", "--match-exposure")
    ] = False
