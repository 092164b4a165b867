"""Each rewrite keeps the results, happens where it should, and not where it must not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from support.inference import Net, conv, norm, operators, steps

LARGE = (1, 8, 150, 260), (2, 8, 131, 140)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(8), nn.PReLU(), nn.GELU(),
        nn.GELU("tanh"), nn.SiLU(True), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh(),
        nn.ELU(0.7), nn.Mish(), nn.Hardtanh(-0.2, 0.3), Net(lambda _, x: x * x.sigmoid()),
        Net(lambda _, x: x.clamp(min=0.1)), Net(lambda _, x: x.clamp(max=0.1)),
    ],
    ids=str,
)  # fmt: skip
def test_a_layer_with_its_norm_and_activation_is_one_kernel(activation):
    (step,) = steps(nn.Sequential(conv(), norm(), activation, nn.Dropout()))
    assert (step.operator, step.layers) == ("fused_conv2d", ("0", "1", "2"))


@pytest.mark.parametrize(
    "layer",
    [
        conv(groups=2), conv(groups=8), conv(dilation=3), conv(stride=2, bias=False),
        nn.Conv2d(8, 8, 4, padding="same"), nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv()),
        nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=2),
        pk.nn.DeformablePatchEmbed(8, 8), pk.nn.DeformableMLP(8, 8, wrap=True),
    ],
    ids=lambda each: str(each)[:70],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_scalings_fold_into_every_kind_of_layer(layer):
    gains = nn.Parameter(torch.randn(8, 1, 1))
    body = lambda m, x: (2 * m.norm(m.layer(x)) * m.gains - m.gains) / 3  # noqa: E731
    assert len(steps(Net(body, layer=layer, norm=norm(), gains=gains))) == 1


def residual(m, x):
    y = m.b(m.a(x).relu_())
    y += x
    return y.relu_()


def squeeze_and_excite(m, x):
    x = m.a(x)
    return m.d(x * m.c(m.b(F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid())


def read_twice(m, x):
    y = m.a(x)
    return m.n(y), y.relu(), y


def pyramid(m, x):
    fine, coarse = m.a(x).relu(), m.s(x).relu()
    return m.k(fine + F.interpolate(coarse, x.shape[2:], mode="bilinear"))


def joined_pyramid(m, x):
    coarse = F.interpolate(m.s(x).relu(), x.shape[2:], mode="nearest")
    return m.j(torch.cat([coarse, m.a(x).relu()], 1))


PARTS = {
    "a": conv(), "b": conv(kernel=1), "c": conv(kernel=1), "d": conv(kernel=1), "n": norm(),
    "s": conv(stride=2), "k": conv(8, 3, 1), "j": conv(16, 3, 1), "n16": norm(16),
    "g": nn.GroupNorm(2, 8), "i": nn.InstanceNorm2d(8), "w": conv(groups=8),
    "field": nn.Parameter(torch.randn(1, 1, 12, 20)), "slopes": nn.PReLU(16),
}  # fmt: skip
CASES = {
    "residual": (residual, "conv2d conv2d"),
    "shortcut": (lambda m, x: x + m.w(x), "conv2d"),
    "shortcut past a ReLU": (lambda m, x: x + m.a(x).relu(), "conv2d"),
    "merged": (lambda m, x: m.k(m.a(x)), "conv2d"),
    "gate": (squeeze_and_excite, "conv2d global_average conv2d conv2d conv2d"),
    "pre-activation": (lambda m, x: m.b(m.n(x).relu()), "conv2d"),
    "norm before padding": (lambda m, x: m.a(m.n(x)), "affine conv2d"),
    "norm after a ReLU": (lambda m, x: m.n(m.a(x).relu()), "conv2d affine"),
    "three activations": (lambda m, x: m.a(x).relu().tanh().sigmoid(), "conv2d affine"),
    "read twice": (read_twice, "conv2d affine affine"),
    "square": (lambda m, x: (y := m.a(x)) * y + y, "conv2d affine"),
    "twice itself": (lambda m, x: (y := m.a(x)) + y, "conv2d affine"),
    "difference": (lambda m, x: m.a(x) - m.b(x), "conv2d conv2d affine"),
    "weighted sum": (lambda m, x: torch.add(m.a(x), m.b(x), alpha=2), "conv2d conv2d add"),
    "pyramid": (pyramid, "conv2d conv2d conv2d conv2d resize"),
    "joined pyramid": (joined_pyramid, "conv2d conv2d conv2d resize conv2d"),
    "group norm": (lambda m, x: m.g(x).relu(), "group_norm_affine affine"),
    "instance norm": (lambda m, x: m.b(m.i(x)), "group_norm_affine conv2d"),
    "pooled norm": (
        lambda m, x: F.avg_pool2d(m.g(x), 3, 1, 1, count_include_pad=False),
        "group_norm_affine pool2d",
    ),
    "norm pooled with zeros": (
        lambda m, x: F.avg_pool2d(m.g(x), 3, 1, 1),
        "group_norm_affine affine pool2d",
    ),
    "norm of a join": (
        lambda m, x: m.j(
            m.slopes(m.n16(torch.cat([m.s(x), F.max_pool2d(x, 2, ceil_mode=True)], 1)))
        ),
        "conv2d pool2d cat conv2d",
    ),
    "fractional scale": (
        lambda _, x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        "upsample_bilinear2d",
    ),
    "whole scale": (lambda _, x: F.interpolate(x, scale_factor=3.0), "resize"),
    "unpooling": (
        lambda m, x: F.max_unpool2d(
            *F.max_pool2d(m.a(x), 2, return_indices=True), 2, output_size=x.shape
        ),
        "conv2d max_pool2d_with_indices max_unpool2d",
    ),
    "circular": (lambda m, x: m.a(F.pad(x, (1, 1, 0, 0), "circular")), "pad conv2d"),
    "padded with ones": (lambda m, x: m.a(F.pad(x, (1, 1), value=1.0)), "pad conv2d"),
    "cropped by padding": (lambda m, x: m.a(F.pad(x, (1, -1))), "pad conv2d"),
    "dynamic weights": (lambda m, x: F.conv2d(x, m.b.weight * x.amax()), "amax mul convolution"),
}


@pytest.mark.parametrize("name", CASES)
def test_patterns(name):
    body, expected = CASES[name]
    assert sorted(operators(Net(body, **PARTS))) == sorted(expected.split())


def test_a_constant_that_varies_by_pixel_is_not_folded():
    assert operators(Net(lambda m, x: m.a(x) * m.field, **PARTS), (2, 8, 12, 20)) == [
        "conv2d",
        "affine",
    ]


def test_only_classes_are_resized():
    fast = pk.optimize(Net(pyramid, **PARTS), (x := torch.randn(1, 8, 12, 20),))
    (resize,) = (
        each for each in fast.plan(x).graph.nodes if each.target.__name__ == "fused_resize"
    )
    assert resize.meta["val"].shape[1] == 3


def inverted_residual(m, x):
    return x + m.project(F.relu6(m.depthwise(F.relu6(m.expand(x)))))


def test_large_hidden_feature_maps_stay_in_the_cache():
    parts = {
        "expand": conv(8, 48, 1),
        "depthwise": conv(48, 48, groups=48),
        "project": conv(48, 8, 1),
    }
    assert operators(Net(inverted_residual, **parts), *LARGE) == ["inverted_residual"]
    for names in (("expand", "depthwise"), ("expand", "project")):
        first, last = map(parts.get, names)
        assert operators(nn.Sequential(first, nn.SiLU(), last), *LARGE) == ["inverted_residual"]


def convnext(m, x):
    y = m.norm(m.depthwise(x).permute(0, 2, 3, 1))
    return x + (m.gamma * m.second(F.gelu(m.first(y)))).permute(0, 3, 1, 2)


def test_linear_layers_on_pixels_fuse_as_convolutions():
    layer_norm = nn.LayerNorm(8)
    for each in layer_norm.parameters():
        nn.init.normal_(each)
    block = Net(
        convnext, norm=layer_norm, depthwise=conv(kernel=7, groups=8), first=nn.Linear(8, 32),
        second=nn.Linear(32, 8), gamma=nn.Parameter(torch.randn(8)),
    )  # fmt: skip
    assert operators(block, *LARGE) == ["conv2d", "inverted_residual"]


def heads(m, x):
    tokens = x.flatten(2).mT
    return m.qkv(tokens).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)


def written_out(m, x):
    q, k, v = heads(m, x)
    return m.out(((q @ k.transpose(-2, -1) * 0.3).softmax(-1) @ v).transpose(1, 2).flatten(2))


def scaled_first(m, x):
    q, k, v = heads(m, x)
    return (q / 2 @ k.mT).softmax(3) @ v


def by_channel(m, x):
    q, k, v = (each(x).flatten(2) for each in (m.b, m.c, m.d))
    return torch.bmm(v, torch.bmm(q.permute(0, 2, 1), k).softmax(-1).permute(0, 2, 1)).view_as(x)


def masked(m, x, hidden=0):
    rows = torch.arange(x.shape[2] * x.shape[3])
    return F.scaled_dot_product_attention(
        *heads(m, x), (rows[:, None] - rows).abs() < rows[:, None] + 1 - hidden
    )


def biased_in_windows(m, x):
    q, k, v = heads(m, x)
    ramp = torch.arange(q.shape[2] ** 2).view(q.shape[2], -1).float()
    scores = (q @ k.mT + ramp.sin()).view(-1, *ramp.shape) + torch.stack(
        [ramp.cos(), ramp * 0]
    ).repeat(len(x), 1, 1)
    return scores.view(len(x), 2, *ramp.shape).softmax(-1) @ v


def over_queries(m, x):
    q, k, v = heads(m, x)
    return (q @ k.mT).softmax(-2) @ v


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (written_out, True), (scaled_first, True), (by_channel, True), (over_queries, False),
        (lambda m, x: F.scaled_dot_product_attention(*heads(m, x)), True),
        (lambda m, x: F.scaled_dot_product_attention(*heads(m, x), is_causal=True), False),
        (masked, True), (lambda m, x: masked(m, x, 1), False), (biased_in_windows, True),
        (lambda m, x: m.layer(x.flatten(2).mT), True),
        (lambda m, x: pk.position_attention(m.b(x), m.c(x), m.d(x), heads=2), True),
    ],
)  # fmt: skip
def test_attention(body, is_fused):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = Net(body, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), layer=layer, **PARTS)
    assert ("attention" in operators(module)) == is_fused


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 5, 8), (2, 8, 8, 8), (2, 3, 4, 5, 8)], ids=str)
def test_tokens_of_any_rank(shape):
    module = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 5))
    assert operators(module, shape) == ["layer_norm", "conv2d", "conv2d"]


def test_explain_says_why_a_layer_has_no_kernel():
    module = nn.Sequential(
        conv(kernel=5),
        nn.Softplus(),
        nn.MaxPool2d(3, dilation=2),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 1),
    )
    explained = steps(module)
    assert str(explained).splitlines() == [
        "0: fused_conv2d (5×5)",
        "1: softplus (PyTorch's, since no kernel has this operator)",
        "2: max_pool2d (PyTorch's, since it has a dilation or a divisor)",
        "4: convolution (PyTorch's, since its input is not [B, C, H, W])",
        "1 of 4 steps run on pano_kernels.",
    ]
    x = torch.randn(1, 8, 9, 9).double()
    assert "float64 on cpu" in pk.explain(pk.optimize(module.double(), (x,)))[0].reason
    with pytest.raises(TypeError, match="what optimize gave"):
        pk.explain(module)
