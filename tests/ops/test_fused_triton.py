"""The fused ops' Triton kernels against torch's own layers in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.ops import fused
from support.fused import (
    ACTIVATIONS,
    a_map,
    activation,
    call,
    check,
    check_convolution,
    check_inverted_residual,
    check_pools,
    wide,
)

pytest.importorskip("triton")
from pano_kernels.ops._core import triton_launch

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def rng(backend, no_grad, monkeypatch, request):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return random.Random(request.node.name)


_HALF = [pytest.param(each, marks=pytest.mark.release) for each in ("float16", "bfloat16")]


@pytest.fixture(params=["float32", *_HALF])
def on(request, backend):
    if request.param == "bfloat16" and backend.emulated:
        pytest.skip("the interpreter would only repeat float16's path")
    return {"device": backend.device, "dtype": getattr(torch, request.param)}


CONVOLUTIONS = {
    "linear": ((64, 48, 1), (2, 5, 9)),
    "odd_linear": ((19, 70, 1), (1, 3, 23)),
    "one_pixel": ((1, 1, 1), (1, 1, 1)),
    "stem": ((3, 24, 7, 4, 3), (2, 17, 30)),
    "dilated": ((64, 16, 3, 1, 2, 2), (1, 6, 7)),
    "oblong": ((20, 13, (1, 3), (2, 1), (0, 4)), (2, 5, 6)),
    "split_depth": ((144, 16, 4, 4), (1, 9, 9)),
    "grouped": ((12, 18, 3, 1, 1, 1, 3), (2, 5, 6)),
    "depthwise": ((40, 40, 3, 1, 1, 1, 40), (1, 5, 19)),
    "strided_depthwise": ((19, 19, (3, 2), (2, 3), 2, (2, 1), 19), (1, 13, 11)),
    "large_depthwise": ((8, 8, 9, 1, 4, 1, 8), (1, 5, 6)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, rng, on):
    arguments, (batch, *size) = CONVOLUTIONS[name]
    conv = nn.Conv2d(*arguments, bias=rng.random() < 0.7)
    x = a_map(rng, batch, conv.in_channels, *size)
    check_convolution(rng, conv, x, (0, int(name in ("stem", "odd_linear"))), **on)


@pytest.mark.parametrize("inputs", [16, 70, 128])
def test_prologues(inputs, rng, on):
    conv, x = nn.Conv2d(inputs, 24, 1), a_map(rng, 2, inputs, 3, 7)
    layer = {"weight": conv.weight, "bias": conv.bias, **on}
    scale, shift = torch.randn(2, inputs, 1, 1), torch.randn(1, inputs, 1, 1)
    name, parameters, function = activation(rng, inputs, rng.choice(["prelu", "silu"]))
    prologue = {"input_activation": name, "input_parameters": parameters}
    expected = wide(conv)(function(x.double() * scale + shift))
    check(rng, fused.conv2d, expected, input=x, scale=scale, shift=shift, **prologue, **layer)
    x = (x + 100).to(on["dtype"])  # A mean far from zero cancels in careless moments.
    expected = wide(conv)(F.layer_norm(x.double().movedim(1, 3), [inputs]).movedim(3, 1))
    check(rng, fused.conv2d, expected, input=x, epsilon=1e-5, **layer)


@pytest.mark.parametrize(("parts", "sms"), [("nedp", 0.01), ("ed", 132), ("dp", 132), ("nep", 132)])
def test_inverted_residuals(parts, sms, rng, on, monkeypatch):
    """How many multiprocessors there are to fill decides which layers share a kernel."""
    monkeypatch.setattr(triton_launch, "sm_count", lambda _: sms)
    check_inverted_residual(rng, (5, 40, 7), (3, 9), parts, **on)


DEFORMABLE = {
    "stem": lambda wrap: pk.nn.DeformablePatchEmbed(3, 24, 5, 4, wrap=wrap),
    "wide": lambda wrap: pk.nn.DeformablePatchEmbed(64, 7, wrap=wrap),
    "mlp": lambda wrap: pk.nn.DeformableMLP(32, 32, wrap=wrap),
    "odd_mlp": lambda wrap: pk.nn.DeformableMLP(19, 7, wrap=wrap),
    "wide_mlp": lambda wrap: pk.nn.DeformableMLP(260, 16, wrap=wrap),
}
_WRAPPED = "stem", "odd_mlp"


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        pytest.param(name, wrap, marks=() if wrap == (name in _WRAPPED) else pytest.mark.release)
        for name in DEFORMABLE
        for wrap in (False, True)
    ],
)
def test_deformable_layers(name, wrap, rng, on):
    layer = DEFORMABLE[name](wrap)
    for each in layer.predictor.parameters():
        each.normal_(std=1.5 * each[0].numel() ** -0.5)
    inputs = layer._fused_arguments()["weight"].shape[1]
    # The tall one's offsets go round the seam more than once.
    size = (4, 4) if name == "wide_mlp" else (12, 2) if name == "odd_mlp" else (5, 9)
    x, layer = a_map(rng, 2, inputs, *size).to(on["dtype"]), layer.to(on["dtype"])
    with pk.use_backend("reference"):
        expected = wide(layer).unfused(x.double())
    check(rng, fused.deform_layer, expected, 1e-4, input=x, **layer._fused_arguments(), **on)


@pytest.mark.parametrize("channels", [1, 18, 64, 330])
def test_pixelwise_ops(channels, rng, on):
    x = a_map(rng, 2, channels, 3, 7).add_(5).to(on["dtype"])
    weight, bias = torch.randn(2, channels)
    pixels = x.double().movedim(1, 3)
    expected = F.layer_norm(pixels, [channels], weight.double(), bias.double()).movedim(3, 1)
    check(rng, fused.layer_norm, expected, input=x, weight=weight, bias=bias, **on)
    scale, shift = (a_map(rng, *(rng.choice([1, side]) for side in x.shape)) for _ in range(2))
    expected = x.double() * scale + shift
    check(rng, fused.affine, expected, input=x, scale=scale, shift=shift, **on)
    size, corners = (rng.randint(1, 7), rng.randint(1, 12)), rng.random() < 0.5
    expected = F.interpolate(x.double(), size, mode="bilinear", align_corners=corners)
    check(rng, fused.resize, expected, input=x, size=size, align_corners=corners, **on)
    expected = F.interpolate(x.float(), size).double()
    check(rng, fused.resize, expected, input=x, size=size, nearest=True, **on)


@pytest.mark.parametrize("shape", [(2, 18, 5, 7), (2, 64, 3, 4)], ids=str)
def test_pools(shape, rng, on):
    check_pools(rng, a_map(rng, *shape), **on)


@pytest.mark.parametrize(("shape", "groups"), [((2, 18, 5, 7), 3), ((2, 3, 41, 53), 1)], ids=str)
def test_moments(shape, groups, rng, on):
    x, (weight, bias) = a_map(rng, *shape).add_(50).to(on["dtype"]), torch.randn(2, shape[1])
    check(rng, fused.global_average, x.double().mean((2, 3), keepdim=True), input=x, **on)
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    both = call(fused.group_norm_affine, input=x, weight=weight, bias=bias, groups=groups, **on)
    expected = F.group_norm(x.double(), groups, weight.double(), bias.double())
    scale, shift = both.double().split(1, 3)
    torch.testing.assert_close(x * scale + shift, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(name, rng, backend):
    special = torch.tensor([-1e12, 1e12, 1e-4, torch.nan])
    x = torch.cat([torch.linspace(-30, 30, 601), special]).view(1, -1, 1, 1)
    _, parameters, function = activation(rng, x.shape[1], name)
    actual = call(fused.affine, backend.device, input=x, activation=name, parameters=parameters)
    expected = function(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize(("heads", "width", "keys"), [(1, 64, (5, 28)), (3, 18, (1, 1))])
@pytest.mark.parametrize("has_bias", [False, True])
def test_attention(heads, width, keys, has_bias, rng, on):
    x, key, value = (a_map(rng, 2, width, *size) for size in ((3, 23), keys, keys))
    query, keys, values = (
        each.double().flatten(2).unflatten(1, (heads, -1)).mT for each in (x, key, value)
    )
    bias = torch.randn(1, heads, query.shape[2], keys.shape[2])
    bias[:, :, ::2, :-1] = -torch.inf
    scores = 0.2 * query @ keys.mT + (bias if has_bias else 0)
    expected = (scores.softmax(3) @ values).mT.reshape(x.shape)
    named = {"key": key, "value": value, "heads": heads, "bias": bias if has_bias else None}
    check(rng, fused.attention, expected, input=x, scale=0.2, **named, **on)
