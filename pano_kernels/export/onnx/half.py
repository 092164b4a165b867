"""Types a graph's layers as float16, where that is safe.

Layers with weights become float16, and what merely follows them does too. Sampling, its
coordinates, attention's products and all reductions stay float32, as does any layer whose values
come near float16's limits.
"""

import collections
import functools

import numpy as np
import onnx_ir as ir

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.calibration import Samples, observe

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Unseen pictures may give values 32 times larger, and smaller ones lose digits below 2^-14.
_SMALLEST_PEAK, _LARGEST_PEAK = 2.0**-10, 2.0**11
_JOINING = {"Add", "Concat"}
_FOLLOWING = _JOINING | set(
    "AveragePool BatchNormalization Clip DepthToSpace Div Erf Flatten HardSigmoid HardSwish "  # noqa: SIM905
    "LayerNormalization LeakyRelu Max MaxPool Min Mul Neg PRelu Pad Relu Reshape Resize Sigmoid "
    "Slice Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)


def _floats(node: ir.Node) -> list[tuple[int, ir.Value]]:
    operands = [each for each in graphs.inputs(node) if each[1].dtype in (FLOAT, HALF)]
    return operands[:1] if node.op_type == "Resize" else operands  # Its scales are always float32.


def _suits(node: ir.Node) -> bool:
    varying = [value.dtype for _, value in _floats(node) if value.const_value is None]
    if node.op_type in graphs.PRODUCTS:
        return len(varying) == 1
    if node.op_type not in _FOLLOWING or HALF not in varying:
        return False
    return node.op_type in _JOINING or FLOAT not in varying


def convert(model: ir.Model, samples: Samples) -> None:
    graph, nodes = model.graph, list(model.graph)
    values = [*graph.inputs, *(each for node in nodes for each in node.outputs)]
    peaks: dict[ir.Value, float] = collections.defaultdict(float)
    for value, peak in observe(model, [v for v in values if v.dtype == FLOAT], samples, True):
        peaks[value] = max(peaks[value], peak.item())
    for value in graph.initializers.values():
        if value.dtype == FLOAT and (content := graphs.array(value)) is not None:
            peaks[value] = float(np.abs(content).max(initial=0))

    def fits(node: ir.Node) -> bool:
        # A tiny bias is harmless, unlike tiny weights or a tiny epsilon.
        operands = [value for index, value in _floats(node) if index < 2]
        return all(peaks[value] <= _LARGEST_PEAK for _, value in _floats(node)) and all(
            peaks[value] == 0 or _SMALLEST_PEAK <= peaks[value] <= _LARGEST_PEAK
            for value in (*operands, *node.outputs)
        )

    editor, steering = graphs.Editor(graph, "half"), graphs.steering(graph)
    dtypes = [each.dtype for each in graph.outputs]

    @functools.cache
    def typed(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else editor.as_type(value, dtype)

    for node in nodes:
        dtype = HALF if node not in steering and _suits(node) and fits(node) else FLOAT
        for index, value in _floats(node):
            node.replace_input_with(index, typed(value, dtype))
        for result in node.outputs:
            if result.dtype == FLOAT:
                result.dtype = dtype
    editor.restore_outputs(dtypes)
