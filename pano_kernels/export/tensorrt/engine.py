"""Runs a TensorRT engine on torch's tensors."""

import os
import threading
from pathlib import Path

import torch
from torch import Tensor

from pano_kernels.export.runner import DYNAMIC, Runner, TensorSpec
from pano_kernels.export.tensorrt import installation, plugin_library

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}
_ALIGNMENT = 256  # bytes, which TensorRT requires of every address


class Engine(Runner):
    """A call only enqueues work, on torch's current stream.

    An engine holds machine code, so load only files that you trust. One with our plugins needs
    their library: `plugins`, or else $PANO_PLUGIN_LIBRARY.
    """

    def __init__(
        self, path: str | os.PathLike[str], device: torch.device | str = "cuda", *,
        plugins: str | os.PathLike[str] | None = None,
    ) -> None:  # fmt: skip
        trt, plan = installation.library(), Path(path).read_bytes()
        if not torch.cuda.is_available() or torch.device(device).type != "cuda":
            raise ValueError(f"{path} is an engine, which needs a GPU; an ONNX file runs without")
        # An engine stores each plugin's name, by which TensorRT finds its creator.
        needed = [name for name in plugin_library.NAMES if name.encode() in plan]
        plugin_library.load(trt, plugins, needed, path)
        self._log = installation.logger(trt)
        self._log.take()
        with torch.cuda.device(device):
            self.device = torch.device("cuda", torch.cuda.current_device())
            self._runtime = trt.Runtime(self._log)
            self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise ValueError(
                    f"{path} does not load with {installation.describe(trt)}. An engine suits only "
                    "the kind of GPU and the release that built it; build it here from its ONNX "
                    f"file. TensorRT says: {self._log.take()}"
                )
            self._context = engine.create_execution_context()
            if self._context is None:
                raise ValueError(f"{path} cannot start: {self._log.take()}")
            self._finished = torch.cuda.Event()
        self.name: str = engine.name
        self.inputs, self.outputs = [], []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name).name
            if DYNAMIC in shape[1:] or dtype not in _DTYPES:
                raise ValueError(f"{path}: {name} is {dtype} {list(shape)}; export it with to_onnx")
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(
                TensorSpec(name, shape, _DTYPES[dtype])
            )
        if self.inputs and self.inputs[0].shape[:1] == (DYNAMIC,):
            self.max_batch = engine.get_tensor_profile_shape(self.inputs[0].name, 0)[-1][0]
        self._lock = threading.Lock()

    def _output_shapes(self, inputs: list[Tensor]) -> list[tuple[int, ...]]:
        if self.max_batch is None:
            return [each.shape for each in self.outputs]
        for spec, each in zip(self.inputs, inputs):
            if not self._context.set_input_shape(spec.name, tuple(each.shape)):
                raise RuntimeError(f"TensorRT refuses the shape of {spec.name}: {self._log.take()}")
        return [tuple(self._context.get_tensor_shape(each.name)) for each in self.outputs]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs = self.checked(inputs)
        with self._lock, torch.cuda.device(self.device):
            dense = [each.detach().to(self.device).contiguous() for each in inputs]
            dense = [each.clone() if each.data_ptr() % _ALIGNMENT else each for each in dense]
            results = [
                dense[0].new_empty(shape, dtype=each.dtype)
                for each, shape in zip(self.outputs, self._output_shapes(dense))
            ]
            # Calls share the context's memory, so one on another stream must wait for the last.
            stream = torch.cuda.current_stream()
            stream.wait_event(self._finished)
            bound = all(
                self._context.set_tensor_address(spec.name, tensor.data_ptr())
                for spec, tensor in zip(self.inputs + self.outputs, dense + results)
            )
            if not bound or not self._context.execute_async_v3(stream.cuda_stream):
                raise RuntimeError(f"TensorRT could not run the engine: {self._log.take()}")
            self._finished.record(stream)
        return results
