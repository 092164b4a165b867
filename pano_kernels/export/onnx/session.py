"""Runs an ONNX file on the CPU, through ONNX Runtime."""

import os
from collections.abc import Iterable

import numpy as np
import onnx
import torch
from torch import Tensor

from pano_kernels.export.onnx import batch, graphs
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


class Session(Runner):
    """`in_order` keeps the file's order of nodes."""

    device = torch.device("cpu")

    def __init__(
        self, file: str | os.PathLike[str] | onnx.ModelProto, *, in_order: bool = False
    ) -> None:
        with requires_extra("export", "running an ONNX file"):
            import onnxruntime

        model = file if isinstance(file, onnx.ModelProto) else graphs.read(file)
        self.metadata = graphs.metadata(model)
        self.max_batch = batch.limit(self.metadata)
        self.inputs, self.outputs = (
            tensor_specs(each, self.max_batch) for each in (model.graph.input, model.graph.output)
        )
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
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # Its exceptions share no other base.
            raise ValueError(f"ONNX Runtime cannot load the graph: {error}") from None

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        self.check(inputs)
        feed = {
            spec.name: each.detach().cpu().contiguous().numpy()
            for spec, each in zip(self.inputs, inputs)
        }
        return [torch.from_numpy(np.asarray(each)) for each in self._session.run(None, feed)]
