"""Records what a module does with inputs of given shapes, and computes nothing but constants.

It works through a dispatch mode, which belongs to one thread. `torch.fx`'s own tracer and
`torch.export` patch classes for the whole process. Writes in place become pure operators.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pano_kernels.inference import shapes
from pano_kernels.inference.graph import Graph, Node, Refusal, Value, nodes_in
from pano_kernels.inference.hooks import guard_hooks
from pano_kernels.inference.operators import aten, bind, invoke, item, name_of, packets, restrided
from pano_kernels.inference.shapes import described
from pano_kernels.inference.signature import PLAIN_TYPES, Outputs, Placeholder
from pano_kernels.inference.snapshot import structural_copy
from pano_kernels.inference.traced_tensor import Storage, Traced
from pano_kernels.ops._core import backends
from pano_kernels.ops._core.registration import OPS

_COMPOSITE, _META = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Meta


# Composite operators that passes match. Others are split up, which shows what they alias.
_WHOLE = packets("""batch_norm layer_norm group_norm instance_norm linear matmul softmax prelu pad
    scaled_dot_product_attention max_pool2d adaptive_avg_pool2d gru lstm upsample_bilinear2d
    upsample_nearest2d""")
# An exporter has its own forms of composite operators, so for it only these and views are split.
_SPLIT = packets("conv2d conv_transpose2d dropout feature_dropout item is_nonzero")
_FROM_SHAPE = packets("""empty_like zeros_like ones_like full_like new_empty new_empty_strided
    new_zeros new_ones new_full""")
_NEED_STRIDES = aten.view.dtype, aten.view_as_complex.default
_UNDECLARED_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_ONLY_ALIAS = packets("detach detach_ alias lift_fresh")


@functools.cache
def _functional(op: OpOverload) -> OpOverload | None:
    written = [
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    packet: Any = getattr(aten, name_of(op)[:-1], None)
    if [each.name for each in written] != ["self"] or packet is None:
        return None

    def signature(each: OpOverload) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in each._schema.arguments]

    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if signature(each) == signature(op)), None)


class _Tracer(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.writes = graph, 0
        self._constants: list[weakref.ref[Traced]] = []
        self.names: dict[int, str] = {}  # of the layers, by their ids

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import it.

    def __enter__(self) -> None:
        """The base class would also set flags for the whole process."""
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def layer(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "_call_impl" and id(frame.f_locals["self"]) in self.names:
                return self.names[id(frame.f_locals["self"])]
        return ""

    def refusal(self, what: str) -> Refusal:
        return Refusal(f"{what}, in {self.layer() or 'forward'}")

    def wrap(self, value: Value, like: Tensor | None = None, memory: Storage | None = None) -> Any:
        like = described(value) if like is None else like
        if isinstance(like, tuple | list):
            return [
                self.wrap(self.graph.call(item, value, i), each, memory)
                for i, each in enumerate(like)
            ]
        if not isinstance(like, Tensor):
            return value
        like = like if like.is_meta else shapes.meta(like)
        x = Traced(self, value, like, memory or Storage(value, like))
        if not isinstance(value, Node):
            self._constants.append(weakref.ref(x))
        return x

    def give_data(self) -> None:
        """Makes real the constants that outlive the trace, as in a function's cache."""
        survivors = [x for each in self._constants if (x := each()) is not None]
        self._constants.clear()
        for x, value in [
            (x, self.value_of(x)) for x in survivors if not isinstance(x.memory.value, Node)
        ]:
            with (
                torch.inference_mode(False),
                contextlib.suppress(RuntimeError),
            ):  # if torch holds it
                torch.utils.swap_tensors(x, value.clone())

    def value_of(self, x: Any) -> Value:
        if not isinstance(x, Traced):
            return self.graph.constants.adopt(x) if isinstance(x, Tensor) else x
        if x.version != x.memory.version:  # It was written through another view.
            x.value = self.graph.call(aten.as_strided.default, self._whole(x), *_window(x.like))
            x.version = x.memory.version
        return x.value

    def _whole(self, x: Traced) -> Value:
        return self.graph.call(restrided, x.memory.value, x.memory.like.stride())

    def read(self, function: Callable[..., Any], x: Traced, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            if isinstance(value := self.value_of(x), Node) or function is Tensor.data_ptr:
                raise self.refusal(f"reads a tensor's values with {function.__name__}()")
            return function(value.clone(), *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = _UNDECLARED_VIEWS.get(op, op)
        packet, kwargs = op.overloadpacket, kwargs or {}
        if self._splits(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if packet in _ONLY_ALIAS and isinstance(args[0], Traced):
            return (
                args[0]
                if packet is aten.detach_
                else self.wrap(self.value_of(args[0]), args[0].like, args[0].memory)
            )
        self.graph.layers = (self.layer(),)
        given = bind(op, *args, **kwargs)
        self._check_repeatable(op, given)
        if op in OPS:
            del given["backend"]
            output = self._record(OPS[op], given)
            extras = [torch.empty(0) for _ in op._schema.returns[1:]]  # only for backward
            return (output, *extras) if extras else output
        if packet is aten.lift_fresh:
            return self.wrap(self.graph.constants.own(args[0].clone()))
        if op._schema.is_mutable:
            return self._write(op, given)
        if op.is_view:
            return self._view(op, given)
        if packet in _FROM_SHAPE:
            like, device = getattr(args[0], "like", args[0]), args[0].device
            blank = self.graph.call(_blank, like.shape, like.stride(), like.dtype, device)
            given["input"] = blank
        result = self._record(op, given)
        return tuple(result) if len(op._schema.returns) > 1 else result

    def _splits(self, op: OpOverload) -> bool:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            return False
        if self.graph.options.for_export:
            return op.overloadpacket in _SPLIT or any(x.alias_info for x in op._schema.arguments)
        return op.overloadpacket not in _WHOLE

    def _check_repeatable(self, op: OpOverload, given: dict[str, Any]) -> None:
        drops = given.get("dropout_p", given.get("train", True))
        if torch.Tag.nondeterministic_seeded in op.tags and drops:
            raise self.refusal(f"draws random numbers with {name_of(op)}")
        learns = given.get("training") or given.get("use_input_stats")
        if learns and given.get("running_mean") is not None:
            raise self.refusal("updates running statistics")

    def _call(self, target: Any, given: dict[str, Any]) -> Value:
        foreign = isinstance(target, OpOverload) and (
            target.namespace != "aten" or target in _NEED_STRIDES
        )

        def operand(x: Any) -> Value:
            if not (isinstance(value := self.value_of(x), Node) and foreign):
                return value
            return self.graph.call(restrided, value, shapes.dense_strides(x.shape, x.stride()))

        named = map_aggregate(given, operand)
        tags = getattr(target, "tags", ())
        if torch.Tag.data_dependent_output in tags and nodes_in(named):
            raise self.refusal("branches on a tensor's values, or makes a number of them")
        try:
            return self.graph.call(target, **named)
        except (NotImplementedError, RuntimeError) as error:
            if torch.Tag.dynamic_output_shape in tags:
                raise self.refusal(
                    f"gets a shape that depends on values from {name_of(target)}"
                ) from None
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
                raise self.refusal(f"calls {name_of(target)}, which has no meta kernel") from error
            raise

    def _record(self, target: Any, given: dict[str, Any]) -> Any:
        return self.wrap(self._call(target, given))

    def _view(self, op: OpOverload, given: dict[str, Any]) -> Any:
        name, x = next(iter(given.items()))
        if not isinstance(x, Traced):
            value = self.value_of(x)
            x = self.wrap(value, None, Storage(value, shapes.meta(value), is_state=True))
        like = invoke(op, {**given, name: x.like})
        if op is aten.as_strided.default:
            value = self.graph.call(op, self._whole(x), *_window(like))
        elif op in (aten.view.default, aten._reshape_alias.default):
            value = self.graph.call(aten.reshape.default, self.value_of(x), list(like.shape))
        else:
            value = self._call(op, given)
        return self.wrap(value, like, x.memory)

    def _write(self, op: OpOverload, given: dict[str, Any]) -> Traced:
        if (pure := _functional(op)) is None:
            raise self.refusal(f"changes a tensor with {name_of(op)}, which has no pure form")
        if not isinstance(x := given["input"], Traced) or x.memory.is_state:
            raise self.refusal(f"changes a parameter, a buffer or a global with {name_of(op)}")
        if pure.is_view:  # such as transpose_
            view = self._view(pure, given)
            x.value, x.like = view.value, view.like
            with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(_META):
                return invoke(op, given)
        value, memory = self._call(pure, given), x.memory
        if described(value).dtype != x.dtype:
            value = self.graph.call(aten._to_copy.default, value, dtype=x.dtype)
        if x.dtype != memory.like.dtype:
            raise self.refusal("writes through a view of another type")
        if _window(x.like) == _window(memory.like):
            memory.value = value
        else:
            scatter = aten.as_strided_scatter.default
            memory.value = self.graph.call(scatter, self._whole(x), value, *_window(x.like))
        memory.version += 1
        x.value, x.version, self.writes = value, memory.version, self.writes + 1
        return x


def _blank(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _window(like: Tensor) -> tuple[list[int], list[int], int]:
    return list(like.shape), list(like.stride()), int(like.storage_offset())


def trace(graph: Graph, module: nn.Module, inputs: Any) -> Outputs:
    """Fills `graph`. `inputs` holds the call's args and kwargs, with placeholders for tensors."""
    tracer = _Tracer(graph)
    try:
        return _run(tracer, structural_copy(module), inputs)
    finally:
        tracer.give_data()


def _run(tracer: _Tracer, module: nn.Module, inputs: Any) -> Outputs:
    graph, tracer.names = tracer.graph, {id(part): name for name, part in module.named_modules()}
    guard_hooks(module, lambda: tracer.writes, tracer.refusal)

    def traced(x: Placeholder) -> Traced:
        like = _blank(
            x.shape, shapes.dense_strides(x.shape, x.strides), x.dtype, torch.device("meta")
        )
        return tracer.wrap(graph.add_input(like, x.device))

    args, kwargs = pytree.tree_map_only(Placeholder, traced, inputs)
    # Autograd would tie each view of a parameter to its base.
    untracked = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with backends.tracing(), torch._C._ExcludeDispatchKeyGuard(untracked), tracer:
        leaves, structure = pytree.tree_flatten(module(*args, **kwargs))
    for each in leaves:
        if not isinstance(each, (Tensor, *PLAIN_TYPES)):
            raise Refusal(
                f"returns a {type(each).__name__}, and not tensors in tuples, lists or dicts"
            )
    graph.finish([tracer.value_of(each) for each in leaves if isinstance(each, Tensor)])
    likes = [
        x.like if isinstance(x, Traced) else shapes.meta(x) if isinstance(x, Tensor) else x
        for x in leaves
    ]
    return Outputs(structure, likes)
