"""What a plugin node is called, and how one travels from a traced graph into an ONNX one."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from pano_kernels.export.onnx import graphs
from pano_kernels.export.runner import words_in_row
from pano_kernels.inference.graph import Graph, Value

DOMAIN, OPSET, VERSION = "pano_kernels", 1, "1"
DEFORM_CONV, DEFORM_LAYER = "PanoDeformConv", "PanoDeformLayer"
ATTENTION, FEED_FORWARD, LAYER_NORM = "PanoAttention", "PanoFeedForward", "PanoLayerNorm"
STITCH, LABELS = "PanoStitch", "PanoLabels"
# torch's exporter has no tensor attributes. So they pass as the last inputs, named by this one.
_TENSOR_NAMES = "tensor_names"


@dataclasses.dataclass(frozen=True, eq=False)
class Plugin:
    op_type: str
    attributes: Mapping[str, Any]
    shape: Sequence[int]
    dtype: torch.dtype


def placeholder(inputs: Sequence[Tensor], plugin: Plugin) -> Tensor:
    """Stands for the node while a graph is traced, and computes nothing."""
    if inputs[0].is_meta:
        return inputs[0].new_empty(plugin.shape, dtype=plugin.dtype)
    tensors = {name: x for name, x in plugin.attributes.items() if isinstance(x, Tensor)}
    others = {name: x for name, x in plugin.attributes.items() if name not in tensors}
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{plugin.op_type}",
        [*inputs, *tensors.values()],
        {**others, _TENSOR_NAMES: " ".join(tensors)},
        dtype=plugin.dtype,
        shape=plugin.shape,
        version=OPSET,
    )


def call(
    graph: Graph, op_type: str, inputs: Sequence[Value], shape: Sequence[int],
    dtype: torch.dtype = torch.float32, **attributes: Any,
) -> Value:  # fmt: skip
    """A new node. Inputs and attributes that are None, and empty strings, are left out."""
    given = {
        name: int(value) if isinstance(value, bool) else value
        for name, value in attributes.items()
        if (value if isinstance(value, str) else value is not None)
    }
    present = [each for each in inputs if each is not None]
    return graph.call(placeholder, present, Plugin(op_type, given, list(shape), dtype))


def among(graph: ir.Graph) -> Iterator[ir.Node]:
    return (node for node in graph if node.domain == DOMAIN)


def tensors_of(node: ir.Node) -> list[ir.TensorProtocol]:
    """Its attributes of that type."""
    attributes = node.attributes.values()
    return [each.as_tensor() for each in attributes if each.type == ir.AttributeType.TENSOR]


def finish(model: ir.Model) -> None:
    """Gives the nodes that placeholders became their attributes, and frames their type."""
    for node in among(model.graph):
        names = node.attributes.pop(_TENSOR_NAMES).as_string().split()
        count = len(node.inputs) - len(names)
        for index, name in enumerate(names, count):
            tensor = ir.convenience.get_const_tensor(graphs.operand(node, index))
            assert tensor is not None
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(tensor.numpy()))
        node.resize_inputs(count)
        for name, text in (("plugin_version", VERSION), ("plugin_namespace", "")):
            node.attributes[name] = ir.AttrString(name, text)
        for _, frame in graphs.inputs(node) if node.op_type == STITCH else ():
            batch, height, width, _ = graphs.dims(frame)
            frame.dtype = ir.DataType.INT32
            frame.shape = ir.Shape([batch, height, words_in_row(width)])
    graphs.prune(model)
