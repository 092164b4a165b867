"""Weights in the order that the CPU kernels read them. The structs are those of csrc/cpu/api.h."""

import math
import platform
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels.ops._core import backends, native
from pano_kernels.ops.fused import int8
from pano_kernels.ops.fused.int8 import QParams

PANEL, VECTOR = 64, 16  # floats; every instruction set's own sizes divide these
DIRECT, WINOGRAD_DOWN, WINOGRAD_ACROSS, WINOGRAD_2D = range(4)
FLOATS, BF16, INT8, INT8_IN_16_BITS, INT8_BY_DOT_PRODUCT, INT16, INT16_BY_DOT_PRODUCT = range(7)
NO_MATRIX = 0, 0, 0, 0, 0, 1, FLOATS, 0, (0, 0), True
_POINTS = 0, 0.625, -0.625, 1.5, -1.5  # and ∞, as in csrc/cpu/gemm/winograd.h
_WINOGRAD = [
    *([p**k / math.prod(p - q for q in _POINTS if q != p) for k in range(3)] for p in _POINTS),
    [0, 0, 1],
]

# As in csrc/cpu/ops/conv2d_winograd.cpp. The input's transform grows values at most 28 times.
_INT16_GAIN, _INT16_CHUNK = 2, 256
_LARGEST_INT16_SUM = 2**31 // (28 * 255 * _INT16_GAIN) - _INT16_CHUNK

_packed: dict[int, dict[object, Any]] = {}  # by the id of a frozen tensor


def freeze(tensor: Tensor) -> Tensor:
    """Promises that its values never change, so that what is packed from it can be kept."""
    if id(tensor) not in _packed:
        _packed[id(tensor)] = {}
        weakref.finalize(tensor, _packed.pop, id(tensor))
    return tensor


def once[T](pack: Callable[..., T], first: Any, *others: Any) -> T:
    """pack(first, *others), which is done only once if every tensor among them is frozen."""
    tensors = [each for each in others if isinstance(each, Tensor)]
    if not all(id(each) in _packed for each in (first, *tensors)):
        return native.keep(pack(first, *others))
    key = (
        pack,
        first.is_cpu and native.instruction_set(),
        *(id(each) if isinstance(each, Tensor) else each for each in others),
    )
    if key not in (known := _packed[id(first)]):
        # Holding the other tensors keeps their ids from being used again.
        known.setdefault(key, (pack(first, *others), tensors))
    return known[key][0]


def has_bfloat16() -> bool:
    return (
        not native.load_failure("cpu")
        and native.instruction_set() == "avx512"
        and native.module("cpu").has_bfloat16()
    )


def check_bfloat16(wanted: bool) -> bool:
    if wanted and not has_bfloat16():
        raise backends.BackendError("bfloat16 needs a CPU with AVX512-BF16")
    return wanted


def int8_operands() -> int:
    """The fastest way in which this CPU multiplies bytes."""
    if native.module("cpu").has_dot_product(name := native.instruction_set()):
        return INT8_BY_DOT_PRODUCT
    return INT8 if name == "baseline" else INT8_IN_16_BITS


def int16_operands() -> int:
    has_vnni = int8_operands() == INT8_BY_DOT_PRODUCT and not is_arm()
    return INT16_BY_DOT_PRODUCT if has_vnni else INT16


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def padded(values: Tensor, multiple: int = VECTOR) -> Tensor:
    """A contiguous copy, padded along the last axis."""
    return F.pad(values, (0, -values.shape[-1] % multiple)).contiguous()


class Matrix(NamedTuple):
    weights: Tensor
    bias: Tensor
    depth: int
    outputs: int
    groups: int
    operands: int = FLOATS
    scales: Tensor | None = None
    qparams: QParams = ()  # of the left operand
    skips_padding: bool = True

    def struct(self, left_is_bytes: bool = False) -> tuple[Any, ...]:
        """PackedMatrix."""
        components, _, width = self.weights.shape[2:5]
        check_bfloat16(self.operands == BF16)
        scale, zero_point = int8.struct(self.qparams or (0, 0))
        words = self.depth * self.weights.itemsize // 4
        depth, scale = (words, 0) if left_is_bytes else (self.depth, scale)
        return (
            self.weights.data_ptr(), self.bias.data_ptr(), depth, self.outputs, width, components,
            self.operands, native.address(self.scales), (scale, zero_point), self.skips_padding,
        )  # fmt: skip


def _panel_width() -> int:
    """That of a register tile, so that a panel is dense in the L1 cache."""
    return PANEL if native.instruction_set() == "avx512" else VECTOR


def merged_groups(outputs: int, groups: int) -> int:
    """How many are left once narrow ones are joined, with zeros between, to fill a vector."""
    fewer = (n for n in range(groups, 0, -1) if groups % n == 0 and outputs // n >= VECTOR)
    return next(fewer, 1)


def _block_diagonal(weight: Tensor, groups: int, fewer: int) -> Tensor:
    """[groups, outputs, channels, kh, kw] of the merged groups."""
    blocks = weight.unflatten(0, (fewer, groups // fewer, -1))
    if groups == fewer:
        return blocks[:, 0]
    spread = torch.diag_embed(blocks.movedim(1, -1), dim1=1, dim2=3)
    return spread.flatten(3, 4).flatten(1, 2)


def _as_int16(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers and each column's scale, as fine as no chunk's sum can overflow."""
    sizes, block = matrices.abs(), 16
    totals = F.pad(sizes, (0, 0, 0, -sizes.shape[2] % block)).unflatten(2, (-1, block)).sum(3)
    span = min(totals.shape[2], _INT16_CHUNK // block + 1)  # A chunk may start within a block.
    sums = totals.unfold(2, span, 1).sum(4).amax(2, keepdim=True)
    steps = (sums / _LARGEST_INT16_SUM).maximum(sizes.amax(2, keepdim=True) / 32767).clamp(1e-30)
    return torch.div(matrices, steps, out=sizes).round_(), steps


def matrix(
    weight: Tensor,
    bias: Tensor | None,
    bf16: bool = False,
    algorithm: int = DIRECT,
    groups: int = 1,
    scale: Tensor | None = None,
    qparams: QParams = (),
) -> Matrix:
    """From a convolution's [O, C / groups, kh, kw].

    With its input's `qparams` it is int8, by each output's `scale`, or for WINOGRAD_2D int16.
    """
    weight = weight if scale is None else int8.whole_weights(weight, scale)
    fewer = merged_groups(len(weight), groups)
    taps = _block_diagonal(weight, groups, fewer).permute(0, 3, 4, 2, 1)
    outputs, transform = taps.shape[-1], taps.new_tensor(_WINOGRAD)
    if algorithm == DIRECT:
        matrices = taps.reshape(fewer, 1, -1, outputs)
    elif algorithm == WINOGRAD_2D:  # Each component is stored as a group.
        both = torch.kron(transform.double(), transform.double()).to(taps.dtype)
        matrices = (both @ taps.reshape(9, -1)).view(36, 1, -1, outputs)
    else:
        along = taps.transpose(1, 2) if algorithm == WINOGRAD_ACROSS else taps
        matrices = (transform @ along.reshape(fewer, 3, -1)).view(fewer, 6, -1, outputs)
    if qparams and scale is None:
        matrices, steps = _as_int16(matrices)
    depth, width = matrices.shape[2], min(_panel_width(), outputs + -outputs % VECTOR)
    matrices = padded(matrices, width) if outputs % width else matrices
    panels = matrices.unflatten(3, (-1, width)).permute(0, 3, 1, 2, 4)
    biases = weight.new_zeros(len(weight)) if bias is None else bias

    def packed(dtype: torch.dtype, biases: Tensor) -> tuple[Tensor, Tensor, int, int, int]:
        together, rows = 4 // dtype.itemsize, panels.to(dtype)
        rows = F.pad(rows, (0, 0, 0, -depth % together)) if depth % together else rows
        words = rows.unflatten(3, (-1, together))
        return native.in_large_pages(words.mT), by_group(biases), depth, outputs, fewer

    def by_group(values: Tensor) -> Tensor:
        return padded(values.reshape(fewer, -1), PANEL)

    if not qparams:
        return Matrix(*packed(torch.bfloat16 if bf16 else panels.dtype, biases), BF16 * bf16)
    if scale is None:
        scales = padded(steps * qparams[0] / _INT16_GAIN, PANEL)
        return Matrix(*packed(torch.int16, biases), int16_operands(), scales, qparams)
    operands = int8_operands()
    if (
        operands == INT8_IN_16_BITS
        and int8.partial_sums(matrices.mT).max() > int8.LARGEST_PARTIAL_SUM
    ):
        operands = INT8
    # What the kernel multiplies where the activation is 0. The bias takes that out again.
    zero = qparams[1] - 128 * (operands == INT8_BY_DOT_PRODUCT and is_arm())
    scales = scale * qparams[0]
    biases = biases - zero * scales * weight.sum((1, 2, 3))
    return Matrix(*packed(torch.int8, biases), operands, by_group(scales), qparams, zero == 0)


def _depthwise(weight: Tensor, bias: Tensor | None) -> Tensor:
    biases = weight.new_zeros(len(weight)) if bias is None else bias
    rows = padded(torch.cat([weight.transpose(1, 2).flatten(1).T, biases[None]]))
    return rows.unflatten(1, (-1, VECTOR)).transpose(0, 1).contiguous()


def depthwise(
    weight: Tensor | None, bias: Tensor | None, activation: tuple[int, int] = (0, 0)
) -> tuple[Any, ...]:
    """Depthwise, from [C, C / groups, kh, kw]."""
    if weight is None:
        return 0, 1, activation
    rows = once(_depthwise, weight, bias)
    return rows.data_ptr(), weight.shape[1], activation
