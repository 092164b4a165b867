"""Makes plain tensors report where their storage is said to be.

A subclass would not do: `optimize` and the layers send every subclass down their slow paths.
"""

import torch
from torch import Tensor
from torch._C import TensorBase

from support.stand_in_gpu import runtime
from support.stand_in_gpu.runtime import GPU

CPU = torch.device("cpu")  # To ATen, also the device of every tensor on the stand-in.
HOST = torch.device("cpu", 0)  # The CPU, where a caller has named it.


def has_data(x):
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and TensorBase.is_cpu.__get__(x)


def place_of(x):
    """One of "gpu", "pinned", "host", or "any" for what ATen made for its own use."""
    if has_data(x):
        return getattr(x.untyped_storage(), "place", "host")
    return vars(x).get("place", "host")


def put(x, place):
    (x.untyped_storage() if has_data(x) else x).place = place
    return x


def is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _on_gpu(x):
    return place_of(x) == "gpu"


def _to(x, *args, copy=False, **kwargs):
    """ATen sees one device, and so would not know when to copy."""
    if len(args) > 1 and args[-2:] in ((True, True), (False, True)):
        *args, copy = args
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout}
    if device is None or device.type == x.device.type:
        return TensorBase.to(x, copy=copy, **options)
    target = {"cuda": GPU, "cpu": HOST}.get(device.type, device)
    return torch.ops.aten._to_copy(x, device=target, **options)


def _numpy(x, force=False):
    if _on_gpu(x) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    x = x.cpu()
    runtime.access("numpy()", [], [x], on_host=True)
    return TensorBase.numpy(x, force=force)


def _deepcopy(x, memo, original=Tensor.__deepcopy__):
    """Its own way goes by the storage, whose place it would lose."""
    if not (_on_gpu(x) and has_data(x)):
        return original(x, memo)
    memo[id(x)] = x.detach().clone().requires_grad_(x.requires_grad)
    return memo[id(x)]


def _from_data(make):
    """These fill their result where no dispatch mode sees it."""

    def made(*args, device=None, **kwargs):
        if not is_gpu(device):
            return make(*args, device=device, **kwargs)
        wants_gradient = kwargs.pop("requires_grad", False)
        x = make(*args, **kwargs).to(device)
        return x.requires_grad_() if wants_gradient else x

    return made


def _new_tensor(x, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or x.dtype, device=device or x.device)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, CPU if is_gpu(device) else device)

    def __init__(self, device="cpu"):
        pass


def _wrapper(cls, *args, device=None, **kwargs):
    """Such as the tensors of a tracer."""
    x = TensorBase._make_wrapper_subclass(
        cls, *args, device=CPU if is_gpu(device) else device, **kwargs
    )
    return put(x, "gpu") if is_gpu(device) else x


def patches():
    yield Tensor, {
        "device": property(lambda x: GPU if _on_gpu(x) else TensorBase.device.__get__(x)),
        "is_cuda": property(_on_gpu),
        "is_cpu": property(lambda x: x.device == CPU),
        "get_device": lambda x: 0 if _on_gpu(x) else -1,
        "to": _to,
        "cuda": lambda x, device=None, **options: _to(x, GPU, **options),
        "cpu": lambda x, **options: _to(x, CPU, **options),
        "pin_memory": lambda x: put(x.clone(), "pinned"),
        "is_pinned": lambda x: place_of(x) == "pinned",
        "record_stream": lambda x, stream: None,
        "numpy": _numpy,
        "tolist": lambda x: TensorBase.tolist(x.cpu()),
        "new_tensor": _new_tensor,
        "__deepcopy__": _deepcopy,
        "_make_wrapper_subclass": staticmethod(_wrapper),
    }  # fmt: skip
    yield torch, {name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    yield torch, {"Generator": _Generator}
