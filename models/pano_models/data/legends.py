"""The files in which datasets and labelling tools name their ids."""

import csv
import json
from pathlib import Path
from typing import NamedTuple

from pano_kernels import text_files
from pano_models.data import label_files
from pano_models.data.class_maps import Meanings, meanings_of


class Legend(NamedTuple):
    meanings: Meanings | None = None
    decode: label_files.Decoder = label_files.indices
    black_is_void: bool = False  # in the image


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in text_files.read(path, str.splitlines) if line.strip()]


def stanford(root: Path) -> Legend:
    path = next(root.glob("assets/semantic_labels.json"), root / "semantic_labels.json")
    with text_files.naming(str(path)):
        names = (str(each).partition("_")[0] for each in text_files.read(path, json.loads))
        meanings = {index: None if name == "<UNK>" else name for index, name in enumerate(names)}
    return Legend(meanings, label_files.numbers_in_colours, black_is_void=True)


def _roboflow_table(path: Path) -> Meanings:
    with text_files.naming(str(path)):
        rows = [row for row in csv.reader(_lines(path), skipinitialspace=True) if any(row)][1:]
        if not rows or any(len(row) < 2 for row in rows):
            raise ValueError("below its header, each line needs an id, a comma and a name")
        return meanings_of(text_files.unique((row[0].strip(), row[1].strip()) for row in rows))


def roboflow(root: Path) -> Legend:
    own = root / "_classes.csv"
    first, *others = [own] if own.exists() else sorted(root.glob(f"*/{own.name}")) or [own]
    meanings = _roboflow_table(first)
    for other in others:
        if _roboflow_table(other) != meanings:
            raise ValueError(f"{first} and {other} name other classes")
    return Legend(meanings)


def labelme(root: Path) -> Legend:
    with text_files.naming(str(path := root / "class_names.txt")):
        return Legend(meanings_of(_lines(path)))


def cvat(root: Path) -> Legend:
    names, colours = [], []
    with text_files.naming(str(path := root / "labelmap.txt")):
        for line in (each for each in _lines(path) if not each.startswith("#")):
            name, _, rest = line.partition(":")
            parts = [each.strip() for each in rest.partition(":")[0].split(",")]
            if len(parts) != 3 or not all(each.isdecimal() and int(each) < 256 for each in parts):
                raise ValueError(f"{line!r:.80} must be a name, a colon and three values to 255")
            red, green, blue = map(int, parts)
            names.append(name.strip())
            colours.append((red, green, blue))
        if len(set(colours)) < max(1, len(colours)):
            raise ValueError("each class needs a colour of its own")
        return Legend(meanings_of(names), label_files.ColourTable(colours))


def listed_stems(root: Path) -> dict[str, set[str]]:
    """VOC's lists of the images in each split, by the split's name in lower case."""
    found = {}
    for path in root.glob("ImageSets/Segmentation/*.txt"):
        with text_files.naming(str(path)):
            found[path.stem.lower()] = set(_lines(path))
    return found
