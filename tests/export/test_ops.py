"""Users' own modules on our ops. Each file runs on other inputs than it was exported with."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.export import Session, build_engine, to_onnx
from pano_kernels.geometry import Camera, Cylinder, Equirectangular, Rig, Stitcher
from support import lively

RIG = Rig(
    Camera.from_fov(width, height, 110, yaw_deg=yaw, name=str(yaw))
    for width, height, yaw in ((96, 64, 0), (150, 90, 80), (41, 33, -70))
)


def normal(*shape, scale=1):
    return lambda: scale * torch.randn(shape)


def pixels(*shape):
    return lambda: torch.randint(256, shape, dtype=torch.uint8)


def unpool(x, values):
    _, indices = F.max_pool2d(x.round(), 2, return_indices=True)  # Rounding makes ties.
    return F.max_unpool2d(values, indices, 2, output_size=x.shape[2:])


def layers(wrap):
    return nn.Sequential(
        pk.nn.DeformablePatchEmbed(3, 8, 5, 2, wrap=wrap),
        pk.nn.DeformableMLP(8, 16, wrap=wrap),
        pk.nn.PositionAttention(16),
        nn.GroupNorm(2, 16),
        pk.nn.ChannelAttention(),
        nn.Conv2d(16, 16, 3, padding=1, padding_mode="circular"),
        nn.InstanceNorm2d(16, affine=True),
        pk.nn.FastAttention(16),
    )


FRAMES = [pixels(2, 3, *camera.size_hw) for camera in RIG.cameras]
COORDS = normal(1, 5, 7, 2, scale=9)
CASES = {
    "layers": (lambda: layers(False), normal(2, 3, 13, 22)),
    "wrapped layers": (lambda: layers(True), normal(1, 3, 13, 22)),
    "groups": (
        lambda: pk.nn.DeformConv2d(6, 4, (2, 3), (1, 2), (0, 1), (2, 1), 2, wrap=True),
        normal(2, 6, 7, 9), normal(2, 36, 5, 5, scale=20), normal(2, 18, 5, 5),
    ),
    "far offsets": (
        lambda: pk.nn.DeformConv2d(2, 2, 1), normal(1, 2, 4, 4), normal(1, 2, 4, 4, scale=1e20)
    ),
    "remap": (lambda x, at: pk.remap(x, at, fill=0.5), normal(2, 3, 9, 11), COORDS),
    "remap bytes": (lambda x, at: pk.remap(x, at, wrap=True), pixels(2, 3, 9, 11), COORDS),
    "nearest": (
        lambda x, at: pk.remap(x, at, mode="nearest", fill=255, wrap=True),
        pixels(2, 1, 9, 11), COORDS,
    ),
    "power": (lambda x: x**3, normal(2, 5)),
    "argmax": (lambda x: pk.upsample_argmax(x, (11, 30)), normal(2, 5, 4, 9)),
    "unpool": (unpool, normal(2, 3, 9, 12), normal(2, 3, 4, 6)),
}  # fmt: skip
STITCHERS = {
    "plain": (RIG, Cylinder(77, 21), {"blend": "none", "antialias": False}),
    "bytes": (RIG, Cylinder(77, 21), {}),
    "normalised": (RIG, Cylinder(77, 21), {"mean": (0.1, 0.2, 0.3), "std": (1, 2, 3)}),
    "exposure": (RIG, Cylinder(77, 21), {"match_exposure": True}),
    "seam": (Equirectangular(96, 64), Camera.from_fov(15, 9, 100, yaw_deg=175), {}),
}


@pytest.fixture
def assert_exports(path, run_onnx, trt, no_grad):
    def check(module, draws):
        to_onnx(module, tuple(draw() for draw in draws), path)
        inputs = [draw() for draw in draws]
        with pk.use_backend("reference"):  # The kernels blend bytes in fixed point.
            actual, expected = run_onnx(path, *inputs), module.eval()(*inputs)
        assert actual.dtype == expected.dtype
        if expected.is_floating_point():
            assert lively.error(actual, expected) <= 1e-4
        else:  # A half can round either way.
            assert (actual == expected).float().mean() > 0.99
            assert (actual.int() - expected.int()).abs().max() <= 1
        assert build_engine(path).exists()

    return check


@pytest.mark.parametrize("name", CASES)
def test_op(name, as_module, assert_exports):
    function, *draws = CASES[name]
    module = as_module(function) if function.__code__.co_argcount else function()
    assert_exports(lively.enliven(module, draws[0]()) if "layers" in name else module, draws)


@pytest.mark.parametrize("name", STITCHERS)
def test_stitcher(name, as_module, assert_exports):
    source, target, options = STITCHERS[name]
    stitcher = Stitcher(source, target, **options)
    module = as_module(lambda own, *frames: own(frames), stitcher)
    assert_exports(module, FRAMES[: len(stitcher.sources)])
    assert stitcher.taps is None


def test_stitched_labels(as_module, assert_exports):
    module = as_module(
        lambda own, *maps: own.labels([each[:, 0] for each in maps]),
        Stitcher(RIG, Cylinder(77, 21)),
    )
    assert_exports(module, FRAMES)


def test_the_module_is_left_as_it_was_and_the_file_tells_no_paths(path):
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout()).half()
    to_onnx(module, (torch.randn(1, 3, 4, 4).half(),), path, metadata={"author": "é"})
    assert module.training
    assert module[0].weight.dtype == torch.float16
    assert module[0].weight.requires_grad
    assert b".py" not in path.read_bytes()
    stored = {each.key: each.value for each in onnx.load(path).metadata_props}
    assert stored == {"author": "é", "target": "gtx1080ti", "precision": "float32"}


def test_names_and_nested_results(path, as_module):
    module = as_module(lambda a, b: {"sum": a + b, "rest": [a, a + b, b * 2]})
    x = torch.randn(2, 3)
    names = {"input_names": ["mul", "b"], "output_names": ["add", "same", "again", None]}
    assert len(to_onnx(module, (x, x), path, **names)) == 4
    graph = onnx.load(path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == [
        "mul",
        "b",
        "add",
        "same",
        "again",
    ]
    assert "Mul" not in {node.op_type for node in graph.node}


def test_a_mismatch_keeps_the_old_file(path, as_module):
    path.write_bytes(b"old")
    one_corner = torch.zeros(64, 64).index_put_((torch.tensor(0),) * 2, torch.tensor(0.1))
    module = as_module(lambda x: x + one_corner if torch.compiler.is_exporting() else x * 1)
    with pytest.raises(ValueError, match="disagrees with PyTorch"):
        to_onnx(module, (torch.randn(64, 64),), path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "float16"}, "1/64"),
        ({"precision": "half"}, "float32, int8"),
        ({"precision": "int8"}, "needs calibration"),
        ({"precision": "int8", "calibration": []}, "is empty"),
        ({"precision": "int8", "calibration": [(torch.ones(1, 4, 3, 3),)]}, r"got .*3, 3\]"),
        ({"target": "drive-px2"}, "to_caffe"),
        ({"target": "gtx"}, "gtx1080ti, modern"),
        ({"input_names": ["output"]}, "names that differ"),
        ({"output_names": "logits"}, "list of 1"),
    ],
)
def test_refusals(options, message, path):
    with pytest.raises(ValueError, match=message):
        to_onnx(nn.Conv2d(4, 4, 1), (torch.randn(1, 4, 2, 2),), path, **options)
    assert not path.exists()


def test_a_bare_tensor_is_no_tuple(path):
    with pytest.raises(TypeError, match="tuple of tensors"):
        to_onnx(nn.ReLU(), torch.ones(2), path)


def test_an_op_that_onnx_lacks_is_named(path, as_module):
    with pytest.raises(ValueError, match=r"no ONNX form.*searchsorted"):
        to_onnx(as_module(torch.searchsorted), (torch.ones(3), torch.ones(2)), path)


def test_an_unsupported_layer_is_named(path):
    module = nn.Sequential(nn.ReLU(), nn.Upsample(scale_factor=2, mode="bicubic"))
    with pytest.raises(ValueError, match=r"Resize 1/.*mode is 'cubic'"):
        to_onnx(module, (torch.randn(1, 1, 4, 4),), path)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_free_batch_size(precision, path, run_onnx, trt, no_grad):
    module = lively.enliven(layers(True), x := torch.randn(1, 3, 13, 22))
    to_onnx(module, (x,), path, precision=precision, calibration=[(x,)], max_batch=6)
    for size in (1, 4, 6):
        other = torch.cat([x.roll(turn, 3) for turn in range(size)])
        error = lively.error(run_onnx(path, other), module(other))
        assert error < (1e-4 if precision == "float32" else 0.2)
    with pytest.raises(ValueError, match="batches of 1 to 6, and got 7"):
        Session(path)(x.expand(7, -1, -1, -1))
    assert build_engine(path).exists()


def test_a_module_that_fixes_its_batch_size_is_refused(as_module, path):
    x = torch.randn(2, 3)
    with pytest.raises(ValueError, match="cannot be traced"):
        to_onnx(as_module(lambda x: x.view(len(x), -1) + 1), (x,), path, max_batch=4)
    with pytest.raises(ValueError, match="max_batch must be 2 or more"):
        to_onnx(nn.ReLU(), (x,), path, max_batch=1)


def test_any_module_gets_the_algebraic_rewrites(path, run_onnx, no_grad):
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Upsample(scale_factor=2)
    module, x = nn.Sequential(*layers, nn.Conv2d(16, 2, 1)).eval(), torch.randn(1, 3, 8, 8)
    to_onnx(module, (x,), path)
    assert [node.op_type for node in onnx.load(path).graph.node] == [
        "Conv",
        "Relu",
        "Conv",
        "Resize",
    ]
    assert lively.error(run_onnx(path, x), module(x)) < 1e-5
