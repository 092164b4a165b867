"""Makes a plan for each shape of input, and picks the way to run it."""

import collections
import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels.inference import passes
from pano_kernels.inference.constants import Constants
from pano_kernels.inference.cuda_graphs import Casts, CudaGraph
from pano_kernels.inference.graph import Options
from pano_kernels.inference.plan import Arena, Plan, isolated
from pano_kernels.inference.signature import PLAIN_TYPES, Placeholder
from pano_kernels.inference.snapshot import tensors_of
from pano_kernels.ops._core import backends
from pano_kernels.ops._core.backends import AUTO
from pano_kernels.ops.fused import deform_layer

_MOST_PLANS = 16


def why_unfused(tensors: Sequence[Tensor] | Sequence[Placeholder]) -> str | None:
    for device in {x.device for x in tensors}:
        if not deform_layer.backend_for(device, torch.float32):
            if device.type not in ("cpu", "cuda"):
                return f"the fused kernels take no {device.type} tensors"
            reason = backends.backend_status(device)[device.type]
            return f"the {device.type.upper()} kernels are unavailable: {reason}"
    return None


@functools.cache
def _of_tensors(count: int) -> pytree.TreeSpec:
    return pytree.tree_structure((tuple(range(count)), {}))


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], pytree.TreeSpec]:
    """At once for the usual call, since a GPU's frame is short beside Python's time."""
    if not kwargs and all(isinstance(each, Tensor | Placeholder) for each in args):
        return list(args), _of_tensors(len(args))
    return pytree.tree_flatten((args, kwargs))


def _name_of(structure: pytree.TreeSpec) -> str:
    return "" if structure is _of_tensors(structure.num_leaves) else repr(structure)


def _is_watched() -> bool:
    """Whether something wants to see each op, or to choose its backend."""
    return (
        backends.requested() not in (AUTO, "cpu")
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._autograd._profiler_enabled()
    )


class Engine:
    """Serves a module that no longer changes. Any number of threads may call it."""

    def __init__(self, module: nn.Module, options: Options, cuda_graphs: bool) -> None:
        self._module, self._options, self._constants = module, options, Constants()
        for each in tensors_of(module):
            self._constants.own(each)
        self._plans: collections.OrderedDict[object, Plan] = collections.OrderedDict()
        self._lock, self._planning = threading.Lock(), threading.Lock()
        self._uses_cuda_graphs = cuda_graphs
        self.release_memory()

    def release_memory(self) -> None:
        self._idle: list[Arena] = []
        self._cuda_graph = CudaGraph()

    def plan(self, leaves: Sequence[Any], structure: pytree.TreeSpec) -> Plan:
        """For a call's flattened args and kwargs."""
        leaves = [Placeholder.of(x) if isinstance(x, Tensor) else x for x in leaves]
        for each in leaves:
            if not isinstance(each, (Placeholder, *PLAIN_TYPES)):
                raise TypeError(
                    "an optimized module takes tensors, numbers and strings, also in tuples, lists "
                    f"and dicts; got a {type(each).__name__}"
                )
        key: tuple[Any, ...] = _name_of(structure), *leaves, *map(type, leaves)
        if any(isinstance(x, Placeholder) and x.device.type == "cuda" for x in leaves):
            key += backends.float32_precisions()  # Each setting has kernels of its own to check.
        if plan := self._known(key):
            return plan
        with self._planning:
            if not (plan := self._known(key)):
                unfused = why_unfused([x for x in leaves if isinstance(x, Placeholder)])
                inputs, chosen = (
                    pytree.tree_unflatten(leaves, structure),
                    passes.simplify if unfused else passes.fuse,
                )
                plan = isolated(
                    lambda: Plan(self._module, inputs, self._constants, self._options, chosen)
                )
                with self._lock:
                    self._plans[key] = plan
                    if len(self._plans) > _MOST_PLANS:
                        self._plans.popitem(last=False)
        return plan

    def _known(self, key: object) -> Plan | None:
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
            return self._plans.get(key)

    @torch.no_grad()
    def run(self, plan: Plan, inputs: Sequence[Tensor], casts: Casts | None = None) -> list[Tensor]:
        is_autocast = torch._C._is_any_autocast_enabled()
        with torch._C._DisableAutocast() if is_autocast else contextlib.nullcontext():
            if self._uses_cuda_graphs and plan.is_on_one_gpu and backends.requested() == AUTO:
                return self._cuda_graph(plan.gpu_replay, inputs, casts)
            if casts:
                return [*map(casts.result, self.run(plan, [*map(casts.input, inputs)]))]
            if _is_watched() or not plan.is_fused:
                return plan.replay(inputs)
            if not plan.is_on_cpu:
                # Kernels were checked for aligned inputs.
                return plan.gpu_replay([x.clone() if x.data_ptr() % 16 else x for x in inputs])
            with self._lock:
                arena = idle.pop() if (idle := self._idle) else Arena()
            try:
                return arena.run(plan, inputs)
            finally:
                idle.append(arena)
