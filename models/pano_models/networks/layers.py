"""Small parts that several networks share."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pano_kernels.ops._core import backends


def recomputed(x: Tensor, *layers: nn.Module) -> Tensor:
    """Runs layers that have wide inner feature maps, no randomness and no statistics.

    Training on a CPU computes them again for the backward pass, since keeping them in fresh
    memory costs nearly as much time.
    """

    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x)
        return x

    if not (layers[0].training and torch.is_grad_enabled() and x.is_cpu):
        return run(x)
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return run(x)
    # The backward pass may come after the block that chose the backend, or that lent the weights.
    whole = nn.Sequential(*layers)
    weights: dict[str, Tensor] = dict(whole.named_parameters(remove_duplicate=False))
    weights |= whole.named_buffers(remove_duplicate=False)

    @backends.use_backend(backends.requested())
    def again(x: Tensor) -> Tensor:
        return torch.func.functional_call(whole, weights, (x,), tie_weights=False)

    return checkpoint(again, x, use_reentrant=False, preserve_rng_state=False)


def depthwise(channels: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
