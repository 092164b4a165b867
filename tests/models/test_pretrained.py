"""SegFormers and encoders from other libraries, against those libraries."""

import argparse
import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
import transformers

from pano_models import Preprocessing, create_model, load_model, save_model
from support import published
from support.cases import EXPECTED, FOLDER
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


def as_nvlabs(state):
    """The keys of NVlabs' own modules, in which keys and values share a layer."""
    renames = {
        r"segformer.stages.(\d).patch_embeddings": "backbone.patch_embed{}",
        r"segformer.stages.(\d).blocks": "backbone.block{}",
        r"segformer.stages.(\d).layer_norm": "backbone.norm{}",
        r"linear_projections.(\d)": "linear_c{}",
    }
    words = {
        "layernorm_before": "norm1", "layernorm_after": "norm2", "attention.": "attn.",
        "sequence_reduction.sequence_reduction": "sr", "sequence_reduction.": "",
        "layer_norm": "norm", "q_proj": "q", "k_proj": "kv", "o_proj": "proj",
        "linear_fuse": "linear_fuse.conv", "batch_norm": "linear_fuse.bn",
        "classifier": "linear_pred",
    }  # fmt: skip
    found = {"decode_head.conv_seg.weight": torch.ones(3, 128, 1, 1)}
    for key, value in state.items():
        if "k_proj" in key:
            value = torch.cat([value, state[key.replace("k_proj", "v_proj")]])
        for old, new in renames.items():
            key = re.sub(old, lambda match, new=new: new.format(int(match[1]) + 1), key)
        for old, new in words.items():
            key = key.replace(old, new)
        found |= {} if "v_proj" in key else {key: value}
    return found


CHECKPOINTS = {
    "saved": lambda stored, _: stored,
    "in memory": lambda _, live: live,
    "nvlabs": lambda _, live: {"meta": {"CLASSES": ("a",)}, "state_dict": as_nvlabs(live)},
    "lightning": lambda stored, _: {
        "state_dict": {f"model.{key}": each for key, each in stored.items()}
        | {"loss.weight": torch.ones(3)}
    },
    "args": lambda stored, _: {"state_dict": stored, "args": argparse.Namespace(out=Path("a"))},
    "arrays": lambda stored, _: {"state_dict": stored, "ious": np.ones((2, 3), np.float32)},
    "model": lambda stored, _: {"model": stored, "epoch": 3},
    "model_state_dict": lambda stored, _: {"model": "b0", "model_state_dict": stored},
}


@pytest.mark.parametrize("wrap", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpoints_as_training_scripts_save_them(wrap, tmp_path):
    theirs = segformer("b0", tmp_path / "hub")
    stored = safetensors.torch.load_file(tmp_path / "hub/model.safetensors")
    model = load_model(saved(wrap(stored, theirs.state_dict()), tmp_path))
    assert_agrees(model.heads(X).main, theirs(X).logits)


def test_two_networks_in_one_checkpoint_are_named(tmp_path):
    state = segformer("b0", tmp_path / "hub").state_dict()
    both = {f"{name}.{key}": each for name in ("ema", "model") for key, each in state.items()}
    with pytest.raises(ValueError, match=r"several networks, under 'ema\.' and 'model\.'"):
        load_model(saved(both, tmp_path))


def test_a_lone_logit_is_an_object_where_it_is_positive(tmp_path):
    config = transformers.SegformerConfig(id2label={0: "crack"})
    theirs = stirred(transformers.SegformerForSemanticSegmentation(config))
    theirs.decode_head.classifier.bias -= theirs(X).logits.median()
    theirs.save_pretrained(tmp_path)
    model, logits = (
        load_model(tmp_path),
        F.interpolate(theirs(X).logits, (70, 101), mode="bilinear"),
    )
    assert model.classes.names == ("background", "crack")
    assert (model.predict(X) == (logits[:, 0] > 0)).float().mean() > 0.999


def test_reduced_labels_are_scored_against_their_own_classes(pano, tmp_path):
    case = EXPECTED["labels"]["zero_is_void"]
    config = transformers.SegformerConfig(id2label=dict(enumerate(case["classes"])))
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "hub")
    (tmp_path / "hub/preprocessor_config.json").write_text('{"do_reduce_labels": true}')
    save_model(load_model(tmp_path / "hub"), tmp_path / "ours.safetensors")
    for weights in (tmp_path / "hub", tmp_path / "ours.safetensors"):
        said = pano("evaluate", "--weights", weights, "--data", FOLDER / case["file"], "--json")[1]
        classes = json.JSONDecoder().raw_decode(said)[0]["classes"]  # transformers talks too.
        assert {name: each["pixels"] for name, each in classes.items()} == case["pixels"]
