"""Every backend's outputs and gradients against torchvision in float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import pano_kernels as pk
from pano_kernels.ops.deform import cuda_backend
from support import compare
from support.deform import KINDS, Conv, mlp, random_conv

kinds = pytest.mark.parametrize("conv", KINDS.values(), ids=KINDS)


@pytest.mark.parametrize("seed", range(24))
def test_random_geometries(backend, seed):
    conv = random_conv(seed)
    conv.check(backend, conv.operands(seed), layout=list(compare.LAYOUTS)[seed % 3])


@kinds
@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.sampled
def test_whole_pixel_offsets(backend, conv, wrap):
    conv = dataclasses.replace(conv, wrap=wrap)
    operands = conv.operands()
    operands["offset"].round_()
    conv.check(backend, operands)


@pytest.mark.parametrize(
    "conv",
    [
        Conv(batch=33, size=(3, 4)),
        Conv(size=(1, 1), wrap=True),
        Conv(1, 1, kernel=(1, 1)),
        Conv(160, 150, size=(2, 3), batch=1),
        Conv(96, 4, groups=2, size=(3, 3)),
        mlp(6, 4, groups=2),
        mlp(150, 135, size=(2, 5), batch=1, mask=False, bias=False),
    ],
    ids=[
        "batch",
        "one_pixel",
        "one_channel",
        "many_channels",
        "shared_offsets",
        "grouped",
        "big_mlp",
    ],
)
@pytest.mark.sampled
def test_extreme_shapes(backend, conv):
    conv.check(backend)


@pytest.mark.parametrize("wrap", [False, True])
def test_deform_mlp_is_the_per_channel_convolution(backend, wrap):
    conv = dataclasses.replace(KINDS["mlp"], wrap=wrap)

    def ours(weight, **others):
        return pk.deform_mlp(weight=weight.flatten(1), **others, wrap=wrap)

    compare.assert_matches(ours, conv.oracle, conv.operands(), backend.device)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("wrap", [False, True])
def test_cuda_dmlp_inside_and_outside_its_windows(backend, layout, wrap, no_grad, monkeypatch):
    channels, size = (2, (37, 70)) if layout == "contiguous" else (20, (19, 21))
    conv = dataclasses.replace(mlp(channels, 4, size=size, groups=2), padding=(1, 2), wrap=wrap)
    operands = conv.operands()
    operands["offset"] *= 4
    expected = conv.oracle(**{name: each.double() for name, each in operands.items()})
    monkeypatch.setattr(cuda_backend, "TILE_BYTES", 40_000)
    moved = {name: compare.LAYOUTS[layout](x).to(backend.device) for name, x in operands.items()}
    compare.assert_close(conv.ours(**moved), expected)


def test_zero_offsets_give_a_convolution(backend):
    conv = Conv(8, 6, stride=(2, 1), dilation=(1, 2), groups=2, mask=False)
    operands = conv.operands()
    offset = torch.zeros_like(operands.pop("offset"), device=backend.device)
    compare.assert_matches(
        lambda **others: conv.ours(offset=offset, **others),
        lambda **others: F.conv2d(**others, **conv.window, groups=2),
        operands,
        backend.device,
    )


def test_wrapping_commutes_with_rolls(backend):
    conv = Conv(size=(5, 12), kernel=(3, 3), stride=(1, 2), wrap=True)
    operands = {name: each.to(backend.device) for name, each in conv.operands().items()}
    operands["offset"] *= 10
    shifts = {"input": 4, "offset": 2, "mask": 2}
    rolled = {name: operands[name].roll(shift, 3) for name, shift in shifts.items()}
    compare.assert_close(conv.ours(**{**operands, **rolled}), conv.ours(**operands).roll(2, 3))


def test_half_inputs_keep_float32_offsets(backend):
    """In bfloat16 this offset would round to 300."""
    input = torch.zeros(1, 1, 1, 310, dtype=torch.bfloat16, device=backend.device)
    input[..., 301] = 1
    offset = torch.zeros(1, 2, 1, 310, device=backend.device)
    offset[0, 1, 0, 0] = 300.25
    assert pk.deform_mlp(input, offset, torch.ones_like(input[0, 0, :, :1]))[0, 0, 0, 0] == 0.25


@kinds
@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.sampled
def test_huge_offsets_sample_zero(backend, conv, wrap):
    conv = dataclasses.replace(conv, wrap=wrap)
    operands = conv.operands()
    huge = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**32, 1e7])
    draw = torch.randint(40, operands["offset"].shape, generator=torch.Generator().manual_seed(1))
    chosen = draw < len(huge)
    kept = ~(chosen[:, 0::2] | chosen[:, 1::2])

    def ours(offset, **others):
        far = huge[draw % len(huge)].to(offset)
        return conv.ours(offset=offset + torch.where(chosen.to(far.device), far, 0), **others)

    def oracle(mask, **others):
        return conv.oracle(mask=mask * kept, **others)

    compare.assert_matches(ours, oracle, operands, backend.device)


@pytest.mark.parametrize(
    "conv",
    [Conv(4, 6, groups=2, offset_groups=2), mlp(4, 6, groups=2, wrap=True)],
    ids=["conv", "mlp"],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_offset_spoils_only_its_outputs(backend, conv, axis):
    operands = conv.operands()
    expected = conv.oracle(**{name: each.double() for name, each in operands.items()})
    operands["offset"][1, axis, 2, 3] = torch.nan
    results = compare.with_gradients(conv.ours, operands, backend.device)
    spoilt = torch.zeros(expected.shape, dtype=torch.bool)
    spoilt[1, :3, 2, 3] = True
    output = results["output"].cpu()
    assert torch.equal(output.isnan(), spoilt)
    compare.assert_close(output[~spoilt], expected[~spoilt])
    assert results["input"].isfinite().all()
    assert results["mask"].isnan().sum() == 1
    assert results["weight"][3:].isfinite().all()


@kinds
def test_samples_outside_ignore_an_infinite_image(backend, conv):
    operands = {name: each.to(backend.device) for name, each in conv.operands().items()}
    operands["input"].fill_(torch.inf)
    operands["offset"].fill_(-100.5)
    output = conv.ours(**operands)
    assert torch.equal(output, operands["bias"][:, None, None].expand_as(output))


@kinds
@pytest.mark.sampled
def test_broadcast_offsets(backend, conv):
    operands = conv.operands()
    shape = operands["offset"].shape
    operands["offset"] = operands["offset"][:1, :, :1, :1]

    def spread(function):
        return lambda offset, **others: function(offset=offset.expand(shape), **others)

    compare.assert_matches(spread(conv.ours), spread(conv.oracle), operands, backend.device)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "conv", [Conv(batch=5, groups=2, outputs=4), mlp(5, 3, batch=5)], ids=["conv", "mlp"]
)
@pytest.mark.parametrize("tile_bytes", [200, 5_000, 30_000])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_cuda_tiles_of_rows_and_images(backend, conv, tile_bytes, layout, monkeypatch):
    monkeypatch.setattr(cuda_backend, "TILE_BYTES", tile_bytes)
    conv.check(backend, layout=layout)


@kinds
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("vectors", [False, True])
def test_cuda_with_and_without_vector_atomics(backend, conv, vectors, monkeypatch):
    monkeypatch.setattr(cuda_backend, "has_vector_atomics", lambda device: vectors)
    conv.check(backend)
