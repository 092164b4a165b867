"""`pano export`, and the commands that take what it writes."""

import json
import re
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from pano_kernels import export
from pano_kernels.export.tensorrt import installation
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models import Classes, demo, load_model, save_model
from pano_models.deployment import Exported
from pano_models.io import images
from pano_models.networks.segmenter import IMAGENET
from pano_models.street import write
from pano_models.street.scene import CLASSES
from support import lively

SIZE = "--size", "32x160"


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("export") / "street", 8, 32, 0)
    model = lively.network("erfnet", len(CLASSES) + 1)
    model.classes, model.preprocessing = Classes.named(CLASSES, void_output=2), IMAGENET
    save_model(model, folder / "model.safetensors")
    return folder


@pytest.fixture
def export_to(pano, street):
    weights = street / "model.safetensors"
    return lambda out, *more: pano("export", "--weights", weights, "--out", out, *more)


@pytest.fixture
def labels(pano, tmp_path):
    def segment(weights, *more):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        status, text = pano("segment", "--weights", weights, "--out", out, "--device", "cpu", *more)
        assert status == 0, text
        return np.stack([Image.open(each) for each in sorted(out.glob("labels/*.png"))])

    return segment


@pytest.mark.parametrize("options", [["--wrap"], ["--pipeline"]], ids=" ".join)
def test_a_file_serves_as_weights(options, pano, street, export_to, labels, path):
    status, text = export_to(path, *SIZE, *options)
    assert status == 0, text
    assert "trtexec --onnx=model.onnx --saveEngine=model.engine" in text
    description = json.loads(
        {p.key: p.value for p in onnx.load(path).metadata_props}["pano_kernels"]
    )
    assert description["classes"]["names"] == list(CLASSES)
    assert description["preprocessing"]["std"] == [0.229, 0.224, 0.225]

    weights, data = street / "model.safetensors", street / "panorama"
    wrap = [each for each in options if each == "--wrap"]
    expected = labels(weights, data / "val" / "images", *wrap)
    assert 255 in expected
    assert (labels(path, data / "val" / "images") == expected).mean() > 0.999
    assert labels(path, street / "pinhole" / "val" / "images").shape[1:] == (32, 48)
    ours, theirs = (
        json.loads(pano("evaluate", "--weights", each, "--data", data, "--json", *wrap)[1])["miou"]
        for each in (path, weights)
    )
    assert ours == pytest.approx(theirs, abs=0.05)
    assert "one size" in pano("evaluate", "--weights", path, "--data", data, "--scales", "1,2")[1]
    if not wrap:
        assert (
            "export it with --wrap"
            in pano("evaluate", "--weights", path, "--data", data, "--wrap")[1]
        )
        assert "only labels" in pano("evaluate", "--weights", path, "--data", data, "--flip")[1]
    assert re.search(r"\d FPS; latency in ms: p50 .* p99 ", pano("bench", path, "--seconds", 0)[1])


def test_a_rig_travels_in_the_file(pano, street, export_to, labels, path, trt):
    rig, options = street / "rig" / "images", (*SIZE, "--rig", street / "rig" / "rig.json")
    status, text = export_to(path, *options, "--target", "modern")
    assert status == 0, text
    assert path.with_suffix(".engine").exists()
    assert [(each.name, each.dtype) for each in export.Session(path).inputs] == [
        (name, torch.uint8) for name in ("front", "left", "right")
    ]
    actual = labels(path, rig)
    assert np.array_equal(actual, labels(path, rig, *options))
    model, stitcher = (
        load_model(street / "model.safetensors"),
        Stitcher(Rig.load(options[3]), Cylinder(160, 32)),
    )
    frames = [
        images.as_batch(Image.open(rig / name / "00000.png")) for name in ("front", "left", "right")
    ]
    x = model.preprocessing.normalise(stitcher([each.float() for each in frames]))
    assert (actual[0] == stitcher.mask(model.predict(x, wrap=True))[0].numpy()).mean() > 0.999
    Rig([Camera.from_fov(8, 8, 90)]).save(other := path.with_name("other.json"))
    for more, message in (
        (["--fov", 180], "exported with --fov 360"),
        (["--rig", other], "another rig"),
        (["--no-wrap"], "exported with --wrap"),
        (["--per-camera"], "holds a rig"),
    ):
        assert message in pano("segment", rig, "--weights", path, "--out", path.parent, *more)[1]
    assert "rig's frames" in pano("evaluate", "--weights", path, "--data", street / "panorama")[1]


def test_plugins_and_the_runtimes_files(pano, street, labels, path):
    frames, rig = street / "rig" / "images", (*SIZE, "--rig", street / "rig" / "rig.json")
    expected = labels(demo.WEIGHTS, frames, *rig)
    for options, given, inputs in (([], [], 3), (["--no-pipeline"], rig, 1)):
        status, text = pano(
            "export", "--weights", demo.WEIGHTS, "--out", path, "--plugins", *rig, *options
        )
        assert status == 0, text
        assert ("1 PanoStitch" in text) == ("1 PanoLabels" in text) == (inputs == 3)
        assert re.search("trtexec .* --staticPlugins=.*libpano_plugins.so", text)
        assert len(export.Session(path).inputs) == inputs
        # `pano segment` rounds its own panorama to bytes.
        assert (labels(path, frames, *given) == expected).mean() > 0.99
        # The version, the cameras, the size, and no margin, since the graph has its own.
        header = np.fromfile(path.with_suffix(".stitch"), "<i4", 5, offset=8).tolist()
        assert header == [1, 3, 32, 160, 0]


def test_a_px2_export_keeps_its_stitch_file(pano, path):
    theirs = [path.with_suffix(each) for each in (".prototxt", ".stitch")]
    for each in theirs:
        each.write_bytes(b"PANOSTCH")
    options = "--size", "16x16", "--plugins"
    assert (
        "model.onnx.stitch" in pano("export", "--weights", demo.WEIGHTS, "--out", path, *options)[1]
    )
    assert {each.read_bytes() for each in theirs} == {b"PANOSTCH"}


def test_int8_reports_agreement_and_an_engine_finds_its_classes(
    street, export_to, path, monkeypatch
):
    monkeypatch.setattr(installation, "library", mock.Mock(side_effect=ImportError))
    folder = street / "panorama" / "train" / "images"
    status, text = export_to(path, *SIZE, "--precision", "int8", "--calibration", folder)
    assert status == 0, text
    assert 50 < float(re.search(r"on ([\d.]+)% of the pixels of 1 held-out", text)[1]) < 100
    assert re.search("TensorRT is not installed.*\n  trtexec .* --int8", text)

    class Engine(export.Session):
        name = "built by trtexec"

        def __init__(self, *_):
            super().__init__(path)

    monkeypatch.setattr(export, "Engine", Engine)
    assert Exported(path.with_suffix(".engine")).classes.names == tuple(CLASSES)
    with pytest.raises(ValueError, match=r"needs other.onnx beside it"):
        Exported(path.with_name("other.engine"))
    Engine.name = "pano-kernels 0123"
    with pytest.raises(ValueError, match=r"built from another model.onnx"):
        Exported(path.with_suffix(".engine"))


@pytest.mark.parametrize("with_rig", [False, True])
def test_drive_px2(with_rig, street, export_to, tmp_path):
    options = ("--rig", street / "rig" / "rig.json") if with_rig else ()
    for _ in range(2):  # It replaces its own files.
        status, text = export_to(tmp_path / "v1.2", "--target", "drive-px2", *SIZE, *options)
        assert status == 0, text
    assert "trtexec --deploy=v1.2.prototxt --model=v1.2.caffemodel" in text
    assert {each.name for each in tmp_path.iterdir()} == {
        f"v1.2.{each}" for each in ("prototxt", "caffemodel", "stitch", "json", "pnm")
    }
    header = np.fromfile(tmp_path / "v1.2.stitch", "<i4", 6, offset=8).tolist()
    assert header == [1, 3 if with_rig else 1, 32, 160, 64 * with_rig, len(CLASSES) + 1]
    assert f"dim: {160 + 128 * with_rig}" in (tmp_path / "v1.2.prototxt").read_text()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", ["--precision", "float16"], "1/64"),
        ("m.onnx", ["--precision", "int8"], "needs --calibration"),
        ("m.onnx", ["--fov", "90"], "need --rig"),
        ("m.onnx", ["--size", "99999x99999"], "the limit is"),
        ("m.onnx", ["--plugin-library", "x.so"], "needs --plugins"),
        ("m.onnx", ["--plugins", "--plugin-library", "x.so"], "no file x.so"),
        ("m.pth", [], "must end in .onnx"),
        ("mine.onnx", [], "no earlier export"),
        ("mine", ["--target", "drive-px2"], "no earlier export"),
        ("m", ["--target", "drive-px2", "--precision", "int8"], "has no int8"),
    ],
)
def test_refusals(name, options, message, export_to, tmp_path):
    for suffix in ("onnx", "json"):
        (tmp_path / f"mine.{suffix}").write_text("mine")
    assert message in export_to(tmp_path / name, *options)[1]
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"] * 2


def test_int8s_agreement_counts_only_what_a_camera_saw(street, export_to, path):
    rig, model = Rig.load(street / "rig/rig.json"), load_model(street / "model.safetensors")
    calibration = "--precision", "int8", "--calibration", street / "rig/images"
    status, text = export_to(path, *SIZE, "--rig", street / "rig/rig.json", *calibration)
    assert status == 0, text
    stitcher, pairs = Stitcher(rig, Cylinder(160, 32)), []
    for index in range(4):
        paths = (street / "rig/images" / name / f"{index:05}.png" for name in rig.names)
        frames = [torch.tensor(np.array(Image.open(each)))[None] for each in paths]
        x = model.preprocessing.normalise(stitcher([f.permute(0, 3, 1, 2).float() for f in frames]))
        pairs.append(torch.cat([model.predict(x, wrap=True), export.Session(path)(*frames)]))
    expected, actual = torch.stack(pairs, 1)[..., stitcher.valid]
    same, commonest = (expected == actual).float(), expected[expected != 255].mode().values
    assert same.mean() < 0.98
    for pattern, share in (
        (r"on ([\d.]+)% of the pixels", same.mean()),
        (rf"  {CLASSES[commonest]}: ([\d.]+)%", same[expected == commonest].mean()),
    ):
        assert float(re.search(pattern, text)[1]) == pytest.approx(100 * share.item(), abs=0.3)
