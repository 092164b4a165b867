"""Runs a graph: op by op on any device, or on a CPU from launches that were captured once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from pano_kernels.inference.graph import Graph, Node, Value, is_float32_on_cpu, shape
from pano_kernels.inference.memory import MemoryPlan, is_concatenation, root
from pano_kernels.inference.operators import aten, invoke, is_view
from pano_kernels.inference.passes.patterns import concatenated
from pano_kernels.inference.shapes import dense_strides
from pano_kernels.ops._core import backends, buffers, native
from pano_kernels.ops._core.registration import Op
from pano_kernels.ops._core.tensors import memory_format
from pano_kernels.ops.fused import FusedOp, definition

Values = dict[Node, Any]
Step = Callable[[Values], None]


def operands_of(node: Node, values: Values) -> dict[str, Any]:
    return map_arg(node.kwargs, values.__getitem__)


def _backend_of(node: Node) -> contextlib.AbstractContextManager[None]:
    """The one that was asked for, where the op has it and its kernel has not failed."""
    if "unfused" in node.meta:
        return backends.portable()
    name = backends.requested()
    if isinstance(node.target, Op) and name not in (*node.target.offered, "reference"):
        return backends.use_backend(backends.AUTO)
    return contextlib.nullcontext()


def _call(node: Node, values: Values) -> None:
    with _backend_of(node):
        values[node] = invoke(node.target, operands_of(node, values))


def _drop(nodes: list[Node], values: Values) -> None:
    for each in nodes:
        del values[each]


class Replay:
    """Op by op. `likes` describe the results as the module gives them."""

    def __init__(self, graph: Graph, likes: Sequence[Tensor]) -> None:
        self._inputs, self._outputs = graph.inputs, list(zip(graph.outputs, likes))
        self._fixed: Values = {}  # what has the same address in every call
        self._steps: list[Step] = []
        last_reader = graph.last_readers()
        for node in graph.nodes:
            self._add(node)
            if spent := [
                x for x in node.all_input_nodes if last_reader[x] is node and x not in self._fixed
            ]:
                self._steps.append(functools.partial(_drop, spent))

    def _step(self, node: Node) -> Step:
        return functools.partial(_call, node)

    def _add(self, node: Node) -> None:
        self._steps.append(self._step(node))

    def _copy(self, x: Tensor, like: Tensor) -> Tensor:
        return x.new_empty_strided(like.shape, dense_strides(like.shape, like.stride())).copy_(x)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = self._fixed | dict(zip(self._inputs, inputs))
        for step in self._steps:
            step(values)
        return self._results(values)

    def _results(self, values: Values) -> list[Tensor]:
        results, used = [], set(self._inputs)
        for output, like in self._outputs:
            x = values[output] if isinstance(output, Node) else output
            is_own = isinstance(output, Node) and root(output) not in used
            same_order = dense_strides(x.shape, like.stride())
            is_laid_out = all(n < 2 or a == b for n, a, b in zip(x.shape, x.stride(), same_order))
            results.append(x if is_own and is_laid_out else self._copy(x, like))
            used.add(root(output))
        return results


class CapturedReplay(Replay):
    """Kernels whose tensors all lie in the arena are launched in runs, without Python between."""

    def __init__(
        self, graph: Graph, likes: Sequence[Tensor], plan: MemoryPlan, arena: Tensor
    ) -> None:
        self._plan, self._arena = plan, arena
        self._formats = {
            x: memory_format(like) for x, like in zip(graph.outputs, likes) if isinstance(x, Node)
        }
        self._launches: tuple[int, native.Launches] | None = None
        super().__init__(graph, likes)

    def _capture(self, launch: Callable[[Values], None], operands: Sequence[Node]) -> None:
        if not all(each in self._fixed for each in operands):
            self._steps.append(functools.partial(_launch_now, launch))
            return
        if self._launches is None or self._launches[0] != len(self._steps):
            launches = native.Launches()
            self._steps.append(lambda _: launches())
            self._launches = len(self._steps), launches
        with self._launches[1].capture():
            launch(self._fixed)

    def _add(self, node: Node) -> None:
        if is_placed := self._plan.holds(node):
            self._fixed[node] = self._plan.place(node, self._arena)
        if isinstance(node.target, FusedOp):
            if not is_placed:
                self._steps.append(functools.partial(_allocate, node, self._format(node)))
            self._capture(functools.partial(_launch, node), [node, *node.all_input_nodes])
        elif is_placed and is_concatenation(node):
            parts = concatenated(node)
            for part, target in zip(
                parts, self._fixed[node].split([shape(x)[1] for x in parts], 1)
            ):
                if not (self._plan.holds(part) and self._fixed[part].is_set_to(target)):
                    self._capture(functools.partial(_copy_part, target, part), [part])
        elif not self._add_view(node):
            super()._add(node)

    def _format(self, node: Node) -> torch.memory_format:
        """A result that no layer reads is written as the caller gets it."""
        is_last = definition.has_epilogue(node.target) and len(node.users) == 1
        return self._formats[node] if is_last and node in self._formats else torch.channels_last

    def _add_view(self, node: Node) -> bool:
        if not (is_view(node.target) and all(each in self._fixed for each in node.all_input_nodes)):
            return False
        given = operands_of(node, self._fixed)
        try:
            is_reshape = node.target is aten.reshape.default
            self._fixed[node] = (
                given["input"].view(shape(node)) if is_reshape else invoke(node.target, given)
            )
        except RuntimeError:  # That reshape copies.
            return False
        return True

    def _copy(self, x: Tensor, like: Tensor) -> Tensor:
        layout = memory_format(like)
        if not (
            x.dim() == 4
            and x.numel()
            and is_float32_on_cpu(x)
            and like.is_contiguous(memory_format=layout)
        ):
            return super()._copy(x, like)
        return definition.copy(buffers.empty(x.shape, x.dtype, x.device, layout), x)


def _allocate(node: Node, layout: torch.memory_format, values: Values) -> None:
    values[node] = buffers.empty(shape(node), torch.float32, node.meta["device"], layout)


def _launch(node: Node, values: Values) -> None:
    op: Any = node.target
    op.named(*operands_of(node, values).values()).launch(values[node])


def _copy_part(target: Tensor, part: Value, values: Values) -> None:
    definition.copy(target, values[part])


def _launch_now(launch: Step, values: Values) -> None:
    with (launches := native.Launches()).capture():
        launch(values)
    launches()
