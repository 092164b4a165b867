"""The check rejects files that a build would take, or take wrongly."""

import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F

from pano_kernels.export import build_engine, check_onnx

TENSOR = "float[1,1,4,4]"
ONE = "s = Constant<value = float {1}>()"


def written(path, body, inputs=f"{TENSOR} x", output=f"{TENSOR} y", opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "trt" : 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g ({inputs}) => ({output}) {{ {body} }}"), path)
    return path


@pytest.mark.parametrize("target", ["gtx1080ti", "modern"])
def test_torchs_default_grid_sample_is_rejected(target, path, as_module):
    module = as_module(lambda x, grid: F.grid_sample(x, grid, align_corners=False)).eval()
    inputs = torch.ones(1, 1, 4, 4), torch.ones(1, 2, 2, 2)
    torch.onnx.export(module, inputs, path, opset_version=20, verbose=False)
    with pytest.raises(ValueError, match=r"(?s)opset 20.*GridSample .*mode is 'linear'"):
        check_onnx(path, target)


@pytest.mark.parametrize(
    ("body", "changes", "message"),
    [
        ("y = Relu(x)", {"opset": 18}, "opset 18, and the limit is 17"),
        ("y = trt.Relu(x)", {}, "without a plugin"),
        ("y = Hardmax(x)", {}, "without a plugin"),
        ("y = Relu(x)", {"inputs": "float[N,1,4,4] x"}, "x has no static shape"),
        ("h = Cast<to = 10>(x) y = Cast<to = 1>(h)", {}, "h is FLOAT16.*1/64"),
        ("h = Cast<to = 11>(x) y = Cast<to = 1>(h)", {}, "h is DOUBLE"),
        ("h = Cast<to = 2>(x) y = Cast<to = 1>(h)", {}, "h is UINT8"),
        ("y = Transpose(x)", {"inputs": "uint8[2] x", "output": "uint8[2] y"}, "cannot take UINT8"),
        ("y, i = MaxPool<kernel_shape = [1, 1]>(x)", {}, "no indices"),
        ("y = Pad(x, p)", {"inputs": f"{TENSOR} x, int64[8] p"}, "input 1 must be a constant"),
        (
            f"{ONE} z = Constant<value = int8 {{3}}>() q = QuantizeLinear(x, s, z) "
            "y = DequantizeLinear(q, s, z)",
            {},
            "zero point must be 0",
        ),
        ("y = Cast<to = 6>(x)", {"inputs": "uint8[2] x", "output": "int32[2] y"}, "UINT8 casts"),
        ("y = Cast<to = 2>(x)", {"inputs": "bool[2] x", "output": "uint8[2] y"}, "UINT8 casts"),
        ("p = Constant<value = int64 {2}>() y = Pow(x, p)", {}, "exponent is INT64"),
        ("y = Pow(x, x)", {"inputs": "int32[2] x", "output": "int32[2] y"}, "cannot take INT32"),
        (
            "k = Constant<value = int64[1] {3841}>() y, i = TopK(x, k)",
            {"inputs": "float[5000] x", "output": "float[3841] y"},
            "k is 3841",
        ),
        (
            "h = MatMul(x, z) y = ReduceMax<keepdims = 0>(h)",
            {"inputs": "float[65536,1] x, float[1,32768] z", "output": "float y"},
            r"h is \[65536, 32768\].*2\^31",
        ),
        ("y = ArgMax(x)", {"inputs": "float[4] x", "output": "int64[1] y"}, "cannot take 1 axes"),
        ("y = Split<num_outputs = 1>(x)", {}, "not valid ONNX"),
    ],
)
def test_faults_are_named(body, changes, message, path):
    with pytest.raises(ValueError, match=message):
        check_onnx(written(path, body, **changes))


def test_modern_takes_half_but_not_for_sampling(path):
    check_onnx(written(path, "h = Cast<to = 10>(x) y = Cast<to = 1>(h)"), "modern")
    inputs = "float16[1,1,4,4] x, float16[1,4,4,2] grid"
    with pytest.raises(ValueError, match="quarter of a pixel"):
        check_onnx(written(path, "y = GridSample(x, grid)", inputs, "float16[1,1,4,4] y"), "modern")


def test_building_checks_too(path, trt):
    with pytest.raises(ValueError, match="opset 20"):
        build_engine(written(path, "y = Relu(x)", opset=20))


@pytest.mark.parametrize("kept", [0, 30])
def test_a_cut_file_is_named(kept, path):
    path.write_bytes(written(path, "y = Relu(x)").read_bytes()[:kept])
    with pytest.raises(ValueError, match="not a complete ONNX file"):
        check_onnx(path)
