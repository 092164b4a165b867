"""Calls the C API, which the CUDA module exports, through ctypes."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

from pano_kernels.ops._core import native
from support import compare

NCHW, NHWC = range(2)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def ints(names):
    return dict.fromkeys(names.split(), c_int)


CTensor = struct(data=c_void_p, **ints("dtype layout batch channels height width"))
CActivation = struct(kind=c_int, parameters=c_void_p)


class Api:
    """Calls raise their error. What they are given stays alive."""

    def __init__(self, device):
        self.device, self.kept = device, []
        self.library = ctypes.CDLL(native.module("cuda").__file__)
        self.library.pano_error.restype = ctypes.c_char_p

    def __call__(self, name, *arguments):
        given = (byref(x) if isinstance(x, ctypes.Structure) else x for x in arguments)
        if getattr(self.library, f"pano_{name}")(*given):
            raise ValueError(self.library.pano_error().decode())

    def upload(self, tensor):
        if tensor is None:
            return None
        self.kept.append(tensor.to(self.device))
        return self.kept[-1].data_ptr()

    def tensor(self, values, layout):
        """Its description; the copy on the device is then the last that is kept."""
        data = self.upload(compare.channels_last(values) if layout == NHWC else values)
        return CTensor(data, compare.DTYPES.index(values.dtype), layout, *values.shape)

    def buffer(self, query, *arguments):
        """The address and size of as many bytes as `query` asks for, which read as NaN."""
        self(query, *arguments, byref(size := c_size_t()))
        return [c_void_p(self.upload(torch.full([size.value], 255, dtype=torch.uint8))), size]


def assign(call, path, value):
    first, *rest = path.split(".")
    if not rest:
        call[first] = value
        return
    owner = call[first]
    for name in rest[:-1]:
        owner = getattr(owner, name)
    setattr(owner, rest[-1], value)
