"""`optimize` keeps a network's results, at any size, and leaves the network alone."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.ops._core import buffers
from pano_kernels.ops.fused import has_bfloat16
from pano_models import Classes, Heads, Segmenter, load_model, optimize
from pano_models.networks import mit
from support import lively, published
from support.small_network import Small


@pytest.mark.parametrize("name", published.TRANS4PASS + published.P2PDA)
def test_it_matches_the_published_networks(name, shared, tmp_path):
    model = load_model(published.saved(published.state_dict(shared, name), tmp_path))
    oracle = published.outputs(shared, name)
    published.assert_agrees(optimize(model)(oracle["input"]), oracle["logits"])


@pytest.mark.release
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_triton_fusions_match_a_published_network(backend, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    oracle = published.outputs(shared, name := "trans4pass_tiny")
    with pk.use_backend("auto"):
        model = load_model(published.saved(published.state_dict(shared, name), tmp_path))
        fast = optimize(model.to(backend.device))
    published.assert_agrees(fast(oracle["input"].to(backend.device)).cpu(), oracle["logits"])


@pytest.mark.parametrize(
    "name", ["trans4pass_tiny", "trans4pass_plus_tiny", "segformer_b0", "fanet", "erfnet", "enet"]
)
def test_any_size_and_the_references(name, no_grad):
    model = lively.network(name, 5)
    fast = optimize(model)
    # ENet's pooling has ties, which float64 would break otherwise.
    exact = model if name == "enet" else copy.deepcopy(model).double()
    for shape in ((2, 3, 45, 71), (1, 3, 1, 1), (1, 3, 97, 33), (2, 3, 45, 71)):
        x = torch.randn(shape)
        with pk.use_backend("reference"):
            expected, unfused = exact(x.to(next(exact.parameters()))), fast(x)
        for actual in (fast(x), unfused):
            assert lively.error(actual, expected) <= 1e-4
    options = {"size": (50, 90), "wrap": True}
    same = fast.predict(x, **options) == model.predict(x, **options)
    assert same.float().mean() > (0.995 if name == "enet" else 0.999)
    assert fast.predict(x[:0]).shape == (0, 45, 71)


def test_enet_breaks_ties_in_flat_areas_as_before(no_grad):
    model, x = lively.network("enet"), torch.full((1, 3, 96, 160), 0.7)
    assert lively.error(optimize(model)(x), model(x)) <= 1e-4


def test_trans4pass_is_all_fused():
    steps = pk.explain(
        optimize(lively.network("trans4pass_tiny", 5)), (torch.empty(1, 3, 400, 2048),)
    )
    assert all(each.operator.startswith("fused_") for each in steps)
    assert steps[0].layers == ("encoder.stage1.embed",)
    assert sum(each.operator == "fused_inverted_residual" for each in steps) >= 6


@pytest.fixture
def small():
    return lively.enliven(Small(), torch.randn(2, 3, 32, 32))


def test_the_copy_is_frozen_and_apart(small):
    small.classes = Classes.named(list("abcdefgh"), void_output=3)
    x, state = torch.randn(1, 3, 40, 40), copy.deepcopy(small.state_dict())
    expected, seed = small.predict(x), torch.get_rng_state()
    fast = optimize(small.train())
    assert torch.equal(seed, torch.get_rng_state())
    assert small.training
    assert all(torch.equal(value, state[key]) for key, value in small.state_dict().items())
    small.main.weight.data.zero_()
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(each.predict(x), expected)
    assert not fast(x.requires_grad_()).requires_grad
    assert fast.export_metadata() == small.export_metadata()
    for call in (fast.train, lambda: fast.heads(x), lambda: fast.load_state_dict({})):
        with pytest.raises(ValueError, match="only predicts"):
            call()


def test_memory_is_reused_but_results_are_never_overwritten(small, monkeypatch):
    fast, pictures = optimize(small), torch.randn(8, 1, 3, 256, 384)
    expected = [small.main_logits(x) for x in pictures]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(fast.main_logits, pictures))
    assert max(map(lively.error, results, expected)) < 1e-5
    del results
    fast.predict(pictures[0])
    monkeypatch.setattr(buffers, "_Block", None)
    assert fast.predict(pictures[1]).shape == (1, 256, 384)


class Own(Segmenter):
    def __init__(self, body):
        super().__init__(4)
        self.first, self.second, self.body = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1, groups=2), body

    def run(self, x, aux):
        y = self.body(self, self.first(x))
        return Heads(y, None, y, y)


def in_place(model, y):
    y.relu_()
    y.add_(model.second(y))
    return F.silu(y) + y.mean((2, 3), keepdim=True)


def test_a_users_own_network(no_grad):
    model, x = Own(in_place), torch.randn(1, 3, 9, 9)
    assert lively.error(optimize(model)(x), model(x)) < 1e-5
    with pytest.raises(ValueError, match="cannot trace Own: it branches on a tensor's values"):
        optimize(Own(lambda model, y: y if y.sum() > 0 else -y))


class Overriding(Own):
    def prepared(self, x):
        return super().prepared(x).flip(1) if x.shape[2] > 70 else x

    def forward(self, x):
        return self.second(super().forward(x)).softmax(1)

    def predict(self, x):
        return super().predict(x).flip(2)


def test_overridden_methods_and_hooks_are_kept(no_grad):
    model, seen = Overriding(in_place), []
    model.first.register_forward_hook(lambda layer, inputs, result: 3 * result)
    model.register_forward_hook(lambda *_: seen.append(1))
    fast = optimize(model)
    for x in (torch.randn(1, 3, 9, 9), torch.randn(2, 3, 80, 9)):
        assert lively.error(fast(x), model(x)) < 1e-5
        assert torch.equal(fast.predict(x), model.predict(x))
    assert len(seen) == 4


def test_a_forward_that_calls_heads_is_kept(no_grad):
    class Direct(Own):
        def forward(self, x):
            return self.heads(x).feature

    model, x = Direct(in_place), torch.randn(1, 3, 9, 9)
    assert lively.error(optimize(model)(x), model(x)) < 1e-5


def test_bfloat16(no_grad):
    model, x = lively.network("segformer_b0"), torch.randn(1, 3, 64, 96)
    with pytest.raises(ValueError, match=r"no torch\.float16 on cpu"):
        optimize(model, dtype=torch.float16)
    if not has_bfloat16():
        pytest.skip("needs AVX512-BF16")
    assert 1e-4 < lively.error(optimize(model, dtype=torch.bfloat16)(x), model(x)) < 3e-2


def test_it_exports_without_its_packed_weights(small, tmp_path):
    export = pytest.importorskip("pano_kernels.export")
    fast, x = optimize(small), torch.randn(1, 3, 20, 28)
    fast(x)
    export.to_onnx(fast, (x,), tmp_path / "model.onnx")
    assert lively.error(export.Session(tmp_path / "model.onnx")(x), small(x)) < 1e-5


@pytest.mark.parametrize("name", ["trans4pass_tiny", "trans4pass_plus_tiny"])
def test_recomputing_in_training_changes_no_gradient(name, monkeypatch):
    model, x = lively.network(name, 3).train(), torch.randn(2, 3, 64, 64)

    def step():
        torch.manual_seed(0)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.nbytes) or t, lambda t: t
        ):
            loss = model(x).square().mean()
        return torch.autograd.grad(loss, model.parameters()), sum(kept)

    actual, lean = step()
    monkeypatch.setattr("pano_models.networks.layers.checkpoint", lambda run, x, **_: run(x))
    expected, full = step()
    torch.testing.assert_close(actual, expected)
    assert 2 * lean < full


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:optimize runs")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("trans4pass_tiny", torch.float32, 1e-4),
        ("trans4pass_tiny", torch.float16, 2e-2),
        ("trans4pass_plus_tiny", torch.float16, 2e-2),
        ("segformer_b0", torch.bfloat16, 1e-1),
        ("fanet", torch.float16, 5e-2),
        ("erfnet", torch.float16, 1e-1),
    ],
)
def test_on_a_gpu_with_graphs(name, dtype, tolerance, real_gpu, no_grad, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = lively.network(name)
    fast = optimize(copy.deepcopy(model).cuda(), dtype=dtype, cuda_graphs=True)
    images = [torch.randn(1, 3, 64, width) for width in (96, 96, 160)]
    for x, actual in zip(images, [fast(x.cuda()) for x in images]):
        assert lively.error(actual.cpu(), model.double()(x.double())) < tolerance


@pytest.mark.parametrize("name", ["trans4pass_plus_tiny", "enet"])
def test_the_graph_of_a_device_without_kernels(name, monkeypatch, no_grad):
    """Simplified only, with shapes from meta kernels, and with the layers that a GPU runs."""
    model, x = lively.network(name, 5), torch.randn(2, 3, 45, 71)
    monkeypatch.setattr("pano_kernels.inference.engine.why_unfused", lambda _: "no CPU")
    monkeypatch.setattr("pano_kernels.inference.shapes._from_empty_batch", lambda *_: None)
    monkeypatch.setattr("pano_kernels.nn.deform._suits_the_fused_op", lambda *_: False)
    monkeypatch.setattr(mit, "attend_with_kernel", mit.attend_with_sdpa)
    fast = optimize(model)
    assert lively.error(fast(x), model(x)) <= 1e-4
    operators = [each.operator for each in pk.explain(fast)]
    assert operators.count("batch_norm") == (name == "enet")
    assert not any(each.startswith("fused") for each in operators)
