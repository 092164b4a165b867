"""From a module to a graph of standard ONNX operators."""

import contextlib
import copy
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context

from pano_kernels.export.onnx import batch
from pano_kernels.export.onnx.plugins import layouts, nodes, selection
from pano_kernels.export.onnx.rewrites import Rewrites
from pano_kernels.geometry import Stitcher
from pano_kernels.inference.graph import Refusal
from pano_kernels.inference.simplified import simplified
from pano_kernels.ops._core import backends
from pano_kernels.ops.stitch import Taps

OPSET = 18  # the oldest that torch's exporter really writes
_ANY_SIZE = 2**62


def on_cpu(module: nn.Module, inputs: Sequence[Tensor]) -> tuple[nn.Module, list[Tensor]]:
    """A float32 copy for inference, and inputs for it."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    module = copy.deepcopy(getattr(module, "_orig_mod", module))  # torch.compile's wrapper
    return module.cpu().float().eval().requires_grad_(False), inputs_on_cpu(inputs)


def inputs_on_cpu(inputs: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(inputs, tuple | list) or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError(f"inputs must be a tuple of tensors, such as (x,); got {inputs!r:.80}")
    # Copies, since the tracer would merge two inputs that are one tensor.
    return [
        x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)
        for x in inputs
    ]


def flat(results: Any) -> list[Tensor]:
    """The tensors in a result, which may be nested in tuples, lists and dicts."""
    if isinstance(results, dict):
        results = list(results.values())
    if isinstance(results, tuple | list):
        return [each for part in results for each in flat(part)]
    return [results] if isinstance(results, Tensor) else []


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter talks of its own deprecations, and of packages that it could use."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def program(
    module: nn.Module, inputs: Sequence[Tensor], shapes: Any = None
) -> torch.export.ExportedProgram:
    with torch.no_grad(), _quietly():
        return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes, strict=False)


def with_batch(inputs: Sequence[Tensor], size: int) -> list[Tensor]:
    """The inputs cut or repeated to that batch size. Each repeat is shifted, so as to differ."""
    repeats = range(-(-size // len(inputs[0])))
    return [
        torch.cat([x.roll(turn, max(0, x.dim() - 2)) for turn in repeats])[:size] for x in inputs
    ]


class _Lowered(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        # A module may take another path when it is exported, and must do so for our tracer too.
        with _compiling_state_context(), backends.lowering(), Rewrites():
            return flat(self.module(*inputs))


def _lower_stitchers(module: nn.Module) -> None:
    for stitcher in [each for each in module.modules() if isinstance(each, Stitcher)]:
        stitcher.taps = Taps(stitcher.lut)


def _with_plugins(module: nn.Module, inputs: Sequence[Tensor], int8: bool) -> nn.Module:
    try:
        with contextlib.suppress(selection.StitchDeclined):
            return simplified(_Lowered(module), inputs, int8, selection.select)
        _lower_stitchers(module)
        return simplified(_Lowered(module), inputs, int8, selection.select)
    except Refusal as error:
        reason = error.__cause__ and f"it {error.__cause__}"
        raise ValueError(
            f"{type(module).__name__} can be exported only without plugins: {reason or error}"
        ) from None


def trace(
    module: nn.Module, inputs: Sequence[Tensor], max_batch: int | None, int8: bool,
    plugins: bool = False,
) -> ir.Model:  # fmt: skip
    """The graph of a copy from `on_cpu`, which this changes. Constants are folded."""
    import onnxscript.optimizer

    name = type(module).__name__
    if plugins:
        module = _with_plugins(module, inputs, int8)
    else:
        _lower_stitchers(module)
        if not max_batch:  # The passes work on fixed shapes.
            with contextlib.suppress(Refusal):
                module = simplified(_Lowered(module), inputs, int8)
    with _quietly():
        shapes: Any = None
        if max_batch:  # The tracer takes a side of 1 for a constant.
            free = {0: torch.export.Dim(batch.AXIS, min=1, max=max_batch)}
            inputs, shapes = with_batch(inputs, 2), (tuple(free for _ in inputs),)
        try:
            traced = program(_Lowered(module).eval(), inputs, shapes)
        except torch._dynamo.exc.UserError as error:
            raise ValueError(f"{name} cannot be traced: {error}") from None
        try:
            exported = torch.onnx.export(
                traced, dynamic_shapes=shapes, opset_version=OPSET, optimize=False, verbose=False
            )
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise ValueError(f"{name} has no ONNX form: {cause}") from error
        assert exported is not None
        model: ir.Model = exported.model
        limits = {"input_size_limit": _ANY_SIZE, "output_size_limit": _ANY_SIZE}
        onnxscript.optimizer.fold_constants(model, **limits, should_fold=lambda _: True)
        onnxscript.optimizer.optimize(
            model, input_size_limit=_ANY_SIZE, output_size_limit=_ANY_SIZE
        )
    if max_batch:
        model.metadata_props[batch.METADATA_KEY] = str(max_batch)
    for node in model.graph:
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            layer = scopes.split("', '")[-2]
            layer = re.sub(r"^(module(\.|$))+", "", layer)
            node.name = f"{layer}/{str(node.name).removeprefix('node_')}".lstrip("/")
    if plugins:
        nodes.finish(model)
        layouts.choose(model)
    return model
