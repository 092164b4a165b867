"""The remaps that are timed: a fisheye camera's image, turned into its part of a cylinder."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import pano_kernels as pk
from harness.case import Case, Contender, plain
from pano_kernels.geometry import Camera, Cylinder
from pano_models.pipeline.op_bench.peers import grid_of

FLOATS = ("float32", "float16")


def opencv():
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    return cv2


def as_array(image):
    """Without a copy, from a channels-last batch of one."""
    return image[0].permute(1, 2, 0).numpy()


def as_batch(array):
    return torch.from_numpy(array).reshape(1, *array.shape[:2], -1).permute(0, 3, 1, 2)


def random_image(normal, batch, channels, size_hw):
    """From 0 to 255, with detail down to eight pixels."""
    coarse = normal(batch, channels, size_hw[0] // 8, size_hw[1] // 8)
    return (128 + 50 * F.interpolate(coarse, size_hw, mode="bicubic")).clamp(0, 255).round()


class Resampling(Case):
    def error(self, output, expected):
        """The share of values that are off by more than rounding and coarser maps explain."""
        return ((output.float() - expected).abs() > self.levels).float().mean()


@dataclass(frozen=True)
class Remap(Resampling):
    channels: int
    size: tuple[int, int]
    out_size: tuple[int, int]
    mode: str = "bilinear"

    levels = 2
    inexact = (("grid_sample", "float16"),)  # Its grid must be float16 too.

    def draw(self, batch, normal):
        image = random_image(normal, batch, self.channels, self.size)
        camera = Camera.from_fov(*self.size[::-1], 100, model="fisheye", pitch_deg=-3)
        cylinder = Cylinder(*self.out_size[::-1], fov_deg=100)
        rays, _ = cylinder.unproject(cylinder.pixel_grid())
        coords, _ = camera.project(rays @ camera.camera_to_rig[:3, :3])
        return {"image": image, "coords": coords[None].float().to(image.device)}

    def flops(self, batch):
        return 8 * batch * self.channels * self.out_size[0] * self.out_size[1]

    def contenders(self):
        contenders = {
            "ours": plain(lambda image, coords: pk.remap(image, coords, mode=self.mode)),
            "grid_sample": Contender(self.with_grid, dtypes=FLOATS),
        }
        if self.channels <= 4:
            for who, fixed in (("opencv", True), ("opencv-float-maps", False)):
                prepare = lambda operands, fixed=fixed: self.with_opencv(operands, fixed)  # noqa: E731
                contenders[who] = Contender(prepare, ("cpu",), backward=False)
        if self.mode == "nearest":
            return {who: each._replace(backward=False) for who, each in contenders.items()}
        return contenders

    def sample(self, image, grid):
        return F.grid_sample(
            image, grid.expand(len(image), -1, -1, -1), self.mode, align_corners=False
        )

    def with_grid(self, operands):
        # The peer is spared the conversion: its "coordinates" are the grid itself.
        ready = grid_of(operands["coords"], self.size).to(operands["image"].dtype)
        slope = 2 / operands["coords"].new_tensor(self.size[::-1])
        return lambda image, coords: self.sample(image, _Substitute.apply(coords, ready, slope))

    def with_opencv(self, operands, fixed):
        cv2, nearest = opencv(), self.mode == "nearest"
        maps = operands["coords"][0].numpy(), None
        if fixed:
            maps = cv2.convertMaps(*maps, cv2.CV_16SC2, nninterpolation=nearest)
        source = as_array(operands["image"].contiguous(memory_format=torch.channels_last))
        how = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
        return lambda image, coords: as_batch(cv2.remap(source, *maps, how))

    def trusted(self, image, coords):
        return self.sample(image.double(), grid_of(coords.double(), self.size))


class _Substitute(torch.autograd.Function):
    """Gives `ready` for free in place of a tensor, of which it is a linear function."""

    @staticmethod
    def forward(ctx, tensor, ready, slope):
        ctx.slope = slope
        return ready.view_as(ready)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None, None


TUNED = {
    "remap3": Remap(3, (1208, 1920), (640, 1138)),
    "nearest1": Remap(1, (1208, 1920), (640, 1138), "nearest"),
}
UNTUNED = {
    "remap3-small": Remap(3, (181, 243), (150, 211)),
    "remap4-x10": Remap(4, (3000, 4100), (2100, 3501)),
    "remap19": Remap(19, (302, 480), (400, 701)),
}
