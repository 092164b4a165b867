"""What a C program can ask of the unpacked layers, and TensorRT never does.

test_tensorrt_plugins.py has their results.
"""

from ctypes import c_float, c_size_t, c_void_p

import pytest
import torch

from support import compare
from support.c_api import NCHW, NHWC, Api, CActivation, assign, ints, struct
from support.deform import Conv
from support.native_layers import Attention, DeformConv

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
EPILOGUE = {"activation": CActivation, "final_activation": CActivation}
CAttention = struct(
    **ints("heads depth out_channels key_first value_first"),
    scale=c_float,
    **ints("channels"),
    query=c_void_p,
    query_bias=c_void_p,
    **EPILOGUE,
)
CDeformConv = struct(
    **ints("channels out_channels kh kw sy sx py px dy dx groups offset_groups wrap"),
    weight=c_void_p,
    bias=c_void_p,
    **EPILOGUE,
)
LAYERS = {
    "attention": Attention(8, 8, (2, 3), channels=4, residual=True),
    "deform_conv": DeformConv(Conv(4, 8), residual=True),
}


def off_by_one(api, values):
    """The address of a copy that is aligned to only one value."""
    return api.upload(torch.cat([values.new_zeros(1), values.flatten()])) + 4


def layer_call(api, name):
    """The arguments by name. No operand is aligned, and the output is the residual."""
    operands = LAYERS[name].operands()
    if name == "attention":
        maps, weights, sized_by = ("input", "key", "value"), ("query", "query_bias"), "key"
        described = CAttention(1, 8, 8, 0, 0, LAYERS[name].scale, 4)
    else:
        maps, weights, sized_by = ("input", "offset", "mask"), ("weight", "bias"), "input"
        described = CDeformConv(4, 8, 3, 2, 1, 1, 1, 1, 1, 1, 1, 1, 0)
    for each in weights:
        setattr(described, each, off_by_one(api, operands[each]))
    call = {"layer": described}
    for each in maps:
        call[each] = api.tensor(operands[each], NHWC)
        call[each].data = off_by_one(api, operands[each].movedim(1, 3))
    workspace, size = api.buffer(f"{name}_workspace_bytes", described, call[sized_by])
    call["residual"] = call["output"] = api.tensor(operands["residual"], NCHW)
    return call | {"workspace": workspace, "workspace_bytes": size, "stream": None}


@pytest.mark.parametrize("name", LAYERS)
def test_misaligned_operands_and_an_output_that_is_the_residual(backend, name):
    call = layer_call(api := Api(backend.device), name)
    api(f"{name}_forward", *call.values())
    compare.assert_close(api.kept[-1], LAYERS[name].oracle(LAYERS[name].operands()))


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("attention", "layer", None, "layer is null"),
        ("attention", "layer.query", None, "without query weights, channels must equal depth"),
        ("attention", "layer.key_first", -1, "key is .* no 8 channels from -1 on"),
        ("attention", "input.dtype", 1, "input must be float32"),
        ("attention", "value", None, "value is null"),
        ("attention", "workspace_bytes", c_size_t(16), r"workspace needs \d+ bytes, got 16"),
        ("deform_conv", "layer.weight", None, "weight is null"),
        ("deform_conv", "layer.bias", 2, "bias must be aligned to 4 bytes"),
        ("deform_conv", "layer.offset_groups", 0, "offset_groups must divide 4 channels, got 0"),
        ("deform_conv", "layer.dy", 9, "the padded input is smaller than the dilated kernel"),
        ("deform_conv", "offset", None, "offset is null"),
        ("deform_conv", "workspace", None, "workspace is null"),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_a_wrong_call_is_named(backend, name, path, value, message):
    assign(call := layer_call(api := Api(backend.device), name), path, value)
    with pytest.raises(ValueError, match=f"pano_{name}_forward: {message}"):
        api(f"{name}_forward", *call.values())
