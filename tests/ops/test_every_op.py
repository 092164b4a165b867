"""What every op promises on every backend."""

import dataclasses
import random

import pytest
import torch

from support import compare
from support.every_op import CASES, every_case, random_case


@every_case
def test_smallest_of_each_kind(backend, case):
    """What compute-sanitizer runs."""
    case.check(backend)


@every_case
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float32, "channels_last"),
        (torch.float32, "strided"),
        (torch.float16, "contiguous"),
        (torch.float16, "channels_last"),
        (torch.bfloat16, "contiguous"),
        (torch.bfloat16, "strided"),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_types_and_layouts(backend, case, dtype, layout):
    output = case.check(backend, dtype=dtype, layout=layout)["output"]
    if output.dim() == 4:
        expected = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        assert output.dtype == dtype
        assert output.is_contiguous(memory_format=expected)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (kind, name)
        for kind in ("wide", "mlp", "position", "fast", "remap")
        for name in CASES[kind].operands()
    ],
)
@pytest.mark.sampled
def test_one_gradient_alone(backend, kind, wanted):
    assert set(CASES[kind].check(backend, wanted=[wanted])) == {"output", wanted}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("stem", "mlp", "position", "fast", "remap")
        for name, tensor in CASES[kind].operands().items()
        if tensor.dim() == 4
    ],
)
@pytest.mark.sampled
def test_one_operand_channels_last(backend, kind, name):
    case = CASES[kind]

    case.on(backend)

    def ours(**operands):
        return case.ours(**{**operands, name: compare.channels_last(operands[name])})

    compare.assert_matches(ours, case.oracle, case.operands(), backend.device)


@pytest.mark.parametrize("seed", range(14))
def test_random_shapes_and_strides(backend, seed):
    rng = random.Random(seed)
    case = random_case(rng, seed, [2, 3, 15, 17, 33], (7, 19))
    case.check(backend, layout=rng.choice(list(compare.LAYOUTS)))


@every_case
@pytest.mark.sampled
def test_broadcast_gradient(backend, case):
    def total(function):
        return lambda **operands: function(**operands).sum()

    compare.assert_matches(total(case.ours), total(case.oracle), case.on(backend), backend.device)


@every_case
@pytest.mark.sampled
def test_deterministic_mode_is_right(backend, case, deterministic):
    """Torch also fills fresh memory with NaN in this mode, which shows what is left unwritten."""
    case.check(backend)


@every_case
def test_empty_batch(backend, case):
    empty = dataclasses.replace(case, batch=0)
    operands = empty.on(backend)
    results = compare.with_gradients(empty.ours, operands, backend.device)
    assert results.pop("output").shape[1:] == case.oracle(**case.operands()).shape[1:]
    for name, gradient in results.items():
        assert gradient.shape == operands[name].shape
        assert not gradient.any()
