"""The modules against the published formulas, written with torchvision and torch."""

import pytest
import torch
import torch.nn.functional as F
import torchvision

import pano_kernels as pk
from support.compare import assert_close


def randomised(module, std=1.0):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=std)
    return module.double()


@pytest.mark.parametrize("bias", [False, True])
def test_deform_conv2d_takes_torchvisions_state(bias):
    arguments = 4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, bias
    theirs, ours = torchvision.ops.DeformConv2d(*arguments), pk.nn.DeformConv2d(*arguments)
    assert 0.5 * 12**-0.5 < ours.weight.abs().max() <= 12**-0.5
    ours.load_state_dict(theirs.state_dict())
    operands = torch.randn(2, 4, 7, 9), torch.randn(2, 12, 4, 7), torch.rand(2, 6, 4, 7)
    assert_close(ours(*operands), theirs(*operands))
    with pytest.raises(ValueError, match="groups must divide"):
        pk.nn.DeformConv2d(4, 6, 3, groups=4)


def test_patch_embed_starts_as_a_convolution():
    layer, x = pk.nn.DeformablePatchEmbed(3, 8, 7, 4), torch.randn(2, 3, 21, 30)
    assert_close(layer(x), F.conv2d(x, layer.conv.weight, layer.conv.bias, 4, 3))


def test_patch_embed_clamps_to_a_quarter_of_the_shorter_side():
    layer, x = (
        randomised(pk.nn.DeformablePatchEmbed(3, 8, 7, 4)),
        torch.randn(2, 3, 15, 40).double(),
    )
    offset, gate = layer.predictor(x).split([98, 49], 1)
    assert offset.abs().max() > 10
    expected = torchvision.ops.deform_conv2d(
        x, offset.clamp(-3, 3), layer.conv.weight, layer.conv.bias, 4, 3, mask=2 * gate.sigmoid()
    )
    assert_close(layer(x), expected)


def test_mlp_clamps_to_a_quarter_of_the_longer_side():
    layer, x = randomised(pk.nn.DeformableMLP(6, 5)), torch.randn(2, 6, 7, 13).double()
    offset, gate = layer.predictor(x).split([12, 6], 1)
    assert offset.abs().max() > 10
    weight = layer.linear.weight[..., None, None]
    expected = torchvision.ops.deform_conv2d(
        x, offset.clamp(-3, 3), weight, layer.linear.bias, mask=2 * gate.sigmoid()
    )
    assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("layer", "width"),
    [
        (pk.nn.DeformablePatchEmbed(3, 4, wrap=True), 10),
        (pk.nn.DeformablePatchEmbed(3, 4, 7, wrap=True), 2),
        (pk.nn.DeformablePatchEmbed(3, 4, 1, wrap=True), 5),
        (pk.nn.DeformableMLP(3, 4, wrap=True), 10),
    ],
)
def test_wrapped_layers_have_no_seam(layer, width):
    layer, x = randomised(layer), torch.randn(1, 3, 8, width).double()
    assert_close(layer(x.roll(1, 3)), layer(x).roll(1, 3))


@pytest.mark.parametrize("layer", [pk.nn.PositionAttention(16), pk.nn.ChannelAttention()])
def test_danet_attention_starts_as_the_identity_and_learns(layer):
    x = torch.randn(2, 16, 3, 5)
    output = layer(x)
    assert torch.equal(output, x)
    output.square().sum().backward()
    assert layer.gamma.grad != 0
