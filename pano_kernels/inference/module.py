"""The module that `optimize` gives."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pano_kernels.inference.agreement import Agreement
from pano_kernels.inference.compiled import Handle
from pano_kernels.inference.cuda_graphs import Casts
from pano_kernels.inference.engine import Engine, flatten
from pano_kernels.inference.graph import Options
from pano_kernels.inference.plan import Plan
from pano_kernels.inference.signature import Placeholder
from pano_kernels.inference.snapshot import frozen_copy
from pano_kernels.ops._core import backends


def _has_data(x: Tensor) -> bool:
    """Unlike an empty tensor, or the stand-in of a tracer or of `torch.func`."""
    plain = type(x) in (
        Tensor,
        nn.Parameter,
    ) and not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return plain and x.layout == torch.strided and not x.is_meta and x.numel() > 0


class Optimized(nn.Module):
    """Is called as the module was, for inference. Its weights are its own, and never change."""

    def __init__(
        self, module: nn.Module, options: Options, cuda_graphs: bool, cast: torch.dtype | None
    ) -> None:
        """It takes `module` over. Floating-point inputs are `cast`, and results cast back."""
        super().__init__()
        self.module, self.training = module, False
        self._options, self._cuda_graphs, self._cast = options, cuda_graphs, cast
        self.example: tuple[Any, ...] = ()  # with placeholders for its tensors
        self.agreement: Agreement | None = None  # of int8 with float32
        self._start()

    def _start(self) -> None:
        self._engine = Engine(self.module, self._options, self._cuda_graphs)
        self.compiled = Handle(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A new copy, since what was packed is known by the identity of each weight.
        self.module = frozen_copy(self.module)._apply(fn)
        self._cast = self._cast and fn(torch.empty(0, dtype=self._cast)).dtype
        self._start()
        return self

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, as a frozen part of a network that is being trained."""
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any) -> None:
        own = self.state_dict(prefix=prefix)
        if not prefix or any(
            not torch.equal(own[key].cpu(), x.cpu()) for key, x in state_dict.items() if key in own
        ):
            _refuse_weights()

    def release_memory(self) -> None:
        """Frees the feature maps' memory, which is otherwise kept for the next call."""
        self._engine.release_memory()

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """For inputs as the module itself takes them, or their placeholders."""
        return self._engine.plan(*flatten(args, kwargs))

    def placeholders(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return pytree.tree_map_only(
            Tensor, lambda x: self._placeholder(self._without_autocast(x)), tuple(inputs)
        )

    def _placeholder(self, x: Tensor) -> Placeholder:
        """Of what the plan gets, which may be a copy."""
        dtype = self._cast if self._cast and x.is_floating_point() else x.dtype
        is_copied = dtype != x.dtype or (self._cuda_graphs and x.is_cuda)
        like = torch.empty_like(x, device="meta") if is_copied else x
        return Placeholder(
            tuple(map(int, x.shape)), tuple(map(int, like.stride())), dtype, x.device
        )

    def _without_autocast(self, x: Tensor) -> Tensor:
        """What autocast made of a float32 input is one again."""
        kind = x.device.type
        was_cast = (
            torch._C._is_any_autocast_enabled()
            and not (x.is_meta or self._cast)
            and torch.is_autocast_enabled(kind)
        )
        return (
            x.float()
            if was_cast and x.dtype == torch.get_autocast_dtype(kind) and self._is_float32()
            else x
        )

    def _is_float32(self) -> bool:
        return all(x.dtype == torch.float32 for x in self.module.parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_any_autocast_enabled():
            args, kwargs = pytree.tree_map_only(Tensor, self._without_autocast, (args, kwargs))
        is_compiled = torch.compiler.is_dynamo_compiling()
        leaves, structure = (
            pytree.tree_flatten((args, kwargs)) if is_compiled else flatten(args, kwargs)
        )
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise ValueError(
                "an optimized module has no backward pass, and an input requires a gradient; "
                "call it under torch.no_grad(), or detach the input"
            )
        dtype = next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)
        casts = Casts(self._cast, dtype) if self._cast else None
        is_traced = is_compiled or backends.is_tracing() or torch._C._is_tracing()
        if is_traced or not all(map(_has_data, tensors)):
            if casts is None:
                return self._traced(args, kwargs)
            results = self._traced(*pytree.tree_map_only(Tensor, casts.input, (args, kwargs)))
            return pytree.tree_map_only(Tensor, casts.result, results)
        leaves = [self._placeholder(x) if isinstance(x, Tensor) else x for x in leaves]
        plan = self._engine.plan(leaves, structure)
        return plan.outputs.assemble(self._engine.run(plan, tensors, casts))

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return self.module(*args, **kwargs)
        if kwargs or not all(isinstance(x, Tensor) for x in args):
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        return self.compiled.call(args)

    def run(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._engine.run(plan, inputs)


def _refuse_weights() -> NoReturn:
    raise ValueError("an optimized module takes no other weights; load them, and optimize again")
