"""Chooses the layout of each tensor at a plugin node, which transposes at no cost."""

import onnx_ir as ir

from pano_kernels.export.onnx import graphs
from pano_kernels.export.onnx.graphs import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from pano_kernels.export.onnx.plugins import nodes


def _takes_either(node: ir.Node) -> bool:
    return node.domain == nodes.DOMAIN and node.op_type != nodes.STITCH


def _store_channels_last(editor: graphs.Editor, result: ir.Value) -> bool:
    """If only plugins read it, and transposes to that layout. Gives whether it did."""
    transposes = [each for each in result.consumers() if not _takes_either(each)]
    if result.is_graph_output() or len(graphs.dims(result)) != 4:
        return False
    if not all(graphs.transposed_from(each.outputs[0], TO_CHANNELS_LAST) for each in transposes):
        return False
    dims = graphs.dims(result)
    result.shape = ir.Shape([dims[axis] for axis in TO_CHANNELS_LAST])
    uses = [(node, index) for node, index in result.uses() if node not in transposes]
    back = editor.add("Transpose", result, shape=dims, perm=TO_CHANNELS_FIRST)
    for node, index in uses:
        node.replace_input_with(index, back)
    for each in transposes:
        editor.replace(each.outputs[0], result)
    return True


def choose(model: ir.Model) -> None:
    """Channels-last wherever no standard operator objects, since sampling needs that layout."""
    editor = graphs.Editor(model.graph, "layout")
    for node in filter(_takes_either, list(model.graph)):
        flags = []
        for index, value in list(graphs.inputs(node)):
            if (source := graphs.transposed_from(value, TO_CHANNELS_FIRST)) is not None:
                node.replace_input_with(index, source)
            flags.append(int(source is not None))
        flags.append(int(_store_channels_last(editor, node.outputs[0])))
        node.attributes["channels_last"] = ir.AttrInt64s("channels_last", flags)
    graphs.prune(model)
