"""The int8 GEMM with and without NEON's dot product, under QEMU, on Python's packed weights."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import build_native
from pano_kernels.ops.fused import packing

pytestmark = pytest.mark.release


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not ((compiler := os.environ.get("PANO_TEST_AARCH64_CXX")) and shutil.which("qemu-aarch64")):
        pytest.skip("needs qemu-aarch64, and a cross-compiler in PANO_TEST_AARCH64_CXX")
    path = tmp_path_factory.mktemp("arm") / "conv2d"
    sources = (
        Path(__file__).with_name("conv2d_main.cpp"),
        *(build_native.SOURCES / "cpu").rglob("*.cpp"),
    )
    flags = ["-O1", "-static", "-Wno-psabi", "-DPANO_ISA=baseline", *build_native.MATH_FLAGS]
    subprocess.run(
        [*build_native.host_command([compiler], flags), *sources, "-o", path], check=True
    )
    return path


@pytest.mark.parametrize("zero", [0, 37, 128])
@pytest.mark.parametrize(
    ("core", "operands"),
    [("cortex-a57", packing.INT8), ("cortex-a76", packing.INT8_BY_DOT_PRODUCT)],
)
def test_a_convolution(core, operands, zero, program, tmp_path):
    torch.manual_seed(0)
    x, scale = torch.randint(256, (1, 2, 99, 600), dtype=torch.uint8), torch.full([37], 5e-5)
    weight = torch.randint(-127, 128, (37, 600, 3, 3)) * scale[0]
    with (
        mock.patch.multiple(packing, int8_operands=lambda: operands, is_arm=lambda: True),
        mock.patch.object(packing, "_panel_width", return_value=16),
    ):
        matrix = packing.matrix(weight, None, scale=scale, qparams=(1, zero))
    files = {"input": x, "weights": matrix.weights, "bias": matrix.bias, "scales": matrix.scales}
    for name, each in files.items():
        each.numpy().tofile(tmp_path / name)
    numbers = 150, 37, 2, 99, operands, zero, int(matrix.skips_padding)
    subprocess.run(
        ["qemu-aarch64", "-cpu", core, program, *map(str, numbers)], cwd=tmp_path, check=True
    )
    actual = torch.tensor(list((tmp_path / "output").read_bytes())).view(1, 2, 99, 37)
    expected = F.conv2d(x.permute(0, 3, 1, 2).double() - zero, weight.double(), padding=1) + 128
    assert (actual.permute(0, 3, 1, 2) - expected.clamp(0, 255)).abs().max() < 0.501
