"""Symmetric INT8 as TensorRT reads it: Q/DQ pairs on each convolution's input and float weights.

Weights have per-channel scales, and activations per-tensor ones. Grouped and transposed
convolutions, and channel counts that 4 does not divide, stay float32: TensorRT 8.6 has been
reported to find no INT8 kernel for them, or a wrong one.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import torch

from pano_kernels import quantization
from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.calibration import Samples, observe
from pano_kernels.export.onnx.plugins import nodes

# A plugin writes floats, so a convolution after it pays for a pass that quantizes them. On a GTX
# 1080 Ti, dp4a wins that time back from about this many multiplications for each input value.
_MIN_PRODUCTS_AFTER_PLUGIN = 80


def _is_quantizable(node: ir.Node) -> bool:
    if node.op_type != "Conv" or graphs.attribute(node, "group", 1) != 1:
        return False
    weight = graphs.array(node.inputs[1])
    return weight is not None and weight.shape[0] % 4 == 0 and weight.shape[1] % 4 == 0


def follows_plugin(node: ir.Node) -> bool:
    return getattr(graphs.operand(node, 0).producer(), "domain", "") == nodes.DOMAIN


def _gains(node: ir.Node) -> bool:
    outputs, _, *kernel = graphs.dims(graphs.operand(node, 1))
    products = outputs * math.prod(kernel) / math.prod(graphs.attribute(node, "strides", [1]))
    return products >= _MIN_PRODUCTS_AFTER_PLUGIN or not follows_plugin(node)


def chosen_layers(graph: ir.Graph) -> list[ir.Node]:
    spared = graphs.coordinate_nodes(graph)
    return [node for node in graph if _is_quantizable(node) and _gains(node) and node not in spared]


def convert(model: ir.Model, samples: Samples) -> None:
    editor = graphs.Editor(model.graph, "int8")
    if not (layers := chosen_layers(model.graph)):
        raise ValueError("the module has no convolution that can run in int8")
    observers = {graphs.operand(node, 0): quantization.ActivationObserver() for node in layers}
    for value, activation in observe(model, list(observers), samples):
        observers[value].update(activation)
    if not all(each.batches for each in observers.values()):
        raise ValueError("calibration is empty; int8 needs some typical inputs")

    def qdq(value: ir.Value, scale: npt.NDArray[np.float32], **axis: Any) -> ir.Value:
        qparams = editor.constant(scale), editor.constant(np.zeros_like(scale, np.int8))
        integers = editor.add("QuantizeLinear", value, *qparams, dtype=ir.DataType.INT8, **axis)
        return editor.add("DequantizeLinear", integers, *qparams, dtype=ir.DataType.FLOAT, **axis)

    quantized = {
        value: qdq(value, np.array(quantization.activation_scale(each.histogram), np.float32))
        for value, each in observers.items()
    }
    for node in layers:
        source, weight = graphs.operand(node, 0), torch.tensor(graphs.array(node.inputs[1]))
        scales = quantization.weight_scales(weight)
        correction = quantization.bias_correction(weight, scales, observers[source].channel_means)
        node.resize_inputs(3)
        if (bias := 0 if node.inputs[2] is None else graphs.array(node.inputs[2])) is not None:
            node.replace_input_with(2, editor.constant(bias + correction.numpy()))
        node.replace_input_with(0, quantized[source])
        node.replace_input_with(1, qdq(editor.constant(weight.numpy()), scales.numpy(), axis=0))
        # TensorRT fuses a residual into the convolution only if that is INT8 too.
        for consumer in node.outputs[0].consumers():
            for index, value in graphs.inputs(consumer):
                if (
                    consumer.op_type == "Add"
                    and value in quantized
                    and value.producer() is not node
                ):
                    consumer.replace_input_with(index, quantized[value])
