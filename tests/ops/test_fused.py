"""Each fused layer against torch's own layers in float64, on every instruction set."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.nn import fused
from pano_kernels.ops._core import native
from pano_kernels.ops.deform import cpu_backend
from pano_kernels.ops.fused import has_bfloat16
from support import lively

pytestmark = pytest.mark.parametrize(
    "backend", ["cpu-baseline", "cpu-avx2", "cpu-avx512"], indirect=True
)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, 3)).movedim(3, 1)


@pytest.fixture
def rng(backend, no_grad):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield random.Random(0)
    torch.set_num_threads(threads)


def a_map(rng, *shape):
    """In any of the layouts that reach a layer."""
    batch, channels, height, width = shape
    layout = rng.choice(["dense", "dense", "cropped", "planar"])
    if layout == "planar":
        return torch.randn(shape)
    spare = 3 * (layout == "cropped")
    whole = torch.randn(batch, height, width + spare, channels + spare).permute(0, 3, 1, 2)
    return whole[:, :channels, :, :width]


def check(rng, layer, plain, x, *arguments, ends=True, tolerance=2e-5):
    """`plain` is a float64 function of x. The layer gets a random ending."""
    expected = plain(x.double())
    residual = None
    if ends:
        rectifiers = [None, nn.ReLU(), nn.LeakyReLU(0.3), nn.PReLU(expected.shape[1])]
        rectifiers[3].weight.normal_()
        layer.before = rng.choice([*rectifiers, nn.GELU()])
        expected = expected if layer.before is None else wide(layer.before)(expected)
        if layer.takes_residual and rng.random() < 0.6:
            residual, layer.after = a_map(rng, *expected.shape), rng.choice(rectifiers)
            expected = expected + residual
            expected = expected if layer.after is None else wide(layer.after)(expected)
    with mock.patch.object(native, "run_on_cpu", wraps=native.run_on_cpu) as kernel:
        actual = layer.eval()(x, *arguments, residual=residual)
    assert kernel.called
    assert lively.error(actual, expected) < tolerance, (layer, x.shape)
    return actual


def wide(module):
    return copy.deepcopy(module).double().eval()


def pair(rng, *values):
    return rng.choice(values), rng.choice(values)


def test_convolutions(rng):
    for _ in range(60):
        inputs, outputs = rng.choice([1, 3, 16, 19, 48, 210]), rng.choice([1, 13, 16, 64, 83])
        window = (
            pair(rng, 1, 1, 2, 3, 5),
            pair(rng, 1, 1, 2),
            pair(rng, 0, 0, 1, 4),
            pair(rng, 1, 1, 2),
        )
        conv = nn.Conv2d(inputs, outputs, *window, bias=rng.random() < 0.7)
        x = a_map(rng, rng.choice([1, 2]), inputs, rng.randint(9, 13), rng.randint(9, 30))
        check(rng, fused.Convolution(conv), wide(conv), x)


def test_winograd(rng):
    for _ in range(40):
        kernel, dilation = rng.choice([(3, 3), (1, 3), (3, 1), (2, 3)]), pair(rng, 1, 1, 2, 5)
        padding = [rate + rng.choice([0, 0, 1]) for rate in dilation]
        conv = nn.Conv2d(
            rng.choice([16, 48, 112]), rng.choice([16, 37, 150]), kernel, 1, padding, dilation
        )
        x = a_map(rng, rng.choice([1, 2]), conv.in_channels, rng.randint(1, 11), rng.randint(1, 45))
        check(rng, layer := fused.Convolution(conv), wide(conv), x)
        assert layer._packed[0].axis


def test_wide_pointwise(rng):
    for inputs, outputs, size in ((512, 600, (3, 7)), (64, 256, (9, 70)), (320, 19, (20, 33))):
        conv = nn.Conv2d(inputs, outputs, 1)
        check(rng, fused.Convolution(conv), wide(conv), a_map(rng, 2, inputs, *size))


def test_transposed_convolutions(rng):
    for _ in range(40):
        kernel, stride = pair(rng, 1, 2, 3, 4), pair(rng, 1, 2, 2, 3)
        padding, extra = (
            [rng.randrange((k + 1) // 2) for k in kernel],
            [rng.randrange(s) for s in stride],
        )
        conv = nn.ConvTranspose2d(
            rng.choice([3, 16]), rng.choice([5, 19]), kernel, stride, padding, extra
        )
        x = a_map(rng, 2, conv.in_channels, rng.randint(1, 6), rng.randint(1, 9))
        check(rng, fused.TransposedConvolution(conv), wide(conv), x)


def feed_forward(width, hidden, outputs, whole):
    norm = ChannelNorm(width)
    norm.weight.normal_(), norm.bias.normal_()
    depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
    parts = [norm, nn.Conv2d(width, hidden, 1), depthwise, nn.GELU(), nn.Conv2d(hidden, outputs, 1)]
    if not whole:
        parts[0] = parts[3] = None
    return parts, wide(nn.Sequential(*filter(None, parts)))


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 5), (7, 64), (9, 131)], ids=str)
def test_feed_forward(size, rng):
    for widths in ((5, 21, 7, True), (32, 300, 80, True), (16, 16, 16, False)):
        parts, plain = feed_forward(*widths)
        check(
            rng, fused.FeedForward(*parts), plain, a_map(rng, rng.choice([1, 2]), widths[0], *size)
        )


def deformable(rng, wrap):
    inputs, outputs = rng.choice([1, 3, 20, 70]), rng.choice([7, 32])
    patches = pk.nn.DeformablePatchEmbed(
        inputs, outputs, rng.choice([2, 3, 7]), rng.choice([1, 2, 4]), wrap=wrap
    )
    layer = rng.choice([patches, pk.nn.DeformableMLP(inputs, outputs, wrap=wrap)])
    for each in layer.predictor.parameters():
        each.normal_(std=3 * each[0].numel() ** -0.5)

    def plain(x):
        with pk.use_backend("reference"):
            return wide(layer)(x)

    return layer, plain, a_map(rng, 2, inputs, rng.choice([1, 6, 13]), rng.choice([1, 5, 70]))


@pytest.mark.parametrize("wrap", [False, True])
def test_deformable_layers(wrap, rng, monkeypatch):
    for index in range(16):
        monkeypatch.setattr(cpu_backend, "WINDOW_BYTES", 2**24 if index % 2 else 1)
        layer, plain, x = deformable(rng, wrap)
        check(rng, fused.Deformable(layer), plain, x, tolerance=1e-4)
        with mock.patch.object(layer, "unfused", side_effect=AssertionError):
            actual = layer(x)
        assert lively.error(actual, plain(x.double())) < 1e-4
        assert actual.stride() == layer.unfused(x).stride()


def test_a_module_follows_its_weights_and_hooks(rng):
    layer, x = pk.nn.DeformableMLP(4, 4), torch.randn(1, 4, 8, 8)
    first = layer(x)
    layer.predictor[1].weight.data.zero_()
    torch.testing.assert_close(layer(x), layer.linear(x.movedim(1, 3)).movedim(3, 1))
    assert not torch.allclose(first, layer(x))
    layer.predictor.register_forward_hook(hook := mock.Mock(return_value=None))
    layer(x)
    assert hook.called
    layer = pk.nn.DeformableMLP(4, 4)
    layer.predictor[0] = nn.Conv2d(4, 4, 5, padding=2, groups=4)
    assert torch.equal(layer(x), layer.unfused(x))


def test_norms_pools_and_resizes(rng):
    for channels in (1, 19, 64) * 3:
        x = a_map(rng, 2, channels, rng.randint(3, 9), rng.randint(3, 21)).add_(1)
        norms = ChannelNorm(channels), nn.GroupNorm(1, channels), nn.BatchNorm2d(channels)
        for each in (*(p for norm in norms for p in norm.parameters()), norms[2].running_var):
            each.uniform_(0.5, 2)
        check(rng, fused.Norm(norms[0]), wide(norms[0]), x, ends=False)
        check(rng, fused.Scale(norms[2]), wide(norms[2]), x)
        gate = torch.randn(rng.choice([(1,), (1, channels, 1, 1), (2, channels, 1, 1)]))
        check(rng, fused.Scale(), gate.mul, x, gate)
        window = rng.choice([(3, 2, 1), (2, 2, 0), (3, 1, 1), (1, (2, 1), 0)])
        most = nn.MaxPool2d(*window, ceil_mode=rng.random() < 0.5)
        check(rng, fused.Pool(most), most, x)
        mean = nn.Sequential(norms[1], nn.AvgPool2d(*window, count_include_pad=False))
        check(rng, fused.Pool(*mean), wide(mean), x)
        size, corners = (rng.randint(1, 20), rng.randint(1, 40)), rng.random() < 0.5
        resized = F.interpolate(x.double(), size, mode="bilinear", align_corners=corners)
        check(rng, fused.Resize(), lambda _, resized=resized: resized, x, size, corners)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU()], ids=str)
def test_activations_over_the_whole_range(activation, rng):
    layer = fused.Scale()
    layer.before = activation
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, torch.nan])])
    expected = activation(x.double()).float()
    torch.testing.assert_close(
        layer(x.view(1, -1, 1, 1)).flatten(), expected, rtol=2e-7, atol=2e-7, equal_nan=True
    )


def test_bfloat16_rounds_only_the_factors(rng):
    if not has_bfloat16():
        pytest.skip("needs AVX512-BF16")
    for inputs, kernel in ((3, 7), (64, 1), (19, 3), (210, 3)):
        conv, x = nn.Conv2d(inputs, 83, kernel, padding=kernel // 2), a_map(rng, 2, inputs, 5, 23)
        rounded = conv.weight.bfloat16().double(), conv.bias.double(), 1, kernel // 2
        expected = F.conv2d(x.bfloat16().double(), *rounded)
        check(rng, fused.Convolution(conv, dtype=torch.bfloat16), lambda _, y=expected: y, x)
    parts, plain = feed_forward(33, 300, 80, True)
    layer = fused.FeedForward(*parts, dtype=torch.bfloat16)
    check(rng, layer, plain, a_map(rng, 1, 33, 5, 70), tolerance=1e-2)


def test_attention_in_bfloat16(rng):
    if not has_bfloat16():
        pytest.skip("needs AVX512-BF16")
    for heads, width, keys in ((1, 64, (5, 39)), (3, 18, (1, 1)), (2, 64, (7, 14))):
        x, key, value = (torch.randn(2, width, *size) for size in ((9, 23), keys, keys))
        tokens = (each.double().flatten(2).unflatten(1, (heads, -1)).mT for each in (x, key, value))
        expected = F.scaled_dot_product_attention(*tokens, scale=0.2).mT.reshape(x.shape)
        arguments = key, value, heads, 0.2
        check(
            rng,
            fused.PairedAttention(),
            lambda _, y=expected: y,
            x,
            *arguments,
            ends=False,
            tolerance=2e-2,
        )


def test_what_the_kernel_cannot_take_goes_to_the_layers(rng):
    conv = nn.Conv2d(4, 4, 3)
    layer, x = fused.Convolution(conv), torch.randn(2, 4, 5, 5)
    row = torch.randn(1, 4, 1, 3)
    torch.testing.assert_close(layer(x, residual=row), conv(x) + row)
    assert layer(x[:0]).shape == (0, 4, 3, 3)
    for wrong in (x[:, :3], x[:, :, :2]):
        with pytest.raises(RuntimeError):
            layer(wrong)
