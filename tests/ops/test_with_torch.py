"""The ops under torch's own machinery: autocast, compilation, export and other derivatives."""

import dataclasses

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import pano_kernels as pk
from support import compare
from support.attention import Channel, Fast, Position
from support.deform import Conv, mlp
from support.resample import Remap, Stitch
from support.upsample import Loss

TINY = {
    "conv": Conv(4, 2, (3, 4), (2, 2), groups=2, offset_groups=2, batch=1, wrap=True),
    "mlp": mlp(3, 2, size=(2, 3)),
    "position": Position(2, 3, (2, 3), (2, 2), heads=2, scale=0.7),
    "channel": Channel(3, (2, 3)),
    "fast": Fast(2, 3, (2, 3), (2, 2), averaged=True),
    "loss": Loss(3, (2, 3), (5, 7)),
    "remap": Remap(2, (3, 4), (2, 3), wrap=True),
    "stitch": Stitch(2, (3, 4), (3, 4), box=2, smallest=(3, 4)),
}
tiny = pytest.mark.parametrize("case", TINY.values(), ids=TINY)
kernels = pytest.mark.parametrize("backend", ["cpu", "cuda", "triton"], indirect=True)


class Calls(TorchDispatchMode):
    """Records calls of our registered ops."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pano_kernels":
            self.made.append((op, args))
        return op(*args, **(kwargs or {}))


def leaves_of(operands):
    return {name: each.requires_grad_() for name, each in operands.items()}


def opcheck(op, arguments):
    torch.library.opcheck(op, arguments, atol=1e-4, rtol=1e-4)


@tiny
@kernels
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.compiler_stack
@pytest.mark.sampled
def test_opcheck(backend, case, layout):
    operands = {name: compare.LAYOUTS[layout](each) for name, each in case.on(backend).items()}
    with Calls() as calls:
        case.ours(**leaves_of(operands)).sum().backward()
    (forward, arguments), (backward, backward_arguments) = calls.made
    assert (forward.name(), arguments[-1]) == (f"pano_kernels::{case.op}", backend.name)
    opcheck(forward, arguments)
    opcheck(
        backward, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, backward_arguments)
    )


@tiny
def test_gradcheck_to_second_order(case):
    operands = leaves_of({name: each.double() for name, each in case.operands().items()})

    def function(*values):
        return case.ours(**dict(zip(operands, values)))

    assert torch.autograd.gradcheck(
        function, list(operands.values()), check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, list(operands.values()), fast_mode=True)


def small_step_derivative(function, operands):
    """In float64, along a direction of all ones."""
    shifted = (
        {name: each.double() + step for name, each in operands.items()} for step in (1e-6, -1e-6)
    )
    ahead, behind = (function(**each) for each in shifted)
    return (ahead - behind) / 2e-6


@pytest.mark.parametrize(
    "case", [each for name, each in TINY.items() if name != "loss"], ids=lambda case: case.op
)
def test_float32_forward_mode(case):
    operands = case.operands()
    with forward_ad.dual_level():
        duals = {
            name: forward_ad.make_dual(each, torch.ones_like(each))
            for name, each in operands.items()
        }
        tangent = forward_ad.unpack_dual(case.ours(**duals)).tangent
        with pk.use_backend("cpu"), pytest.raises(pk.BackendError, match="no forward-mode"):
            case.ours(**duals)
    compare.assert_close(tangent, small_step_derivative(case.oracle, operands))


@tiny
def test_float32_second_derivatives_and_torch_func(case):
    def penalty(**operands):
        first = torch.autograd.grad(
            case.ours(**operands).square().sum(), list(operands.values()), create_graph=True
        )
        return sum(each.square().sum() for each in first)

    compare.assert_matches(penalty, penalty, case.operands(), "cpu")  # float64 passed gradgradcheck
    gradients = torch.func.grad(lambda operands: case.ours(**operands).sum())(case.operands())
    leaves = leaves_of(case.operands())
    case.oracle(**leaves).sum().backward()
    for name, gradient in gradients.items():
        compare.assert_close(gradient, leaves[name].grad, name=name)


@tiny
def test_autocast(backend, case):
    def ours(**operands):
        with torch.autocast(backend.device, torch.bfloat16):
            return case.ours(**operands)

    # Offsets that bfloat16 cannot hold, beside values that it can.
    operands = {
        name: each if name == "offset" else each.bfloat16().float()
        for name, each in case.on(backend).items()
    }
    if "offset" in operands:
        operands["offset"][:, 1::2] += 300 * case.wrap
    actual = compare.with_gradients(ours, operands, backend.device)
    expected = compare.with_gradients(case.oracle, operands, dtype=torch.float64)
    assert actual["output"].dtype == (torch.bfloat16 if case.autocasts else torch.float32)
    for name, tensor in actual.items():
        compare.assert_close(tensor, expected[name], torch.bfloat16, name)


@tiny
@kernels
@pytest.mark.compiler_stack
@pytest.mark.sampled
def test_compiled_once_for_all_sizes(backend, case):
    case.on(backend)
    torch.compiler.reset()
    function = torch.compile(
        case.traceable(backend.device), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for size in ((17, 23), (11, 13)):
        resized = dataclasses.replace(case, size=size)
        with torch._dynamo.config.patch(recompile_limit=1):
            compare.assert_matches(function, resized.oracle, resized.operands(), backend.device)


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.compiler_stack
@pytest.mark.release
def test_inductor(backend):
    if backend.emulated:
        pytest.skip("the shim runs under sanitizers, which a compiler should not")
    conv = TINY["conv"]

    def network(weight, input, **others):
        x = conv.ours(input=input.sin(), weight=2 * weight, **others).permute(0, 1, 3, 2) / 8
        x = pk.fast_attention(x, x, pk.channel_attention(pk.position_attention(x, x, x)))
        return pk.upsample_cross_entropy(x, pk.upsample_argmax(input[:, :2], (9, 9)))

    torch.compiler.reset()
    actual = compare.with_gradients(
        torch.compile(network, fullgraph=True), conv.operands(), backend.device
    )
    with pk.use_backend("reference"):
        expected = compare.with_gradients(network, conv.operands(), dtype=torch.float64)
    for name, tensor in actual.items():
        compare.assert_close(tensor, expected[name], name=name)


class Holding(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, operands):
        return self.function(**operands)


@tiny
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.compiler_stack)])
def test_export_keeps_the_op_and_its_gradients(case, strict):
    program = torch.export.export(Holding(case.traceable("cpu")), (case.operands(),), strict=strict)
    assert f"torch.ops.pano_kernels.{case.op}" in program.graph_module.code
    module = program.module()
    compare.assert_matches(
        lambda **operands: module(operands), case.oracle, case.operands(1), "cpu"
    )


@pytest.mark.parametrize("backend", ["cpu", "cuda"], indirect=True)
@pytest.mark.compiler_stack
def test_argmax_passes_opcheck(backend):
    logits = torch.randn(2, 3, 4, 5, device=backend.device)
    opcheck(torch.ops.pano_kernels.upsample_argmax.default, (logits, [7, 9], False, backend.name))


def test_argmax_exports_with_a_free_size():
    module = Holding(lambda logits: pk.upsample_argmax(logits[..., ::2, ::2], logits.shape[2:]))
    free = {"logits": {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(
        module, ({"logits": torch.randn(1, 3, 8, 10)},), dynamic_shapes=(free,)
    )
    other = {"logits": torch.randn(1, 3, 12, 6)}
    assert torch.equal(program.module()(other), module(other))


@tiny
def test_meta_and_inference_tensors(case):
    expected = case.oracle(**case.operands())
    assert (
        case.ours(**{name: each.to("meta") for name, each in case.operands().items()}).shape
        == expected.shape
    )
    with torch.inference_mode():
        compare.assert_close(case.ours(**case.operands()), expected)


@tiny
def test_a_vectorised_jacobian(case):
    names, values = zip(*case.operands().items())
    actual, expected = (
        torch.autograd.functional.jacobian(
            lambda *given, run=run: run(**dict(zip(names, given))), values, vectorize=vectorize
        )
        for run, vectorize in ((case.ours, True), (case.oracle, False))
    )
    for name, *pair in zip(names, actual, expected):
        compare.assert_close(*pair, name=name)
