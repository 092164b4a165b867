"""One folder of a dataset: its samples, found and then checked by reading each."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pano_models.data import label_files, layouts
from pano_models.data.class_maps import CLASS_SETS, MOST_IDS, ClassMap, Meanings
from pano_models.io import images, provenance
from pano_models.labels import VOID
from pano_models.progress import track

Labels = npt.NDArray[np.uint8]

CLASS_MAP_NAME = "classes.yaml"
_FAULTS_SHOWN = 10


class Sample(NamedTuple):
    image: Path
    label: Path | None = None
    lookup: Labels | None = None  # from stored ids to labels; None keeps them
    decode: label_files.Decoder = label_files.indices
    black_is_void: bool = False


class _Summary(NamedTuple):
    digests: list[bytes]
    ids: label_files.Ids = np.zeros(0, int)  # those that occur...
    counts: label_files.Ids = np.zeros(0, int)  # ...and how often


def _read(sample: Sample, known: npt.NDArray[np.bool_]) -> _Summary:
    with images.naming(sample.image):
        size = images.read_rgb(sample.image).size[::-1]
    if sample.label is None:
        return _Summary([provenance.file_digest(sample.image)])
    if not sample.label.exists():
        raise ValueError(f"{sample.image} has no label; {sample.label} is missing")
    ids = label_files.read(sample.label, sample.decode)
    if ids.shape != size:
        raise ValueError("{} is {}x{}, but its image {}x{}".format(sample.label, *ids.shape, *size))
    present = (counts := np.bincount(ids.ravel())).nonzero()[0]
    if len(unknown := present[~known[present]]):
        raise ValueError(
            f"{sample.label} has the unknown id {', '.join(map(str, unknown[:5]))}; a class map "
            "can name it, or make it void"
        )
    digests = [provenance.file_digest(each) for each in (sample.image, sample.label)]
    return _Summary(digests, present, counts[present])


@dataclass
class Source:
    layout: layouts.Layout
    root: Path
    samples: list[Sample]
    class_map: ClassMap = field(default_factory=ClassMap)
    meanings: Meanings | None = None  # None if its ids have no names
    # These are what `check` finds.
    id_counts: label_files.Ids = field(default_factory=lambda: np.zeros(MOST_IDS, np.int64))
    digests: list[bytes] = field(default_factory=list)

    @property
    def own_classes(self) -> list[tuple[str, ...]]:
        """The sets that suit it, the usual one first; none if its ids have no names."""
        mapped = self.class_map
        if mapped.classes:
            return [mapped.classes]
        if self.meanings and (mapped.ids or mapped.rename or not self.layout.class_sets):
            return [tuple(dict.fromkeys(filter(None, self.meanings.values())))]
        return [CLASS_SETS[name] for name in self.layout.class_sets]

    def check(self, unnamed_ids: range) -> None:
        """Reads every file, so that none can stop a run later, or lists those at fault."""
        known = np.zeros(MOST_IDS, bool)
        known[list(self.meanings or [*unnamed_ids, VOID])] = True
        examples, faults = dict[int, Any](), []  # a label file for each id
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
        try:
            readings = [pool.submit(_read, sample, known) for sample in self.samples]
            for sample, future in zip(self.samples, track(readings, f"Checking {self.root.name}")):
                try:
                    summary = future.result()
                except ValueError as error:
                    faults.append(str(error))
                    continue
                self.digests += summary.digests
                self.id_counts[summary.ids] += summary.counts
                examples |= dict.fromkeys(summary.ids.tolist(), sample.label)
        finally:
            pool.shutdown(cancel_futures=True)
        if faults:
            more = [f"and {len(faults) - _FAULTS_SHOWN} more"] * (len(faults) > _FAULTS_SHOWN)
            lines = [f"{self.root} has {len(faults)} faulty samples:", *faults[:_FAULTS_SHOWN]]
            raise ValueError("\n  ".join(lines + more))
        if self.meanings is None:
            with images.naming(self.root):
                label_files.refuse_grey_levels(self.id_counts, examples)


def find(source: str, split: str, labelled: bool, class_map: Path | None) -> Source:
    layout, root = layouts.locate(source, split, labelled)
    if not (paths := sorted(layout.find(root, split))):
        raise ValueError(f"{root} has no images in the split {split!r} of the {layout.name} layout")
    if not labelled:
        return Source(layout, root, [Sample(path) for path in paths])
    class_map = class_map or next(root.glob(CLASS_MAP_NAME), None)
    mapped = ClassMap.load(class_map) if class_map else ClassMap()
    legend = layout.legend(root)
    meanings = mapped.ids or legend.meanings
    if meanings is None and mapped.classes:
        meanings = dict(enumerate(mapped.classes))
    if unknown := set(mapped.rename) - set((meanings or {}).values()):
        raise ValueError(f"{class_map}: rename has {min(unknown)!r}, which is no class of {root}")
    if meanings is not None:
        meanings = {VOID: None} | {
            id: mapped.rename.get(name or "", name) for id, name in meanings.items()
        }
    samples = [
        Sample(path, layout.label_of(root, path), None, legend.decode, legend.black_is_void)
        for path in paths
    ]
    return Source(layout, root, samples, mapped, meanings)
