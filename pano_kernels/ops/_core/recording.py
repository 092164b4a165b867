"""Repeats a call's Triton launches and ATen operators without the Python that chose them.

That Python takes longer than most of the kernels. Unlike a CUDA graph, a recording holds no memory,
and takes operands at any address.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pano_kernels.ops._core import backends

_MOST_SIGNATURES = 1024
Slots = list[Any]  # the operands, then each tensor that is made or found along the way


class _Place(NamedTuple):
    slot: int
    view: tuple[torch.Size, tuple[int, ...], int] | None  # shape, strides and relative offset

    def within(self, slots: Slots) -> Tensor:
        x = slots[self.slot]
        if self.view is None:
            return x
        shape, strides, offset = self.view
        return x.as_strided(shape, strides, x.storage_offset() + offset)


def _filled(value: Any, slots: Slots) -> Any:
    if isinstance(value, _Place):
        return value.within(slots)
    return [_filled(each, slots) for each in value] if isinstance(value, list) else value


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    def __init__(self, operands: Sequence[Tensor | None]) -> None:
        self.slots: Slots = list(operands)
        self.steps: list[Callable[[Slots], None]] = []
        self.is_faithful = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it.

    def _sharing(self, x: Tensor) -> list[int]:
        return [i for i, y in enumerate(self.slots) if y is not None and _storage(y) == _storage(x)]

    def _allocate(self, x: Tensor, make: Callable[[], Tensor]) -> None:
        self.slots.append(x)
        self.steps.append(lambda slots: slots.append(make()))

    def place(self, x: Any, only_address: bool = False) -> Any:
        if isinstance(x, list | tuple):
            return [self.place(each) for each in x]
        if not isinstance(x, Tensor):
            return x
        if not self._sharing(x):  # a packed weight
            self._allocate(x, lambda: x)
        if len(found := self._sharing(x)) > 1:  # Later operands need not share their memory.
            found = [i for i in found if self.slots[i].storage_offset() == x.storage_offset()]
        if len(found) != 1 or (owner := self.slots[found[0]]).dtype != x.dtype:
            self.is_faithful = False
            return None
        offset = x.storage_offset() - owner.storage_offset()
        is_same = only_address or (x.shape, x.stride()) == (owner.shape, owner.stride())
        return _Place(found[0], None if is_same and not offset else (x.shape, x.stride(), offset))

    def launched(self, launch: Callable[..., None], tensors: Sequence[Tensor | None]) -> None:
        places = [self.place(each, only_address=True) for each in tensors]
        self.steps.append(lambda slots: launch([x and x.within(slots) for x in places]))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = op(*args, **(kwargs := kwargs or {}))
        if "empty" in op.name():
            like = {"size": x.shape, "stride": x.stride(), "dtype": x.dtype, "device": x.device}
            self._allocate(x, functools.partial(torch.empty_strided, **like))
            return x
        given, named = self.place(args), {name: self.place(each) for name, each in kwargs.items()}
        is_new = [not (isinstance(y, Tensor) and self._sharing(y)) for y in tree_leaves(x)]
        if not (op._schema.is_mutable or any(is_new)):  # a view
            return x
        self.is_faithful &= isinstance(x, Tensor)
        self.slots += [x] if self.is_faithful and is_new[0] else []

        def step(slots: Slots) -> None:
            result = op(*_filled(given, slots), **{k: _filled(y, slots) for k, y in named.items()})
            slots += [result] * is_new[0]

        self.steps.append(step)
        return x


class _Current(threading.local):
    recorder: _Recorder | None = None


current = _Current()
Replay = Callable[[Sequence[Tensor | None]], list[Tensor]]
Work = Callable[[], Sequence[Tensor]]


def _record(
    operands: Sequence[Tensor | None], work: Work
) -> tuple[Sequence[Tensor], Replay | None]:
    recorder = current.recorder = _Recorder(operands)
    torch._C._push_on_torch_dispatch_stack(recorder)  # Entering it would set global flags too.
    try:
        results = work()
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        current.recorder = None
    steps, places = recorder.steps, recorder.place(results)

    def replay(operands: Sequence[Tensor | None]) -> list[Tensor]:
        slots = list(operands)
        for step in steps:
            step(slots)
        return [each.within(slots) for each in places]

    return results, replay if recorder.is_faithful else None


_seen: dict[Hashable, Replay | bool] = {}  # True until it is recorded, and False if it cannot be


def forget() -> None:
    _seen.clear()


def recorded(
    name: Hashable, operands: Sequence[Tensor | None], work: Work,
    seen: dict[Hashable, Replay | bool] = _seen,
) -> Sequence[Tensor]:  # fmt: skip
    """work(), which may depend only on `name`, on torch's switches and on the operands' layouts.

    The second call of a kind is recorded, so that sizes which never return cost nothing.
    """
    layouts = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16)
        for x in operands
    ]
    switches = backends.float32_precisions(), torch._C._get_deterministic_algorithms()
    known = seen.get(key := (name, switches, *layouts))
    if callable(known):
        return known(operands)
    if known is None:
        if len(seen) >= _MOST_SIGNATURES:
            seen.clear()
        seen[key] = True
    elif known and not (current.recorder or _is_capturing(operands)):
        results, replay = _record(operands, work)
        seen[key] = replay or False
        return results
    return work()


def _is_capturing(operands: Sequence[Tensor | None]) -> bool:
    """Kernels are not tuned then."""
    on_gpu = any(x is not None and x.is_cuda for x in operands)
    return on_gpu and torch.cuda.is_current_stream_capturing()
