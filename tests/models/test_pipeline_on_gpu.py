"""`Predictor` and the commands on a GPU, where they replay CUDA graphs."""

import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import pano_kernels as pk
from pano_kernels.geometry import Camera, Rig
from pano_models import Predictor, demo, optimize
from pano_models.evaluation import Protocol
from pano_models.pipeline import bench, evaluate, models, segment
from pano_models.street import Street, render
from support.brightest import Brightest, solid

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("stand_in_pascal")]
SIZE, CUDA = (24, 40), torch.device("cuda")


def noise(seed, size=SIZE):
    """With one channel far above the others in each pixel, and that channel."""
    labels = np.random.default_rng(seed).integers(0, 3, size)
    return 200 * np.eye(3, dtype=np.uint8)[labels], labels


@pytest.fixture
def graphs(monkeypatch):
    """How often each graph has been replayed, in the order of their captures."""
    replays = []

    class Counted(torch.cuda.CUDAGraph):
        def capture_end(self):
            super().capture_end()
            self.number = len(replays)
            replays.append(0)

        def replay(self):
            replays[self.number] += 1
            super().replay()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Counted)
    return replays


@pytest.fixture
def predictor():
    return Predictor(Brightest(), device=CUDA)


@pytest.mark.parametrize("device", [None, "cpu", "cuda"])
def test_a_stream_replays_one_graph_and_gives_results_back_where_frames_were(
    device, predictor, graphs
):
    frames, expected = zip(*map(noise, range(12)))
    given = (torch.tensor(each, device=device) if device else each for each in frames)
    results = list(predictor.stream(given))
    assert graphs == [11]
    for labels, wanted in zip(results, expected, strict=True):
        assert labels.device.type == device if device else isinstance(labels, np.ndarray)
        assert not torch.as_tensor(labels).is_pinned()
        assert np.array_equal(torch.as_tensor(labels).cpu(), wanted)


@pytest.mark.usefixtures("real_gpu")
def test_large_frames_are_not_mixed_up(predictor):
    for index, labels in enumerate(predictor.stream(solid(i, (400, 2048)) for i in range(200))):
        assert (labels == index % 3).all()


@pytest.mark.parametrize(
    ("widths", "most_captures"), [([8, 9] * 10, 0), ([8, 8, 9, 9] * 10, 1), ([8] * 3 + [9] * 9, 2)]
)
def test_changing_sizes_are_not_captured_again_and_again(widths, most_captures, predictor, graphs):
    frames, expected = zip(*(noise(seed, (6, width)) for seed, width in enumerate(widths)))
    for labels, wanted in zip(predictor.stream(frames), expected, strict=True):
        assert np.array_equal(labels, wanted)
    assert len(graphs) == most_captures


def test_a_graph_keeps_its_plan_when_the_model_forgets_it(predictor, monkeypatch):
    monkeypatch.setattr("pano_kernels.inference.engine._MOST_PLANS", 1)
    for seed in range(2):
        predictor(noise(seed)[0])
    (plan,) = map(weakref.ref, predictor.model._engine._engine._plans.values())
    predictor(solid(0))
    gc.collect()
    assert plan() is not None


def test_a_replayed_frame_waits_only_for_its_copy_and_its_labels(predictor, request):
    if not request.config.getoption("--stand-in-gpu"):
        pytest.skip("the stand-in counts the waits")
    from support.stand_in_gpu.runtime import waits

    for seed in range(3):
        waits.clear()
        predictor(noise(seed)[0])
    assert waits.total() == 2


@pytest.mark.parametrize(
    "options", [{"match_exposure": True}, {"per_camera": True}, {"uncertainty": True}], ids=str
)
def test_a_rig_gives_the_cpus_labels(options, graphs):
    rig = Rig(Camera.from_fov(32, 24, 100, yaw_deg=yaw, name=str(yaw)) for yaw in (-40, 40))
    on_cpu, on_gpu = (
        Predictor(demo.WEIGHTS, rig, device, size=(16, 96), **options) for device in ("cpu", CUDA)
    )
    instants = [
        [render(Street(seed), each)[0].permute(1, 2, 0).numpy() for each in rig.cameras]
        for seed in range(3)
    ]
    for actual, expected in zip(on_gpu.stream(instants), map(on_cpu, instants), strict=True):
        actual, expected = (np.array(each, int, ndmin=3) for each in (actual, expected))
        assert (actual[0] == expected[0]).mean() > 0.99
        assert np.abs(actual - expected)[1:].max(initial=0) <= 8
    assert graphs == [2]


class Overflowing(Brightest):
    def run(self, x, aux):
        heads = super().run(x, aux)
        return heads._replace(main=heads.main / (heads.main != 1))


def test_a_replay_refuses_logits_that_are_not_finite(graphs):
    frames = [solid(0), solid(1), solid(2), np.full((6, 8, 3), 255, np.uint8)]
    stream = Predictor(Overflowing(), device=CUDA).stream(frames)
    assert [next(stream)[0, 0] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="not finite"):
        next(stream)
    assert graphs == [3]


class Counting(Brightest):
    calls = 0

    def predict(self, *arguments, **options):
        self.calls += 1
        return super().predict(*arguments, **options) + self.calls


def test_an_overridden_predict_runs_for_each_frame_around_a_replayed_network(graphs):
    predictor = Predictor(Counting(), device=CUDA)
    assert [predictor(solid(index))[0, 0] for index in range(4)] == [1, 3, 5, 4]
    assert graphs == [3]


def test_what_cannot_be_captured_runs_without_a_graph(predictor, graphs):
    shrinking = Predictor(Brightest(), device=CUDA, max_pixels=12)
    for index in range(3):
        assert (shrinking(solid(index)) == index).all()
        with pk.use_backend("reference"):
            assert (predictor(solid(index)) == index).all()
    assert not graphs


def test_a_model_with_its_own_graph_keeps_it(graphs):
    predictor = Predictor(optimize(Brightest().cuda(), cuda_graphs=True))
    assert [labels[0, 0] for labels in predictor.stream(map(solid, range(4)))] == [0, 1, 2, 0]
    assert graphs == [4]


def test_threads_share_a_graph(predictor, graphs):
    frames, expected = zip(*map(noise, range(12)))
    predictor(frames[0]), predictor(frames[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(predictor, frames)), expected)
    assert graphs == [13]


@pytest.fixture
def folder(tmp_path):
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for seed in range(4):
        for kind, values in zip(("images", "labels"), noise(seed)):
            Image.fromarray(values.astype(np.uint8)).save(tmp_path / kind / f"{seed}.png")
    return tmp_path


def test_segment(predictor, folder, graphs):
    segment.run(predictor, [folder / "images"], folder / "out")
    for seed in range(4):
        assert np.array_equal(Image.open(folder / "out/labels" / f"{seed}.png"), noise(seed)[1])
    assert graphs == [3]


@pytest.mark.parametrize(("scales", "replays"), [((1,), [3]), ((1, 3), [])])
def test_evaluate(scales, replays, folder, graphs, monkeypatch):
    monkeypatch.setattr(models, "load_model", lambda _: Brightest())
    _, report = evaluate.score(
        "weights", [str(folder)], "val", Protocol(scales=scales), CUDA,
        classes=None, class_map=None, precision="float32",
    )  # fmt: skip
    assert (report["protocol"]["pictures"], report["miou"]) == (4, pytest.approx(100))
    assert graphs == replays


def test_bench(graphs):
    found = bench.of_file(str(demo.WEIGHTS), bench.Settings("32x64", 0, "float32", CUDA))
    assert graphs == [1 + len(found.latencies_ms)]
