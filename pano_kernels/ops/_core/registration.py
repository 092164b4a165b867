"""Registers an op and its backward pass with torch, and routes calls to a backend."""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pano_kernels.ops._core import backends, flops, recording, tensors

_library = torch.library.Library("pano_kernels", "DEF")

OPS: dict[Any, "Op"] = {}  # by what torch's dispatcher knows each as

Operands = Sequence[Tensor | None]
Gemm = tuple[int, Sequence[int], Sequence[int]]


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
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


def _keys(*names: str) -> int:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, each)) for each in names)
    return functools.reduce(operator.or_, (each.raw_repr() for each in sets))


_UNUSUAL_TENSOR = ~_keys(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView"
)
_UNUSUAL_THREAD = ~_keys("BackendSelect", "ADInplaceOrView")


def _is_plain_call(operands: Operands) -> bool:
    """Whether torch's dispatcher would only call back, at the cost of a small GPU kernel."""
    if (
        torch.compiler.is_compiling()
        or torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_THREAD
        or torch._C._has_torch_function(operands)
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    return all(
        x is None
        or (isinstance(x, Tensor) and not torch._C._dispatch_keys(x).raw_repr() & _UNUSUAL_TENSOR)
        for x in operands
    )


def _is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def native_kernels(package: str | None, name: str) -> dict[str, str]:
    """The `kernels` of an op whose package has cpu_<name> and cuda_<name> in native_backend."""
    return {each: f"{package}.native_backend:{each}_{name}" for each in ("cpu", "cuda")}


class Op:
    """`pano_kernels::<name>` and `pano_kernels::<name>_backward`, with autograd.

    The op takes tensor `operands`, then `options`, then the name of the backend asked for, which
    so reaches the backward pass and compiled graphs. `check`, `reference` and `allocate` take
    operands and options. `allocate` gives the unfilled results: the output, then `extras` more that
    only the backward pass reads. `kernels` maps a backend to an object, or to its name for an
    import on first use, with

        forward(*results, *operands, *options)
        backward(gradients, grad_output, *kept, *operands, *options)

    where `kept` is the extras, after the output if `keeps_output`. Both fill tensors allocated
    here; a gradient that was not asked for is None. Neither is called for an empty batch. Kernels
    named "reference" stand in for it where no backend can run.

    A list of tensors may be the only operand; `gradients` then has an entry for each. If the CUDA
    backward pass is `unordered`, deterministic mode differentiates the reference instead.

    `gemms` takes the operands' shapes and the options. It gives the FLOPs of each GEMM in the
    reference, with the places of the operands that lead to its left side and to its right.
    """

    is_recorded = True  # Its Triton backend looks only at the layouts of its operands.

    def __init__(
        self,
        name: str,
        *,
        operands: str,
        options: str = "",
        check: Callable[..., None],
        allocate: Callable[..., tuple[Tensor, ...]],
        reference: Callable[..., Tensor],
        kernels: Mapping[str, Any],
        gemms: Callable[..., Sequence[Gemm]] | None = None,
        extras: int = 0,
        keeps_output: bool = False,
        differentiable: bool = True,
        unordered: bool = False,
    ) -> None:
        self.name = self.__name__ = name
        self._check = check
        self._reference = reference
        self.allocate = allocate
        self._kernels = kernels
        self.offered = tuple(kernels)
        self._operand_count = operands.count(",") + 1
        self._listed = operands.startswith("Tensor[]")
        self._unordered = unordered
        self._extras = extras
        self._first_kept = 0 if keeps_output else 1
        arguments = ", ".join(filter(None, (operands, options, "str backend")))
        results = ", ".join(["Tensor"] * (1 + extras))
        self.forward_op = self._define(
            name, f"({arguments}) -> ({results})", self._forward, self._fake_forward
        )
        OPS[self.forward_op] = self
        self._function: Any = None
        if differentiable:
            self.backward_op = self._define(
                f"{name}_backward",
                f"(Tensor grad_output, Tensor[] kept, bool[] wanted, {arguments}) -> Tensor[]",
                self._backward,
                self._fake_backward,
            )
            _library.impl(name, self._autograd_kernel(), "Autograd")
        if gemms:
            self._count_flops(gemms)

    def _count_flops(self, gemms: Callable[..., Sequence[Gemm]]) -> None:
        """As torch counts the reference: a GEMM again for each side that needs a gradient."""

        def backward(grad_output: Any, kept: Any, wanted: list[bool], *arguments: Any) -> int:
            return sum(
                count * any(wanted[place] for place in side)
                for count, *sides in gemms(*arguments[:-1])
                for side in sides
            )

        flops.register(self.forward_op, lambda *given: sum(each[0] for each in gemms(*given[:-1])))
        if hasattr(self, "backward_op"):
            flops.register(self.backward_op, backward)

    def __call__(self, *arguments: Any) -> Tensor:
        backend = backends.requested()
        first = self._first(arguments)
        stands_in = backend == "reference" and backend in self.offered and backends.is_portable()
        if (backend == "reference" and not stands_in) or (
            backend == backends.AUTO and _needs_reference(first)
        ):
            return self._checked_reference(*arguments)
        operands, options = self._split(arguments)
        if first is None or not _is_plain_call(operands):
            results = self.forward_op(*arguments, backend)
        elif self._function and torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
            results = self._function.apply((*options, backend), *operands)
        else:
            results = self._forward(*arguments, backend)
        return results[0] if self._extras else results

    def _first(self, arguments: Sequence[Any]) -> Any:
        return arguments[0][0] if self._listed else arguments[0]

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The operands, one tensor each, and what follows them."""
        count = self._operand_count
        return arguments[0] if self._listed else arguments[:count], arguments[count:]

    def _joined(self, operands: Operands, rest: Sequence[Any]) -> tuple[Any, ...]:
        return (list(operands), *rest) if self._listed else (*operands, *rest)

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
        # Integers pass only the checks of ops whose kernels take them.
        dtype = first.dtype if first.is_floating_point() else torch.float32
        return backends.choose(self.name, self.offered, backend, first.device, dtype)

    def _has_backward_kernel(self, backend: str, first: Tensor) -> bool:
        chosen = self._choose(backend, first)
        races = self._unordered and chosen == "cuda"
        return chosen in self._kernels and not (
            races and torch.are_deterministic_algorithms_enabled()
        )

    def _returned(self, results: Sequence[Tensor]) -> Any:
        return tuple(results) if self._extras else results[0]

    def checked_results(self, *inputs: Any) -> tuple[Tensor, ...]:
        # Checked inside the op, since exported graphs call it without the public function.
        self._check(self.name, *inputs)
        return self.allocate(*inputs)

    def _fake_forward(self, *arguments: Any) -> Any:
        return self._returned(self.checked_results(*arguments[:-1]))

    def _recorded(
        self, name: object, extra: Operands, arguments: Sequence[Any], work: recording.Work
    ) -> Sequence[Tensor]:
        """work(), from a recording where its kernels are Triton's."""
        operands, rest = self._split(arguments)
        first, backend = operands[0], rest[-1]
        if not (
            self.is_recorded
            and "triton" in self.offered
            and (first.is_cuda or backend == "triton")
            and self._choose(backend, first) == "triton"
        ):
            return work()
        options = [tuple(each) if isinstance(each, list) else each for each in rest]
        with on_device_of(first):
            return recording.recorded((self, name, *options), (*extra, *operands), work)

    def _forward(self, *arguments: Any) -> Any:
        work = functools.partial(self._run_forward, *arguments)
        return self._returned(self._recorded(None, (), arguments, work))

    def _run_forward(self, *arguments: Any) -> Sequence[Tensor]:
        *inputs, backend = arguments
        results = self.checked_results(*inputs)
        first = self._first(inputs)
        kernels = self._kernels.get(self._choose(backend, first))
        if kernels and first.numel():
            with on_device_of(first):
                resolve(kernels).forward(*results, *inputs)
        elif first.numel():
            results[0].copy_(self._reference(*inputs))
            for each in results[1:]:
                each.zero_()
        else:
            for each in results:
                each.zero_()
        return results

    def _fake_backward(
        self, grad_output: Tensor, kept: list[Tensor], wanted: list[bool], *arguments: Any
    ) -> list[Tensor]:
        operands, _ = self._split(arguments)
        return [tensors.empty_like(each) for each, want in zip(operands, wanted) if want]

    def _backward(
        self, grad_output: Tensor, kept: list[Tensor], wanted: list[bool], *arguments: Any
    ) -> list[Tensor]:
        work = functools.partial(self._run_backward, grad_output, kept, wanted, *arguments)
        return list(self._recorded(tuple(wanted), (grad_output, *kept), arguments, work))

    def _run_backward(
        self, grad_output: Tensor, kept: list[Tensor], wanted: list[bool], *arguments: Any
    ) -> list[Tensor]:
        *inputs, backend = arguments
        results = self._fake_backward(grad_output, kept, wanted, *arguments)
        first = self._first(inputs)
        if not first.numel():
            return [result.zero_() for result in results]
        kernels = resolve(self._kernels[self._choose(backend, first)])
        with on_device_of(grad_output):
            kernels.backward(_spread(results, wanted), grad_output, *kept, *inputs)
        return results

    def _reference_gradients(
        self, grad_output: Tensor, wanted: list[bool], operands: Operands, options: Sequence[Any]
    ) -> Sequence[Tensor]:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the gradients apart where one tensor serves as two operands.
            views = [None if each is None else each.view_as(each) for each in operands]
            output = self._reference(*self._joined(views, options))
        sources = [each for each, want in zip(views, wanted) if want and each is not None]
        return torch.autograd.grad(output, sources, grad_output, create_graph=differentiable)

    def _autograd_kernel(self) -> Callable[..., Any]:
        """By hand, since `register_autograd` costs twice as much a call as a small GPU kernel."""
        op = self

        def below_autograd(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.forward_op(*arguments)

        def forward(ctx: Any, rest: Sequence[Any], *operands: Tensor | None) -> Any:
            run = op._forward if _is_plain_call(operands) else below_autograd
            returned = run(*op._joined(operands, rest))
            results = returned if op._extras else (returned,)
            ctx.save_for_backward(*operands, *results[op._first_kept :])
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)
            *ctx.options, ctx.backend = rest
            return returned

        def backward(ctx: Any, grad_output: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
            if grad_output is None:
                return (None,) * len(ctx.needs_input_grad)
            saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[1:])
            count = len(wanted)
            operands, kept, options = saved[:count], list(saved[count:]), ctx.options
            plain = not (torch.is_grad_enabled() or _is_batched(grad_output))
            if not (plain and op._has_backward_kernel(ctx.backend, operands[0])):
                results = op._reference_gradients(grad_output, wanted, operands, options)
            else:
                run = op._backward if _is_plain_call((grad_output, *saved)) else op.backward_op
                results = run(
                    grad_output, kept, wanted, *op._joined(operands, options), ctx.backend
                )
            return _spread(results, ctx.needs_input_grad)

        self._function = type(
            self.name,
            (torch.autograd.Function,),
            {"forward": staticmethod(forward), "backward": staticmethod(backward)},
        )

        def kernel(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0:
                if arguments[-1] != backends.AUTO:
                    raise backends.BackendError(
                        f"{op.name}: backend {arguments[-1]!r} has no forward-mode derivative"
                    )
                output = op._checked_reference(*arguments[:-1])
                _, *extras = op.allocate(*arguments[:-1])
                return op._returned([output, *extras])
            operands, rest = op._split(arguments)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
                return op._function.apply(rest, *operands)
            return below_autograd(*arguments)

        return kernel


@functools.cache
def resolve(kernels: Any) -> Any:
    return pkgutil.resolve_name(kernels) if isinstance(kernels, str) else kernels


def _spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Put each result at its wanted place, and None elsewhere."""
    remaining = iter(results)
    return tuple(next(remaining) if want else None for want in wanted)
