"""Runs a function with its gradients, and compares the results with float64 ones."""

import torch

# The largest error allowed, over the largest expected magnitude.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def assert_close(actual, expected, dtype=None, name="result"):
    assert actual.shape == expected.shape, name
    tolerance = TOLERANCE[dtype or actual.dtype]
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, scale = (actual - expected).abs().max(), expected.abs().max()
    assert error <= tolerance * scale, f"{name}: error {error:.3g} beside values of {scale:.3g}"


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def strided(tensor):
    """The same values, misaligned, with NaN between them and no axis of stride 1."""
    room = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": channels_last,
    "strided": strided,
}


def with_gradients(function, operands, device="cpu", dtype=None, layout="contiguous", wanted=None):
    """{"output": ..., operand name: its gradient}, from fresh copies of the operands."""
    arrange = LAYOUTS[layout]
    leaves = {
        name: arrange(tensor.to(device, dtype, copy=True)).requires_grad_(
            name in (wanted or operands)
        )
        for name, tensor in operands.items()
    }
    output = function(**leaves)
    # Eighths are exact in every type, so that each side gets the same gradient.
    upstream = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(7)) / 8
    upstream = upstream if output.dim() else torch.tensor(0.75)
    sources = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(output, list(sources.values()), arrange(upstream.to(output)))
    return {"output": output.detach(), **dict(zip(sources, gradients))}


def assert_matches(function, oracle, operands, device, dtype=torch.float32, **how):
    """Compare output and gradients with the oracle's in float64, on the same rounded operands."""
    operands = {name: tensor.to("cpu", dtype) for name, tensor in operands.items()}
    actual = with_gradients(function, operands, device, **how)
    expected = with_gradients(oracle, operands, dtype=torch.float64)
    for name, tensor in actual.items():
        assert_close(tensor, expected[name], dtype, name)
    return actual
