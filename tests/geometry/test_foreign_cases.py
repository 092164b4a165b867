"""Calibrations whose less usual fields change the geometry."""

import numpy as np
import pytest
import torch

from pano_kernels.geometry import Camera, Rig
from support.cases import EXPECTED, FOLDER

CASES = EXPECTED["calibration"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_rays_land_where_the_tools_own_formula_puts_them(case):
    rig = Rig.load(FOLDER / case["file"], **case.get("options", {}))
    assert rig.names == tuple(each["name"] for each in case["cameras"])
    for camera, expected in zip(rig.cameras, case["cameras"]):
        assert list(camera.size_hw) == expected["size_hw"]
        pixels, seen = camera.project(expected["rays"])
        assert seen.all()
        assert np.abs(pixels.numpy() - expected["pixels"]).max() < case.get("tolerance_px", 0.01)
        if "camera_to_rig" in expected:
            assert np.abs(camera.camera_to_rig.numpy() - expected["camera_to_rig"]).max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", ["opencv_rational_pole.yml", "opencv_rational_dip.yml"])
def test_roots_that_nearly_cancel_lose_no_pixel(name, dtype):
    camera = Camera.load(FOLDER / CASES[name]["file"])
    smooth = camera.replace(distortion=CASES[name]["coefficients_without_the_common_factor"])
    grid = camera.pixel_grid()[::2].to(dtype)
    rays, seen = camera.unproject(grid)
    assert seen.all()
    assert (camera.project(rays)[0] - grid).abs().max() < 0.01
    assert (smooth.project(rays)[0] - grid).norm(dim=2).max() < 1


@pytest.mark.parametrize("seed", range(24))
def test_any_nearly_common_factor_leaves_the_lens_as_it_was(seed):
    rng = np.random.default_rng(seed)
    root, gap = rng.uniform(0.02, 0.7), rng.choice([-1, 1]) * 10 ** rng.uniform(-7, -4)
    if seed % 2:
        factors = [[1, -1 / each] for each in (root, root * (1 + gap))]
    else:  # a complex pair
        lift = 1 + 10 ** rng.uniform(-5, -2)
        factors = [[1, -2 / each, lift / each**2] for each in (root, root * (1 + gap / 10))]
    above, below = (
        np.pad(np.convolve([1, first], factor), (0, 1))
        for first, factor in zip((0.4, 0.6), factors)
    )
    plain = Camera.from_fov(321, 241, 80, distortion=[0.4, 0, 3e-4, 0, 0, 0.6, 0, 0])
    camera = plain.replace(distortion=[*above[1:3], 3e-4, 0, above[3], *below[1:4]])
    rays, seen = camera.unproject(grid := camera.pixel_grid())
    assert seen.all()
    assert (plain.project(rays)[0] - grid).norm(dim=2).max() < 1


def test_a_true_pole_still_ends_the_field():
    camera = Camera.from_fov(64, 48, 90, distortion=[0, 0, 0, 0, 0, -1, 0, 0])
    assert camera.lens.field == pytest.approx(np.pi / 4)


def test_a_waymo_camera_without_its_pose_is_refused(tmp_path):
    lines = (FOLDER / "calibration/waymo_as_kitti.txt").read_text().splitlines()
    (tmp_path / "c.txt").write_text("\n".join(lines[:-1]))
    with pytest.raises(ValueError, match="Tr_velo_to_cam_4 is missing"):
        Rig.load(tmp_path / "c.txt", size_hw=(1280, 1920))


def test_a_rectified_roi_is_cropped_and_binned_too():
    camera = Camera.load(FOLDER / "calibration/ros_roi_binning.yaml", rectified=True)
    assert camera.size_hw == (400, 640)
    assert camera.project([0.0, 0, 1])[0].tolist() == pytest.approx([328.8, 207.1], abs=0.3)
