"""Each name and signature that we call, against the real bindings of TensorRT 8.6, 10 and 11.

Those import over stub libraries, but cannot work. So our code runs on stand-ins that have only what
the bindings describe, and that take only what one of a function's overloads does.
"""

import contextlib
import ctypes.util
import json
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from pano_kernels.export import Engine, build_engine, to_onnx
from pano_kernels.export.tensorrt import installation

pytestmark = pytest.mark.release

DESCRIBE = Path(__file__).parents[1] / "support" / "describe_tensorrt.py"
MODES = {"x": "INPUT", "y": "OUTPUT"}
PYTHON_TYPES = {
    "bool": bool, "buffer": bytes, "Buffer": bytes, "int": int, "SupportsInt": int, "str": str,
    "list": list, "tuple": tuple, "Dims": tuple | list,
}  # fmt: skip


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture(scope="module", params=["8.6", "10", "11"])
def described(request, tmp_path_factory):
    if not (tools := os.environ.get("PANO_TEST_TENSORRT_BINDINGS")):
        pytest.skip("make release-check installs the bindings")
    folder, stubs = Path(tools, f"tensorrt-{request.param}"), tmp_path_factory.mktemp("stubs")
    module = folder / "tensorrt_bindings" / "tensorrt.so"
    undefined = re.findall(r" U (?!_?Py|dl)(\w+)$", output_of("nm", "-Du", module), re.MULTILINE)
    source = "".join(f"void {name}(void) {{}}" for name in undefined)
    for library in re.findall(r"\[(libnv.*)]", output_of("readelf", "-d", module)):
        output_of("cc", "-shared", "-fPIC", "-xc", "-", "-o", stubs / library, input=source)
    paths = {"LD_LIBRARY_PATH": stubs, "PYTHONPATH": folder}
    return json.loads(output_of(Path(tools, "python-3.11/bin/python"), DESCRIBE, env=paths))


def unqualified(annotation):
    return re.split(r"\.|::", annotation)[-1]


class Member(int):
    """Of an enumeration."""


class Bindings:
    def __init__(self, described):
        self.described, self.called = described, set()
        # What methods and properties give, where their types alone do not tell.
        self.results = {
            "build_serialized_network": lambda *_: b"plan of PanoLayerNorm",
            "serialize": lambda: b"timings",
            "num_io_tensors": lambda: 2,
            "name": lambda: "an engine",
            "get_tensor_name": "xy".__getitem__,
            "get_tensor_shape": lambda _: (-1 if "set_input_shape" not in self.called else 2, 3),
            "get_tensor_dtype": lambda _: self.module.DataType.FLOAT,
            "get_tensor_mode": lambda x: getattr(self.module.TensorIOMode, MODES[x]),
            "get_tensor_profile_shape": lambda *_: [(1, 3), (4, 3), (4, 3)],
            "get_plugin_registry": lambda: self.instance("IPluginRegistry"),
            "get_creator": lambda *_: object(),
        }
        self.module = StandIn(self, "tensorrt", described)

    def instance(self, kind):
        return StandIn(self, kind, self.described[kind]["members"])

    def call(self, name, overloads, arguments):
        for parameters, result in overloads:
            declared = re.findall(r"(?:^|, )\w+: ([\w.:\[\]]+)( =)?", parameters)
            needed = sum(not default for _, default in declared)
            pairs = zip(arguments, (unqualified(kind) for kind, _ in declared))
            if needed <= len(arguments) <= len(declared) and all(fits(*each) for each in pairs):
                self.called.add(name)
                if name in self.results:
                    return self.results[name](*arguments[parameters.startswith(("self", "arg0")) :])
                kind = unqualified(result)
                return (
                    self.instance(kind)
                    if "members" in self.described.get(kind, ())
                    else {"bool": True}.get(kind)
                )
        raise TypeError(f"no overload of {name} takes {arguments}: {overloads}")


def fits(value, kind):
    if isinstance(value, Member | StandIn):
        return value.kind == kind
    return isinstance(value, PYTHON_TYPES.get(kind, ()))


class StandIn:
    """For the module, one of its classes, or an instance."""

    def __init__(self, bindings, kind, members):
        vars(self).update(bindings=bindings, kind=kind, members=members, __name__=kind)

    def __getattr__(self, name):
        if (found := self.members.get(name)) is None:
            raise AttributeError(f"{self.kind} has no {name}")
        if "members" in found:
            return StandIn(self.bindings, name, found["members"])
        if "member_of" in found:
            member = Member(found["value"])
            member.kind, member.name = found["member_of"], name
            return member
        if "gets" in found:
            return self.bindings.call(name, found["gets"], [self])
        if "constant" in found:
            return found["constant"]
        own = [] if self is self.bindings.module else [self]
        return lambda *given: self.bindings.call(name, found["overloads"], [*own, *given])

    def __setattr__(self, name, value):
        self.bindings.call(f"{name}=", self.members[name]["sets"], [self, value])

    def __call__(self, *given):
        self.bindings.call(self.kind, self.members["__init__"]["overloads"], [self, *given])
        return self


@pytest.fixture
def bindings(described, monkeypatch):
    found = Bindings(described)
    log = found.instance("ILogger")
    vars(log)["take"] = str
    monkeypatch.setattr(installation, "library", lambda: found.module)
    monkeypatch.setattr(installation, "logger", lambda _: log)
    return found


def test_the_stand_ins_refuse_what_the_bindings_would(bindings):
    trt = bindings.module
    config = trt.Builder(installation.logger(trt)).create_builder_config()
    for arguments in ((), (trt.DataType.INT8,), (trt.BuilderFlag.TF32, 1)):
        with pytest.raises(TypeError, match="no overload"):
            config.set_flag(*arguments)
    assert hasattr(trt.BuilderFlag, "INT8") == (not trt.__version__.startswith("11"))


def test_the_logger(bindings):
    ((parameters, _),) = bindings.described["ILogger"]["members"]["log"]["overloads"]
    assert re.findall(r"(\w+): ", parameters) == ["self", "severity", "msg"]
    severity = bindings.module.ILogger.Severity
    assert severity.INTERNAL_ERROR < severity.ERROR < severity.WARNING


def test_building(bindings, path):
    x, library = torch.randn(1, 4, 2, 3), ctypes.util.dllist()[-1]
    to_onnx(nn.Conv2d(4, 4, 1), (x,), path, precision="int8", calibration=[(x,)], max_batch=4)
    build_engine(path)
    to_onnx(nn.LayerNorm(3), (x,), path, plugins=True)
    build_engine(path, plugins=library)
    assert {"set_shape", "set_timing_cache", "name=", "get_plugin_registry"} <= bindings.called
    bindings.results["parse"] = lambda _: False
    with pytest.raises(ValueError, match="TensorRT cannot read"):
        build_engine(path, plugins=library)


def test_running(bindings, path):
    path.write_bytes(b"plan of PanoLayerNorm")
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device=contextlib.nullcontext,
        current_device=lambda: 0,
        current_stream=lambda: mock.Mock(cuda_stream=1),
        Event=mock.Mock,
    ):
        engine = Engine(path)
        engine.device = torch.device("cpu")
        assert engine(torch.ones(2, 3)).shape == (2, 3)
    assert {"set_input_shape", "execute_async_v3", "get_plugin_registry"} <= bindings.called
