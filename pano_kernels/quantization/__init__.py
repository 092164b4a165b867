"""Post-training INT8 quantization for any runtime: calibration, scales and bias correction."""

from pano_kernels.quantization.calibration import ActivationObserver
from pano_kernels.quantization.scales import (
    QMAX,
    activation_qparams,
    activation_scale,
    bias_correction,
    weight_scales,
)

__all__ = [
    "QMAX",
    "ActivationObserver",
    "activation_qparams",
    "activation_scale",
    "bias_correction",
    "weight_scales",
]
