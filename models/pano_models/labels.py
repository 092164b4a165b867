"""What a network's outputs mean."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

VOID = 255

Colour = tuple[int, int, int]

# Cityscapes' train ids, with its colours.
CITYSCAPES: dict[str, Colour] = {
    "road": (128, 64, 128), "sidewalk": (244, 35, 232), "building": (70, 70, 70),
    "wall": (102, 102, 156), "fence": (190, 153, 153), "pole": (153, 153, 153),
    "traffic light": (250, 170, 30), "traffic sign": (220, 220, 0), "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152), "sky": (70, 130, 180), "person": (220, 20, 60),
    "rider": (255, 0, 0), "car": (0, 0, 142), "truck": (0, 0, 70), "bus": (0, 60, 100),
    "train": (0, 80, 100), "motorcycle": (0, 0, 230), "bicycle": (119, 11, 32),
}  # fmt: skip
SYNPASS = (
    "building", "fence", "other", "pedestrian", "pole", "road line", "road", "sidewalk",
    "vegetation", "vehicle", "wall", "traffic sign", "sky", "ground", "bridge", "rail track",
    "guard rail", "traffic light", "static", "dynamic", "water", "terrain",
)  # fmt: skip
CAMVID = (
    "sky", "building", "pole", "road", "sidewalk", "vegetation", "traffic sign", "fence", "car",
    "person", "rider",
)  # fmt: skip
INDOOR = ("ceiling", "chair", "door", "floor", "sofa", "table", "wall", "window")


def _distinct_colour(index: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.75, 1 - index % 3 / 5)
    return round(255 * red), round(255 * green), round(255 * blue)


@dataclass(frozen=True)
class Classes:
    """A name and an RGB colour for each label.

    If `void_output` is set, the network has one more output, at that place, which means label 255.
    With `zero_is_void`, the label files that it learnt from store class n as n + 1.
    """

    names: tuple[str, ...]
    palette: tuple[Colour, ...]
    void_output: int | None = None
    zero_is_void: bool = False

    def __post_init__(self) -> None:
        count = len(self.names)
        check_count(count)
        if not all(isinstance(name, str) for name in self.names):
            raise ValueError(f"class names must be strings, got {self.names}")
        if len(self.palette) != count or not all(
            len(colour) == 3 and all(type(each) is int and 0 <= each <= 255 for each in colour)
            for colour in self.palette
        ):
            raise ValueError(f"the palette needs {count} colours, each three ints from 0 to 255")
        if self.void_output is not None and self.void_output not in range(count + 1):
            raise ValueError(f"void_output must be from 0 to {count}, got {self.void_output}")

    @classmethod
    def named(cls, names: Sequence[str], void_output: int | None = None) -> Self:
        """With Cityscapes' colour for each of its names, and distinct ones for the rest."""
        palette = (CITYSCAPES.get(name, _distinct_colour(i)) for i, name in enumerate(names))
        return cls(tuple(names), tuple(palette), void_output)

    @classmethod
    def numbered(cls, count: int) -> Self:
        check_count(count)
        return cls.named([f"class {index}" for index in range(count)])

    @property
    def output_count(self) -> int:
        return len(self.names) + (self.void_output is not None)


def are_numbered(names: Sequence[str]) -> bool:
    """Whether they only stand in for names."""
    return tuple(names) == Classes.numbered(len(names)).names


def check_count(classes: int) -> None:
    if not isinstance(classes, int) or not 1 <= classes <= VOID:
        raise ValueError(
            f"a model has from 1 to {VOID} classes, since {VOID} is void; got {classes!r}"
        )
