"""From the command's rig options to a Stitcher, and the image that checks a rig."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from pano_kernels.geometry import Camera, Rig, Stitcher
from pano_kernels.geometry.calibration import MissingOption, own_format
from pano_kernels.geometry.panoramas import PANORAMAS
from pano_models.cli.options import RigOptions
from pano_models.labels import Classes
from pano_models.sizes import parse_size

_FLAGS = {"model": "--lens", "size_hw": "--calibrated-size HxW", "cameras": "--cameras"}
_USUAL_SIZES = {"cylinder": "400x2048", "equirectangular": "1024x2048"}
_PANORAMA_OPTIONS = (
    "projection", "size", "fov", "yaw", "elevation", "distance", "blend", "antialias",
    "match_exposure",
)  # fmt: skip


def _load(options: RigOptions) -> Rig:
    if options.rig is None:
        raise ValueError("--rig must name the calibration file")
    size, names = options.calibrated_size, options.cameras
    try:
        return Rig.load(
            options.rig,
            model=options.lens,
            size_hw=parse_size("--calibrated-size", size) if size else None,
            cameras=[name.strip() for name in names.split(",")] if names else None,
            rectified=options.rectified,
        )
    except MissingOption as error:
        raise ValueError(f"{error.args[0]} with {_FLAGS[error.args[1]]}") from None


def _is_same(rig: Rig, other: Rig) -> bool:
    """Sizes and images aside."""
    return rig.names == other.names and all(
        a.model == b.model
        and torch.allclose(a.resized(b.size_hw).K, b.K)
        and torch.allclose(a.camera_to_rig, b.camera_to_rig)
        for a, b in zip(rig.cameras, other.cameras)
    )


class Stitching:
    def __init__(
        self, options: RigOptions, device: torch.device, *, rig: Rig | None = None,
        frame_size: tuple[int, int] | None = None,
    ) -> None:  # fmt: skip
        self.rig, self._options, self._device = rig or _load(options), options, device
        self.rig = self.rig.resized(frame_size or {})
        height, width = parse_size("--size", options.size or _USUAL_SIZES[options.projection])
        self.target = PANORAMAS[options.projection](
            width, height, fov_deg=options.fov, yaw_deg=options.yaw, elevation_deg=options.elevation
        )
        self._for_sizes = functools.lru_cache(1)(self._build)
        if not options.rescale:  # Wrong options then fail once, not for every frame.
            _ = self.stitcher

    @classmethod
    def of_file(
        cls, metadata: Mapping[str, Any], options: RigOptions, device: torch.device
    ) -> "Stitching":
        """What an exported file holds. Options that were given must agree with it."""
        rig, stored = Rig(own_format.cameras_of(metadata["rig"])), metadata["panorama"]
        for name in _PANORAMA_OPTIONS:
            given, kept = getattr(options, name), stored[name]
            if given not in (
                getattr(RigOptions, name),
                tuple(kept) if isinstance(kept, list) else kept,
            ):
                raise ValueError(f"the file was exported with --{name.replace('_', '-')} {kept}")
        if options.rig is not None:
            if not _is_same(given := _load(options), rig):
                raise ValueError(f"the file was exported for another rig than {options.rig}")
            rig = Rig(a.replace(image=b.image) for a, b in zip(rig.cameras, given.cameras))
        return cls(
            RigOptions(**{name: stored[name] for name in _PANORAMA_OPTIONS}), device, rig=rig
        )

    def metadata(self) -> dict[str, Any]:
        """What `of_file` reads."""
        options = dataclasses.replace(self._options, size="{}x{}".format(*self.target.size_hw))
        panorama = {name: getattr(options, name) for name in _PANORAMA_OPTIONS}
        return {"rig": own_format.describe(self.rig.cameras), "panorama": panorama}

    @property
    def stitcher(self) -> Stitcher:
        """For frames of the calibration's sizes."""
        return self._for_sizes(tuple(camera.size_hw for camera in self.rig.cameras))

    def _build(self, sizes: Sequence[Sequence[int]]) -> Stitcher:
        options, cameras = self._options, self.rig.cameras
        changed = {each.name: size for each, size in zip(cameras, sizes) if size != each.size_hw}
        if changed and not options.rescale:
            name, (height, width) = next(iter(changed.items()))
            raise ValueError(
                "the frame of {} is {}x{}, but its calibration is for {}x{}; add --rescale if the "
                "frames were "
                "resized, not cropped, or --rectified if they were rectified".format(
                    name, height, width, *self.rig[name].size_hw
                )
            )
        return self.build(self.rig.resized(changed))

    def build(self, rig: Rig | None = None, **scaling: Any) -> Stitcher:
        options = self._options
        return Stitcher(
            rig or self.rig,
            self.target,
            blend=options.blend,
            antialias=options.antialias,
            distance=options.distance,
            match_exposure=options.match_exposure,
            **scaling,
        ).to(self._device)

    def stitcher_for(self, frames: Sequence[Tensor]) -> Stitcher:
        return self._for_sizes(tuple(tuple(frame.shape[2:]) for frame in frames))

    def outlined(self, panorama: Image.Image, stitcher: Stitcher) -> Image.Image:
        """The panorama with the edge of what each camera sees, and its name."""
        pixels, names = np.array(panorama), []
        colours, centre = Classes.numbered(len(self.rig)).palette, self.rig.centre.tolist()
        for index, (camera, colour) in enumerate(zip(stitcher.sources, colours)):
            assert isinstance(camera, Camera)
            try:
                alone = Stitcher(
                    camera,
                    self.target,
                    antialias=False,
                    distance=self._options.distance,
                    centre=centre,
                )
            except ValueError:
                names.append((f"{camera.name} is not in view", (0, 20 * index), colour))
                continue
            seen = alone.valid.numpy()
            padded = np.pad(
                np.pad(seen, ((2, 2), (0, 0))),
                ((0, 0), (2, 2)),
                "wrap" if self.target.wraps else "constant",
            )
            inner = padded[:-4, 2:-2] & padded[4:, 2:-2] & padded[2:-2, :-4] & padded[2:-2, 4:]
            pixels[seen & ~inner] = colour
            axis = self.target.project(camera.camera_to_rig[:3, 2])[0].numpy()
            places = np.argwhere(seen)[:, ::-1]
            names.append(
                (camera.name, tuple(places[np.abs(places - axis).sum(1).argmin()]), colour)
            )
        image = Image.fromarray(pixels)
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(12, image.width // 100))
        for name, (x, y), colour in names:
            *_, width, height = draw.textbbox((0, 0), name, font)
            corner = (
                max(0, min(x - width / 2, image.width - width)),
                max(0, min(y - height / 2, image.height - height)),
            )
            draw.text(
                corner,
                name,
                "white",
                font,
                stroke_width=2,
                stroke_fill=tuple(each // 2 for each in colour),
            )
        return image
