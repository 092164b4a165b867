"""No engine can run without a GPU, so `Engine` meets stand-ins that have TensorRT's signatures."""

import contextlib
import ctypes
import ctypes.util
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import pano_kernels as pk
from pano_kernels.export import Engine, build_engine, to_onnx
from pano_kernels.export.tensorrt import installation, plugin_library
from pano_models import demo


@pytest.fixture
def onnx_file(path):
    to_onnx(
        nn.Conv2d(4, 4, 1),
        (x := torch.randn(1, 4, 2, 3),),
        path,
        precision="int8",
        calibration=[(x,)],
    )
    return path


def like(kind, **behaviour):
    """Has only what the real class has."""
    return mock.Mock(spec_set=dir(kind), **behaviour)


def test_a_timing_cache_is_kept_and_a_damaged_one_replaced(onnx_file, trt):
    engine, cache = build_engine(onnx_file), onnx_file.with_suffix(".timings")
    assert engine == onnx_file.with_suffix(".engine")
    assert cache.stat().st_size
    cache.write_bytes(b"damaged" * 100)
    build_engine(onnx_file)
    assert not cache.read_bytes().startswith(b"damaged")
    with pytest.raises(ValueError, match="a path each"):
        build_engine(onnx_file, onnx_file)


def test_tensorrt_8_gets_explicit_batches_and_the_int8_flag(onnx_file, monkeypatch):
    old = mock.MagicMock(__name__="tensorrt", __version__="8.6.1")
    old.NetworkDefinitionCreationFlag = types.SimpleNamespace(EXPLICIT_BATCH=0)
    builder = old.Builder.return_value
    config = builder.create_builder_config.return_value
    builder.build_serialized_network.return_value = b"plan"
    config.create_timing_cache.return_value.serialize.return_value = b"timings"
    monkeypatch.setattr(installation, "library", lambda: old)
    monkeypatch.setattr(installation, "logger", mock.Mock())
    assert build_engine(onnx_file).read_bytes() == b"plan"
    builder.create_network.assert_called_once_with(1)
    config.set_flag.assert_called_once_with(old.BuilderFlag.INT8)


def test_a_missing_plugin_is_named(path, monkeypatch):
    monkeypatch.delenv("PANO_PLUGIN_LIBRARY", raising=False)
    trt = mock.Mock(__name__="tensorrt")
    trt.get_plugin_registry().get_creator = lambda name, *_: {"PanoStitch": 1}.get(name)
    needed, another = ["PanoStitch", "PanoLabels"], ctypes.util.dllist()[-1]
    plugin_library.load(trt, None, needed[:1], "a.onnx")
    for library, message in (
        (None, "a.onnx needs the plugins PanoLabels: build libpano_plugins.so"),
        (path, "plugin library .*model.onnx does not load"),
        (another, "PanoLabels: .* does not register them"),
    ):
        with pytest.raises(ValueError, match=message):
            plugin_library.load(trt, library, needed, "a.onnx")


@pytest.fixture
def stand_in(trt, monkeypatch, path):
    """An engine that doubles [2, 3] floats, on a CPU that poses as a GPU."""
    addresses, stream = {}, mock.Mock(cuda_stream=1234)

    def execute(handle):
        source, target = ((ctypes.c_float * 6).from_address(addresses[name]) for name in "xy")
        target[:] = [2 * each for each in source]
        return handle == stream.cuda_stream

    context = like(trt.IExecutionContext, execute_async_v3=execute)
    context.set_tensor_address = lambda name, address: not addresses.update({name: address})
    engine = like(
        trt.ICudaEngine,
        num_io_tensors=2,
        get_tensor_name="yx".__getitem__,
        get_tensor_shape=lambda name: trt.Dims([2, 3]),
        get_tensor_dtype=lambda name: trt.float32,
        get_tensor_mode={"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get,
        create_execution_context=lambda: context,
    )

    def deserialize(plan):
        if plan == b"plan":
            return engine
        return installation.logger(trt).log(trt.ILogger.Severity.ERROR, "expecting compute 6.1")

    runtime = like(trt.Runtime, deserialize_cuda_engine=deserialize)
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    monkeypatch.setattr(installation, "library", lambda: trt)
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device=contextlib.nullcontext,
        current_device=lambda: 0,
        current_stream=lambda: stream,
        get_device_name=lambda: "an H100",
        Event=mock.Mock,
    ):
        path.write_bytes(b"plan")
        yield path


def test_a_call_binds_dense_tensors_on_the_current_stream(stand_in):
    engine = Engine(stand_in)
    engine.device = torch.device("cpu")
    x = torch.randn(3, 2).T
    first = engine(x)
    engine(x + 1)
    assert torch.equal(first, 2 * x)
    with pytest.raises(ValueError, match=r"exported for x: float32 \[2, 3\], and got x: float64"):
        engine(x.double())


def test_a_foreign_engine_is_explained(stand_in):
    stand_in.write_bytes(b"another plan")
    with pytest.raises(ValueError, match=r"RTX 1.* and an H100.*build it here.*compute 6.1"):
        Engine(stand_in)


def test_an_engine_needs_a_gpu(onnx_file, trt):
    with pytest.raises(ValueError, match="needs a GPU"):
        Engine(onnx_file, "cpu")


def test_a_free_batch_sizes_the_results(stand_in, trt):
    engine = trt.Runtime(None).deserialize_cuda_engine(b"plan")
    context, shapes = engine.create_execution_context(), {}
    engine.get_tensor_shape = lambda name: trt.Dims([-1, 3])
    engine.get_tensor_profile_shape = lambda name, profile: [trt.Dims([n, 3]) for n in (1, 4, 4)]
    context.set_input_shape = lambda name, shape: not shapes.update(y=trt.Dims(shape))
    context.get_tensor_shape = shapes.get
    runner, x = Engine(stand_in), torch.randn(2, 3)
    runner.device = torch.device("cpu")
    assert torch.equal(runner(x), 2 * x)
    with pytest.raises(ValueError, match="batches of 1 to 4, and got 5"):
        runner(torch.randn(5, 3))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is built for alone")
@pytest.mark.parametrize("has_gemm", [False, True])
def test_an_rtx_engine_covers_turing_or_says_why_not(has_gemm, path, trt, monkeypatch):
    module = pk.nn.PositionAttention(8) if has_gemm else nn.Conv2d(8, 8, 3)
    nn.init.ones_(next(module.parameters()))
    to_onnx(module, (torch.randn(1, 8, 6, 6),), path)
    chips, build = [], trt.Builder.build_serialized_network

    def noting(builder, network, config):
        chips[:] = map(config.get_compute_capability, range(config.num_compute_capabilities))
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", noting)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert build_engine(path).exists()
    assert trt.ComputeCapability.SM86 in chips
    assert (trt.ComputeCapability.SM75 in chips) != has_gemm
    assert any("not run on Turing" in str(each.message) for each in said) == has_gemm


@pytest.mark.parametrize(
    "fault", ["ImportError('libnvinfer.so.10')", "OSError('libnvinfer.so.10')"]
)
def test_a_library_that_fails_to_load_is_named(fault, pano, path, monkeypatch):
    path.with_name("tensorrt.py").write_text(f"raise {fault}")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    status, said = pano("export", "--weights", demo.WEIGHTS, "--out", path, "--size", "16x16")
    assert status == 0, said
    assert "tensorrt is installed, but fails to load: libnvinfer.so.10" in said


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_a_real_engine_agrees(path, trt):
    module, x = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 9, 17)
    to_onnx(module, (x,), path, installation.target_of(installation.library()).name)
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = Engine(build_engine(path))(x.cuda()).cpu()
    torch.testing.assert_close(actual, module(x))
