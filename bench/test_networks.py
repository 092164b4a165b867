import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.measure import Run, measure, runs
from harness.network_cases import MODULES, NETWORKS
from pano_models import save_model


@pytest.mark.parametrize(
    ("case", "run"),
    [*runs(MODULES | NETWORKS, "cpu", layouts=["nhwc"]), *runs(NETWORKS, "cuda", layouts=["nhwc"])],
)
def test_network(benchmark, case, run):
    measure(benchmark, case, run)


@pytest.mark.parametrize("count", [1, 10], ids=lambda count: f"cpu-b{count}")
def test_command(benchmark, count, tmp_path):
    """`pano segment` on 400×2048 JPEGs, from the start of the process to its end."""
    save_model(NETWORKS["trans4pass_tiny"].module, tmp_path / "model.safetensors")
    coarse = np.random.default_rng(0).integers(256, size=(count, 25, 128, 3), dtype=np.uint8)
    for index, each in enumerate(coarse):
        Image.fromarray(each).resize((2048, 400)).save(tmp_path / f"{index}.jpg")
    command = [Path(sys.executable).with_name("pano"), "segment", tmp_path, "--device", "cpu"]
    command += ["--weights", tmp_path, "--out", tmp_path / "out"]
    run = Run("pano segment", "cpu", count, "float32", "nhwc", False, "ours")
    benchmark.group = run.work
    benchmark.pedantic(
        subprocess.run, (command,), {"check": True, "capture_output": True}, rounds=3
    )
    benchmark.extra_info.update(run._asdict())
