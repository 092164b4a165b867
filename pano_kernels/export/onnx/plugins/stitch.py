"""The rule that finds a stitch of camera frames, with its normalisation and its margins."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pano_kernels.export import stitch_file
from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.inference.graph import (
    Graph,
    Node,
    Value,
    dtype_of,
    has_constant,
    is_sole,
    match,
    match_sole,
    shape,
)
from pano_kernels.inference.operators import aten, is_op
from pano_kernels.inference.passes import patterns
from pano_kernels.ops.stitch import LookupTable


class _Stitch(NamedTuple):
    frames: list[Node]
    lut: LookupTable
    affine: Tensor  # float64 [2, 3]: the scale and the shift
    margin: int = 0


def _frame(value: Value) -> Node | None:
    """The graph's uint8 input [B, H, W, 3] that it holds, if nothing else reads that."""
    orders = []
    while given := match_sole(value, aten.permute.default, aten._to_copy.default):
        if dtype_of(value) not in (torch.uint8, torch.float32):
            return None
        orders += [list(given["dims"])] if "dims" in given else []
        value = given["input"]
    is_input = is_sole(value) and value.op == "placeholder" and dtype_of(value) == torch.uint8
    return value if is_input and orders == [[0, 3, 1, 2]] and shape(value)[3] == 3 else None


def _blend(node: Node) -> _Stitch | None:
    given = match(node, node.target)
    frames = [frame for each in given["frames"] if (frame := _frame(each)) is not None]
    if len(frames) < len(given["frames"]) or dtype_of(node) != torch.float32:
        return None
    if given["gains"] is not None or not has_constant(given, "affine", *LookupTable._fields):
        return None
    identity = torch.tensor([[1.0] * 3, [0.0] * 3])
    affine = identity if given["affine"] is None else given["affine"]
    return _Stitch(
        frames, LookupTable(*(given[name] for name in LookupTable._fields)), affine.double()
    )


def _with_margins(graph: Graph, node: Node) -> _Stitch | None:
    """cat([x[..., -margin:], x, x[..., :margin]])."""
    cat = match(node, aten.cat.default)
    if len(shape(node)) != 4 or cat["dim"] % 4 != 3 or len(cat["tensors"]) != 3:
        return None
    left, x, right = cat["tensors"]
    width, margin = shape(x)[3], shape(left)[3]
    for part, start in ((left, width - margin), (right, 0)):
        # A slice of the whole width has been dropped.
        source, columns = patterns.columns(part) or (part, range(width))
        if source is not x or columns != range(start, start + margin):
            return None
        if part is not x and not is_sole(part):
            return None
    found = _parse(graph, x) if isinstance(x, Node) and {*x.users} <= {left, right, node} else None
    return found._replace(margin=margin) if found and not found.margin else None


def _parse(graph: Graph, node: Node) -> _Stitch | None:
    if node.op != "call_function":
        return None
    if is_op(node, "stitch"):
        return _blend(node)
    if match(node, aten.cat.default):
        return _with_margins(graph, node)
    step = patterns.affine(graph, node)
    if not (step and step.is_constant_by_channel and is_sole(step.input)):
        return None
    if (found := _parse(graph, step.input)) is None:
        return None
    scale, shift = (
        torch.as_tensor(default if value is None else value, dtype=torch.float64).flatten()
        for value, default in ((step.scale, 1), (step.shift, 0))
    )
    affine = found.affine * scale
    return found._replace(affine=torch.stack([affine[0], affine[1] + shift]))


def select(graph: Graph, node: Node) -> Value | None:
    found = _parse(graph, node)
    if found is None or any(_parse(graph, user) for user in node.users):
        return None
    sizes = [shape(each)[1:3] for each in found.frames]
    seen = torch.stack([fields[2] > 0 for fields in found.lut.unpack()]).any(0)
    # The plugin reads no labels, but the format needs one.
    content = stitch_file.encode(found.lut, sizes, found.affine, [0], seen, found.margin)
    words = np.frombuffer(content + bytes(-len(content) % 4), "<i4")
    return nodes.call(
        graph, nodes.STITCH, found.frames, shape(node),
        stitch_file=torch.tensor(words), stitch_file_bytes=len(content),
    )  # fmt: skip
