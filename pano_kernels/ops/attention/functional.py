"""The public attention ops. None includes a residual, or DANet's scale gamma."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pano_kernels.ops._core import tensors
from pano_kernels.ops._core.registration import Gemm, Op
from pano_kernels.ops._core.tracing import fx_leaf
from pano_kernels.ops.attention import reference

# Kernels index pixels and channels in 32 bits.
MAX_PIXELS = 2**30

_QKV = "Tensor query, Tensor key, Tensor value"


def _check_feature_map(
    op: str, name: str, tensor: Tensor, layout: str, like: Tensor | None = None
) -> None:
    tensors.check_tensor(op, name, tensor, layout, like)
    tensors.check_filled(op, name, tensor)
    if tensor.shape[2] * tensor.shape[3] > MAX_PIXELS:
        raise ValueError(f"{op}: {name} has shape {list(tensor.shape)}; the limit is 2^30 pixels")
    if like is not None:
        tensors.check_same_dtype(op, name, tensor, like)
        if tensor.shape[0] != like.shape[0]:
            raise ValueError(
                f"{op}: {name} has a batch of {tensor.shape[0]}, but query {like.shape[0]}"
            )


def _check_qkv(
    op: str, query: Tensor, key: Tensor, value: Tensor, heads: int = 1, scale: float = 1.0
) -> None:
    _check_feature_map(op, "query", query, "B, D, H, W")
    _check_feature_map(op, "key", key, "B, D, h, w", query)
    _check_feature_map(op, "value", value, "B, C, h, w", query)
    if key.shape[1] != query.shape[1]:
        raise ValueError(f"{op}: key needs query's {query.shape[1]} channels, got {key.shape[1]}")
    if value.shape[2:] != key.shape[2:]:
        raise ValueError(
            f"{op}: value needs key's size {list(key.shape[2:])}, got {list(value.shape[2:])}"
        )
    if heads < 1 or query.shape[1] % heads or value.shape[1] % heads:
        raise ValueError(
            f"{op}: heads must divide query's {query.shape[1]} channels "
            f"and value's {value.shape[1]}, got {heads}"
        )
    if not -math.inf < scale < math.inf:
        raise ValueError(f"{op}: scale must be finite, got {scale}")


def _output(query: Tensor, value: Tensor) -> Tensor:
    batch, _, height, width = query.shape
    return tensors.empty_like(query, (batch, value.shape[1], height, width))


def _empty_float32(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty((like.shape[0], *shape), dtype=torch.float32)


def _position_gemms(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: object
) -> list[Gemm]:
    pairs = 2 * query[0] * math.prod(query[2:]) * math.prod(key[2:])
    return [(pairs * query[1], [0], [1]), (pairs * value[1], [0, 1], [2])]


def _fast_gemms(query: torch.Size, key: torch.Size, value: torch.Size, *_: object) -> list[Gemm]:
    return [
        (2 * math.prod(key) * value[1], [1], [2]),
        (2 * math.prod(query) * value[1], [1, 2], [0]),
    ]


def _kernels(name: str) -> dict[str, str]:
    modules = {"cpu": "cpu", "triton": "triton", "cuda": "portable", "reference": "portable"}
    return {backend: f"{__package__}.{each}_backend:{name}" for backend, each in modules.items()}


position_op = Op(
    "position_attention",
    operands=_QKV,
    options="int heads, float scale",
    check=_check_qkv,
    # With each query's log-sum-exp.
    allocate=lambda query, key, value, heads, scale: (
        _output(query, value),
        _empty_float32(query, heads, query.shape[2] * query.shape[3]),
    ),
    reference=reference.position_attention,
    kernels=_kernels("position"),
    gemms=_position_gemms,
    extras=1,
    keeps_output=True,
)
_channel = Op(
    "channel_attention",
    operands="Tensor x",
    check=lambda op, x: _check_feature_map(op, "x", x, "B, C, H, W"),
    allocate=lambda x: (tensors.empty_like(x), _empty_float32(x, x.shape[1], x.shape[1])),
    reference=reference.channel_attention,
    kernels=_kernels("channel"),
    gemms=lambda x: 2 * [(2 * math.prod(x) * x[1], [0], [0])],
    extras=1,
)
_fast = Op(
    "fast_attention",
    operands=_QKV,
    options="bool averaged",
    check=lambda op, query, key, value, _: _check_qkv(op, query, key, value),
    allocate=lambda query, key, value, _: (
        _output(query, value),
        _empty_float32(query, key.shape[1], value.shape[1]),
    ),
    reference=reference.fast_attention,
    kernels=_kernels("fast"),
    gemms=_fast_gemms,
    extras=1,
)


@fx_leaf
def position_attention(
    query: Tensor, key: Tensor, value: Tensor, *, heads: int = 1, scale: float = 1.0
) -> Tensor:
    """softmax(scale · QKᵀ)V over pixels: exact, and in memory linear in them, backward too.

    Args:
        query: [B, D, H, W], in any memory format. A channels-last query gives such a result.
        key: [B, D, h, w].
        value: [B, C, h, w].
        heads: how many equal groups of channels attend independently.
        scale: 1 in DANet; (D / heads) ** -0.5 in a transformer.

    Returns:
        [B, C, H, W].
    """
    return position_op(*tensors.autocast(query, key, value), heads, scale)


@fx_leaf
def channel_attention(x: Tensor) -> Tensor:
    """softmax(−XXᵀ)X over the channels of x [B, C, H, W], as in DANet's released code."""
    return _channel(*tensors.autocast(x))


@fx_leaf
def fast_attention(query: Tensor, key: Tensor, value: Tensor, *, averaged: bool = False) -> Tensor:
    """FANet's Q̂(K̂ᵀV), where each pixel's query and key are L2-normalised. There is no softmax.

    Shapes are those of `position_attention`. `averaged` divides K̂ᵀV by the number of keys, while
    it is still float32.
    """
    return _fast(*tensors.autocast(query, key, value), bool(averaged))


@fx_leaf
def position_attention_map(
    query: Tensor,
    key: Tensor,
    pixels_yx: Sequence[tuple[int, int]],
    *,
    heads: int = 1,
    scale: float = 1.0,
) -> Tensor:
    """Rows of the attention matrix: [B, heads, len(pixels_yx), h, w], each summing to 1."""
    op = "position_attention_map"
    _check_qkv(op, query, key, key, heads, scale)
    height, width = query.shape[2:]
    for y, x in pixels_yx:
        if not (0 <= y < height and 0 <= x < width):
            raise IndexError(f"{op}: pixels_yx has ({y}, {x}), outside the {height}x{width} query")
    rows, columns = [y for y, _ in pixels_yx], [x for _, x in pixels_yx]
    chosen = query[:, :, rows, columns][..., None]
    return reference.position_weights(chosen, key, heads, scale).unflatten(3, key.shape[2:])
