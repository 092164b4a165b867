"""Runs a graph on calibration samples, and yields its intermediate tensors."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir
from torch import Tensor

from pano_kernels.export.onnx.session import Session

Samples = Iterable[list[Tensor]]


def observe(
    model: ir.Model, values: Sequence[ir.Value], samples: Samples, amax: bool = False
) -> Iterator[tuple[ir.Value, Tensor]]:
    """Each value for each sample. With `amax` only its absolute maximum, to save memory."""
    proto = ir.to_proto(model)
    names = [f"seen.{index}" for index in range(len(values))]
    probes: dict[str | None, list[onnx.NodeProto]] = {}
    del proto.graph.output[:]
    for name, value in zip(names, values):
        probe = [onnx.helper.make_node("Identity", [str(value.name)], [name])]
        if amax:
            probe = [
                onnx.helper.make_node("Abs", [str(value.name)], [f"{name}.abs"]),
                onnx.helper.make_node("ReduceMax", [f"{name}.abs"], [name], keepdims=0),
            ]
        probes[value.name] = probe
        proto.graph.output.append(onnx.helper.make_tensor_value_info(name, ir.DataType.FLOAT, None))
    nodes = [added for each in proto.graph.input for added in probes.get(each.name, ())]
    for node in proto.graph.node:
        nodes += [node, *(added for each in node.output for added in probes.get(each, ()))]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    session = Session(proto, in_order=True)
    for inputs in samples:
        yield from zip(values, session.run(inputs))
