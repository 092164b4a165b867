"""The C API and its example, as strict C++11 on the shim, under AddressSanitizer and UBSan."""

import ctypes
import io
import os
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from build_native import SOURCES
from pano_kernels.export import write_stitch_file
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from support import sanitized

pytestmark = sanitized.needs_gcc
EXAMPLE = sanitized.ROOT / "examples" / "px2"
RIG = Rig(
    Camera.from_fov(width, height, 110, yaw_deg=yaw, name=str(yaw))
    for width, height, yaw in ((48, 32, 0), (75, 45, 150))
)
SCALING = {"mean": (0.5, 0.4, 0.6), "std": (0.2, 0.3, 0.1)}
LABELS = [0, 1, 255, 2, 3]


def compile_on_shim(target, *more):
    kernels = [SOURCES / each for each in ("c_api/pano.cu", "cuda/resample.cu", "cuda/upsample.cu")]
    flags = ["-std=c++11", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-fno-strict-aliasing"]
    headers = [f"-I{SOURCES}", f"-I{sanitized.SHIM}", "-include", "cuda_runtime.h"]
    sources = ["-x", "c++", *kernels, sanitized.SHIM / "fibers.cpp"]
    subprocess.run(["g++", *flags, *headers, *sources, *more, "-o", target], check=True)
    return target


@pytest.fixture(scope="module")
def stitcher():
    return Stitcher(RIG, Cylinder(70, 19), **SCALING)


@pytest.fixture
def frames():
    torch.manual_seed(0)
    return [torch.randint(256, (1, 3, *each.size_hw), dtype=torch.uint8) for each in RIG.cameras]


def test_the_example(stitcher, frames, tmp_path):
    program = compile_on_shim(tmp_path / "segment", EXAMPLE / "segment.cpp", *sanitized.FLAGS)
    stitch_file, engine, weights = tmp_path / "m.stitch", tmp_path / "m.engine", torch.randn(5, 3)
    images = [tmp_path / f"{index}.ppm" for index in range(2)]
    for frame, image in zip(frames, images):
        Image.fromarray(frame[0].permute(1, 2, 0).numpy()).save(image)

    def run(*given):
        return subprocess.run([program, stitch_file, engine, *given], capture_output=True)

    outputs = torch.einsum("kc,chw->khw", weights, stitcher([x / 255 for x in frames])[0]).argmax(0)
    expected = stitcher.mask(torch.tensor(LABELS)[outputs])
    assert set(expected.unique().tolist()) >= {0, 1, 255}
    for margin in (0, 9):
        write_stitch_file(stitcher, LABELS, stitch_file, margin=margin)
        engine.write_bytes(struct.pack("3i", 5, 19, 70 + 2 * margin) + weights.numpy().tobytes())
        result = run(*images)
        assert result.returncode == 0, result.stderr
        assert np.array_equal(Image.open(io.BytesIO(result.stdout)), expected)

    assert b"needs 2 frames, got 1" in run(images[0]).stderr
    assert b"frame 0: it is 45x75, but was exported as 32x48" in run(*images[::-1]).stderr
    intact = stitch_file.read_bytes()
    first_start = 8 + 4 * (9 + 4 + 6)
    stray = intact[: first_start + 4] + b"\xff\xff\xff\x7f" + intact[first_start + 8 : -4]
    for content, message in {
        b"": b"not a .stitch file",
        intact[:-9]: b"wrong length",
        intact[:8] + b"\2" + intact[9:]: b"format version 2",
        intact[:12] + b"\x7f" + intact[13:]: b"header is damaged",
        intact[:-5] + b"\7" + intact[-4:]: b"is damaged",
        stray + struct.pack("I", zlib.crc32(stray)): b"points outside",
    }.items():
        stitch_file.write_bytes(content)
        result = run(*images)
        assert (result.returncode, result.stdout) == (1, b"")
        assert message in result.stderr


class Frame(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_void_p),
        ("height", ctypes.c_int),
        ("width", ctypes.c_int),
        ("row_bytes", ctypes.c_size_t),
        ("format", ctypes.c_int),
    )


def test_each_pixel_format_and_the_margins(stitcher, frames, tmp_path):
    api = ctypes.CDLL(compile_on_shim(tmp_path / "libpano.so", "-shared", "-fPIC"))
    write_stitch_file(stitcher, LABELS, tmp_path / "m.stitch", margin=9)
    pipeline = ctypes.c_void_p()
    assert api.pano_open(bytes(tmp_path / "m.stitch"), 0, ctypes.byref(pipeline)) == 0
    expected = torch.nn.functional.pad(
        stitcher([x / 255 for x in frames]), (9, 9, 0, 0), "circular"
    )
    for format, order in enumerate(([0, 1, 2], [2, 1, 0], [0, 1, 2, 0], [2, 1, 0, 0])):
        rows = [each[0, order].permute(1, 2, 0).repeat(1, 2, 1) for each in frames]
        described = (Frame * 2)(
            *(
                Frame(each.data_ptr(), *camera.size_hw, each.stride(0), format)
                for each, camera in zip(rows, RIG.cameras)
            )
        )
        actual = torch.empty(expected.shape)
        assert (
            api.pano_stitch(pipeline, described, 2, ctypes.c_void_p(actual.data_ptr()), None) == 0
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    api.pano_close(pipeline)


def test_the_header_is_c():
    command = ["gcc", "-std=c89", "-pedantic-errors", "-fsyntax-only", SOURCES / "c_api" / "pano.h"]
    assert subprocess.run(command).returncode == 0


def test_nvcc_builds_the_library_for_the_board(tmp_path):
    if not (nvcc := os.environ.get("PANO_TEST_NVCC_12")):
        pytest.skip("set PANO_TEST_NVCC_12 to an nvcc 12")
    command = ["make", "-f", EXAMPLE / "Makefile", f"NVCC={nvcc}", f"CSRC={SOURCES}", "libpano.a"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert " T pano_stitch" in subprocess.check_output(["nm", tmp_path / "libpano.a"], text=True)


@pytest.mark.release
def test_nvrtc_9_compiles_the_device_code(run_python):
    if not (toolkit := os.environ.get("PANO_TEST_CUDA_9")):
        pytest.skip("set PANO_TEST_CUDA_9 to the folder of CUDA 9.2")
    kernels = (
        "stitch_kernel<unsigned char, float, 6>", "upsample_argmax_kernel<float>",
        "resized_sum_kernel<float>", "dpe_kernel<float, 2, 8>", "dmlp_kernel<pano::Float16>",
    )  # fmt: skip
    code = f"""
        from ctypes import *
        nvrtc, program, size = CDLL("libnvrtc.so.9.2"), c_void_p(), c_size_t()
        headers = b"resample", b"upsample", b"deform_layer"
        source = b"".join(b'#include "cuda/%s.cuh"\\n' % each for each in headers)
        assert not nvrtc.nvrtcCreateProgram(byref(program), source, b"board.cu", 0, None, None)
        for kernel in {kernels}:
            assert not nvrtc.nvrtcAddNameExpression(program, b"pano::cuda::" + kernel.encode())
        options = b"-arch=compute_61", b"-std=c++11", b"-default-device", {b"-I" + bytes(SOURCES)}
        failed = nvrtc.nvrtcCompileProgram(program, 4, (c_char_p * 4)(*options))
        kind = "ProgramLog" if failed else "PTX"
        getattr(nvrtc, f"nvrtcGet{{kind}}Size")(program, byref(size))
        getattr(nvrtc, f"nvrtcGet{{kind}}")(program, text := create_string_buffer(size.value))
        print(text.value.decode())
    """
    result = run_python(code, LD_LIBRARY_PATH=str(Path(toolkit, "lib")))
    entries = [line for line in result.stdout.splitlines() if ".entry" in line]
    assert "release 9.2" in result.stdout, result.stdout[-3000:] + result.stderr
    for kernel in kernels:
        assert any(kernel.partition("<")[0] in line for line in entries)
