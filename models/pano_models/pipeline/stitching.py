"""From a rig and its options to a Stitcher for frames of any size."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.geometry import Rig, Stitcher
from pano_kernels.geometry.calibration import MissingOption, own_format
from pano_kernels.geometry.panoramas import PANORAMAS
from pano_models.errors import OptionError
from pano_models.pipeline.options import PANORAMA_OPTIONS, RigOptions
from pano_models.sizes import parse_size

_OPTIONS = {"model": "`lens`", "size_hw": "`calibrated_size` HxW", "cameras": "`cameras`"}
_FILE_OPTIONS = "cameras", "lens", "calibrated_size", "rectified"
_USUAL_SIZES = {"cylinder": "400x2048", "equirectangular": "1024x2048"}
_RESCALE_ADVICE = (
    "add `rescale` if the frames were resized, not cropped, or `rectified` if they were rectified"
)


def _load(options: RigOptions, rig: Rig | None) -> Rig:
    """`rig`, or else the file that the options name."""
    if rig is not None:
        if unused := [name for name in options.changed if name in _FILE_OPTIONS]:
            raise OptionError(f"`{unused[0]}` is for reading a calibration file, not for a Rig")
        return rig
    if options.rig is None:
        raise OptionError("`rig` must name the calibration file")
    size, names = options.calibrated_size, options.cameras
    try:
        return Rig.load(
            options.rig,
            model=options.lens,
            size_hw=parse_size("`calibrated_size`", size) if size else None,
            cameras=[name.strip() for name in names.split(",")] if names else None,
            rectified=options.rectified,
        )
    except MissingOption as error:
        raise OptionError(f"{error.args[0]} with {_OPTIONS[error.args[1]]}") from None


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
        self.rig, self.options, self._device = _load(options, rig), options, device
        self.rig = self.rig.resized(frame_size or {})
        height, width = parse_size("`size`", options.size or _USUAL_SIZES[options.projection])
        self.target = PANORAMAS[options.projection](
            width, height, fov_deg=options.fov, yaw_deg=options.yaw, elevation_deg=options.elevation
        )
        self._advice = _RESCALE_ADVICE
        self._for_sizes = functools.lru_cache(1)(self._build)
        if not options.rescale:  # Wrong options then fail once, not for every frame.
            _ = self.stitcher

    @classmethod
    def of_file(
        cls,
        metadata: Mapping[str, Any],
        options: RigOptions,
        device: torch.device,
        given_rig: Rig | None,
    ) -> "Stitching":
        """What an exported file holds. Options that were given must agree with it."""
        rig, stored = Rig(own_format.cameras_of(metadata["rig"])), metadata["panorama"]
        for name in PANORAMA_OPTIONS:
            given, kept = getattr(options, name), stored[name]
            if given not in (
                getattr(RigOptions, name),
                tuple(kept) if isinstance(kept, list) else kept,
            ):
                raise OptionError(f"the file was exported with `{name}` {kept}")
        if options.rig is not None or given_rig is not None:
            if not _is_same(other := _load(options, given_rig), rig):
                raise ValueError(
                    f"the file was exported for another rig than {options.rig or other}"
                )
            rig = Rig(a.replace(image=b.image) for a, b in zip(rig.cameras, other.cameras))
        stitching = cls(
            RigOptions(**{name: stored[name] for name in PANORAMA_OPTIONS}), device, rig=rig
        )
        stitching._advice = "an exported file's sizes are fixed; export it with --frame-size"
        return stitching

    def metadata(self) -> dict[str, Any]:
        """What `of_file` reads."""
        options = dataclasses.replace(self.options, size="{}x{}".format(*self.target.size_hw))
        panorama = {name: getattr(options, name) for name in PANORAMA_OPTIONS}
        return {"rig": own_format.describe(self.rig.cameras), "panorama": panorama}

    @property
    def stitcher(self) -> Stitcher:
        """For frames of the calibration's sizes."""
        return self._for_sizes(tuple(camera.size_hw for camera in self.rig.cameras))

    def _build(self, sizes: Sequence[Sequence[int]]) -> Stitcher:
        options, cameras = self.options, self.rig.cameras
        changed = {each.name: size for each, size in zip(cameras, sizes) if size != each.size_hw}
        if changed and not options.rescale:
            name, (height, width) = next(iter(changed.items()))
            raise OptionError(
                "the frame of {} is {}x{}, but its calibration is for {}x{}; {}".format(
                    name, height, width, *self.rig[name].size_hw, self._advice
                )
            )
        return self.build(self.rig.resized(changed))

    def build(self, rig: Rig | None = None, **scaling: Any) -> Stitcher:
        options = self.options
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
