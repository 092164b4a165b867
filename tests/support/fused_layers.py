"""A layer for each fused Triton kernel at a panorama's sizes, to compile without running."""

import torch

from pano_kernels.ops import fused

_STAGE_1, _STAGE_4 = (100, 512), (13, 64)


def _layers(dtype):
    def x(channels, size):
        return torch.empty(1, *size, channels, dtype=dtype).permute(0, 3, 1, 2)

    def w(*shape):
        return torch.zeros(shape, dtype=dtype)

    feed_forward = {
        "input": x(64, _STAGE_1), "residual": x(64, _STAGE_1), "epsilon": 1e-6,
        "expand": w(256, 64, 1, 1), "depthwise": w(256, 1, 3, 3), "padding": [1] * 4,
        "depthwise_activation": "gelu", "project": w(64, 256, 1, 1),
    }  # fmt: skip
    dmlp = {"depthwise": w(128, 1, 3, 3), "predictor": w(384, 128, 1, 1), "weight": w(128, 128)}
    dpe = {"predictor": w(27, 512, 3, 3), "weight": w(128, 512, 3, 3), "activation": "gelu"}
    norm = {"input": x(64, _STAGE_1), "weight": w(64), "bias": w(64)}
    return {
        "feed-forward": (fused.inverted_residual, feed_forward),
        "conv128": (fused.conv2d, {"input": x(128, _STAGE_1), "weight": w(128, 128, 3, 3)}),
        "fused-dpe512": (fused.deform_layer, {"input": x(512, _STAGE_4), **dpe}),
        "fused-dmlp": (fused.deform_layer, {"input": x(128, _STAGE_1), **dmlp}),
        "layer-norm": (fused.layer_norm, norm),
        "group-norm": (fused.group_norm_affine, {**norm, "groups": 1}),
        "resize": (fused.resize, {"input": x(19, _STAGE_4), "size": _STAGE_1}),
        "pool": (fused.pool2d, {"input": x(64, _STAGE_1), "kind": "max", "kernel": [2, 2]}),
    }


NAMES = list(_layers(torch.float16))


def call(name, dtype):
    op, named = _layers(dtype)[name]
    return op(*op.positional(**named))
