"""Our weights file, and files that are not what they should be."""

import json
import pathlib

import pytest
import safetensors
import safetensors.torch
import torch
from PIL import Image

from pano_models import Classes, Preprocessing, create_model, load_model, save_model
from support.published import saved
from support.stored_names import fingerprints

# As release 0.1.0 wrote it. Every later release must read this.
VERSION_1 = {
    "version": 1,
    "architecture": "enet",
    "options": {},
    "classes": {"names": ["road", "straße"], "palette": [[1, 2, 3], [4, 5, 6]], "void_output": 0},
    "preprocessing": {"mean": [0.1, 0.2, 0.3], "std": [1.0, 2.0, 3.0]},
}


def written(folder, description):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(
        create_model("enet", 3).state_dict(), path, {"pano_kernels": json.dumps(description)}
    )
    return path


def test_version_1_reads_and_writes(tmp_path):
    model = load_model(written(tmp_path, VERSION_1))
    assert model.classes == Classes(("road", "straße"), ((1, 2, 3), (4, 5, 6)), 0)
    assert model.preprocessing == Preprocessing((0.1, 0.2, 0.3), (1, 2, 3))
    save_model(model, tmp_path / "again")
    with safetensors.safe_open(tmp_path / "again", "pt") as file:
        assert json.loads(file.metadata()["pano_kernels"]) == VERSION_1


def test_version_1_tensor_names_still_fit():
    """A stored file names each tensor, so renaming or reshaping one needs a migration."""
    assert fingerprints() == json.loads(
        pathlib.Path(__file__).with_name("version_1_names.json").read_text()
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trans4pass_plus_tiny", {}),
        ("danet", {"stride": 8, "aux": False}),
        ("fanet", {"depth": 18}),
    ],
)
def test_round_trip(name, options, tmp_path, no_grad):
    model, x = (
        create_model(name, 7, **options).to(memory_format=torch.channels_last).eval(),
        torch.randn(1, 3, 33, 40),
    )
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path)
    assert not loaded.training
    assert (loaded.architecture, loaded.preprocessing) == (model.architecture, model.preprocessing)
    torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4 * model(x).abs().max())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = written(tmp_path, VERSION_1)
    before, model = path.read_bytes(), create_model("enet", 4)

    def fill_the_disk(file, content):
        file.write_text("half")
        raise OSError("no space")

    monkeypatch.setattr(pathlib.Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        save_model(model, path)
    model.classes = Classes.named(["a", "b"])
    with pytest.raises(ValueError, match=r"with 2 class names.*classifier\.weight"):
        save_model(model, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade"),
        ({"architecture": "erfnet"}, "do not fit erfnet"),
        ({"options": {"pretrained_encoder": True}}, "cannot take pretrained_encoder"),
        ({"classes": {"names": ["a"]}}, "description is damaged"),
        (
            {"classes": {**VERSION_1["classes"], "palette": [[0, 0, 256]] * 2}},
            "palette needs 2 colours",
        ),
        ({"preprocessing": {"mean": [0, 0, 0], "std": [1, 0, 1]}}, "positive stds"),
    ],
)
def test_wrong_descriptions(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(written(tmp_path, VERSION_1 | change))


def test_damaged_files(tmp_path):
    ours, theirs = written(tmp_path, VERSION_1), saved({"a": torch.ones(999)}, tmp_path)
    for content, message in (
        (ours.read_bytes()[:-9], "damaged safetensors"),
        (theirs.read_bytes()[:-99], "cut short"),
        (b"", "cut short"),
        (b"<html>Quota exceeded</html>", "neither a safetensors file"),
    ):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load_model(tmp_path / "file")


@pytest.mark.parametrize(
    ("content", "message"),
    [([1], "no state dict"), ({"a": torch.ones(1)}, "are none of trans4pass")],
)
def test_other_contents(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(saved(content, tmp_path))


def test_pickled_code_never_runs(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(ValueError, match="would run code"):
        load_model(saved({"state_dict": {}, "extra": Touching()}, tmp_path))
    assert not (tmp_path / "touched").exists()


def test_a_negative_variance_is_refused(tmp_path):
    state = create_model("enet", 3).state_dict()
    state["stem_norm.running_var"][2] = -1
    metadata = {"pano_kernels": json.dumps(VERSION_1)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", metadata)
    with pytest.raises(ValueError, match=r"negative: stem_norm\.running_var"):
        load_model(tmp_path)


def test_weights_that_overflow_give_no_labels(pano, tmp_path):
    model = create_model("erfnet", 3).eval()
    for parameter in model.parameters():
        parameter.data *= 1e6
    with pytest.raises(ValueError, match="logits are not finite"):
        model.predict(torch.rand(1, 3, 16, 16))
    save_model(model, tmp_path / "model.safetensors")
    Image.new("RGB", (16, 16), "red").save(tmp_path / "a.png")
    status, said = pano("segment", tmp_path / "a.png", "--weights", tmp_path, "--out", tmp_path)
    assert status
    assert "are not finite: its weights" in said
