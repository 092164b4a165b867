"""Symmetric INT8 as TensorRT reads it: Q/DQ pairs on each convolution's input and float weights.

Weights have a scale for each output channel, and maps one scale each. Grouped and transposed
convolutions, and widths that 4 does not divide, stay float32: TensorRT 8.6 has been reported to
find no INT8 kernel for them, or a wrong one.
"""

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import torch
from torch import Tensor

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.calibration import Samples, observe

Floats = npt.NDArray[np.float32]

LEVELS = 127
# A histogram's bins are a float32's upper 16 bits, so that it needs no range in advance.
_BINS = 2**15
_SEARCHED_BINS = 5 * 128  # five octaves below the largest value


def _suits(node: ir.Node) -> bool:
    if node.op_type != "Conv" or graphs.attribute(node, "group", 1) != 1:
        return False
    weight = graphs.array(node.inputs[1])
    return weight is not None and weight.shape[0] % 4 == 0 and weight.shape[1] % 4 == 0


def histogram(values: Tensor) -> Tensor:
    return torch.bincount(values.abs().flatten().view(torch.int32) >> 16, minlength=_BINS)


def best_scale(counts: Tensor) -> float:
    """The step that gives the least squared error, between rounding and clipping."""
    used = counts[1:].nonzero()[:, 0] + 1
    if not len(used):
        return 1.0

    def value_of(bins: Tensor, within: int) -> Tensor:
        return ((bins << 16) + within).int().view(torch.float32).double()

    top = int(used[-1]) + 1
    steps = value_of(torch.arange(max(1, top - _SEARCHED_BINS), top + 1), 0)[:, None] / LEVELS
    values = value_of(used, 2**15)
    if not values.isfinite().all():
        raise ValueError("a calibration input gives values that are not finite")
    rounding = (steps.square() / 12).minimum(values.square())
    errors = torch.where(values > LEVELS * steps, (values - LEVELS * steps).square(), rounding)
    return max(float(steps[(errors @ counts[used].double()).argmin()]), 1e-30)


def _drift(weight: Floats, scales: Floats, mean_input: Floats) -> Floats:
    """How far rounding the weights moves each output's mean, which its bias can undo."""
    taps, steps = weight.reshape(*weight.shape[:2], -1), scales[:, None, None]
    return (np.round(taps / steps) * steps - taps).sum(2) @ mean_input


def convert(model: ir.Model, samples: Samples) -> None:
    graph, editor = model.graph, graphs.Editor(model.graph, "int8")
    steering = graphs.steering(graph)
    layers = [node for node in graph if _suits(node) and node not in steering]
    if not layers:
        raise ValueError("the module has no convolution that can run in int8")
    maps = list(dict.fromkeys(graphs.operand(node, 0) for node in layers))
    counts: dict[ir.Value, Tensor] = {}
    means: dict[ir.Value, list[Tensor]] = {each: [] for each in maps}
    for value, seen in observe(model, maps, samples):
        counts[value] = histogram(seen) + counts.get(value, 0)
        means[value].append(seen.flatten(2).mean((0, 2)))
    if not counts:
        raise ValueError("calibration is empty; int8 needs some typical inputs")

    def rounded(value: ir.Value, scale: Floats, **axis: int) -> ir.Value:
        terms = editor.constant(scale), editor.constant(np.zeros_like(scale, np.int8))
        whole = editor.add("QuantizeLinear", value, *terms, dtype=ir.DataType.INT8, **axis)
        return editor.add("DequantizeLinear", whole, *terms, dtype=ir.DataType.FLOAT, **axis)

    coarse = {each: rounded(each, np.array(best_scale(counts[each]), np.float32)) for each in maps}
    for node in layers:
        weight = graphs.array(node.inputs[1])
        assert weight is not None
        peaks = np.abs(weight).reshape(len(weight), -1).max(1)
        scales = np.where(peaks > 1e-30, peaks / LEVELS, 1).astype(np.float32)
        source = graphs.operand(node, 0)
        drift = _drift(weight, scales, torch.stack(means[source]).mean(0).numpy())
        node.resize_inputs(3)
        bias = node.inputs[2]
        if (known := 0 if bias is None else graphs.array(bias)) is not None:
            node.replace_input_with(2, editor.constant(known - drift))
        node.replace_input_with(0, coarse[source])
        node.replace_input_with(1, rounded(editor.constant(weight), scales, axis=0))
        # TensorRT fuses a residual into the convolution only if that is INT8 too.
        for following in node.outputs[0].consumers():
            for index, value in graphs.inputs(following):
                if following.op_type == "Add" and value in coarse and value.producer() is not node:
                    following.replace_input_with(index, coarse[value])
