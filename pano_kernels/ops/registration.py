"""Registers an op and its backward pass with torch, and routes calls to a backend."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pano_kernels.ops import backends, tensors

_library = torch.library.Library("pano_kernels", "DEF")

Operands = Sequence[Tensor | None]


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if tensor.is_cuda and tensor.get_device() != torch._C._cuda_getDevice():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()


def _needs_reference(first: object) -> bool:
    """True for what kernels do not serve: float64, forward-mode derivatives and torch.func."""
    return (
        not isinstance(first, Tensor)
        or first.dtype == torch.float64
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


class Op:
    """`pano_kernels::<name>` and `pano_kernels::<name>_backward`, with autograd.

    The op takes tensor `operands`, then `options`, then the name of the backend asked for, which
    so reaches the backward pass and compiled graphs. `check`, `allocate` (which gives the unfilled
    output) and `reference` take operands and options. `kernels` maps a backend to a module,
    imported on first use, with

        forward(output, *operands, *options)
        backward(gradients, grad_output, *operands, *options)

    Both fill tensors allocated here; a gradient that was not asked for is None. Neither is called
    for an empty output.
    """

    def __init__(
        self,
        name: str,
        *,
        operands: str,
        options: str,
        check: Callable[..., None],
        allocate: Callable[..., Tensor],
        reference: Callable[..., Tensor],
        kernels: dict[str, str],
    ) -> None:
        self.name = name
        self._check = check
        self._reference = reference
        self._allocate = allocate
        self._kernels = kernels
        self._offered = tuple(kernels)
        self._operand_count = operands.count(",") + 1
        arguments = f"{operands}, {options}, str backend"
        self.forward_op = self._define(
            name, f"({arguments}) -> Tensor", self._forward, self._fake_forward
        )
        self.backward_op = self._define(
            f"{name}_backward",
            f"(Tensor grad_output, bool[] wanted, {arguments}) -> Tensor[]",
            self._backward,
            self._fake_backward,
        )
        _library.impl(name, self._autograd_kernel(), "Autograd")

    def __call__(self, *arguments: Any) -> Tensor:
        backend = backends.requested()
        if backend == "reference" or (backend == backends.AUTO and _needs_reference(arguments[0])):
            return self._checked_reference(*arguments)
        output: Tensor = self.forward_op(*arguments, backend)
        return output

    def _checked_reference(self, *arguments: Any) -> Tensor:
        self._check(self.name, *arguments)
        return self._reference(*arguments)

    @staticmethod
    def _define(
        name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pano_kernels::{name}", fake, lib=_library)
        return getattr(torch.ops.pano_kernels, name).default

    def _choose(self, backend: str, first: Tensor) -> str:
        return backends.choose(self.name, self._offered, backend, first.device, first.dtype)

    def _fake_forward(self, *arguments: Any) -> Tensor:
        # Checked inside the op, since exported graphs call it without the public function.
        self._check(self.name, *arguments[:-1])
        return self._allocate(*arguments[:-1])

    def _forward(self, *arguments: Any) -> Tensor:
        *inputs, backend = arguments
        output = self._fake_forward(*arguments)
        chosen = self._choose(backend, inputs[0])
        if chosen == "reference":
            return output.copy_(self._reference(*inputs))
        if output.numel():
            with _on_device_of(output):
                _module(self._kernels[chosen]).forward(output, *inputs)
        return output

    def _fake_backward(self, _: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        return [tensors.empty_like(each) for each, want in zip(arguments, wanted) if want]

    def _backward(self, grad_output: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
        *inputs, backend = arguments
        results = self._fake_backward(grad_output, wanted, *arguments)
        if not grad_output.numel():
            return [result.zero_() for result in results]
        kernels = _module(self._kernels[self._choose(backend, inputs[0])])
        with _on_device_of(grad_output):
            kernels.backward(_spread(results, wanted), grad_output, *inputs)
        return results

    def _reference_gradients(
        self, grad_output: Tensor, wanted: list[bool], operands: Operands, options: Sequence[Any]
    ) -> Sequence[Tensor]:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the gradients apart where one tensor serves as two operands.
            views = [None if each is None else each.view_as(each) for each in operands]
            output = self._reference(*views, *options)
        sources = [each for each, want in zip(views, wanted) if want and each is not None]
        return torch.autograd.grad(output, sources, grad_output, create_graph=differentiable)

    def _autograd_kernel(self) -> Callable[..., Tensor]:
        """By hand, since `register_autograd` costs twice as much a call as a small GPU kernel."""
        op, count = self, self._operand_count

        def below_autograd(*arguments: Any) -> Tensor:
            with torch._C._AutoDispatchBelowAutograd():
                output: Tensor = op.forward_op(*arguments)
                return output

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            ctx.save_for_backward(*arguments[:count])
            *ctx.options, ctx.backend = arguments[count:]
            return below_autograd(*arguments)

        def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
            operands, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:count])
            if torch.is_grad_enabled() or op._choose(ctx.backend, operands[0]) == "reference":
                results = op._reference_gradients(grad_output, wanted, operands, ctx.options)
            else:
                results = op.backward_op(grad_output, wanted, *operands, *ctx.options, ctx.backend)
            return _spread(results, ctx.needs_input_grad)

        function: Any = type(
            self.name,
            (torch.autograd.Function,),
            {"forward": staticmethod(forward), "backward": staticmethod(backward)},
        )

        def kernel(*arguments: Any) -> Tensor:
            if forward_ad._current_level >= 0:
                if arguments[-1] != backends.AUTO:
                    raise backends.BackendError(
                        f"{op.name}: backend {arguments[-1]!r} has no forward-mode derivative"
                    )
                return op._checked_reference(*arguments[:-1])
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments[:count]):
                output: Tensor = function.apply(*arguments)
                return output
            return below_autograd(*arguments)

        return kernel


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(name)


def _spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Put each result at its wanted place, and None elsewhere."""
    remaining = iter(results)
    return tuple(next(remaining) if want else None for want in wanted)
