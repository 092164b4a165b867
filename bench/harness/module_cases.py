"""Modules, beside the same ones on torchvision's op and torch's own."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import pano_kernels as pk
from harness.case import Case, plain
from pano_kernels.nn import deform
from pano_models.networks import layers


def _torchvision_conv(*arguments, wrap):
    import torchvision

    dtype = arguments[0].dtype
    if torch.is_autocast_enabled(arguments[0].device.type):  # Its own rule, which compiling loses.
        arguments = [each.float() if torch.is_tensor(each) else each for each in arguments]
    return torchvision.ops.deform_conv2d(*arguments).to(dtype)


def _torchvision_mlp(input, offset, weight, bias, mask, wrap):
    return _torchvision_conv(input, offset, weight[..., None, None], bias, 1, 0, 1, mask, wrap=wrap)


def _not_recomputed(run, x, **_):
    return run(x)


@functools.cache
def _require_torchvision():
    pytest.importorskip("torchvision")


@contextlib.contextmanager
def without_our_kernels():
    """By hand, since `mock.patch` would add a measurable time to each of a peer's calls."""
    _require_torchvision()
    ours = deform.deform_conv2d, deform.deform_mlp, layers.checkpoint
    deform.deform_conv2d, deform.deform_mlp = _torchvision_conv, _torchvision_mlp
    layers.checkpoint = _not_recomputed
    try:
        with pk.use_backend("reference"):
            yield
    finally:
        deform.deform_conv2d, deform.deform_mlp, layers.checkpoint = ours


@dataclass(frozen=True)
class Module(Case):
    """The backward pass reaches the input and every parameter."""

    build: Callable
    channels: int
    size: tuple[int, int]

    tf32_errors = (1e-3, 0.06)

    def draw(self, batch, normal):
        return {"x": normal(batch, self.channels, *self.size)}

    @functools.cached_property
    def module(self):
        torch.manual_seed(0)
        module = self.build().eval()
        for name, parameter in module.named_parameters():
            if not parameter.any():  # Offsets and attention start switched off.
                torch.nn.init.normal_(parameter, std=0.5 if "gamma" in name else 0.02)
        return module

    def parameters(self):
        return list(self.module.parameters())

    def ours(self, x):
        with torch.set_grad_enabled(x.requires_grad):
            return self.apply(self.on(x.device), x)

    def on(self, device):
        """`to` alone would visit every parameter, inside the timed call."""
        is_there = next(self.module.parameters()).device == device
        return self.module if is_there else self.module.to(device)

    def apply(self, module, x):
        return module(x)

    def trusted(self, x):
        with without_our_kernels():
            return self.ours(x)

    def contenders(self):
        return {"ours": plain(self.ours), "plain": plain(self.trusted)}


MODULES = {
    "DeformablePatchEmbed": Module(lambda: pk.nn.DeformablePatchEmbed(64, 128), 64, (100, 512)),
    "DeformableMLP": Module(lambda: pk.nn.DeformableMLP(128, 128), 128, (100, 512)),
    "PositionAttention": Module(lambda: pk.nn.PositionAttention(512), 512, (25, 128)),
    "ChannelAttention": Module(pk.nn.ChannelAttention, 512, (25, 128)),
    "FastAttention": Module(lambda: pk.nn.FastAttention(64), 64, (50, 256)),
}
