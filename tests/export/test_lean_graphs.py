"""The forms that move fewer bytes compute the same, and a whole frame stays within its budget."""

import runpy

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import onnx_cost
from pano_kernels.export import Session, to_onnx
from pano_kernels.ops import fused
from pano_kernels.ops._core import backends
from pano_models.deployment import Pipeline
from pano_models.networks import mit
from support import lively


def expected_layer(x, weight, bias, predictor, predictor_bias, depthwise, stride, wrap):
    """By torchvision. A wrapped image is the middle one of three copies."""
    limit = (min if depthwise is None else max)(x.shape[2:]) // 4
    x, half = x.repeat(1, 1, 1, 3 if wrap else 1), predictor.shape[-1] // 2
    source = x if depthwise is None else F.conv2d(x, depthwise, None, 1, 1, 1, x.shape[1])
    *offsets, gate = F.conv2d(source, predictor, predictor_bias, stride, half).chunk(3, 1)
    offset, weight = (
        torch.cat(offsets, 1).clamp(-limit, limit),
        weight.view(4, -1, *[2 * half + 1] * 2),
    )
    y = torchvision.ops.deform_conv2d(x, offset, weight, bias, stride, half, 1, 2 * gate.sigmoid())
    return y.chunk(3, 3)[1] if wrap else y


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(
    ("channels", "side", "stride"),
    [(3, 5, 2), (7, 3, 1), (5, 1, 1)],
    ids=["sampling first", "GEMM first", "DMLP"],
)
def test_deformable_layers(channels, side, stride, wrap):
    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64)

    is_mlp, x = side == 1, draw(2, channels, 9, 14)
    named = {
        "weight": draw(4, channels) if is_mlp else draw(4, channels, side, side),
        "bias": draw(4),
        "predictor": draw(3 * (channels if is_mlp else side**2), channels, side, side) / 3,
        "predictor_bias": None if is_mlp else draw(3 * side**2),
        "depthwise": draw(channels, 1, 3, 3) if is_mlp else None,
        "stride": stride,
        "wrap": wrap,
    }
    with backends.lowering():
        actual = fused.deform_layer(*fused.deform_layer.positional(input=x, **named))
    torch.testing.assert_close(actual, expected_layer(x, **named))


def test_a_transformer_transposes_its_feature_map_only_at_its_ends(path, run_onnx, no_grad):
    module = nn.Sequential(mit.ChannelNorm(8), mit.Block(8, 2, 1, 0, 1e-6), mit.ChannelNorm(8))
    lively.enliven(module, x := torch.randn(1, 8, 5, 6))
    to_onnx(module, (x,), path)
    graph = onnx.load(path).graph
    transposes = [node for node in graph.node if node.op_type == "Transpose"]
    orders = sorted(list(node.attribute[0].ints) for node in transposes)
    assert orders == [[0, 1, 3, 2], [0, 2, 3, 1], [0, 3, 1, 2]]  # The first is of the keys.
    assert lively.error(run_onnx(path, 2 * x + 1), module(2 * x + 1)) < 1e-5


@pytest.mark.release
@pytest.mark.parametrize(
    ("plugins", "precision", "most_mb"),
    [(False, "float32", 8000), (True, "float32", 3500), (True, "int8", 3500)],
)
def test_trans4pass_within_its_bytes(plugins, precision, most_mb, path, shared, no_grad):
    model = lively.network("trans4pass_tiny")
    frame = torch.randint(256, (1, 400, 2048, 3), dtype=torch.uint8)
    options = {"precision": precision, "calibration": [(frame,)], "plugins": plugins}
    labels, logits = to_onnx(
        Pipeline(model), (frame,), path, output_names=["labels", None], **options
    )
    counted = runpy.run_path(shared / "tools" / "onnx_traffic.py")["traffic"](path).total()
    print(counted, labels, logits)
    assert counted <= most_mb * 1e6
    assert Session(path).outputs[0].shape == (1, 400, 2048)
    if precision == "float32":
        assert logits.error <= 1e-4
        # The projection's own count, which also has what is inside the plugins.
        own = onnx_cost.count(ir.load(path).graph)[2].total()
        assert counted < own <= most_mb * 1e6 if plugins else own == pytest.approx(counted, 0.01)
