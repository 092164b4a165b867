"""Random operands for the fused ops, and their comparison with torch's own layers in float64."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from pano_kernels.ops import fused

# In the order of pano_activation_kind: parameters for so many channels, and torch's own function.
ACTIVATIONS = {
    "": (None, lambda x, _: x),
    "relu": (None, lambda x, _: F.relu(x)),
    "prelu": (lambda channels: torch.linspace(-1, 1.5, channels), F.prelu),
    "clamp": (lambda _: torch.tensor([-0.5, 1.0]), lambda x, _: F.hardtanh(x, -0.5, 1.0)),
    "gelu": (None, lambda x, _: F.gelu(x)),
    "gelu_tanh": (None, lambda x, _: F.gelu(x, approximate="tanh")),
    "silu": (None, lambda x, _: F.silu(x)),
    "hardswish": (None, lambda x, _: F.hardswish(x)),
    "sigmoid": (None, lambda x, _: torch.sigmoid(x)),
    "hardsigmoid": (None, lambda x, _: F.hardsigmoid(x)),
    "tanh": (None, lambda x, _: torch.tanh(x)),
    "elu": (lambda _: torch.tensor([0.5]), lambda x, _: F.elu(x, 0.5)),
    "mish": (None, lambda x, _: F.mish(x)),
}


def a_map(rng, *shape):
    """In any of the layouts that reach a layer."""
    batch, channels, height, width = shape
    layout = rng.choice(["dense", "dense", "cropped", "planar"])
    if layout == "planar":
        return torch.randn(shape)
    spare = 3 * (layout == "cropped")
    whole = torch.randn(batch, height, width + spare, channels + spare).permute(0, 3, 1, 2)
    return whole[:, :channels, :, :width]


def activation(rng, channels, name=None):
    """Its name, its parameters, and its float64 function."""
    if name is None:
        name = rng.choice(rng.choice([["", "relu", "prelu"], list(ACTIVATIONS)]))
    draw, function = ACTIVATIONS[name]
    parameters = draw(channels) if draw else None
    return name, parameters, lambda x: function(x, parameters.double() if draw else None)


def moved(x, device, dtype):
    """With its strides."""
    if not isinstance(x, torch.Tensor) or (x.device.type, x.dtype) == (device, dtype):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=device).copy_(x)


def call(op, device="cpu", dtype=torch.float32, **named):
    return op(*(moved(each, device, dtype) for each in op.positional(**named))).cpu()


def check(rng, op, expected, tolerance=2e-5, device="cpu", dtype=torch.float32, **named):
    """The op gets a random epilogue."""
    tolerance = max(tolerance, 8 * torch.finfo(dtype).eps)
    scale = expected.abs().max()
    if fused.definition.has_epilogue(op):
        named["activation"], named["parameters"], first = activation(rng, expected.shape[1])
        named["final_activation"], named["final_parameters"], last = activation(
            rng, expected.shape[1]
        )
        named["residual"] = a_map(rng, *expected.shape) if rng.random() < 0.6 else None
        expected = last(first(expected) + (0 if named["residual"] is None else named["residual"]))
    actual = call(op, device, dtype, **named)
    assert actual.shape == expected.shape
    described = {name: getattr(each, "shape", each) for name, each in named.items()}
    assert (actual - expected).abs().max() < tolerance * max(scale, expected.abs().max()), described


def wide(module):
    return copy.deepcopy(module).double().eval()


def pair(rng, *values):
    return rng.choice(values), rng.choice(values)


def check_convolution(rng, conv, x, extra=(0, 0), **options):
    """`extra` is more padding below and to the right."""
    expected = wide(conv)(F.pad(x.double(), (0, extra[1], 0, extra[0])))
    padding = *conv.padding, *map(sum, zip(conv.padding, extra))
    window = {"stride": conv.stride, "padding": padding, "dilation": conv.dilation}
    named = {"input": x, "weight": conv.weight, "bias": conv.bias, "groups": conv.groups, **window}
    check(rng, fused.conv2d, expected, **named, **options)
    return fused.conv2d.layer(**named).algorithm()


def check_inverted_residual(rng, widths, size, parts, **options):
    """`parts` has the first letter of each layer."""
    inputs, hidden, outputs = widths
    x = a_map(rng, rng.choice([1, 2]), inputs if "e" in parts else hidden, *size)
    named, y = {"input": x}, x.double()
    if "n" in parts:
        named["epsilon"], y = 1e-5, F.layer_norm(y.movedim(1, 3), [inputs]).movedim(3, 1)
    side, stride, rate = rng.choice([3, 3, 5]), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
    layers = {
        "expand": nn.Conv2d(inputs, hidden, 1),
        "depthwise": nn.Conv2d(hidden, hidden, side, stride, side // 2 * rate, rate, hidden),
        "project": nn.Conv2d(hidden, outputs, 1),
    }
    for name, layer in layers.items():
        if name[0] in parts:
            named[name], named[f"{name}_bias"], y = layer.weight, layer.bias, wide(layer)(y)
        if name[0] in parts[:-1]:
            named[f"{name}_activation"], named[f"{name}_parameters"], function = activation(
                rng, hidden
            )
            y = function(y)
    if "d" in parts:
        conv = layers["depthwise"]
        named |= {"stride": conv.stride, "padding": conv.padding * 2, "dilation": conv.dilation}
    check(rng, fused.inverted_residual, y, **named, **options)


def check_pools(rng, x, **on):
    window = rng.choice([(3, 2, 1), (2, 2, 0), (3, 1, 1), (1, 2, 0), (3, 3, 0)])
    ceil, double = rng.random() < 0.5, x.double()
    named = {name: [each] * 2 for name, each in zip(("kernel", "stride", "padding"), window)}
    for kind, expected in (
        ("max", F.max_pool2d(double, *window, ceil_mode=ceil)),
        ("average", F.avg_pool2d(double, *window, ceil, False)),
        ("average with padding", F.avg_pool2d(double, *window, ceil, True)),
    ):
        check(rng, fused.pool2d, expected, input=x, kind=kind, ceil_mode=ceil, **named, **on)
    size, scale = pair(rng, 1, 2, 6, 25), torch.randn(2, x.shape[1], 1, 1)
    expected = F.adaptive_avg_pool2d(double, size) * scale
    check(
        rng,
        fused.pool2d,
        expected,
        input=x,
        kind="adaptive average",
        kernel=size,
        scale=scale,
        **on,
    )
    check(rng, fused.global_average, double.mean((2, 3), keepdim=True), input=x, **on)
