"""Promises that only a real GPU can show: streams, graphs, precision switches, determinism."""

import pytest
import torch

from support import compare
from support.deform import KINDS, Conv, mlp

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True),
]
kinds = pytest.mark.parametrize("conv", KINDS.values(), ids=KINDS)


def step_on_gpu(conv):
    leaves = {name: each.cuda().requires_grad_() for name, each in conv.operands().items()}

    def step():
        output = conv.ours(**leaves)
        return output.detach(), *torch.autograd.grad(output.square().sum(), list(leaves.values()))

    return leaves, step


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        compare.assert_close(one, other)


@kinds
def test_work_follows_the_callers_stream(backend, conv):
    leaves, step = step_on_gpu(conv)
    expected, values = step(), leaves["input"].detach().clone()
    leaves["input"].detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would still see zeros.
        leaves["input"].detach().copy_(values)
        actual = step()
    torch.cuda.synchronize()
    assert_all_close(actual, expected)


@kinds
@pytest.mark.parametrize("reproducible", [False, True])
def test_cuda_graph_replays_on_new_values(backend, conv, reproducible, request):
    """A capture also fails on any synchronisation."""
    if reproducible:
        request.getfixturevalue("deterministic")
    leaves, step = step_on_gpu(conv)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for name, values in conv.operands(seed=1).items():
        leaves[name].detach().copy_(values)
    graph.replay()
    graph.replay()
    assert_all_close(captured, step())


@pytest.mark.parametrize(
    "conv", [Conv(32, 32, (64, 96)), mlp(32, 32, size=(64, 96))], ids=["conv", "mlp"]
)
def test_gradients_repeat_on_request(backend, conv, request):
    _, step = step_on_gpu(conv)

    def repeats():
        first = step()
        return all(torch.equal(one, other) for _ in range(5) for one, other in zip(step(), first))

    assert not repeats(), "atomics should race here, or the check below proves nothing"
    request.getfixturevalue("deterministic")
    assert repeats()


def test_tf32_follows_torchs_switch(backend, monkeypatch):
    conv = Conv(64, 64, (16, 32), (3, 3))
    operands = conv.operands()
    expected = conv.oracle(**{name: each.double() for name, each in operands.items()})

    def error():
        output = conv.ours(**{name: each.cuda() for name, each in operands.items()})
        return (output.cpu() - expected).norm() / expected.norm()

    assert error() < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 2e-5 < error() < 2e-3


@pytest.mark.tuned
@kinds
def test_tuning_leaves_gradients_right(backend, conv, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    conv = Conv(**{**vars(conv), "outputs": 2 * conv.outputs})  # A layer that no other test tuned.
    for _ in range(2):
        conv.check(backend)
