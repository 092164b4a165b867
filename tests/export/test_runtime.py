"""The runtime around stand-in engines, through its Python class: on the shim, and on a GPU."""

import itertools
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pano_kernels.export import write_stitch_file
from pano_kernels.export.runtime import Runtime
from support import runtime_cases as cases
from support import sanitized
from support.runtime_cases import FLOAT, HALF, INT32, LABELS, UINT8

pytestmark = sanitized.needs_gcc
WEIGHTS = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
IMAGE, LOGITS = (FLOAT, 3, 19, 88), (FLOAT, 5, 19, 88)  # with margins of 9
CAMERAS = [(UINT8, *each.size_hw, 3) for each in cases.RIG.cameras]
# The published coefficients: of Y, and of Cr in R, Cb and Cr in G, and Cb in B.
NV12 = {
    "nv12_bt601": (1.164383, 1.596027, -0.391762, -0.812968, 2.017232),
    "nv12_bt709": (1.164383, 1.792741, -0.213249, -0.532909, 2.112402),
    "nv12_bt601_full": (1, 1.402, -0.344136, -0.714136, 1.772),
    "nv12_bt709_full": (1, 1.5748, -0.187324, -0.468124, 1.8556),
}
ORDERS = {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 0], "bgra": [2, 1, 0, 0]}


@pytest.fixture(scope="module")
def stitcher():
    return cases.stitcher()


@pytest.fixture
def open_runtime(runtime_build, stitcher, tmp_path):
    def opened(output=LOGITS, inputs=(IMAGE,), kind="plain", stitcher=stitcher, **options):
        write_stitch_file(stitcher, LABELS, tmp_path / "m.stitch", margin=9)
        cases.write_engine(tmp_path / "m.engine", output, *inputs, weights=WEIGHTS, kind=kind)
        paths = tmp_path / "m.stitch", tmp_path / "m.engine"
        return Runtime(*paths, library=runtime_build.library, **options)

    return opened


def encoded(format, low=0, high=256):
    """Frames in that format, with spare bytes after each row; and the RGB that they stand for."""
    if format in ORDERS:
        rgb = cases.frames()
        return [F.pad(x[..., ORDERS[format]], (0, 0, 0, 5))[:, :-5] for x in rgb], rgb
    torch.manual_seed(0)
    frames, rgb, (scale, red_cr, green_cb, green_cr, blue_cb) = [], [], NV12[format]
    for height, width in (each.size_hw for each in cases.RIG.cameras):
        frames.append(x := torch.randint(low, high, (height * 3 // 2, width + 6)).byte()[:, :width])
        y = scale * (x[:height] - (0.0 if "full" in format else 16.0))
        pairs = x[height:].unflatten(1, (-1, 2)) - 128.0
        cb, cr = pairs.repeat_interleave(2, 0).repeat_interleave(2, 1).unbind(2)
        planes = y + red_cr * cr, y + green_cb * cb + green_cr * cr, y + blue_cb * cb
        rgb.append(torch.stack(planes, 2).clamp(0, 255))
    return frames, rgb


def logits_of(stitcher, rgb):
    return torch.einsum("kc,chw->khw", WEIGHTS, cases.stitched(stitcher, rgb)[0])


def assert_result(result, stitcher, rgb):
    confidence, outputs = logits_of(stitcher, rgb).softmax(0).max(0)
    assert np.array_equal(result[0], stitcher.mask(torch.tensor(LABELS)[outputs]))
    np.testing.assert_allclose(result[1], confidence * stitcher.valid, atol=1e-4)


@pytest.mark.parametrize("format", [*ORDERS, *NV12])
def test_each_format_is_stitched(format, open_runtime, stitcher):
    frames, rgb = encoded(format, 90, 166)  # No colour is clamped, which follows the filter.
    assert_result(open_runtime(confidence=True)(frames, format), stitcher, rgb)


def test_nv12_with_bilinear_samples(open_runtime):
    stitcher, (frames, rgb) = cases.stitcher(antialias=False), encoded("nv12_bt709", 90, 166)
    runtime = open_runtime(stitcher=stitcher, confidence=True)
    assert_result(runtime([each.numpy() for each in frames], "nv12_bt709"), stitcher, rgb)


@pytest.mark.parametrize("format", [*ORDERS, "nv12_bt601"])
def test_an_engine_that_stitches_gets_each_frame_as_rgb(format, open_runtime, stitcher):
    frames, rgb = encoded(format)
    labels, confidence = open_runtime((INT32, 19, 70), CAMERAS)(frames, format)
    expected = torch.cat([each.flatten() for each in rgb])[::11][: 19 * 70].view(19, 70)
    np.testing.assert_allclose(labels, stitcher.mask(expected.float()), atol=0.501)
    assert confidence is None


@pytest.mark.parametrize("format", ["rgb", "bgra"])
def test_the_stitch_plugin_gets_rows_of_whole_words(format, open_runtime, stitcher):
    frames, rgb = encoded(format)
    inputs = (INT32, 32, 36), (INT32, 90, 113)  # The second has two spare bytes a row.
    labels, _ = open_runtime((INT32, 19, 70), inputs)(frames, format)
    rows = [F.pad(x.flatten(1).float(), (0, spare), value=-1) for x, spare in zip(rgb, (0, 2))]
    expected = torch.cat([each.flatten() for each in rows])[::11][: 19 * 70].view(19, 70)
    is_pixel = (expected >= 0).numpy()
    assert np.array_equal(labels[is_pixel], stitcher.mask(expected).numpy()[is_pixel])


def test_an_engine_that_gives_labels(open_runtime, stitcher):
    labels, _ = open_runtime((INT32, 19, 88))(rgb := cases.frames())
    assert np.array_equal(labels, stitcher.mask(logits_of(stitcher, rgb).argmax(0)))


def test_two_instants_are_in_flight(open_runtime, stitcher):
    instants = [cases.frames(seed) for seed in range(4)]
    with open_runtime(confidence=True) as runtime:
        runtime.submit(instants[0])
        for last, frames in itertools.pairwise(instants):
            runtime.submit(frames)
            with pytest.raises(ValueError, match="two instants are in flight"):
                runtime.submit(frames)
            assert_result(runtime.wait(), stitcher, last)
        with pytest.raises(ValueError, match="wait for them first"):
            runtime(instants[0])
        assert_result(runtime.wait(), stitcher, instants[-1])
        with pytest.raises(ValueError, match="no instant is in flight"):
            runtime.wait()
    with pytest.raises(ValueError, match="is closed"):
        runtime(instants[0])


def test_bad_frames_are_named_and_leave_it_working(open_runtime, stitcher):
    runtime, rgb, (nv12, _) = open_runtime(confidence=True), cases.frames(), encoded("nv12_bt601")
    for frames, format, message in (
        (rgb[:1], "rgb", "needs 2 frames, got 1"),
        (rgb[::-1], "rgb", "frame 0: it is 90x150, but was exported as 32x48"),
        (nv12[:1] * 2, "nv12_bt601", "frame 1: it is 32x48, but was exported as 90x150"),
        ([F.pad(x, (0, 1))[:, :-1] for x in nv12], "nv12_bt601", "frame 0: NV12's .* must be even"),
        (rgb, "nv12_bt601", r"frame 0 must be uint8 \[H·3/2, W\]"),
        ([rgb[0], rgb[1].float()], "rgb", "frame 1 must be uint8"),
        (rgb, "yuyv", "format must be one of"),
    ):
        with pytest.raises(ValueError, match=message):
            runtime(frames, format)
    assert_result(runtime(rgb), stitcher, rgb)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [(FLOAT, 3, 19, 70)]}, r"input1 is float32 \[1, 3, 19, 70\], but .* 19, 88\]"),
        ({"inputs": CAMERAS[::-1]}, r"input1 is uint8 \[1, 90, 150, 3\], but"),
        ({"inputs": CAMERAS[:1]}, "takes 1 frames, but the .stitch file has 2 cameras"),
        ({"output": (FLOAT, 4, 19, 88)}, r"output is float32 \[1, 4, 19, 88\], but"),
        ({"output": (HALF, 5, 19, 88)}, "output is another type"),
        ({"output": (INT32, 19, 70), "confidence": True}, "labels, which have no confidence"),
        ({"kind": "other"}, "the TensorRT release .* TensorRT says: bad magic tag"),
    ],
)
def test_a_wrong_engine_is_named(options, message, open_runtime):
    with pytest.raises(ValueError, match=rf"m\.engine: .*{message}"):
        open_runtime(**options)


def test_plugins_load_before_the_engine(open_runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_PLUGINS", "")  # So that it is removed afterwards.
    monkeypatch.delenv("STAND_IN_PLUGINS")
    plugins = tmp_path / "libplugins.so"
    with pytest.raises(ValueError, match=r"any plugins in it\. TensorRT says: no such plugin"):
        open_runtime(kind="plugins")
    with pytest.raises(ValueError, match=r"libplugins\.so: the plugin library does not load"):
        open_runtime(kind="plugins", plugins=plugins)
    source = b'#include <stdlib.h>\nint registered = setenv("STAND_IN_PLUGINS", "1", 1);'
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", plugins], input=source, check=True
    )
    assert open_runtime(kind="plugins", plugins=plugins).size_hw == (19, 70)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PANO_RUNTIME_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(ValueError, match=r"absent\.so does not load as the runtime's library"):
        Runtime("m.stitch", "m.engine")
