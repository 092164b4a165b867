"""Memory that is used again never spoils a result, and torch's tools see the kernels."""

import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pano_kernels as pk
from pano_kernels.inference import engine
from pano_kernels.ops._core import native
from pano_kernels.ops.fused import packing
from support import lively
from support.inference import Net, assert_same, conv, norm


def random_graph(m, x):
    """Sums, joins, slices and writes in place, whose operands live for any time."""
    rng, maps = random.Random(m.seed), [x.clone(), m.layers[0](x)]
    for layer in m.layers:
        a, b, c = (rng.choice(maps[-4:] + maps[:2]) for _ in range(3))
        options = [
            lambda a=a, b=b, layer=layer: (layer(a) + b).relu(),
            lambda a=a, b=b: a + b,
            lambda a=a, b=b: a * b.sigmoid(),
            lambda a=a, b=b, c=c: m.mix(torch.cat([torch.cat([a, b], 1), c], 1)),
            lambda a=a, b=b: torch.cat([a, b], 1)[:, 3:11],
            lambda a=a, b=b, layer=layer: torch.cat([layer(a).tanh()[:, :4], b[:, 4:]], 1),
            lambda a=a, b=b: a.add_(b.tanh()),
            lambda a=a: F.softplus(a),
            lambda a=a, layer=layer: layer(a.mT).mT,
            lambda a=a: F.interpolate(F.max_pool2d(a, 2), a.shape[2:]),
            lambda a=a: m.linear(a.flatten(2).mT).mT.reshape(a.shape),
            lambda a=a: m.norm(a),
        ]
        maps.append(rng.choice(options)())
    return maps[-1], rng.choice(maps), sum(maps[-5:])


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    layers = nn.ModuleList(conv(kernel=(1, 3)[i % 2], groups=(1, 1, 8)[i % 3]) for i in range(16))
    module = Net(
        random_graph,
        seed=seed,
        layers=layers,
        mix=conv(24, 8, 1),
        linear=nn.Linear(8, 8),
        norm=norm(),
    )
    fast = pk.optimize(module, (torch.randn(2, 8, 6, 7),))
    assert_same(fast, module, torch.randn(3, 8, 11, 9))


def dense_block(m, x):
    maps = [m.first(x)]
    for layer in m.layers:
        maps.append(layer(torch.cat(maps, 1).tanh()))
    return m.last(torch.cat(maps, 1))


def test_concatenations_copy_nothing(monkeypatch):
    layers = nn.ModuleList(conv(8 * count) for count in range(1, 4))
    module = Net(dense_block, first=conv(), layers=layers, last=conv(32))
    x = torch.randn(1, 8, 9, 9).to(memory_format=torch.channels_last)
    fast = pk.optimize(module, (x,))
    monkeypatch.setattr("pano_kernels.ops.fused.definition.copy", None)
    assert_same(fast, module, x)


@pytest.fixture
def block():
    parts = {"a": conv(8, 16), "norm": norm(16), "b": conv(16, 16), "c": conv(16, 4)}
    return Net(forward_of_block, **parts).eval()


def forward_of_block(m, x):
    y = m.norm(m.a(x)).relu()
    return {"out": m.c(y + m.b(y).relu())}


@pytest.fixture
def x():
    return torch.randn(1, 8, 96, 128)


def test_results_are_never_overwritten(block):
    images = [torch.randn(1, 8, 96, 128 + 16 * (index % 3)) for index in range(24)]
    fast = pk.optimize(block, (images[0],))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(fast, images))
    for image, result in zip(images, results):
        assert lively.error(result["out"], block(image)["out"]) < 1e-5


def test_a_deep_network_needs_three_feature_maps(x):
    fast = pk.optimize(nn.Sequential(*(nn.Sequential(conv(), nn.Tanh()) for _ in range(20))), (x,))
    assert fast.plan(x).memory.floats <= 3 * x.numel()


def test_new_sizes_share_packed_weights_and_do_not_pile_up(block, x, monkeypatch):
    packer = mock.Mock(wraps=packing.matrix)
    monkeypatch.setattr(packing, "matrix", packer)
    monkeypatch.setattr(engine, "_MOST_PLANS", 2)
    fast = pk.optimize(block, (x,))
    packed, plan = packer.call_count, weakref.ref(fast.plan(x))
    for width in (120, 112, 104, 128):
        fast(x[..., :width])
    gc.collect()
    assert (packer.call_count, plan()) == (packed, None)
    assert packed == 3


def test_all_is_freed_with_the_module(block, x):
    gc.collect()
    before = len(packing._packed)
    pk.optimize(block, (x,))(x)
    gc.collect()
    assert len(packing._packed) <= before


def test_the_copy_is_frozen_and_apart(block, x):
    original, seed = copy.deepcopy(block), torch.get_rng_state()
    fast = pk.optimize(block.train(), (x,))
    assert block.training
    assert torch.equal(seed, torch.get_rng_state())
    block.a.weight.data.zero_()
    for each in (fast.train(), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same(each, original, x[..., :50])
    assert_same(fast.double(), original.double(), x.double())
    with pytest.raises(ValueError, match="takes no other weights"):
        fast.load_state_dict(block.state_dict())
    with pytest.raises(ValueError, match="no backward pass"):
        fast(x.double().requires_grad_())


def test_it_serves_as_a_frozen_backbone(block, x):
    whole = Net(
        lambda m, x: m.head(m.backbone(x)["out"]), backbone=pk.optimize(block, (x,)), head=conv(4)
    )
    whole.train()(x).sum().backward()
    assert whole.head.weight.grad.any()
    whole.load_state_dict(state := copy.deepcopy(whole.state_dict()))
    assert_same(pk.optimize(whole, (x,)), whole, x)
    state["backbone.module.a.bias"] += 1
    with pytest.raises(ValueError, match="takes no other weights"):
        whole.load_state_dict(state)


def test_optimizing_leaves_other_threads_alone(block, x):
    inside, finish = threading.Event(), threading.Event()

    def waits(m, x):
        inside.set()
        assert finish.wait(60)
        return m.a(x)

    fast, expected, call = pk.optimize(block, (x,)), block(x)["out"], nn.Module.__call__
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(pk.optimize, Net(waits, a=conv()), (x,))
        try:
            assert inside.wait(60)
            assert nn.Module.__call__ is call
            assert not torch.compiler.is_compiling()
            assert torch.equal(block(x)["out"], expected)
            block(x)["out"].sum().backward()
            assert_same(fast, block, x[..., :40])
        finally:
            finish.set()
        assert pending.result()(x).shape == x.shape


@pytest.fixture
def kernels_run(monkeypatch):
    spy = mock.Mock(wraps=native.module("cpu").run)
    monkeypatch.setattr(native.module("cpu"), "run", spy)
    return spy


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        lambda: torch.device("meta"),
        torch.profiler.profile,
    ],
    ids=["autocast", "inference mode", "default device", "profiler"],
)
def test_the_kernels_run_under(mode, block, x, kernels_run):
    narrow = x[..., :50].bfloat16().float()
    with mode():
        fast = pk.optimize(block, (x,))
        kernels_run.reset_mock()
        actual = fast(narrow.bfloat16() if torch.is_autocast_enabled("cpu") else narrow)["out"]
    assert kernels_run.called
    assert lively.error(actual, block(narrow)["out"]) < 1e-5


@pytest.mark.compiler_stack
def test_the_kernels_run_under_torch_compile(block, x, kernels_run, no_grad):
    fast = pk.optimize(block, (x,))
    compiled = torch.compile(
        lambda x: fast(x * 2)["out"].softmax(1), fullgraph=True, backend="aot_eager"
    )
    for image in (x, x[..., :50], x[..., :70]):
        compiled(image)
        kernels_run.reset_mock()
        assert lively.error(compiled(image), block(image * 2)["out"].softmax(1)) < 1e-5
        assert kernels_run.called


def test_fused_ops_are_registered_and_have_references(block, x, kernels_run):
    fast = pk.optimize(block, (x,))
    with FlopCounterMode(display=False) as ours:
        fast(x)
    with FlopCounterMode(display=False) as theirs:
        block(x)
    assert ours.get_flop_counts()["Global"] == {
        torch.ops.pano_kernels.fused_conv2d: theirs.get_total_flops()
    }
    kernels_run.reset_mock()
    with pk.use_backend("reference"):
        assert_same(fast, block, x)
    assert not kernels_run.called


def test_it_is_right_without_kernels(block, x, monkeypatch):
    monkeypatch.setattr(native, "load_failure", lambda _: "not built")
    assert_same(fast := pk.optimize(block, (x,)), block, x)
    assert {each.reason for each in pk.explain(fast)} == {
        "the CPU kernels are unavailable: not built"
    }
    assert "batch_norm" not in str(pk.explain(fast))


def test_the_path_for_half_precision(block, x, monkeypatch):
    """A GPU's, on the CPU."""
    monkeypatch.setattr("pano_kernels.inference.functional._DTYPES", [torch.float16])
    block.norm.running_var.fill_(1e6), block.norm.weight.data.fill_(1e3)
    actual = pk.optimize(block, (x,), dtype=torch.float16)(x)["out"]
    assert actual.dtype == torch.float32
    assert 1e-5 < lively.error(actual, block(x)["out"]) < 5e-3


def test_it_does_not_load_the_compiler(run_python):
    done = run_python("""
        import sys
        from torch import nn
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        pk.optimize(nn.Sequential(*layers), (torch.randn(1, 3, 9, 9),))
        print({"torch._dynamo", "sympy"} & sys.modules.keys())
    """)
    assert done.stdout.strip() == "set()", done.stderr


def test_a_serving_thread_outlives_the_main_one(run_python):
    done = run_python("""
        import threading
        fast = pk.optimize(torch.nn.Conv2d(3, 8, 3), (torch.randn(1, 3, 9, 9),))

        def serve():
            threading.main_thread().join()
            print(list(fast(torch.randn(1, 3, 5, 5)).shape))

        threading.Thread(target=serve).start()
    """)
    assert done.stdout.strip() == "[1, 8, 3, 3]", done.stderr
