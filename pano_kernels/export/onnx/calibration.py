"""Watches a graph's inner values while it runs."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir
from torch import Tensor

from pano_kernels.export.onnx.session import Session

Samples = Iterable[list[Tensor]]


def observe(
    model: ir.Model, values: Sequence[ir.Value], samples: Samples, peaks: bool = False
) -> Iterator[tuple[ir.Value, Tensor]]:
    """Each value for each sample. With `peaks` only its largest size, so that no map is kept."""
    proto = ir.to_proto(model)
    names = [f"seen.{index}" for index in range(len(values))]
    watchers: dict[str | None, list[onnx.NodeProto]] = {}
    del proto.graph.output[:]
    for name, value in zip(names, values):
        steps = [onnx.helper.make_node("Identity", [str(value.name)], [name])]
        if peaks:
            steps = [
                onnx.helper.make_node("Abs", [str(value.name)], [f"{name}.abs"]),
                onnx.helper.make_node("ReduceMax", [f"{name}.abs"], [name], keepdims=0),
            ]
        watchers[value.name] = steps
        proto.graph.output.append(onnx.helper.make_tensor_value_info(name, ir.DataType.FLOAT, None))
    nodes = [step for each in proto.graph.input for step in watchers.get(each.name, ())]
    for node in proto.graph.node:
        nodes += [node, *(step for each in node.output for step in watchers.get(each, ()))]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    session = Session(proto, in_order=True)
    for inputs in samples:
        yield from zip(values, session.run(inputs))
