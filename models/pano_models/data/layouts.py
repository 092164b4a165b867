"""Where each dataset keeps its images and labels."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pano_models.data import legends
from pano_models.data.class_maps import STORED_IDS
from pano_models.data.legends import Legend
from pano_models.io import images
from pano_models.io.folders import LABEL_ENDINGS, LABEL_FOLDERS, images_in

_USUAL_SPLITS = ("train", "val", "test")
_LONGER_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation")}


@dataclass(frozen=True)
class Layout:
    name: str
    images: str  # a glob, in which {} is a split
    pattern: str  # for an image's path below the root...
    labels: tuple[str, ...]  # ...and what replaces it, to give each path that its label may have
    legend: Callable[[Path], Legend] = lambda root: Legend()
    class_sets: tuple[str, ...] = ()  # the usual one first
    # What {} becomes, if not the split's name.
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    marker: str = "*"  # a glob that must match too

    def has_splits(self, root: Path) -> bool:
        return "{}" in self.images

    def find(self, root: Path, split: str) -> Iterator[Path]:
        for glob in dict.fromkeys(map(self.images.format, self.splits.get(split, [split]))):
            for path in root.glob(glob):
                hidden = any(each.startswith(".") for each in path.relative_to(root).parts)
                if path.suffix.lower() in images.SUFFIXES and not hidden:
                    yield path

    def label_of(self, root: Path, image: Path) -> Path:
        """The first that exists, or else the usual one."""
        relative = image.relative_to(root).as_posix()
        paths = [root / re.sub(self.pattern, each, relative) for each in self.labels]
        return next(filter(Path.exists, paths), paths[0])

    def is_at(self, root: Path, split: str) -> bool:
        return any(root.glob(self.marker)) and any(
            any(self.find(root, each)) for each in (split, *_USUAL_SPLITS)
        )


class _Mixed(Layout):
    """Labels may lie among the images, and `images` is their folder."""

    def find(self, root: Path, split: str) -> Iterator[Path]:
        for name in dict.fromkeys(map(self.images.format, self.splits.get(split, [split]))):
            yield from images_in(root / name) if (root / name).is_dir() else ()


class _Listed(Layout):
    """Pascal VOC's: all images lie together, and any splits are lists of them."""

    def has_splits(self, root: Path) -> bool:
        usual = {name for each in _USUAL_SPLITS for name in self.splits.get(each, [each])}
        return not usual.isdisjoint(legends.listed_stems(root))

    def find(self, root: Path, split: str) -> Iterator[Path]:
        lists, everything = legends.listed_stems(root), super().find(root, split)
        names = lists.keys() & self.splits.get(split, [split.lower()])
        if not names and not self.has_splits(root):
            return everything
        stems, folder = set().union(*(lists[name] for name in names)), root / "JPEGImages"
        return (p for p in everything if p.relative_to(folder).with_suffix("").as_posix() in stems)


def _stored(name: str) -> Callable[[Path], Legend]:
    return lambda root: Legend(STORED_IDS[name])


def _voc(name: str, marker: str, legend: Callable[[Path], Legend]) -> Layout:
    labels = (r"SegmentationClass/\1.png", r"SegmentationClassPNG/\1.png")
    pattern = r"^JPEGImages/(.*)\.\w+$"
    return _Listed(name, "JPEGImages/**/*", pattern, labels, legend, (), _LONGER_NAMES, marker)


def _roboflow(folder: str, marker: str) -> Layout:
    labels = (r"\1_mask.png",)
    return _Mixed(
        "roboflow", folder, r"^(.*)\.\w+$", labels, legends.roboflow, (), _LONGER_NAMES, marker
    )


def _stanford(name: str, folder: str) -> Layout:
    areas, splits = ("1", "2", "3", "4", "5a", "5b", "6"), {}
    for fold, held_out in (
        ("", ("5a", "5b")),
        ("-1", ("5a", "5b")),
        ("-2", ("2", "4")),
        ("-3", ("1", "3", "6")),
    ):
        splits[f"train{fold}"] = tuple(each for each in areas if each not in held_out)
        splits[f"val{fold}"] = splits[f"test{fold}"] = held_out
    return Layout(
        name,
        f"area_{{}}/{folder}/rgb/*_rgb.png",
        r"/rgb/(.*)_rgb\.png",
        (r"/semantic/\1_semantic.png",),
        legends.stanford,
        ("stanford", "indoor"),
        splits,
    )


def _cityscapes(name: str, suffix: str) -> Layout:
    return Layout(
        name,
        "leftImg8bit/{}/*/*_leftImg8bit.png",
        r"leftImg8bit/(.*)_leftImg8bit",
        (rf"gtFine/\1_gtFine_{suffix}",),
        _stored(name),
        ("cityscapes", "outdoor"),
        marker=f"gtFine/*/*/*_{suffix}.png",
    )


def _folders() -> Iterator[Layout]:
    endings = ("", *LABEL_ENDINGS)
    for name in ("images", "img_dir"):
        folders = LABEL_FOLDERS[name]
        labels = tuple(rf"\1{folder}/\2{ending}.png" for folder in folders for ending in endings)
        for glob in (f"{{}}/{name}/**/*", f"{name}/{{}}/**/*", f"{name}/**/*"):
            yield Layout(
                "folder", glob, rf"^((?:[^/]+/)??){name}/(.*)\.\w+$", labels, splits=_LONGER_NAMES
            )


_SCENES = {
    "train": ("0[0-2]???",),
    "val": ("03[01]??", "032[0-4]?"),
    "test": ("032[5-9]?", "03[34]??"),
}

LAYOUTS = (
    _cityscapes("cityscapes", "labelIds"),
    _cityscapes("cityscapes-train-ids", "labelTrainIds"),
    Layout(
        "densepass",
        "leftImg8bit/{}/*/*",
        r"leftImg8bit/(.*?)_?\.\w+$",
        (r"gtFine/\1_labelTrainIds.png",),
        _stored("cityscapes-train-ids"),
        ("cityscapes", "outdoor"),
    ),
    _stanford("stanford-pinhole", "data"),
    _stanford("stanford-pano", "pano"),
    Layout(
        "synpass",
        "img/*/{}/*/*",
        r"^img/(.*)\.\w+$",
        (r"semantic/\1_trainID.png",),
        _stored("synpass"),
        ("synpass", "outdoor"),
    ),
    Layout(
        "structured3d",
        "scene_{}/2D_rendering/*/panorama/full/rgb_rawlight.png",
        "rgb_rawlight",
        ("semantic",),
        _stored("nyu"),
        ("indoor",),
        _SCENES,
    ),
    Layout(
        "camvid",
        "{}/*",
        r"^([^/]+)/(.*)\.\w+$",
        (r"\1annot/\2.png",),
        _stored("camvid"),
        ("camvid",),
        marker="*annot",
    ),
    _roboflow("", "_classes.csv"),
    _roboflow("{}", "*/_classes.csv"),
    _voc("labelme", "class_names.txt", legends.labelme),
    _voc("cvat", "labelmap.txt", legends.cvat),
    *_folders(),
)
UNLABELLED = _Mixed("images", "", "", ())


def locate(source: str, split: str, labelled: bool) -> tuple[Layout, Path]:
    """From DIR, or LAYOUT:DIR."""
    name, _, rest = source.partition(":")
    named = [each for each in LAYOUTS if each.name == name] if rest else []
    root = Path(rest if named else source).expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    found = [each for each in named or LAYOUTS if each.is_at(root, split)] or named
    if sum(each.legend is legends.stanford for each in found) > 1:
        raise ValueError(
            f"{root} has both kinds of image; say stanford-pinhole:{root} or stanford-pano:{root}"
        )
    if not found and labelled:
        names = ", ".join(dict.fromkeys(each.name for each in LAYOUTS if each.name != "folder"))
        raise ValueError(
            f"{root} has neither images/ and labels/, within or around each split, nor the layout "
            f"of {names}"
        )
    return found[0] if found else UNLABELLED, root
