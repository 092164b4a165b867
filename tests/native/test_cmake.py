"""The manual's CMake build, with the tests' stand-in in the place of TensorRT."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import build_native
from support import plugins

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(
        not (shutil.which("cmake") and build_native.find_nvcc()), reason="needs CMake and nvcc"
    ),
]


def configure(folder, tensorrt):
    options = f"-DTENSORRT_ROOT={tensorrt}", f"-DCMAKE_CUDA_COMPILER={build_native.find_nvcc()}"
    command = ["cmake", "-S", build_native.SOURCES, "-B", folder, "-DCMAKE_CUDA_ARCHITECTURES=86"]
    return subprocess.run([*command, *options], capture_output=True, text=True)


def test_the_library_builds_and_registers_its_plugins(tmp_path):
    shutil.copytree(plugins.STAND_IN, tmp_path / "include")
    (nvinfer := tmp_path / "lib" / "libnvinfer.so").parent.mkdir()
    flags = "-std=c++17", "-shared", "-Xcompiler=-fPIC", f"-I{plugins.STAND_IN}"
    driver = plugins.STAND_IN / "driver.cpp"
    subprocess.run([build_native.find_nvcc(), *flags, driver, "-o", nvinfer], check=True)
    result = configure(build := tmp_path / "build", tmp_path)
    assert result.returncode == 0, result.stderr
    subprocess.run(["cmake", "--build", build, "--target", "pano_plugins", "-j2"], check=True)

    library = ctypes.CDLL(build / "libpano_plugins.so")
    assert not hasattr(library, "pano_error")
    with pytest.raises(
        ValueError, match="PanoLayerNorm 'layer': the attribute channels is missing"
    ):
        plugins.TensorRT(nvinfer, "cpu").build("PanoLayerNorm", {}, [torch.ones(1, 1, 1, 1)])


def test_a_missing_tensorrt_is_named(tmp_path):
    if any(Path("/usr/include").rglob("NvInferRuntime.h")):
        pytest.skip("TensorRT is installed")
    result = configure(tmp_path / "build", tmp_path)
    assert result.returncode != 0
    assert "-DTENSORRT_ROOT=" in result.stderr
