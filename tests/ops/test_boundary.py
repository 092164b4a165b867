import functools

import pytest
import torch

import pano_kernels as pk
from support import compare, regions

kernels = pytest.mark.parametrize(
    "backend", ["reference", "cpu-baseline", "cpu-avx2", "cpu-avx512", "cuda"], indirect=True
)


def probabilities(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@functools.cache
def by_loops(shape):
    def loops(boundary):
        return torch.stack([regions.boundary_strength(each) for each in boundary])

    return compare.with_gradients(loops, {"boundary": probabilities(*shape)}, dtype=torch.float64)


@kernels
@pytest.mark.parametrize("shape", [(2, 4, 5), (1, 2, 19), (1, 7, 1)])
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
def test_against_loops(backend, shape, layout):
    actual = compare.with_gradients(
        pk.boundary_strength, {"boundary": probabilities(*shape)}, backend.device, layout=layout
    )
    for name, expected in by_loops(shape).items():
        compare.assert_close(actual[name], expected, name=name)
    assert torch.equal(actual["output"], actual["output"].mT)


@kernels
def test_a_larger_input_and_half_precision(backend):
    boundary = probabilities(2, 9, 37).half()
    with pk.use_backend("reference"):
        expected = pk.boundary_strength(boundary.double())
    compare.assert_close(pk.boundary_strength(boundary.to(backend.device)), expected)


@kernels
def test_the_first_of_equal_samples_takes_the_gradient(backend):
    boundary = torch.full((1, 1, 6), 0.5, device=backend.device, requires_grad=True)
    strength = pk.boundary_strength(boundary)[0]
    (strength[0, 5] + 2 * strength[5, 0] + strength[2, 3]).backward()
    assert boundary.grad.flatten().tolist() == [0, 1, 0, 0, 2, 0]


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.compiler_stack
def test_opcheck(backend):
    boundary = probabilities(2, 3, 4).to(backend.device).requires_grad_()
    torch.library.opcheck(
        torch.ops.pano_kernels.boundary_strength.default, (boundary, backend.name)
    )


def test_gradcheck_and_the_limit():
    assert torch.autograd.gradcheck(
        pk.boundary_strength, probabilities(1, 3, 4).double().requires_grad_()
    )
    with pytest.raises(ValueError, match="boundary has 40,000 pixels"):
        pk.boundary_strength(torch.zeros(1, 200, 200))
