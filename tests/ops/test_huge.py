"""Tensors past 2^31 elements. Run with `pytest -m huge`; needs about 18 GB."""

import pytest
import torch

import pano_kernels as pk
from support import compare
from support.deform import Conv


@pytest.mark.huge
@pytest.mark.parametrize("backend", ["cpu-avx2", "cuda", "triton"], indirect=True)
@pytest.mark.parametrize("offset_groups", [1, 16])
@pytest.mark.parametrize("wanted", [["input_patch"], ["offset", "weight", "bias", "mask"]])
def test_the_far_corner_of_a_huge_image(backend, offset_groups, wanted):
    if backend.emulated:
        pytest.skip("too slow without a GPU")
    side, stride = 11_600, 1_159
    small = Conv(16, 8, (8, 8), (1, 1), (8, 8), (0, 0), offset_groups=offset_groups, batch=1)
    operands = {name: each.half() for name, each in small.operands().items()}
    operands["offset"] = operands["offset"].abs().clamp(max=6)
    expected = compare.with_gradients(small.oracle, operands, dtype=torch.float64)

    # The last output reads the 8x8 patch; the others read zeros.
    layout = torch.channels_last if offset_groups == 1 else torch.contiguous_format
    input = torch.empty(
        1, 16, side, side, dtype=torch.half, device=backend.device, memory_format=layout
    )
    assert input.numel() > 2**31
    patch = (..., slice(10 * stride, 10 * stride + 8), slice(10 * stride, 10 * stride + 8))
    big = Conv(**{**vars(small), "stride": (stride, stride)})

    def ours(input_patch, offset, mask, **others):
        image = input.zero_().detach()
        image[patch] = input_patch
        grid = (-1, -1, 11, 11)
        offset, mask = offset.expand(grid).contiguous(), mask.expand(grid).contiguous()
        return big.ours(input=image, offset=offset, mask=mask, **others)[..., -1:, -1:]

    operands["input_patch"], expected["input_patch"] = operands.pop("input"), expected["input"]
    for name, tensor in compare.with_gradients(
        ours, operands, backend.device, wanted=wanted
    ).items():
        compare.assert_close(tensor, expected[name], name=name)


@pytest.mark.huge
@pytest.mark.parametrize("backend", ["cpu-avx2", "cuda", "triton"], indirect=True)
def test_the_far_end_of_huge_keys_and_logits(backend):
    if backend.emulated:
        pytest.skip("too slow without a GPU")
    huge = torch.zeros(1, 32, 8200, 8200, dtype=torch.half, device=backend.device)
    assert huge.numel() > 2**31
    huge[0, -1, -1, -1] = 3
    # The one key that is not zero has unit length along the last channel, as has the query.
    output = pk.fast_attention(huge[..., -1:, -1:], huge, huge)
    assert output.flatten().tolist() == [0] * 31 + [3]
    if backend.name != "triton":
        assert pk.upsample_argmax(huge, 2, align_corners=True).flatten().tolist() == [0, 0, 0, 31]


@pytest.mark.huge
@pytest.mark.parametrize("backend", ["cpu-avx2", "cuda"], indirect=True)
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_remapping_the_far_corner(backend, mode):
    huge = torch.zeros(1, 27_000, 27_000, 3, dtype=torch.uint8, device=backend.device)
    assert huge.numel() > 2**31
    huge[0, -4:-2, -4:-2] = torch.tensor([10, 20, 30])
    coords = torch.full((1, 2, 40, 2), 26_996.25, device=backend.device)
    output = pk.remap(huge.permute(0, 3, 1, 2), coords, mode=mode)
    assert output.flatten(2)[0].T.tolist() == [[10, 20, 30]] * 80
