"""Stitching scenes whose true panorama is known, because their colour is a function of the ray."""

import copy

import pytest
import torch

from pano_kernels.geometry import Camera, Cylinder, Equirectangular, Rig, Stitcher

RING = Rig(
    [
        Camera.from_fov(120, 90, 100, name="front", pitch_deg=-15, distortion=[-0.02, 0, 0.001, 0]),
        Camera.from_fov(101, 80, 130, name="right", model="fisheye", yaw_deg=95, roll_deg=180),
        Camera.from_fov(90, 130, 100, name="back", yaw_deg=180, roll_deg=80),
        Camera.from_fov(64, 48, 110, name="left", yaw_deg=-90, position=(0, 1, 0)),
    ]
)
CYLINDER = Cylinder(200, 50)
SIDES = {"f": (0, 0), "r": (90, 0), "b": (180, 0), "l": (-90, 0), "u": (0, 90), "d": (0, -90)}


def painted(projection, paint=lambda rays: rays):
    """[1, C, H, W]: each pixel's ray in rig axes."""
    rays, _ = projection.unproject(projection.pixel_grid())
    if isinstance(projection, Camera):
        rays = rays @ projection.camera_to_rig[:3, :3].T
    return paint(rays).permute(2, 0, 1)[None].float()


def flat(levels, dtype=torch.float32):
    return [
        torch.full((1, 3, *camera.size_hw), level, dtype=dtype)
        for camera, level in zip(RING.cameras, levels)
    ]


@pytest.mark.parametrize("options", [{}, {"blend": "none", "antialias": False}])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (RING, CYLINDER),
        (RING, Equirectangular(111, 67, fov_deg=200, yaw_deg=170)),
        (RING, Camera.from_fov(50, 40, 80, yaw_deg=45)),
        (Equirectangular(300, 150), Camera.from_fov(50, 40, 80, yaw_deg=175, pitch_deg=-70)),
        (Equirectangular(300, 150), Cylinder(150, 90, yaw_deg=33)),
        (Cylinder(250, 90), Equirectangular(400, 200)),
    ],
)
def test_every_pixel_shows_its_own_ray(source, target, options):
    stitcher = Stitcher(source, target, **options)
    output = stitcher([painted(each) for each in stitcher.sources])
    assert stitcher.valid.float().mean() > 0.45
    error = (output - painted(target)).abs().amax(1)[0][stitcher.valid]
    assert error.max() < 0.015  # half a source pixel, at an image's very edge
    assert error.mean() < (1e-3 if not options else 3e-4)
    assert not output[..., ~stitcher.valid].any()


def test_a_cubes_faces_leave_no_crack():
    cube = Rig(
        Camera.from_fov(32, 32, 90, yaw_deg=yaw, pitch_deg=pitch, name=name)
        for name, (yaw, pitch) in SIDES.items()
    )
    stitcher = Stitcher(cube, Equirectangular(500, 250))
    assert stitcher.valid.all()
    assert (
        stitcher([painted(each) for each in cube.cameras]) - painted(stitcher.target)
    ).abs().max() < 0.03


def test_a_camera_onto_itself_is_a_copy():
    camera = RING["front"]
    image = torch.randint(256, (2, 3, *camera.size_hw), dtype=torch.uint8)
    assert torch.equal(Stitcher(camera, camera)(image), image)


@pytest.mark.parametrize("target", [CYLINDER, Equirectangular(200, 50)])
def test_distance_removes_parallax(target):
    """The scene is the target's surface, 3 m from the rig's centre, painted with its place."""
    flatten = torch.tensor([1, 1, isinstance(target, Equirectangular)])

    def hit(origin):
        def paint(rays):
            start, way = (origin - RING.centre) * flatten, rays * flatten
            a, b = way.square().sum(2), way @ start
            return origin + rays * ((-b + (b * b - a * (start @ start - 9)).sqrt()) / a)[..., None]

        return paint

    frames = [painted(camera, hit(camera.camera_to_rig[:3, 3])) for camera in RING.cameras]
    for distance, low, high in ((3, 0, 0.05), (None, 0.2, 9)):
        stitcher = Stitcher(RING, target, distance=distance)
        error = (
            (stitcher(frames) - painted(target, hit(RING.centre)))[..., stitcher.valid].abs().max()
        )
        assert low < error < high


def test_shrinking_by_a_whole_factor_is_average_pooling():
    image = torch.rand(1, 3, 60, 120)
    output = Stitcher(Equirectangular(120, 60), Equirectangular(24, 12))(image)
    torch.testing.assert_close(output, torch.nn.functional.avg_pool2d(image, 5), atol=1e-4, rtol=0)


def test_antialiasing_removes_a_fine_pattern():
    camera = Camera.from_fov(900, 600, 70, roll_deg=30)
    board = (camera.pixel_grid().sum(2) % 2)[None, None].float()
    spread = {}
    for antialias in (True, False):
        stitcher = Stitcher(camera, Cylinder(170, 60, fov_deg=50), antialias=antialias)
        spread[antialias] = stitcher(board).std()
    assert spread[True] < 0.02 < 0.1 < spread[False]


def test_feathering_leaves_no_step_and_keeps_levels():
    target = Cylinder(1440, 60, yaw_deg=-42)  # A seam lies on the panorama's edge.
    for blend, low, high in (("feather", 0, 0.15), ("none", 0.99, 1.01)):
        stitcher = Stitcher(RING, target, blend=blend)
        rows = stitcher(flat([0, 1, 0, 1]))
        assert low < (rows - rows.roll(1, 3)).abs().max() < high
        assert (stitcher(flat([201] * 4, torch.uint8)) == 201).all()


def test_masked_pixels_never_show():
    mask = torch.ones(90, 120)
    mask[50:, :70] = 0
    rig = Rig([RING["front"].replace(mask=mask), *RING.cameras[1:]])
    frames = flat([1] * 4)
    frames[0][..., mask == 0] = 1000
    stitcher = Stitcher(rig, Cylinder(100, 25))
    assert stitcher(frames).max() < 1.01
    assert stitcher.valid.sum() < Stitcher(RING, stitcher.target).valid.sum()


@pytest.mark.parametrize(("count", "unseen"), [(2, False), (4, True)])
def test_fitted_fisheyes_give_up_their_rims_unless_needed(count, unseen):
    def ring(**options):
        return Rig(
            Camera.from_fov(
                99,
                99,
                220,
                model="fisheye",
                distortion=[1e-3],
                yaw_deg=360 * i / count,
                name=str(i),
                **options,
            )
            for i in range(count)
        )

    assert Stitcher(ring(), Equirectangular(100, 50)).valid.all() != unseen
    assert Stitcher(ring(max_angle_deg=105), Equirectangular(100, 50)).valid.all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_exposure_matching_levels_each_frame_of_a_batch(dtype):
    frames = [
        torch.cat(pair)
        for pair in zip(
            flat([64, 135, 100, 80], dtype), flat([90] * 4, dtype), flat([0] * 4, dtype)
        )
    ]
    stitcher = Stitcher(RING, CYLINDER, match_exposure=True)
    uneven, even, black = stitcher(frames)[..., stitcher.valid].float()
    assert 87 < uneven.min() <= uneven.max() < 95
    assert (even - 90).abs().max() < 1e-3
    assert not black.any()


def test_exposure_matching_without_overlap_changes_nothing():
    rig, frames = Rig(RING.cameras[::2]), flat([9, 0, 99, 0])[::2]
    assert torch.equal(
        Stitcher(rig, CYLINDER, match_exposure=True)(frames), Stitcher(rig, CYLINDER)(frames)
    )


@pytest.mark.parametrize("match_exposure", [False, True])
def test_gradients(match_exposure):
    rig = RING.resized((6, 8))
    stitcher = Stitcher(rig, Cylinder(30, 5), match_exposure=match_exposure)
    frames = [torch.rand(1, 2, 6, 8, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    assert torch.autograd.gradcheck(lambda *frames: stitcher(frames), frames, fast_mode=True)


def test_normalised_output():
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
    frames = [
        torch.randint(256, (2, *each.size_hw, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        for each in RING.cameras
    ]
    floats = [each / 255 for each in frames]
    expected = (
        Stitcher(RING, CYLINDER)(floats) - torch.tensor(mean)[:, None, None]
    ) / torch.tensor(std)[:, None, None]
    for given in (frames, floats):
        output = Stitcher(RING, CYLINDER, mean=mean, std=std)(given)
        assert output.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(output, expected, atol=2e-3, rtol=0)


def test_labels_gain_no_class_and_follow_the_image():
    stitcher = Stitcher(RING, CYLINDER)
    maps = {
        each.name: 10 * i + 4 * torch.randint(2, (1, *each.size_hw))
        for i, each in enumerate(RING.cameras)
    }
    labels = stitcher.labels(maps)[0]
    assert set(labels.unique().tolist()) == {0, 4, 10, 14, 20, 24, 30, 34, 255}
    assert torch.equal(labels == 255, ~stitcher.valid)
    assert torch.equal(labels[stitcher.valid] // 10, stitcher.owner[stitcher.valid].long())
    scores = [
        torch.eye(4)[i].view(1, 4, 1, 1).expand(-1, -1, *each.size_hw)
        for i, each in enumerate(RING.cameras)
    ]
    assert (stitcher.labels_from_scores(scores)[0] == stitcher.owner).float().mean() > 0.999


def test_it_behaves_as_a_module():
    stitcher, frames = Stitcher(RING, CYLINDER), [painted(each) for each in RING.cameras]
    expected = stitcher(frames)
    assert not stitcher.state_dict()
    assert torch.equal(copy.deepcopy(stitcher).bfloat16()(frames), expected)
    assert torch.equal(torch.export.export(stitcher, (frames,)).module()(frames), expected)


@pytest.mark.compiler_stack
def test_it_compiles():
    stitcher, frames = Stitcher(RING, CYLINDER), [painted(each) for each in RING.cameras]
    compiled = torch.compile(stitcher, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(frames), stitcher(frames))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frames: frames[:3], "a frame for each of front, right, back, left; got 3"),
        (
            lambda frames: [frames[0][..., ::2, ::2], *frames[1:]],
            r"front is 45x60.*90x120.*rig.resized\(\(45, 60\)\)",
        ),
        (lambda frames: [each.permute(0, 2, 3, 1) for each in frames], r"permute\(0, 3, 1, 2\)"),
        (lambda frames: [each[0] for each in frames], r"must be \[B, C, H, W\]"),
        (lambda frames: [frames[0].byte(), *frames[1:]], "needs the type, batch and channels"),
        (lambda frames: [each.long() for each in frames], "or uint8"),
        (lambda frames: [each.to("meta") for each in frames], "move it with"),
        (lambda frames: {"front": frames[0]}, "no frame for right"),
    ],
)
def test_wrong_frames(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Stitcher(RING, CYLINDER)(change(flat([0] * 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blend": "multiband"}, "blend"),
        ({"distance": -1}, "distance"),
        ({"mean": [0.5]}, "a mean and a positive std"),
        ({"target": Cylinder(9, 9, elevation_deg=(85, 89))}, "no source sees"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        Stitcher(**{"source": RING, "target": CYLINDER, **options})


@pytest.mark.parametrize("centre", [None, (0.2, -0.4, 1.0)])
@pytest.mark.parametrize(
    "other",
    [Cylinder(2000, 900), Equirectangular(2000, 1000), Camera.from_fov(900, 900, 140)],
    ids=lambda other: type(other).__name__,
)
def test_going_back_at_the_same_distance_restores_each_pixel(other, centre):
    camera = Camera.from_fov(80, 60, 50, yaw_deg=10, pitch_deg=-8, position=(0.7, 0.5, 1.4))
    centre = centre or ((0, 0, 0) if isinstance(other, Camera) else None)
    how = {"distance": 3.0, "centre": centre, "antialias": False}
    ramps = camera.pixel_grid().permute(2, 0, 1)[None].float()
    back = Stitcher(other, camera, **how)(Stitcher(camera, other, **how)(ramps))
    assert (back - ramps)[..., 3:-3, 3:-3].abs().max() < 0.02


def test_panoramas_share_their_viewpoint_at_any_distance():
    views, x = (Equirectangular(64, 32), Cylinder(50, 12)), torch.rand(1, 3, 32, 64)
    near = Stitcher(*views, distance=2.0, centre=(1, 1, 1))
    torch.testing.assert_close(near(x), Stitcher(*views)(x), atol=1e-4, rtol=0)
