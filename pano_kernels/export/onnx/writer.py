"""`to_onnx`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

import pano_kernels
from pano_kernels.export import targets
from pano_kernels.export.agreement import Agreement, compare
from pano_kernels.export.onnx import graphs, half, int8, lowering, tracing, transposes, validation
from pano_kernels.export.onnx.plugins import nodes
from pano_kernels.export.onnx.session import Session
from pano_kernels.extras import requires_extra
from pano_kernels.files import atomic_write

_DISCONTINUOUS_OPS = {"ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Round", "Sign", "TopK"} | {
    nodes.LABELS,
    *(f"{side}{equal}" for side in ("Greater", "Less") for equal in ("", "OrEqual")),
}
_MAX_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.


def _names(given: Sequence[str | None] | None, count: int, kind: str) -> list[str | None]:
    if given is None:
        return [kind] if count == 1 else [f"{kind}{index}" for index in range(count)]
    if isinstance(given, str) or len(given) != count:
        raise ValueError(f"{kind}_names must be a list of {count}, got {given!r}")
    return list(given)


def _is_discontinuous(output: ir.Value) -> bool:
    """Whether it depends on a discontinuous op. Wrapping a sampling position is continuous."""
    found = graphs.ancestors([output])
    assert output.graph is not None
    return any(
        node.op_type in _DISCONTINUOUS_OPS for node in found - graphs.coordinate_nodes(output.graph)
    )


def _to_clean_proto(model: ir.Model) -> onnx.ModelProto:
    graphs.prune(model)
    # Stack traces would give away the exporting machine's paths.
    passes.ClearMetadataAndDocStringPass()(model)
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for value in (*values, *(each for node in model.graph for each in node.outputs)):
        value.metadata_props.clear()
    constants = [each.const_value for each in values if each.const_value]
    constants += [each for node in model.graph for each in nodes.tensors_of(node)]
    if sum(each.nbytes for each in constants) > _MAX_BYTES:
        raise ValueError("the graph's constants are past ONNX's limit of 2 GB; use a smaller size")
    return ir.to_proto(model)


def _name_inputs_and_outputs(
    model: ir.Model, inputs: Sequence[str | None], outputs: Sequence[str | None]
) -> None:
    """Names the inputs and outputs, and drops outputs that have no name."""
    graph, editor = model.graph, graphs.Editor(model.graph, "output")
    kept = [(value, name) for value, name in zip(graph.outputs, outputs) if name is not None]
    graph.outputs.clear()
    for value, _ in kept:
        own = value.producer() is not None and not value.is_graph_output()
        graph.outputs.append(value if own else editor.add("Identity", value))
    names = [*inputs, *(name for _, name in kept)]
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        if value.name in names:
            value.name = f"inner.{value.name}"
    for value, name in zip((*graph.inputs, *graph.outputs), names):
        value.name = name


def lowered_graph(
    module: nn.Module, inputs: Sequence[Tensor], target: targets.Target, precision: str,
    max_batch: int | None, plugins: bool,
) -> ir.Model:  # fmt: skip
    """Of a copy from `tracing.on_cpu`: still float32, and unchecked."""
    with requires_extra("export", "to_onnx"):
        model = tracing.trace(module, inputs, max_batch, precision == "int8", plugins)
    lowering.lower(model, target)
    # In the other precisions, TensorRT's kernels and fusions are those of convolutions.
    if precision == "float32" and max_batch is None:
        transposes.fold(model)
    return model


def to_onnx(
    module: nn.Module,
    example_inputs: tuple[Tensor, ...],
    path: str | os.PathLike[str],
    target: str = "gtx1080ti",
    *,
    precision: str = "float32",
    calibration: Iterable[tuple[Tensor, ...]] | None = None,
    max_batch: int | None = None,
    plugins: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str | None] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> list[Agreement]:
    """Write `module`, in evaluation mode, as a graph that the target runs.

    The file appears only if it passes the target's check, and ONNX Runtime agrees with PyTorch on
    the example. Otherwise this raises ValueError.

    Args:
        target: "gtx1080ti" or "modern".
        precision: "float32", "int8" or, on modern, "float16". Inputs and outputs stay float32.
        calibration: Typical inputs, each like the example. "int8" needs them. "float16" finds in
            them, or else in the example, which layers it would overflow.
        max_batch: Makes the first axis of every input dynamic, from 1 to this. Others are static.
        plugins: Writes the nodes of our TensorRT plugins for the layers that they serve. The check
            runs each from its attributes, on the CPU kernels.
        output_names: An output that is named None is checked, and then left out.
        metadata: Is added to that of the module's `export_metadata()`, if it has one.

    Returns:
        How closely each output agrees with PyTorch's.
    """
    target_spec, path = targets.for_onnx(target), Path(path)
    target_spec.check_precision(precision)
    if precision == "int8" and calibration is None:
        raise ValueError("int8 needs calibration: some typical inputs, each like the example")
    if plugins and max_batch is not None:
        raise ValueError("plugins need static shapes; leave max_batch out")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    module, inputs = tracing.on_cpu(module, example_inputs)
    examples = [inputs]
    if max_batch is not None:  # The graph must also hold at a size that it was not traced at.
        sizes = {each.shape[:1] for each in inputs}
        if len(sizes) != 1 or not inputs[0].dim() or max_batch < max(2, len(inputs[0])):
            raise ValueError(
                f"max_batch must be 2 or more, and every input must start with one batch size of "
                f"at most that; got {max_batch} and {[list(each.shape) for each in inputs]}"
            )
        examples.append(tracing.with_batch(inputs, min(3, max_batch) if len(inputs[0]) == 1 else 1))
    with torch.no_grad():
        expected = [tracing.flat(module(*(x.clone() for x in each))) for each in examples]
    inputs_named = _names(input_names, len(inputs), "input")
    outputs_named = _names(output_names, len(expected[0]), "output")
    io_names = [name for name in (*inputs_named, *outputs_named) if name is not None]
    if len(set(io_names)) < len(io_names) or not any(outputs_named):
        raise ValueError(f"the graph needs an output, and names that differ; got {io_names}")

    model = lowered_graph(module, inputs, target_spec, precision, max_batch, plugins)
    discontinuous = [_is_discontinuous(each) for each in model.graph.outputs]

    def verified(precision: str) -> list[Agreement]:
        validation.check(proto := _to_clean_proto(model), target_spec, type(module).__name__)
        session, found = Session(proto), []
        for example, reference in zip(examples, expected):
            for name, is_discontinuous, *pair in zip(
                outputs_named, discontinuous, session.run(example), reference
            ):
                found.append(compare(name or "intermediate values", *pair))
                found[-1].require(precision, is_discontinuous, "ONNX Runtime")
        return found[: len(outputs_named)]

    agreements = verified("float32")
    if precision != "float32":
        samples = [inputs] if calibration is None else map(tracing.inputs_on_cpu, calibration)
        (half if precision == "float16" else int8).convert(model, samples)
        agreements = verified(precision)

    _name_inputs_and_outputs(model, inputs_named, outputs_named)
    model.producer_name, model.producer_version = graphs.PRODUCER, pano_kernels.__version__
    own: dict[str, str] = getattr(module, "export_metadata", dict)()
    model.metadata_props.update(
        {**own, **(metadata or {}), "target": target, "precision": precision}
    )
    with atomic_write(path) as temporary:
        temporary.write_bytes(_to_clean_proto(model).SerializeToString())
        validation.check_onnx(temporary, target)
    return agreements
