"""ONNX Runtime and OpenVINO as contenders, on torch's number of threads."""

import io
import os

import pytest
import torch

from harness.case import Contender

_PARAMETERS = ("weight", "bias")  # Constants in the graph, so that a runtime can pack them.


def inputs_of(operands):
    return {name: each for name, each in operands.items() if name not in _PARAMETERS}


def traced(function):
    """Makes the ONNX file of a function of torch's own ops."""

    def make(operands):
        inputs, file = inputs_of(operands), io.BytesIO()

        class Wrapper(torch.nn.Module):
            def forward(self, *values):
                return function(**{**operands, **dict(zip(inputs, values))})

        arguments = tuple(inputs.values())
        torch.onnx.export(
            Wrapper(), arguments, file, input_names=list(inputs), opset_version=17, dynamo=False
        )
        return file.getvalue()

    return make


def _contender(make_file, start):
    def prepare(operands):
        feed = {name: each.contiguous().numpy() for name, each in inputs_of(operands).items()}
        run = start(make_file(operands), feed)
        return lambda **_: torch.from_numpy(run(feed)[0])

    return Contender(prepare, ("cpu",), backward=False)


def onnx_runtime(make_file):
    def start(file, feed):
        onnxruntime = pytest.importorskip("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

    return _contender(make_file, start)


def openvino_at_its_fastest(make_file, suffix=""):
    return {
        f"openvino{suffix}": openvino(make_file, None),
        f"openvino-int8{suffix}": openvino(make_file, "int8"),
    }


def nncf_quantized(model, feeds):
    """With its defaults."""
    os.environ["NNCF_CI"] = "1"  # Else it sends usage statistics.
    nncf = pytest.importorskip("nncf")
    return nncf.quantize(model, nncf.Dataset(feeds))


def openvino(make_file, precision="f32"):
    """Without a `precision`, and around its int8 layers, it picks this CPU's fastest float type."""

    def start(file, feed):
        openvino = pytest.importorskip("openvino")
        core = openvino.Core()
        options = {
            **({} if precision in (None, "int8") else {"INFERENCE_PRECISION_HINT": precision}),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # It would leave this thread pinned for the others.
        }
        model = core.read_model(file)
        model = nncf_quantized(model, [feed]) if precision == "int8" else model
        request = core.compile_model(model, "CPU", options).create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)

    return _contender(make_file, start)
