"""`Predictor`, against labels that plain PyTorch works out."""

import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from pano_kernels.export import to_onnx
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models import Predictor, demo, load_model, optimize
from pano_models.deployment import Pipeline
from pano_models.errors import NotOptimizedWarning
from pano_models.street import Street, render
from support.brightest import Brightest, solid

YAWS = {"front": 0, "right": 100, "left": -100}
RIG = Rig(Camera.from_fov(64, 48, 100, yaw_deg=yaw, name=name) for name, yaw in YAWS.items())
SIZE = 32, 144
FRAMES = {
    each.name: render(Street(3), each)[0].permute(1, 2, 0).contiguous().numpy()
    for each in RIG.cameras
}
FRAME = FRAMES["front"]


class Untraceable(Brightest):
    def run(self, x, aux):
        return super().run(x if x.sum().item() > -1 else -x, aux)


def plain_labels(frame):
    model = load_model(demo.WEIGHTS)
    x = (torch.tensor(frame.copy()) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    logits = model.heads(x.permute(2, 0, 1)[None]).main
    return F.interpolate(logits, frame.shape[:2], mode="bilinear", align_corners=True)[0].argmax(0)


def assert_agree(labels, expected):
    assert labels.shape == expected.shape
    assert (np.asarray(labels) == np.asarray(expected)).mean() > 0.998


def prefetching():
    return [each for each in threading.enumerate() if each.name == "pano-prefetch"]


@pytest.fixture(scope="module")
def predictor():
    return Predictor(demo.WEIGHTS, device="cpu")


@pytest.fixture(scope="module")
def brightest():
    return Predictor(Brightest())


@pytest.fixture
def rig_file(tmp_path):
    for name, frame in FRAMES.items():
        Image.fromarray(frame).save(tmp_path / f"{name}.png")
    RIG.save(tmp_path / "rig.json")
    return tmp_path / "rig.json"


@pytest.mark.filterwarnings("error")
def test_arrays_give_arrays_and_tensors_give_tensors(predictor):
    read_only = FRAME.copy()
    read_only.flags.writeable = False
    planar = torch.tensor(FRAME).permute(2, 0, 1).contiguous().permute(1, 2, 0)
    flipped = FRAME[::-1, :, ::-1].copy()[::-1, :, ::-1]
    expected = plain_labels(FRAME)
    assert len(expected.unique()) > 2
    for frame in (FRAME, read_only, flipped, FRAME.repeat(2, 1)[:, ::2], planar):
        labels = predictor(frame)
        assert (type(labels), labels.dtype) == (type(frame), frame.dtype)
        assert_agree(labels, expected)


def test_a_model_is_left_as_it_was_and_an_optimized_one_is_used():
    model = load_model(demo.WEIGHTS).train()
    assert_agree(Predictor(model)(FRAME), plain_labels(FRAME))
    assert model.training
    assert all(each.requires_grad for each in model.parameters())
    fast = optimize(model)
    assert Predictor(fast).model is fast
    with pytest.raises(ValueError, match="its own `precision`"):
        Predictor(fast, precision="bfloat16")


def test_each_way_to_give_a_rig_and_its_frames(rig_file):
    frames = {name: solid(index, (48, 64)) for index, name in enumerate(YAWS)}
    stitcher = Stitcher(RIG, Cylinder(*SIZE[::-1]))
    for rig, options in (
        (rig_file, {"size": "32x144"}),
        (str(rig_file), {"size": SIZE, "cameras": list(YAWS), "per_camera": True}),
        (RIG, {"size": SIZE}),
        (stitcher, {}),
    ):
        predictor = Predictor(Brightest(), rig, **options)
        for given in (
            dict(reversed(frames.items())),
            [*frames.values()],
            np.stack([*frames.values()]),
        ):
            labels = predictor(given)
            assert [labels[16, 72 + yaw * 144 // 360] for yaw in YAWS.values()] == [0, 1, 2]
            assert labels[16, 0] == 255


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--no-wrap", "--max-pixels", 2000], {"wrap": False, "max_pixels": 2000}),
        (["--per-camera", "--yaw", 30], {"per_camera": True, "yaw": 30}),
    ],
)
def test_the_same_labels_as_the_command(flags, options, pano, rig_file, tmp_path):
    status, said = pano(
        "segment", tmp_path, "--weights", demo.WEIGHTS, "--rig", rig_file, "--size", "32x144",
        "--out", tmp_path / "out", "--uncertainty", "--device", "cpu", *flags,
    )  # fmt: skip
    assert status == 0, said
    found = Predictor(demo.WEIGHTS, rig_file, "cpu", size=SIZE, uncertainty=True, **options)(FRAMES)
    for kind, each in zip(("labels", "uncertainty"), found, strict=True):
        assert np.array_equal(Image.open(tmp_path / "out" / kind / "panorama.png"), each)


def test_exported_files(pano, rig_file, tmp_path):
    pytest.importorskip("onnxscript")
    plain, whole = tmp_path / "plain.onnx", tmp_path / "rig.onnx"
    export = "export", "--weights", demo.WEIGHTS, "--no-engine", "--out"
    assert pano(*export, plain, "--size", "48x64")[0] == 0
    assert pano(*export, whole, "--size", "32x144", "--rig", rig_file)[0] == 0
    assert_agree(Predictor(plain)(FRAME), plain_labels(FRAME))
    assert_agree(
        Predictor(plain, RIG, size=(48, 64))(FRAMES),
        Predictor(demo.WEIGHTS, RIG, size=(48, 64), wrap=False)(FRAMES),
    )
    expected = Predictor(demo.WEIGHTS, RIG, size=SIZE)(FRAMES)
    for rig in (None, RIG, rig_file):
        assert (Predictor(whole, rig)(FRAMES) == expected).mean() > 0.99  # It stitches in float.
    with pytest.raises(ValueError, match="another rig"):
        Predictor(whole, Rig(RIG.cameras[:2]))
    with pytest.raises(ValueError, match="sizes are fixed"):
        Predictor(whole)(FRAMES | {"left": FRAME[::2, ::2]})


def test_a_pipeline_that_was_exported_from_python(tmp_path):
    pytest.importorskip("onnxscript")
    stitcher = Stitcher(RIG["right"], Cylinder(*SIZE[::-1]))
    frame, path = solid(1, (48, 64)), tmp_path / "m.onnx"
    inputs = (torch.tensor(frame)[None],)
    to_onnx(Pipeline(Brightest(), stitcher), inputs, path, output_names=["labels", None])
    assert_agree(Predictor(path)(frame), np.where(stitcher.valid, 1, 255))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME / 255, "must be uint8.*float64"),
        (torch.tensor(FRAME).float(), "must be uint8.*float32"),
        (FRAME[..., 0], r"\[48, 64\].*grey"),
        (FRAME.transpose(2, 0, 1), "channels last"),
        (np.dstack([FRAME, FRAME[..., 0]]), "alpha"),
        (FRAME[None], "one frame at a time"),
        (FRAME[:0], r"\[0, 64, 3\]"),
        (None, "NumPy array or a tensor, got NoneType"),
        (Image.fromarray(FRAME), "got Image; convert it with np.asarray"),
        ([FRAME, FRAME], "there is no rig"),
    ],
)
def test_bad_frames(frame, message, brightest):
    with pytest.raises((TypeError, ValueError), match=message):
        brightest(frame)


@pytest.mark.parametrize(
    ("frames", "message"),
    [("drive.mp4", "a path"), (FRAMES, "a dict"), (FRAME, r"one array of shape \[48, 64, 3\]")],
)
def test_what_is_no_stream_is_refused_at_once(frames, message, brightest):
    with pytest.raises(TypeError, match=f"iterable of frames, got {message}"):
        brightest.stream(frames)


def test_a_batch_is_a_stream(brightest):
    labels = brightest.stream(np.stack([solid(2, (4, 6)), solid(0, (4, 6))]))
    assert [np.unique(each).tolist() for each in labels] == [[2], [0]]


def test_bad_frames_of_a_rig():
    predictor = Predictor(Brightest(), RIG, size=SIZE)
    small = {name: each[::2, ::2] for name, each in FRAMES.items()}
    for frames, message in (
        (FRAME, "each of front, right, left.*got 1"),
        ([FRAME] * 4, "got 4"),
        (FRAMES | {"rear": FRAME}, "no camera rear"),
        ({"front": FRAME}, "none for right, left"),
        (FRAMES | {"left": FRAME[..., 0]}, "the frame of left must be RGB"),
        (small, "front is 24x32, but its calibration is for 48x64; add `rescale`"),
    ):
        with pytest.raises(ValueError, match=message):
            predictor(frames)
    assert Predictor(Brightest(), RIG, size=SIZE, rescale=True)(small).shape == SIZE


def test_bad_options():
    target = Cylinder(*SIZE[::-1])
    for options, message in (
        ({"fov": 90}, "need `rig`"),
        ({"per_camera": True}, "need `rig`"),
        ({"warp": True}, "no option warp"),
        ({"precision": "int4"}, "`precision` must be one of"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"max_pixels": 0}, "at least 1"),
        ({"rig": RIG.cameras}, "a path, a Rig or a Stitcher"),
        ({"rig": RIG, "projection": "cube"}, "cylinder, equirectangular"),
        ({"rig": RIG, "size": 5}, "HEIGHTxWIDTH"),
        ({"rig": RIG, "cameras": ["front"]}, "calibration file"),
        ({"rig": Stitcher(RIG, target), "fov": 90}, "cannot change a Stitcher"),
        ({"rig": Stitcher(RIG, target, mean=[0] * 3, std=[1] * 3)}, "no mean and std"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            Predictor(Brightest(), **options)
    with pytest.raises(TypeError, match="subclass pano_models"):
        Predictor(torch.nn.Conv2d(3, 3, 1))


def test_a_network_that_cannot_be_traced_runs_as_it_is():
    model = Untraceable()
    with pytest.warns(NotOptimizedWarning, match="Untraceable runs unoptimized") as said:
        labels = list(Predictor(model).stream(map(solid, range(3))))
    assert ([each[0, 0] for each in labels], len(said)) == ([0, 1, 2], 1)
    with pytest.raises(ValueError, match="float16"):
        Predictor(model, precision="float16")
    model.identity.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"finite|trace"):
        Predictor(model)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_camera_may_reuse_its_buffer_and_results_stay(convert, brightest):
    def camera():
        buffer = solid(0)
        for index in range(20):
            buffer[:] = solid(index)
            yield convert(buffer)
            buffer[:] = solid(index + 1)

    results = list(brightest.stream(camera()))
    assert [np.unique(each).tolist() for each in results] == [[index % 3] for index in range(20)]
    assert not prefetching()


def test_the_next_frame_is_fetched_while_the_network_runs():
    predictor, running, fetched = Predictor(Brightest()), threading.Event(), threading.Event()

    def source():
        yield solid(0)
        assert running.wait(60)
        fetched.set()

    def predict(x, *_, **__):
        running.set()
        assert fetched.wait(60)
        return x.argmax(1)

    predictor.model.predict = predict
    assert len(list(predictor.stream(source()))) == 1


def test_an_endless_source_is_read_one_ahead_until_the_consumer_leaves(brightest):
    frames, results = [], []

    def source():
        for index in itertools.count():
            frames.append(weakref.ref(frame := solid(index)))
            yield frame

    for index, labels in enumerate(brightest.stream(source())):
        results.append(weakref.ref(labels))
        assert torch.is_grad_enabled()
        assert len(frames) <= index + 2
        assert sum(each() is not None for each in (*frames, *results)) <= 4
        if index == 30:
            break
    assert not prefetching()


def test_a_source_that_hangs_does_not_hold_the_consumer(brightest, monkeypatch):
    monkeypatch.setattr("pano_models.io.overlap._STOP_SECONDS", 0)
    waiting, released = threading.Event(), threading.Event()

    def source():
        yield solid(0)
        waiting.set()
        released.wait()
        yield from map(solid, itertools.count())

    next(stream := brightest.stream(source()))
    assert waiting.wait(60)
    stream.close()
    (thread,) = prefetching()
    released.set()
    thread.join(60)
    assert not prefetching()


@pytest.mark.parametrize(
    ("fault", "kind"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, TypeError)]
)
def test_an_error_comes_after_the_frames_before_it(fault, kind, brightest):
    stream = brightest.stream(fault() if index == 2 else solid(index) for index in range(5))
    assert [next(stream)[0, 0] for _ in range(2)] == [0, 1]
    with pytest.raises(kind):
        next(stream)
    assert not prefetching()
    assert list(brightest.stream([])) == []
