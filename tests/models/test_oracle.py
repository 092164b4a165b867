"""The networks against the published ones' outputs, loaded from checkpoints in their layouts."""

import pytest
import torch

from pano_models import load_model
from support import published
from support.published import P2PDA, TRANS4PASS, assert_agrees, saved

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("name", TRANS4PASS)
def test_trans4pass(shared, name, tmp_path):
    model = load_model(saved(published.state_dict(shared, name), tmp_path))
    expected = published.outputs(shared, name)
    assert model.architecture == (name, {})
    assert_agrees(model(expected["input"]), expected["logits"])
    assert_agrees(model(expected["input_b"])[..., ::4, ::4], expected["logits_b"])
    for index, stage in enumerate(model.encoder(expected["input"])):
        assert_agrees(stage, expected[f"stage{index + 1}"])
        assert_agrees(model.branches[index](stage), expected[f"branch{index + 1}"])


@pytest.mark.parametrize(
    ("name", "taps"),
    [
        ("danet", {"main": "head", "aux": "aux", "feature": "feature"}),
        ("fanet", {"main": "head", "aux": "aux", "feature": "feature", "backbone": "layer4"}),
        ("erfnet", {"aux": "aux", "feature": "encoder"}),
        ("enet", {"feature": "stage3"}),
    ],
)
def test_p2pda_networks(shared, name, taps, tmp_path):
    model = load_model(saved(published.state_dict(shared, name), tmp_path))
    expected = published.outputs(shared, name)
    assert_agrees(model(expected["input"]), expected["logits"])
    heads = model.heads(expected["input"])
    for ours, theirs in taps.items():
        assert_agrees(getattr(heads, ours), expected[theirs])
    if name == "danet":
        weights = model.position[1].attention_map(expected["pam_in"], [(0, 0), (3, 7)])
        assert_agrees(weights.flatten(2), expected["pam_weights"][:, [0, 3 * 13 + 7]])


def test_trans4pass_training_checkpoint_with_other_prefixes(shared, tmp_path):
    state = {
        "module."
        + key.replace("encoder.", "backbone.").replace("dede_head.", "decode_head."): value
        for key, value in published.state_dict(shared, "trans4pass_tiny").items()
    }
    for key in ("module.decode_head.pred.weight", "module.decode_head.pred.bias"):
        state[key] = state[key][:8]
    checkpoint = {"epoch": 3, "state_dict": state, "optimizer": {"state": {}}, "lr_scheduler": {}}
    model, expected = (
        load_model(saved(checkpoint, tmp_path)),
        published.outputs(shared, "trans4pass_tiny"),
    )
    assert_agrees(model(expected["input"]), expected["logits"][:, :8])
    assert model.classes.names[0] == "ceiling"


@pytest.mark.parametrize("name", P2PDA)
def test_twenty_outputs_give_train_ids(shared, name, tmp_path):
    """The void output mixes the two likeliest classes, so that it sometimes wins."""
    expected, void = published.outputs(shared, name), 0 if name == "enet" else 19
    common, rare = expected["logits"].argmax(1).flatten().bincount().topk(2).indices.tolist()
    state = published.state_dict(shared, name)
    for key, value in state.items():
        if 19 in value.shape:
            rows = list(value.unbind(axis := value.shape.index(19)))
            rows.insert(void, 1.5 * rows[common] - 0.5 * rows[rare])
            state[key] = torch.stack(rows, axis)
    score = torch.tensor(0.5).double().numpy()[()]  # ENet's script saves a NumPy score.
    model = load_model(saved({"state_dict": state, "miou": score}, tmp_path))

    logits = expected["logits"]
    logits = torch.cat([logits, 1.5 * logits[:, [common]] - 0.5 * logits[:, [rare]]], 1)
    labels = torch.tensor([*range(19), 255])[logits.argmax(1)]
    assert 0 < (labels == 255).float().mean() < 1
    assert (model.predict(expected["input"]) != labels).float().mean() < 1e-3
    assert len(model.classes.names) == 19

    weight, target = (
        torch.linspace(1, 2, 20),
        torch.randint(19, labels.shape).where(labels != 255, 255),
    )
    loss = model.loss(model.heads(expected["input"]).main, target, weight[:19])
    assert_agrees(loss, torch.nn.functional.cross_entropy(logits, target, weight, ignore_index=255))


@pytest.mark.parametrize(
    ("name", "absent", "extra"),
    [
        (
            "danet",
            ("head.conv_p3", "head.conv_c3"),
            ["head.out1.1.bias", "head.rib.query_conv.0.weight"],
        ),
        ("fanet", ("clslayer1",), ["clslayer2.conv_out.weight", "feats_conv.0.weight"]),
        ("erfnet", ("encoder.output_conv",), ["output_conv.bias", "rcb.conv_1x1_group.weight"]),
    ],
)
def test_variants_of_the_release(shared, name, absent, extra, tmp_path):
    state = {
        key: value
        for key, value in published.state_dict(shared, name).items()
        if not key.startswith(absent) and "num_batches_tracked" not in key
    }
    model = load_model(saved(state | dict.fromkeys(extra, torch.ones(2)), tmp_path))
    expected = published.outputs(shared, name)
    assert_agrees(model(expected["input"]), expected["logits"])
    assert model.heads(expected["input"]).aux is None


def test_danet_at_stride_8_fills_in_the_same_features(shared, tmp_path):
    path, x = saved(published.state_dict(shared, "danet"), tmp_path), torch.rand(1, 3, 72, 200)
    coarse, fine = (load_model(path, stride=stride).heads(x).backbone for stride in (16, 8))
    assert fine.shape[2:] == (9, 25)
    assert_agrees(fine[..., ::2, ::2], coarse)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("dede_head.head2.proj.bias"), "missing: branches.1.output.bias"),
        (
            lambda state: state.pop("encoder.patch_embed1.modulator_conv.bias"),
            r"wrong shape.*\[98\], not \[147\]",
        ),
        (lambda state: state.update(stray=torch.ones(1)), "unexpected: stray"),
        (lambda state: state.update({"dede_head.pred.bias": torch.ones(5)}), r"\[5\], not \[19\]"),
        (
            lambda state: state["encoder.norm2.bias"].fill_(torch.nan),
            "not finite: encoder.stage2.norm.bias",
        ),
        (
            lambda state: state.update({"encoder.block1.2.norm1.bias": torch.ones(64)}),
            r"depths \(3, 2, 2, 2\)",
        ),
    ],
    ids=["missing", "missing_part", "unexpected", "shape", "nan", "depth"],
)
def test_any_mismatch_is_refused(shared, change, message, tmp_path):
    change(state := published.state_dict(shared, "trans4pass_tiny"))
    with pytest.raises(ValueError, match=f"cannot load .*checkpoint.pth: .*{message}"):
        load_model(saved(state, tmp_path))


def test_camvids_enet_has_void_last(shared, pano, tmp_path):
    state = published.state_dict(shared, "enet")
    state["transposed_conv.weight"] = state["transposed_conv.weight"][:, :12]
    model, expected = load_model(path := saved(state, tmp_path)), published.outputs(shared, "enet")
    labels = torch.tensor([*range(11), 255])[expected["logits"][:, :12].argmax(1)]
    assert (model.predict(expected["input"]) != labels).float().mean() < 1e-3
    assert model.classes.names[::10] == ("sky", "rider")
    data = "--data", shared / "data/camvid", "--size", "24x32"
    assert pano("evaluate", "--weights", path, *data)[0] == 0
