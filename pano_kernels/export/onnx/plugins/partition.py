"""Cuts a graph at its plugin nodes, which ONNX Runtime does not know."""

import itertools
from collections.abc import Iterator

import onnx

from pano_kernels.export.onnx.plugins import nodes


def around_plugins(model: onnx.ModelProto) -> Iterator[onnx.ModelProto | onnx.NodeProto]:
    """Each plugin node, and a model for each run of standard nodes, in the file's order."""
    graph = model.graph
    if not any(node.domain == nodes.DOMAIN for node in graph.node):
        yield model
        return
    described = {each.name: each for each in (*graph.value_info, *graph.output, *graph.input)}
    constants = {each.name: each for each in graph.initializer}
    opsets = [each for each in model.opset_import if each.domain != nodes.DOMAIN]
    last_read = {name: index for index, node in enumerate(graph.node) for name in node.input}
    last_read |= {each.name: len(graph.node) for each in graph.output}

    def part(run: list[onnx.NodeProto], results: list[str]) -> onnx.ModelProto:
        made = {name for node in run for name in node.output}
        read = {name for node in run for name in node.input if name}.union(results) - made
        if unknown := read - described.keys() - constants.keys():
            raise ValueError(f"{min(unknown)} has no type; export the file with to_onnx")
        inputs = [described[name] for name in sorted(read - constants.keys())]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in results]
        weights = [constants[name] for name in sorted(read & constants.keys())]
        subgraph = onnx.helper.make_graph(run, graph.name, inputs, outputs, weights)
        return onnx.helper.make_model(subgraph, opset_imports=opsets, ir_version=model.ir_version)

    end = 0
    for is_plugin, group in itertools.groupby(graph.node, lambda x: x.domain == nodes.DOMAIN):
        end += len(run := list(group))
        if not is_plugin:
            made = (name for node in run for name in node.output if name)
            if results := [name for name in made if last_read.get(name, 0) >= end]:
                yield part(run, results)
            continue
        if fixed := sorted({name for node in run for name in node.input} & constants.keys()):
            yield part([], fixed)
        yield from run
