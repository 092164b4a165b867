"""Users' own modules with `plugins=True`. Each file runs on other inputs than its example."""

import collections

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.export import Session, build_engine, check_onnx, to_onnx
from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from support import lively

# One width leaves its rows short of a whole word.
RIG = Rig(
    Camera.from_fov(width, 40, 110, yaw_deg=yaw, name=str(yaw))
    for width, yaw in ((64, 0), (61, 90))
)


class Block(nn.Module):
    """SegFormer's, on tokens, and with nothing of ours."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.reduce = nn.Conv2d(width, width, 4, 4)
        self.up, self.down = nn.Linear(width, 64), nn.Linear(64, width)
        self.mix = nn.Conv2d(64, 64, 3, padding=1, groups=64)

    def forward(self, image):
        def spatial(layer, x):
            return layer(x.mT.unflatten(2, (32, -1))).flatten(2).mT

        x = self.norms[0](tokens := image.flatten(2).mT)
        reduced = spatial(self.reduce, x)
        q, k, v = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (3 * self.q(x), 3 * self.k(reduced), self.v(reduced))
        )
        tokens = tokens + self.out(((q @ k.mT * 0.3).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return tokens + self.down(F.gelu(spatial(self.mix, self.up(self.norms[1](tokens)))))


def plugins_in(path):
    found = (node.op_type for node in onnx.load(path).graph.node if node.domain == "pano_kernels")
    return dict(collections.Counter(name.removeprefix("Pano") for name in found))


@pytest.fixture
def assert_exports(path, no_grad):
    def check(module, draw, plugins):
        to_onnx(module.eval(), draw(), path, plugins=True)
        assert plugins_in(path) == plugins
        inputs = draw()
        with pk.use_backend("reference"):
            expected = module(*inputs)
        actual = Session(path)(*inputs)
        assert actual.dtype == expected.dtype
        if expected.is_floating_point():
            assert lively.error(actual, expected) <= 1e-4
        else:
            assert (actual == expected).float().mean() > 0.998
        return [node.op_type for node in onnx.load(path).graph.node if not node.domain]

    return check


def normal(*shapes):
    return lambda: tuple(map(torch.randn, shapes))


def frames():
    return tuple(torch.randint(256, (1, *x.size_hw, 3), dtype=torch.uint8) for x in RIG.cameras)


def test_deformable_layers_take_their_norms_activations_and_residuals(as_module, assert_exports):
    embed = nn.Sequential(
        pk.nn.DeformablePatchEmbed(3, 8, 5, 2, wrap=True), nn.BatchNorm2d(8), nn.PReLU()
    )
    module = as_module(
        lambda embed, mix, x: ((x := embed(x)) + mix(x).tanh()).clamp(-1, 2),
        embed,
        pk.nn.DeformableMLP(8, 8),
    )
    draw = normal((2, 3, 13, 22))
    assert assert_exports(lively.enliven(module, *draw()), draw, {"DeformLayer": 2}) == []


def test_a_deformable_convolution_at_given_offsets(as_module, assert_exports):
    conv = pk.nn.DeformConv2d(6, 4, (2, 3), (1, 2), (0, 1), (2, 1), 2, wrap=True)
    module = as_module(lambda conv, *x: (conv(*x[:3]) + x[3]).relu(), conv)
    draw = normal((2, 6, 7, 9), (2, 36, 5, 5), (2, 18, 5, 5), (2, 4, 5, 5))
    assert assert_exports(module, draw, {"DeformConv": 1}) == []


@pytest.mark.parametrize("heads", [1, 2])
def test_a_transformer_on_tokens(heads, assert_exports):
    draw = normal((1, 16, 32, 36))
    plugins = {"LayerNorm": 1, "Attention": 1, "FeedForward": 1}
    others = assert_exports(lively.enliven(Block(16, heads), *draw()), draw, plugins)
    assert not {"Softmax", "MatMul", "Erf"} & {*others}


def test_what_a_plugin_cannot_take_stays_standard(as_module, assert_exports):
    wide = as_module(lambda x: pk.position_attention(x / 8, x, x))
    assert "Softmax" in assert_exports(wide, normal((1, 65, 3, 4)), {})


def test_the_tail_takes_the_sum_the_margins_and_the_labels(as_module, assert_exports):
    hidden = torch.rand(20, 37) < 0.3

    def tail(fine, coarse):
        logits = fine + F.interpolate(coarse, fine.shape[2:], mode="bilinear", align_corners=True)
        classes = F.interpolate(logits, (20, 45), mode="bilinear").argmax(1)[..., 4:-4]
        return torch.where(classes == 2, 255, classes + 10).masked_fill(hidden, 255).int()

    draw = normal((2, 5, 6, 11), (2, 5, 3, 4))
    assert assert_exports(as_module(tail), draw, {"Labels": 1}) == []


def test_a_stitch_takes_its_normalisation_and_its_margins(as_module, assert_exports, path):
    def stitch(stitcher, *frames):
        x = stitcher([each.float().permute(0, 3, 1, 2) for each in frames])
        x = (x / 255 - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) * 3
        return torch.cat([x[..., -5:], x, x[..., :5]], 3)

    module = as_module(stitch, Stitcher(RIG, Cylinder(77, 21)))
    assert assert_exports(module, frames, {"Stitch": 1}) == []
    assert [each.shape for each in Session(path).inputs] == [(1, 40, 48), (1, 40, 46)]
    with pytest.raises(ValueError, match=r"got input1: uint8 \[1, 40, 64, 3\]"):
        Session(path)(*[frames()[0]] * 2)


def test_a_stitch_that_matches_exposure_stays_standard(as_module, assert_exports):
    module = as_module(
        lambda stitcher, *frames: stitcher([each.float().permute(0, 3, 1, 2) for each in frames]),
        Stitcher(RIG, Cylinder(40, 9), match_exposure=True),
    )
    assert "GridSample" in assert_exports(module, frames, {})


@pytest.fixture
def around_a_plugin(path):
    wide, narrow = nn.Conv2d(8, 12, 3), nn.Conv2d(12, 4, 1)
    module = nn.Sequential(
        pk.nn.DeformableMLP(4, 8), wide, nn.ReLU(), pk.nn.DeformableMLP(12, 12), narrow
    )
    return lively.enliven(module, x := torch.randn(1, 4, 9, 12)), (x,)


@pytest.mark.parametrize(("precision", "target"), [("int8", "gtx1080ti"), ("float16", "modern")])
def test_plugins_stay_float32(precision, target, around_a_plugin, path):
    options = {"precision": precision, "calibration": [around_a_plugin[1]], "plugins": True}
    (agreement,) = to_onnx(*around_a_plugin, path, target, **options)
    assert 1e-5 < agreement.rms_error < 0.1
    graph = onnx.load(path).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input)}
    edges = [name for node in graph.node if node.domain for name in (*node.input, *node.output)]
    assert {types[name] for name in edges} == {onnx.TensorProto.FLOAT}
    # Only the wide convolution pays for quantizing a plugin's output.
    quantizers = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    assert len(quantizers) == 2 * (precision == "int8")


def test_the_check_reads_the_serialized_attributes(around_a_plugin, path, monkeypatch):
    call = nodes.call
    monkeypatch.setattr(nodes, "call", lambda *x, **named: call(*x, **named | {"wrap": True}))
    with pytest.raises(ValueError, match="disagrees with PyTorch"):
        to_onnx(*around_a_plugin, path, plugins=True)
    assert not path.exists()


def test_a_node_that_cannot_run_is_named(path, trt):
    to_onnx(nn.LayerNorm(3), (torch.randn(1, 2, 4, 3),), path, plugins=True)
    with pytest.raises(ValueError, match="TensorRT-RTX takes no plugins"):
        build_engine(path)
    intact = onnx.load(path)
    for name, value, message in (
        ("plugin_version", "2", "no plugin PanoLayerNorm of version 2; upgrade"),
        ("channels", 4, "weight needs 4 values, and has 3"),
        ("channels_last", [1], "channels_last needs 2 flags"),
    ):
        (model := onnx.ModelProto()).CopyFrom(intact)
        (node,) = model.graph.node
        (attribute,) = (each for each in node.attribute if each.name == name)
        attribute.CopyFrom(onnx.helper.make_attribute(name, value))
        onnx.save(model, path)
        for reader in (check_onnx, Session):
            with pytest.raises(ValueError, match=message):
                reader(path)


def test_refusals(as_module, path):
    x = torch.randn(1, 3)
    with pytest.raises(ValueError, match="plugins need static shapes"):
        to_onnx(nn.ReLU(), (x,), path, plugins=True, max_batch=2)
    with pytest.raises(ValueError, match="only without plugins: it branches on"):
        to_onnx(as_module(lambda x: x if x.sum() > 0 else -x), (x,), path, plugins=True)
