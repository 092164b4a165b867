"""The attention ops in plain PyTorch. This defines them."""

import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import backends, tensors

NORM_EPS = 1e-12


def as_tokens(x: Tensor, heads: int = 1) -> Tensor:
    """[B, heads, C / heads, H·W], in the accumulator type."""
    return x.to(tensors.compute_dtype(x.dtype)).flatten(2).unflatten(1, (heads, -1))


def _as_feature_map(tokens: Tensor, like: Tensor) -> Tensor:
    x = tokens.flatten(1, 2).unflatten(2, like.shape[2:]).to(like.dtype)
    return x.contiguous(memory_format=tensors.memory_format(like))


def position_weights(query: Tensor, key: Tensor, heads: int, scale: float) -> Tensor:
    """[B, heads, query pixels, key pixels]."""
    with tensors.without_autocast(query):
        return (as_tokens(query, heads).mT @ as_tokens(key, heads) * scale).softmax(-1)


def position_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float
) -> Tensor:
    with tensors.without_autocast(query):
        if backends.is_lowering():  # With keys as rows, nothing but the keys is transposed.
            weights = ((as_tokens(key, heads) * scale).mT @ as_tokens(query, heads)).softmax(-2)
        else:
            weights = position_weights(query, key, heads, scale).mT
        return _as_feature_map(as_tokens(value, heads) @ weights, query)


def channel_attention(x: Tensor) -> Tensor:
    tokens = as_tokens(x)
    with tensors.without_autocast(x):
        return _as_feature_map((-(tokens @ tokens.mT)).softmax(-1) @ tokens, x)


def fast_attention(query: Tensor, key: Tensor, value: Tensor, averaged: bool) -> Tensor:
    with tensors.without_autocast(query):
        queries, keys = (F.normalize(as_tokens(each), dim=2, eps=NORM_EPS) for each in (query, key))
        context = as_tokens(value) @ keys.mT
        return _as_feature_map((context / keys.shape[3] if averaged else context) @ queries, query)
