"""The order of the passes that put plugin nodes into a traced graph."""

from pano_kernels.export.onnx.plugins import labels, layers, stitch
from pano_kernels.inference import passes
from pano_kernels.inference.graph import Graph, Node, Value
from pano_kernels.inference.operators import aten, is_op
from pano_kernels.inference.passes import epilogue, patterns, select_kernels


class StitchDeclined(Exception):
    """The plugin cannot take a stitch, which must then be traced in its standard form."""


def _fused_op(graph: Graph, node: Node) -> Value | None:
    """For what a plugin may take in. Where none does, the op is exported as its reference."""
    may_join = (
        patterns.convolution(node)
        or patterns.summands(node)
        or (node.target in patterns.ACTIVATIONS and node.target is not aten.elu.default)
        or is_op(node, "position_attention")
    )
    return select_kernels.select(graph, node) if may_join else None


def select(graph: Graph) -> None:
    passes.recognize(graph)
    graph.rewrite(stitch.select)
    if any(is_op(node, "stitch") for node in graph.nodes):
        raise StitchDeclined
    passes.simplify(graph)
    graph.rewrite(labels.select)
    graph.rewrite(_fused_op)
    graph.rewrite(*epilogue.RULES)
    graph.rewrite(layers.feed_forward, layers.project_values)
    graph.rewrite(*layers.RULES)
