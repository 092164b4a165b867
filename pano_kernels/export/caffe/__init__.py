"""Caffe files, which are what the DRIVE PX2's TensorRT 4 reads."""

import importlib.util
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from google.protobuf import text_format
from torch import Tensor, fx, nn

from pano_kernels.export.agreement import Agreement, compare
from pano_kernels.export.caffe.composition import CONVERTERS, Unsupported
from pano_kernels.export.caffe.layers import Blob, Layers
from pano_kernels.export.caffe.schema import ELTWISE_PROD
from pano_kernels.export.onnx import graphs, tracing
from pano_kernels.files import atomic_write


class Translator(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.layers, self.extra_traceback = Layers(), False

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "call_module":  # It only checks the input's size.
            return None
        if node.op != "call_function" or node.target is operator.getitem:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        schema = getattr(node.target, "_schema")  # noqa: B009
        name = schema.name.partition("::")[2]
        self.layers.scope = [*node.meta.get("nn_module_stack", {}).values(), [""]][-2][0]
        try:
            if name.removesuffix("_") not in CONVERTERS:
                raise Unsupported("TensorRT 4 has no such layer")
            rest = schema.arguments[len(args) :]
            args = (*args, *(kwargs.get(each.name, each.default_value) for each in rest))
            return CONVERTERS[name.removesuffix("_")](self.layers, *args)
        except Unsupported as error:
            raise ValueError(
                f"drive-px2 cannot run {name} in {self.layers.scope or 'the module'}: {error}. "
                "Of our networks, ENet and ERFNet run there"
            ) from None


def translate(module: nn.Module, x: Tensor) -> tuple[Any, Tensor]:
    """The net, whose blobs are called input and output, and its output for `x`."""
    graph = tracing.program(module, [x]).module()
    graph.graph.eliminate_dead_code()
    translator = Translator(graph)
    layers = translator.layers
    with torch.no_grad():
        result = translator.run(layers.input(x))
    if not isinstance(result, Blob) or not layers.net.layer:
        raise ValueError("to_caffe needs a module that computes one tensor")
    next(each for each in layers.net.layer if each.name == result.name).top[0] = "output"
    layers.net.name = graphs.PRODUCER
    return layers.net, result.value


def has_reader() -> bool:
    """OpenCV 4 reads Caffe files, and OpenCV 5 does not."""
    found = importlib.util.find_spec("cv2")
    return found is not None and hasattr(importlib.import_module("cv2").dnn, "readNetFromCaffe")


def _read_back(description: Path, weights: Path, x: Tensor) -> Tensor:
    net = importlib.import_module("cv2").dnn.readNetFromCaffe(str(description), str(weights))
    net.enableWinograd(False)
    net.setInput(x.contiguous().numpy())
    return torch.from_numpy(net.forward())


def to_caffe(
    module: nn.Module, example_inputs: Sequence[Tensor], path: str | os.PathLike[str]
) -> Agreement:
    """Write `path` with the suffixes .prototxt and .caffemodel, in float32 and stock layers.

    The module takes one [B, C, H, W] and gives one. The files appear only if their layers agree
    with PyTorch on the example, as OpenCV 4 reads them if it is installed. A layer that TensorRT 4
    lacks raises ValueError.
    """
    module, inputs = tracing.on_cpu(module, example_inputs)
    if len(inputs) != 1 or inputs[0].dim() != 4 or not inputs[0].is_floating_point():
        raise ValueError("to_caffe needs one floating-point example, [B, C, H, W]")
    net, computed = translate(module, inputs[0])
    with torch.no_grad():
        expected = module(inputs[0].clone())
    discontinuous = any(
        each.eltwise_param.operation == ELTWISE_PROD for each in net.layer if each.type == "Eltwise"
    )  # unpooling
    with (
        atomic_write(Path(path).with_suffix(".prototxt")) as description,
        atomic_write(Path(path).with_suffix(".caffemodel")) as weights,
    ):
        weights.write_bytes(net.SerializeToString())
        for layer in net.layer:
            layer.ClearField("blobs")
        description.write_text(text_format.MessageToString(net), "utf-8")
        actual = _read_back(description, weights, inputs[0]) if has_reader() else computed
        agreement = compare("output", actual, expected)
        agreement.require("float32", discontinuous, "the Caffe net")
    return agreement
