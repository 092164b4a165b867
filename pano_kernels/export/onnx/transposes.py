"""Folds the transposes around a transformer's LayerNorms into the GEMMs beside them.

A GEMM reads either operand transposed at no cost. So the residual stream stays channels-last, as
LayerNormalization needs it, and 1×1 convolutions into it and out of it become Gemm nodes.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.graphs import TO_CHANNELS_FIRST, TO_CHANNELS_LAST


def _is_pointwise(node: ir.Node | None) -> bool:
    """For one image, since Gemm has no batch."""
    if node is None or node.op_type != "Conv":
        return False
    constants = [graphs.array(each) for index, each in graphs.inputs(node) if index]
    if any(each is None for each in constants) or graphs.attribute(node, "group", 1) != 1:
        return False
    source, weight = (graphs.dims(graphs.operand(node, index)) for index in range(2))
    same_size = source[2:] == graphs.dims(node.outputs[0])[2:]
    plain = {*graphs.attribute(node, "strides", [1])} == {1}
    return source[0] == 1 and weight[2:] == (1, 1) and same_size and plain


def _reshaped(editor: graphs.Editor, value: ir.Value, *shape: int) -> ir.Value:
    return editor.add("Reshape", value, editor.constant(np.array(shape, np.int64)), shape=shape)


def _gemm(editor: graphs.Editor, conv: ir.Node, tokens: ir.Value | None) -> ir.Value:
    """The convolution as [O, pixels] from these tokens, or else as [pixels, O] from its input."""
    constants: list[Any] = [graphs.array(each) for index, each in graphs.inputs(conv) if index]
    matrix, pixels = constants[0][..., 0, 0], math.prod(graphs.dims(conv.outputs[0])[2:])
    outputs, channels = matrix.shape
    if tokens is None:
        x = _reshaped(editor, graphs.operand(conv, 0), channels, pixels)
        operands = map(editor.constant, (matrix.T.copy(), *constants[1:]))
        result = editor.add("Gemm", x, *operands, shape=(pixels, outputs), transA=1)
    else:
        x, weight = _reshaped(editor, tokens, pixels, channels), editor.constant(matrix)
        bias = (editor.constant(each[:, None]) for each in constants[1:])
        result = editor.add("Gemm", weight, x, *bias, shape=(outputs, pixels), transB=1)
    graphs.producer(result).name = f"{conv.name}.gemm"
    return result


def _computed_channels_last(editor: graphs.Editor, value: ir.Value) -> ir.Value | None:
    """A 1×1 convolution's result, plus any residual that is at hand in that layout."""
    conv, residual = value.producer(), None
    if conv is not None and conv.op_type == "Add":
        terms = [each for _, each in graphs.inputs(conv)]
        own, other = terms if _is_pointwise(terms[0].producer()) else reversed(terms)
        conv, residual = own.producer(), graphs.transposed_from(other, TO_CHANNELS_FIRST)
        if residual is None or len(own.uses()) > 1 or own.shape != other.shape:
            return None
    if conv is None or not _is_pointwise(conv):
        return None
    result = _gemm(editor, conv, None)
    if residual is not None:  # Ahead of the reshape, where it joins the GEMM's epilogue.
        result = editor.add("Add", result, _reshaped(editor, residual, *graphs.dims(result)))
    return _reshaped(editor, result, *(graphs.dims(value)[axis] for axis in TO_CHANNELS_LAST))


def fold(model: ir.Model) -> None:
    """For a graph of static shapes."""
    graph, editor = model.graph, graphs.Editor(model.graph, "folded")
    for result in [node.outputs[0] for node in graph]:
        if (x := graphs.transposed_from(result, TO_CHANNELS_LAST)) is None:
            continue
        tokens = graphs.transposed_from(x, TO_CHANNELS_FIRST)
        if tokens is None and (tokens := _computed_channels_last(editor, x)) is not None:
            back = editor.add("Transpose", tokens, shape=graphs.dims(x), perm=TO_CHANNELS_FIRST)
            editor.replace(x, back)
        if tokens is not None:
            editor.replace(result, tokens)
    graphs.prune(model)
    for result in [node.outputs[0] for node in graph]:
        tokens, readers = graphs.transposed_from(result, TO_CHANNELS_FIRST), result.consumers()
        if tokens is not None and all(map(_is_pointwise, readers)):
            for conv in readers:
                planes = _gemm(editor, conv, tokens)
                editor.replace(
                    conv.outputs[0], _reshaped(editor, planes, *graphs.dims(conv.outputs[0]))
                )
    graphs.prune(model)
