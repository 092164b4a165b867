"""Private copies of a module, so that neither side sees what happens to the other."""

import copy
from collections.abc import Iterator

from torch import Tensor, nn


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    for part in module.modules():
        for each in (*part._parameters.values(), *part._buffers.values(), *vars(part).values()):
            if isinstance(each, Tensor):
                yield each


def frozen_copy[M: nn.Module](module: M) -> M:
    """In evaluation mode, with its own weights."""
    # `weight_norm` and pruning keep a computed weight, which deepcopy would refuse.
    computed = {id(each): each.detach().clone() for each in tensors_of(module) if each.grad_fn}
    module = copy.deepcopy(module, computed)
    module.eval()
    for each in module.parameters():
        each.requires_grad_(False).grad = None
    return module


def structural_copy[M: nn.Module](module: M) -> M:
    """With the same weights, for a call that may leave things on the module."""
    return copy.deepcopy(module, {id(each): each for each in tensors_of(module)})
