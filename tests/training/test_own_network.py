"""A user's own network, registered by decorator or by entry point, through every command."""

import copy
import json
import sys
from typing import Literal

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import pano_models
from pano_models import (
    Classes,
    Heads,
    create_model,
    list_models,
    load_model,
    register_model,
    save_model,
)
from pano_models.networks import registry
from pano_models.street import CLASSES
from pano_models.training import Machine, TrainRecipe, loop, train
from pano_models.training.initialization import with_classes
from support.small_network import Small, same_weights

PLUGIN = """
import pano_models
from torch import nn

class Net(pano_models.Segmenter):
    def __init__(
        self, num_classes, widths=(4, 8), dropout: float = 0.0, act="relu", bias: bool = True
    ):
        super().__init__(num_classes)
        first, second = widths + ()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, first, 3, 2, 1, bias=bias), nn.BatchNorm2d(first),
            {"relu": nn.ReLU, "gelu": nn.GELU}[act](), nn.Conv2d(first, second, 3, 2, 1),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Conv2d(second, num_classes, 1))

    def run(self, x, aux):
        feature = self.encoder(x)
        return pano_models.Heads(self.head(feature), None, feature, feature)
"""


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_BUILDERS", {})
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("my_plugin", "broken_plugin"):
        sys.modules.pop(name, None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def package(name, source, **points):
        (info := tmp_path / name / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        lines = (f"{key} = {value}\n" for key, value in points.items())
        (info / "entry_points.txt").write_text("[pano_models.networks]\n" + "".join(lines))
        (info.parent / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    return package


def define(source=PLUGIN):
    """As a notebook's cell does."""
    exec(source, names := {"__name__": "__main__"})
    return names["Net"]


def description(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["pano_kernels"])


def test_a_plugin_serves_every_command(install, pano, street):
    pytest.importorskip("onnxscript")
    install("my_plugin", PLUGIN, mine="my_plugin:Net")
    install("broken_plugin", "raise SystemError('no driver')", broken="broken_plugin:Net")
    assert {"mine", "broken", "enet"} <= set(list_models())
    assert not {"my_plugin", "broken_plugin"} & set(sys.modules)
    data, run = ("--data", street / "pinhole"), ("--steps", 4, "--batch-size", 2, "--device", "cpu")
    options = "model_options={widths: [4, 6], dropout: 0.1, act: gelu, bias: false}"
    weights = "--weights", "adapted/model.safetensors"
    image = street / "panorama/val/images/00000.png"
    for command in (
        ("train", "--model", "mine", "--set", options, "--out", "run", *data, *run),
        (
            "adapt",
            "--weights",
            "run/model.safetensors",
            "--target",
            street / "panorama",
            "--out",
            "adapted",
            *data,
            *run,
        ),
        ("evaluate", *weights, *data),
        ("segment", image, *weights, "--out", "ours"),
        ("export", *weights, "--size", "24x120", "--out", "mine.onnx", "--no-engine"),
        ("segment", image, "--weights", "mine.onnx", "--out", "exported"),
        ("bench", weights[1], "--size", "24x120", "--seconds", 0),
    ):
        status, said = pano(*command)
        assert status == 0, said
        assert "unoptimized" not in said
    stored = description(weights[1])
    assert stored["architecture"] == "mine"
    assert stored["options"] == {"widths": [4, 6], "dropout": 0.1, "act": "gelu", "bias": False}
    ours, exported = (
        np.array(Image.open(f"{each}/labels/00000.png")) for each in ("ours", "exported")
    )
    assert (ours == exported).mean() > 0.99
    assert "broken_plugin" not in sys.modules
    with pytest.raises(ValueError, match=r"broken_plugin:Net.*failed to load.*no driver"):
        create_model("broken")


def test_a_plugin_may_use_the_decorator_or_be_built_directly(install):
    decorated = (
        "\n@pano_models.register_model\ndef wide(num_classes):\n    return Net(num_classes, (8, 8))"
    )
    install(
        "my_plugin", PLUGIN + decorated, mine="my_plugin:Net", wide="my_plugin", odd="my_plugin:nn"
    )
    assert create_model("wide", 3).encoder[0].out_channels == 8
    save_model(sys.modules["my_plugin"].Net(3, act="gelu"), "m.safetensors")
    assert isinstance(load_model("m.safetensors").encoder[2], nn.GELU)
    with pytest.raises(ValueError, match="no class or factory"):
        create_model("odd")


def test_an_instance_is_saved_with_the_options_that_built_it():
    net = register_model(define())

    @register_model("made")
    def factory(*, depth: Literal[1, 2], num_classes=19, **others):
        return net(num_classes, (4, 4 * depth), **others)

    defaults = {"dropout": 0.0, "act": "relu", "bias": True}
    for model, name, options in (
        (copy.deepcopy(net(5, (6, 2))), "Net", {"widths": [6, 2], **defaults}),
        (factory(num_classes=5, depth=2, act="gelu"), "made", {"depth": 2, "act": "gelu"}),
        (create_model("made", 5, depth=1), "made", {"depth": 1}),
    ):
        save_model(model, "m.safetensors")
        stored = description("m.safetensors")
        assert (stored["architecture"], stored["options"]) == (name, options)
        assert same_weights(load_model("m.safetensors").state_dict(), model.state_dict())
    for options, message in (({}, "needs the option depth"), ({"depth": 3}, "Literal")):
        with pytest.raises(ValueError, match=message):
            create_model("made", **options)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    net = register_model("mine")(define())
    changed = net(3)
    changed.head = nn.Conv2d(8, 3, 3)
    for model, message in (
        (Small(), "not registered.*register_model"),
        (type("Derived", (net,), {})(3), "not registered"),
        (net(3, bias=torch.tensor(1)), "cannot take bias=<Tensor>"),
        (changed, "do not fit mine"),
    ):
        with pytest.raises(ValueError, match=message):
            save_model(model, "m.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "gone"}, "no model 'gone'.*register_model.*pano_models.networks"),
        ({"architecture": "my_plugin:Net"}, "no model"),
        ({"architecture": None}, "damaged"),
        ({"options": []}, "damaged"),
        ({"options": {"depth": 3}}, "cannot take depth=3; it takes widths"),
        ({"options": {"num_classes": 3}}, "cannot take num_classes"),
        ({"options": {"dropout": "half"}}, "it takes dropout: float"),
        ({"options": {"dropout": float("nan")}}, "finite"),
        ({"options": {"act": "tanh"}}, "cannot be built.*tanh"),
    ],
)
def test_a_file_gives_only_a_name_and_checked_options(change, message, install):
    install("my_plugin", PLUGIN)
    save_model(model := register_model("mine")(define())(3), "m.safetensors")
    metadata = {"pano_kernels": json.dumps(description("m.safetensors") | change)}
    safetensors.torch.save_file(model.state_dict(), "m.safetensors", metadata)
    with pytest.raises(ValueError, match=message):
        load_model("m.safetensors")
    assert "my_plugin" not in sys.modules


def test_clashes_are_refused_but_a_cell_may_run_again(install):
    old = register_model("mine")(define())(3)
    assert isinstance(create_model("mine"), type(old))
    again = register_model("mine")(define())
    assert isinstance(create_model("mine"), again)
    assert old.architecture[0] == "mine"
    install("my_plugin", PLUGIN, taken="my_plugin:Net", twice="my_plugin:Net", enet="my_plugin:Net")
    install("broken_plugin", "", twice="broken_plugin:Net")
    for name in ("mine", "enet", "taken"):
        with pytest.raises(ValueError, match="already names"):
            register_model(name)(Small)
    with pytest.raises(ValueError, match="both claim 'twice'"):
        create_model("twice")
    with pytest.warns(UserWarning, match="'enet' is ignored"):
        assert list_models().count("enet") == 1
    for wrong in (nn.Conv2d, Small()):
        with pytest.raises(TypeError, match="register_model takes"):
            register_model(wrong)
    register_model("plain")(lambda num_classes: nn.Conv2d(3, num_classes, 1))
    with pytest.raises(ValueError, match=r"must give a pano_models\.Segmenter"):
        create_model("plain")


def test_a_recipes_options_get_their_types():
    register_model("mine")(lambda num_classes, variant="34", **others: Small(num_classes))
    written = {"variant": "50", "rate": "1e-3", "on": "True", "sizes": ["1", "inf"], "no": None}
    found = TrainRecipe(model="mine", model_options=written).model_options
    assert found == {"variant": "50", "rate": 0.001, "on": True, "sizes": [1, "inf"], "no": None}


def test_a_run_resumes_exactly(street, monkeypatch):
    register_model("mine")(define())
    recipe = {"model": "mine", "model_options": {"widths": (4, 6), "dropout": 0.5}, "steps": 4}
    recipe |= {"data": street / "pinhole", "batch_size": 2, "machine": Machine("cpu", 0, 2)}
    train("whole", **recipe)
    save = loop.RunFolder.save
    with monkeypatch.context() as patch:
        patch.setattr(loop.RunFolder, "save", lambda *given: (save(*given), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            train("broken", **recipe)
    train("broken", **recipe)
    whole, resumed = (load_model(f"{each}/model.safetensors") for each in ("whole", "broken"))
    assert same_weights(whole.state_dict(), resumed.state_dict())


def test_fine_tuning_keeps_the_classes_that_it_knows(street):
    @register_model
    class Refining(pano_models.Segmenter):
        def __init__(self, classes):
            super().__init__(classes)
            rate = torch.linspace(0, 0.1, 2)[1].item()  # as timm's do, which meta tensors cannot
            self.head = nn.Sequential(nn.Dropout(rate), nn.Conv2d(3, classes, 1))
            self.refine = nn.Conv2d(classes, classes, 1, bias=False)

        def run(self, x, aux):
            return Heads(self.refine(self.head(x)), None, x, x)

    model = Refining(2)
    model.classes = Classes.named(["sky", "yeti"])
    widened = with_classes(model, tuple(CLASSES))
    assert torch.equal(widened.head[1].weight[CLASSES.index("sky")], model.head[1].weight[0])
    random_state = torch.get_rng_state()
    save_model(model, "m.safetensors")
    assert torch.equal(torch.get_rng_state(), random_state)
    train("run", weights="m.safetensors", data=street / "pinhole", steps=2, batch_size=2)
    assert load_model("run/model.safetensors").classes.names == tuple(CLASSES)


def test_the_command_says_once_that_it_cannot_optimize(pano, street):
    branching = PLUGIN.replace("self.encoder(x)", "self.encoder(x if x.sum().item() else -x)")
    save_model(register_model(define(branching))(9), "m.safetensors")
    status, said = pano(
        "segment", street / "panorama/val", "--weights", "m.safetensors", "--out", "out"
    )
    assert (status, said.count("pano: Net runs unoptimized")) == (0, 1)
