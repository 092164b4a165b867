"""Files of each format version open in every release. Never regenerate those in tests/stored/."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pano_models import load_model
from support import lively

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(
    ("name", "key"), [("model.safetensors", "model"), ("run/checkpoint.safetensors", "checkpoint")]
)
def test_weights_give_what_they_gave(name, key):
    model, then = (
        load_model(STORED / name),
        safetensors.torch.load_file(STORED / "outputs.safetensors"),
    )
    assert model.classes.names[:2] == ("road", "sidewalk")
    assert lively.error(model(model.preprocessing(then["picture"])), then[key]) < 1e-4


@pytest.mark.parametrize(("suffix", "version"), [("", 1), ("-2", 2)])
def test_a_broken_off_run_resumes_to_where_it_would_have_ended(
    suffix, version, pano, tmp_path, monkeypatch
):
    run = f"run{suffix}"
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    with safetensors.safe_open(f"{run}/checkpoint.safetensors", "pt") as file:
        position = json.loads(file.metadata()["pano_run"])
    assert (position["version"], position["step"]) == (version, 3)
    status, said = pano("train", "--recipe", "recipe.yaml", "--out", run, "--device", "cpu")
    assert status == 0, said
    resumed, unbroken, broken = (
        torch.nn.utils.parameters_to_vector(load_model(each).parameters())
        for each in (
            f"{run}/model.safetensors",
            f"model{suffix}.safetensors",
            STORED / run / "checkpoint.safetensors",
        )
    )
    assert (resumed - unbroken).norm() < 0.05 * (broken - unbroken).norm()
