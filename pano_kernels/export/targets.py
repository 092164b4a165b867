"""What each target supports. Lowering and validation share this operator support table.

The operators are those of TensorRT 8.6's ONNX parser that torch's exporter emits, less any that
need a plugin or give a dynamic shape.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_ELEMENTS = 2**31 - 1  # of a tensor
MAX_TOP_K = 3840


class Operator(NamedTuple):
    kinds: str  # of its first input: Float, Integer, Bool, Quantised, or Unsigned bytes
    attributes: Mapping[str, tuple[Any, ...]] = {}  # the values allowed, where not all are
    constants: tuple[int, ...] = ()  # inputs that must follow from constants and shapes alone
    ranks: tuple[int, ...] = tuple(range(9))


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


_POOL_ATTRIBUTES = {"dilations": ([1, 1], [1, 1, 1], [1]), "storage_order": (0,)}
_RESIZE_ATTRIBUTES = {
    "mode": ("nearest", "linear"),
    "coordinate_transformation_mode": (
        "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners",
    ),
    "antialias": (0,),
    "exclude_outside": (0,),
}  # fmt: skip
_OPERATORS = {
    **_each(
        "Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gemm "
        "GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish IsNaN LeakyRelu Log LogSoftmax "
        "MatMul PRelu Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus "
        "Softsign Sqrt Tan Tanh Einsum LayerNormalization",
        Operator("F"),
    ),
    **_each(
        "Abs Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Sub Sum "
        "DepthToSpace SpaceToDepth ScatterND",
        Operator("FI", {"reduction": ("none",)}),
    ),
    **_each("Concat Flatten Gather GatherElements GatherND Identity Transpose", Operator("FIB")),
    **_each("Expand Reshape Split Squeeze Tile Trilu Unsqueeze", Operator("FIB", constants=(1,))),
    **_each("And Not Or Where Xor", Operator("B")),
    **_each(
        "CumSum ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare TopK",
        Operator("F", constants=(1,)),
    ),
    **_each("ArgMax ArgMin", Operator("F", {"select_last_index": (0,)}, ranks=tuple(range(2, 9)))),
    **_each("AveragePool MaxPool", Operator("F", _POOL_ATTRIBUTES, ranks=(3, 4, 5))),
    **_each("Conv ConvTranspose", Operator("F", ranks=(3, 4, 5))),
    "BatchNormalization": Operator("F", {"training_mode": (0,)}, (1, 2, 3, 4)),
    "Cast": Operator("FIBU"),
    "ConstantOfShape": Operator("I", constants=(0,)),
    "DequantizeLinear": Operator("Q", constants=(1, 2)),
    # Opset 20 renames "bilinear" to "linear", which TensorRT silently takes for "nearest".
    "GridSample": Operator("F", {"mode": ("bilinear", "nearest", "bicubic")}, ranks=(4,)),
    "Pad": Operator("FI", {"mode": ("constant", "reflect", "edge")}, (1,)),
    "QuantizeLinear": Operator("F", constants=(1, 2)),
    "Resize": Operator("F", _RESIZE_ATTRIBUTES, (2, 3)),
    "Shape": Operator("FIBU"),
    "ScatterElements": Operator("FI", {"reduction": ("none",)}),
    "Slice": Operator("FIB", constants=(1, 2, 3, 4)),
}
_CAFFE_LAYERS = "Concat Convolution Deconvolution Eltwise Pooling ReLU Scale"


class Target(NamedTuple):
    name: str
    tensorrt: str
    opset: int | None  # None for Caffe files
    operators: Mapping[str, Operator]
    refusals: Mapping[str, str]  # why it lacks a precision
    flags: Mapping[str, str]  # trtexec's, for each precision that it has

    def check_precision(self, precision: str) -> None:
        if precision in self.refusals:
            raise ValueError(f"{self.name} has no {precision}: {self.refusals[precision]}")
        if precision not in self.flags:
            raise ValueError(f"precision must be one of {', '.join(self.flags)}, got {precision!r}")


_SLOW_HALF = "its Pascal chip computes in half precision at 1/64 of its float32 rate"
_TARGETS = (
    Target(
        "gtx1080ti", "8.6", 17, _OPERATORS,
        {"float16": f"{_SLOW_HALF}; use int8"},
        {"float32": "--noTF32", "int8": "--noTF32 --int8"},
    ),
    Target(
        "modern", "10 or 11", 18, _OPERATORS, {},
        dict.fromkeys(("float32", "float16", "int8"), "--noTF32 --stronglyTyped"),
    ),
    Target(
        "drive-px2", "4", None, _each(_CAFFE_LAYERS, Operator("F")),
        {"float16": _SLOW_HALF, "int8": "Caffe files cannot carry scales for each layer"},
        {"float32": "--workspace=512"},
    ),
)  # fmt: skip
TARGETS = {each.name: each for each in _TARGETS}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]


def for_onnx(name: str) -> Target:
    if (target := named(name)).opset is None:
        raise ValueError(f"{name} has TensorRT {target.tensorrt}, which needs to_caffe's files")
    return target
