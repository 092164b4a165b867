"""A checked list of images, with their labels turned into one set of classes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from pano_models.data import label_files, layouts
from pano_models.data.class_maps import MOST_IDS, class_set, place_among, refuse_near_misses
from pano_models.data.sources import Labels, Sample, Source, find
from pano_models.io import images, provenance
from pano_models.labels import VOID, Classes, are_numbered, check_count

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    classes: tuple[str, ...] = ()
    pixel_counts: tuple[int, ...] = ()  # of each class
    description: str = ""
    content: str = ""  # a digest of all its files
    lacking: tuple[str, ...] = ()  # the last classes, which the model that it was opened for lacks

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, index: int) -> tuple[Image.Image, Labels | None]:
        sample = self.samples[index]
        with images.naming(sample.image):
            image = images.read_rgb(sample.image)
        if sample.label is None:
            return image, None
        ids = label_files.read(sample.label, sample.decode)
        labels = ids if sample.lookup is None else sample.lookup.take(ids)
        if sample.black_is_void:
            labels[~np.asarray(image).any(2)] = VOID
        return image, labels

    def with_labels(self, paths: Sequence[Path]) -> Self:
        return replace(
            self, samples=[Sample(each.image, path) for each, path in zip(self.samples, paths)]
        )

    @property
    def fingerprint(self) -> str:
        """Changes when an image is added, dropped or renamed, or a class's share changes."""
        summary = [each.image.name for each in self.samples], self.classes, self.pixel_counts
        return f"{len(self)} pictures, {hashlib.sha256(ascii(summary).encode()).hexdigest()[:16]}"


def _find_all(
    sources: Sequence[Location] | Location, split: str, labelled: bool, class_map: Location | None
) -> list[Source]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    path = Path(class_map) if class_map else None
    return [find(os.fspath(each), split, labelled, path) for each in listed]


def _common_classes(sources: Sequence[Source], count: int | None = None) -> tuple[str, ...] | None:
    if not (offers := [each.own_classes for each in sources if each.own_classes]):
        return None
    for classes in offers[0]:
        if all(classes in each for each in offers) and count in (None, len(classes)):
            return classes
    if count is not None:
        raise ValueError(
            f"the model has {count} classes without names, but the data has {len(offers[0][0])}"
        )
    raise ValueError(
        "the sources have different classes; choose one set with --classes or --class-map"
    )


def _named(sources: Sequence[Source], names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Where there are no names, or only numbers, the sources' own."""
    if names is None or are_numbered(names):
        names = _common_classes(sources, len(names) if names else None) or names
    if names is not None:
        check_count(len(names))
    return names


def _as_names(classes: Sequence[str] | str | None) -> tuple[str, ...] | None:
    return class_set(classes) if isinstance(classes, str) else tuple(classes) if classes else None


def _unlabelled(sources: Sequence[Source], split: str) -> Dataset:
    description = "; ".join(
        f"{each.root} ({each.layout.name}, {split if each.layout.has_splits(each.root) else 'all'})"
        for each in sources
    )
    samples = [sample for each in sources for sample in each.samples]
    content = provenance.digest(digest for each in sources for digest in each.digests)
    return Dataset(samples, description=description, content=content)


def _labelled(
    sources: Sequence[Source], split: str, names: tuple[str, ...], unnamed: dict[int, str]
) -> Dataset:
    """`unnamed` is what the ids of a source without names mean."""
    samples, counts = [], np.zeros(VOID + 1, np.int64)
    for source in sources:
        lookup = np.full(MOST_IDS, VOID, np.uint8)
        for id, name in (source.meanings or unnamed).items():
            lookup[id] = VOID if (place := place_among(names, name)) is None else place
        if not source.id_counts[lookup != VOID].any():
            raise ValueError(f"no pixel of {source.root} has any of the classes {', '.join(names)}")
        np.add.at(counts, lookup, source.id_counts)
        samples += [sample._replace(lookup=lookup) for sample in source.samples]
    pixel_counts = tuple(counts[: len(names)].tolist())
    whole = _unlabelled(sources, split)
    return replace(whole, samples=samples, classes=names, pixel_counts=pixel_counts)


def open_dataset(
    sources: Sequence[Location] | Location,
    split: str = "train",
    *,
    labelled: bool = True,
    classes: Sequence[str] | str | None = None,
    class_map: Location | None = None,
) -> Dataset:
    """Find and check every sample of one or more folders, each given as DIR or LAYOUT:DIR.

    `classes` are names or a set's name; by default the sources' own. Stored classes that they lack
    become void. Without `labelled`, no label file is ever opened.
    """
    found = _find_all(sources, split, labelled, class_map)
    names = _named(found, _as_names(classes)) if labelled else None
    for source in found:
        source.check(range(len(names) if names else VOID))
    if not labelled:
        return _unlabelled(found, split)
    if names is None:
        largest = max(each.id_counts[:VOID].nonzero()[0].max(initial=0) for each in found)
        names = Classes.numbered(int(largest) + 1).names
    for source in found:
        refuse_near_misses(names, source.meanings or {})
    return _labelled(found, split, names, dict(enumerate(names)))


def _lacking(sources: Sequence[Source], names: tuple[str, ...]) -> tuple[str, ...]:
    """The stored classes that have pixels, and no place among `names`."""
    stored = (
        name
        for each in sources
        for id, name in (each.meanings or {}).items()
        if name and each.id_counts[id]
    )
    lacking = tuple(name for name in dict.fromkeys(stored) if place_among(names, name) is None)
    if len(names) + len(lacking) > VOID:
        raise ValueError(
            f"the model's and the data's classes are more than {VOID} together; choose those to "
            "score with --classes or --class-map"
        )
    return lacking


def open_for_model(
    outputs: Classes,
    sources: Sequence[Location] | Location,
    split: str,
    *,
    classes: Sequence[str] | str | None = None,
    class_map: Location | None = None,
    to_score: bool = True,
) -> Dataset:
    """Labelled images for a trained model. Ids without names are the model's.

    To score it, they have the classes that `classes` or a class map chose. Failing that, they have
    the model's and then all others, so that no labelled pixel is left out. To train it further,
    they have only the model's.
    """
    found, chosen = _find_all(sources, split, True, class_map), _as_names(classes)
    if chosen and are_numbered(outputs.names) and len(chosen) != len(outputs.names):
        raise ValueError(
            f"the model has {len(outputs.names)} classes without names, but the set {len(chosen)}"
        )
    names = chosen if chosen and are_numbered(outputs.names) else _named(found, outputs.names)
    assert names is not None
    unnamed = dict(enumerate(names, int(outputs.zero_is_void)))
    for source in found:
        source.check(range(max(unnamed) + 1))
        refuse_near_misses(names, source.meanings or {})
    if not to_score:
        if chosen not in (None, names):
            raise ValueError(f"the model's classes are {', '.join(names)}, not the set {classes}")
        return _labelled(found, split, names, unnamed)
    if chosen := chosen or _common_classes([each for each in found if each.class_map.classes]):
        return _labelled(found, split, chosen, unnamed)
    lacking = _lacking(found, names)
    return replace(_labelled(found, split, names + lacking, unnamed), lacking=lacking)


def has_split(source: str, split: str) -> bool:
    layout, root = layouts.locate(source, split, True)
    return layout.has_splits(root) and any(layout.find(root, split))
