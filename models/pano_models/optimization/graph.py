"""A network's main path as a graph that passes can edit."""

import copy
import functools
import inspect
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

import pano_kernels as pk
from pano_kernels.nn.deform import PredictingLayer
from pano_kernels.nn.units import resize
from pano_kernels.ops import attention
from pano_models.networks import mit
from pano_models.networks.segmenter import Segmenter

_OPS = [each for name in pk.__all__ if callable(each := getattr(pk, name)) and name.islower()]
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout2d)
_SIDES = (2, 3, -1, -2, slice(2, None), slice(-2, None))


class _Tracer(fx.Tracer):
    traced_func_name = "run"

    def __init__(self) -> None:
        modules: Any = math, pk, attention
        functions: Any = resize, mit.attend, *_OPS
        super().__init__(autowrap_modules=modules, autowrap_functions=functions)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        whole = (PredictingLayer, pk.nn.DeformConv2d, mit.Linear, mit.ChannelNorm)
        return isinstance(m, whole) or super().is_leaf_module(m, module_qualified_name)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        """Parameters stay tensors, so that what is computed from them alone is a constant."""
        return attr_val


def _as_module(node: fx.Node) -> nn.Module | None:
    """The module for a call that has one, so that passes need know only that form."""
    if node.target in ("relu", F.relu, torch.relu):
        return nn.ReLU()
    others = node.all_input_nodes[1:]
    if node.target is F.max_pool2d and not others:
        return nn.MaxPool2d(*node.args[1:], **node.kwargs)  # type: ignore[arg-type]
    return None


class Graph:
    """No call in it changes its input, and all that is idle in evaluation is gone."""

    def __init__(self, model: Segmenter) -> None:
        """`model` is a copy in evaluation mode, which this takes over."""
        self.fx = _Tracer().trace(model, {"aux": False})
        self.root, self._added = model, 0
        *_, output = self.fx.nodes
        heads: Any = output.args[0]
        output.args, output.type = (
            (heads.args[0] if isinstance(heads, fx.Node) else heads[0],),
            None,
        )
        switch = self.fx.find_nodes(op="placeholder")[1]
        for node in reversed([switch, *_all_users(switch)]):
            self.fx.erase_node(node)
        for node in self.nodes():
            self._normalise(node)
        self.prune()

    def _normalise(self, node: fx.Node) -> None:
        module = self.module(node, nn.Module)
        if isinstance(module, _IDLE):
            self.replace(node, source(node))
            return
        in_method = node.op == "call_method" and str(node.target).endswith("_")
        if in_method or node.kwargs.get("inplace") or getattr(module, "inplace", False):
            source(node).replace_all_uses_with(node, lambda user: user > node)
        if in_method and hasattr(torch.Tensor, str(node.target)[:-1]):
            node.target = str(node.target)[:-1]
        if "inplace" in node.kwargs:
            node.update_kwarg("inplace", False)
        if getattr(module, "inplace", False):
            module = copy.copy(module)
            module.inplace = False  # type: ignore[union-attr]
            self.replace(node, self.add(module, node, source(node)))  # type: ignore[arg-type]
        elif (module := _as_module(node)) is not None:
            self.replace(node, self.add(module, node, source(node)))

    def nodes(self) -> Iterator[fx.Node]:
        """Those that are still there when their turn comes."""
        return (node for node in list(self.fx.nodes) if not node._erased)

    def module[M: nn.Module](self, node: object, *kinds: type[M]) -> M | None:
        if isinstance(node, fx.Node) and node.op == "call_module":
            found = self.root.get_submodule(str(node.target))
            return found if isinstance(found, kinds) else None
        return None

    def constant(self, node: object) -> Any:
        if isinstance(node, fx.Node) and node.op == "get_attr":
            return functools.reduce(getattr, str(node.target).split("."), self.root)
        return None

    def add(self, module: nn.Module, after: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        """It is named after the node that it follows."""
        self._added += 1
        name = f"{after.name.partition('__')[0]}__{self._added}"
        self.root.add_module(name, module.eval().requires_grad_(False))
        with self.fx.inserting_after(after):
            return self.fx.call_module(name, args, kwargs)

    def call(self, function: Any, after: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        with self.fx.inserting_after(after):
            node = self.fx.call_function(function, args, kwargs)
        node.meta["is_wrapped"] = inspect.isfunction(function)  # so that it is not traced into
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new, lambda user: user is not new)
        if not old.users:
            self.fx.erase_node(old)

    def prune(self) -> None:
        self.fx.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    def finished(self) -> fx.GraphModule:
        self.prune()
        self.fx.lint()
        # Unpickling traces the code again, with the plain tracer.
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.fx, {}))
        return fx.GraphModule(self.root, graph, type(self.root).__name__).eval()


def _all_users(node: fx.Node) -> list[fx.Node]:
    return [each for user in node.users for each in (user, *_all_users(user))]


def source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def reader(node: fx.Node) -> fx.Node | None:
    """The one node that reads a map's values. Any others may ask only for its height and width."""

    def reads_sides(user: fx.Node) -> bool:
        return (user.target, user.args[1:]) == (getattr, ("shape",)) and all(
            each.target is operator.getitem and each.args[1] in _SIDES for each in user.users
        )

    readers = [user for user in node.users if not reads_sides(user)]
    return readers[0] if len(readers) == 1 else None


def operands(node: fx.Node, function: Any) -> tuple[fx.Node, fx.Node] | None:
    """Of a sum or a product of two different nodes."""
    if node.target is function and len(node.all_input_nodes) == 2:
        return node.all_input_nodes[0], node.all_input_nodes[1]
    return None


def joined_maps(node: fx.Node) -> list[fx.Node] | None:
    """Of a `torch.cat` along channels."""
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    if node.target is torch.cat and axis == 1 and isinstance(node.args[0], list | tuple):
        return list(node.args[0])  # type: ignore[arg-type]
    return None


def is_plain(conv: nn.Conv2d | None) -> bool:
    return conv is not None and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _has(conv: nn.Conv2d | None, kernel: int, groups: int | None) -> bool:
    if conv is None or not is_plain(conv):
        return False
    window = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    return conv.groups == groups and window == tuple((n, n) for n in (kernel, 1, kernel // 2, 1))


def is_pointwise(conv: nn.Conv2d | None) -> bool:
    return _has(conv, 1, 1)


def is_depthwise(conv: nn.Conv2d | None) -> bool:
    """3×3, and keeping the shape."""
    return (
        conv is not None
        and conv.in_channels == conv.out_channels
        and _has(conv, 3, conv.in_channels)
    )
