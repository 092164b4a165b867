"""Finds the images and videos to work on, and names their results."""

import collections
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from pano_kernels.geometry import Rig
from pano_models.io import images, videos
from pano_models.io.folders import images_in


class Job(NamedTuple):
    sources: tuple[Path, ...]  # an image or a video, or one for each camera
    name: Path  # of its results, without a suffix
    is_named: bool = True  # after its sources; else the name is ours to choose

    @property
    def is_video(self) -> bool:
        return videos.is_video(self.sources[0])

    def result(self, folder: Path, suffix: str = "") -> Path:
        return folder / f"{self.name}{suffix}"


def _named(sources: Sequence[tuple[Path, ...]], base: Path | str) -> list[Job]:
    """After each first source, below `base`."""
    names = [each[0].relative_to(base).with_suffix("") for each in sources]
    counts = collections.Counter(str(name).casefold() for name in names)
    jobs: dict[Path, Job] = {}
    for each, name in zip(sources, names):
        if counts[str(name).casefold()] > 1:  # a.jpg beside a.png
            name = name.with_name(each[0].name)
        if name in jobs:
            raise ValueError(
                f"{each[0]} and {jobs[name].sources[0]} would share the result {name}.png; rename "
                "one"
            )
        jobs[name] = Job(each, name)
    clips = {job.name: job for job in jobs.values() if job.is_video}
    for job in jobs.values():
        if job.name.parent in clips:
            raise ValueError(
                f"{job.sources[0]} and {clips[job.name.parent].sources[0]} would share a folder; "
                "rename one"
            )
    return list(jobs.values())


def single(inputs: Sequence[Path], skipped: Collection[Path]) -> list[Job]:
    """Results keep the images' folders, below the one that all inputs share."""
    if not inputs:
        raise ValueError("name some images, folders or videos")
    roots = [Path(os.path.abspath(each)) for each in inputs]
    found = dict.fromkeys(
        path for root in roots for path in (images_in(root, skipped) if root.is_dir() else [root])
    )
    if not found:
        raise ValueError(
            f"there are no images in {', '.join(map(str, inputs))}; a video must be named itself"
        )
    base = os.path.commonpath([root if root.is_dir() else root.parent for root in roots])
    return _named([(path,) for path in found], base)


def _is_named(path: Path, name: str) -> bool:
    return name.casefold() in (path.name.casefold(), path.stem.casefold())


def _for_each_camera(rig: Rig, inputs: Sequence[Path]) -> list[Path]:
    advice = (
        f"give an image, folder or video for each of {', '.join(rig.names)}, or one folder that "
        "has them under those names"
    )
    if not inputs:
        if len(own := [each.image for each in rig.cameras if each.image]) < len(rig):
            raise ValueError(f"the rig names no images of its own; {advice}")
        return own
    if len(inputs) == 1 < len(rig) and inputs[0].is_dir():
        suffixes = images.SUFFIXES + videos.SUFFIXES
        inside = [
            each for each in inputs[0].iterdir() if each.is_dir() or each.suffix.lower() in suffixes
        ]
        matches = [
            [
                path
                for path in inside
                if _is_named(path, each.name) or (each.image and path.name == each.image.name)
            ]
            for each in rig.cameras
        ]
        for name, each in zip(rig.names, matches):
            if len(each) != 1:
                raise ValueError(f"{inputs[0]} has {len(each)} entries named {name}; {advice}")
        return [each[0] for each in matches]
    if len(inputs) != len(rig):
        raise ValueError(f"got {len(inputs)} inputs; {advice}")
    # A shell's * sorts by the alphabet, so names count for more than order.
    owners = [_camera_in_name(path, rig.names) for path in inputs]
    if set(owners) == set(rig.names):
        return [inputs[owners.index(name)] for name in rig.names]
    for path, owner, name in zip(inputs, owners, rig.names):
        if owner not in (None, name) and _is_named(path, str(owner)):
            raise ValueError(f"{path} is in the place of camera {name}; {advice}")
    return list(inputs)


def _camera_in_name(path: Path, names: Sequence[str]) -> str | None:
    """The longest that stands as a word in the file's name."""
    found = [
        name
        for name in names
        if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", path.name, re.I)
    ]
    return max(found, key=len, default=None)


def _in_counting_order(path: Path) -> list[tuple[int, str]]:
    return [
        (int(part), "") if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", str(path))
    ]


def of_rig(rig: Rig, inputs: Sequence[Path], skipped: Collection[Path]) -> list[Job]:
    """A job for each instant, or one for a set of videos."""
    sources = _for_each_camera(rig, inputs)
    if len({(each.is_dir(), videos.is_video(each)) for each in sources}) > 1:
        raise ValueError(f"{', '.join(map(str, sources))} must all be images, folders or videos")
    if not sources[0].is_dir():
        stems = {each.stem for each in sources}
        name = Path(sources[0].stem if len(stems) == 1 else "panorama")
        return [Job(tuple(sources), name, len(stems) == 1)]
    lists = [sorted(images_in(folder, skipped), key=_in_counting_order) for folder in sources]
    names = [
        {path.relative_to(folder).with_suffix("") for path in each}
        for folder, each in zip(sources, lists)
    ]
    for folder, paths, own in zip(sources, lists, names):
        if len(paths) != len(lists[0]) or not paths:
            raise ValueError(
                f"{folder} has {len(paths)} images and {sources[0]} {len(lists[0])}; each "
                "instant needs one in each"
            )
        # Names that mostly agree count frames. Others, such as timestamps, pair up by their order.
        if len(own) / 2 < len(own & names[0]) < len(own):
            raise ValueError(
                f"{folder} has {min(own - names[0])}, which {sources[0]} lacks; the frames would "
                "be out of step"
            )
    return _named(list(zip(*lists)), sources[0])
