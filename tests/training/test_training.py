import json
import os
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pano_models import Classes, create_model, load_model
from pano_models.adaptation import AdaptRecipe
from pano_models.data import open_dataset
from pano_models.training import (
    Data,
    Machine,
    Method,
    Stage,
    Step,
    Supervised,
    TrainRecipe,
    fit,
    optimisation,
    settings,
    train,
)
from pano_models.training.batches import Batch
from pano_models.training.initialization import with_classes
from pano_models.training.method import View
from pano_models.training.settings import Loss, Optimiser
from support.small_network import Small, same_weights

CPU = Machine("cpu")


def weights_of(run):
    return safetensors.torch.load_file(run / "model.safetensors")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_learns_and_draws_its_curves(street, tmp_path, precision):
    changes = {
        "data": street / "pinhole",
        "steps": 60,
        "optimiser.lr": 0.02,
        "precision": precision,
        "val_every": 1000,
    }
    (scores,) = train(tmp_path, network=Small(), machine=CPU, **changes)
    assert scores["pixel_accuracy"] > 60
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss/labels", "loss/labels_aux"):
        assert events.Scalars(name)[-1].value < 0.7 * events.Scalars(name)[0].value
    assert events.Images("source")
    assert json.loads((tmp_path / "scores.json").read_text()) == [scores]


def test_a_killed_command_resumes_to_the_same_weights(pano, street, tmp_path):
    arguments = [
        "train",
        "--model",
        "enet",
        "--data",
        street / "pinhole",
        "--steps",
        "24",
        "--batch-size",
        "2",
        "--device",
        "cpu",
    ]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [
        sys.executable,
        "-m",
        "pano_models",
        *arguments,
        "--out",
        tmp_path / "killed",
        "--save-every",
        "2",
    ]
    with subprocess.Popen(command, env=os.environ | threads) as process:
        while not (tmp_path / "killed/checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        rival = pano(*arguments, "--out", tmp_path / "killed")[1]
        process.send_signal(signal.SIGKILL)
    assert "another process" in rival
    assert not (tmp_path / "killed/model.safetensors").exists()
    assert load_model(tmp_path / "killed/checkpoint.safetensors").classes.names[0] == "road"
    for name in ("killed", "whole"):
        assert pano(*arguments, "--out", tmp_path / name)[0] == 0
    assert same_weights(weights_of(tmp_path / "killed"), weights_of(tmp_path / "whole"))


def test_a_folder_with_anything_else_is_left_alone(street, tmp_path):
    def run(out, **changes):
        train(out, network=Small(), machine=CPU, data=street / "pinhole", steps=2, **changes)
        return {each.name: each.read_bytes() for each in out.glob("*.*")}

    before = run(tmp_path / "run")
    with pytest.raises(ValueError, match=r"recipe\.seed is 0 there and 1 here"):
        run(tmp_path / "run", seed=1)
    assert run(tmp_path / "run") == before
    with pytest.raises(ValueError, match="holds other files"):
        run(tmp_path)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(street, tmp_path):
    class Spoiling(Method):
        def losses(self, step):
            return {"spoilt": step.source.heads.main.sum() * (torch.nan if step.number == 5 else 0)}

    with pytest.raises(ValueError, match=r"not finite at step 6.*last good state"):
        fit(
            Small(),
            [Stage("s", 9, [Spoiling()])],
            Data(open_dataset(street / "pinhole")),
            TrainRecipe(),
            tmp_path,
            Machine("cpu", save_every=2),
        )
    with safetensors.safe_open(tmp_path / "checkpoint.safetensors", "pt") as file:
        assert json.loads(file.metadata()["pano_run"])["step"] == 4
        assert file.get_tensor("main.weight").isfinite().all()
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("name", settings.shipped())
def test_shipped_recipes_load(name):
    adapts = name.startswith(("p2pda", "mpa"))
    recipe = settings.load(AdaptRecipe if adapts else TrainRecipe, name, {"seed": "7"})
    assert recipe.seed == 7
    assert adapts or recipe.model is None or create_model(recipe.model).architecture


def test_flags_overrule_a_recipe_which_overrules_its_base(pano, street, tmp_path):
    (tmp_path / "r.yaml").write_bytes(
        "\ufeffextends: enet-fine-tune\r\nsteps: 9\r\nval_size:\r\n"
        "optimiser: {lr: 1e-5, patience: 5}\r\n".encode()
    )
    command = (
        "train",
        "--recipe",
        tmp_path / "r.yaml",
        "--data",
        street / "pinhole",
        "--out",
        tmp_path / "run",
        "--device",
        "cpu",
    )
    assert (
        pano(*command, "--steps", "1", "--size", "16x24", "--set", "optimiser.patience=1")[0] == 0
    )
    recipe = json.loads((tmp_path / "run/settings.json").read_text())["recipe"]
    assert (recipe["model"], recipe["steps"], recipe["augment"]["size"]) == ("enet", 1, [16, 24])
    assert [recipe["optimiser"][key] for key in ("lr", "patience", "schedule")] == [
        1e-5,
        1,
        "plateau",
    ]
    assert (
        "optimiser.rate: there is no such setting" in pano(*command, "--set", "optimiser.rate=1")[1]
    )
    assert (
        "needs --data and --steps" in pano("train", "--model", "enet", "--out", tmp_path / "x")[1]
    )


@pytest.mark.parametrize("name", ["enet", "fanet"])
def test_fine_tuning_keeps_the_classes_that_it_knows(name, no_grad):
    trained = create_model(name, 4).eval()
    trained.classes = Classes.named(["road", "car", "sky"], void_output=0)
    model, x = with_classes(trained, ("sky", "boat", "road")).eval(), torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(model(x)[:, [0, 2]], trained(x)[:, [3, 1]])


def test_a_trained_fanet_does_not_depend_on_the_images_size(street, tmp_path):
    train(
        tmp_path,
        model="fanet",
        machine=CPU,
        data=street / "pinhole",
        steps=1,
        **{"model_options.depth": 18},
    )
    layer, x = load_model(tmp_path / "model.safetensors").attention[0], torch.randn(1, 64, 4, 6)
    torch.testing.assert_close(layer(x.repeat(1, 1, 3, 5))[..., :4, :6], layer(x))


def test_schedules():
    plateau, waiting = optimisation.Plateau(), Optimiser(schedule="plateau")
    factors = []
    for score in (10, 20, 19, 20, 21, 5, 5):
        plateau.update(score, patience=1)
        factors.append(optimisation.rate_factor(waiting, 0, 9, plateau))
    assert factors == pytest.approx([1, 1, 1, 0.1, 0.1, 0.1, 0.01])
    assert optimisation.rate_factor(Optimiser(stop_at=0.8), 50, 100, plateau) == pytest.approx(
        0.6**0.9
    )
    assert (
        optimisation.rate_factor(Optimiser(schedule="constant", warm_up=0.1), 4, 100, plateau)
        == 0.5
    )


def test_the_focal_and_hard_pixel_losses():
    model = Small(3)
    model.neck[1].p = 0
    model.main.bias.data[0] = 1.6
    model.main.weight.data *= 3
    batch = Batch(
        torch.randint(256, (1, 3, 300, 500), dtype=torch.uint8),
        torch.zeros(1, 300, 500, dtype=torch.uint8),
    )
    step = Step(model, 0, View(model, batch, []), None)
    each = F.cross_entropy(
        model(model.preprocessing(batch.images)), batch.labels.long(), reduction="none"
    ).flatten()
    bound = min(each.sort(descending=True).values[99_999], -torch.tensor(0.7).log())
    expected = {
        "focal": 0.5 * (1 - (-each.mean()).exp()) ** 2 * each.mean(),
        "hard_pixels": each[each >= bound].mean(),
    }
    assert expected["hard_pixels"] > 1.01 * each.mean()
    for name, value in expected.items():
        torch.testing.assert_close(
            Supervised(Loss(name=name), [1] * 3).losses(step)["labels"], value, rtol=1e-3, atol=0
        )
