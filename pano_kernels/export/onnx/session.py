"""Runs an ONNX file on the CPU, through ONNX Runtime."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from pano_kernels.export.onnx import batch, graphs
from pano_kernels.export.onnx.plugins import kernels, partition
from pano_kernels.export.runner import DYNAMIC, Runner, TensorSpec
from pano_kernels.extras import requires_extra

_ERRORS_ONLY = 3


def tensor_specs(values: Iterable[onnx.ValueInfoProto], max_batch: int | None) -> list[TensorSpec]:
    found = []
    for value in values:
        tensor_type = value.type.tensor_type
        dims = [dim.dim_value or dim.dim_param for dim in tensor_type.shape.dim]
        if not all(batch.dim_at(dim, max_batch) for dim in dims):
            raise ValueError(f"{value.name} has no static shape; export the file with to_onnx")
        empty = np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        shape = tuple(dim if isinstance(dim, int) else DYNAMIC for dim in dims)
        found.append(TensorSpec(value.name, shape, torch.from_numpy(empty).dtype))
    return found


class _Step(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Callable[..., Sequence[Tensor]]


def _in_onnx_runtime(model: onnx.ModelProto, in_order: bool) -> _Step:
    with requires_extra("export", "running an ONNX file"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    # Its idle threads would otherwise spin, against torch's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Its integer kernels saturate on CPUs without VNNI, which TensorRT's never do.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # Its exceptions share no other base.
        raise ValueError(f"ONNX Runtime cannot load the graph: {error}") from None
    inputs, outputs = ([x.name for x in each] for each in (model.graph.input, model.graph.output))

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {name: each.contiguous().numpy() for name, each in zip(inputs, tensors)}
        return [torch.from_numpy(np.asarray(each)) for each in session.run(None, feed)]

    return _Step(inputs, outputs, run)


def _on_cpu_kernels(node: onnx.NodeProto) -> _Step:
    try:
        attributes = map(ir.serde.deserialize_attribute, node.attribute)
        kernel = kernels.load(node.op_type, attributes, len(node.input))
    except ValueError as error:
        raise ValueError(f"{node.op_type} {node.name}: {error}") from None
    return _Step(list(node.input), list(node.output), lambda *inputs: [kernel(*inputs)])


class Session(Runner):
    """Plugin nodes run on our CPU kernels. `in_order` keeps the file's order of nodes."""

    device = torch.device("cpu")

    def __init__(
        self, file: str | os.PathLike[str] | onnx.ModelProto, *, in_order: bool = False
    ) -> None:
        model = file if isinstance(file, onnx.ModelProto) else graphs.read(file)
        self.metadata = graphs.metadata(model)
        self.max_batch = batch.limit(self.metadata)
        self.inputs, self.outputs = (
            tensor_specs(each, self.max_batch) for each in (model.graph.input, model.graph.output)
        )
        self._steps = [
            _on_cpu_kernels(part)
            if isinstance(part, onnx.NodeProto)
            else _in_onnx_runtime(part, in_order)
            for part in partition.around_plugins(model)
        ]

    @torch.no_grad()
    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        values = {spec.name: x.detach().cpu() for spec, x in zip(self.inputs, self.checked(inputs))}
        last_read = {name: step for step in self._steps for name in step.inputs}
        results = [spec.name for spec in self.outputs]
        for step in self._steps:
            values.update(zip(step.outputs, step.run(*map(values.__getitem__, step.inputs))))
            for name in {*step.inputs}.difference(results):
                if last_read[name] is step:
                    del values[name]
        return [values[name].contiguous() for name in results]
