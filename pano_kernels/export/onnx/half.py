"""Types a graph's layers as float16, where that is safe.

Layers with weights become float16, and so do the pass-through ops after them. Sampling, its
coordinates, attention's matmuls and all reductions stay float32, as does any layer whose values
come near float16's limits.
"""

import collections
import functools

import numpy as np
import onnx_ir as ir

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.calibration import Samples, observe

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Unseen images may give values 32 times larger, and smaller ones lose precision below 2^-14.
_MIN_AMAX, _MAX_AMAX = 2.0**-10, 2.0**11
_MERGE_OPS = {"Add", "Concat"}
_PASS_THROUGH_OPS = _MERGE_OPS | set(
    "AveragePool BatchNormalization Clip DepthToSpace Div Erf Flatten HardSigmoid HardSwish "  # noqa: SIM905
    "LayerNormalization LeakyRelu Max MaxPool Min Mul Neg PRelu Pad Relu Reshape Resize Sigmoid "
    "Slice Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)


def _floats(node: ir.Node) -> list[tuple[int, ir.Value]]:
    operands = [each for each in graphs.inputs(node) if each[1].dtype in (FLOAT, HALF)]
    return operands[:1] if node.op_type == "Resize" else operands  # Its scales are always float32.


def _prefers_half(node: ir.Node) -> bool:
    activation_dtypes = [value.dtype for _, value in _floats(node) if value.const_value is None]
    if node.op_type in graphs.GEMM_OPS:
        return len(activation_dtypes) == 1
    if node.op_type not in _PASS_THROUGH_OPS or HALF not in activation_dtypes:
        return False
    return node.op_type in _MERGE_OPS or FLOAT not in activation_dtypes


def convert(model: ir.Model, samples: Samples) -> None:
    graph, nodes = model.graph, list(model.graph)
    values = [*graph.inputs, *(each for node in nodes for each in node.outputs)]
    amax: dict[ir.Value, float] = collections.defaultdict(float)
    for value, sample_amax in observe(
        model, [v for v in values if v.dtype == FLOAT], samples, True
    ):
        amax[value] = max(amax[value], sample_amax.item())
    for value in graph.initializers.values():
        if value.dtype == FLOAT and (content := graphs.array(value)) is not None:
            amax[value] = float(np.abs(content).max(initial=0))

    def in_range(node: ir.Node) -> bool:
        # A tiny bias is harmless, unlike tiny weights or a tiny epsilon.
        operands = [value for index, value in _floats(node) if index < 2]
        return all(amax[value] <= _MAX_AMAX for _, value in _floats(node)) and all(
            amax[value] == 0 or _MIN_AMAX <= amax[value] <= _MAX_AMAX
            for value in (*operands, *node.outputs)
        )

    editor, coordinate_nodes = graphs.Editor(graph, "half"), graphs.coordinate_nodes(graph)
    dtypes = [each.dtype for each in graph.outputs]

    @functools.cache
    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else editor.as_type(value, dtype)

    for node in nodes:
        dtype = (
            HALF
            if node not in coordinate_nodes and _prefers_half(node) and in_range(node)
            else FLOAT
        )
        for index, value in _floats(node):
            node.replace_input_with(index, cast(value, dtype))
        for result in node.outputs:
            if result.dtype == FLOAT:
                result.dtype = dtype
    editor.restore_outputs(dtypes)
