"""x + conv(x) is one convolution."""

import itertools

import torch
from torch import Tensor

from pano_kernels.inference.graph import Graph, Node, Value, is_sole
from pano_kernels.inference.passes import patterns


def _plus_identity(weight: Tensor) -> Tensor:
    outputs, depth, height, width = weight.shape
    channels, weight = torch.arange(outputs, device=weight.device), weight.clone()
    weight[channels, channels % depth, height // 2, width // 2] += 1
    return weight


def fold(graph: Graph, node: Node) -> Value | None:
    if graph.options.int8:  # The identity would set the weights' scale.
        return None
    for x, layer in itertools.permutations(patterns.summands(node), 2):
        if not ((conv := patterns.convolution(layer)) and conv["input"] is x and is_sole(layer)):
            continue
        axes = zip(
            conv["weight"].shape[2:], *map(patterns.pair, (conv["padding"], conv["dilation"]))
        )
        if {*conv["stride"]} == {1} and all(
            side % 2 and pad == side // 2 * rate for side, pad, rate in axes
        ):
            return graph.changed(layer, weight=graph.call(_plus_identity, conv["weight"]))
    return None
