"""Keeps Winograd's rounding from deciding which of equal pixels wins a pooling window."""

from pano_kernels.inference.graph import Graph, Node
from pano_kernels.inference.operators import aten
from pano_kernels.ops import fused


def keep(graph: Graph) -> None:
    """Flat areas tie, and unpooling shows which pixel won."""
    upstream: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in upstream or node.target is aten.max_pool2d_with_indices.default:
            upstream.update(node.all_input_nodes)
            if node.target is fused.conv2d:
                node.update_kwarg("winograd", False)
