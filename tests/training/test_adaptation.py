"""Whole adaptation runs."""

import functools
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from pano_models import Classes, create_model, load_model, save_model
from pano_models.adaptation import adapt
from pano_models.data import open_dataset
from pano_models.evaluation import evaluate
from pano_models.street import CLASSES
from pano_models.training import Machine, loop, train
from support.small_network import Small, same_weights

QUICK = {
    "steps": 6,
    "batch_size": 2,
    "prototype_every": 4,
    "region_width": 8,
    "threshold": 0.1,
    "discriminators.width": 4,
}


@pytest.fixture(scope="module")
def run(street, tmp_path_factory):
    trained = Small()
    train(
        tmp_path_factory.mktemp("source"),
        network=trained,
        machine=Machine("cpu"),
        data=street / "pinhole",
        steps=40,
        **{"optimiser.lr": 0.02},
    )

    def run(recipe, out=None, **changes):
        model = Small()
        model.load_state_dict(trained.state_dict())
        changes = QUICK | {"data": street / "pinhole", "target": street / "panorama"} | changes
        scores = adapt(
            out or tmp_path_factory.mktemp("run"),
            recipe,
            network=model,
            machine=Machine("cpu", save_every=1),
            **changes,
        )
        return model.state_dict(), scores

    run.usual = functools.cache(lambda recipe: run(recipe)[0])
    return run


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        *(
            ("p2pda", f"factors.{name}")
            for name in ("sdam", "second_level", "adam", "fcdam", "self_training")
        ),
        ("p2pda", "discriminators.lr"),
        *(("mpa", f"factors.{name}") for name in ("sdam", "pseudo_labels", "mpa")),
        ("mpa", "prototype_momentum"),
    ],
)
def test_every_loss_reaches_the_weights(run, recipe, key):
    assert not torch.equal(
        run(recipe, **{key: 0})[0]["encoder.0.0.weight"], run.usual(recipe)["encoder.0.0.weight"]
    )


@pytest.mark.parametrize("recipe", ["p2pda", "mpa"])
def test_target_labels_change_nothing(run, street, tmp_path, recipe):
    shutil.copytree(street / "panorama", tmp_path / "target")
    for path in (tmp_path / "target/train/labels").iterdir():
        path.write_text("no image")
    for path in (tmp_path / "target/val/labels").iterdir():
        Image.fromarray(np.array(Image.open(path))[::-1]).save(path)
    weights, scores = run(recipe, target=tmp_path / "target", val=tmp_path / "target")
    assert same_weights(weights, run.usual(recipe))
    assert [each["stage"] for each in scores][:2] == [
        "before",
        "alignment" if recipe == "p2pda" else "warm-up",
    ]


@pytest.mark.parametrize("recipe", ["p2pda", "mpa"])
def test_a_run_that_is_stopped_after_every_step_ends_the_same(run, tmp_path, monkeypatch, recipe):
    expected, save, stops = run.usual(recipe), loop.RunFolder.save, 0

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.RunFolder, "save", save_and_stop)
    while not (tmp_path / "model.safetensors").exists():
        try:
            weights, _ = run(recipe, tmp_path)
        except KeyboardInterrupt:
            stops += 1
    assert stops == 6
    assert same_weights(weights, expected)


def test_pseudo_labels_keep_at_least_half_of_the_pixels(run, tmp_path):
    run("mpa", tmp_path)
    labels = np.array([Image.open(path) for path in (tmp_path / "stage-1").glob("*.png")])
    assert labels.shape == (12, 24, 120)
    assert 0.49 < (labels != 255).mean() < 1


def test_chosen_modules_get_all_the_steps(run, street):
    def stages(*modules):
        _, scores = run("p2pda", modules=modules, val=street / "panorama")
        return [(each["stage"], each["step"]) for each in scores[1:]]

    assert stages("sdam") == [("alignment", 4), ("confidence", 6)]
    assert stages("self-training") == [("self-training", 6)]
    assert stages("source")[-1] == ("self-training", 6)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("p2pda", {"modules": ["mpa"]}, "no stage of this recipe has mpa"),
        ("mpa", {"modules": ["mpa"]}, "mpa needs pseudo-labels"),
        ("p2pda", {"steps": 2}, "among 3 stages"),
        ("p2pda", {"stages.alignment.methods": ["sdm"]}, "stages.alignment.methods.0"),
        ("p2pda", {"optimiser.schedule": "plateau"}, "target's labels"),
    ],
)
def test_errors(run, recipe, changes, message):
    with pytest.raises(ValueError, match=message):
        run(recipe, **changes)


@pytest.mark.parametrize(
    ("name", "recipe"), [("fanet", "p2pda-published"), ("trans4pass_tiny", "mpa-published")]
)
@pytest.mark.release
def test_the_command_runs_the_published_recipes(pano, street, tmp_path, name, recipe):
    model = create_model(name, len(CLASSES))
    model.classes = Classes.named(CLASSES)
    save_model(model, tmp_path / "source.safetensors")
    smaller = (
        "loss.class_weights=data",
        "val_size=",
        "region_width=8",
        "discriminators.width=4",
        "pseudo_label_scales=[1]",
    )
    code, output = pano(
        "adapt",
        "--weights",
        tmp_path / "source.safetensors",
        "--recipe",
        recipe,
        "--out",
        tmp_path / "run",
        "--device",
        "cpu",
        "--data",
        street / "pinhole",
        "--target",
        street / "panorama/val/images",
        "--val",
        street / "panorama",
        "--steps",
        "3",
        "--size",
        "32x48",
        "--target-size",
        "32x96",
        *(f"--set={each}" for each in smaller),
    )
    assert code == 0, output
    assert "before, step 0: mIoU" in output
    assert not same_weights(
        load_model(tmp_path / "run/model.safetensors").state_dict(), model.state_dict()
    )


TWO_PROCESSES = """
import os, sys, safetensors.torch
from pano_models.adaptation import adapt, prototypes
from pano_models.training import Machine
from support.small_network import Small

street, out, rank = sys.argv[1], sys.argv[2], os.environ["RANK"]
finished, after_step = {{}}, prototypes.Prototypes.after_step

def watch(self, *arguments):
    after_step(self, *arguments)
    finished.update(memory=self.memory, own=self._latest, recent=self.recent)

prototypes.Prototypes.after_step = watch
model = Small(seed=0)
scores = adapt(
    out + "/run", "mpa", network=model, machine=Machine("cpu"), data=street + "/pinhole",
    target=street + "/panorama", val=street + "/panorama", **{quick},
)
finished["miou"] = model.main.bias.new_tensor(scores[-1]["miou"])
finished["weight"] = model.main.weight.detach().flatten()
safetensors.torch.save_file(finished, f"{{out}}/{{rank}}.safetensors")
"""


@pytest.mark.release
def test_two_processes_share_gradients_prototypes_and_scores(street, tmp_path):
    (tmp_path / "script.py").write_text(TWO_PROCESSES.format(quick=QUICK))
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [*command, tmp_path / "script.py", street, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    first, second = (
        safetensors.torch.load_file(tmp_path / f"{rank}.safetensors") for rank in (0, 1)
    )
    assert not torch.equal(first["own"], second["own"])
    torch.testing.assert_close(
        first["recent"], first["own"] + second["own"]
    )  # one step after an update
    assert all(torch.equal(first[key], second[key]) for key in ("memory", "weight", "miou"))
    model = Small()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "run/model.safetensors"))
    assert evaluate(model, open_dataset(street / "panorama", "val")).whole["miou"] == pytest.approx(
        first["miou"].item(), abs=0.01
    )
