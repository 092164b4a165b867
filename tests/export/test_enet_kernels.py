"""The runtime's fused ENet against PyTorch: on the shim, and on a GPU."""

import re
import struct
import subprocess
import zlib

import numpy as np
import pytest
import torch
from torch import nn

from pano_kernels.export import write_stitch_file
from pano_kernels.export.runtime import Runtime
from pano_kernels.geometry import Camera, Stitcher
from pano_models import save_model
from pano_models.pipeline.export import enet_file
from support import lively, runtime_cases, sanitized

pytestmark = sanitized.needs_gcc
CLASSES = 23  # more than the classifier stages at once


@pytest.fixture(scope="module")
def model():
    model = lively.network("enet", CLASSES)
    for each in model.modules():
        if isinstance(each, nn.PReLU):  # Equal slopes would hide a mix-up.
            nn.init.uniform_(each.weight, 0.1, 0.5)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def network(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("enet") / "m.enet"
    enet_file.write(model, path)
    return path


@pytest.fixture
def open_runtime(runtime_build, network, tmp_path):
    def opened(size, margin=0, network=network, classes=CLASSES, **options):
        camera = Camera.from_fov(*size[::-1], 60)
        stitcher = Stitcher(camera, camera, antialias=False, mean=[0.5] * 3, std=[0.3] * 3)
        write_stitch_file(stitcher, range(classes), tmp_path / "m.stitch", margin=margin)
        return Runtime(tmp_path / "m.stitch", network, library=runtime_build.library, **options)

    return opened


def assert_matches(result, model, image, margin):
    """A near tie in max pooling may go either way, and change a few pixels."""
    x = (image.permute(2, 0, 1)[None] / 255 - 0.5) / 0.3
    width = x.shape[-1]
    logits = model(x[..., torch.arange(-margin, width + margin) % width])[0]
    confidence, labels = logits[..., margin : margin + width].softmax(0).max(0)
    assert len(labels.unique()) > 3
    agrees = (result[0] == labels.numpy()) & (abs(result[1] - confidence.numpy()) < 1e-3)
    assert min(agrees.mean(), agrees[:, :2].mean() + 0.05, agrees[:, -2:].mean() + 0.05) > 0.995


@pytest.mark.parametrize(
    ("size", "margin"),
    [
        ((8, 8), 0),
        ((152, 40), 0),  # Rows 16 apart, in several tiles, with remainders of unequal lengths.
        ((8, 280), 0),  # Columns 16 apart, across tiles.
        ((16, 72), 64),
        ((8, 400), 400),  # The margins are trimmed far into the encoder.
        pytest.param((400, 2048), 256, marks=pytest.mark.release),
    ],
    ids=str,
)
def test_the_whole_network(size, margin, model, open_runtime):
    torch.manual_seed(0)
    image = torch.randint(256, (*size, 3), dtype=torch.uint8)
    assert_matches(open_runtime(size, margin, confidence=True)([image]), model, image, margin)


def test_ties_in_max_pooling_break_as_in_torch(model, open_runtime):
    image = torch.full((64, 64, 3), 40, dtype=torch.uint8)
    assert_matches(open_runtime((64, 64), confidence=True)([image]), model, image, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("runtime_build", ["gpu"], indirect=True)
def test_frames_on_a_gpu_may_be_overwritten_on_their_stream(model, open_runtime):
    images = torch.randint(256, (3, 400, 2048, 3), dtype=torch.uint8)
    runtime = open_runtime((400, 2048), 256, confidence=True, host_frames=False)
    on_gpu = images.cuda()
    alone = [runtime([each]) for each in on_gpu]
    assert_matches(alone[0], model, images[0], 256)
    with torch.cuda.stream(torch.cuda.Stream()):
        runtime.submit([frame := on_gpu[0].clone()])
        for index in range(1, 60):
            runtime.submit([frame.copy_(on_gpu[index % 3])])
            assert all(map(np.array_equal, runtime.wait(), alone[(index - 1) % 3]))


def test_a_wrong_file_is_named(network, open_runtime, tmp_path):
    intact, path = network.read_bytes(), tmp_path / "bad.enet"

    def with_weights(change):
        (count,) = struct.unpack_from("<I", intact, 24)
        values = (intact[28:-4] + bytes(4))[: 4 * (count + change)]
        content = intact[:24] + struct.pack("<I", count + change) + values
        return content + struct.pack("<I", zlib.crc32(content))

    for content, message in (
        (b"", "it is empty"),
        (intact[:20], "wrong length"),
        (intact[:-9], "wrong length"),
        (intact[:16] + b"\2" + intact[17:], "format version 2, and this release reads 1"),
        (intact[:99] + bytes([intact[99] ^ 1]) + intact[100:], "is damaged"),
        (with_weights(1), "not ENet's"),
        (with_weights(-1), "not ENet's"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"bad\.enet: .*{message}"):
            open_runtime((8, 8), network=path)
    with pytest.raises(ValueError, match=r"absent\.enet: it cannot be opened"):
        open_runtime((8, 8), network=tmp_path / "absent.enet")
    with pytest.raises(ValueError, match=r"has 23 classes, and the \.stitch file 5"):
        open_runtime((8, 8), classes=5)
    with pytest.raises(ValueError, match=r"sides that 8 divides.* has 8x12"):
        open_runtime((8, 8), margin=2)


def test_a_changed_network_is_not_written(tmp_path):
    model = lively.network("enet")
    model.stage3[1].spatial[0].dilation = model.stage3[1].spatial[0].padding = (1, 1)
    with pytest.raises(ValueError, match=r"the \.enet file disagrees with PyTorch"):
        enet_file.write(model, tmp_path / "m.enet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "height", "width", "matched"),
    [
        ("sanitized", 8, 24, r"100\.000"),
        # Larger images have ties in their pooling.
        pytest.param("sanitized", 136, 280, r"(99|100)\.\d+", marks=pytest.mark.release),
        pytest.param("gpu", 400, 2048, r"(99|100)\.\d+", marks=pytest.mark.gpu),
    ],
)
def test_from_the_export_to_the_benchmark(
    kind, height, width, matched, model, pano, tmp_path, request
):
    program, size = runtime_cases.build(request, kind).program("pano_bench"), f"{height}x{width}"
    save_model(model, tmp_path / "m.safetensors")
    runtime_cases.RIG.save(tmp_path / "rig.json")
    options = "--weights", tmp_path / "m.safetensors", "--rig", tmp_path / "rig.json"
    status, text = pano(
        "export", *options, "--target", "drive-px2", "--size", size, "--out", tmp_path / "m"
    )
    assert status == 0, text
    (line,) = re.findall(r"pano_bench (.*)", text)

    def bench(*more):
        command = [program, *line.split(), *more]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    result = bench("--frames", "1", "--confidence")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(rf"Labels: {matched}% .*\n.* FPS .*\n.* p50 .* p99 .*\n", result.stdout)
    saved = (tmp_path / "m.pnm").read_bytes()
    for content, more, message in (
        (
            saved[: -height * width] + bytes(height * width),
            [],
            "too few labels match those of m.pnm",
        ),
        (saved[:-1], [], "m.pnm is not a complete"),
        (saved[: saved.rindex(b"P5\n#")], [], f"must hold 2 PPM images, and then {size} labels"),
        (saved, ["--frames", "0"], "--frames must be from 1"),
    ):
        (tmp_path / "m.pnm").write_bytes(content)
        result = bench(*more)
        assert (result.returncode, "FPS" in result.stdout) == (1, False)
        assert message in result.stderr
