"""A bilinear resize fused with what follows it, so that full-size logits never exist."""

from pano_kernels.ops.upsample.functional import upsample_argmax, upsample_cross_entropy

__all__ = ["upsample_argmax", "upsample_cross_entropy"]
