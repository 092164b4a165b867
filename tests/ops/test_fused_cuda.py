"""DPE and DMLP as whole layers in CUDA C++, against torch's and torchvision's layers in float64."""

import dataclasses

import pytest
import torch

from pano_kernels.ops import fused
from pano_kernels.ops._core import native
from pano_kernels.ops.fused import cuda_backend, packing
from support import compare
from support.deform_layers import ACTIVATIONS, Layer, dmlp

pytestmark = [
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
    pytest.mark.usefixtures("no_grad"),
]

LAYERS = {
    "stem": Layer(3, 20, (13, 70), side=7, stride=4),
    "dpe": Layer(24, 72, (9, 18)),
    "dpe_strided": Layer(6, 5, (11, 9), stride=2, batch=2, bias=False),
    "dpe_even_kernel": Layer(4, 8, (8, 8), side=2),
    "dpe_5x5": Layer(10, 70, (8, 9), side=5),
    "dpe_one_pixel": Layer(1, 1, (1, 1)),
    "dmlp": dmlp(20, 24, (9, 30), batch=2),
    "dmlp_two_passes": dmlp(70, 131, (5, 7), bias=False),
    "dmlp_one_column": dmlp(3, 2, (9, 1)),
}
kinds = pytest.mark.parametrize(
    "layer", [Layer(8, 6, (5, 10)), dmlp(8, 6, (5, 10))], ids=["dpe", "dmlp"]
)


def run(backend, layer, operands, layout="contiguous"):
    arrange = compare.LAYOUTS[layout]
    moved = {name: arrange(each.to(backend.device)) for name, each in operands.items()}
    return fused.deform_layer(*fused.deform_layer.positional(**moved, **layer.options))


def check(backend, layer, layout="contiguous"):
    operands = layer.operands()
    compare.assert_close(run(backend, layer, operands, layout), layer.oracle(operands))


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize(("wrap", "layout"), [(False, "channels_last"), (True, "contiguous")])
def test_layers(backend, layer, wrap, layout):
    check(backend, dataclasses.replace(layer, wrap=wrap, residual=wrap), layout=layout)


def test_a_grid_that_fills_the_gpu_takes_wide_tiles(backend):
    check(backend, Layer(4, 130, (4, 5), batch=28), layout="channels_last")


@kinds
@pytest.mark.parametrize("dtype", compare.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("layout", "out_layout"),
    [("contiguous", "channels_last"), ("channels_last", "strided"), ("strided", "contiguous")],
)
def test_types_and_layouts(backend, layer, dtype, layout, out_layout):
    layer = dataclasses.replace(layer, residual=True, activation="prelu", final_activation="elu")
    operands = {
        name: compare.LAYOUTS[layout](each.to(backend.device))
        for name, each in layer.operands(dtype).items()
    }
    output = compare.LAYOUTS[out_layout](operands["input"].new_zeros(layer.out_shape))
    cuda_backend.deform_layer(fused.deform_layer.layer(**operands, **layer.options), output)
    compare.assert_close(output, layer.oracle(operands))


@pytest.mark.parametrize("name", list(ACTIVATIONS)[1:])
def test_activations(backend, name):
    check(backend, Layer(4, 7, (3, 6), activation=name, residual=True))
    layer = Layer(4, 7, (3, 6), final_activation=name, residual=True)
    check(backend, layer, layout="channels_last")


def test_one_slope_serves_every_channel(backend):
    layer = Layer(4, 7, (3, 6), activation="prelu")
    operands = layer.operands() | {"parameters": torch.tensor([0.3])}
    compare.assert_close(run(backend, layer, operands), layer.oracle(operands))


@pytest.mark.parametrize("wrap", [False, True])
def test_dmlp_offsets_that_leave_the_window(backend, wrap):
    check(backend, dmlp(5, 4, (20, 60), spread=10, wrap=wrap))


@kinds
@pytest.mark.parametrize("first", [4, 1], ids=["aligned", "misaligned"])
def test_a_slice_of_channels_into_its_own_residual(backend, layer, first):
    layer = dataclasses.replace(layer, residual=True)
    operands = {name: each.to(backend.device) for name, each in layer.operands().items()}
    expected = layer.oracle(operands)
    room = compare.channels_last(torch.full((1, 24, *layer.size), torch.nan)).to(backend.device)
    operands["input"] = room[:, first : first + 8].copy_(operands["input"])
    operands["residual"] = output = room[:, 15:21].copy_(operands["residual"])
    cuda_backend.deform_layer(fused.deform_layer.layer(**operands, **layer.options), output)
    compare.assert_close(output, expected)
    assert room[:, 12:15].isnan().all()
    assert room[:, 21:].isnan().all()


@kinds
def test_a_broadcast_input_is_still_padded_with_zeros(backend, layer):
    operands = {name: each.to(backend.device) for name, each in layer.operands().items()}
    operands["input"] = operands["input"][..., :1, :1].clone().expand(-1, -1, *layer.size)
    output = fused.deform_layer(*fused.deform_layer.positional(**operands, **layer.options))
    compare.assert_close(output, layer.oracle(operands))


@kinds
def test_a_nan_spoils_its_neighbours_only(backend, layer):
    layer = dataclasses.replace(layer, size=(4, 24), activation="relu")
    operands = layer.operands()
    expected = layer.oracle(operands)
    operands["input"][0, 3, 1, 2] = torch.nan
    output = run(backend, layer, operands).cpu()
    assert output[:, :, :3, 1:4].isnan().all()
    compare.assert_close(output[..., 11:], expected[..., 11:])


@kinds
def test_frozen_weights_are_packed_once(backend, layer, monkeypatch):
    operands = {
        name: packing.freeze(each.to(backend.device)) for name, each in layer.operands().items()
    }
    run(backend, layer, operands)
    monkeypatch.delattr(native.module("cuda"), "deform_layer_pack")
    operands["input"] = torch.randn(2, 8, 7, 5, device=backend.device)
    compare.assert_close(run(backend, layer, operands), layer.oracle(operands))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        Layer(3, 64, (400, 2048), side=7, stride=4),
        Layer(64, 128, (100, 512), activation="gelu"),
        Layer(512, 128, (13, 64), activation="gelu"),
        dmlp(128, 128, (100, 512), activation="gelu", residual=True),
    ],
    ids=["stem", "dpe64", "dpe512", "dmlp"],
)
def test_the_layers_of_a_panorama(backend, layer, dtype, real_gpu):
    operands = layer.operands(dtype)
    output = run(backend, layer, operands, "channels_last")
    compare.assert_close(output, layer.oracle(operands))
    assert torch.equal(output, run(backend, layer, operands))
