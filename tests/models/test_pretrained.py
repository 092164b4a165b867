"""SegFormers and encoders from other libraries, against those libraries."""

import json

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
import transformers

from pano_models import Preprocessing, create_model, load_model
from support import published
from support.published import assert_agrees, saved

pytestmark = pytest.mark.usefixtures("no_grad")
WIDE = {"hidden_sizes": [64, 128, 320, 512]}
CONFIGS = {
    "b0": {},
    "b1": WIDE,
    "b2": {**WIDE, "depths": [3, 4, 6, 3], "decoder_hidden_size": 768},
    "b3": {**WIDE, "depths": [3, 4, 18, 3], "decoder_hidden_size": 768},
    "b4": {**WIDE, "depths": [3, 8, 27, 3], "decoder_hidden_size": 768},
    "b5": {**WIDE, "depths": [3, 6, 40, 3], "decoder_hidden_size": 768},
}
X = torch.randn(2, 3, 70, 101, generator=torch.Generator().manual_seed(0))


def stirred(model):
    """Fresh norms and biases are all alike, and would hide a swap."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.add_(0.2 * torch.rand_like(tensor))
        elif "query" in name or "q_proj" in name:
            tensor.mul_(10)
    return model.eval()


def segformer(size, folder, kind=transformers.SegformerForSemanticSegmentation):
    torch.manual_seed(0)
    model = stirred(
        kind(
            transformers.SegformerConfig(**CONFIGS[size], id2label={0: "sky", 1: "boat", 2: "road"})
        )
    )
    model.save_pretrained(folder)
    return model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The names asked of a hub that holds tmp_path under every name."""
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: asked.append(name) or tmp_path
    )
    return asked


@pytest.mark.parametrize("size", CONFIGS)
def test_segformer_matches_transformers(size, tmp_path):
    logits = segformer(size, tmp_path)(X).logits
    model = load_model(tmp_path)
    assert model.architecture == (f"segformer_{size}", {})
    assert (model.classes.names, model.classes.palette[2]) == (
        ("sky", "boat", "road"),
        (128, 64, 128),
    )
    assert_agrees(model(X), F.interpolate(logits, X.shape[2:], mode="bilinear"))


def test_by_name_with_pickled_weights_and_its_own_preprocessing(hub, tmp_path):
    logits, weights = segformer("b0", tmp_path)(X).logits, tmp_path / "model.safetensors"
    saved(safetensors.torch.load_file(weights), tmp_path, "pytorch_model.bin")
    weights.unlink()
    settings = json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3})
    (tmp_path / "preprocessor_config.json").write_text(settings, "utf-8-sig")
    model = load_model("someone/segformer-b0")
    assert set(hub) == {"someone/segformer-b0"}
    assert model.preprocessing == Preprocessing((0.5,) * 3, (0.25,) * 3)
    assert_agrees(model.heads(X).main, logits)


@pytest.mark.parametrize("path", ["absent/model.pth", "runs/best", "absent", "a/b/c"])
def test_a_mistyped_path_never_reaches_the_hub(hub, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match=path):
        load_model(path)
    assert not hub


def test_wrong_configs_are_refused(tmp_path):
    segformer("b0", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {
        "num_attention_heads": [1, 1, 1, 1]
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="num_attention_heads"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text("{,}")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["segformer_b1", "trans4pass_tiny"])
def test_imagenet_mit(name, hub, tmp_path):
    theirs = segformer("b1", tmp_path, transformers.SegformerForImageClassification)
    model = create_model(name, pretrained_encoder=True).eval()
    assert hub == ["nvidia/mit-b1"]
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5  # transformers' value
    assert_agrees(model.heads(X).backbone, theirs.segformer(X).last_hidden_state)
    with pytest.raises(ValueError, match="pretrained_encoder"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match=r"missing: stage1\.blocks\.2"):
        create_model("trans4pass_small", pretrained_encoder=tmp_path)


def test_the_authors_mit(shared, tmp_path):
    state = {
        key.removeprefix("encoder."): value
        for key, value in published.state_dict(shared, "trans4pass_tiny").items()
        if key.startswith("encoder.")
    }
    expected = published.outputs(shared, "trans4pass_tiny")
    plain = {
        key: value for key, value in state.items() if "offset" not in key and "modulator" not in key
    }
    path = saved(plain | {"head.bias": torch.ones(1000)}, tmp_path)
    encoder = create_model("trans4pass_tiny", pretrained_encoder=path).eval().encoder
    assert torch.equal(encoder.stage1.embed.conv.weight, state["patch_embed1.proj.weight"])
    assert not encoder.stage1.embed.predictor.weight.any()
    assert_agrees(encoder.stage2(expected["stage1"]), expected["stage2"])


@pytest.mark.parametrize(
    ("name", "depth"), [("danet", 50), ("danet", 101), ("fanet", 34), ("fanet", 18)]
)
def test_imagenet_resnet(name, depth, hub, tmp_path):
    theirs = stirred(getattr(torchvision.models, f"resnet{depth}")())
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    model = create_model(name, depth=depth, pretrained_encoder=True).eval()
    assert hub == [f"timm/resnet{depth}.a1_in1k"]
    assert model.preprocessing.mean == (0.485, 0.456, 0.406)
    if name == "fanet":
        model.encoder.stem[2].negative_slope = 0  # One module serves every layer.
        theirs.layer1[0].conv1.stride, theirs.layer1[0].downsample = (
            (2, 2),
            torch.nn.MaxPool2d(1, 2),
        )
    stem = theirs.maxpool(theirs.bn1(theirs.conv1(X)).relu())
    assert_agrees(model.encoder(X)[2], theirs.layer3(theirs.layer2(theirs.layer1(stem))))
