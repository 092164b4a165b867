"""Finds the images in a folder, and tells them from the labels that lie among them."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pano_models.io import images

# A folder of images, and the folders of annotations that datasets and tools put beside it.
LABEL_FOLDERS = {
    "images": ("labels", "masks", "annotations"),
    "img_dir": ("ann_dir",),
    "img": ("semantic",),
    "rgb": ("semantic", "semantic_pretty", "depth", "normal"),
    "leftImg8bit": ("gtFine", "gtCoarse"),
    "JPEGImages": tuple(
        f"Segmentation{kind}{form}"
        for kind in ("Class", "Object")
        for form in ("", "PNG", "Visualization")
    ),
}
# What follows an image's stem in the name of its label.
LABEL_ENDINGS = ("_labelIds", "_labelTrainIds", "_label", "_mask")


def _raise(error: OSError) -> None:
    raise error


def _without_label_folders(names: list[str]) -> list[str]:
    labels = {each for name in names for each in (*LABEL_FOLDERS.get(name, ()), f"{name}annot")}
    return sorted(name for name in names if name not in labels and not name.startswith("."))


def _without_labels(names: list[str]) -> list[str]:
    found = [name for name in names if name.lower().endswith(images.SUFFIXES) and name[0] != "."]
    labels = {f"{name.rpartition('.')[0]}{end}.png" for name in found for end in LABEL_ENDINGS}
    return sorted(name for name in found if name not in labels)


def images_in(folder: Path, skipped: Collection[Path] = ()) -> Iterator[Path]:
    """To any depth, without hidden files, labels, or the folders that are `skipped`."""
    seen = {each.resolve() for each in skipped}
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        real = Path(parent).resolve()
        if real in seen and Path(parent) != folder:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = _without_label_folders(folders)
        yield from (Path(parent, name) for name in _without_labels(files))
