import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.geometry import Camera, Rig

STORED = Path(__file__).parents[1] / "stored" / "rig.json"
K = [[500, 0, 320], [0, 510, 240], [0, 0, 1]]
FILES = {
    "ros": """image_width: 640
image_height: 480
camera_name: 007
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 320, 0, 510, 240, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.1, 1e-5, 0, 0, 0]}
""",
    "ros_ini": """# oST version 5.0 parameters
[image]
width
640
height
480
[narrow]
camera matrix
500 0 320
0 510 240
0 0 1
distortion
-0.1 1e-5 0 0 0
""",
    "opencv": """%YAML:1.0
---
image_Width: 640
image_Height: 480
Camera_Matrix: !!opencv-matrix
   rows: 3
   cols: 3
   dt: d
   data: [ 5.0e+002, 0., 320., 0.,
       510., 240., 0., 0., 1. ]
dist_coeffs: [-0.1, 1e-5, 0., 0., 0.]
""",
    "opencv_xml": """<?xml version="1.0"?>
<opencv_storage><image_size>640 480</image_size><fisheye_model>0</fisheye_model>
<camera_matrix type_id="opencv-matrix"><rows>3</rows><cols>3</cols><dt>d</dt>
<data>500. 0. 320.
0. 510. 240. 0. 0. 1.</data></camera_matrix>
<dist_coeffs><data>-0.1 1.0e-005 0. 0.</data></dist_coeffs></opencv_storage>
""",
    "kalibr": """cam0:
  camera_model: pinhole
  intrinsics: [500, 510, 320, 240]
  distortion_model: radtan
  distortion_coeffs: [-0.1, 1e-5, 0, 0]
  resolution: [640, 480]
  T_cam_imu: [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
""",
    "kitti": """calib_time: 09-Jan-2012 13:57:47
S_00: 6.4e+02 4.8e+02
K_00: 500 0 320 0 510 240 0 0 1
D_00: -0.1 1e-5 0 0 0
R_00: 1 0 0 0 1 0 0 0 1
T_00: 0 0 0
""",
}
ROTATED = "[[0, 0, -1, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]"
SECOND = FILES["kalibr"].replace("cam0", "cam1").partition("  T_cam_imu")[0]


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "file").write_bytes(text.encode() if isinstance(text, str) else text)
        return Rig.load(tmp_path / "file", **options)

    return load


def edited(**changes):
    document = json.loads(STORED.read_text("utf-8"))
    document["cameras"][0].update(changes)
    return json.dumps(document)


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
@pytest.mark.parametrize(
    "saved",
    [str, lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n"],
    ids=["clean", "windows"],
)
def test_each_format_gives_the_same_camera(load, text, saved):
    (camera,) = load(saved(text)).cameras
    assert (camera.model, camera.size_hw, camera.K.tolist()) == ("pinhole", (480, 640), K)
    assert camera.distortion[:4] == (-0.1, 1e-5, 0, 0)
    assert camera.camera_to_rig[:3, 2].tolist() == [1, 0, 0]


def test_loaded_rigs_are_the_public_classes_and_pickle(tmp_path):
    rig = pickle.loads(pickle.dumps(Rig.load(STORED)))
    assert (type(rig), type(rig[0]), type(Camera.load(STORED))) == (Rig, Camera, Camera)
    rig.resized((4, 8)).save(tmp_path / "rig.json")
    assert Camera.load(tmp_path / "rig.json").size_hw == (4, 8)


def test_version_1_opens_whole_and_survives_saving(tmp_path):
    Rig.load(STORED).save(tmp_path / "rig.json")
    for path in (STORED, tmp_path / "rig.json"):
        camera = Camera.load(path)
        assert (camera.name, camera.size_hw, camera.model) == ("côté", (2, 4), "fisheye")
        assert (camera.max_angle_deg, camera.timestamp, camera.distortion) == (
            95,
            12.5,
            (0.01, -1e-5, 0, 0),
        )
        assert camera.K.tolist() == [[3, 0, 1.5], [0, 3.5, 0.5], [0, 0, 1]]
        assert camera.camera_to_rig[:3, 2:].tolist() == [[0, 0.5], [1, 1], [0, 1.5]]
        assert camera.image.resolve() == STORED.resolve().parent / "pictures/left.png"
        assert camera.mask.tolist() == [[True] * 4, [False, True, True, False]]


@pytest.mark.parametrize(
    "values",
    [
        np.uint8([0, 255]),
        np.uint8([0, 1]),
        np.uint16([0, 65535]),
        np.uint8([[9, 9, 9, 0], [9, 9, 9, 255]]),
    ],
)
def test_mask_files(load, tmp_path, values):
    expected = np.array([[1, 1, 0, 1], [0, 1, 1, 1]])
    Image.fromarray(values[expected]).save(tmp_path / "mask.png")
    assert load(edited(mask="mask.png"))[0].mask.tolist() == expected.astype(bool).tolist()


def test_a_kalibr_chain(load):
    for key in ("T_cn_cnm1", "T_cam_imu"):
        rig = load(f"{FILES['kalibr']}{SECOND}  {key}: {ROTATED}\n", cameras=["cam1", "cam0"])
        assert rig.names == ("cam1", "cam0")
        assert rig["cam1"].camera_to_rig[:3, 2].tolist() == [0, -1, 0]


def test_nuscenes_with_two_calibrations_of_a_camera(load, tmp_path):
    (tmp_path / "sensor.json").write_text('[{"token": "s", "channel": "CAM"}]')
    entries = [
        {
            "token": token,
            "sensor_token": "s",
            "camera_intrinsic": K,
            "rotation": [0.5, -0.5, 0.5, -0.5],
            "translation": [x, 0, 0],
        }
        for x, token in enumerate("ab")
    ]
    with pytest.raises(ValueError, match="tokens with cameras="):
        load(json.dumps(entries), size_hw=(480, 640))
    camera = load(json.dumps(entries), size_hw={"CAM": (480, 640)}, cameras=["b"])["CAM"]
    torch.testing.assert_close(
        camera.camera_to_rig, Camera.from_fov(9, 9, 9, position=(1, 0, 0)).camera_to_rig
    )


FOUR = FILES["opencv"].replace("0., 0., 0.]", "0., 0.]")
BOMB = "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 20))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (FOUR, {}, "with model="),
        (FOUR + "xi: 1.2\n", {"model": "pinhole"}, "'omni'"),
        (FILES["ros"], {"model": "fisheye"}, "describes a pinhole lens"),
        (FILES["ros"], {"size_hw": (240, 320)}, "480x640, not 240x320"),
        (FILES["ros"], {"cameras": ["x"]}, "no camera 'x', only 007"),
        (FILES["ros"].replace("plumb_bob", "fov"), {}, "'fov' is not supported"),
        (FILES["ros"].replace("-0.1", "-0,1"), {}, "should have 5 numbers"),
        (FILES["ros"] + "image_width: 320\n", {}, "given twice"),
        (FILES["kitti"].replace("-0.1", "-0,1"), {}, "D_00 must hold numbers, but has '-0,1'"),
        (FILES["kalibr"] + SECOND, {}, "cam1: T_cn_cnm1 is missing"),
        (
            f"{FILES['kalibr']}{SECOND}  T_cn_cnm1: {ROTATED}\n  T_cam_imu: {np.eye(4).tolist()}",
            {},
            "disagree by 90°",
        ),
        (
            edited(rotation_wxyz=[-0.70710678, 0, 0, 0.70710678]),
            {},
            "rotation_wxyz and camera_to_rig disagree",
        ),
        (edited(rotation_wxyz=[1e308, 0, 0, 0]), {}, "a quaternion of length 1"),
        (edited(model="ftheta"), {}, "'ftheta' is not supported"),
        (edited(distortion=None), {}, "distortion is missing"),
        (edited(mask="absent.png"), {}, "mask: .*absent.png"),
        (edited().replace("max_angle_deg", "max_angle"), {}, "is max_angle_deg meant"),
        (edited().replace('"version": 1', '"version": 2'), {}, "version 2.*upgrade"),
        (edited()[:-9], {}, "cannot be parsed"),
        (edited().encode("utf-16"), {}, "not UTF-8"),
        ("", {}, "not a rig.json"),
        ("[" * 10**5, {}, "nested too deeply"),
        (BOMB, {}, "aliases"),
        (" " * 2**24 + "{}", {}, "larger than 16 MB"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_errors_name_the_file_and_the_cause(load, text, options, message):
    with pytest.raises(ValueError, match=f"file: .*{message}"):
        load(text, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", [*FILES.values(), edited()], ids=[*FILES, "ours"])
def test_damaged_files_load_or_raise_a_value_error(load, text):
    rng, refused = random.Random(0), 0
    scraps = [
        "",
        "0",
        "-",
        "[",
        "]",
        "{}",
        ":",
        "\n",
        '"',
        "1e999",
        "1e-300",
        "nan",
        "null",
        "? [1]\n",
        "\0",
    ]
    for _ in range(150):
        start = rng.randrange(len(text))
        try:
            load(text[:start] + rng.choice(scraps) + text[start + rng.choice([0, 1, 3, 20]) :])
        except ValueError:
            refused += 1
    assert 30 < refused < 150
