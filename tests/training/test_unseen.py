"""Pixels that no camera saw teach nothing."""

import numpy as np
import pytest
import torch
from PIL import Image

from pano_models.adaptation import adapt
from pano_models.adaptation.adversarial import Adversarial
from pano_models.adaptation.confidence import FeatureEntropy, SelfTraining
from pano_models.adaptation.prototypes import Prototypes
from pano_models.adaptation.settings import Discriminators
from pano_models.data import open_dataset
from pano_models.training import Data, Machine, Stage, TrainRecipe, fit
from pano_models.training.method import Method
from support.small_network import Small


@pytest.fixture
def stitched(pano, street, tmp_path):
    rig = street / "rig/images", "--rig", street / "rig/rig.json", "--size", "32x128"
    assert pano("stitch", *rig, "--out", tmp_path / "target")[0] == 0
    unseen = ~np.array(Image.open(tmp_path / "target/00000.png")).any(2)
    assert 0.3 < unseen.mean() < 0.7
    return tmp_path / "target", unseen


@pytest.mark.parametrize("by_another_tool", [False, True])
def test_they_get_no_pseudo_labels(stitched, street, tmp_path, by_another_tool):
    target, unseen = stitched
    for path in target.iterdir() if by_another_tool else ():
        Image.fromarray(np.array(Image.open(path))).save(path)
    keys = {"data": street / "pinhole", "target": target, "steps": 2, "discriminators.width": 4}
    adapt(tmp_path / "run", "mpa", network=Small(), machine=Machine("cpu"), **keys)
    labels = np.array([Image.open(path) for path in (tmp_path / "run/stage-1").glob("*.png")])
    assert (labels[:, unseen] == 255).all()
    assert (labels[:, ~unseen] != 255).mean() > 0.49


@pytest.mark.parametrize(
    ("make", "tap"),
    [
        (lambda: Adversarial("main", 1, Discriminators(width=4)), "main"),
        (lambda: Adversarial("feature", 1, Discriminators(width=4)), "feature"),
        (lambda: FeatureEntropy(1, False), "backbone"),
        (lambda: SelfTraining(1, 0), "main"),
        (lambda: Prototypes(1, 0.9, 1), "feature"),
    ],
)
def test_no_loss_reaches_them(stitched, street, tmp_path, make, tap):
    (target, unseen), method, gradients = stitched, make(), []

    class Watching(Method):
        def losses(self, step):
            getattr(step.target.heads, tap).register_hook(gradients.append)
            return {}

    data = Data(open_dataset(street / "pinhole"), target=open_dataset(target, labelled=False))
    stage = Stage("s", 1, [Watching(), method], 2)
    fit(Small(), [stage], data, TrainRecipe(), tmp_path / "run", Machine("cpu"))
    reached = gradients[0].any(0).any(0)
    near_seen = torch.nn.functional.max_pool2d(torch.tensor(~unseen)[None].float(), 13, 4, 6)[0] > 0
    assert reached.any()
    assert (~near_seen).float().mean() > 0.3
    assert not reached[~near_seen].any()
