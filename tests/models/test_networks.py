"""What every network promises, on random weights."""

import pytest
import torch
import torch.nn.functional as F

import pano_kernels as pk
from pano_models import create_model, list_models
from pano_models.networks import mit
from support.attention import Position
from support.published import assert_agrees

FAMILIES = {
    "trans4pass_tiny": {},
    "trans4pass_plus_tiny": {},
    "segformer_b0": {},
    "danet": {},
    "fanet": {"depth": 18},
    "erfnet": {},
    "enet": {},
}


@pytest.fixture(params=FAMILIES)
def model(request):
    torch.manual_seed(0)
    return create_model(request.param, 5, **FAMILIES[request.param]).eval()


def test_any_image_size(model, no_grad):
    for size in ((1, 1), (3, 70), (45, 9), (37, 51)):
        x = torch.randn(2, 3, *size)
        logits, labels = model(x), model.predict(x)
        assert logits.shape == (2, 5, *size)
        assert logits.is_contiguous()
        margin = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
        assert margin.max() <= 1e-4 * logits.abs().max()


def test_loss_is_cross_entropy_and_reaches_every_parameter(model):
    x, target = torch.randn(2, 3, 72, 80), torch.randint(5, (2, 72, 80))
    target[:, :9] = 255
    assert_agrees(
        model.loss(model.heads(x).main, target), F.cross_entropy(model(x), target, ignore_index=255)
    )
    heads = model.train().heads(x)
    sum(model.loss(each, target) for each in (heads.main, heads.aux) if each is not None).backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == []


@pytest.mark.compiler_stack
@pytest.mark.release
def test_the_compiled_form_agrees(model, no_grad):
    x = torch.randn(1, 3, 40, 56)
    torch.compiler.reset()
    assert_agrees(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.release
def test_the_exported_form_agrees(model, no_grad):
    x = torch.randn(1, 3, 40, 56)
    assert_agrees(torch.export.export(model, (x,)).module()(x), model(x))


def test_autocast(model, no_grad):
    x = torch.randn(1, 3, 40, 56)
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x)
    exact = model(x)
    assert (rough - exact).abs().median() < 0.1 * exact.abs().mean()


@pytest.mark.parametrize("backend", ["cpu", "cuda", "triton"], indirect=True)
@pytest.mark.parametrize("name", ["trans4pass_tiny", "fanet"])
def test_gradients_match_the_references(backend, name):
    if backend.emulated:
        pytest.skip("too slow without a GPU")
    torch.manual_seed(0)
    model, x = (
        create_model(name, 5).eval().to(backend.device),
        torch.randn(1, 3, 64, 96, device=backend.device),
    )

    def gradient():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            parts = torch.autograd.grad(
                model(x).square().mean(), list(model.parameters()), allow_unused=True
            )
        return torch.cat([each.flatten() for each in parts if each is not None])

    with pk.use_backend("reference"):
        expected = gradient()
    assert (gradient() - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("trans4pass_tiny", 15_274_427),
        ("trans4pass_small", 26_319_291),
        ("trans4pass_plus_tiny", 15_217_339),
        ("trans4pass_plus_small", 26_262_203),
    ],
)
def test_published_parameter_counts(name, count):
    assert name in list_models()
    assert sum(each.numel() for each in create_model(name).parameters()) == count


def test_the_encoders_gpu_attention_is_its_cpu_attention():
    operands = *Position(8, 8, heads=3).operands().values(), 3, 0.3
    assert_agrees(mit.attend_with_sdpa(*operands), mit.attend_with_kernel(*operands))


def test_layer_norm_epsilons():
    """The oracle's outputs cannot tell these apart."""
    norms = {
        name: each.eps
        for name, each in create_model("trans4pass_tiny").named_modules()
        if isinstance(each, torch.nn.LayerNorm)
    }
    assert len(norms) == 4 + 4 + 2 * 8 + 6
    for name, eps in norms.items():
        assert eps == (1e-5 if "embed_norm" in name or "reduce" in name else 1e-6), name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_model("unet"), "no model 'unet'; choose from trans4pass_tiny"),
        (lambda: create_model("danet", stride=4), "cannot take stride=4"),
        (lambda: create_model("enet", depth=18), "takes no options"),
        (lambda: create_model("enet", 0), "from 1 to 255 classes"),
        (lambda: create_model("enet", pretrained_encoder=True), "no pretrained encoder"),
        (lambda: create_model("enet")(torch.ones(3, 8, 8)), r"\[B, 3, H, W\]"),
        (lambda: create_model("enet")(torch.ones(1, 3, 8, 8).byte()), "model.preprocessing"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
