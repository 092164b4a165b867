"""The stitches that are timed, beside pipelines that do the same from precomputed maps."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import pano_kernels as pk
from harness.case import Contender
from harness.remap_cases import Resampling, as_array, as_batch, opencv, random_image
from pano_kernels.geometry import Camera, Cylinder, Equirectangular, Projection, Rig, Stitcher
from pano_models.pipeline.op_bench.peers import grid_of


def _rig(width, height, views, **others):
    return Rig(
        Camera.from_fov(width, height, fov, yaw_deg=yaw, pitch_deg=pitch, name=str(yaw), **others)
        for yaw, pitch, fov in views
    )


THREE = _rig(1920, 1208, [(0, -15, 100), (-40, 0, 100), (40, 0, 100)], model="fisheye")
# As nuScenes has them.
SIX = _rig(1600, 900, [*((yaw, 0.5, 64.7) for yaw in (0, 56, -55, -109, 111)), (180, 1, 89.4)])
FOUR = _rig(1283, 803, [(yaw, -25, 185) for yaw in (0, 90, 180, 270)], model="fisheye")


@dataclass(frozen=True)
class Stitch(Resampling):
    source: Rig | Projection
    target: Projection
    plain: bool

    @property
    def levels(self):
        """The peers' shrunken frames blur more than an exact footprint does."""
        return 2 if self.plain else 30

    inexact = (("grid_sample", "float16"),)

    @functools.cached_property
    def stitcher(self):
        options = {"blend": "none", "antialias": False} if self.plain else {}
        return Stitcher(self.source, self.target, **options)

    @functools.cached_property
    def maps(self):
        """[cameras, 3 or 5, h, w], out of the lookup table."""
        lut = self.stitcher.cpu().lut
        runs = torch.arange(len(lut.starts) - 1).repeat_interleave(lut.starts.diff())
        dense = torch.zeros(lut.camera_count, len(lut.starts) - 1, *lut.samples.shape[1:])
        dense[lut.cameras, runs] = lut.samples
        return dense.transpose(1, 2).flatten(2)[..., : np.prod(lut.size)].unflatten(2, lut.size)

    @property
    def shrinks(self):
        """For each camera, the whole factor that is nearest to its footprints."""
        if self.maps.shape[1] == 3:
            return [1] * len(self.maps)
        return [round(each[3:, each[2] > 0].median().item()) for each in self.maps]

    def draw(self, batch, normal):
        sources = self.stitcher.sources
        return {
            f"frame{i}": random_image(normal, batch, 3, each.size_hw)
            for i, each in enumerate(sources)
        }

    def flops(self, batch):
        return 24 * batch * self.target.width * self.target.height

    def contenders(self):
        contenders = {"ours": Contender(self.ours), "grid_sample": Contender(self.with_grids)}
        filters = [""] if self.plain else ["-area", "-halving", "-blur"]
        for name in filters:
            for suffix, fixed in (("", True), ("-float-maps", False)):
                prepare = functools.partial(self.with_opencv, name, fixed)
                contenders[f"opencv{name}{suffix}"] = Contender(
                    prepare, ("cpu",), False, ("uint8",)
                )
        return contenders

    def ours(self, operands):
        stitcher = self.stitcher.to(operands["frame0"].device)
        return lambda **frames: stitcher(list(frames.values()))

    def trusted(self, **frames):
        with pk.use_backend("reference"):
            return self.ours(frames)(**frames)

    def with_grids(self, operands):
        """Each camera is pooled, and sampled only in the columns that it serves."""
        first, parts = operands["frame0"], []
        dtype = first.dtype if first.is_floating_point() else torch.float32
        for fields, frame, shrink in zip(self.maps, operands.values(), self.shrinks):
            columns = fields[2].any(0).nonzero()[:, 0]
            covered = [side // shrink * shrink for side in frame.shape[2:]]
            for run in columns.tensor_split((columns.diff() > 1).nonzero()[:, 0] + 1):
                grid = grid_of(fields[:2, :, run].permute(1, 2, 0), covered)[None].to(
                    first.device, dtype
                )
                parts.append(
                    (
                        fields[2][:, run].to(grid),
                        grid,
                        slice(run[0].item(), run[-1].item() + 1),
                        frame,
                    )
                )

        def stitch(**frames):
            pooled = {
                id(frame): F.avg_pool2d(frame.to(dtype), shrink) if shrink > 1 else frame.to(dtype)
                for frame, shrink in zip(frames.values(), shrinks)
            }
            result = torch.zeros(
                len(first), 3, *self.target.size_hw, device=first.device, dtype=dtype
            )
            for weight, grid, columns, frame in parts:
                grid = grid.expand(len(first), -1, -1, -1)
                part = F.grid_sample(
                    pooled[id(frame)], grid, padding_mode="border", align_corners=False
                )
                result[..., columns].addcmul_(part, weight)
            return result.to(first.dtype)

        shrinks = self.shrinks
        return stitch

    def with_opencv(self, filter, fixed, operands):
        """All frames lie in one atlas, as if decoded there for free, so that one remap does it all.

        Filtered frames are written into the atlas, and so are the few blended pixels of the seams.
        """
        cv2 = opencv()
        frames = [
            as_array(each.contiguous(memory_format=torch.channels_last))
            for each in operands.values()
        ]
        factors = {
            "": lambda k: 1,
            "-blur": lambda k: 1,
            "-area": lambda k: k,
            "-halving": lambda k: 2 ** round(np.log2(k)),
        }
        shrinks = [factors[filter](each) for each in self.shrinks]
        sizes = [(frame.shape[0] // k, frame.shape[1] // k) for frame, k in zip(frames, shrinks)]
        tops = np.cumsum([0, *(height for height, _ in sizes)])
        places = torch.stack(
            [
                ((fields[:2].permute(1, 2, 0) + 0.5) / k - 0.5).clamp(
                    torch.zeros(2), torch.tensor(size[::-1]) - 1.0
                )
                + torch.tensor([0, top])
                for fields, k, size, top in zip(self.maps, shrinks, sizes, tops.tolist())
            ]
        )
        weights, cameras = F.pad(self.maps[:, 2], (0, 0, 0, 0, 0, 1)).topk(2, 0)
        layers = places.gather(
            0, cameras.clamp(max=len(places) - 1)[..., None].expand(-1, -1, -1, 2)
        )
        seam, width = weights[1] > 0, max(width for _, width in sizes)
        count = int(seam.sum())
        rows = -(-count // width)

        def listed(values):
            padded = torch.zeros(rows * width, *values.shape[2:])
            padded[:count] = values[seam]
            return padded.unflatten(0, (rows, width)).numpy()

        def ready(coords):
            return cv2.convertMaps(coords, None, cv2.CV_16SC2) if fixed else (coords, None)

        seam_maps = [ready(listed(layer)) for layer in layers if count]
        seam_weights = [listed(weight) for weight in weights]
        main = torch.where(weights[0, ..., None] > 0, layers[0], -9.0)
        main[seam] = torch.stack(
            [torch.arange(count) % width, int(tops[-1]) + torch.arange(count) // width], 1
        ).float()
        main_maps = ready(main.numpy())
        atlas = np.zeros((tops[-1] + rows, width, 3), np.uint8)
        slots = [atlas[top : top + height, :width] for top, (height, width) in zip(tops, sizes)]
        jobs = list(zip(frames, slots, shrinks, self.shrinks))
        for frame, slot, _, _ in jobs:
            slot[:] = frame[: len(slot), : slot.shape[1]]

        def stitch(**_):
            for frame, slot, k, footprint in jobs:
                if filter == "-blur" and footprint > 1:
                    cv2.blur(frame, (footprint | 1,) * 2, slot)
                elif k > 1:
                    frame = frame[: k * len(slot), : k * slot.shape[1]]
                    while filter == "-halving" and len(frame) > 2 * len(slot):
                        frame = cv2.resize(frame, None, None, 0.5, 0.5, cv2.INTER_AREA)
                    cv2.resize(frame, slot.shape[1::-1], slot, interpolation=cv2.INTER_AREA)
            if count:
                sides = [cv2.remap(atlas, *maps, cv2.INTER_LINEAR) for maps in seam_maps]
                cv2.blendLinear(*sides, *seam_weights, atlas[tops[-1] :])
            return as_batch(cv2.remap(atlas, *main_maps, cv2.INTER_LINEAR))

        return stitch


def _both(name, source, target):
    return {f"{name}-plain": Stitch(source, target, True), name: Stitch(source, target, False)}


TUNED = _both("rig3", THREE, Cylinder(2048, 640, fov_deg=180)) | _both(
    "rig6", SIX, Cylinder(2048, 400)
)
UNTUNED = {
    "rig4": Stitch(FOUR, Equirectangular(1333, 377), False),
    "view": Stitch(Equirectangular(8000, 4000), Camera.from_fov(1280, 720, 90, yaw_deg=70), False),
}
