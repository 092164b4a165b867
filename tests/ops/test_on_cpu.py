"""The CPU kernels on work large enough to be shared among threads, and cut into tiles and bands."""

import concurrent.futures
import dataclasses
import random

import pytest
import torch

import pano_kernels as pk
from pano_kernels.ops.deform import cpu_backend
from support import compare
from support.attention import Channel, Fast, Position
from support.deform import KINDS, Conv, mlp
from support.every_op import random_case
from support.resample import Remap, Stitch
from support.upsample import Loss

pytestmark = pytest.mark.parametrize(
    "backend", ["cpu-baseline", "cpu-avx2", "cpu-avx512"], indirect=True
)
LARGE = {
    "conv": Conv(24, 40, (21, 150), (3, 3), batch=1, wrap=True),
    "stem": Conv(3, 16, (90, 301), (7, 7), (4, 4), (3, 3)),
    "mlp": mlp(70, 33, size=(9, 530), batch=1),
    "position": Position(24, 70, (13, 41), (11, 43), heads=3, batch=1),
    "few_keys": Position(16, 16, (29, 41), (3, 5), heads=5),
    "channel": Channel(150, (31, 43), batch=1),
    "fast": Fast(20, 50, (37, 71), (31, 43), batch=3),
    "loss": Loss(19, (11, 40), (45, 161)),
    "remap": Remap(3, (60, 90), (130, 171), shared=True),
    "stitch": Stitch(3, (19, 30), (110, 203)),
}
large = pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@large
@pytest.mark.parametrize(
    ("threads", "layout"), [(1, "contiguous"), (3, "channels_last"), (4, "contiguous")]
)
def test_right_and_the_same_bits_each_run(backend, case, threads, layout, set_threads):
    set_threads(threads)
    first = case.check(backend, layout=layout)
    for _ in range(2):
        again = compare.with_gradients(case.ours, case.operands(), layout=layout)
        assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize("seed", range(28))
def test_random_sizes_threads_and_gradients(backend, seed, set_threads):
    rng = random.Random(seed)
    case = random_case(rng, seed, [2, 3, 15, 16, 17, 32, 48, 63, 64, 65, 96, 130], (20, 60))
    names = list(case.operands())
    set_threads(rng.choice([1, 2, 3, 5]))
    wanted = rng.sample(names, rng.randint(1, len(names)))
    case.check(backend, layout=rng.choice(list(compare.LAYOUTS)), wanted=wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("window_bytes", [1, 60_000])
@pytest.mark.parametrize("wrap", [False, True])
def test_images_larger_than_the_window(backend, kind, window_bytes, wrap, monkeypatch):
    monkeypatch.setattr(cpu_backend, "WINDOW_BYTES", window_bytes)
    conv = dataclasses.replace(KINDS[kind], size=(40, 19), wrap=wrap, batch=2)
    operands = conv.operands()
    operands["offset"] *= 3
    conv.check(backend, operands)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_read_and_rounded_as_torch_does(backend, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()].view(1, 1, 1, -1)
    scale = torch.full(values.shape, 1.2345)
    output = pk.deform_mlp(
        values, torch.zeros(1, 2, *values.shape[2:]), torch.ones(1, 1, dtype=dtype), mask=scale
    )
    assert torch.equal(output, (values.float() * scale).to(dtype))


def test_calls_from_several_threads(backend):
    def run(case):
        return case.ours(**case.operands())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for case, output in zip(LARGE.values(), list(pool.map(run, LARGE.values()))):
            compare.assert_close(output, run(case))


def test_subnormals_work_again_after_a_call(backend):
    Position().ours(**Position().operands())
    assert (torch.tensor(1e-40) * 2).item() > 0
