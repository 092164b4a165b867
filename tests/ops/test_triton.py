"""The variants of the Triton kernels that small cases do not reach by themselves."""

import pytest
import torch

import pano_kernels as pk

pytest.importorskip("triton")
from pano_kernels.ops._core import triton_launch
from pano_kernels.ops._core.registration import Op
from support import compare, triton_offline
from support.attention import Channel, Fast, Position
from support.deform import Conv, mlp
from support.every_op import every_case

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
CASES = {
    "stem": Conv(3, 8, (9, 18), (3, 3), (2, 1), batch=1),
    "wide": Conv(64, 8, (9, 17), (1, 2), padding=(0, 0), batch=1),
    "mlp": mlp(36, 8, size=(5, 17), batch=1),
    "position": Position(8, 264, (3, 45), (3, 45), batch=1),
    "channel": Channel(136, (3, 45), batch=1),
    "fast": Fast(8, 136, (3, 45), (3, 45), batch=1),
}
RECORDED = Conv(3, 4, (3, 4), (1, 2), batch=1), Position(), Channel(), Fast()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("index", [1, 2, 3])
@pytest.mark.sampled
def test_later_configurations(backend, case, index, monkeypatch):
    def configs(kernel, layer):
        variants = (
            [layer._replace(small=small) for small in (False, True)]
            if "small" in layer._fields
            else [layer]
        )
        found = list(
            dict.fromkeys(each for variant in variants for each in kernel.candidates(variant))
        )
        return [found[-index % len(found)]]

    monkeypatch.setattr(triton_launch.Kernel, "configs", configs)
    case.check(backend)


@every_case
@pytest.mark.sampled
def test_64_bit_indices(backend, case, monkeypatch):
    monkeypatch.setattr(triton_launch, "needs_int64_indices", lambda *tensors: True)
    case.check(backend)


def test_another_image_size_is_the_same_layer(backend):
    """Tuning is keyed by the layer, so this is what keeps it from running again."""

    def layers(case):
        with triton_offline.recorded_launches() as launches:
            compare.with_gradients(case.ours, case.operands(), backend.device)
        return [launch.layer for launch in launches]

    assert layers(Conv(size=(130, 140))) == layers(Conv(size=(201, 333)))
    assert layers(Fast(size=(20, 30))) == layers(Fast(size=(71, 33)))


@pytest.mark.parametrize("case", RECORDED, ids=lambda each: each.op)
def test_recordings_take_new_operands(backend, case, monkeypatch):
    """The third call of a kind repeats the second one's launches, without its Python."""
    operands = case.on(backend)
    for seed in (1, 2):
        compare.with_gradients(case.ours, case.operands(seed), backend.device)
    for name in ("_run_forward", "_run_backward"):
        monkeypatch.setattr(Op, name, lambda *_: pytest.fail("it was not recorded"))
    case.check(backend, operands)


def test_a_recording_tells_operands_apart_that_once_were_one(backend):
    x, other = torch.randn(2, 1, 4, 3, 3, device=backend.device)
    for _ in range(3):
        pk.position_attention(x, x, x)
    weights = (x.flatten(2).mT @ x.flatten(2)).softmax(2)
    expected = (other.flatten(2) @ weights.mT).view(x.shape)
    torch.testing.assert_close(pk.position_attention(x, x, other), expected, atol=1e-4, rtol=0)
