"""The GPU tests on the stand-in, and what the stand-in must catch."""

import re
import subprocess
import sys

import pytest
import torch

import frame_counts
import pano_kernels as pk
from support import sanitized

pytest.importorskip("triton")
from support import stand_in_gpu
from support.stand_in_gpu.runtime import Race

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@sanitized.needs_gcc
def test_the_gpu_tests(tmp_path):
    sanitized.build_shim(tmp_path, flags=["-O0"])
    tests = (sanitized.ROOT / "tests").rglob("test_*.py")
    files = [each for each in tests if re.search(r"mark\.gpu\b", each.read_text("utf-8"))]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        "-m",
        "gpu",
    ]
    command += ["--stand-in-gpu", f"--native-modules={tmp_path}", *files]
    result = subprocess.run(command, cwd=sanitized.ROOT, capture_output=True, text=True)
    sanitized.assert_passes(result, at_least=90)


@pytest.fixture
def x():
    with stand_in_gpu.installed():
        yield torch.ones(4, 8, device="cuda")


def test_results_stay_on_their_device(x):
    assert {each.device.type for each in (x[0], x + 1, x.half(), x.new_zeros(2))} == {"cuda"}
    assert x.cpu().is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_a_stream_must_wait_for_another(x):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        with pytest.raises(Race):
            x + 1
        side.wait_stream(torch.cuda.default_stream())
        assert (x + 1).sum().item() == 64


def test_the_host_must_wait_for_an_asynchronous_copy(x):
    pinned, copied = x.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    with pytest.raises(Race):
        pinned.numpy()
    copied.synchronize()
    assert pinned.numpy().sum() == 32


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), torch.Tensor.nonzero, lambda x: x.new_tensor([1.0])]
)
def test_a_capture_forbids_waiting(wait, x):
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)


def test_a_graph_runs_only_when_it_is_replayed(x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = 2 * x.add_(1)
    assert (x.max().item(), doubled.max().item()) == (1, 0)
    graph.replay()
    graph.replay()
    assert (x.max().item(), doubled.max().item()) == (3, 6)


def test_counts_leave_out_views_and_allocations_and_take_in_our_kernels(x):
    def frame():
        torch.empty_like(x)
        logits = (x * x[0]).view(1, 2, 4, 4)
        with pk.use_backend("cuda"):
            pk.upsample_argmax(logits, (8, 8))
        with pk.use_backend("triton"):
            pk.position_attention(logits, logits, logits)

    product, argmax, *attention = frame_counts.launches_of(frame)
    assert frame_counts.moved_bytes(product) == 4 * (32 + 8 + 32)
    assert (argmax.name, frame_counts.moved_bytes(argmax)) == ("upsample_argmax", 4 * 32 + 8 * 64)
    assert "attend" in [each.name for each in attention]


def test_a_networks_frame_is_counted_through_to_its_labels():
    first, *_, last = frame_counts.frame_launches("nano", (32, 64))
    assert frame_counts.moved_bytes(first) == (4 + 2) * 3 * 32 * 64  # the cast to float16
    assert last.name == "_argmax"
