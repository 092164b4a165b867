"""Which layers become FP16 or INT8, and that INT8 keeps a trained network's score."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import pano_kernels as pk
from pano_kernels.export import to_onnx
from support import lively

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def exported(path, module, x, precision):
    to_onnx(module, (x,), path, "modern", precision=precision, calibration=[(x,)])
    return list(ir.load(path).graph)


def convolutions(nodes):
    """By their layer's name and their weight's shape, since a deformable layer has several."""
    return {
        (node.name.partition("/")[0], *node.inputs[1].shape): node
        for node in nodes
        if node.op_type in ("Conv", "ConvTranspose")
    }


@pytest.fixture
def mixed(path):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 1),
        pk.nn.DeformablePatchEmbed(8, 8, 3),
        pk.nn.DeformableMLP(8, 8),
        pk.nn.PositionAttention(8, 4),
    )
    x = torch.randn(1, 3, 8, 2048)
    return lively.enliven(module, x[..., :16]), x[:, :, :4]


def test_half_spares_coordinates_and_attention(path, mixed, run_onnx, no_grad):
    nodes = exported(path, *mixed, "float16")
    kept = {name for name, node in convolutions(nodes).items() if node.outputs[0].dtype == FLOAT}
    assert all(node.inputs[1].is_initializer() for node in convolutions(nodes).values())
    assert kept == {("1", 18, 8, 3, 3), ("2", 8, 8, 1, 2)}  # those that predict offsets
    sensitive = [node for node in nodes if node.op_type in ("GridSample", "MatMul", "Softmax")]
    assert [{each.dtype for each in node.inputs} for node in sensitive] == [{FLOAT}] * 5
    assert 1e-5 < lively.error(run_onnx(path, mixed[1]), mixed[0](mixed[1])) < 5e-3


def test_half_spares_what_would_overflow(path):
    module = nn.Sequential(*(each for _ in range(3) for each in (nn.Conv2d(4, 4, 1), nn.ReLU())))
    module[2].weight.data.fill_(1000), module[4].weight.data.fill_(1e-7)
    layers = convolutions(exported(path, module, 100 * torch.randn(1, 4, 8, 8), "float16"))
    assert [node.outputs[0].dtype for node in layers.values()] == [HALF, FLOAT, FLOAT]


def test_int8_is_symmetric_per_channel_and_spares_offsets(path, mixed):
    layers = convolutions(exported(path, *mixed, "int8"))
    quantized = {name: node for name, node in layers.items() if node.inputs[1].producer()}
    assert {name[:3] for name in quantized} == {
        ("1", 8, 72), ("2", 8, 8), ("3.query", 4, 8), ("3.key", 4, 8), ("3.value", 8, 8),
    }  # fmt: skip
    assert ("2", 8, 8, 1, 2) in layers.keys() - quantized.keys()
    for node in quantized.values():
        of_input, of_weight = (each.producer().inputs[0].producer() for each in node.inputs[:2])
        weight, scales, zeros = (each.const_value.numpy() for each in of_weight.inputs)
        assert (of_weight.op_type, of_weight.attributes["axis"].value) == ("QuantizeLinear", 0)
        assert (weight.dtype, zeros.dtype, zeros.any()) == (np.float32, np.int8, False)
        assert np.allclose(127 * scales, np.abs(weight).max((1, 2, 3)))
        assert of_input.inputs[1].const_value.shape == ()


def test_a_residual_is_int8_too(path, as_module):
    nodes = exported(
        path,
        as_module(lambda conv, x: conv(x) + x, nn.Conv2d(4, 4, 1)),
        torch.randn(1, 4, 8, 8),
        "int8",
    )
    assert {each.producer().op_type for each in nodes[-1].inputs} == {"Conv", "DequantizeLinear"}


def test_the_bias_undoes_what_rounding_does_to_the_mean(path, run_onnx, no_grad):
    module, x = nn.Conv2d(64, 4, 1), 1 + 0.05 * torch.randn(1, 64, 32, 32)
    module.weight.fill_(0.003)[:, 0] = 1  # The small weights all round to zero.
    exported(path, module, x, "int8")
    assert (run_onnx(path, x) - module(x)).mean().abs() < 0.01


@pytest.mark.release
def test_int8_loses_under_one_point_on_camvid(pano, shared, tmp_path):
    data, weights = shared / "data" / "camvid", tmp_path / "run" / "model.safetensors"
    options = "--recipe", "fanet-camvid", "--precision", "bfloat16"
    assert pano("train", *options, "--data", data, "--out", weights.parent)[0] == 0
    options = "--precision", "int8", "--calibration", data / "train", "--size", "360x480"
    assert pano("export", "--weights", weights, "--out", tmp_path / "m.onnx", *options)[0] == 0
    exact, quantized = (
        json.loads(pano("evaluate", "--weights", each, "--data", data, "--json")[1])["miou"]
        for each in (weights, tmp_path / "m.onnx")
    )
    assert exact > 55
    assert exact - quantized < 1
