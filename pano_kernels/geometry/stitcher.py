"""The module that renders one projection from others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.geometry import correspondence
from pano_kernels.geometry.camera import Camera
from pano_kernels.geometry.constant_buffers import ConstantBuffers
from pano_kernels.geometry.exposure import Exposure
from pano_kernels.geometry.panoramas import Panorama
from pano_kernels.geometry.projection import UNSEEN, Projection
from pano_kernels.geometry.rig import Rig
from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.tracing import proxy_among
from pano_kernels.ops.stitch import LookupTable, Taps, stitch, stitch_labels

Frames = Sequence[Tensor] | Mapping[str, Tensor] | Tensor


class Stitcher(ConstantBuffers):
    """Renders `target` from a rig, a camera or a panorama, through a precomputed lookup table.

    Args:
        blend: "feather" fades between cameras over `feather_deg`. With "none", the camera whose
            axis is nearest owns each pixel.
        antialias: Average all of a pixel's footprint, where the target is the coarser.
        distance: The scene's distance in metres from `centre`, for parallax. None is infinity.
        centre: The scene's middle in rig axes, from which a panorama is seen. By default a target
            camera's own position, or the rig's centre.
        match_exposure: Give each camera a gain, in each frame, that equalises the overlaps.
        mean, std: For each channel. With both, the result is float (image − mean) / std, where
            uint8 frames count from 0 to 1.

    Attributes:
        valid: bool [h, w], true where a source sees the pixel.
        owner: uint8 [h, w], the source with the largest weight there, or 255.
    """

    valid: Tensor
    owner: Tensor
    starts: Tensor
    cameras: Tensor
    samples: Tensor
    affine: Tensor | None

    def __init__(
        self,
        source: Rig | Projection,
        target: Projection,
        *,
        blend: str = "feather",
        antialias: bool = True,
        distance: float | None = None,
        centre: Sequence[float] | None = None,
        feather_deg: float = 4.0,
        match_exposure: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(source, Rig | Projection) or not isinstance(target, Projection):
            raise TypeError(
                "Stitcher: source must be a Rig, Camera or panorama, and target a Camera or "
                f"panorama; got {type(source).__name__} and {type(target).__name__}"
            )
        if blend not in ("feather", "none"):
            raise ValueError(f'Stitcher: blend must be "feather" or "none", got {blend!r}')
        if not 0 <= feather_deg <= 180:
            raise ValueError(f"Stitcher: feather_deg must be from 0 to 180, got {feather_deg}")
        self.target = target
        device = torch.get_default_device()
        with torch.device("cpu"):
            self.sources: Sequence[Projection] = (
                correspondence.limit_fisheye_fields(source) if isinstance(source, Rig) else [source]
            )
            affine = _affine(mean, std)
            scene = _scene(self.sources, target, distance, centre)
            coverages, owner = correspondence.trace(self.sources, target, scene, antialias)
            if not any(len(coverage.pixels) for coverage in coverages):
                raise ValueError(
                    "Stitcher: no source sees any of the target; check the poses and fields of view"
                )
            if blend == "feather" and len(coverages) > 1:
                weights = correspondence.feather_weights(coverages, owner, target, feather_deg)
                owner = correspondence.dominant_source(coverages, weights, target)
            else:
                weights = [
                    (owner.flatten()[each.pixels] == i).float() for i, each in enumerate(coverages)
                ]
            lut = LookupTable.pack(
                correspondence.lut_fields(coverages, weights, target), self.sources[0].wraps
            )
            self.exposure = Exposure(coverages) if match_exposure else None
        self._lut_metadata = lut[3:]
        self.taps: Taps | None = None  # Export sets this on its own copy.
        buffers: dict[str, Any] = {"valid": owner != UNSEEN, "owner": owner, "affine": affine}
        for name, value in {**buffers, **dict(zip(LookupTable._fields[:3], lut))}.items():
            self.add_constant(name, value)
        self.to(device)

    @property
    def lut(self) -> LookupTable:
        return LookupTable(self.starts, self.cameras, self.samples, *self._lut_metadata)

    def forward(self, frames: Frames) -> Tensor:
        """[B, C, h, w] from one uint8 or float [B, C, H, W] for each source, in order or by name.

        The result has the frames' type, and the first one's memory format. Unseen pixels are black.
        """
        if (traced := self._traced(frames)) is not None:
            return traced
        frames = self._ordered_frames(frames, "B, C, H, W")
        gains = None if self.exposure is None else self.exposure(frames)
        if gains is not None and gains.requires_grad:
            frames = [
                each * gain.to(each.dtype).view(-1, 1, 1, 1) for each, gain in zip(frames, gains.T)
            ]
            gains = None
        if self.affine is None:
            return self._blend(frames, gains)
        if frames[0].shape[1] != self.affine.shape[1]:
            raise ValueError(
                f"Stitcher: mean and std are for {self.affine.shape[1]} channels, got "
                f"{frames[0].shape[1]}"
            )
        if frames[0].dtype == torch.uint8:
            return self._blend(frames, gains, self.affine)
        image, (scale, bias) = self._blend(frames, gains), self.affine[..., None, None]
        return (image * (255 * scale) + bias).to(image.dtype)

    def labels(self, label_maps: Frames) -> Tensor:
        """[B, h, w] from one integer [B, H, W] for each source: its owner's label, or 255."""
        maps = [each[:, None] for each in self._ordered_frames(label_maps, "B, H, W")]
        return stitch_labels(maps, self.lut, UNSEEN)

    def labels_from_scores(self, scores: Frames) -> Tensor:
        """int64 [B, h, w]: the best class in the blend of each source's [B, C, H, W], or 255."""
        return self.mask(self._blend(self._ordered_frames(scores, "B, C, H, W")).max(1).indices)

    def mask(self, labels: Tensor) -> Tensor:
        """Labels [..., h, w] that were predicted on the stitched image, with 255 where unseen."""
        if labels.shape[-2:] != self.valid.shape:
            raise ValueError(
                f"Stitcher: labels must end in {list(self.valid.shape)}, got shape "
                f"{list(labels.shape)}"
            )
        return labels.masked_fill(~self.valid, UNSEEN)

    def _traced(self, frames: Frames) -> Any:
        """Under `torch.fx`, this module as one call."""
        listed = [*frames.values()] if isinstance(frames, Mapping) else frames
        if (proxy := proxy_among(*listed if isinstance(listed, Sequence) else [listed])) is None:
            return None
        tracer: Any = proxy.tracer
        return tracer.create_proxy("call_module", tracer.path_of_module(self), (frames,), {})

    def _blend(
        self, frames: Sequence[Tensor], gains: Tensor | None = None, affine: Tensor | None = None
    ) -> Tensor:
        if self.taps is not None:
            return self.taps(frames, gains, affine)
        return stitch(frames, self.lut, gains, affine)

    def _ordered_frames(self, frames: Frames, layout: str) -> list[Tensor]:
        names = [getattr(source, "name", "the panorama") for source in self.sources]
        if isinstance(frames, Mapping):
            if missing := [name for name in names if name not in frames]:
                raise ValueError(f"Stitcher: there is no frame for {', '.join(missing)}")
            frames = [frames[name] for name in names]
        ordered = [frames] if isinstance(frames, Tensor) else list(frames)
        if len(ordered) != len(names):
            raise ValueError(
                f"Stitcher: needs a list with a frame for each of {', '.join(names)}; got "
                f"{len(ordered)}"
            )
        for name, source, frame in zip(names, self.sources, ordered):
            tensors.check_axes("Stitcher", f"the frame of {name}", frame, layout)
            if frame.shape[-2] != source.height or frame.shape[-1] != source.width:
                raise ValueError(_size_mismatch(name, source, frame))
        return ordered


def _size_mismatch(name: str, source: Projection, frame: Tensor) -> str:
    height, width = frame.shape[-2:]
    if frame.dim() == 4 and frame.shape[1:3] == source.size_hw:
        return f"Stitcher: the frame of {name} is [B, H, W, C]; pass frame.permute(0, 3, 1, 2)"
    remedy = f"rig.resized(({height}, {width}))" if isinstance(source, Camera) else "that size"
    return (
        f"Stitcher: the frame of {name} is {height}x{width}, but its calibration is for "
        f"{source.height}x{source.width}; if the frames were resized, not cropped, rescale the "
        f"calibration by building the Stitcher with {remedy}"
    )


def _affine(mean: Sequence[float] | None, std: Sequence[float] | None) -> Tensor | None:
    if mean is None and std is None:
        return None
    if mean is None or std is None or len(mean) != len(std) or not all(each > 0 for each in std):
        raise ValueError(
            f"Stitcher: needs a mean and a positive std for each channel, got {mean} and {std}"
        )
    return torch.tensor(
        [[1 / 255 / s for s in std], [-m / s for m, s in zip(mean, std)]], dtype=torch.float32
    )


def _scene(
    sources: Sequence[Projection],
    target: Projection,
    distance: float | None,
    centre: Sequence[float] | None,
) -> correspondence.Scene:
    if distance is not None and not distance > 0:
        raise ValueError(f"Stitcher: distance must be positive, in metres, got {distance}")
    if centre is None:
        cameras = [
            each
            for each in ([target] if isinstance(target, Camera) else sources)
            if isinstance(each, Camera)
        ]
        point = Rig(cameras).centre if cameras else torch.zeros(3, dtype=torch.float64)
    elif (point := torch.as_tensor(centre, dtype=torch.float64)).shape != (3,):
        raise ValueError(f"Stitcher: centre must be x, y and z, got {centre}")
    panoramas = (each for each in (target, *sources) if isinstance(each, Panorama))
    return correspondence.Scene(
        None if distance == math.inf else distance, point, next(panoramas, None)
    )
