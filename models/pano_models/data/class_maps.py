"""What a dataset's stored ids mean, and which of a model's classes each becomes."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pano_kernels import text_files
from pano_models.labels import CAMVID, CITYSCAPES, INDOOR, SYNPASS

Meanings = Mapping[int, str | None]  # None is void

MOST_IDS = 2**16
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)

CLASS_SETS: dict[str, tuple[str, ...]] = {
    "cityscapes": tuple(CITYSCAPES),
    "outdoor": (*list(CITYSCAPES)[:12], "car"),
    "synpass": SYNPASS,
    "stanford": (
        "beam", "board", "bookcase", "ceiling", "chair", "clutter", "column", "door", "floor",
        "sofa", "table", "wall", "window",
    ),
    "indoor": INDOOR,
    "camvid": CAMVID,
}  # fmt: skip

# Where a name goes when the classes lack it.
_BROADER = {
    **dict.fromkeys(("rider", "pedestrian"), "person"),
    **dict.fromkeys(("truck", "bus", "motorcycle", "bicycle", "vehicle"), "car"),
    "road line": "road",
}

_CITYSCAPES = dict.fromkeys(range(34)) | dict(zip(_CITYSCAPES_IDS, CITYSCAPES))
# WildDash 2 goes on from Cityscapes' ids to 80. Its authors' label policy counts these among
# Cityscapes' classes, and the rest among those that are void there.
_WILDDASH_IDS = {
    "road": (38, 41, 43, 61, 64, 70, 74, 75, 76, 79), "sidewalk": (52, 65, 77, 80), "wall": (56,),
    "pole": (45, 46), "terrain": (78,), "rider": (47, 48, 49), "car": (35,), "truck": (34,),
    "motorcycle": (58,),
}  # fmt: skip

STORED_IDS: dict[str, Meanings] = {
    "cityscapes": _CITYSCAPES,
    "wilddash": dict.fromkeys(range(81))
    | _CITYSCAPES
    | {id: name for name, ids in _WILDDASH_IDS.items() for id in ids},
    "cityscapes-train-ids": dict(enumerate(CITYSCAPES)),
    "synpass": dict(enumerate((None, *SYNPASS))),
    "nyu": dict.fromkeys(range(41)) | dict(zip((22, 5, 8, 2, 6, 7, 1, 9), INDOOR)),
    "camvid": dict(enumerate((*CAMVID, None))),
}


def class_set(name: str) -> tuple[str, ...]:
    if name not in CLASS_SETS:
        raise ValueError(f"there is no class set {name!r}; choose from {', '.join(CLASS_SETS)}")
    return CLASS_SETS[name]


def place_among(classes: tuple[str, ...], name: str | None) -> int | None:
    for each in (name, _BROADER.get(name or "")):
        if each in classes:
            return classes.index(each)
    return None


def refuse_near_misses(classes: tuple[str, ...], meanings: Meanings) -> None:
    """A misspelt name would otherwise become void, and its class never be learnt."""
    places = {name: place_among(classes, name) for name in meanings.values() if name}
    unused = {
        each.casefold(): each for index, each in enumerate(classes) if index not in places.values()
    }
    for name in (name for name, place in places.items() if place is None):
        for close in difflib.get_close_matches(name.casefold(), unused, 1, 0.85):
            raise ValueError(
                f"the data's {name!r} is not the class {unused[close]!r}; rename it in a class "
                "map, to that or to void"
            )


@dataclass(frozen=True)
class ClassMap:
    """A user's file. Each part is optional."""

    ids: Meanings | None = None
    rename: Mapping[str, str | None] = field(default_factory=dict)
    classes: tuple[str, ...] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        with text_files.naming(str(path)):
            document = text_files.read(path)
            if isinstance(document, list) or (
                isinstance(document, dict) and all(map(str.isdecimal, document))
            ):
                document = {"ids": document}
            if not isinstance(document, dict) or set(document) - {"ids", "rename", "classes"}:
                raise ValueError(
                    "a class map is a list of names, or maps ids to names, or has the keys ids, "
                    "rename and classes"
                )
            ids, rename, classes = (document.get(key) for key in ("ids", "rename", "classes"))
            if not isinstance(rename, dict | None):
                raise ValueError("rename must map names to names")
            return cls(
                None if ids is None else meanings_of(ids),
                {old: _name(new) for old, new in (rename or {}).items()},
                None if classes is None else _classes(classes),
            )


def _name(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise ValueError(f"a class's name must be text, got a {type(value).__name__}")
    return None if value is None or value.lower() in ("void", "ignore") else value


def meanings_of(value: Any) -> Meanings:
    """From a list of names, a mapping from ids to names, or a key of `STORED_IDS`."""
    if isinstance(value, str):
        if value not in STORED_IDS:
            raise ValueError(f"ids must map ids to names, or be one of {', '.join(STORED_IDS)}")
        return STORED_IDS[value]
    pairs = [
        (str(key), name)
        for key, name in (enumerate(value) if isinstance(value, list) else value.items())
    ]
    for key, _ in pairs:
        if not key.isdecimal() or int(key) >= MOST_IDS:
            raise ValueError(f"an id must be a whole number below {MOST_IDS}, got {key!r}")
    return {int(key): _name(name) for key, name in sorted(pairs, key=lambda pair: int(pair[0]))}


def _classes(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return class_set(value)
    if not isinstance(value, list) or len(
        names := dict.fromkeys(filter(None, map(_name, value)))
    ) != len(value):
        raise ValueError("classes must list different names, none of them void")
    return tuple(names)
