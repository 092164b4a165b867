"""Reading, traversing and editing ONNX graphs."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import RemoveUnusedNodesPass

PRODUCER = "pano-kernels"
GEMM_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def read(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(Path(path).read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{path} is not a complete ONNX file")
    return model


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {each.key: each.value for each in model.metadata_props}


def inputs(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    return ((index, each) for index, each in enumerate(node.inputs) if each is not None)


def operand(node: ir.Node, index: int) -> ir.Value:
    return dict(inputs(node))[index]


def array(value: ir.Value | None) -> npt.NDArray[Any] | None:
    """The content of a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def dims(value: ir.Value) -> tuple[int, ...]:
    """Of a static shape."""
    assert value.shape is not None
    return value.shape.numpy()


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def transposed_from(value: ir.Value, order: Sequence[int]) -> ir.Value | None:
    """The input of the Transpose that gives it, if that has this order."""
    node = value.producer()
    if node is None or node.op_type != "Transpose":
        return None
    return operand(node, 0) if tuple(attribute(node, "perm", ())) == tuple(order) else None


def prune(model: ir.Model) -> None:
    """Sorts the nodes, and removes those that no output needs."""
    needed = ancestors(model.graph.outputs)
    model.graph.remove([node for node in model.graph if node not in needed], safe=True)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def ancestors(
    values: Iterable[ir.Value], stop: Callable[[ir.Node], bool] = lambda node: False
) -> set[ir.Node]:
    """The nodes that lead to `values`, as far back as the first that `stop` is true of."""
    found, stack = set(), list(values)
    while stack:
        node = stack.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            stack += [] if stop(node) else [each for _, each in inputs(node)]
    return found


def coordinate_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute sampling coordinates, back to the layer that predicts them."""
    grids = [operand(node, 1) for node in graph if node.op_type in ("GridSample", "PanoDeformConv")]
    return ancestors(grids, lambda node: node.op_type in GEMM_OPS)


class Editor:
    """Adds named nodes and constants. Call `graph.sort()` afterwards."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}.{number}" for number in itertools.count())

    def constant(self, content: npt.NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(content, name=next(self._names))
        value = ir.val(str(tensor.name), tensor.dtype, content.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(
        self, op_type: str, *operands: ir.Value, dtype: ir.DataType | None = None,
        shape: Sequence[int] | None = None, **attributes: Any,
    ) -> ir.Value:  # fmt: skip
        """Unless they are given, the result has the first operand's type and shape."""
        name = next(self._names)
        sizes = operands[0].shape if shape is None else ir.Shape(shape)
        result = ir.val(name, dtype or operands[0].dtype, sizes)
        self.graph.append(ir.node(op_type, operands, attributes, outputs=[result], name=name))
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add("Cast", value, dtype=dtype, to=int(dtype))

    def as_type(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """A cast, or a new constant for a constant."""
        if (content := array(value)) is None:
            return self.cast(value, dtype)
        return self.constant(content.astype(dtype.numpy()))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def restore_outputs(self, dtypes: Iterable[ir.DataType | None]) -> None:
        for index, (value, dtype) in enumerate(zip(list(self.graph.outputs), dtypes)):
            if dtype is not None and value.dtype != dtype:
                self.graph.outputs[index] = self.cast(value, dtype)
