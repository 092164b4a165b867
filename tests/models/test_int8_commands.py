"""int8 through `pano_models.optimize`, `Predictor` and the commands, on the demo's network."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.geometry import Camera, Rig
from pano_models import Predictor, demo, load_model, optimize, street

INT8 = "--precision", "int8", "--device", "cpu"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    street.write(folder := tmp_path_factory.mktemp("int8") / "street", 4, 32, 0)
    return folder / "panorama"


def frames_in(folder):
    return [np.asarray(Image.open(each)) for each in sorted(folder.rglob("*.png"))]


def test_segment_agrees_with_float32_and_with_python(data, pano, tmp_path):
    typical = data / "train" / "images"
    status, said = pano(
        "segment", data / "val" / "images", "--weights", demo.WEIGHTS, "--out", tmp_path, *INT8,
        "--calibration", typical,
    )  # fmt: skip
    assert status == 0, said
    assert "of labels agree" in said
    assert "  road: " in said
    wide = Predictor(demo.WEIGHTS, device="cpu")
    narrow = Predictor(demo.WEIGHTS, device="cpu", precision="int8", calibration=frames_in(typical))
    for frame, labels in zip(
        frames_in(data / "val" / "images"), frames_in(tmp_path / "labels"), strict=True
    ):
        assert np.array_equal(labels, narrow(frame))
        assert 0.98 < (labels == wide(frame)).mean() < 1


def test_a_rig_calibrates_on_its_panoramas():
    rig = Rig(Camera.from_fov(96, 72, 130, yaw_deg=120 * i, name=f"c{i}") for i in range(3))
    sets = [
        [street.render(street.Street(seed), each)[0].permute(1, 2, 0) for each in rig.cameras]
        for seed in range(4)
    ]
    wide = Predictor(demo.WEIGHTS, rig, "cpu", size=(64, 256))
    narrow = Predictor(
        demo.WEIGHTS, rig, "cpu", size=(64, 256), precision="int8", calibration=iter(sets[1:])
    )
    assert narrow.model.agreement.batches == 3
    assert (narrow(sets[0]) == wide(sets[0])).float().mean() > 0.98


def test_evaluate_loses_little(data, pano):
    def report(*options):
        status, said = pano(
            "evaluate", "--weights", demo.WEIGHTS, "--data", data, "--json", *options
        )
        assert status == 0, said
        return json.JSONDecoder().raw_decode(said)[0]

    narrow = report(*INT8, "--calibration", data / "train" / "images")
    assert narrow["protocol"]["precision"] == "int8"
    assert 0 < abs(narrow["miou"] - report("--device", "cpu")["miou"]) < 1


def test_bench(data, pano):
    options = "--size", "64x128", "--seconds", 0, "--calibration", data / "val" / "images"
    status, said = pano("bench", demo.WEIGHTS, *INT8, *options)
    assert status == 0, said
    assert "64x128, int8" in said
    assert "GEMMs run in int8" in said


def test_int8_and_calibration_need_each_other(data, pano, tmp_path):
    for command in (
        ("segment", data / "val" / "images", "--out", tmp_path / "out", "--weights", demo.WEIGHTS),
        ("evaluate", "--data", data, "--weights", demo.WEIGHTS),
        ("bench", demo.WEIGHTS),
    ):
        assert "int8 needs --calibration" in pano(*command, *INT8)[1]
        assert "--calibration is for --precision int8" in pano(*command, "--calibration", data)[1]
        assert "there are no images" in pano(*command, *INT8, "--calibration", tmp_path)[1]
    assert not (tmp_path / "out").exists()


def test_labels_that_rounding_decides_are_refused(data):
    """Two classes get almost equal logits, which the RMS error does not show."""
    model = load_model(demo.WEIGHTS)
    last = [each for each in model.modules() if isinstance(each, torch.nn.Conv2d)][-1]
    with torch.no_grad():
        last.weight[1:], last.bias[1:] = 1.000001 * last.weight[0], last.bias[0]
        last.weight[1:] += 1e-5 * torch.randn(last.weight[1:].shape)
    images = (
        torch.tensor(each).permute(2, 0, 1)[None] for each in frames_in(data / "val" / "images")
    )
    with pytest.raises(ValueError, match=r"changes too many of .* labels"):
        optimize(model, dtype=torch.int8, calibration=((model.preprocessing(x),) for x in images))
