import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models import street as synthetic
from pano_models.data import open_dataset
from pano_models.training.augmentation import Augmenter
from pano_models.training.batches import Stream
from pano_models.training.settings import Augment, Loss
from pano_models.training.supervised import class_weights


def put(root, image, label=None, ids=(0, 1)):
    for path, pixels in (
        (image, np.full((1, len(ids), 3), 99, np.uint8)),
        (label, np.uint8([ids])),
    ):
        if path:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / path)


def names_in(data, index=0):
    return [None if each == 255 else data.classes[each] for each in data.read(index)[1].ravel()]


SCENE = "scene_03249/2D_rendering/7/panorama/full/"


@pytest.mark.parametrize(
    ("image", "label", "ids", "classes", "expected"),
    [
        (
            "leftImg8bit/val/ulm/a_leftImg8bit.png",
            "gtFine/val/ulm/a_gtFine_labelIds.png",
            (7, 25, 33, 4),
            None,
            ["road", "rider", "bicycle", None],
        ),
        (
            "leftImg8bit/val/ulm/a_leftImg8bit.png",
            "gtFine/val/ulm/a_gtFine_labelTrainIds.png",
            (10, 12, 16, 18),
            "outdoor",
            ["sky", "person", None, "car"],
        ),
        (
            "leftImg8bit/val/cs/100_.png",
            "gtFine/val/cs/100_labelTrainIds.png",
            (13, 255),
            None,
            ["car", None],
        ),
        (
            "img/fog/val/town/1.jpg",
            "semantic/fog/val/town/1_trainID.png",
            (0, 1, 22),
            None,
            [None, "building", "terrain"],
        ),
        (
            "img/sun/val/town/1.jpg",
            "semantic/sun/val/town/1_trainID.png",
            (4, 6, 10, 18, 3),
            "outdoor",
            ["person", "road", "car", "traffic light", None],
        ),
        (
            SCENE + "rgb_rawlight.png",
            SCENE + "semantic.png",
            (1, 6, 2, 3, 22),
            None,
            ["wall", "sofa", "floor", None, "ceiling"],
        ),
        ("val/a.jpg", "valannot/a.png", (0, 10, 11), None, ["sky", "rider", None]),
        ("val/images/x/a.b.JPG", "val/labels/x/a.b.png", (1, 255), None, ["class 1", None]),
        ("images/val/a.jpg", "annotations/val/a.png", (2, 0), None, ["class 2", "class 0"]),
        ("images/a.jpg", "masks/a_mask.png", (1, 0), None, ["class 1", "class 0"]),
    ],
)
def test_layouts(tmp_path, image, label, ids, classes, expected):
    put(tmp_path, image, label, ids)
    assert names_in(open_dataset(tmp_path, "val", classes=classes)) == expected
    (tmp_path / label).write_text("never opened")
    assert len(open_dataset(tmp_path, "val", labelled=False)) == 1


def test_splits_with_other_names_stay_apart(tmp_path):
    for split in ("training", "validation", "night"):
        put(tmp_path, f"images/{split}/a.png", f"labels/{split}/a.png")
    for split, folder in (("train", "training"), ("val", "validation"), ("night", "night")):
        assert [each.image.parent.name for each in open_dataset(tmp_path, split).samples] == [
            folder
        ]


def test_stanfords_folds_colours_and_black_pixels(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/semantic_labels.json").write_text(
        json.dumps(["<UNK>_0", *["beam_1"] * 256, "wall_3_WC"])
    )
    for area in ("1", "2", "5a"):
        for kind, pixels in (
            ("rgb", [[9] * 3] * 3 + [[0] * 3]),
            ("semantic", [[0, 1, 1], [0, 0, 1], [13] * 3, [0, 1, 1]]),
        ):
            (folder := tmp_path / f"area_{area}/pano/{kind}").mkdir(parents=True)
            Image.fromarray(np.uint8([pixels])).save(folder / f"c_{kind}.png")
    assert names_in(open_dataset(tmp_path, "val")) == ["wall", "beam", None, None]
    assert names_in(open_dataset(tmp_path, "val", classes="indoor")) == ["wall", None, None, None]
    areas = {
        split: [each.image.parts[-4][5:] for each in open_dataset(tmp_path, split).samples]
        for split in ("train", "val-2", "train-3")
    }
    assert areas == {"train": ["1", "2"], "val-2": ["2"], "train-3": ["2", "5a"]}
    shutil.copytree(tmp_path / "area_1/pano", tmp_path / "area_1/data")
    with pytest.raises(ValueError, match="say stanford-pinhole:"):
        open_dataset(tmp_path)
    assert len(open_dataset(f"stanford-pinhole:{tmp_path}")) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[road, no, void, road]", ["road", "no", None, "road"]),
        ("\ufeff3: b\r\n0: a\r\n1: a\r\n2:\r\n", ["a", "a", None, "b"]),
        (
            "ids: cityscapes-train-ids\nrename: {road: flat, sidewalk: flat}\nclasses: [wall, "
            "flat]",
            ["flat", "flat", None, "wall"],
        ),
        ("classes: [a, b, c, d]", ["a", "b", "c", "d"]),
    ],
)
def test_class_maps(tmp_path, text, expected):
    put(tmp_path, "images/a.png", "labels/a.png", (0, 1, 2, 3))
    (tmp_path / "classes.yaml").write_bytes(text.encode())
    assert names_in(open_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("text", "ids", "message"),
    [
        ("ids: [Road, car]\nclasses: [road, car]", (0, 1), "'Road' is not the class 'road'"),
        ("ids: [road, car]\nrename: {cra: road}", (0, 1), "'cra', which is no class"),
        ("idz: [road]", (0,), "keys ids, rename and classes"),
        ("{0: road, 0: car}", (0,), "given twice"),
        (None, (0, 255), "only 0 and 255"),
    ],
)
def test_class_maps_that_would_mislead(tmp_path, text, ids, message):
    put(tmp_path, "images/a.png", "labels/a.png", ids)
    if text:
        (tmp_path / "classes.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path)


def test_palette_and_deep_labels_give_their_ids(tmp_path):
    put(tmp_path, "images/a.png", "labels/a.png")
    put(tmp_path, "images/b.png")
    palette = Image.fromarray(np.uint8([[2, 1]]))
    palette.putpalette([0, 0, 0, 200, 0, 0, 0, 0, 90])
    palette.save(tmp_path / "labels/a.png")
    Image.fromarray(np.uint16([[1000, 2]])).save(tmp_path / "labels/b.png")
    (tmp_path / "classes.yaml").write_text("{1: one, 2: two, 1000: many}")
    data = open_dataset(tmp_path)
    assert (names_in(data, 0), names_in(data, 1), data.pixel_counts) == (
        ["two", "one"],
        ["many", "two"],
        (1, 2, 1),
    )


def test_sources_meet_in_a_set_that_both_have(tmp_path):
    put(
        tmp_path / "a",
        "leftImg8bit/train/u/a_leftImg8bit.png",
        "gtFine/train/u/a_gtFine_labelIds.png",
        (27,),
    )
    put(tmp_path / "b", "img/sun/train/t/1.jpg", "semantic/sun/train/t/1_trainID.png", (10,))
    data = open_dataset([tmp_path / "a", tmp_path / "b"])
    assert (len(data.classes), names_in(data, 0), names_in(data, 1)) == (13, ["car"], ["car"])


def test_every_fault_is_reported_with_its_file(tmp_path):
    put(tmp_path, "train/good.png", "trainannot/good.png")
    put(tmp_path, "train/lonely.png")
    put(tmp_path, "train/odd.png", "trainannot/odd.png", (1, 40))
    put(tmp_path, "train/small.png", ids=(0, 0, 0))
    put(tmp_path, None, "trainannot/small.png")
    put(tmp_path, "train/painted.png")
    Image.new("RGB", (2, 1), (128, 64, 128)).save(tmp_path / "trainannot/painted.png")
    with pytest.raises(ValueError, match="4 faulty") as error:
        open_dataset(tmp_path)
    for fault in (
        "lonely.png has no label",
        "odd.png has the unknown id 40",
        "small.png is 1x2, but its image 1x3",
        "painted.png: it holds colours",
    ):
        assert fault in str(error.value)


def test_real_cityscapes_and_camvid(shared):
    data = open_dataset(shared / "data/cityscapes", "val")
    (path,) = (shared / "data/cityscapes").rglob("*TrainIds.png")
    assert (data.read(0)[1] != np.array(Image.open(path))).sum() == 77
    shares = np.array(open_dataset(shared / "data/camvid").pixel_counts) / (367 * 360 * 480)
    assert 100 * shares == pytest.approx(
        [16.8, 23.3, 1.0, 31.7, 4.5, 9.7, 1.2, 1.1, 5.9, 0.6, 0.3], abs=0.06
    )


def test_real_stanford(shared, tmp_path):
    real = shared / "data/stanford2d3d"
    shutil.copy(real / "semantic_labels.json", tmp_path)
    put(tmp_path, "area_1/data/rgb/c_rgb.png", "area_1/data/semantic/c_semantic.png")
    Image.open(real / "pinhole_rgb.jpg").save(tmp_path / "area_1/data/rgb/c_rgb.png")
    shutil.copy(real / "pinhole_semantic.png", tmp_path / "area_1/data/semantic/c_semantic.png")
    data, expected = (
        open_dataset(tmp_path),
        json.loads((real / "expected_pixel_counts.json").read_text()),
    )
    assert data.pixel_counts == tuple(
        expected["pinhole_semantic.png"].get(name, 0) for name in data.classes
    )


def test_class_weights_from_the_data():
    assert class_weights(Loss(class_weights="data"), [3, 1, 0]).tolist() == pytest.approx(
        1 / np.log([1.85, 1.35, 1.1])
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scale": (0.4, 2), "flip": 0.5},
        {"shift": 5, "resize": (50, 50)},
        {"skew": 1, "panoramic": 0.5},
    ],
)
def test_augmentation_moves_images_and_labels_together(settings):
    labels = np.random.default_rng(0).integers(1, 4, (3, 4), np.uint8).repeat(30, 0).repeat(30, 1)
    image, outputs = Image.fromarray(np.dstack([60 * labels] * 3)), set()
    for seed in range(6):
        x, y = Augmenter(Augment(**settings), (48, 64))(image, labels, np.random.default_rng(seed))
        assert (x.shape, y.shape) == ((48, 64, 3), (48, 64))
        assert ((x[..., 0] / 60).round() == y.where(y != 255, 0)).float().mean() > 0.94
        outputs.add(y.numpy().tobytes())
    assert (len(outputs) > 4) == bool(settings)


@pytest.mark.parametrize("name", ["blur", "noise", "gamma"])
def test_photometric_augmentation_spares_the_labels(name):
    labels = np.random.default_rng(0).integers(4, size=(20, 30), dtype=np.uint8)
    image = np.dstack([60 * labels + 20] * 3)
    x, y = Augmenter(Augment(**{name: 1}), (20, 30))(
        Image.fromarray(image), labels, np.random.default_rng(0)
    )
    assert np.array_equal(y, labels)
    assert 1 < np.abs(x.numpy() - image.astype(int)).mean() < 70


def test_processes_share_an_epoch_without_overlap(street):
    data = open_dataset(street / "pinhole")
    streams = [Stream(data, Augment(), 3, [0], rank, 2) for rank in (0, 1)]
    seen = [
        image.numpy().tobytes()
        for each in streams
        for step in (0, 1)
        for image in each[step].images
    ]
    assert len(set(seen)) == len(data) == 12
    assert not torch.equal(streams[0][0].images, streams[0][2].images)
    with_workers = next(streams[0].batches(range(1, 2), torch.device("cpu"), workers=1))
    assert torch.equal(with_workers.images, streams[0][1].images)


def test_the_streets_views_agree_with_each_other():
    scene, cylinder = synthetic.Street(3), Cylinder(200, 60, fov_deg=160)
    rig = Rig(Camera.from_fov(200, 150, 100, yaw_deg=yaw, name=str(yaw)) for yaw in (-40, 40))
    stitcher, views = (
        Stitcher(rig, cylinder),
        [synthetic.render(scene, each) for each in rig.cameras],
    )
    image, labels = synthetic.render(scene, cylinder)
    assert (stitcher.labels([each[None] for _, each in views])[0] == labels)[
        stitcher.valid
    ].float().mean() > 0.96
    assert (stitcher([each[None] for each, _ in views])[0].float() - image)[
        :, stitcher.valid
    ].abs().mean() < 5
    assert synthetic.CLASSES[labels[-1, 100]] == "road"
    assert torch.equal(image, synthetic.render(synthetic.Street(3), cylinder)[0])
