"""Calls ATen's operators, our ops and plain functions alike, with arguments by name."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from pano_kernels.ops._core.registration import Op
from pano_kernels.ops.fused import FusedOp

aten: Any = torch.ops.aten


def packets(names: str) -> set[Any]:
    """ATen's operators of these names, each with all its overloads."""
    return {getattr(aten, name) for name in names.split()}


class _Signature(NamedTuple):
    defaults: dict[str, Any]  # in order, and None where there is no default
    positional: int


@functools.cache
def _signature(target: Any) -> _Signature:
    if isinstance(target, FusedOp):
        defaults = {name: getattr(target.layer, name, None) for name in target.names}
    elif isinstance(target, Op):
        defaults = dict.fromkeys(each.name for each in target.forward_op._schema.arguments[:-1])
    elif isinstance(target, OpOverload):
        arguments = target._schema.arguments
        renamed = {} if any(each.name == "input" for each in arguments) else {"self": "input"}
        defaults = {renamed.get(each.name, each.name): each.default_value for each in arguments}
        return _Signature(defaults, sum(not each.kwarg_only for each in arguments))
    else:
        defaults = dict.fromkeys(inspect.signature(target).parameters)
    return _Signature(defaults, len(defaults))


def bind(target: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every argument, in order. ATen's `self` is called `input`."""
    defaults = _signature(target).defaults
    if unknown := kwargs.keys() - defaults.keys():
        raise TypeError(f"{name_of(target)} takes no {unknown}")
    return defaults | dict(zip(defaults, args)) | kwargs


def invoke(target: Any, arguments: dict[str, Any]) -> Any:
    """`arguments` are those of `bind`."""
    items, count = list(arguments.items()), _signature(target).positional
    return target(*(value for _, value in items[:count]), **dict(items[count:]))


def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return target._schema.name.removeprefix("aten::")
    return target.__name__


def is_op(value: Any, *names: str) -> bool:
    """Whether it is a node that calls one of our ops of these names."""
    return isinstance(target := getattr(value, "target", None), Op) and target.name in names


def item(input: Any, index: int) -> Any:
    """One of an operator's several results."""
    return input[index]


def restrided(input: Tensor, stride: list[int]) -> Tensor:
    """A copy, for an operator that counts on the strides that it was traced with."""
    return input.new_empty_strided(input.shape, stride).copy_(input)


def is_view(target: Any) -> bool:
    """Whether its result may share the memory of its `input`."""
    return target is item or (isinstance(target, OpOverload) and target.is_view)
