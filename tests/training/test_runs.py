"""When a run resumes, and what it leaves alone."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision
from PIL import Image

from pano_models import Classes, create_model, save_model
from pano_models.adaptation import adapt
from pano_models.data import open_dataset
from pano_models.evaluation import evaluate
from pano_models.street import CLASSES
from pano_models.training import Data, Machine, Method, Stage, TrainRecipe, fit, loop, train
from support.cases import FOLDER
from support.small_network import Small, same_weights

CPU = Machine("cpu")
ADAPTING = {"recipe": "mpa", "steps": 2, "batch_size": 2, "discriminators.width": 4}


def save_nano(path, seed):
    torch.manual_seed(seed)
    model = create_model("nano", len(CLASSES), width=4)
    model.classes = Classes.named(CLASSES)
    save_model(model, path)
    return path


def mirror(path):
    Image.fromarray(np.array(Image.open(path))[:, ::-1]).save(path)


@pytest.mark.parametrize(
    ("command", "changed", "message"),
    [
        (train, None, "starting weights"),
        (adapt, None, "starting weights"),
        (train, "pinhole/train/images", "labelled pictures"),
        (train, "pinhole/train/labels", "labelled pictures"),
        (train, "pinhole/val/images", "validation pictures"),
        (adapt, "panorama/train/images", "target pictures"),
    ],
)
def test_a_run_whose_inputs_changed_is_not_resumed(command, changed, message, street, tmp_path):
    street = shutil.copytree(street, tmp_path / "street")
    keys = {"weights": save_nano(tmp_path / "start.safetensors", 0), "data": street / "pinhole"}
    keys |= ADAPTING | {"target": street / "panorama"} if command is adapt else {"steps": 1}
    for _ in range(2):
        command(tmp_path / "run", machine=CPU, **keys)
    mirror(street / changed / "00001.png") if changed else save_nano(keys["weights"], 1)
    with pytest.raises(ValueError, match=f"its {message} have changed"):
        command(tmp_path / "run", machine=CPU, **keys)


def test_a_network_that_was_adapted_in_place_resumes_but_another_does_not(street, tmp_path):
    keys = ADAPTING | {"data": street / "pinhole", "target": street / "panorama", "machine": CPU}
    for model in [Small()] * 3:
        adapt(tmp_path, network=model, **keys)
    model.load_state_dict(Small(seed=1).state_dict())
    with pytest.raises(ValueError, match="starting weights"):
        adapt(tmp_path, network=model, **keys)


def test_a_damaged_image_is_named_before_the_first_step(street, tmp_path):
    folder = shutil.copytree(street / "pinhole", tmp_path / "data")
    path = folder / "val/images/00002.png"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"00002\.png"):
        train(tmp_path / "run", network=Small(), machine=CPU, data=folder, steps=1)
    assert not (tmp_path / "run").exists()


def test_a_batch_of_one_asks_for_larger_images(pano, tmp_path):
    command = "train", "--model", "fanet", "--batch-size", 1, "--steps", 1, "--out", tmp_path
    command += "--data", FOLDER / "labels/zero_is_void", "--set", "model_options.depth=18"
    assert "a batch of one needs larger images" in pano(*command)[1]
    assert pano(*command, "--size", "128x256")[0] == 0


@pytest.mark.parametrize("whole_in_eval", [False, True])
def test_a_frozen_encoder_stays_frozen(street, tmp_path, whole_in_eval):
    model = Small().train(not whole_in_eval)
    model.encoder.eval().requires_grad_(False)
    before = {key: each.clone() for key, each in model.state_dict().items()}
    evaluate(model, open_dataset(street / "pinhole", "val"))
    assert not any(part.training for part in model.encoder.modules())
    train(tmp_path, network=model, machine=CPU, data=street / "pinhole", steps=3, val_every=1)
    for key, each in model.state_dict().items():
        assert torch.equal(each, before[key]) == key.startswith("encoder."), key


class Rival(Method):
    """Has an optimiser of its own, whose gradient is 1."""

    def build(self, model, heads):
        self.value = torch.nn.Parameter(torch.zeros(()))

    def optimiser(self, context):
        return torch.optim.SGD(self.parameters(), 1.0)

    def losses(self, step):
        return {"own": 1 * self.value, "model": 1e-3 * step.source.heads.main.float().mean()}


@pytest.fixture
def in_float16(monkeypatch, street):
    """On the CPU, with a scale that doubles every second step."""

    def launch(machine, precision):
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
        return Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))

    def run(out):
        schedule = TrainRecipe(optimiser={"schedule": "constant"})
        stage = Stage("s", 5, [Rival()], 1, schedule.optimiser)
        data = Data(open_dataset(street / "pinhole"))
        fit(Small(), [stage], data, schedule, out, Machine("cpu", save_every=1))
        return safetensors.torch.load_file(out / "checkpoint.safetensors")

    monkeypatch.setattr(Machine, "launch", launch)
    return run


def test_optimisers_share_one_scale_a_step_which_a_checkpoint_keeps(
    in_float16, tmp_path, monkeypatch
):
    unbroken, save = in_float16(tmp_path / "whole"), loop.RunFolder.save
    assert unbroken["run/methods.0.value"] == -5
    assert unbroken["run/scaler.scale"] == 4 * 2**2

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.RunFolder, "save", save_and_stop)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            in_float16(tmp_path / "broken")
    assert same_weights(in_float16(tmp_path / "broken"), unbroken)


def test_a_script_without_a_main_guard_may_use_workers(street, tmp_path, run_python):
    (tmp_path / "script.py").write_text(
        "from pano_models.training import Machine, train\n"
        f"train({str(tmp_path / 'run')!r}, model='nano', data={str(street / 'pinhole')!r}, "
        "steps=1, machine=Machine('cpu', workers=1))\n"
    )
    result = run_python(
        f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r}, None, '__main__')"
    )
    assert result.returncode == 0, result.stderr
