"""Options and their defaults, for Python and the command alike. cli/options.py has their help."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pano_models.errors import OptionError

FloatPrecision = Literal["float32", "bfloat16", "float16"]
Precision = Literal[FloatPrecision, "int8"]
Projection = Literal["cylinder", "equirectangular"]

MAX_NETWORK_PIXELS = 4096 * 2048
# Those that shape the panorama. An exported file stores them under these names.
PANORAMA_OPTIONS = (
    "projection", "size", "fov", "yaw", "elevation", "distance", "blend", "antialias",
    "match_exposure",
)  # fmt: skip


def check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise OptionError(f"`{name}` must be one of {', '.join(get_args(choices))}, got {value!r}")


@dataclass(frozen=True)
class RigOptions:
    rig: Path | None = None
    cameras: str | None = None
    lens: Literal["pinhole", "fisheye"] | None = None
    calibrated_size: str | None = None
    rectified: bool = False
    rescale: bool = False

    projection: Projection = "cylinder"
    size: str | None = None
    fov: float = 360
    yaw: float = 0
    elevation: tuple[float, float] | None = None
    distance: float | None = None
    blend: Literal["feather", "none"] = "feather"
    antialias: bool = True
    match_exposure: bool = False

    def __post_init__(self) -> None:
        check_choice("projection", self.projection, Projection)

    @classmethod
    def from_keywords(cls, **given: Any) -> Self:
        """Also takes sequences, where the command has text such as 400x2048 or front,left."""
        known = [each.name for each in dataclasses.fields(cls)]
        if unknown := given.keys() - known:
            raise TypeError(f"there is no option {min(unknown)}; a rig has {', '.join(known[1:])}")
        for name, separator in (("size", "x"), ("calibrated_size", "x"), ("cameras", ",")):
            if isinstance(value := given.get(name), list | tuple):
                given[name] = separator.join(map(str, value))
            elif value is not None:
                given[name] = str(value)
        if given.get("elevation") is not None:
            given["elevation"] = tuple(given["elevation"])
        return cls(**given)

    @property
    def changed(self) -> list[str]:
        """The names of those that differ from their defaults."""
        fields = dataclasses.fields(self)
        return [each.name for each in fields if getattr(self, each.name) != each.default]


@dataclass(frozen=True)
class ExportOptions:
    out: Path
    target: Literal["gtx1080ti", "modern", "drive-px2"] = "gtx1080ti"
    precision: Literal["float32", "float16", "int8"] = "float32"
    calibration: list[Path] | None = None
    pipeline: bool | None = None
    wrap: bool | None = None
    frame_size: str | None = None
    engine: bool = True
    plugins: bool = False
    plugin_library: Path | None = None
