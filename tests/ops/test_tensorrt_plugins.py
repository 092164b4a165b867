"""Each TensorRT plugin from its creation to its enqueue, and through it its kernel."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import pano_kernels as pk
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from support import compare, deform, plugins
from support.deform import Conv
from support.deform_layers import Layer, dmlp
from support.native_layers import Attention, DeformConv, FeedForward, LayerNorm

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
INPUTS = "input", "offset", "mask", "key", "value", "residual"
LAYOUTS = {"nchw": (0, 0), "nhwc": (1, 1), "mixed": (1, 0)}  # the first input's; the others'


@pytest.fixture(scope="module")
def libraries():
    return []


@pytest.fixture
def tensorrt(backend, real_gpu, libraries, tmp_path):
    if not libraries:
        libraries.append(plugins.compile_library(tmp_path))
    return plugins.TensorRT(libraries[0], backend.device)


def arranged(x, channels_last):
    return x.movedim(1, 3) if channels_last else x


def node(operands, options, layout="nchw"):
    """The attributes and the inputs."""
    first, others = LAYOUTS[layout]
    maps = [operands[name] for name in INPUTS if name in operands]
    flags = [first, *[others] * len(maps)]
    weights = {name: each.float() for name, each in operands.items() if name not in INPUTS}
    given = {name: each for name, each in options.items() if each != ""}
    return given | weights | {"channels_last": flags}, list(map(arranged, maps, flags))


def native_node(layer, layout="nchw", **changed):
    names = {f"{prefix}activation": name for prefix, (name, _) in layer.activations().items()}
    return node(layer.operands() | changed, layer.options() | names, layout)


def check(tensorrt, layer, layout):
    output = tensorrt(layer.op, *native_node(layer, layout))
    compare.assert_close(output, arranged(layer.oracle(layer.operands()), LAYOUTS[layout][1]))


ENDING = {"residual": True, "activation": "prelu", "final_activation": "clamp"}
CASES = {
    "conv_lopsided": DeformConv(Conv(stride=(2, 1), padding=(1, 2), dilation=(1, 2)), **ENDING),
    "conv_quads": DeformConv(Conv(24, 70, (5, 17), batch=1, offset_groups=3, wrap=True)),
    "conv_groups": DeformConv(Conv(16, 6, groups=2, offset_groups=4, mask=False, bias=False)),
    "conv_depthwise": DeformConv(Conv(3, 3, groups=3, batch=1)),
    "conv_mlp": DeformConv(deform.mlp(20, 6, batch=1)),
    "attention_mit": Attention(64, 64, (5, 14), channels=64, size=(3, 45), scale=0.125),
    "attention_heads": Attention(
        10, 14, (3, 7), heads=2, channels=19, batch=2, key_first=3, value_first=10, **ENDING
    ),
    "attention_wide_values": Attention(20, 70, (1, 129)),
    "attention_one_key": Attention(4, 4, (1, 1), channels=4, bias=False),
    "feed_forward_mit": FeedForward(20, 80, 20, size=(5, 18), residual=True),
    "feed_forward_odd": FeedForward(
        7, 19, 5, expand_activation="prelu", depthwise_activation="prelu", batch=2, **ENDING
    ),
    "feed_forward_wide": FeedForward(
        8, 68, 130, -1.0, "sigmoid", "hardsigmoid", size=(1, 3), bias=False
    ),
    "layer_norm": LayerNorm(72, size=(5, 14), batch=2, **ENDING),
    "layer_norm_odd": LayerNorm(5, bias=False),
    "layer_norm_far_from_zero": LayerNorm(32, mean=100),
}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("case", CASES)
def test_layers(tensorrt, case, layout):
    check(tensorrt, CASES[case], layout)


@pytest.mark.parametrize(
    "case", ["conv_lopsided", "attention_heads", "feed_forward_odd", "layer_norm"]
)
def test_each_tensor_has_its_own_layout(tensorrt, case):
    check(tensorrt, CASES[case], "mixed")


def test_a_convolution_with_enough_tiles_for_wide_blocks(tensorrt):
    check(tensorrt, DeformConv(Conv(4, 66, (1, 1), (1, 1), padding=(0, 0), batch=56)), "nhwc")


@pytest.mark.release
@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(tensorrt, seed):
    check(tensorrt, DeformConv(deform.random_conv(seed)), list(LAYOUTS)[seed % 3])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "layer",
    [
        Attention(64, 64, (12, 64), channels=64, size=(100, 512), scale=0.125, residual=True),
        Attention(320, 320, (12, 64), 5, 320, 0.125, size=(25, 128)),
        FeedForward(64, 256, 64, size=(100, 512), residual=True),
        FeedForward(128, 512, 128, size=(50, 256), residual=True),
        LayerNorm(320, size=(25, 128)),
        DeformConv(Conv(64, 128, (100, 512), (3, 3), batch=1)),
    ],
    ids=lambda each: f"{each.op}{each.outputs}",
)
def test_layers_of_a_panorama(backend, request, layer, layout):
    """Many blocks at once, which is where a race would show."""
    if backend.emulated:
        pytest.skip("too large for the shim")
    check(request.getfixturevalue("tensorrt"), layer, layout)


def test_scores_too_large_to_exponentiate(tensorrt):
    """Each query picks one key, from any tile; the others' scores are lower by 200 or more."""
    layer, angles = Attention(2, 3, (1, 150), size=(1, 150), scale=1.0), torch.arange(150) / 24
    circle = 500 * torch.stack([angles.cos(), angles.sin()])[None, :, None]
    output = tensorrt(layer.op, *native_node(layer, input=circle.flip(3), key=circle))
    compare.assert_close(output, layer.operands()["value"].flip(3))


@pytest.mark.parametrize("case", ["attention_heads", "feed_forward_odd", "layer_norm"])
def test_a_nan_spreads_as_in_torch(tensorrt, case):
    operands = (layer := CASES[case]).operands()
    operands["input"][1, 2, 3, 4] = torch.nan
    output = tensorrt(layer.op, *native_node(layer, input=operands["input"]))
    assert torch.equal(output.isnan(), layer.oracle(operands).isnan())


def deform_layer_node(layer, dtype=torch.float32, layout="nchw"):
    sizes = {"channels": layer.channels, "out_channels": layer.outputs, "kernel_size": layer.side}
    return node(layer.operands(dtype), sizes | layer.options, layout)


@pytest.mark.parametrize(
    ("layer", "dtype", "layout"),
    [
        (
            Layer(3, 9, (14, 21), side=7, stride=4, batch=2, activation="gelu"),
            torch.float32,
            "nchw",
        ),
        (Layer(8, 5, (5, 12), side=2, wrap=True, bias=False), torch.float16, "mixed"),
        (dmlp(12, 7, (5, 13), **ENDING), torch.float32, "nhwc"),
    ],
    ids=["stem", "dpe", "dmlp"],
)
def test_deform_layers(tensorrt, layer, dtype, layout):
    output = tensorrt("PanoDeformLayer", *deform_layer_node(layer, dtype, layout))
    assert output.dtype == dtype
    compare.assert_close(output, arranged(layer.oracle(layer.operands(dtype)), LAYOUTS[layout][1]))


def test_an_engine_serves_smaller_inputs(tensorrt):
    """With the offsets' limit of the size that it is given."""
    largest, layer = Layer(4, 4, (17, 20), batch=2), Layer(4, 4, (5, 9))
    attributes, inputs = deform_layer_node(layer)
    engine = tensorrt.build("PanoDeformLayer", attributes, [largest.operands()["input"]])
    compare.assert_close(
        tensorrt.run(engine, inputs, layer.out_shape), layer.oracle(layer.operands())
    )


@pytest.fixture
def stitch(tmp_path):
    """The attributes, the inputs and the expected output. Rows of the second camera are padded."""
    export = pytest.importorskip("pano_kernels.export", exc_type=ImportError)
    rig = Rig(
        Camera.from_fov(width, height, 110, yaw_deg=yaw, name=str(yaw))
        for width, height, yaw in ((48, 32, 0), (75, 45, 150))
    )
    stitcher = Stitcher(rig, Cylinder(70, 19), mean=(0.5, 0.4, 0.6), std=(0.2, 0.3, 0.1))
    export.write_stitch_file(stitcher, [0], tmp_path / "m.stitch", margin=9)
    content = torch.tensor(list((tmp_path / "m.stitch").read_bytes()), dtype=torch.uint8)
    torch.manual_seed(0)
    frames = [torch.randint(256, (2, *x.size_hw, 3), dtype=torch.uint8) for x in rig.cameras]

    def words(x):
        return F.pad(x, (0, -x.shape[-1] % 4)).view(torch.int32)

    with pk.use_backend("reference"):
        panorama = stitcher([each.movedim(3, 1) / 255 for each in frames])
    return (
        {"stitch_file": words(content), "stitch_file_bytes": len(content)},
        [words(each.flatten(2)) for each in frames],
        panorama[..., torch.arange(-9, 79) % 70],
    )


def test_stitch(tensorrt, stitch):
    attributes, frames, expected = stitch
    compare.assert_close(tensorrt("PanoStitch", attributes, frames), expected)


def test_a_wrong_stitch_is_named(tensorrt, stitch):
    attributes, frames, _ = stitch
    for given, message in (
        (frames[:1], "it needs 2 inputs, got 1"),
        (frames[::-1], "frame 0 was exported as 32x48, which is 32x36 words, got 45x57"),
        ([frames[0], frames[1][:1]], "the frames differ in their batch size"),
        ([each.float() for each in frames], "unsupported type"),
    ):
        with pytest.raises(ValueError, match=message):
            tensorrt.build("PanoStitch", attributes, given)
    attributes["stitch_file"][2] = 7
    with pytest.raises(ValueError, match="stitch_file: it has format version 7"):
        tensorrt.build("PanoStitch", attributes, frames)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_labels(tensorrt, dtype):
    torch.manual_seed(0)
    maps = [torch.randn(2, 5, *size).to(dtype) for size in ((6, 20), (3, 10), (2, 5))]
    of_class, seen = torch.tensor([7, 1, 200, 2, 3]), torch.rand(23, 70) < 0.8
    attributes = {
        "size": (23, 80), "align_corners_sum": 1, "margin": 5, "labels": of_class, "seen": seen,
        "channels_last": (0, 1, 0, 0),
    }  # fmt: skip
    inputs = list(map(arranged, maps, attributes["channels_last"]))
    total = sum(F.interpolate(x.double(), (6, 20), None, "bilinear", True) for x in maps)
    classes = F.interpolate(total, (23, 80), None, "bilinear", False).argmax(1)[..., 5:-5]
    labels = tensorrt("PanoLabels", attributes, inputs)
    assert labels.dtype == torch.int32
    assert torch.equal(labels.long(), of_class[classes].where(seen, 255))
    with pytest.raises(ValueError, match="input needs 4 channels, got 5"):
        tensorrt.build("PanoLabels", attributes | {"labels": of_class[:4]}, inputs)


def test_labels_of_one_map_are_its_classes(tensorrt):
    logits = torch.randn(1, 256, 3, 4, generator=torch.Generator().manual_seed(0))
    attributes = {"size": (5, 7), "align_corners": 1, "channels_last": (0, 0)}
    expected = F.interpolate(logits.double(), (5, 7), None, "bilinear", True).argmax(1)
    assert torch.equal(tensorrt("PanoLabels", attributes, [logits]).long(), expected)


@pytest.mark.parametrize(
    ("case", "changed", "message"),
    [
        ("layer_norm", {"channels": None}, "the attribute channels is missing"),
        ("layer_norm", {"channels": 72.0}, "channels must be int32, got float32"),
        ("layer_norm", {"chanels": 72}, "it has no attribute chanels"),
        ("layer_norm", {"bias": torch.ones(71)}, "bias needs 72 values, got 71"),
        ("layer_norm", {"bias": torch.ones(72).half()}, "bias is neither int32, float32 nor"),
        ("layer_norm", {"bias": torch.ones(0)}, "bias is empty"),
        ("layer_norm", {"activation": "swish"}, "activation is unknown: swish"),
        ("layer_norm", {"parameters": [0.1]}, "parameters needs 72 values, got 1"),
        ("layer_norm", {"final_activation": "relu"}, "final_parameters needs 0 values, got 2"),
        ("layer_norm", {"channels_last": [0]}, "the length of channels_last must be from 2 to 3"),
        ("layer_norm", {"channels_last": [0, 0]}, "it needs 1 inputs, got 2"),
        ("layer_norm", {"channels_last": [1, 0, 0]}, "input needs 72 channels, got 14"),
        ("layer_norm", {"epsilon": -1.0}, ".*epsilon must be zero or more"),
        ("conv_mlp", {"stride": (1, 0)}, "stride must be from 1 to 4096, got 0"),
        ("conv_mlp", {"groups": 3}, "groups must divide 20 channels, got 3"),
        ("conv_mlp", {"offset_groups": 4}, r".*offset must be \[1, 8, 6, 9\], got \[1, 40, 6, 9\]"),
        ("attention_heads", {"heads": 5}, ".*heads must divide 14 channels, got 5"),
        ("attention_heads", {"key_first": 4}, r".*key is \[2, 13, 3, 7\], and has no 10 channels"),
        ("attention_heads", {"value_first": 11}, ".*value is .* no 14 channels from 11 on"),
        ("attention_wide_values", {"depth": 65}, ".*depth / heads must be from 1 to 64, got 65"),
        ("feed_forward_odd", {"hidden_channels": 18}, "expand needs 126 values, got 133"),
    ],
    ids=lambda each: "_".join(each) if isinstance(each, dict) else "",
)
def test_a_wrong_attribute_is_named(tensorrt, case, changed, message):
    attributes, inputs = native_node(layer := CASES[case])
    attributes = {name: x for name, x in (attributes | changed).items() if x is not None}
    with pytest.raises(ValueError, match=f"^{layer.op} 'layer': {message}"):
        tensorrt(layer.op, attributes, inputs)


@pytest.mark.parametrize(
    ("case", "changed", "message"),
    [
        ("layer_norm_odd", {"input": torch.ones(1, 6, 2, 2)}, "input needs 5 channels, got 6"),
        ("layer_norm_odd", {"input": torch.ones(1, 5, 2)}, "tensor 0 needs 4 dimensions, got 3"),
        ("layer_norm_odd", {"input": torch.ones(1, 5, 2, 2).half()}, "unsupported type"),
        (
            "feed_forward_odd",
            {"residual": torch.ones(2, 5, 5, 6)},
            r"residual must be \[2, 5, 5, 7\]",
        ),
        ("attention_one_key", {"key": torch.ones(2, 4, 1, 1)}, r"key must be \[1, 4, 1, 1\]"),
        ("attention_one_key", {"value": torch.ones(1, 4, 1, 2)}, r"value must be \[1, 4, 1, 1\]"),
        ("conv_depthwise", {"mask": torch.ones(1, 6, 6, 9)}, r"mask must be \[1, 6, 6, 10\]"),
    ],
    ids=lambda each: "_".join(each) if isinstance(each, dict) else "",
)
def test_a_wrong_input_is_named(tensorrt, case, changed, message):
    with pytest.raises(ValueError, match=message):
        tensorrt(CASES[case].op, *native_node(CASES[case], **changed))


def test_bytes_that_are_not_its_own_are_refused(tensorrt):
    attributes, inputs = native_node(layer := CASES["layer_norm_odd"])
    engine = tensorrt.build(layer.op, attributes, inputs)
    intact = engine.serialized
    for changed, message in (
        (
            {"serialized": intact[:8] + b"\2" + intact[9:]},
            "format version 2, and this library reads 1",
        ),
        ({"serialized": b"another vendor's"}, "not the bytes of a pano_kernels plugin"),
        ({"serialized": intact + b"\0"}, "damaged"),
        ({"op": "PanoAttention"}, "these are the bytes of PanoLayerNorm"),
        *(({"serialized": intact[:end]}, "damaged|not the bytes") for end in range(len(intact))),
    ):
        with pytest.raises(ValueError, match=message):
            tensorrt.run(engine._replace(**changed), inputs)


def test_creators_declare_the_documented_attributes(tensorrt):
    """The ONNX parser drops any other without a word."""
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8")
    sections = dict(re.findall(r"^### (Pano\w+)\n(.*?)(?=^#)", page, re.M | re.S))
    assert len(sections) == 7
    epilogue = {"activation", "parameters", "final_activation", "final_parameters"}
    for op, text in sections.items():
        names = set(re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", text, re.M))))
        shared = {"PanoStitch": set(), "PanoLabels": {"channels_last"}}
        assert tensorrt.attributes(op) == names | shared.get(op, epilogue | {"channels_last"})
