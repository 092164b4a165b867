"""Each adaptation method's arithmetic."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pano_models import Heads, create_model
from pano_models.adaptation import prototypes, pseudo_labels, regions
from pano_models.adaptation.adversarial import Adversarial
from pano_models.adaptation.confidence import FeatureEntropy, SelfTraining
from pano_models.adaptation.region_branch import RegionBranch, RegionInteraction
from pano_models.adaptation.settings import Discriminators
from pano_models.training import Step
from pano_models.training.method import sample_heads
from support import compare
from support import regions as loops
from support.small_network import Small


def view(main=None, aux=None, feature=None, labels=None):
    return SimpleNamespace(
        heads=Heads(main, aux, feature, feature), labels=labels, at_full_size=lambda logits: logits
    )


def scene(seed):
    """Three stripes of classes with a ragged wall between, so that regions vary in size."""
    torch.manual_seed(seed)
    stripes = F.one_hot(torch.arange(9).expand(4, -1) // 4, 3).permute(2, 0, 1)
    edges = 0.12 * torch.rand(4, 9) + 0.6 * (torch.rand(4, 9) < 0.15)
    return {"p": (3 * stripes + 1.5 * torch.randn(3, 4, 9)).softmax(0), "e": edges}


@pytest.mark.parametrize("seed", range(3))
def test_region_construction_against_loops(seed):
    operands = scene(seed)
    roots, _, chosen = loops.construct(
        loops.affinity(*(each.double() for each in operands.values()))
    )
    found = regions.construct(regions.affinity(*operands.values()))
    assert (found.roots.tolist(), found.representatives.tolist()) == (roots, chosen)
    assert 8 < len(chosen) < 36
    compare.assert_matches(
        lambda p, e: regions.construct(regions.affinity(p, e)).scores,
        lambda p, e: loops.construct(loops.affinity(p, e))[1],
        operands,
        "cpu",
    )


def test_a_chain_of_any_length_finds_its_root():
    chain = torch.eye(1500) + torch.eye(1500).roll(1, 0).tril() * 2
    assert not regions.construct(chain).roots.any()


def test_region_interaction_against_loops():
    affinities = torch.stack([regions.affinity(*scene(seed).values()) for seed in (0, 1)])
    layers = RegionInteraction(3, 6).eval()
    for each in layers.parameters():
        each.data = 0.4 * torch.randn_like(each)
    operands = {"x": torch.randn(2, 3, 4, 9), "affinities": affinities}
    actual = compare.with_gradients(
        lambda x, affinities: layers(x, [*map(regions.construct, affinities)]), operands
    )
    layers.double()
    expected = compare.with_gradients(
        lambda x, affinities: loops.interaction(layers, x, [*map(loops.construct, affinities)]),
        operands,
        dtype=torch.float64,
    )
    for name, tensor in actual.items():
        assert (tensor - expected[name]).abs().max() < 2e-4 * expected[name].abs().max()


@pytest.mark.parametrize(
    ("name", "grid"),
    [("danet", (4, 8)), ("fanet", (4, 8)), ("erfnet", (4, 8)), ("trans4pass_tiny", (2, 4))],
)
def test_the_region_branch_fits_each_network(name, grid):
    model, branch = create_model(name, 5), RegionBranch(16)
    branch.build(model, sample_heads(model))
    branch.boundary[-1].weight.data *= 0.1
    branch.boundary[-1].register_forward_hook(
        lambda _, __, logits: logits + torch.tensor([3.0, 0]).view(2, 1, 1)
    )
    logits = branch.heads(model, torch.rand(2, 3, 64, 128)).aux
    assert logits.shape == (2, 5, *grid)
    logits.square().sum().backward()
    assert all(each.grad.any() for each in branch.parameters())
    assert next(model.parameters()).grad.any()


@pytest.mark.parametrize("loss", ["cross_entropy", "least_squares"])
def test_each_side_of_the_adversarial_game_gets_only_its_own_gradient(loss):
    method = Adversarial("main", 0.5, Discriminators(width=4, loss=loss))
    method.build(Small(3), sample_heads(Small(3)))
    source, target = (torch.randn(2, 3, 9, 40, requires_grad=True) for _ in range(2))
    fooling, telling = method.eval().losses(Step(None, 0, view(source), view(target))).values()
    on_source, on_target = (method.discriminator(each.softmax(1)) for each in (source, target))
    error = (
        (lambda z, t: (z - t).square().mean())
        if loss == "least_squares"
        else (lambda z, t: (F.softplus(z) - t * z).mean())
    )
    torch.testing.assert_close(
        (fooling, telling),
        (0.5 * error(on_target, 0), (error(on_source, 0) + error(on_target, 1)) / 2),
    )
    leaves = source, target, next(method.parameters())
    reached = [
        [each is not None for each in torch.autograd.grad(one, leaves, allow_unused=True)]
        for one in (fooling, telling)
    ]
    assert reached == [[False, True, False], [False, False, True]]


@pytest.mark.parametrize("summed", [False, True])
def test_the_feature_entropys_derivative(summed):
    features = torch.tensor([-200.0, -1, 0, 3], requires_grad=True)
    FeatureEntropy(2, summed).losses(
        Step(None, 0, view(feature=torch.ones(4)), view(feature=features))
    )["feature_entropy"].backward()
    phi = features.detach().double().sigmoid()
    compare.assert_close(
        features.grad, -2 * phi * (1 - phi) * (1 + phi.log()) / (1 if summed else 4)
    )


def test_self_training_trusts_only_confident_agreement():
    p = torch.tensor([[0.95, 0.05], [0.95, 0.05], [0.8, 0.2], [0.01, 0.99]])
    q = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.8, 0.2], [0.01, 0.99]])
    main, aux = (each.log().T.reshape(1, 2, 1, 4).requires_grad_() for each in (p, q))
    step = Step(Small(2), 0, None, view(main, aux, labels=torch.tensor([[[0, 0, 0, 255]]])))
    loss = SelfTraining(1, 0.9).losses(step)["self_training"]
    assert loss.item() == pytest.approx(-np.log(0.95), rel=1e-4)
    assert torch.autograd.grad(loss, main)[0].any(1).flatten().tolist() == [
        True,
        False,
        False,
        False,
    ]
    assert SelfTraining(1, 1).losses(step)["self_training"] == 0
    u = (q * (q / p).log()).sum(1)[:3]
    assert SelfTraining(1, None).losses(step)["self_training"].item() == pytest.approx(
        (-(-u).exp() * p[:3, 0].log() + u).mean().item(), rel=1e-4
    )


def test_pseudo_label_thresholds_are_each_classs_median():
    torch.manual_seed(0)
    labels = torch.tensor([0] * 501 + [1] * 40 + [3] + [4] * 3 + [255] * 9)
    confidence = (
        torch.rand(len(labels)) * torch.where(labels == 1, 0.05, 0.9) + 0.95 * (labels == 1)
    ).half()
    found = pseudo_labels.thresholds(pseudo_labels.count_levels(labels, confidence, 5))
    for label in (0, 1, 3, 4):
        own = sorted(confidence[labels == label].tolist())
        assert found[label].item() == pytest.approx(min(0.9, own[round(len(own) / 2)]))


def test_prototypes_against_the_published_code(shared):
    oracle = {
        key: torch.tensor(value) for key, value in np.load(shared / "oracle/mpa_loss.npz").items()
    }
    method, domains = prototypes.Prototypes(1, 0.999, every=1), ("source", "target")
    views = [
        view(
            feature=oracle[f"{each}_features"].requires_grad_(),
            labels=oracle[f"{each}_labels"].long(),
        )
        for each in domains
    ]
    method.build(Small(19), views[0].heads)
    method.memory.copy_(oracle["memory"])
    for domain, each, loss in zip(domains, views, method.losses(Step(None, 0, *views)).values()):
        features = each.heads.feature
        compare.assert_close(loss, oracle[f"{domain}_loss"])
        compare.assert_close(torch.autograd.grad(loss, features)[0], oracle[f"{domain}_grad"])
        compare.assert_close(
            prototypes.class_means(features, prototypes.shrunk(each.labels, features), 19)[:, :-1],
            oracle[f"{domain}_means"],
        )
    method.after_step(0, SimpleNamespace(total=lambda values: values))
    moved, expected = method.memory - oracle["memory"], oracle["memory_paper"] - oracle["memory"]
    assert (moved - expected).abs().max() < 1e-3 * expected.abs().max()
