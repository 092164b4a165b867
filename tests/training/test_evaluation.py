import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from pano_models import Classes, create_model, load_model, save_model
from pano_models.data import open_dataset
from pano_models.evaluation import Protocol, Scores, evaluate, scores
from pano_models.io import images
from pano_models.street import CLASSES
from support.small_network import Small


def test_scores_by_hand():
    labels = torch.tensor([[0, 0, 0, 0, 1, 1, 255, 255]])
    predicted = torch.tensor([[0, 0, 1, 255, 1, 2, 3, 0]])
    found = Scores(scores.count(predicted, labels, 4), "abcd")
    assert [each["iou"] for each in found.whole["classes"].values()] == pytest.approx(
        [50, 100 / 3, 0, None]
    )
    assert [each["accuracy"] for each in found.whole["classes"].values()] == [50, 50, None, None]
    assert (found.whole["miou"], found.whole["pixel_accuracy"]) == (pytest.approx(250 / 9), 50)
    assert [each["pixel_accuracy"] for each in found.directions] == [
        100,
        100,
        0,
        0,
        100,
        0,
        None,
        None,
    ]
    turned = Scores(scores.count(predicted, labels, 4, offset=1 / 8), "abcd")
    assert turned.directions[1:] == found.directions[:-1]


def test_scales_and_flips_average_the_logits(street):
    data, model, right = open_dataset(street / "panorama", "val"), Small().eval(), 0
    model.main.bias.data.zero_()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean = None
            module.running_var = None
    for index in range(len(data)):
        image, labels = data.read(index)
        x, total = model.preprocessing(images.as_batch(image)), 0
        for size in ((12, 60), (36, 180)):
            scaled = F.interpolate(x, size, mode="bilinear", align_corners=True)
            for logits in (model.heads(scaled).main, model.heads(scaled.flip(3)).main.flip(3)):
                total += F.interpolate(logits, labels.shape, mode="bilinear", align_corners=True)
        right += (total.argmax(1)[0].numpy() == labels).mean() / len(data)
    found = evaluate(model, data, Protocol(scales=(0.5, 1.5), flip=True)).whole
    assert found["pixel_accuracy"] == pytest.approx(100 * right, abs=0.02)
    assert found != evaluate(model, data).whole


@pytest.fixture
def always(tmp_path):
    """Weights that call everything `answer`."""

    def write(names, answer):
        model = create_model("segformer_b0", len(names))
        model.classes = Classes.named(names)
        *_, bias = model.parameters()
        bias.data[names.index(answer)] = 1e3
        save_model(model, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return write


def test_the_command_matches_classes_by_name(pano, always, street, tmp_path):
    command = "evaluate", "--weights", always(CLASSES[::-1], "road"), "--data", street / "panorama"
    code, output = pano(*command, "--json", "--plot", tmp_path / "polar.png")
    report, labels = (
        json.loads(output),
        np.array([Image.open(each) for each in (street / "panorama/val/labels").iterdir()]),
    )
    assert code == 0
    assert report["pixel_accuracy"] == pytest.approx(100 * (labels == 0).mean())
    assert report["miou"] == pytest.approx(100 * (labels == 0).mean() / len(np.unique(labels)))
    assert report["directions"][7]["pixel_accuracy"] == pytest.approx(
        100 * (labels[..., -15:] == 0).mean()
    )
    assert (report["protocol"]["pictures"], report["protocol"]["scales"]) == (3, [1])
    assert np.array(Image.open(tmp_path / "polar.png")).std() > 10
    assert f"{report['miou']:.1f}" in pano(*command)[1]
    assert "no images in the split 'test'" in pano(*command, "--split", "test")[1]


def test_uncertainty_maps(pano, always, street, tmp_path):
    image = street / "panorama/val/images/00000.png"
    assert (
        pano(
            "segment",
            image,
            "--weights",
            always(CLASSES, "sky"),
            "--out",
            tmp_path,
            "--uncertainty",
        )[0]
        == 0
    )
    assert not np.array(Image.open(tmp_path / "uncertainty/00000.png")).any()
    model = Small(4).eval()
    model.main.weight.data.zero_()
    model.main.bias.data = torch.tensor([0, 0, -1e3, -1e3])
    assert model.predict_with_uncertainty(torch.rand(1, 3, 8, 8))[
        1
    ].flatten().tolist() == pytest.approx([0.5] * 64)


def true_labels(street):
    return np.array([Image.open(each) for each in (street / "panorama/val/labels").iterdir()])


@pytest.fixture
def command(always, street):
    """Scores a model that knows only sky and road, and always says road."""
    return "evaluate", "--weights", always(["sky", "road"], "road"), "--data", street / "panorama"


def test_classes_that_the_model_lacks_are_misses(pano, command, street):
    report, labels = json.loads(pano(*command, "--json")[1]), true_labels(street)
    present = [CLASSES[each] for each in np.unique(labels)]
    assert report["pixel_accuracy"] == pytest.approx(100 * (labels == 0).mean())
    assert report["miou"] == pytest.approx(100 * (labels == 0).mean() / len(present))
    assert report["lacking"] == [each for each in present if each not in ("sky", "road")]
    assert f"The model lacks {', '.join(report['lacking'])}." in pano(*command)[1]


def test_a_chosen_set_decides_what_is_scored(pano, command, street, tmp_path):
    (tmp_path / "map.yaml").write_text(f"ids: {list(CLASSES)}\nclasses: [building, road]")
    report = json.loads(pano(*command, "--json", "--class-map", tmp_path / "map.yaml")[1])
    road, building = ((true_labels(street) == CLASSES.index(n)).sum() for n in ("road", "building"))
    assert (list(report["classes"]), report["lacking"]) == (["building", "road"], ["building"])
    assert report["pixel_accuracy"] == pytest.approx(100 * road / (road + building))
    report = json.loads(pano(*command, "--json", "--classes", "camvid")[1])
    assert list(report["classes"])[:2] == ["sky", "building"]


def test_python_matches_classes_by_name_too(always, street):
    model = load_model(always(CLASSES[::-1], "road"))
    found = evaluate(model, open_dataset(street / "panorama", "val")).whole
    assert found["pixel_accuracy"] == pytest.approx(100 * (true_labels(street) == 0).mean())
