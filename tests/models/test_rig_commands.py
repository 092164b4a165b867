"""`pano stitch`, and `pano segment` on rigs, videos and 360° images."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models import Heads, Segmenter, load_model
from pano_models.io import images, videos

cv2 = pytest.importorskip("cv2")

YAWS = {"front": 0, "right": 100, "front_left": -70}
COLOURS = {"front": (200, 30, 30), "right": (30, 200, 30), "front_left": (30, 30, 200)}
RIG = Rig(Camera.from_fov(64, 48, 100, yaw_deg=yaw, name=name) for name, yaw in YAWS.items())
SIZE = "--size", "32x144"


def read(path):
    return np.array(Image.open(path))


def frame(name, step=0):
    return np.full((48, 64, 3), COLOURS[name], np.uint8) + np.uint8(step)


def put(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def film(path, frames, fps=10):
    frames = list(frames)
    writer = cv2.VideoWriter(
        str(path), cv2.VideoWriter.fourcc(*"FFV1"), fps, frames[0].shape[1::-1]
    )
    for each in frames:
        writer.write(each[..., ::-1].copy())
    writer.release()
    return path


def assert_shows_each_camera(panorama, step=0, tolerance=0):
    for name, yaw in YAWS.items():
        assert (
            np.abs(panorama[16, 72 + yaw * 144 // 360] - np.add(COLOURS[name], step)).max()
            <= tolerance
        )


@pytest.fixture
def rig(tmp_path):
    Rig(
        each.replace(image=put(tmp_path / "in" / f"{each.name}.png", frame(each.name)))
        for each in RIG.cameras
    ).save(tmp_path / "rig.json")
    return tmp_path / "rig.json"


@pytest.fixture
def stitch(pano, rig, tmp_path):
    return lambda *more, out=tmp_path / "out": pano(
        "stitch", "--rig", rig, "--out", out, *SIZE, *more
    )


def test_each_way_to_name_the_images(stitch, tmp_path):
    folder = tmp_path / "in"
    in_order = [put(tmp_path / f"{index}.png", frame(name)) for index, name in enumerate(YAWS)]
    stamped = sorted(put(tmp_path / f"log_{name.upper()}_17.png", frame(name)) for name in YAWS)
    for inputs in ([], [folder], sorted(folder.iterdir()), in_order, stamped):
        assert stitch(*inputs)[0] == 0
        assert_shows_each_camera(read(tmp_path / "out/panorama.png"))


def test_a_named_file_and_the_check_image(stitch, tmp_path):
    for _ in range(2):
        assert stitch("--check", out=tmp_path / "p.jpg")[0] == 0
    assert_shows_each_camera(read(tmp_path / "p.jpg"), tolerance=4)
    colours = set(map(tuple, read(tmp_path / "p.check.png").reshape(-1, 3).tolist()))
    assert colours >= set(images.Classes.numbered(3).palette)
    code, output = stitch(out=put(tmp_path / "photo.jpg", frame("front")))
    assert (bool(code), "no earlier result" in output) == (True, True)


def test_folders_pair_up_in_counting_order(stitch, tmp_path):
    for offset, name in enumerate(YAWS):
        for step, time in enumerate((90, 990, 1090)):
            put(tmp_path / "run" / name / f"{time + 6 * offset}.png", frame(name, step))
    assert stitch(tmp_path / "run")[0] == 0
    for step, time in enumerate((90, 990, 1090)):
        assert_shows_each_camera(read(tmp_path / f"out/{time}.png"), step)
    (tmp_path / "run/right/96.png").unlink()
    assert "has 2 images" in stitch(tmp_path / "run")[1]


def test_a_dropped_frame_is_not_paired_with_another(stitch, tmp_path):
    for name in YAWS:
        for index in (0, 1, 3) if name == "right" else (0, 1, 2):
            put(tmp_path / "run" / name / f"{index}.png", frame(name))
    assert "out of step" in stitch(tmp_path / "run")[1]


def test_frames_of_another_size(stitch, tmp_path):
    put(tmp_path / "in/right.png", frame("right")[::2, ::2])
    code, output = stitch()
    assert code
    assert "right is 24x32, but its calibration is for 48x64; add --rescale" in " ".join(
        output.split()
    )
    assert stitch("--rescale")[0] == 0
    assert_shows_each_camera(read(tmp_path / "out/panorama.png"))


def test_questions_name_the_flag(pano, tmp_path):
    (tmp_path / "c.yaml").write_text("K: [30, 0, 32, 0, 30, 24, 0, 0, 1]\nD: [0, 0, 0, 0]")
    command = (
        "stitch",
        put(tmp_path / "a.png", frame("front")),
        "--rig",
        tmp_path / "c.yaml",
        "--out",
        tmp_path / "out",
    )
    assert pano(*command)[1].endswith("with --lens")
    assert pano(*command, "--lens", "fisheye")[1].endswith("with --calibrated-size HxW")
    assert (
        pano(
            *command,
            "--lens",
            "fisheye",
            "--calibrated-size",
            "48x64",
            "--projection",
            "equirectangular",
        )[0]
        == 0
    )
    assert read(tmp_path / "out/a.png")[512, 1024].tolist() == list(COLOURS["front"])


def test_videos_are_stitched_to_the_shortest(stitch, tmp_path):
    clips = [
        film(
            tmp_path / f"{name}.mkv",
            (frame(name, 9 * step) for step in range(5 + (name != "right"))),
        )
        for name in YAWS
    ]
    for _ in range(2):
        code, output = stitch(*clips)
        assert (code, "ends first" in " ".join(output.split())) == (0, True)
    result = videos.Video(tmp_path / "out/panorama.mp4")
    frames = list(result)
    assert (len(frames), result.fps) == (5, 10)
    assert_shows_each_camera(frames[4], 36, tolerance=12)
    film(clips[0], [frame("front")] * 5, fps=25)
    assert "frames a second" in " ".join(stitch(*clips)[1].split())


def test_a_long_video_takes_no_more_memory(stitch, tmp_path):
    peaks = []
    for count in (20, 20, 300):
        clips = [film(tmp_path / f"{name}.mkv", [frame(name)] * count) for name in YAWS]
        tracemalloc.start()
        assert stitch(*clips)[0] == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 280 * frame("front").nbytes / 4


def test_segmenting_a_video(segment, weights, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3, 37, 50, 3), dtype=np.uint8)[:, :36]
    for count in (3, 2):
        assert segment(film(tmp_path / "drive.mkv", frames[:count]))[0] == 0
    model = load_model(weights)
    expected = model.predict(model.preprocessing(images.as_batch(frames[1].copy())))[0]
    assert sorted(each.name for each in (tmp_path / "out/labels/drive").iterdir()) == [
        "000000.png",
        "000001.png",
    ]
    assert np.array_equal(read(tmp_path / "out/labels/drive/000001.png"), expected)
    assert len(list(videos.Video(tmp_path / "out/overlays/drive.mp4"))) == 2
    assert segment(film(tmp_path / "drive.mkv", frames[::-1]), "--no-overlays")[0] == 0
    assert len(list((tmp_path / "out/labels/drive").iterdir())) == 3
    assert np.array_equal(read(tmp_path / "out/labels/drive/000001.png"), expected)
    assert not list((tmp_path / "out/overlays").iterdir())
    shutil.copy(tmp_path / "drive.mkv", tmp_path / "out/overlays/drive.mp4")
    assert "no earlier result" in segment(tmp_path / "drive.mkv")[1]


def test_broken_videos_are_named(stitch, segment, tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    assert "not a video" in " ".join(segment(tmp_path / "text.mp4")[1].split())
    noise = np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype=np.uint8)
    clips = [film(tmp_path / f"{name}.avi", noise) for name in YAWS]
    clips[1].write_bytes(clips[1].read_bytes()[:150_000])
    code, output = stitch(*clips)
    assert code
    assert "right.avi breaks off" in " ".join(output.split())
    assert not list(tmp_path.rglob("*partial*"))


def test_an_odd_sized_video_loses_no_pixel(tmp_path):
    with videos.open_writer(tmp_path / "odd.mp4", 5) as add:
        add(frame("front")[:47, :63])
    assert next(iter(videos.Video(tmp_path / "odd.mp4"))).shape == (48, 64, 3)


@pytest.mark.parametrize("per_camera", [False, True])
def test_segmenting_a_rig(segment, rig, weights, tmp_path, per_camera):
    torch.manual_seed(0)
    frames = list(torch.randint(256, (3, 1, 3, 48, 64), dtype=torch.uint8))
    for name, each in zip(YAWS, frames):
        images.as_image(each).save(tmp_path / "in" / f"{name}.png")
    assert segment("--rig", rig, *SIZE, *["--per-camera"][:per_camera])[0] == 0
    model, stitcher = load_model(weights), Stitcher(RIG, Cylinder(144, 32))
    if per_camera:
        expected = stitcher.labels([model.predict(model.preprocessing(each)) for each in frames])
    else:
        expected = model.predict(model.preprocessing(stitcher(frames)), wrap=True)
    labels = read(tmp_path / "out/labels/panorama.png")
    assert np.array_equal(labels == 255, ~stitcher.valid)
    assert (labels == expected[0].numpy())[stitcher.valid].mean() > 0.999


def test_rig_options_need_a_rig(segment, tmp_path):
    assert "need --rig" in segment(put(tmp_path / "a.png", frame("front")), "--fov", "90")[1]


def test_wrap_makes_the_seam_like_any_other_column():
    class Wide(Segmenter):
        def run(self, x, aux):
            logits = torch.nn.functional.avg_pool2d(x, (1, 41), 1, (0, 20))
            return Heads(logits, None, logits, logits)

    model, x = Wide(3), torch.randn(1, 3, 4, 300, generator=torch.Generator().manual_seed(0))
    for wrap in (False, True):
        turned = model.predict(x.roll(100, 3), wrap=wrap).roll(-100, 2)
        assert torch.equal(turned, model.predict(x, wrap=wrap)) == wrap
    assert model.predict(x, (9, 451), wrap=True).shape == (1, 9, 451)


def test_a_real_rig_folder(pano, shared, tmp_path):
    folder = shared / "data/rig_fisheye"
    assert (
        pano(
            "stitch",
            folder,
            "--rig",
            folder / "rig.json",
            "--out",
            tmp_path,
            "--blend",
            "none",
            "--no-antialias",
        )[0]
        == 0
    )
    assert (
        np.abs(
            read(tmp_path / "panorama.png") - read(folder / "expected_cylinder.jpg").astype(int)
        ).mean()
        < 2
    )
