"""The stitching ops on random lookup tables. tests/geometry has them on real ones."""

import math

import pytest
import torch

import pano_kernels as pk
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_kernels.ops.stitch import stitch, stitch_labels
from pano_kernels.ops.stitch.functional import LABEL_DTYPES
from support import compare
from support.resample import Stitch

layouts = pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
pytestmark = pytest.mark.parametrize(
    "backend", ["reference", "cpu-baseline", "cpu-avx2", "cpu-avx512", "cuda"], indirect=True
)


@layouts
@pytest.mark.parametrize(
    ("channels", "box"), [(1, 1), (1, 9), (2, 3), (4, 2), (3, 13), (19, 1), (19, 4)]
)
def test_channels_and_boxes(backend, channels, box, layout):
    Stitch(channels, (22, 31), box=box, wrap=box == 9).check(backend, layout=layout)


@layouts
@pytest.mark.parametrize(
    ("channels", "box"), [(3, 1), (3, 2), (3, 4), (3, 6.5), (3, 19), (1, 7), (4, 5), (6, 3)]
)
def test_uint8_with_gains_and_normalisation(backend, channels, box, layout):
    case = Stitch(channels, (40, 53), box=box, wrap=box == 6.5)
    torch.manual_seed(0)
    frames = {
        name: torch.randint(256, each.shape, dtype=torch.uint8)
        for name, each in case.operands().items()
    }
    gains, affine = 2 + 2 * torch.rand(2, 3), torch.randn(2, channels)
    exact = case.oracle(
        **{
            name: each.double() * gain.view(2, 1, 1, 1)
            for (name, each), gain in zip(frames.items(), gains.T)
        }
    )
    arguments = (
        [compare.LAYOUTS[layout](each).to(backend.device) for each in frames.values()],
        case.lookup_table(backend.device),
        gains.to(backend.device),
    )
    assert exact.max() > 255
    assert (stitch(*arguments).cpu() - exact.clamp(max=255)).abs().max() < 0.8
    floats = stitch(*arguments, affine.to(backend.device)).cpu()
    assert floats.dtype == torch.float32
    assert (
        (floats - affine[1, :, None, None]) / affine[0, :, None, None] - exact
    ).abs().max() < 0.3


@layouts
@pytest.mark.parametrize(("channels", "box"), [(3, 1), (3, 5), (4, 1), (4, 7), (1, 3), (2, 3)])
def test_uint8_crops_at_any_alignment(backend, channels, box, layout):
    """Frames so small that many boxes lie within a word of their first byte or their last."""
    case = Stitch(channels, (7, 11), box=box)
    generator, frames = torch.Generator().manual_seed(0), {}
    for index, (name, each) in enumerate(case.operands().items()):
        shape = *each.shape[:3], each.shape[3] + index
        room = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        frames[name] = compare.LAYOUTS[layout](room).to(backend.device)[..., index:]
    exact = case.oracle(**{name: each.cpu().double() for name, each in frames.items()})
    assert (case.ours(**frames).cpu() - exact).abs().max() < 0.8


def test_one_frame_in_another_layout_and_one_gradient(backend):
    case = Stitch()

    def ours(frame1, **others):
        return case.ours(
            frame0=others["frame0"], frame1=compare.channels_last(frame1), frame2=others["frame2"]
        )

    compare.assert_matches(ours, case.oracle, case.operands(), backend.device, wanted=["frame1"])


@layouts
def test_a_nan_reaches_only_the_boxes_over_it(backend, layout):
    case = Stitch(size=(12, 40))
    marks = {name: torch.zeros_like(each) for name, each in case.operands().items()}
    for each in marks.values():
        each[:, :, 0, 0] = each[:, :, 6, 20] = 1
    frames = {
        name: compare.LAYOUTS[layout](each.masked_fill(each > 0, math.nan)).to(backend.device)
        for name, each in marks.items()
    }
    covered, output = case.oracle(**marks) > 0, case.ours(**frames).cpu()
    assert covered.any()
    assert output[covered].isnan().all()
    assert (
        output[~covered].isnan().float().mean() < 0.01
    )  # Rounding decides for a box that only touches.


@pytest.mark.parametrize("dtype", LABEL_DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [False, True])
def test_labels_come_from_the_heaviest_camera(backend, dtype, wrap):
    case = Stitch(1, wrap=wrap)
    maps = [torch.randint(200, each.shape) for each in case.operands().values()]
    expected = torch.full((2, *case.out_size), 255)
    for row, column in torch.ones(case.out_size).nonzero().tolist():
        weight, camera = case.fields()[:, 2, row, column].max(0)
        x, y = (case.fields()[camera, :2, row, column] + 0.5).floor().long()
        if weight > 0:
            expected[:, row, column] = maps[camera][:, 0, y, x]
    output = stitch_labels(
        [each.to(backend.device, dtype) for each in maps], case.lookup_table(backend.device), 255
    )
    assert output.dtype == dtype
    assert torch.equal(output.cpu().long(), expected)


def test_a_stitcher_moves_to_the_device(backend):
    rig = Rig(Camera.from_fov(90, 60, 100, yaw_deg=yaw, name=str(yaw)) for yaw in (0, 80, 170))
    stitcher = Stitcher(rig, Cylinder(100, 20), match_exposure=True, mean=[0.5] * 3, std=[0.5] * 3)
    frames = [
        torch.randint(top, (2, 60, 90, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        for top in (256, 150, 200)
    ]
    with pk.use_backend("reference"):
        expected = stitcher(frames)
    output = stitcher.to(backend.device)([each.to(backend.device) for each in frames])
    assert (output.cpu() - expected).abs().max() < 3e-3
