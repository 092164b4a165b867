"""The `pano` command: its rate beside the bare model's, and how soon it starts."""

import functools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from harness.measure import Run
from pano_kernels.geometry import Cylinder
from pano_models import create_model, optimize, save_model
from pano_models.io import images, videos
from pano_models.street import Street, render

FRAMES = 12


def a_run(case, count, who="ours"):
    run = Run(case, "cpu", count, "float32", "nhwc", False, who)
    return pytest.param(run, id=f"{run.work}-{who}")


def timed(benchmark, run, function):
    benchmark.group = run.work
    benchmark.pedantic(function, rounds=3, warmup_rounds=1)
    benchmark.extra_info.update(run._asdict())


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """400×2048 JPEGs with a sensor's noise, which makes them as slow to code as real ones."""
    folder, rng = tmp_path_factory.mktemp("street"), np.random.default_rng(0)
    clean = images.as_image(render(Street(0), Cylinder(1024, 200))[0][None]).resize((2048, 400))
    noisy = (np.asarray(clean) + rng.normal(0, 3, (400, 2048, 3))).clip(0, 255).astype(np.uint8)
    (folder / "folder").mkdir()
    with videos.open_writer(folder / "video.mp4", 10) as add:
        for index in range(FRAMES):
            add(frame := np.roll(noisy, 8 * index, 1))
            Image.fromarray(frame).save(folder / "folder" / f"{index}.jpg", quality=90)
    return folder


@pytest.mark.parametrize(
    "run",
    [
        a_run(f"segment-{source}-{name}{outputs}", FRAMES, who)
        for name, outputs in (("trans4pass_tiny", ""), ("enet", ""), ("enet", "-labels"))
        for source in ("folder", "video")
        for who in ("ours", "model")
    ],
)
def test_segment_once_loaded(benchmark, run, street, tmp_path):
    from pano_models import cli
    from pano_models.pipeline import models

    _, source, name, *labels_alone = run.case.split("-")
    torch.manual_seed(0)
    model = optimize(create_model(name))
    if run.who == "model":
        x = model.preprocessing(images.as_batch(Image.open(street / "folder" / "0.jpg")))
        return timed(benchmark, run, lambda: [model.predict(x).shape for _ in range(FRAMES)])
    words = [
        "segment",
        str(next(street.glob(f"{source}*"))),
        "--weights=loaded",
        f"--out={tmp_path}",
        *(["--no-overlays"] if labels_alone else []),
    ]
    with mock.patch.object(models, "opened", return_value=model):
        timed(benchmark, run, functools.partial(cli.app, words, standalone_mode=False))
    assert len(list(tmp_path.glob("labels/**/*.png"))) == FRAMES
    return None


@pytest.mark.parametrize("run", [a_run("import", 1)])
def test_importing_after_torch(benchmark, run):
    """Each round is a new process, which has imported torch before the clock starts."""
    code = "import torch; print(flush=True); input(); import pano_kernels; print(flush=True)"
    started = []

    def start():
        started.append(
            subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, bufsize=0)
        )
        started[-1].stdout.readline()

    def go_on():
        started[-1].stdin.write(b"\n")
        assert started[-1].stdout.readline()

    benchmark.group = run.work
    benchmark.pedantic(go_on, setup=start, teardown=lambda: started[-1].communicate(), rounds=5)
    benchmark.extra_info.update(run._asdict())


@pytest.mark.parametrize("run", [a_run("help", 1), a_run("first-image", 1)])
def test_a_whole_process(benchmark, run, street, tmp_path):
    words = ["--help"]
    if run.case != "help":
        save_model(create_model("trans4pass_tiny"), weights := tmp_path / "model.safetensors")
        words = ["segment", street / "folder" / "0.jpg", "--weights", weights, "--out", tmp_path]
    command = [Path(sys.executable).with_name("pano"), *words]
    timed(
        benchmark, run, functools.partial(subprocess.run, command, check=True, capture_output=True)
    )
