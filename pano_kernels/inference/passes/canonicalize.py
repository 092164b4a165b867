"""Drops what changes no value. The graph is pure, so copies and strides mean nothing in it."""

from pano_kernels.inference.graph import Graph, Node, Value, device_of, has_kernel, match, shape
from pano_kernels.inference.operators import aten
from pano_kernels.inference.passes import patterns
from pano_kernels.ops import fused

_IDLE_AT_EQUAL_SHAPE = aten.reshape.default, aten.slice.Tensor, aten.expand.default


def drop_idle(graph: Graph, node: Node) -> Value | None:
    given = match(node, node.target)
    x: Value = given.get("input")
    if not patterns.is_like(x, node):
        return None
    if node.target in (aten.clone.default, aten._to_copy.default):
        # Where convolutions are cuDNN's, the memory format decides which of its kernels run.
        is_idle = device_of(x) == device_of(node) and (
            device_of(x).type == "cpu"
            or (has_kernel(fused.conv2d, x) and not graph.options.for_export)
        )
    elif node.target in patterns.RESIZES:
        is_idle = {*(given["scale_factors"] or ())} <= {1}
    elif node.target is aten.pad.default:
        is_idle = not any(given["pad"])
    elif node.target is aten.permute.default:
        is_idle = list(given["dims"]) == list(range(len(shape(node))))
    else:
        is_idle = node.target in _IDLE_AT_EQUAL_SHAPE
    return x if is_idle else None
