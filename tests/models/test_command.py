"""The `pano` command, as users run it."""

import collections
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.ops._core import native
from pano_models import demo, load_model
from pano_models.io import images
from support import published

RGB = np.random.default_rng(0).integers(256, size=(37, 50, 3), dtype=np.uint8)


def put(path, pixels=RGB, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def results(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_labels_and_overlay(segment, weights, tmp_path):
    assert segment(put(tmp_path / "a.png"))[0] == 0
    model = load_model(weights)
    x = (torch.tensor(RGB) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    expected = model(x.permute(2, 0, 1)[None]).argmax(1)[0].numpy()
    labels = np.asarray(Image.open(tmp_path / "out/labels/a.png"))
    assert len(np.unique(expected)) > 1
    assert (labels == expected).mean() > 0.999
    overlay = np.asarray(Image.open(tmp_path / "out/overlays/a.png"))
    assert abs(overlay - (RGB + np.array(model.classes.palette)[labels]) / 2).max() <= 1


def test_a_folder_with_awkward_names_twice(segment, tmp_path):
    for name in ("a.png", "a.JPG", "sub/a.png", "straße [bold] 1.5.webp"):
        put(tmp_path / name)
    put(tmp_path / "dot.bmp", RGB[:1, :1])
    (tmp_path / "._a.png").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    for _ in range(2):
        assert segment(tmp_path)[0] == 0
        expected = ["a.JPG.png", "a.png.png", "dot.png", "straße [bold] 1.5.png", "sub/a.png"]
        assert results(tmp_path / "out/labels") == results(tmp_path / "out/overlays") == expected


def test_unreadable_images_are_named_and_the_rest_done(segment, tmp_path):
    whole = put(tmp_path / "good.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "[red]text.png").write_text("hello")
    names = "cut.jpg", "[red]text.png", "absent.png", "good.jpg"
    code, output = segment(*(tmp_path / name for name in names))
    assert code
    assert [name in output for name in names] == [True, True, True, False]
    assert "3 of 4 images failed" in output
    assert results(tmp_path / "out") == ["labels/good.png", "overlays/good.png"]


def test_true_labels_are_never_overwritten(segment, tmp_path):
    truth = put(tmp_path / "labels/a.png").read_bytes()
    code, output = segment(put(tmp_path / "images/a.png").parent, out=tmp_path)
    assert code
    assert "choose another --out" in output
    assert (tmp_path / "labels/a.png").read_bytes() == truth


def test_a_large_image_is_shrunk_for_the_network_only(segment, tmp_path):
    large = Image.fromarray(RGB).resize((200, 148))
    put(tmp_path / "in/large.png", np.asarray(large))
    put(tmp_path / "in/small.png", np.asarray(large.resize((50, 37), Image.Resampling.BICUBIC)))
    assert segment(tmp_path / "in", "--max-pixels", 37 * 50)[0] == 0
    full, small = (Image.open(tmp_path / f"out/labels/{name}.png") for name in ("large", "small"))
    assert full.size == (200, 148)
    assert (
        np.asarray(full.resize(small.size, Image.Resampling.NEAREST)) == np.asarray(small)
    ).mean() > 0.85


def test_refusals(pano, segment, tmp_path):
    (tmp_path / "empty").mkdir()
    image, out = put(tmp_path / "a.png"), tmp_path / "out"
    for (code, output), message in (
        (pano("segment", image, "--out", out), "weights"),
        (pano("segment", image, "--out", out, "--weights", image), "cannot load"),
        (segment(tmp_path / "empty"), "no images in"),
        (segment(image, "--device", "cuda:99"), "torch sees"),
    ):
        assert code
        assert message in output
    assert not out.exists()


def test_images_as_people_have_them(tmp_path):
    grey, exif = RGB[..., 0], Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise
    grey_rgb, palette = np.stack([grey] * 3, 2), Image.fromarray(RGB // 128 * 255).quantize()
    palette.save(tmp_path / "palette.png", transparency=bytes(range(8)))
    for path, expected in (
        (put(tmp_path / "grey.png", grey), grey_rgb),
        (put(tmp_path / "deep.png", grey.astype(np.uint16) * 257), grey_rgb),
        (put(tmp_path / "deep.pgm", grey.astype(np.uint16) * 257), grey_rgb),
        (put(tmp_path / "alpha.png", np.dstack([RGB, grey])), RGB),
        (put(tmp_path / "turned.png", np.rot90(RGB), exif=exif), RGB),
        (put(tmp_path / "misnamed.jpg", format="PNG"), RGB),
        (tmp_path / "palette.png", RGB // 128 * 255),
    ):
        assert np.array_equal(images.read_rgb(path), expected), path.name
    with pytest.raises(ValueError, match="no agreed white"):
        images.read_rgb(put(tmp_path / "float.tif", grey.astype(np.float32)))


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_oversized_images_are_refused_unread(side, tmp_path):
    (tmp_path / "huge.ppm").write_text(f"P6 {side} {side} 255\n")
    with pytest.raises(ValueError, match="limit"):
        images.read_rgb(tmp_path / "huge.ppm")


def test_real_panoramas_run_on_the_native_kernels(pano, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "run_on_cpu", kernels := mock.Mock(wraps=native.run_on_cpu))
    checkpoint = published.saved(published.state_dict(shared, "trans4pass_tiny"), tmp_path)
    sizes = {"annular_pass_a_2048x692": (2048, 692), "indoor_bedroom_1024x512": (1024, 512)}
    inputs = [shared / "data" / "panoramas" / f"{name}.jpg" for name in sizes]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert (
            pano("segment", *inputs, "--weights", checkpoint, "--out", tmp_path, "--device", "cpu")[
                0
            ]
            == 0
        )
    calls = collections.Counter(each.args[0] for each in kernels.call_args_list)
    assert calls["inverted_residual"] >= 2 * 6
    assert calls["deform_layer"] >= 2 * 13
    of_references = {"aten::gather", "aten::argmax"}
    assert not of_references & {each.key for each in profile.key_averages()}
    for name, size in sizes.items():
        labels = Image.open(tmp_path / "labels" / f"{name}.png")
        assert labels.size == size
        assert 1 < len(np.unique(labels)) <= 19


def test_info(pano, monkeypatch):
    code, output = pano("info")
    assert code == 0
    assert re.search(
        rf"torch {re.escape(torch.__version__)}.*instruction set \w+.*cpu: available", output, re.S
    )
    for name, result in (
        ("is_available", True),
        ("device_count", 1),
        ("get_device_capability", (6, 1)),
        ("get_device_name", "GTX 1080 Ti"),
        ("get_arch_list", ["sm_75"]),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    assert re.search(
        r"sm_61.*triton: unavailable.*cu126.*CUDA 12\.9.*TensorRT 8\.6\.1", pano("info")[1], re.S
    )


def test_demo(pano, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, said = pano("demo", "--device", "cpu")
    assert status == 0, said
    assert float(re.search(r"mIoU is ([\d.]+),", said)[1]) > 70
    assert len(re.findall(r"\d\.\dx", said)) == 2
    assert "fit for nothing else" in said
    shown = np.asarray(Image.open(Path(__file__).parents[2] / "docs" / "demo.png"))
    assert (np.asarray(Image.open("demo.png")) == shown).mean() > 0.9
    assert demo.WEIGHTS.stat().st_size < 2e6
    put(tmp_path / "mine.png")
    assert "no earlier result" in pano("demo", "--out", "mine.png")[1]


def test_bench_times_each_network_or_given_weights(pano, weights, tmp_path):
    path = tmp_path / "times.json"
    options = "--size", "32x64", "--seconds", 0, "--device", "cpu", "--json", path
    row = r"(?:\s+\d+\.\d ±\d+% \S){2}(?:\s+\d+\.\d \S){2}"
    assert len(re.findall(row, pano("bench", *options)[1])) == 6
    report = json.loads(path.read_text())
    assert report["settings"] == {"size": [32, 64], "precision": "float32"}
    assert [each["implementation"] for each in report["results"]] == 6 * ["eager", "optimized"]
    assert "32x64, float32" in pano("bench", weights, *options)[1]
    (result,) = json.loads(path.read_text())["results"]
    assert result["name"] == str(weights)
    assert result["fps"] == pytest.approx(1000 / result["latency_ms"]["mean"])


def test_the_command_starts_without_torch():
    code = "import sys, pano_models.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
