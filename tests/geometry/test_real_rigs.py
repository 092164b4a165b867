"""Real rigs and calibration files, against OpenCV's projections of them."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.geometry import Camera, Cylinder, Equirectangular, Rig, Stitcher

both_rigs = pytest.mark.parametrize("name", ["rig_nuscenes", "rig_fisheye"])


def read(path):
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(path)))).permute(2, 0, 1)[None]


def decibels(image, expected, where=...):
    return 10 * math.log10(
        255**2 / (image.float() - expected)[0].permute(1, 2, 0)[where].square().mean()
    )


@both_rigs
@pytest.mark.parametrize(("key", "distance"), [("infinite", None), ("radius_10m", 10)])
def test_correspondences(shared, name, key, distance):
    """Each camera's image holds its pixels' own coordinates."""
    rig = Rig.load(shared / "data" / name / "rig.json")
    metadata = json.loads((shared / "data" / name / "correspondences.json").read_text())
    options = {
        "blend": "none",
        "antialias": False,
        "distance": distance,
        "centre": metadata["panorama"]["radius_10m_centre"],
    }
    whole = Stitcher(rig, Cylinder(2048, 400), **options)
    assert rig.centre.tolist() == pytest.approx(options["centre"], abs=1e-3)
    for index, camera in enumerate(whole.sources):
        alone = Stitcher(camera, whole.target, **options)
        places = alone(camera.pixel_grid().permute(2, 0, 1)[None].float())[0]
        for point in metadata["points"]:
            (u, v), expected = point["pano_uv"], point[key]
            assert (whole.owner[v, u] == index) == (expected["owner"] == camera.name)
            assert alone.valid[v, u] == (camera.name in expected["source_xy"])
            if alone.valid[v, u]:
                assert places[:, v, u].tolist() == pytest.approx(
                    expected["source_xy"][camera.name], abs=0.001
                )


@both_rigs
def test_expected_cylinders(shared, name):
    rig = Rig.load(shared / "data" / name / "rig.json")
    stitcher = Stitcher(rig, Cylinder(2048, 400), blend="none", antialias=False)
    image = stitcher([read(camera.image) for camera in rig.cameras])
    expected = read(shared / "data" / name / "expected_cylinder.jpg")
    assert min(decibels(image, expected), decibels(image, expected, stitcher.valid)) > 41
    assert (stitcher.owner != read(shared / "data" / name / "expected_owner.png")).sum() <= 2


def test_the_antialiased_cylinder(shared):
    rig = Rig.load(shared / "data/rig_nuscenes/rig.json")
    stitcher = Stitcher(rig, Cylinder(2048, 400), blend="none")
    image = stitcher([read(camera.image) for camera in rig.cameras])
    expected = read(shared / "data/rig_nuscenes/expected_cylinder_antialiased.jpg")
    # The expected image fades to black at the cameras' edges, where ours does not.
    assert decibels(image, expected, slice(95, 290)) > 41


def test_a_real_cube_map_joins(shared):
    sides = {"f": (0, 0), "r": (90, 0), "b": (180, 0), "l": (-90, 0), "u": (0, 90), "d": (0, -90)}
    cube = Rig(
        Camera.from_fov(1024, 1024, 90, yaw_deg=yaw, pitch_deg=pitch, name=name)
        for name, (yaw, pitch) in sides.items()
    )
    faces = {name: read(shared / f"data/panoramas/cube_amsterdam/{name}.jpg") for name in sides}
    sphere = Equirectangular(2048, 1024)
    back = Stitcher(sphere, cube["u"].resized((128, 128)))(Stitcher(cube, sphere)(faces))
    assert decibels(back, torch.nn.functional.avg_pool2d(faces["u"].float(), 8)) > 35


@pytest.mark.parametrize("index", range(11))
def test_the_lens_oracle(shared, index):
    folder = shared / "data/calibration"
    lens = json.loads((folder / "lens_oracle.json").read_text())["lenses"][index]
    options = {"model": "fisheye"} if "rig_fisheye" in lens["file"] else {}
    camera = Camera.load(folder / lens["file"], lens["camera"], **options)
    assert [camera.width, camera.height] == lens["size"]
    rays, pixels = ([each[key] for each in lens["visible"]] for key in ("ray", "pixel"))
    projected, seen = camera.project(rays)
    assert seen.all()
    assert np.abs(projected.numpy() - pixels).max() < 1e-3
    assert np.abs(camera.unproject(pixels)[0].numpy() - rays).max() < 1e-5
    assert not any(camera.project(each["ray"])[1] for each in lens["ghosts"])
    if lens["fold_angle_deg"]:
        assert math.degrees(camera.lens.field) == pytest.approx(lens["fold_angle_deg"], abs=0.15)


def test_rigs_of_other_formats(shared):
    folder = shared / "data/calibration"
    euroc = Rig.load(folder / "kalibr/euroc_camchain_equidistant.yaml")
    assert euroc["cam1"].camera_to_rig[:3, 3].tolist() == pytest.approx([0, -0.11, 0], abs=2e-3)
    raw = Rig.load(folder / "kitti/calib_cam_to_cam.txt")
    rectified = Rig.load(folder / "kitti/calib_cam_to_cam.txt", rectified=True)
    benchmark = Rig.load(folder / "kitti/object_000001.txt", size_hw=(375, 1242))
    for rig in (raw, rectified, benchmark):
        assert [each.camera_to_rig[1, 3] for each in rig.cameras] == pytest.approx(
            [0, -0.537, 0.06, -0.473], abs=3e-3
        )
    assert (raw["02"].size_hw, rectified["02"].size_hw) == ((512, 1392), (375, 1242))
    lyft = Rig.load(folder / "nuscenes_schema/calibrated_sensor.json", size_hw=(1080, 1920))
    yaws = {
        each.name: math.degrees(math.atan2(*each.camera_to_rig[[1, 0], 2].tolist()))
        for each in lyft.cameras
    }
    assert len(yaws) == 7
    assert [yaws[f"CAM_{side}"] for side in ("FRONT", "FRONT_LEFT", "BACK_RIGHT")] == pytest.approx(
        [0, 60, -120], abs=3
    )
    assert all(each.camera_to_rig[2, 1] < -0.95 for each in lyft.cameras)
    for name, count in (("calib5.ini", 5), ("calib8.ini", 8)):
        camera = Camera.load(folder / "ros" / name)
        assert (camera.name, camera.size_hw, len(camera.distortion)) == (
            "mono_left",
            (480, 640),
            count,
        )
        assert Camera.load(folder / "ros" / name, rectified=True).K[0, 0] == 262.927429


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../rig_fisheye/front.yaml", "four distortion coefficients.* with model="),
        ("nuscenes_schema/calibrated_sensor.json", "size.* with size_hw="),
        ("kitti/object_000001.txt", "size_hw="),
        ("kalibr/quad_camchain_omni.yaml", "'omni' is not supported"),
        ("woodscape/front.json", "WoodScape.*radial_poly"),
        ("driveworks/rig_7cam.json", "f-theta"),
        ("nuscenes_schema/sensor.json", "calibrated_sensor.json"),
    ],
)
def test_files_that_need_an_answer_or_are_refused(shared, file, message):
    with pytest.raises(ValueError, match=message):
        Rig.load(shared / "data/calibration" / file)
