import math

import numpy as np
import pytest
import torch

import pano_kernels as pk
from pano_kernels.ops._core.native import INTEGER_DTYPES
from support import compare
from support.resample import Remap

layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])


@pytest.fixture(autouse=True)
def without_triton(request):
    if "backend" in request.fixturenames and request.getfixturevalue("backend").name == "triton":
        pytest.skip("remap has no Triton kernel")


def remap(backend, image, coords, **options):
    coords = torch.as_tensor(coords)
    coords = coords.view(1, 1, -1, 2) if coords.dim() == 2 else coords
    return pk.remap(image.to(backend.device), coords.to(backend.device), **options).cpu()


@layouts
@pytest.mark.parametrize("channels", [1, 2, 4, 19, 150])
def test_any_channel_count(backend, channels, layout):
    Remap(channels, wrap=channels % 2 == 0, shared=channels > 4).check(backend, layout=layout)


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1), (2, 2)])
@pytest.mark.parametrize("wrap", [False, True])
def test_tiny_images(backend, size, wrap):
    case = Remap(size=size, out_size=(5, 9), wrap=wrap)
    operands = case.operands()
    operands["coords"][..., 0].clamp_(-0.875, size[1] - 0.125)
    case.check(backend, operands, layout="channels_last")


@layouts
@pytest.mark.parametrize("channels", [1, 3, 4, 21])
@pytest.mark.parametrize("wrap", [False, True])
def test_uint8_is_the_exact_value_rounded(backend, channels, wrap, layout):
    case = Remap(channels, (23, 41), (19, 37), fill=200, wrap=wrap)
    torch.manual_seed(0)
    image = torch.randint(256, (2, channels, *case.size), dtype=torch.uint8)
    coords = case.operands()["coords"] + torch.rand(2, *case.out_size, 2) / 8
    output = remap(backend, compare.LAYOUTS[layout](image), coords, fill=200, wrap=wrap)
    assert output.dtype == torch.uint8
    assert (output - case.oracle(image.double(), coords.double())).abs().max() < 0.501


@layouts
@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, *compare.DTYPES], ids=str)
def test_nearest_copies_every_bit(backend, dtype, layout):
    for channels, wrap in ((1, True), (3, False), (7, True)):
        case = Remap(channels, fill=1, wrap=wrap)
        coords = case.operands()["coords"]
        numbers = torch.arange(2, 2 + 2 * channels * 9 * 21).view(2, channels, 9, 21)
        chosen = case.oracle(numbers.double(), coords.double(), "nearest").long()
        values = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, numbers.numel() + 2)
        values[1] = 1
        values = torch.from_numpy(
            values % 2
            if dtype == torch.bool
            else values % 999
            if dtype.is_floating_point
            else values
        )
        image = compare.LAYOUTS[layout](values[numbers].to(dtype))
        output = remap(backend, image, coords, mode="nearest", fill=1, wrap=wrap)
        assert output.dtype == dtype
        assert torch.equal(output, values[chosen].to(dtype))


@layouts
def test_nearest_has_a_gradient_to_the_image(backend, layout):
    case = Remap(wrap=True)
    coords = case.operands()["coords"]
    compare.assert_matches(
        lambda image: pk.remap(image, coords.to(image.device), mode="nearest", fill=0.5, wrap=True),
        lambda image: case.oracle(image, coords.double(), "nearest"),
        {"image": case.operands()["image"]},
        backend.device,
        layout=layout,
    )


def test_nearest_rounds_halves_up(backend):
    x = [-0.51, -0.5, 0.49999997, 0.5, 1.5, 2.49, 2.5]
    output = remap(
        backend,
        torch.tensor([[[[10, 11, 12]]]]),
        [[each, 0] for each in x],
        mode="nearest",
        fill=-7,
    )
    assert output.flatten().tolist() == [-7, 10, 10, 11, 12, 12, -7]


@pytest.mark.parametrize("fill", [0, 3.3, math.nan, math.inf])
def test_whole_coordinates_copy_and_the_fill_stays_outside(backend, fill):
    image = torch.randn(1, 3, 6, 37)
    grid = torch.stack(
        torch.meshgrid(torch.arange(-1.0, 38), torch.arange(-1.0, 7), indexing="xy"), 2
    )
    expected = torch.nn.functional.pad(image, (1, 1, 1, 1), value=fill)
    torch.testing.assert_close(
        remap(backend, image, grid[None], fill=fill), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("wrap", [False, True])
def test_coordinates_that_are_not_finite(backend, wrap):
    coords = [
        [math.nan, 1],
        [1, math.nan],
        [math.inf, 1],
        [1, -math.inf],
        [-1e30, 1],
        [2.0**23, 1],
        [1, 1],
    ]
    image = torch.full((1, 1, 4, 40), 9.0)
    floats = remap(backend, image, coords, fill=2, wrap=wrap).flatten()
    assert floats[:2].isnan().all()
    assert floats[2:].tolist() == [2, 2, 2, 2, 9]
    for source, mode in ((image.byte(), "bilinear"), (image, "nearest")):
        assert remap(backend, source, coords, mode=mode, fill=2, wrap=wrap).flatten().tolist() == [
            2
        ] * 6 + [9]


@layouts
def test_a_nan_reaches_only_its_neighbours(backend, layout):
    case = Remap(size=(12, 40), out_size=(16, 33))
    image, coords = case.operands().values()
    image[:, :, 0, 0] = math.nan
    touches = (coords.abs() < 1).all(3)[:, None].expand(-1, 3, -1, -1)
    assert touches.any()
    assert torch.equal(remap(backend, compare.LAYOUTS[layout](image), coords).isnan(), touches)


def test_wrap_goes_round_any_number_of_times(backend):
    image, coords = Remap().operands().values()
    turns = torch.randint(-50, 50, coords.shape[:3])[..., None] * torch.tensor([21, 0])
    compare.assert_close(
        remap(backend, image, coords + turns, wrap=True), remap(backend, image, coords, wrap=True)
    )


def test_sides_past_opencvs_limit(backend):
    line = torch.arange(100_000.0).expand(1, 1, 2, -1)
    assert remap(backend, line, [[99_998.25, 0], [40_000.5, 0.5]]).flatten().tolist() == [
        99_998.25,
        40_000.5,
    ]
    assert remap(backend, line.mT.contiguous(), [[0.5, 70_000.75]]).item() == 70_000.75


@layouts
def test_crops_and_broadcast_images(backend, layout):
    case = Remap(fill=0)
    coords = case.operands()["coords"]
    room = compare.LAYOUTS[layout](torch.full((1, 3, 12, 30), math.nan, device=backend.device))
    crop = room[..., 1:10, 2:23].normal_().expand(2, -1, -1, -1)
    compare.assert_close(
        remap(backend, crop, coords), case.oracle(crop.cpu().double(), coords.double())
    )


def test_agrees_with_opencv(backend):
    cv2 = pytest.importorskip("cv2")
    rng = np.random.default_rng(0)
    image, coords = (
        rng.integers(256, size=(30, 50, 3), dtype=np.uint8),
        rng.integers(-64, 1700, (20, 40, 2)) / 32,
    )
    expected = cv2.remap(
        image, coords.astype(np.float32), None, cv2.INTER_LINEAR, borderValue=(9, 9, 9)
    )
    output = remap(backend, torch.from_numpy(image)[None].permute(0, 3, 1, 2), coords[None], fill=9)
    assert np.abs(output[0].permute(1, 2, 0).numpy().astype(int) - expected).max() <= 1
