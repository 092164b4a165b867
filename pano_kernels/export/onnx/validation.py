"""Checks an ONNX file against a target's operator table. A build can succeed yet be wrong."""

import math
import os
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from pano_kernels.export import targets
from pano_kernels.export.onnx import batch, graphs
from pano_kernels.export.onnx.plugins import kernels, nodes

_KINDS = {
    ir.DataType.FLOAT: "F",
    ir.DataType.FLOAT16: "F",
    ir.DataType.INT32: "I",
    ir.DataType.INT64: "I",
    ir.DataType.BOOL: "B",
    ir.DataType.INT8: "Q",
    ir.DataType.UINT8: "U",
}
_MAX_SHOWN = 5


def _value_errors(value: ir.Value, target: targets.Target, max_batch: int | None) -> Iterator[str]:
    dims: list[Any] = [batch.dim_at(each, max_batch) for each in value.shape or ()]
    if value.shape is None or None in dims:
        yield f"{value.name} has no static shape"
    elif math.prod(dims) > targets.MAX_ELEMENTS:
        yield f"{value.name} is {dims}, and a tensor must have under 2^31 elements"
    if value.dtype not in _KINDS:
        yield f"{value.name} is {value.dtype}"
    if value.dtype == ir.DataType.FLOAT16 and "float16" in target.refusals:
        yield f"{value.name} is FLOAT16, and {target.refusals['float16']}"
    if value.dtype == ir.DataType.UINT8 and not (value.is_graph_input() or value.is_graph_output()):
        yield f"{value.name} is UINT8, which only the graph's inputs and outputs may be"


def _is_known_at_build(value: ir.Value) -> bool:
    """Given the inputs' shapes."""
    nodes = graphs.ancestors([value], _is_shape)
    read = (each for node in nodes if not _is_shape(node) for _, each in graphs.inputs(node))
    return not any(each.is_graph_input() and each.const_value is None for each in (value, *read))


def _is_shape(node: ir.Node) -> bool:
    return node.op_type == "Shape"


def _operator_specific_errors(node: ir.Node) -> Iterator[str]:
    """Constraints that the operator table cannot express."""
    dtypes = [each.dtype for _, each in graphs.inputs(node)]
    match node.op_type:
        case "MaxPool" if any(each.name for each in node.outputs[1:]):
            yield "it gives no indices; only 2x2 pooling that feeds max_unpool2d can be rewritten"
        case "GridSample" if dtypes[0] == ir.DataType.FLOAT16:
            yield "its grid would be FLOAT16 too, and so a quarter of a pixel off"
        case "QuantizeLinear" | "DequantizeLinear" if len(dtypes) > 2:
            zero_point = ir.convenience.get_const_tensor(graphs.operand(node, 2))
            if zero_point is not None and zero_point.numpy().any():
                yield "its zero point must be 0"
        case "Cast":
            cast_dtypes = dtypes[0], ir.DataType(graphs.attribute(node, "to"))
            if ir.DataType.UINT8 in cast_dtypes and not any(
                each.is_floating_point() for each in cast_dtypes if each
            ):
                yield "it cannot go from {} to {}; UINT8 casts only to and from floats".format(
                    *cast_dtypes
                )
        case "Pow" if dtypes[1] != dtypes[0]:
            yield f"its exponent is {dtypes[1]}, and must have its base's type"
        case "TopK" if len(dtypes) > 1:
            count = ir.convenience.get_const_tensor(graphs.operand(node, 1))
            if count is not None and count.numpy().max() > targets.MAX_TOP_K:
                yield f"k is {count.numpy().max()}, and the limit is {targets.MAX_TOP_K}"


def _node_errors(node: ir.Node, target: targets.Target) -> Iterator[str]:
    if node.op_type == "Constant":
        return
    if node.domain == nodes.DOMAIN:
        try:
            kernels.load(node.op_type, node.attributes.values(), len(node.inputs))
        except ValueError as error:
            yield str(error)
        return
    if node.domain or node.op_type not in target.operators:
        yield "there is no such operator without a plugin"
        return
    operator, first = target.operators[node.op_type], graphs.operand(node, 0)
    if first.dtype in _KINDS and _KINDS[first.dtype] not in operator.kinds:
        yield f"it cannot take {first.dtype}"
    if first.shape is not None and len(first.shape) not in operator.ranks:
        yield f"it cannot take {len(first.shape)} axes"
    for name, allowed in operator.attributes.items():
        value = graphs.attribute(node, name, allowed[0])
        if (list(value) if isinstance(value, tuple) else value) not in allowed:
            yield f"{name} is {value!r}, not one of {allowed}"
    for index, value in graphs.inputs(node):
        if index in operator.constants and not _is_known_at_build(value):
            yield f"input {index} must be a constant"
    yield from _operator_specific_errors(node)


def _errors(proto: onnx.ModelProto, target: targets.Target) -> Iterator[str]:
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True))
    if (opset := model.opset_imports.get("", 0)) > (target.opset or 0):
        yield f"it has opset {opset}, and the limit is {target.opset}"
    max_batch = batch.limit(model.metadata_props)
    for value in model.graph.inputs:
        yield from _value_errors(value, target, max_batch)
    for node in model.graph:
        errors = list(_node_errors(node, target))
        for value in node.outputs if node.op_type != "Constant" else ():
            errors += _value_errors(value, target, max_batch) if value.name else ()
        yield from (f"{node.op_type} {node.name}: {each}" for each in errors)


def check(proto: onnx.ModelProto, target: targets.Target, name: str) -> None:
    if errors := list(_errors(proto, target)):
        more = [f"and {len(errors) - _MAX_SHOWN} more"] if len(errors) > _MAX_SHOWN else []
        lines = "\n  ".join(["", *errors[:_MAX_SHOWN], *more])
        raise ValueError(f"{name} does not suit {target.name} (TensorRT {target.tensorrt}):{lines}")
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"{name} is not valid ONNX: {error}") from None


def check_onnx(path: str | os.PathLike[str], target: str = "gtx1080ti") -> None:
    """Raise ValueError, naming the nodes, unless the target's TensorRT supports the file."""
    check(graphs.read(path), targets.for_onnx(target), str(path))
