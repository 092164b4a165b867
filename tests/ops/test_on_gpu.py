"""Promises that only a GPU can show: streams, graphs, precision switches, determinism."""

import dataclasses

import pytest
import torch

from support import compare
from support.attention import Channel, Fast, Position
from support.deform import KINDS, Conv, mlp
from support.every_op import CASES, every_case
from support.resample import Remap, Stitch
from support.upsample import Loss

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True),
]


@pytest.fixture
def fitted(backend, request):
    """Shrinks a deformable case for the stand-in's Triton, which interprets each tap slowly."""

    def fit(case):
        is_slow = backend.name == "triton" and request.config.getoption("--stand-in-gpu")
        if not is_slow:
            return case
        if not isinstance(case, Conv):
            return CASES[case.op.partition("_")[0]] if case in FRESH.values() else case
        groups = min(2, case.groups)
        channels = min(case.channels, 16 if case.offset_groups == 1 else 4)
        return dataclasses.replace(
            case, channels=channels, outputs=4, size=(2, 3), kernel=(1, 1), padding=(0, 0),
            groups=groups, offset_groups=min(case.offset_groups, channels), batch=1,
        )  # fmt: skip

    return fit


def step_on_gpu(backend, case):
    leaves = {name: each.requires_grad_() for name, each in case.on(backend).items()}

    def step():
        output = case.ours(**leaves)
        return output.detach(), *torch.autograd.grad(output.square().sum(), list(leaves.values()))

    return leaves, step


def assert_all_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        compare.assert_close(one, other)


@every_case
def test_work_follows_the_callers_stream(backend, case, fitted):
    leaves, step = step_on_gpu(backend, fitted(case))
    first = next(iter(leaves.values())).detach()
    expected, values = step(), first.clone()
    first.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would still see zeros.
        first.copy_(values)
        actual = step()
    torch.cuda.synchronize()
    assert_all_close(actual, expected)


@every_case
@pytest.mark.parametrize("reproducible", [False, True])
def test_cuda_graph_replays_on_new_values(backend, case, reproducible, fitted, request):
    """A capture also fails on any synchronisation."""
    case = fitted(case)
    if reproducible:
        request.getfixturevalue("deterministic")
    leaves, step = step_on_gpu(backend, case)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for name, values in case.operands(seed=1).items():
        leaves[name].detach().copy_(values)
    graph.replay()
    graph.replay()
    assert_all_close(captured, step())


@pytest.mark.parametrize(
    "case",
    [
        Conv(32, 32, (64, 96)),
        mlp(32, 32, size=(64, 96)),
        Position(32, 64, (32, 48), (32, 48)),
        Channel(64, (64, 96)),
        Fast(32, 64, (64, 96), (64, 96)),
        Loss(19, (32, 48), (128, 192)),
        Remap(3, (32, 48), (128, 192)),
        Stitch(3, (32, 48), (128, 192)),
    ],
    ids=["conv", "mlp", "position", "channel", "fast", "loss", "remap", "stitch"],
)
@pytest.mark.usefixtures("real_gpu")
def test_gradients_repeat_on_request(backend, case, request):
    _, step = step_on_gpu(backend, case)

    def repeats():
        first = step()
        return all(torch.equal(one, other) for _ in range(5) for one, other in zip(step(), first))

    if isinstance(case, Conv | Remap | Stitch):
        assert not repeats(), "atomics should race here, or the check below proves nothing"
    request.getfixturevalue("deterministic")
    assert repeats()


@pytest.mark.parametrize(
    "case",
    [Conv(64, 64, (16, 32), (3, 3)), Position(64, 128, (16, 32), (16, 32))],
    ids=["conv", "position"],
)
@pytest.mark.usefixtures("real_gpu")
def test_tf32_follows_torchs_switch(backend, case, monkeypatch):
    operands = case.operands()
    expected = case.oracle(**{name: each.double() for name, each in operands.items()})

    def error():
        output = case.ours(**{name: each.cuda() for name, each in operands.items()})
        return (output.cpu() - expected).norm() / expected.norm()

    assert error() < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 2e-5 < error() < 2e-3


# Layers that no other test tunes.
FRESH = {
    **{name: dataclasses.replace(case, outputs=2 * case.outputs) for name, case in KINDS.items()},
    "position": Position(48, 320, (19, 30), (21, 17)),
    "channel": Channel(272, (19, 30)),
    "fast": Fast(40, 136, (19, 30), (21, 17)),
}


@pytest.mark.tuned
@pytest.mark.parametrize("case", FRESH.values(), ids=FRESH)
def test_tuning_leaves_gradients_right(backend, case, fitted, tmp_path, monkeypatch):
    case = fitted(case)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for _ in range(2):
        case.check(backend)
