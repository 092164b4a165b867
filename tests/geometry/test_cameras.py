import math

import numpy as np
import pytest
import torch

from pano_kernels.geometry import Camera, Cylinder, Equirectangular, Rig, Stitcher

K = [[300, 0, 321.5], [0, 310, 236.25], [0, 0, 1]]
LENSES = {
    "ideal": ("pinhole", []),
    "folding": ("pinhole", [-0.37, 0.2, 0.002, -0.001, -0.07]),
    "tangential": ("pinhole", [0, 0, 0.02, -0.01]),
    "rational": ("pinhole", [0.6, 0.05, 0.001, 0.002, 0.002, 0.9, 0.1, 0.001]),
    "pole": ("pinhole", [0, 0, 0, 0, 0, -0.4, 0, 0]),
    "equidistant": ("fisheye", []),
    "folding_fisheye": ("fisheye", [-0.04, 0.02, -0.03, 0.001]),
}
CAMERAS = {
    name: Camera(640, 480, K, model=model, distortion=terms)
    for name, (model, terms) in LENSES.items()
}
every_camera = pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)


def sphere(count=200_000):
    rays = torch.randn(count, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return rays / rays.norm(dim=1, keepdim=True)


@every_camera
def test_projection_is_opencvs(camera):
    cv2 = pytest.importorskip("cv2")
    rays = sphere(5000)
    pixels, seen = camera.project(3 * rays)
    terms = np.array([*camera.distortion, *[0] * 8][: 4 if camera.model == "fisheye" else 8], float)
    project = cv2.fisheye.projectPoints if camera.model == "fisheye" else cv2.projectPoints
    expected = project(rays[seen, None].numpy(), np.zeros(3), np.zeros(3), camera.K.numpy(), terms)[
        0
    ]
    assert seen.sum() > 300
    assert np.abs(pixels[seen].numpy() - expected[:, 0]).max() < 1e-8


@every_camera
def test_each_seen_ray_comes_back_so_there_are_no_ghosts(camera):
    rays = sphere()
    pixels, seen = camera.project(rays)
    back, exists = camera.unproject(pixels[seen])
    assert exists.float().mean() > 0.9999
    assert (back - rays[seen])[exists].abs().max() < 1e-7


@every_camera
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 0.01)], ids=str
)
def test_each_pixel_comes_back(camera, dtype, tolerance):
    pixels = camera.pixel_grid()[1:-1:3, 1:-1:3].to(dtype)
    rays, exists = camera.unproject(pixels)
    assert rays.dtype == dtype
    assert exists.all() == (
        camera is not CAMERAS["folding"] and camera is not CAMERAS["folding_fisheye"]
    )
    assert not rays[~exists].any()
    assert (camera.project(rays)[0] - pixels)[exists].abs().max() < tolerance


def test_a_fisheye_sees_behind_itself():
    camera = Camera.from_fov(1001, 1001, 240, model="fisheye")
    angle = math.radians(110)
    pixels, seen = camera.project(
        [[math.sin(angle), 0, math.cos(angle)], [0, 0, -1], [0, 0, 0], [0, 0, 2]]
    )
    assert seen.tolist() == [True, False, False, True]
    assert pixels[[0, 3]].flatten().tolist() == pytest.approx(
        [500 + 1001 * 110 / 240, 500, 500, 500]
    )
    assert not camera.replace(max_angle_deg=100).project([math.sin(angle), 0, math.cos(angle)])[1]


@every_camera
def test_projection_is_differentiable(camera):
    rays = torch.tensor([[0.0, 0, 1], [0.3, -0.2, 1]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda rays: camera.project(rays)[0], rays)
    pixels = torch.tensor([[300.0, 200]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda pixels: camera.unproject(pixels)[0], pixels)


def test_poses_turn_right_tilt_up_and_roll_clockwise():
    def axes(**angles):
        return Camera.from_fov(8, 8, 60, **angles).camera_to_rig[:3, :3].T.round().tolist()

    assert axes() == [[0, -1, 0], [0, 0, -1], [1, 0, 0]]
    assert axes(yaw_deg=90)[2] == [0, -1, 0]
    assert axes(pitch_deg=90)[2] == [0, 0, 1]
    assert axes(roll_deg=90)[0] == [0, 0, -1]


def test_resizing_keeps_the_images_edges_and_the_mask():
    mask = torch.ones(480, 640)
    mask[101, 333] = 0
    camera = CAMERAS["rational"].replace(mask=mask)
    small = Rig([camera]).resized((120, 320))["camera"]
    corners = small.unproject([[-0.5, -0.5], [319.5, 119.5]])[0]
    torch.testing.assert_close(corners, camera.unproject([[-0.5, -0.5], [639.5, 479.5]])[0])
    assert (~small.mask).nonzero().tolist() == [[25, 166]]
    assert camera.project(camera.unproject([[333, 101], [335, 101]])[0])[1].tolist() == [
        False,
        True,
    ]


@every_camera
def test_undistortion_keeps_the_whole_frame_and_no_more(camera):
    ideal = camera.undistorted()
    rays, exists = camera.unproject(camera.pixel_grid())
    pixels, _ = ideal.project(rays[exists])
    low, high = pixels.aminmax(dim=0)
    margins = torch.stack([low, torch.tensor([639, 479]) - high])
    assert -1e-3 < margins.min() < 8  # Near a fold, one pixel spans many.
    assert Stitcher(camera, ideal).valid[240, 320]


def test_undistortion_straightens_lines_as_opencv_does():
    cv2 = pytest.importorskip("cv2")
    camera = CAMERAS["rational"]
    ideal, image = camera.undistorted(), torch.rand(1, 1, 480, 640)
    maps = cv2.initUndistortRectifyMap(
        camera.K.numpy(),
        np.array(camera.distortion),
        None,
        ideal.K.numpy(),
        (640, 480),
        cv2.CV_32FC1,
    )
    undistort = Stitcher(camera, ideal, antialias=False)
    expected = cv2.remap(image[0, 0].numpy(), *maps, cv2.INTER_LINEAR)
    assert 0.3 < undistort.valid.float().mean() < 0.9
    assert (undistort(image)[0, 0] - torch.from_numpy(expected))[undistort.valid].abs().max() < 0.04


def test_the_panoramas_formulas():
    u, v = 1500, 30
    azimuth, height = ((u + 0.5) / 2048 - 0.5) * math.tau, (200 - v - 0.5) / (2048 / math.tau)
    ray = [math.cos(azimuth), -math.sin(azimuth), height]
    assert Cylinder(2048, 400).project(ray)[0].tolist() == pytest.approx([u, v])
    pixels, seen = Equirectangular(360, 180).project([[0, 0, 1], [0, -1, 0], [1, 0, -1]])
    assert pixels.flatten().tolist() == pytest.approx([179.5, -0.5, 269.5, 89.5, 179.5, 134.5])
    assert seen.all()
    part = Cylinder(90, 50, fov_deg=90, yaw_deg=180, elevation_deg=(0, 45))
    pixels, seen = part.project([[-1, 0, 0.5], [1, 0, 0.5], [-1, 0, -0.1]])
    assert pixels[0].tolist() == pytest.approx([44.5, 24.5])
    assert seen.tolist() == [True, False, False]
    torch.testing.assert_close(
        part.project(part.unproject(part.pixel_grid())[0])[0], part.pixel_grid()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Camera(640, 480, np.transpose(K)), "K must be"),
        (lambda: Camera(640, 480, np.full((3, 3), np.nan)), "finite"),
        (lambda: Camera(640.5, 480, K), "width must be a whole number"),
        (lambda: Camera(2**14, 2**14, K), "limit"),
        (lambda: Camera(640, 480, K, model="omni"), "'omni' is not supported"),
        (lambda: Camera(640, 480, K, distortion=[0.1] * 12), "thin-prism"),
        (lambda: Camera(640, 480, K, model="fisheye", distortion=[0.1] * 5), "k1 k2 k3 k4"),
        (lambda: Camera(640, 480, K, camera_to_rig=np.diag([1, 1, -1, 1])), "rotation"),
        (lambda: Camera(640, 480, K, mask=np.ones((640, 480))), r"mask must be \[480, 640\]"),
        (lambda: Camera.from_fov(8, 8, 180), "fov_deg"),
        (lambda: CAMERAS["ideal"].project([1, 2]), r"rays must be \[..., 3\]"),
        (lambda: Rig([CAMERAS["ideal"]] * 2), "a name of its own"),
        (lambda: Cylinder(8, 8, fov_deg=400), "fov_deg"),
        (lambda: Cylinder(8, 8, elevation_deg=(-90, 90)), "use Equirectangular"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
