"""Calibration and scales, without a runtime. tests/export has them in ONNX files."""

import math

import pytest
import torch

from pano_kernels import quantization


def observed(*batches):
    observer = quantization.ActivationObserver()
    for batch in batches:
        observer.update(batch)
    return observer


def scale_of(*batches):
    return quantization.activation_scale(observed(*batches).histogram)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_the_scale_is_as_good_as_a_search(size):
    torch.manual_seed(0)
    values = size * torch.randn(50_000, 4) * torch.randn(50_000, 4)

    def error(scale):
        return (values - (values / scale).round().clamp(-127, 127) * scale).square().mean()

    searched = min(map(error, values.abs().max() / 127 * torch.linspace(0.2, 1, 81)))
    assert error(scale_of(values)) < 1.02 * searched


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_accumulate(dtype):
    x = torch.randn(6, 3, 4, 5).to(dtype, memory_format=torch.channels_last)
    assert scale_of(*x.split(2)) == scale_of(x.float())
    torch.testing.assert_close(observed(*x.split(2)).channel_means, x.float().mean((0, 2, 3)))


def test_zeros_get_a_scale_of_one_and_infinities_none():
    assert scale_of(torch.zeros(2, 3)) == 1
    assert quantization.weight_scales(torch.tensor([[0.0, 0], [1, -254]])).tolist() == [1, 2]
    with pytest.raises(ValueError, match="not finite"):
        scale_of(torch.tensor([[1, math.inf]]))


def test_bias_correction_restores_a_linear_layers_mean():
    weight, x = torch.full((4, 64), 0.003), 1 + torch.rand(32, 64)
    weight[:, 0] = 1  # The small weights all round to zero.
    scales = quantization.weight_scales(weight)
    rounded = (weight / scales[:, None]).round() * scales[:, None]
    bias = quantization.bias_correction(weight, scales, observed(x).channel_means)
    torch.testing.assert_close((x @ rounded.T + bias).mean(0), (x @ weight.T).mean(0))


@pytest.mark.parametrize("slope", [0, 0.1, 1, -1])
def test_a_zero_point_is_as_good_as_a_search(slope):
    torch.manual_seed(0)
    values = torch.nn.functional.leaky_relu(torch.randn(20_000, 2) * torch.randn(20_000, 2), slope)

    def error(scale, zero):
        return (
            (values - ((values / scale + zero).round().clamp(0, 255) - zero) * scale)
            .square()
            .mean()
        )

    low, high = values.min().clamp(max=0), values.max()
    scales = (high - low) / 255 * torch.linspace(0.5, 1, 21)
    zeros = (255 * -low / (high - low) * torch.linspace(0.8, 1.2, 9)).round()
    searched = min(error(scale, zero) for scale in scales for zero in zeros)
    assert error(*quantization.activation_qparams(observed(values).by_sign)) < 1.05 * searched


def test_the_bias_of_groups_is_corrected():
    torch.manual_seed(0)
    weight, means, scales = torch.randn(6, 4, 3, 3), torch.randn(8), torch.full([6], 0.5)
    lost = weight - (weight / 0.5).round() * 0.5
    expected = torch.conv2d(means.view(1, 8, 1, 1).expand(-1, -1, 3, 3), lost, groups=2)
    torch.testing.assert_close(
        quantization.bias_correction(weight, scales, means), expected.flatten()
    )
