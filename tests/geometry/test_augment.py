import math

import numpy as np
import pytest
import torch

from pano_kernels.geometry import (
    Camera,
    Cylinder,
    Equirectangular,
    Gamma,
    Panoramic,
    Skew,
    Stitcher,
)

HEIGHT, WIDTH = 90, 160


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def own_places():
    return Camera.from_fov(WIDTH, HEIGHT, 60).pixel_grid().permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("angle", [10, 35, 70, -35])
def test_skew_moves_markers_as_opencv_does(angle):
    cv2 = pytest.importorskip("cv2")
    d = WIDTH * math.tan(math.radians(abs(angle)))
    corners = np.float32([[0, 0], [WIDTH, 0], [WIDTH, HEIGHT], [0, HEIGHT]])
    moved = corners + np.float32(
        [[0, -d], [0, 0], [0, 0], [0, d]] if angle > 0 else [[0, 0], [0, -d], [0, d], [0, 0]]
    )
    matrix = cv2.getPerspectiveTransform(
        corners - 0.5, moved - 0.5
    )  # OpenCV counts from pixel centres.
    markers = np.zeros((HEIGHT, WIDTH), np.float32)
    for y in range(2, HEIGHT, 10):
        markers[y : y + 4] = np.arange(WIDTH) // 4 % 3 == 0
    image, labels = Skew().apply(
        torch.tensor(markers)[None, None], torch.tensor(markers)[None].long(), torch.tensor([angle])
    )
    warp = {"M": matrix, "dsize": (WIDTH, HEIGHT), "borderMode": cv2.BORDER_REPLICATE}
    assert np.abs(image[0, 0].numpy() - cv2.warpPerspective(markers, **warp)).max() < 0.04
    assert (
        labels[0].numpy() != cv2.warpPerspective(markers, **warp, flags=cv2.INTER_NEAREST)
    ).mean() < 1e-3


def test_skew_draws_from_its_range_and_sides():
    uniform = torch.rand(2, 2000, generator=seeded())
    (both,), (right,) = Skew().draw(*uniform), Skew((60, 70), "right").draw(*uniform)
    assert [each.item() for each in both.abs().aminmax()] == pytest.approx([20, 50], abs=0.1)
    assert 0.45 < (both > 0).float().mean() < 0.55
    assert -70 <= right.min() < right.max() <= -60


def test_gamma_follows_a_truncated_normal():
    (drawn,) = Gamma().draw(*torch.rand(2, 10**5, generator=seeded(), dtype=torch.float64))
    rejection = np.random.default_rng(0).normal(1, 0.5, 10**6)
    rejection, levels = rejection[(rejection > 0) & (rejection <= 3)], [0.001, 0.1, 0.5, 0.9, 0.99]
    assert 0 < drawn.min() < drawn.max() <= 3
    assert np.quantile(drawn, levels) == pytest.approx(np.quantile(rejection, levels), abs=0.02)


def test_gamma_values():
    levels, gamma = torch.arange(256).expand(2, 3, 1, -1), torch.tensor([2, 0.5])
    expected = (levels / 255) ** (1 / gamma.view(2, 1, 1, 1))
    torch.testing.assert_close(Gamma().apply(levels / 255, None, gamma)[0], expected)
    assert (Gamma().apply(levels.byte(), None, gamma)[0] - 255 * expected).abs().max() <= 0.501


@pytest.mark.parametrize("kind", [Cylinder, Equirectangular])
def test_panoramic_is_what_a_stitcher_makes_of_that_camera(kind):
    camera = Camera.from_fov(WIDTH, HEIGHT, 70, pitch_deg=25, roll_deg=-8)
    focal, pitch = camera.K[0, 0].item(), math.radians(25)
    edges = np.array([-1, 1]) * HEIGHT / 2 / focal
    edges = np.arctan(math.tan(pitch) + edges) if kind is Cylinder else pitch + edges
    window = kind(
        WIDTH, HEIGHT, fov_deg=math.degrees(WIDTH / focal), elevation_deg=tuple(np.degrees(edges))
    )
    stitcher = Stitcher(camera, window, antialias=False)
    augment = Panoramic(70, projection=kind.__name__.lower())
    image, labels = augment.apply(
        own_places(), torch.zeros(1, HEIGHT, WIDTH).byte(), torch.tensor([25]), torch.tensor([-8])
    )
    assert (image - stitcher(own_places()))[..., stitcher.valid].abs().max() < 1e-3
    assert ((labels[0] == 255) != ~stitcher.valid).float().mean() < 0.02
    assert not image[..., labels[0] == 255].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("augment", [Skew(), Panoramic()], ids=["skew", "panoramic"])
def test_labels_move_with_their_images_and_seeds_repeat(augment, device):
    images = own_places().expand(4, -1, -1, -1).to(device)
    labels = (256 + images[:, 1] * WIDTH + images[:, 0]).long()
    moved, numbers = augment(images, labels, generator=seeded())
    places = torch.stack([(numbers - 256) % WIDTH, (numbers - 256) // WIDTH], 1)
    assert (places - moved).abs().amax(1)[numbers != 255].max() <= 0.501
    assert not torch.equal(moved[0], moved[1])
    assert torch.equal(moved, augment(images, generator=seeded())[0])
    assert not torch.equal(moved, augment(images, generator=seeded(1))[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Skew((5, 50)), "10 to 70"),
        (lambda: Gamma(std=0), "std"),
        (lambda: Panoramic(projection="cube"), "projection"),
        (lambda: Skew()(own_places(), torch.zeros(1, 4, 4)), "labels must be"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()
