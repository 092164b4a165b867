"""The FLOPs of an exported graph, and the bytes that it moves through device memory.

A node reads its operands and writes its results once. Reshapes are free, and a pointwise node joins
the GEMM or the pointwise node that feeds it alone, as TensorRT documents. What a plugin moves
besides is in docs/plugins.md, under "Memory traffic".
"""

import math
from collections import Counter

from pano_kernels.export.onnx import graphs, int8
from pano_kernels.export.onnx.plugins import layers, nodes

_VIEWS = set("Constant Flatten Identity Reshape Shape Squeeze Unsqueeze".split())  # noqa: SIM905
_POINTWISE = set(
    "Abs Add And Cast Clip Div Equal Erf Exp Floor Greater LeakyRelu Less Max Min Mul Neg Not Or "  # noqa: SIM905
    "PRelu Pow Relu Round Sigmoid Sqrt Sub Tanh Where".split()
)
_TILE = 4, 16  # of outputs, in the deformable convolutions and the feed-forward
_DMLP_WINDOW = 4  # pixels read for each of a tile's own


def _count(value):
    return math.prod(graphs.dims(value))


def _bytes(value):
    return _count(value) * value.dtype.itemsize


def _stays_in_registers(value):
    source, readers = value.producer(), value.consumers()
    if source is None or value.is_graph_output() or len(readers) != 1:
        return False
    return readers[0].op_type in _POINTWISE and source.op_type in (*_POINTWISE, *graphs.GEMM_OPS)


def _gemm_flops(node):
    first, second, result = *node.inputs[:2], node.outputs[0]
    if node.op_type in ("Conv", "ConvTranspose"):
        each = math.prod(graphs.dims(second)[1:])
        return 2 * each * _count(result if node.op_type == "Conv" else first)
    return 2 * _count(result) * graphs.dims(first)[0 if graphs.attribute(node, "transA") else -1]


def _window(spans, strides):
    """The pixels that a tile reads, over those that lie under it."""
    axes = zip(_TILE, spans, strides)
    return math.prod(((tile - 1) * stride + span) / (tile * stride) for tile, span, stride in axes)


class _Plugin:
    """Each method gives the FLOPs of that plugin, and its bytes of halo and of workspace."""

    def __init__(self, node):
        self.given = {name: each.value for name, each in node.attributes.items()}
        self.inputs, self.x = node.inputs, _bytes(node.inputs[0])
        self.outputs = self.given.get("out_channels", 1)
        self.pixels = _count(node.outputs[0]) // self.outputs
        self.blocks = -(-self.outputs // layers.TILE_OUTPUTS)

    def _flops(self, *weights):
        return 2 * self.pixels * sum(self.given[x].size for x in weights if x in self.given)

    def _sampling_halo(self, kernel, stride, dilation=(1, 1)):
        spans = [(side - 1) * rate + 2 for side, rate in zip(kernel, dilation)]
        return max(0, _window(spans, stride) - 1) * self.x

    def deform_conv(self):
        halo = self._sampling_halo(*map(self.given.get, ("kernel_size", "stride", "dilation")))
        channels = self.given["channels"]
        in_quads = all(
            channels // self.given[each] % 4 == 0 for each in ("groups", "offset_groups")
        )
        is_copied = in_quads and not self.given["channels_last"][0]
        return self._flops("weight"), halo, 2 * self.x * is_copied

    def deform_layer(self):
        channels, side, stride = map(self.given.get, ("channels", "kernel_size", "stride"))
        flops = self._flops("weight") + self.blocks * self._flops("depthwise", "predictor")
        padded = -(-channels // 4) * 4 / channels
        halo = self._sampling_halo([side] * 2, [stride] * 2)
        halo = (_DMLP_WINDOW - 1) * self.x if "depthwise" in self.given else halo
        is_ready = self.given["channels_last"][0] and padded == 1
        return flops, halo * padded, 0 if is_ready else 2 * padded * self.x

    def attention(self):
        key_dims, depth = graphs.dims(self.inputs[1]), self.given["depth"]
        keys = math.prod(key_dims[1:3] if self.given["channels_last"][1] else key_dims[2:])
        passes = -(-self.outputs // (self.given["heads"] * layers.TILE_VALUES))
        flops = 2 * self.pixels * keys * (passes * depth + self.outputs)
        repacked = 4 * key_dims[0] * keys * (passes * depth + self.outputs)
        return flops + passes * self._flops("query"), 0, 2 * repacked

    def feed_forward(self):
        window = _window((3, 3), (1, 1))
        hidden = window * self._flops("expand") + self._flops("depthwise")
        return self.blocks * hidden + self._flops("project"), (window - 1) * self.x, 0

    def labels(self):
        return 0, 0, 2 * self.x * (len(self.inputs) > 1)


_PLUGINS = {
    nodes.DEFORM_CONV: _Plugin.deform_conv,
    nodes.DEFORM_LAYER: _Plugin.deform_layer,
    nodes.ATTENTION: _Plugin.attention,
    nodes.FEED_FORWARD: _Plugin.feed_forward,
    nodes.LABELS: _Plugin.labels,
}


def count(graph, in_int8=False):
    """The FLOPs, those of them in INT8, and the bytes by cause, of a float32 graph.

    INT8's smaller tensors get no credit. Quantizing a plugin's output is charged: a byte written
    and a byte read for each value.
    """
    flops, moved = 0, Counter()
    for node in graph:
        if node.op_type in _VIEWS:
            continue
        tensors = {*node.inputs, *node.outputs} - {None}
        moved[node.op_type] += sum(_bytes(x) for x in tensors if not _stays_in_registers(x))
        moved[node.op_type] += sum(each.nbytes for each in nodes.tensors_of(node))
        if node.op_type in graphs.GEMM_OPS:
            flops += _gemm_flops(node)
        elif node.op_type in _PLUGINS:
            own, halo, workspace = _PLUGINS[node.op_type](_Plugin(node))
            flops += own
            moved.update(halos=halo, workspaces=workspace)
    quantized = int8.chosen_layers(graph) if in_int8 else []
    sources = {node.inputs[0] for node in quantized if int8.follows_plugin(node)}
    moved["quantizing"] += 2 * sum(map(_count, sources))
    return flops, sum(map(_gemm_flops, quantized)), moved
