"""Rewrites a traced graph into the operators that a target supports."""

import numpy as np
import onnx_ir as ir

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.export.targets import Target

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8
# Attributes that opset 18 added, at the values that mean what opset 17 does.
_ADDED_IN_18 = {"antialias": 0, "keep_aspect_ratio_policy": "stretch", "noop_with_empty_axes": 0}
_IR_VERSION = 8  # that of opsets 17 and 18


def _to_opset_17(node: ir.Node, editor: graphs.Editor) -> None:
    if node.op_type == "Split" and "num_outputs" in node.attributes:
        del node.attributes["num_outputs"]
        axis = graphs.attribute(node, "axis", 0)
        sizes = [each.shape[axis] for each in node.outputs if each.shape is not None]
        node.resize_inputs(2)
        node.replace_input_with(1, editor.constant(np.array(sizes, np.int64)))
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum" and len(node.inputs) > 1:
        if (axes := graphs.array(node.inputs[1])) is not None and axes.size:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.flatten().tolist())
        node.resize_inputs(1)
    for name, value in _ADDED_IN_18.items():
        if graphs.attribute(node, name) == value:
            del node.attributes[name]


def _clip_integers(node: ir.Node, editor: graphs.Editor) -> None:
    (_, result), *bounds = graphs.inputs(node)
    if result.dtype is not None and result.dtype.is_integer():
        for index, bound in bounds:
            result = editor.add("Max" if index == 1 else "Min", result, bound)
        editor.replace(node.outputs[0], result)


def _float_exponent(node: ir.Node, editor: graphs.Editor) -> None:
    (_, base), (_, exponent) = graphs.inputs(node)
    if base.dtype == FLOAT and exponent.dtype != FLOAT:
        node.replace_input_with(1, editor.as_type(exponent, FLOAT))


def _widen_bytes(editor: graphs.Editor) -> None:
    """TensorRT has uint8 only in casts at the graph's edges, so bytes travel as floats."""
    graph, dtypes = editor.graph, [each.dtype for each in editor.graph.outputs]
    nodes = list(graph)
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.dtype == UINT8:
            uses = list(value.uses())
            as_float = editor.as_type(value, FLOAT)
            for node, index in uses:
                node.replace_input_with(index, as_float)
    for node in nodes:
        for result in node.outputs:
            if result.dtype == UINT8:
                result.dtype = FLOAT
                if node.op_type == "Cast":
                    floored = editor.add("Floor", editor.cast(graphs.operand(node, 0), FLOAT))
                    editor.replace(result, floored)
        if node.op_type == "Cast" and graphs.operand(node, 0).dtype == node.outputs[0].dtype:
            editor.replace(node.outputs[0], graphs.operand(node, 0))
    editor.restore_outputs(dtypes)


def lower(model: ir.Model, target: Target) -> None:
    assert target.opset is not None
    editor = graphs.Editor(model.graph, "lowered")
    _widen_bytes(editor)
    for node in list(model.graph):
        if node.op_type == "Clip":
            _clip_integers(node, editor)
        if node.op_type == "Pow":
            _float_exponent(node, editor)
        if node.op_type == "Reshape":  # No dimension is zero.
            node.attributes.pop("allowzero", None)
        if target.opset == 17:
            _to_opset_17(node, editor)
    model.opset_imports.clear()
    model.opset_imports[""], model.ir_version = target.opset, _IR_VERSION
    if any(nodes.among(model.graph)):
        model.opset_imports[nodes.DOMAIN] = nodes.OPSET
