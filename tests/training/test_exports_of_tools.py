"""Labels as labelling tools export them, and masks that only look like ids."""

import shutil

import numpy as np
import pytest
from PIL import Image

from pano_models.data import open_dataset
from support.cases import EXPECTED, FOLDER

CASES = EXPECTED["labels"]
SPLITS = [
    ("roboflow", "train", CASES["roboflow"]["splits"]["train"]),
    ("roboflow", "val", CASES["roboflow"]["splits"]["valid"]),
    ("roboflow/valid", "train", CASES["roboflow"]["splits"]["valid"]),
    ("labelme_voc", "train", CASES["labelme_voc"]),
    ("cvat", "train", CASES["cvat"]),
]


@pytest.mark.parametrize(("name", "split", "expected"), SPLITS)
def test_classes_images_and_pixels(name, split, expected):
    data = open_dataset(FOLDER / "labels" / name, split)
    assert list(data.classes) == CASES[name.partition("/")[0]]["classes"]
    counts = sum(np.bincount(data.read(i)[1].ravel(), minlength=256) for i in range(len(data)))
    assert dict(zip(data.classes, counts)) == expected["pixels"]
    assert (
        len(open_dataset(FOLDER / "labels" / name, split, labelled=False)) == expected["pictures"]
    )


def test_masks_are_no_images_deeper_in_a_folder_either():
    assert len(open_dataset(FOLDER / "labels", labelled=False)) == 3 + 5 * 2


def test_cvats_subsets_stay_apart(tmp_path):
    lists = shutil.copytree(FOLDER / "labels/cvat", tmp_path / "d") / "ImageSets/Segmentation"
    (lists / "Train.txt").write_text("yard_0\r\n")
    (lists / "Validation.txt").write_text("yard_1\n")
    for split, stem in (("train", "yard_0"), ("val", "yard_1")):
        assert [each.image.stem for each in open_dataset(tmp_path / "d", split).samples] == [stem]


def test_a_colour_without_a_class_is_named(tmp_path):
    folder = shutil.copytree(FOLDER / "labels/cvat", tmp_path / "d")
    (folder / "labelmap.txt").write_text("background:0,0,0::\ncone:240,120,24::")
    with pytest.raises(ValueError, match="colour #3d91d4"):
        open_dataset(folder)


@pytest.mark.parametrize("classes", [None, [str(index) for index in range(200)]])
@pytest.mark.parametrize(
    ("name", "advice"),
    [("soft_edges", "threshold them"), ("grey_levels", "0: name0, 128: name1, 255: name2")],
)
def test_grey_is_not_taken_for_ids(name, advice, classes):
    with pytest.raises(ValueError, match=advice):
        open_dataset(FOLDER / "labels" / name, classes=classes)


def test_the_advice_on_grey_levels_works(tmp_path):
    (tmp_path / "map.yaml").write_text("{0: name0, 128: name1, 255: name2}")
    data = open_dataset(FOLDER / "labels/grey_levels", class_map=tmp_path / "map.yaml")
    assert [count for _, count in sorted(zip(data.classes, data.pixel_counts))] == [
        *CASES["grey_levels"]["stored_values"].values()
    ]


def put(folder, ids):
    for name, pixels in (("images", np.ones_like(ids, np.uint8)), ("labels", ids)):
        (folder / name).mkdir()
        Image.fromarray(pixels).save(folder / name / "a.png")
    return folder


def test_many_classes_with_void_are_ids(tmp_path):
    ids = np.uint8([[0, 3, 4, 90, 149, 255]]).repeat(5, 0).repeat(5, 1)
    assert len(open_dataset(put(tmp_path, ids)).classes) == 150


def test_more_than_255_classes_are_refused(tmp_path):
    (tmp_path / "classes.yaml").write_text(str([f"c{index}" for index in range(300)]))
    with pytest.raises(ValueError, match=r"1 to 255 classes.*got 300"):
        open_dataset(put(tmp_path, np.uint16([[0, 299]])))


def test_wilddashs_ids_go_past_cityscapes(tmp_path):
    (tmp_path / "classes.yaml").write_text("ids: wilddash")
    data = open_dataset(put(tmp_path, np.uint8([[26, 34, 35, 36, 38, 48, 80]])))
    names = [None if each == 255 else data.classes[each] for each in data.read(0)[1][0]]
    assert names == ["car", "truck", "car", None, "road", "rider", "sidewalk"]
    assert len(data.classes) == 19
