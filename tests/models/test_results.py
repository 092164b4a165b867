"""What the commands may replace, and what they must keep."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from pano_kernels.files import atomic_write
from pano_kernels.geometry import Camera, Rig
from pano_models import street
from support.cases import FOLDER


def put(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((24, 32, 3), level, np.uint8)).save(path)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stitch(pano, tmp_path):
    Rig(
        Camera.from_fov(32, 24, 90, yaw_deg=yaw, name=name)
        for name, yaw in (("front", 0), ("left", -70))
    ).save(tmp_path / "rig.json")

    def run(folder, level, *more, out=tmp_path / "out"):
        frames = [put(tmp_path / folder / f"{name}.png", level) for name in ("front", "left")]
        rig = "--rig", tmp_path / "rig.json", "--size", "24x96"
        return pano("stitch", *frames, *rig, "--out", out, *more)

    return run


def test_the_streets_own_files_are_no_results(segment, stitch, tmp_path):
    street.write(tmp_path / "street", 1, 8)
    val, before = tmp_path / "street/panorama/val", contents(tmp_path / "street")
    for status, said in (
        segment(val / "images", out=val),
        stitch("a", 9, out=val / "images/00000.png"),
    ):
        assert status
        assert "no earlier result" in said
    assert contents(tmp_path / "street") == before


def test_each_instant_gets_a_panorama_of_its_own(stitch, tmp_path):
    for folder, level in (("a", 10), ("b", 20), ("a", 30), ("b", 20), ("moved", 10)):
        assert stitch(folder, level)[0] == 0
    levels = {path.name: np.max(Image.open(path)) for path in (tmp_path / "out").iterdir()}
    assert levels == {"panorama.png": 10, "panorama-2.png": 20, "panorama-3.png": 30}


def test_a_named_file_takes_any_panorama_but_no_other_result(stitch, segment, tmp_path):
    for level, more in ((10, ["--check"]), (20, [])):
        assert stitch(str(level), level, *more, out=tmp_path / "p.png")[0] == 0
    assert np.max(Image.open(tmp_path / "p.png")) == 20
    assert not (tmp_path / "p.check.png").exists()
    assert segment(tmp_path / "p.png")[0] == 0
    assert "no earlier result" in stitch("a", 9, out=tmp_path / "out/labels/p.png")[1]


def test_another_input_of_the_same_name_replaces_nothing(segment, tmp_path):
    assert segment(put(tmp_path / "monday/a.png", 10))[0] == 0
    before = contents(tmp_path / "out")
    status, said = segment(put(tmp_path / "tuesday/a.png", 200))
    assert status
    assert "result of another input" in said
    assert contents(tmp_path / "out") == before
    assert str(tmp_path).encode() not in b"".join(before.values())
    assert segment(shutil.copytree(tmp_path / "monday", tmp_path / "moved"))[0] == 0
    assert segment(put(tmp_path / "moved/a.png", 99))[0] == 0
    assert contents(tmp_path / "out") != before


def test_uncertainty_never_outlives_its_labels(segment, tmp_path):
    assert segment(image := put(tmp_path / "a.png", 10), "--uncertainty")[0] == 0
    assert segment(image)[0] == 0
    assert not (tmp_path / "out/uncertainty/a.png").exists()
    mine = put(tmp_path / "out/uncertainty/a.png", 1)
    assert segment(image)[0] == 0
    assert mine.exists()


def test_labels_alone_delete_only_their_own_overlay(segment, tmp_path):
    out, a, b = tmp_path / "out", put(tmp_path / "a.png", 10), put(tmp_path / "b.png", 200)
    assert segment(a, b)[0] == 0
    before = contents(out)
    status, said = segment(a, "--no-overlays")
    assert (status, "delete their earlier overlays" in said) == (0, True)
    del before[out / "overlays/a.png"]
    assert contents(out) == before

    mine = put(out / "overlays/a.png", 1)
    status, said = segment(a, "--no-overlays", "--uncertainty")
    assert (status, "delete" in said) == (0, False)
    assert set(contents(out)) == {*before, mine, out / "uncertainty/a.png"}

    (out / "labels/b.png").unlink()
    before = contents(out)
    for other in (put(tmp_path / "tuesday/b.png", 99), out / "overlays/b.png"):
        assert "result of another input" in segment(other, "--no-overlays")[1]
    assert contents(out) == before


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_stitched_image_is_void_where_no_camera_saw(stitch, segment, tmp_path, suffix):
    assert stitch("a", 200, out=tmp_path / "lit.png")[0] == 0
    assert stitch("b", 0, out=tmp_path / f"dark{suffix}")[0] == 0
    assert segment(tmp_path / f"dark{suffix}")[0] == 0
    unseen = np.array(Image.open(tmp_path / "lit.png"))[..., 0] == 0
    assert 0.3 < unseen.mean() < 0.7
    assert np.array_equal(np.array(Image.open(tmp_path / "out/labels/dark.png")) == 255, unseen)


@pytest.mark.parametrize(("name", "count"), [("roboflow", 3), ("labelme_voc", 2), ("cvat", 2)])
def test_masks_are_not_segmented(segment, tmp_path, name, count):
    assert segment(FOLDER / "labels" / name)[0] == 0
    assert len(contents(tmp_path / "out/labels")) == count


@pytest.mark.parametrize("again", [["--weights", "other.pth"], ["--weights=other.pth"]])
def test_a_second_input_is_refused(segment, tmp_path, again):
    assert "--weights takes one value" in segment(put(tmp_path / "a.png", 1), *again)[1]


def test_the_street_fills_the_current_folder(pano, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pano("street", "--out", ".", "--scenes", 1, "--height", 8)[0] == 0
    assert sorted(os.listdir()) == ["panorama", "pinhole", "rig"]


def test_a_file_reaches_the_disk_before_it_takes_the_old_ones_place(tmp_path, monkeypatch):
    (path := tmp_path / "a").write_text("old")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.read_text()))
    )
    with atomic_write(path) as temporary:
        temporary.write_text("new")
    assert synced == [(path.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]
