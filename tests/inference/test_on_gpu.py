"""`pk.optimize` with the GPU's fused kernels, and what it does when one of them fails."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pano_kernels as pk
from pano_kernels.inference.memory import root
from pano_kernels.inference.streams import Schedule
from support import lively
from support.inference import Net, conv, norm

pytest.importorskip("triton")
from pano_kernels.ops._core import triton_launch
from pano_kernels.ops.fused import triton_conv

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:optimize runs")]


def block(net, x):
    x = F.gelu(net.norm(net.embed(x)))
    x = x + net.mixer(x).relu() + net.up(F.max_pool2d(x, 2))
    tokens = x.flatten(2).mT
    query, key, value = net.qkv(net.layer_norm(tokens)).chunk(3, 2)
    return tokens + net.output(F.scaled_dot_product_attention(query, key, value))


@pytest.fixture
def net(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    parts = {
        "embed": pk.nn.DeformablePatchEmbed(3, 16),
        "norm": norm(16),
        "mixer": pk.nn.DeformableMLP(16, 16),
        "up": nn.ConvTranspose2d(16, 16, 2, 2),
        "layer_norm": nn.LayerNorm(16, elementwise_affine=False),
        "qkv": nn.Linear(16, 48),
        "output": nn.Linear(16, 16),
    }
    parts["embed"].predictor.weight.data.normal_(std=0.2)
    return Net(block, **parts).eval()


def exact(net, x):
    return copy.deepcopy(net).cpu().double()(x.cpu().double())


def unfused(fast):
    return {each.operator: each.reason for each in pk.explain(fast) if each.kernel is None}


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_layers_are_fused(net, dtype, tolerance, cuda_graphs):
    images = [torch.randn(1, 3, 4, width).cuda() for width in (6, 6, 8)]
    fast = pk.optimize(net.cuda(), (images[0],), dtype=dtype, cuda_graphs=cuda_graphs)
    for x, actual in zip(images, list(map(fast, images))):
        assert actual.dtype == torch.float32
        assert lively.error(actual.cpu(), exact(net, x)) < tolerance
    assert list(unfused(fast)) == ["convolution"]  # The transposed one is cuDNN's.
    assert {"DPE, gelu", "LayerNorm, 1×1", "1×1, residual"} <= {x.kernel for x in pk.explain(fast)}


def off_in_one_place(x, weight, window, epilogue, *rest, right=triton_conv.conv):
    right(x, weight, window, epilogue, *rest)
    epilogue.output[-1, -1, -1, -1] += 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (off_in_one_place, "was off by"),
        (lambda *_: None, "was off by nan"),
        (mock.Mock(side_effect=RuntimeError("ptxas crashed")), "ptxas crashed"),
    ],
    ids=["wrong", "idle", "uncompiled"],
)
def test_a_faulty_kernel_gives_no_result(fault, reason, monkeypatch):
    monkeypatch.setattr(triton_conv, "conv", fault)
    net, x = nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2)).cuda(), torch.randn(1, 8, 4, 6)
    fast = pk.optimize(net, (x.cuda(),), dtype=torch.float16, cuda_graphs=True)
    with pytest.warns(RuntimeWarning, match=f"1 of Sequential's layers unfused.*{reason}"):
        actual = fast(x.cuda())
    assert lively.error(actual.cpu(), exact(net, x)) < 1e-2
    assert list(unfused(fast)) == ["fused_conv2d"]


@pytest.mark.skipif(bool(pk.backend_status()["triton"]), reason="needs Triton's interpreter")
def test_a_cpu_model_takes_triton_for_one_call(net):
    x = torch.randn(1, 3, 4, 6)
    fast = pk.optimize(net, (x,))
    launch = triton_launch.Kernel.__call__
    with mock.patch.object(triton_launch.Kernel, "__call__", autospec=True) as spy:
        spy.side_effect = launch
        fast(x)
        assert not spy.called
        with pk.use_backend("triton"):
            actual = fast(x)
    kernels = {each.args[0].function.fn.__name__ for each in spy.call_args_list}
    assert {"forward", "_dmlp", "_conv", "attend"} <= kernels
    assert lively.error(actual, exact(net, x)) < 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_streams_keep_every_dependency(seed):
    """By a simulation of what each stream knows to have ended."""
    rng = random.Random(seed)
    pairs = [(rng.randrange(end), rng.randrange(end), rng.random() < 0.3) for end in range(1, 80)]

    def tangle(_, x):
        values = [x]
        for left, right, is_view in pairs:
            values.append(values[left].mT if is_view else values[left].maximum(values[right]))
        return values[-20:]

    graph = pk.optimize(Net(tangle), (x := torch.randn(3, 3),)).plan(x).graph
    schedule, known, ended, home = Schedule(graph), {}, {}, {}
    for node, stream, waits, spent in schedule.steps:
        own = known.setdefault(stream, set(graph.inputs))
        own.update(*(ended[each] for each in waits))
        assert set(node.all_input_nodes) <= own
        own.add(node)
        ended[node], home[node] = set(own), stream
        for each in spent:
            readers = {user for x in graph.nodes if root(x) is root(each) for user in x.users}
            assert readers <= known[home[each]]
    assert schedule.streams > 1
    assert any(each.spent for each in schedule.steps)
