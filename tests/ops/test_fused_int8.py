"""The fused ops in int8, against torch's layers in float64 on the values that bytes stand for."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pano_kernels.ops import fused
from pano_kernels.ops.fused import packing
from support import lively
from support.fused import a_map, activation, pair, wide

pytestmark = pytest.mark.parametrize(
    "backend", ["reference", "cpu-baseline", "cpu-avx2", "cpu-avx512"], indirect=True
)


def call(op, **named):
    return op(*op.positional(**named))


def on_a_grid(rng, *shape, as_bytes):
    """A feature map in any layout, the values that it stands for, and its qparams."""
    scale, zero = rng.choice([0.01, 0.03]), rng.choice([0, 0, 37, 128, 255])
    x = a_map(rng, *shape)
    whole = (x * 200 + 128).round().clamp(0, 255)  # A quarter lie at each end.
    values = (whole.double() - zero) * scale
    if as_bytes:
        x = torch.empty_strided(x.shape, x.stride(), dtype=torch.uint8).copy_(whole)
    else:  # What lies beyond either end saturates.
        beyond = 1e12 * ((whole == 255).float() - (whole == 0).float()) * (x.abs() > 2)
        x.copy_(values + 0.8 * scale * (torch.rand(shape) - 0.5) + beyond)
    return x, values, (scale, zero)


def make_whole(rng, weight, axis=0):
    """Gives it whole multiples of each output's scale. Small ones can be summed in 16 bits."""
    largest = rng.choice([32, 127])
    scale = (1 + torch.rand(weight.shape[axis])) / largest / weight[0].numel() ** 0.5
    whole = (torch.randn(weight.shape) * largest).round().clamp(-largest, largest)
    weight.copy_(whole * scale.view(-1, *[1] * (3 - axis)))
    return scale


def check(rng, op, expected, tolerance=1e-4, **named):
    """The op gets a random epilogue, whose residual and output may be bytes."""
    limit, channels = tolerance * expected.abs().max().clamp(min=1), expected.shape[1]
    named["activation"], named["parameters"], first = activation(rng, channels)
    named["final_activation"], named["final_parameters"], last = activation(rng, channels)
    expected = first(expected)
    if rng.random() < 0.4:
        named["residual"], values, named["residual_qparams"] = on_a_grid(
            rng, *expected.shape, as_bytes=True
        )
        expected = expected + values
    elif rng.random() < 0.4:
        named["residual"] = a_map(rng, *expected.shape)
        expected = expected + named["residual"]
    expected = last(expected)
    if rng.random() < 0.6:
        scale, zero = named["output_qparams"] = 0.02, rng.choice([0, 100])
        expected, limit = (expected / scale + zero).clamp(0, 255), 0.5 + limit / scale
    actual = call(op, **named)
    assert actual.dtype == (torch.uint8 if "output_qparams" in named else torch.float32)
    described = {name: getattr(each, "shape", each) for name, each in named.items()}
    assert (actual - expected).abs().max() <= limit, described


def check_convolutions(rng, count):
    for _ in range(count):
        groups = rng.choice([1, 1, 1, 2, 3])
        inputs, outputs = rng.choice([3, 4, 12, 16, 48, 212]), rng.choice([4, 13, 16, 64, 83])
        window = pair(rng, 1, 1, 2, 3), pair(rng, 1, 1, 2), pair(rng, 0, 1, 9), pair(rng, 1, 1, 4)
        conv = nn.Conv2d(groups * inputs, groups * outputs, *window, groups, rng.random() < 0.7)
        scale, as_bytes = make_whole(rng, conv.weight), inputs % 4 == 0 and rng.random() < 0.7
        shape = rng.choice([1, 2]), groups * inputs, rng.randint(9, 13), rng.randint(9, 30)
        x, values, qparams = on_a_grid(rng, *shape, as_bytes=as_bytes)
        check(
            rng, fused.conv2d, wide(conv)(values), input=x, weight=conv.weight, bias=conv.bias,
            groups=groups, stride=conv.stride, padding=conv.padding * 2, dilation=conv.dilation,
            weight_scale=scale, weight_qparams=qparams,
        )  # fmt: skip


def test_convolutions(rng):
    check_convolutions(rng, 70)


def check_winograd(rng, count):
    for _ in range(count):
        inputs, outputs, rate = rng.choice([4, 44, 300]), rng.choice([16, 38, 150]), pair(rng, 1, 2)
        conv = nn.Conv2d(inputs, outputs, 3, 1, rate, rate)
        shape = rng.choice([1, 2]), inputs, rng.randint(1, 20), rng.randint(1, 45)
        x, values, qparams = on_a_grid(rng, *shape, as_bytes=rng.random() < 0.7)
        check(
            rng, fused.conv2d, wide(conv)(values), 1e-2, input=x, weight=conv.weight,
            bias=conv.bias, padding=rate * 2, dilation=rate, weight_qparams=qparams, int16=True,
        )  # fmt: skip


def test_winograd_in_int16(rng):
    check_winograd(rng, 20)


def test_winograd_does_not_overflow(rng):
    """Equal weights, and extremes that every channel repeats, give the largest sums."""
    x = (255 * torch.randint(2, (1, 1, 40, 80), dtype=torch.uint8)).expand(-1, 600, -1, -1)
    weight = torch.randn(16, 1, 3, 3).repeat(1, 600, 1, 1) / 600
    for zero in (0, 255):
        named = {"input": x, "weight": weight, "weight_qparams": (0.01, zero), "int16": True}
        expected = F.conv2d(0.01 * (x.double() - zero), weight.double())
        assert lively.error(call(fused.conv2d, **named), expected) < 3e-2


def check_attention(rng):
    for heads, width, keys, scale in (
        (1, 64, (5, 39), 0.2), (3, 18, (1, 1), 0.2), (2, 200, (7, 15), 0.0), (1, 2, (9, 33), 3.0),
    ):  # fmt: skip
        x, key, value = (a_map(rng, 2, width, *size) for size in ((9, 23), keys, keys))
        x[0, :, 0], key[0, :, 0, 0], x[1, :, 0, 0], value[:, 0], value[:, 1] = 0, 3, 3, 0, 1e6
        key[1] *= scale > 0  # Equal weights of equal values give the largest sums.
        tokens = (each.double().flatten(2).unflatten(1, (heads, -1)).mT for each in (x, key, value))
        expected = F.scaled_dot_product_attention(*tokens, scale=scale).mT.reshape(x.shape)
        actual = call(
            fused.attention, input=x, key=key, value=value, heads=heads, scale=scale, int16=True
        )
        assert ((actual - expected).abs() <= 3e-3 * value.abs().amax((2, 3), keepdim=True)).all()


def test_attention_in_int16(rng):
    check_attention(rng)


def test_without_the_dot_product(rng, backend):
    if backend.name == "reference" or packing.int8_operands() != packing.INT8_BY_DOT_PRODUCT:
        pytest.skip("the other tests have covered this CPU's only way")
    with mock.patch.object(packing.native.module("cpu"), "has_dot_product", return_value=False):
        check_convolutions(rng, 30)
        check_winograd(rng, 5)
        check_attention(rng)


@pytest.mark.parametrize("weights", [(32, 32, 32, 32), (33, 32, 32, 32), (127, 1, -127, -1)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_saturate(weights, sign, rng):
    row = sign * torch.tensor(weights).view(2, 1, 2).expand(2, 2, 2).flatten().repeat(512)
    x = torch.full((1, len(row), 2, 9), 255, dtype=torch.uint8)
    x[:, row < 0, 0] = 0
    weight = row.float().repeat(16, 1)[..., None, None]
    actual = call(
        fused.conv2d, input=x, weight=weight, weight_scale=torch.ones(16), weight_qparams=(1, 0)
    )
    torch.testing.assert_close(
        actual.double(), F.conv2d(x.double(), weight.double()), rtol=1e-6, atol=8
    )


def test_transposed_convolutions(rng):
    for _ in range(20):
        inputs, outputs = rng.choice([6, 16, 72]), rng.choice([4, 19, 64])
        conv = nn.ConvTranspose2d(
            inputs, outputs, pair(rng, 2, 3), pair(rng, 1, 2, 2), pair(rng, 0, 1)
        )
        scale, as_bytes = make_whole(rng, conv.weight, 1), inputs > 6 and rng.random() < 0.7
        x, values, qparams = on_a_grid(rng, 2, inputs, 5, 11, as_bytes=as_bytes)
        check(
            rng, fused.conv_transpose2d, wide(conv)(values), input=x, weight=conv.weight,
            bias=conv.bias, stride=conv.stride, padding=conv.padding, weight_scale=scale,
            weight_qparams=qparams,
        )  # fmt: skip


def test_an_inverted_residual(rng):
    """Its weights keep the hidden values on the second GEMM's grid, so no tie is rounded."""
    for inputs, hidden, outputs in ((20, 300, 80), (64, 72, 19)):
        x, values, (step, zero) = on_a_grid(rng, 2, inputs, 5, 70, as_bytes=False)
        expand = torch.randint(-1, 2, (hidden, inputs, 1, 1)) * (
            torch.rand(hidden, inputs, 1, 1) < 0.1
        )
        depthwise, project = torch.randint(-1, 2, (hidden, 1, 3, 3)), nn.Conv2d(hidden, outputs, 1)
        scale = make_whole(rng, project.weight)
        y = F.conv2d(
            F.conv2d(values, expand.double()).relu(), depthwise.double(), None, 1, 1, 1, hidden
        )
        check(
            rng, fused.inverted_residual, wide(project)(y.clamp(-100 * step, 155 * step)), input=x,
            expand=expand.float(), expand_scale=torch.full([hidden], 1 / 32),
            expand_qparams=(step, zero), expand_activation="relu", depthwise=depthwise.float(),
            padding=[1] * 4, project=project.weight, project_bias=project.bias,
            project_scale=scale, project_qparams=(step, 100),
        )  # fmt: skip


@pytest.mark.parametrize("channels", [8, 72, 264])
def test_a_deformable_patch_embedding(channels, rng):
    """With whole offsets and gates of 1, its samples are the input's own values."""
    x, values, qparams = on_a_grid(rng, 2, channels, 9, 21, as_bytes=False)
    x, conv = x.copy_(values), nn.Conv2d(channels, 40, 3)
    scale, one_down = make_whole(rng, conv.weight), torch.tensor([1.0, 0.0] * 9 + [0.0] * 9)
    check(
        rng, fused.deform_layer, wide(conv)(F.pad(values, (1, 1, 0, 2))), input=x,
        weight=conv.weight, bias=conv.bias, predictor=torch.zeros(27, channels, 3, 3),
        predictor_bias=one_down, weight_scale=scale, weight_qparams=qparams,
    )  # fmt: skip


def test_other_kernels_read_and_write_bytes(rng):
    for _ in range(25):
        channels = rng.choice([1, 3, 16, 45])
        x, _, _ = on_a_grid(rng, 2, channels, 7, rng.randint(4, 40), as_bytes=True)
        gain, values = torch.full((1, 1, 1, 1), 0.01), x.double() * 0.01
        check(rng, fused.affine, values, input=x, scale=gain)
        window = {"kernel": (3, 3), "stride": (2, 2), "padding": (1, 1)}
        pooled = F.max_pool2d(values, 3, 2, 1)
        check(rng, fused.pool2d, pooled, input=x, kind="max", scale=gain, **window)
        x = a_map(rng, *x.shape)
        before = x.clone()
        check(rng, fused.affine, x.double(), input=x)
        assert torch.equal(x, before)
        check(
            rng,
            fused.resize,
            F.interpolate(x.double(), (9, 50), mode="bilinear"),
            input=x,
            size=(9, 50),
        )
    for kernel in (3, (1, 3), (3, 1)):
        conv, x = nn.Conv2d(48, 38, kernel), a_map(rng, 2, 48, 25, 45)
        check(
            rng, fused.conv2d, wide(conv)(x.double()), input=x, weight=conv.weight, bias=conv.bias
        )


def test_wrong_qparams_never_reach_a_kernel(rng):
    x, weight = torch.randn(2, 6, 5, 5), torch.randn(4, 6, 1, 1)
    right = {"input": x, "weight": weight, "weight_scale": torch.ones(4), "weight_qparams": (1, 0)}
    for wrong, error, cause in (
        ({"weight_qparams": ()}, ValueError, "weight_qparams must be"),
        ({"weight_qparams": (0, 0)}, ValueError, "weight_qparams must be"),
        ({"output_qparams": (1, 256)}, ValueError, "output_qparams must be"),
        ({"weight_scale": torch.ones(3)}, ValueError, "weight_scale must be"),
        ({"residual": x[:, :4].byte()}, ValueError, "residual_qparams must be"),
        ({"input": x.byte()}, TypeError, "input must be"),  # Six channels are no whole words.
    ):
        with pytest.raises(error, match=cause):
            call(fused.conv2d, **{**right, **wrong})
