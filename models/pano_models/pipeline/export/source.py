"""The images that an exported graph is calibrated and checked on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pano_kernels import export
from pano_kernels.export.runner import TensorSpec
from pano_kernels.geometry import Camera, Stitcher
from pano_models.io import coverage, images, jobs
from pano_models.networks.segmenter import Segmenter
from pano_models.pipeline import calibration
from pano_models.pipeline.stitching import Stitching

_MOST_IMAGES = 125


@dataclasses.dataclass(frozen=True)
class Source:
    """What the graph is fed: one image of `size`, or a rig's frames."""

    size: tuple[int, int]
    stitching: Stitching | None

    @property
    def frame_sizes(self) -> dict[str, tuple[int, int]]:
        if self.stitching is None:
            return {"picture": self.size}  # the name of the graph's input
        return {each.name: each.size_hw for each in self.stitching.rig.cameras}

    def noise(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        specs = (
            TensorSpec(name, (1, 3, *size), torch.uint8) for name, size in self.frame_sizes.items()
        )
        return [spec.noise(generator) for spec in specs]

    def write_stitch_file(self, model: Segmenter, path: Path, margin: int = 0) -> None:
        """An ONNX file's graph holds any margin and any matching of exposure."""
        scaling = dataclasses.asdict(model.preprocessing)
        if self.stitching is None:  # A lookup table that only copies and normalises.
            camera = Camera.from_fov(*self.size[::-1], 60)
            stitcher = Stitcher(camera, camera, antialias=False, **scaling)
        else:
            stitcher = self.stitching.build(**scaling)
            stitcher.exposure = None
        labels = model.as_labels(torch.arange(model.classes.output_count)).tolist()
        export.write_stitch_file(stitcher, labels, path, margin=margin)

    def find(self, folders: Sequence[Path]) -> list[jobs.Job]:
        rig = self.stitching.rig if self.stitching else None
        return calibration.find(folders, rig, _MOST_IMAGES)

    def read(self, job: jobs.Job) -> list[Tensor]:
        frames = []
        for path, size in zip(job.sources, self.frame_sizes.values()):
            with images.naming(path):
                image = images.read_rgb(path)
            if self.stitching and image.size != size[::-1]:
                raise ValueError(
                    f"{path} is {image.height}x{image.width}, and its camera "
                    f"{size[0]}x{size[1]}; "
                    "add --frame-size if the frames were resized, not cropped"
                )
            frames.append(images.as_batch(image.resize(size[::-1], Image.Resampling.BICUBIC)))
        return frames

    def seen(self, job: jobs.Job) -> Tensor:
        """bool [h, w]: what a camera saw of the image that the network gets."""
        if self.stitching:
            return self.stitching.stitcher.valid
        seen = Image.fromarray(coverage.of(images.read_rgb(job.sources[0])))
        return torch.tensor(np.array(seen.resize(self.size[::-1], Image.Resampling.NEAREST)))
