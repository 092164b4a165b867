"""Builds the TensorRT plugins over a stand-in for TensorRT, and takes a node through its life."""

import ctypes
import os
import subprocess
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
import torch

import build_native
from pano_kernels.ops._core import native
from support import sanitized
from support.c_api import ints, struct

STAND_IN = sanitized.SHIM / "tensorrt"
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 3}
_FIELD_TYPES = {"float16": 0, "float32": 1, "int32": 5, "uint8": 6}
_Dims = struct(rank=c_int, sizes=c_int64 * 8)
_Description = struct(dims=_Dims, **ints("dtype format"))
_Field = struct(name=c_char_p, data=c_void_p, **ints("type length"))


def compile_library(folder):
    """Over the C API of the CUDA module in use, and with sanitizers if that is the shim's."""
    module, library = native.module("cuda"), folder / "plugins.so"
    # One translation unit, since the standard headers take most of the time.
    sources = [*sorted((build_native.SOURCES / "tensorrt").glob("*.cpp")), STAND_IN / "driver.cpp"]
    (unit := folder / "plugins.cpp").write_text("".join(f'#include "{x}"\n' for x in sources))
    if module.DEVICE_TYPE == "cuda":
        command = [build_native.find_nvcc(), "-Xcompiler=-fPIC"]
        linked = ["-Xlinker", module.__file__]
    else:
        checks = sanitized.FLAGS if "asan" in os.environ.get("LD_PRELOAD", "") else []
        command = [*sanitized.COMPILER, *checks, "-fPIC", "-Wall", "-Werror", f"-I{sanitized.SHIM}"]
        linked = [module.__file__]
    flags = ["-std=c++17", "-O0", "-shared", f"-I{build_native.SOURCES}", f"-I{STAND_IN}"]
    environment = {**os.environ, "LD_PRELOAD": ""}
    subprocess.run([*command, *flags, unit, *linked, "-o", library], check=True, env=environment)
    return library


def _values(attribute):
    """As TensorRT's ONNX parser passes them."""
    if isinstance(attribute, str):
        return np.frombuffer(attribute.encode() + b"\0", np.uint8)
    values = np.asarray(attribute).ravel()
    wide = {"float64": np.float32, "int64": np.int32, "bool": np.int32}
    return values.astype(wide.get(values.dtype.name, values.dtype))


def _describe(*tensors):
    """With room for one more."""
    return (_Description * (len(tensors) + 1))(
        *(_Description(_Dims(x.dim(), tuple(x.shape)), _DTYPES[x.dtype], 0) for x in tensors)
    )


class Engine(NamedTuple):
    op: str
    serialized: bytes
    shape: tuple
    dtype: torch.dtype
    workspace_bytes: int


class TensorRT:
    """What a plugin logs is raised as a ValueError."""

    def __init__(self, library, device):
        self.library, self.device = ctypes.CDLL(library), device

    def _call(self, name, op, *arguments):
        function = getattr(self.library, f"driver_{name}")
        function.restype = c_char_p
        return function(op.encode(), *arguments).decode(errors="replace")

    def attributes(self, op):
        return set(self._call("attributes", op).split())

    def build(self, op, attributes, inputs):
        values = {name: _values(each) for name, each in attributes.items()}
        fields = (_Field * len(values))(
            *(
                _Field(name.encode(), x.ctypes.data, _FIELD_TYPES[x.dtype.name], x.size)
                for name, x in values.items()
            )
        )
        tensors, results = _describe(*inputs), (c_size_t(), c_void_p(), c_size_t())
        given = fields, len(fields), tensors, len(inputs), *map(byref, results)
        if errors := self._call("build", op, *given):
            raise ValueError(errors)
        workspace, address, length = (each.value for each in results)
        output = tensors[len(inputs)]
        dtype = next(each for each, code in _DTYPES.items() if code == output.dtype)
        shape = tuple(output.dims.sizes[: output.dims.rank])
        return Engine(op, ctypes.string_at(address, length), shape, dtype, workspace)

    def run(self, engine, inputs, shape=None):
        """`shape` is the output's, for inputs smaller than those that the engine was built for."""
        output = torch.full(shape or engine.shape, -77, dtype=engine.dtype)
        tensors = [each.to(self.device).contiguous() for each in (*inputs, output)]
        workspace = torch.full([engine.workspace_bytes], 255, dtype=torch.uint8, device=self.device)
        data = (c_void_p * len(tensors))(*(each.data_ptr() for each in tensors))
        stored = engine.serialized, c_size_t(len(engine.serialized))
        given = _describe(*tensors), len(inputs), data, c_void_p(workspace.data_ptr()), None
        if errors := self._call("run", engine.op, *stored, *given):
            raise ValueError(errors)
        return tensors[-1].cpu()

    def __call__(self, op, attributes, inputs):
        return self.run(self.build(op, attributes, inputs), inputs)
