"""Position, channel and fast attention."""

from pano_kernels.ops.attention.functional import (
    channel_attention,
    fast_attention,
    position_attention,
    position_attention_map,
)

__all__ = ["channel_attention", "fast_attention", "position_attention", "position_attention_map"]
