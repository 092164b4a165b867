"""Each fused op against torch's own layers in float64, on every instruction set."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.ops import fused
from pano_kernels.ops.deform import cpu_backend
from pano_kernels.ops.fused import packing
from support import lively
from support.fused import (
    ACTIVATIONS,
    a_map,
    activation,
    call,
    check,
    check_convolution,
    check_inverted_residual,
    check_pools,
    pair,
    wide,
)

pytestmark = pytest.mark.parametrize(
    "backend", ["reference", "cpu-baseline", "cpu-avx2", "cpu-avx512"], indirect=True
)


def test_convolutions(rng):
    for _ in range(80):
        groups = rng.choice([1, 1, 1, 2, 3, 8])
        inputs, outputs = (
            groups * rng.choice(sizes if groups == 1 else [1, 2, 4, 16, 24])
            for sizes in ([1, 3, 16, 19, 48, 210], [1, 13, 16, 64, 83])
        )
        window = (
            pair(rng, 1, 1, 2, 3, 5),
            pair(rng, 1, 1, 2),
            pair(rng, 0, 0, 1, 4),
            pair(rng, 1, 1, 2),
        )
        conv = nn.Conv2d(inputs, outputs, *window, groups, bias=rng.random() < 0.7)
        x = a_map(rng, rng.choice([1, 2]), inputs, rng.randint(9, 13), rng.randint(9, 30))
        check_convolution(rng, conv, x, pair(rng, 0, 0, 1))


def test_depthwise_convolutions(rng):
    for _ in range(60):
        channels, side = rng.choice([2, 8, 19, 40, 300]), rng.choice([1, 2, 3, 3, 5, 7, 9])
        kernel, stride = (rng.choice([side, side, 1]), side), rng.choice([1, 1, 2, (1, 3)])
        window = kernel, stride, rng.choice([0, side // 2, side]), rng.choice([1, 1, 2])
        conv = nn.Conv2d(channels, channels, *window, channels)
        x = a_map(rng, rng.choice([1, 2]), channels, rng.randint(17, 20), rng.randint(17, 70))
        check_convolution(rng, conv, x, pair(rng, 0, 0, 1))


def test_narrow_groups(rng):
    for _ in range(24):
        channels, width = rng.choice([32, 48, 208]), rng.choice([4, 8, 16])
        window = pair(rng, 1, 2), rng.choice([0, 1, 3]), (rng.choice([1, 2]), 1)
        conv = nn.Conv2d(channels, channels, 3, *window, channels // width)
        check_convolution(rng, conv, a_map(rng, 2, channels, rng.randint(5, 9), rng.randint(3, 40)))


def test_winograd(rng):
    algorithms = set()
    for _ in range(50):
        kernel, dilation = (
            rng.choice([(3, 3), (3, 3), (1, 3), (3, 1), (2, 3)]),
            pair(rng, 1, 1, 2, 5),
        )
        padding = [rate + rng.choice([0, 0, 1]) for rate in dilation]
        widths = rng.choice([16, 48, 112, 210]), rng.choice([16, 38, 150])
        conv = nn.Conv2d(*widths, kernel, 1, padding, dilation, rng.choice([1, 1, 2]))
        x = a_map(rng, rng.choice([1, 2]), widths[0], rng.randint(1, 25), rng.randint(1, 45))
        algorithms.add(check_convolution(rng, conv, x))
    assert algorithms == set(range(4))


@pytest.mark.parametrize("widths", [(24, 40), (200, 136)], ids=str)
def test_winograd_over_several_tiles(widths, rng):
    conv, x = nn.Conv2d(*widths, 3, padding=1), a_map(rng, 2, widths[0], 41, 50)
    with mock.patch.object(fused.conv2d.layer, "algorithm", return_value=packing.WINOGRAD_2D):
        check_convolution(rng, conv, x)


def test_pointwise_with_a_prologue(rng):
    for inputs, outputs, size in ((512, 600, (3, 7)), (64, 256, (9, 70)), (321, 19, (20, 33))):
        conv, x = nn.Conv2d(inputs, outputs, 1), a_map(rng, 2, inputs, *size)
        check_convolution(rng, conv, x)
        scale, shift = torch.randn(2, inputs, 1, 1), torch.randn(1, inputs, 1, 1)
        name, parameters, function = activation(rng, inputs, rng.choice(["", "prelu", "silu"]))
        prologue = {
            "scale": scale,
            "shift": shift,
            "input_activation": name,
            "input_parameters": parameters,
        }
        expected = wide(conv)(function(x.double() * scale + shift))
        check(rng, fused.conv2d, expected, input=x, weight=conv.weight, bias=conv.bias, **prologue)


def test_transposed_convolutions(rng):
    for _ in range(50):
        kernel, stride, groups = pair(rng, 1, 2, 3, 4), pair(rng, 1, 2, 2, 3), rng.choice([1, 1, 2])
        named = {
            "stride": stride,
            "padding": [rng.randrange((k + 1) // 2) for k in kernel],
            "output_padding": [rng.randrange(s) for s in stride],
            "dilation": pair(rng, 1, 1, 2),
            "groups": groups,
        }
        conv = nn.ConvTranspose2d(
            groups * rng.choice([1, 3, 16]), groups * rng.choice([1, 5, 19, 70]), kernel, **named
        )
        x = a_map(rng, 2, conv.in_channels, rng.randint(1, 6), rng.randint(1, 9))
        expected = wide(conv)(x.double())
        check(
            rng,
            fused.conv_transpose2d,
            expected,
            input=x,
            weight=conv.weight,
            bias=conv.bias,
            **named,
        )


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 5), (7, 64), (9, 301)], ids=str)
def test_inverted_residuals(size, rng):
    for parts in ("nedp", "edp", "ed", "dp", "ep", "nep"):
        for widths in ((5, 21, 7), (32, 300, 80), (16, 16, 16)):
            check_inverted_residual(rng, widths, size, parts)


def deformable(rng, wrap):
    inputs, outputs = rng.choice([1, 3, 20, 70]), rng.choice([7, 32])
    patches = pk.nn.DeformablePatchEmbed(
        inputs, outputs, rng.choice([2, 3, 7]), rng.choice([1, 2, 4]), wrap=wrap
    )
    layer = rng.choice([patches, pk.nn.DeformableMLP(inputs, outputs, wrap=wrap)])
    for each in layer.predictor.parameters():
        each.normal_(std=3 * each[0].numel() ** -0.5)
    return layer, a_map(rng, 2, inputs, rng.choice([1, 6, 13]), rng.choice([1, 5, 70]))


@pytest.mark.parametrize("wrap", [False, True])
def test_deformable_layers(wrap, rng, backend, monkeypatch):
    for index in range(16):
        monkeypatch.setattr(cpu_backend, "WINDOW_BYTES", 2**24 if index % 2 else 1)
        layer, x = deformable(rng, wrap)
        with pk.use_backend("reference"):
            expected = wide(layer).unfused(x.double())
        check(rng, fused.deform_layer, expected, 1e-4, input=x, **layer._fused_arguments())
        with mock.patch.object(layer, "unfused", wraps=layer.unfused) as unfused:
            actual = layer(x)
        assert unfused.called == (backend.name == "reference")
        assert lively.error(actual, expected) < 1e-4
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


def maps(rng):
    for channels in (1, 18, 64, 330) * 4:
        yield a_map(rng, 2, channels, rng.randint(3, 19), rng.randint(3, 21))


def test_norms(rng):
    for x in maps(rng):
        channels = x.add_(5).shape[1]
        affine = {"weight": torch.randn(channels), "bias": torch.randn(channels)}
        weight, bias = (each.double() for each in affine.values())
        expected = F.layer_norm(x.double().movedim(1, 3), [channels], weight, bias).movedim(3, 1)
        check(rng, fused.layer_norm, expected, input=x, **affine)
        groups = rng.choice([1, min(2, channels), channels])
        scale, shift = call(fused.group_norm_affine, input=x, groups=groups, **affine).split(1, 3)
        expected = F.group_norm(x.double(), groups, weight, bias)
        check(rng, fused.affine, expected, input=x, scale=scale, shift=shift)


def test_gates_broadcast(rng):
    for x in maps(rng):
        scale, shift = (a_map(rng, *(rng.choice([1, side]) for side in x.shape)) for _ in range(2))
        check(rng, fused.affine, x.double() * scale + shift, input=x, scale=scale, shift=shift)
        check(rng, fused.affine, x.double(), input=x)


def test_pools(rng):
    for x in maps(rng):
        check_pools(rng, x)


def test_resizes(rng):
    for x in maps(rng):
        size, corners = (rng.randint(1, 40), rng.randint(1, 60)), rng.random() < 0.5
        expected = F.interpolate(x.double(), size, mode="bilinear", align_corners=corners)
        check(rng, fused.resize, expected, input=x, size=size, align_corners=corners)
        check(rng, fused.resize, F.interpolate(x, size).double(), input=x, size=size, nearest=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(name, rng):
    x = torch.cat([torch.linspace(-30, 30, 6001), torch.tensor([-1e12, 1e12, torch.nan])]).view(
        1, -1, 1, 1
    )
    _, parameters, function = activation(rng, x.shape[1], name)
    actual = call(fused.affine, input=x, activation=name, parameters=parameters)
    torch.testing.assert_close(
        actual, function(x.double()).float(), rtol=1e-6, atol=1e-6, equal_nan=True
    )


def test_a_max_pool_shows_nan(rng):
    x = torch.zeros(1, 20, 2, 8)
    x[0, :, 0, 0] = x[0, :, 1, 3] = torch.nan
    actual = call(fused.pool2d, input=x, kind="max", kernel=(2, 2), stride=(2, 2))
    assert torch.equal(actual.isnan(), F.max_pool2d(x, 2).isnan())


def needs_bfloat16(backend):
    if backend.name == "reference" or not fused.has_bfloat16():
        pytest.skip("needs the kernels for AVX512-BF16")


def test_bfloat16_rounds_only_the_operands(rng, backend):
    needs_bfloat16(backend)
    for inputs, kernel in ((3, 7), (64, 1), (19, 3), (210, 3)):
        conv, x = nn.Conv2d(inputs, 83, kernel, padding=kernel // 2), a_map(rng, 2, inputs, 5, 23)
        rounded = conv.weight.bfloat16().double(), conv.bias.double(), 1, kernel // 2
        named = {"weight": conv.weight, "bias": conv.bias, "padding": [kernel // 2] * 4}
        check(
            rng,
            fused.conv2d,
            F.conv2d(x.bfloat16().double(), *rounded),
            input=x,
            bf16=True,
            **named,
        )
    check_inverted_residual(rng, (33, 300, 80), (5, 70), "nedp", bf16=True, tolerance=2e-2)
    # Without offsets, DPE is a convolution.
    weight, x = torch.randn(40, 72, 3, 3), a_map(rng, 2, 72, 9, 21)
    expected = F.conv2d(x.bfloat16().double(), weight.bfloat16().double(), padding=1)
    named = {"weight": weight, "predictor": torch.zeros(27, 72, 3, 3), "bf16": True}
    check(rng, fused.deform_layer, expected, input=x, **named)


@pytest.mark.parametrize("bf16", [False, True])
def test_attention(bf16, rng, backend):
    if bf16:
        needs_bfloat16(backend)
    for heads, width, keys in ((1, 64, (5, 39)), (3, 18, (1, 1)), (2, 64, (7, 14))):
        x, key, value = (a_map(rng, 2, width, *size) for size in ((9, 23), keys, keys))
        tokens = (each.double().flatten(2).unflatten(1, (heads, -1)).mT for each in (x, key, value))
        query, keys, values = tokens
        bias = torch.randn(rng.choice([1, 2]), heads, query.shape[2], keys.shape[2])
        bias[:, :, ::2, :-1] = -torch.inf
        scores = 0.2 * query @ keys.mT + (0 if width == 18 else bias)
        expected = (scores.softmax(3) @ values).mT.reshape(x.shape)
        named = {
            "bias": None if width == 18 else bias,
            "key": key,
            "value": value,
            "heads": heads,
            "scale": 0.2,
            "bf16": bf16,
        }
        check(rng, fused.attention, expected, 2e-2 if bf16 else 2e-5, input=x, **named)


def test_wrong_arguments_never_reach_a_kernel(rng):
    x, weight = torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3)
    assert call(fused.conv2d, input=x[:0], weight=weight).shape == (0, 4, 3, 3)
    for wrong, cause in (
        ({"input": x[:, :3]}, "must have 4 channels"),
        ({"input": x[:, :, :2]}, "too small"),
        ({"residual": x}, "residual must be"),
        ({"bias": x[0, 0, 0]}, "bias must be"),
        ({"activation": "prelu"}, "no activation 'prelu'"),
        ({"stride": (0, 1)}, "must be positive"),
    ):
        with pytest.raises(ValueError, match=cause):
            call(fused.conv2d, **{"input": x, "weight": weight, **wrong})
