"""A hook that changes a result joins the graph. One that only watches would never run again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def guard_hooks(
    module: nn.Module, writes: Callable[[], int], refusal: Callable[[str], Exception]
) -> None:
    """Makes the second kind raise. `writes` counts the changes of tensors in place."""

    def guarded(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(part: nn.Module, *args: Any) -> Any:
            # `weight_norm` and pruning replace a tensor that the layer already has.
            before = {name: each for name, each in vars(part).items() if isinstance(each, Tensor)}
            count, result = writes(), hook(part, *args)
            replaces = any(getattr(part, name) is not each for name, each in before.items())
            if any(result is each for each in (None, *args)) and writes() == count and not replaces:
                raise refusal("has a hook that only watches, which would never be called")
            return result

        return call

    for part in module.modules():
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            hooks.update({key: guarded(hook) for key, hook in hooks.items()})
