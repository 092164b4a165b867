"""Runs a plugin node on the CPU kernels, from nothing but its attributes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from pano_kernels.export import stitch_file
from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.geometry.projection import UNSEEN
from pano_kernels.ops import fused
from pano_kernels.ops.deform import deform_conv2d
from pano_kernels.ops.fused import packing
from pano_kernels.ops.stitch import stitch
from pano_kernels.ops.upsample import upsample_argmax

Kernel = Callable[..., Tensor]  # from the node's inputs to its output


class _Attributes:
    def __init__(self, attributes: Iterable[ir.Attr]) -> None:
        self._values = {each.name: each.value for each in attributes}

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise ValueError(f"it lacks the attribute {name}")
        return value

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A plugin sees only the values, so their own shape counts for nothing."""
        values = torch.tensor(self[name].numpy()).flatten()
        if shape and len(values) != math.prod(shape):
            raise ValueError(f"{name} needs {math.prod(shape)} values, and has {len(values)}")
        return packing.freeze(values.view(shape or -1))

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return None if self.get(name) is None else self.tensor(name, *shape)

    def weighted(self, name: str, *shape: int) -> dict[str, Tensor | None]:
        bias = "bias" if name == "weight" else f"{name}_bias"
        return {name: self.tensor(name, *shape), bias: self.optional(bias, shape[0])}

    def activations(self, *prefixes: str) -> dict[str, Any]:
        """By default, those of the epilogue."""
        found = {}
        for prefix in prefixes or ("", "final_"):
            found[f"{prefix}activation"] = self.get(f"{prefix}activation", "")
            found[f"{prefix}parameters"] = self.optional(f"{prefix}parameters")
        return found


def _run(op: fused.FusedOp, x: Tensor, **named: Any) -> Tensor:
    return op(*op.positional(input=x, **named))


def _with_epilogue(op: fused.FusedOp, given: _Attributes, **named: Any) -> Kernel:
    named |= given.activations()
    return lambda x, residual=None: _run(op, x, residual=residual, **named)


def _deform_conv(given: _Attributes) -> Kernel:
    outputs, depth = given["out_channels"], given["channels"] // given.get("groups", 1)
    weight = given.tensor("weight", outputs, *given["kernel_size"], depth).permute(0, 3, 1, 2)
    weight, bias = weight.contiguous(), given.optional("bias", outputs)
    stride, padding, dilation = (
        tuple(given.get(name, [default] * 2))
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    masks, wrap = given.get("has_mask", 0), bool(given.get("wrap"))
    offsets = 2 * given.get("offset_groups", 1) * math.prod(given["kernel_size"])
    epilogue = _with_epilogue(fused.affine, given)

    def run(x: Tensor, offset: Tensor, *rest: Tensor) -> Tensor:
        if offset.shape[1] != offsets:
            raise ValueError(f"offset needs {offsets} channels, got {offset.shape[1]}")
        mask = rest[0] if masks else None
        x = deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask, wrap=wrap)
        return epilogue(x, *rest[masks:])

    return run


def _deform_layer(given: _Attributes) -> Kernel:
    channels, side = given["channels"], given.get("kernel_size", 1)
    depthwise = given.optional("depthwise", channels, 1, 3, 3)
    window, samples = ([side] * 2, side**2) if depthwise is None else ([], channels)
    return _with_epilogue(
        fused.deform_layer, given, depthwise=depthwise,
        stride=given.get("stride", 1), wrap=bool(given.get("wrap")),
        **given.weighted("weight", given["out_channels"], channels, *window),
        **given.weighted("predictor", 3 * samples, channels, side, side),
    )  # fmt: skip


def _attention(given: _Attributes) -> Kernel:
    depth, outputs = given["depth"], given["out_channels"]
    key_first, value_first = given.get("key_first", 0), given.get("value_first", 0)
    options = {"heads": given.get("heads", 1), "scale": given.get("scale", 1.0)}
    query, bias = given.optional("query"), given.optional("query_bias", depth)
    query = None if query is None else packing.freeze(query.view(depth, -1, 1, 1))
    epilogue = _with_epilogue(fused.affine, given)

    def run(x: Tensor, key: Tensor, value: Tensor, *residual: Tensor) -> Tensor:
        x = x if query is None else _run(fused.conv2d, x, weight=query, bias=bias)
        key, value = key.narrow(1, key_first, depth), value.narrow(1, value_first, outputs)
        return epilogue(_run(fused.attention, x, key=key, value=value, **options), *residual)

    return run


def _feed_forward(given: _Attributes) -> Kernel:
    hidden = given["hidden_channels"]
    return _with_epilogue(
        fused.inverted_residual, given, epsilon=given.get("epsilon", -1.0), padding=[1] * 4,
        **given.weighted("expand", hidden, given["channels"], 1, 1),
        **given.weighted("depthwise", hidden, 1, 3, 3),
        **given.weighted("project", given["out_channels"], hidden, 1, 1),
        **given.activations("expand_", "depthwise_"),
    )  # fmt: skip


def _layer_norm(given: _Attributes) -> Kernel:
    channels = given["channels"]
    weight, bias = (given.optional(name, channels) for name in ("weight", "bias"))
    return _with_epilogue(
        fused.layer_norm, given, epsilon=given.get("epsilon", 1e-5),
        weight=torch.ones(channels) if weight is None else weight,
        bias=torch.zeros(channels) if bias is None else bias,
    )  # fmt: skip


def _stitch(given: _Attributes) -> Kernel:
    content = given["stitch_file"].tobytes()[: given["stitch_file_bytes"]]
    lut, sizes, affine = stitch_file.decode(content)
    scale, shift = affine[..., None, None]

    def run(*words: Tensor) -> Tensor:
        # As floats, since the CPU blends bytes in fixed point.
        frames = [
            each.contiguous().view(torch.uint8)[..., : 3 * width].unflatten(2, (width, 3)).float()
            for each, (_, width) in zip(words, sizes, strict=True)
        ]
        return stitch([each.permute(0, 3, 1, 2) for each in frames], lut) * scale + shift

    return run


def _labels(given: _Attributes) -> Kernel:
    (height, width), margin = given["size"], given.get("margin", 0)
    table = torch.tensor(given.get("labels", range(UNSEEN + 1)), dtype=torch.int32)
    seen = given.optional("seen", height, width - 2 * margin)
    aligns_sum, aligns = (bool(given.get(f"align_corners{each}")) for each in ("_sum", ""))

    def run(total: Tensor, *others: Tensor) -> Tensor:
        for each in others:
            size = list(total.shape[2:])
            total = _run(fused.resize, each, size=size, align_corners=aligns_sum, residual=total)
        classes = upsample_argmax(total, (height, width), align_corners=aligns)
        labels = table[classes[..., margin : width - margin]]
        return labels if seen is None else labels.masked_fill(seen == 0, UNSEEN)

    return run


KERNELS: dict[str, Callable[[_Attributes], Kernel]] = {
    nodes.DEFORM_CONV: _deform_conv,
    nodes.DEFORM_LAYER: _deform_layer,
    nodes.ATTENTION: _attention,
    nodes.FEED_FORWARD: _feed_forward,
    nodes.LAYER_NORM: _layer_norm,
    nodes.STITCH: _stitch,
    nodes.LABELS: _labels,
}


def load(op_type: str, attributes: Iterable[ir.Attr], input_count: int) -> Kernel:
    """Raises ValueError for a node that is damaged, or that this release does not know."""
    given = _Attributes(attributes)
    if op_type not in KERNELS or given["plugin_version"] != nodes.VERSION:
        raise ValueError(
            f"this release has no plugin {op_type} of version {given['plugin_version']}; "
            "upgrade pano-kernels, or export the file again"
        )
    kernel, count = KERNELS[op_type](given), input_count + 1
    flags: Sequence[int] = [0] * count if op_type == nodes.STITCH else given["channels_last"]
    if len(flags) != count:
        raise ValueError(f"channels_last needs {count} flags, and has {len(flags)}")

    def run(*inputs: Tensor) -> Tensor:
        result = kernel(*(x.permute(0, 3, 1, 2) if last else x for x, last in zip(inputs, flags)))
        return result.permute(0, 2, 3, 1) if flags[-1] else result

    return run
