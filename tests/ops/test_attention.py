"""Every backend's attention against float64 oracles."""

import pytest
import torch

import pano_kernels as pk
from pano_kernels.ops.attention import portable_backend
from support import compare
from support.attention import Channel, Fast, Position

SHAPES = {
    "danet": Position(64, 512, (4, 17), (4, 17), batch=1),
    "encoder": Position(64, 64, (9, 31), (2, 3), heads=2, scale=0.125, batch=1),
    "many_keys": Position(8, 24, (2, 3), (17, 19), batch=1),
    "deep": Position(150, 3, (3, 4), (2, 5), scale=-0.5, batch=1),
    "ones": Position(1, 1, (1, 1), (1, 2), heads=3, batch=5),
    "fanet": Fast(32, 128, (9, 31), (9, 31), batch=1),
    "deep_fast": Fast(150, 70, (3, 4), (2, 5), batch=1),
    "thin_fast": Fast(2, 1, (1, 1), (1, 3), batch=5),
    "wide_channel": Channel(150, (4, 9), batch=1),
    "long_channel": Channel(7, (23, 29)),
    "one_pixel": Channel(3, (1, 1), batch=5),
}


@pytest.mark.parametrize("case", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.sampled
def test_shapes(backend, case, layout):
    case.check(backend, layout=layout)


@pytest.mark.parametrize("shift", [-300.0, 300.0])
def test_scores_far_from_zero(backend, shift):
    case = Position(size=(2, 3), key_size=(9, 31), batch=1)
    operands = case.operands()
    operands["query"][:, 0], operands["key"][:, 0] = 1, shift + torch.arange(279).view(9, 31) / 16
    actual = compare.with_gradients(case.ours, operands, backend.device)
    expected = compare.with_gradients(case.oracle, operands, dtype=torch.float64)
    # A score of 300 is itself only good to 3e-5, and the query's gradient cancels terms of 300.
    for name in ("output", "key", "value"):
        compare.assert_close(actual[name], expected[name], torch.float16, name)
    assert actual["query"].isfinite().all()


def test_nan_query_spoils_only_its_pixel(backend):
    for case in (Position(), Fast()):
        operands = case.on(backend)
        operands["query"][1, 2, 3, 4] = torch.nan
        spoilt = torch.zeros(2, case.channels, *case.size, dtype=torch.bool)
        spoilt[1, :, 3, 4] = True
        assert torch.equal(case.ours(**operands).isnan().cpu(), spoilt)


def test_pixels_of_zero_length(backend):
    case = Fast()
    operands = case.operands()
    operands["query"][0, :, 1, 2] = operands["key"][1, :, 2, 3] = 0
    operands["query"][0, :, 3, 3] = 1e-14
    case.check(backend, operands)


def test_channel_accumulators_pass_the_range_of_float16(backend):
    case = Channel(4, (16, 32), batch=1)
    x = (20 * case.operands()["x"].sign() + torch.tensor([9.0, -9, 5, -5])[:, None, None]).half()
    assert x.float().square().sum((2, 3)).min() > 65504
    compare.assert_close(case.ours(x.to(backend.device)), case.oracle(x.double()))


def test_fast_accumulators_pass_the_range_of_float16(backend):
    key = torch.zeros(1, 2, 16, 32, dtype=torch.half, device=backend.device)
    key[:, 0] = 1
    query = torch.tensor([2.0**-7, 1]).to(key).view(1, 2, 1, 1)
    output = pk.fast_attention(query, key, torch.full_like(key, 1000))
    compare.assert_close(output, torch.full((1, 2, 1, 1), 512 * 1000 / 128))


def test_averaged_fast_attention_divides_before_float16(backend):
    """The sum over the keys is 512,000, and their mean is each value."""
    key = torch.ones(1, 1, 16, 32, dtype=torch.half, device=backend.device)
    output = pk.fast_attention(key, key, torch.full_like(key, 1000), averaged=True)
    compare.assert_close(output, torch.full(key.shape, 1000.0))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_portable_path_in_strips(backend, layout, monkeypatch):
    monkeypatch.setattr(portable_backend, "CHUNK_BYTES", 1)
    Position(heads=2).check(backend, layout=layout)


def test_map_of_chosen_pixels_weighs_the_values():
    case = Position(heads=2, scale=0.5)
    query, key, value = case.operands().values()
    weights = pk.position_attention_map(query, key, [(4, 6), (0, 2)], heads=2, scale=0.5)
    assert weights.shape == (2, 2, 2, *case.key_size)
    mixed = torch.einsum("bnphw,bnchw->bncp", weights, value.unflatten(1, (2, -1))).flatten(1, 2)
    compare.assert_close(mixed, case.oracle(query, key, value)[:, :, [4, 0], [6, 2]])
    with pytest.raises(IndexError, match=r"\(5, 0\), outside the 5x7 query"):
        pk.position_attention_map(query, key, [(5, 0)])
