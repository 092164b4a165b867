import onnxruntime
import pytest
import torch
from torch import nn

from support import runtime_cases


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


@pytest.fixture
def as_module():
    """Makes a module of a function, which gets any parts and then the inputs."""
    return Function


@pytest.fixture
def run_onnx():
    """Runs a file as a user would, with nothing of ours."""

    def run(path, *inputs):
        session = onnxruntime.InferenceSession(path)
        feed = {spec.name: x.contiguous().numpy() for spec, x in zip(session.get_inputs(), inputs)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


@pytest.fixture
def trt():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime_build(request):
    return runtime_cases.build(request, request.param)
