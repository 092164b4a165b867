"""Prints, as JSON, the names and signatures in TensorRT's bindings.

It runs on Python 3.11, the last that TensorRT 8.6 has bindings for.
"""

import inspect
import json
import re

import tensorrt_bindings as trt


def signatures(function):
    """pybind11 puts one for each overload into the docstring."""
    return re.findall(r"^(?:\d+\. )?\w*\((.*)\) -> (.+)$", function.__doc__ or "", re.MULTILINE)


def describe(value):
    if isinstance(value, property):
        return {"gets": signatures(value.fget), "sets": value.fset and signatures(value.fset)}
    if inspect.isroutine(value):
        return {"overloads": signatures(value)}
    if hasattr(value, "__members__") and not inspect.isclass(value):
        return {"member_of": type(value).__name__, "value": int(value)}
    if not (inspect.isclass(value) or value is trt):
        return {"constant": str(value)}
    names = [x for x in dir(value) if not x.startswith("_") or x in ("__init__", "__version__")]
    return {"members": {name: describe(getattr(value, name)) for name in names}}


print(json.dumps(describe(trt)["members"]))
