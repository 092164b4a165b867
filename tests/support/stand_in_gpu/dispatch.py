"""Runs ATen's operators on the CPU, as launches on the stand-in, and places their results."""

import sys
import threading

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.stand_in_gpu import runtime
from support.stand_in_gpu.tensors import CPU, HOST, has_data, is_gpu, place_of, put

aten = torch.ops.aten
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)
_ALIASES = aten._unsafe_view, aten.set_, aten.resize_, aten.lift_fresh
_COPIES = aten.copy_, aten._to_copy
_INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_FOR_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and has_data(x)]


def _written(op, args, kwargs):
    given = dict(zip((each.name for each in op._schema.arguments), args)) | kwargs
    mutable = (x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write)
    return _tensors([given.get(name) for name in mutable])


def _place_of_results(operands, kwargs):
    places, device = {place_of(x) for x in operands}, kwargs.get("device")
    if is_gpu(device):
        return "gpu"
    if kwargs.get("pin_memory") or (device == HOST and kwargs.get("non_blocking")):
        return "pinned"
    if device not in (None, CPU):
        return "host"
    if "gpu" in places:
        return "gpu"
    # Python's bindings pass pin_memory, and ATen's own calls do not.
    return "any" if places <= {"any"} and "pin_memory" not in kwargs else "host"


def _blocks(op, operands, place, args, kwargs):
    """Whether the host waits for the operator. Raises for operands on two devices."""
    places = {place, *(place_of(x) for x in operands if x.dim())} - {"any"}
    if op.overloadpacket in _COPIES:
        non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        return "host" in places or ("pinned" in places and not non_blocking)
    if op.overloadpacket in _INDEXING:
        return places != {"gpu"} or any(x.dtype == torch.bool for x in operands[1:])
    if places != {"gpu"}:
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device")
    return bool(_FOR_THE_HOST & {*op.tags})


class Dispatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping would import it.

    def __enter__(self):
        """The base class would also set flags for the whole process."""
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_):
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd):
            is_open = key == DispatchKey.CompositeImplicitAutograd or op.namespace == "pano_kernels"
            if is_open and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                with self:  # What it launches counts, and not the operator itself.
                    return op._op_dk(key, *args, **kwargs)
        if op.is_view or op.overloadpacket in _ALIASES:
            return op(*args, **kwargs)
        operands = _tensors((args, kwargs))
        place = _place_of_results(operands, kwargs)
        if kwargs.get("device") == HOST or is_gpu(kwargs.get("device")):
            kwargs = {**kwargs, "device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return _run(op, operands, place, args, kwargs)


def _run(op, operands, place, args, kwargs):
    written, stream = _written(op, args, kwargs), runtime.current_stream()
    is_allocation = op.overloadpacket in _ALLOCATIONS
    is_launch = not is_allocation and "gpu" in {place, *map(place_of, operands)}
    blocks = is_launch and _blocks(op, operands, place, args, kwargs)
    if not is_launch:
        runtime.access(str(op), [] if is_allocation else operands, written, on_host=True)
    is_captured = stream.graph is not None and place == "gpu"
    if is_captured and written and not blocks:
        result = written[0] if len(op._schema.returns) == 1 else None  # A capture runs nothing.
    else:
        result = op(*args, **kwargs)
    fresh = [] if written else _tensors(result)
    for each in (*fresh, *(x for x in written if place_of(x) == "any")):
        put(each, place)
    if is_captured:  # Kernels know it only by its address, and it holds nothing until a replay.
        stream.graph.kept += [each.zero_() for each in fresh]

    def again():
        for own, new in zip(fresh, _tensors(op(*args, **kwargs))):
            own.copy_(new)

    if is_launch:
        reads = [x for x in operands if not any(x is each for each in written)]
        runtime.launch(str(op), reads, [*written, *fresh], again if is_captured else lambda: None)
    if blocks:
        stream.synchronize()
    return result


def _in_thread(thread, start=threading.Thread._bootstrap_inner):
    with Dispatch():
        start(thread)


def _modes(count=torch._C._len_torch_dispatch_stack):
    """Hides this one from our own code, which would leave its fast paths to show it each op."""
    is_ours = sys._getframe(1).f_globals["__name__"].startswith("pano_kernels")
    return max(0, count() - is_ours)


def patches():
    yield torch._C, {"_len_torch_dispatch_stack": _modes}
    yield threading.Thread, {"_bootstrap_inner": _in_thread}
