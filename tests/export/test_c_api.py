"""The C API and the PX2's programs, as strict C++11 on the shim, under ASan and UBSan."""

import ctypes
import io
import os
import re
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
from support import runtime_cases, sanitized
from support.runtime_cases import FLOAT, LABELS, RIG

pytestmark = sanitized.needs_gcc
EXAMPLE = sanitized.ROOT / "examples" / "px2"


@pytest.fixture(scope="module")
def stitcher():
    return runtime_cases.stitcher()


@pytest.fixture
def frames():
    return runtime_cases.frames()


def test_the_example(stitcher, frames, tmp_path, request):
    build = runtime_cases.build(request, "sanitized")
    stitch_file, engine, weights = tmp_path / "m.stitch", tmp_path / "m.engine", torch.randn(5, 3)
    images = [tmp_path / f"{index}.ppm" for index in range(2)]
    for frame, image in zip(frames, images):
        Image.fromarray(frame.numpy()).save(image)

    def run(*given, program="segment", **environment):
        command = [build.program(program), stitch_file, engine, *given]
        return subprocess.run(command, env=os.environ | environment, capture_output=True)

    image = runtime_cases.stitched(stitcher, frames)[0]
    expected = stitcher.mask(torch.tensor(LABELS)[torch.tensordot(weights, image, 1).argmax(0)])
    assert set(expected.unique().tolist()) >= {0, 1, 255}
    for margin in (0, 9):
        write_stitch_file(stitcher, LABELS, stitch_file, margin=margin)
        size = 19, 70 + 2 * margin
        runtime_cases.write_engine(engine, (FLOAT, 5, *size), (FLOAT, 3, *size), weights=weights)
        result = run(*images)
        assert result.returncode == 0, result.stderr
        assert np.array_equal(Image.open(io.BytesIO(result.stdout)), expected)

    # The manual's own saved frame. More frames make no more allocations.
    (saved := tmp_path / "m.pnm").write_bytes(
        b"".join([*map(Path.read_bytes, images), result.stdout])
    )
    allocations = set()
    for count in "14":
        result = run(saved, "--frames", count, program="pano_bench", ASAN_OPTIONS="atexit=1")
        assert result.stdout.startswith(b"Labels: 100.000%")
        allocations.add(re.search(rb"malloced .* by (\d+) calls", result.stderr)[1])
    assert len(allocations) == 1

    assert b"needs 2 frames, got 1" in run(images[0]).stderr
    assert b"frame 0: it is 90x150, but was exported as 32x48" in run(*images[::-1]).stderr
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


def test_each_pixel_format_and_the_margins(stitcher, frames, tmp_path, request):
    api = ctypes.CDLL(runtime_cases.build(request, "shim").library)
    write_stitch_file(stitcher, LABELS, tmp_path / "m.stitch", margin=9)
    pipeline = ctypes.c_void_p()
    assert api.pano_open(bytes(tmp_path / "m.stitch"), 0, ctypes.byref(pipeline)) == 0
    expected = torch.nn.functional.pad(
        runtime_cases.stitched(stitcher, frames), (9, 9, 0, 0), "circular"
    )
    for format, order in enumerate(([0, 1, 2], [2, 1, 0], [0, 1, 2, 0], [2, 1, 0, 0])):
        rows = [each[..., order].repeat(1, 2, 1) for each in frames]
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


def test_the_headers_are_c():
    header = SOURCES / "runtime" / "pano_runtime.h"  # It includes the C API's.
    command = ["gcc", "-std=c89", "-pedantic-errors", "-fsyntax-only", f"-I{SOURCES}", header]
    assert subprocess.run(command).returncode == 0


@pytest.mark.release
def test_nvcc_builds_for_the_board(tmp_path):
    if not (nvcc := os.environ.get("PANO_TEST_NVCC_12")):
        pytest.skip("set PANO_TEST_NVCC_12 to an nvcc 12")
    options = f"NVCC={nvcc} -Xptxas=-v -Werror=all-warnings", f"CSRC={SOURCES}", "TENSORRT="
    command = ["make", "-f", EXAMPLE / "Makefile", *options, "all", "libpano.a"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    spills = re.findall(r"properties for \w+4enet\w+\n.* (\d+) bytes spill stores", result.stderr)
    assert max(map(int, spills)) <= 128
    for program in ("segment", "pano_bench"):
        assert b"usage" in subprocess.run(tmp_path / program, capture_output=True).stderr
    assert " T pano_stitch" in subprocess.check_output(["nm", tmp_path / "libpano.a"], text=True)


DEVICE_CODE = {
    "cuda/resample": ["stitch_kernel<unsigned char, float, 6>"],
    "cuda/upsample": ["upsample_argmax_kernel<float>", "resized_sum_kernel<float>"],
    "cuda/deform_layer": ["dpe_kernel<float, 2, 8>", "dmlp_kernel<Float16>"],
    "cuda/deform_conv": ["deform_conv_kernel<QuadSamples, kWideColumns>"],
    "cuda/attention": ["attention_kernel"],
    "cuda/feed_forward": ["feed_forward_kernel<kWideColumns>"],
    "cuda/layer_norm": ["layer_norm_kernel"],
    "runtime/frames": ["stitch_nv12_kernel<6>", "to_rgb_kernel<true>"],
    "runtime/engine": ["engine_labels_kernel<true>"],
    "runtime/enet/kernels": [
        "stem_kernel<PooledProjection<1> >",
        "bottleneck_kernel<Convolution<8, 2>, Projection<8, 2> >",
        "bottleneck_kernel<TransposedConvolution<4, 4>, Projection<0, 4> >",
        "convolution_kernel<Convolution<8, 2> >",
        "classifier_kernel<2>",
    ],
}


@pytest.mark.release
@pytest.mark.parametrize(("header", "kernels"), DEVICE_CODE.items(), ids=DEVICE_CODE)
def test_nvrtc_9_compiles_the_device_code(header, kernels, run_python):
    if not (toolkit := os.environ.get("PANO_TEST_CUDA_9")):
        pytest.skip("set PANO_TEST_CUDA_9 to the folder of CUDA 9.2")
    source = f"""#include "{header}.cuh"
        namespace pano {{ namespace runtime {{ namespace enet {{}} }} }}
        using namespace pano; using namespace cuda; using namespace runtime; using namespace enet;
    """
    code = f"""
        from ctypes import *
        nvrtc, program, size = CDLL("libnvrtc.so.9.2"), c_void_p(), c_size_t()
        source = {source.encode()}
        assert not nvrtc.nvrtcCreateProgram(byref(program), source, b"board.cu", 0, None, None)
        for kernel in {kernels}:
            assert not nvrtc.nvrtcAddNameExpression(program, kernel.encode())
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
