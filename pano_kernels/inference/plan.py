"""A module's graph for inputs of one shape, and the memory in which it runs."""

import concurrent.futures
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pano_kernels.inference.constants import Constants
from pano_kernels.inference.explanation import explain_node
from pano_kernels.inference.gpu_replay import GpuReplay
from pano_kernels.inference.graph import Graph, Options, Refusal
from pano_kernels.inference.kernel_check import check_kernels
from pano_kernels.inference.memory import MemoryPlan
from pano_kernels.inference.passes import fuse
from pano_kernels.inference.replay import CapturedReplay, Replay
from pano_kernels.inference.tracer import trace
from pano_kernels.ops._core import buffers


def isolated[T](work: Callable[[], T]) -> T:
    """Runs it for inference in a new thread, where none of the caller's modes or switches hold."""
    # Not an executor, which takes no work once the main thread has ended.
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            with torch.inference_mode():
                result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, name="pano_kernels.optimize")).start()
    thread.join()
    return result.result()


class Plan:
    def __init__(
        self, module: nn.Module, inputs: Any, constants: Constants, options: Options,
        passes: Callable[[Graph], None],
    ) -> None:  # fmt: skip
        """`inputs` are those of `trace`. Call it through `isolated`."""
        self.graph = Graph(constants, options)
        try:
            self.outputs = trace(self.graph, module, inputs)
        except Refusal as error:
            raise Refusal(f"optimize cannot trace {module._get_name()}: it {error}") from error
        passes(self.graph)
        self.devices = {each.meta["device"] for each in (*self.graph.inputs, *self.graph.nodes)}
        self.is_on_cpu = all(each.type == "cpu" for each in self.devices)
        self.is_on_one_gpu = [each.type for each in self.devices] == ["cuda"]
        self.is_fused = passes is fuse
        if failed := check_kernels(self.graph):
            first = explain_node(failed[0])
            warnings.warn(
                f"optimize runs {len(failed)} of {module._get_name()}'s layers unfused, which "
                f"pano_kernels.explain lists. The first is {first}",
                RuntimeWarning,
                stacklevel=1,
            )
        for device in self.devices:
            if device.type == "cuda":  # The caller's stream may not wait for the constants.
                torch.cuda.current_stream(device).synchronize()

    @functools.cached_property
    def gpu_replay(self) -> GpuReplay:
        return GpuReplay(self.graph, self.outputs.tensors)

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.graph, self.outputs.tensors)

    @functools.cached_property
    def memory(self) -> MemoryPlan:
        return MemoryPlan(self.graph)


@dataclasses.dataclass
class Arena:
    """The memory of one call at a time, which serves all plans."""

    floats: Tensor | None = None
    pool: buffers.Pool = dataclasses.field(default_factory=buffers.Pool)
    replays: weakref.WeakKeyDictionary[Plan, CapturedReplay] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )

    def run(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        if plan not in self.replays:
            if self.floats is None or len(self.floats) < plan.memory.floats:
                self.replays.clear()
                self.floats = None
                self.floats = buffers.aligned(4 * plan.memory.floats).view(torch.float32)
            with torch.inference_mode():
                self.replays[plan] = CapturedReplay(
                    plan.graph, plan.outputs.tensors, plan.memory, self.floats
                )
        with self.pool.frame():
            return self.replays[plan](inputs)
